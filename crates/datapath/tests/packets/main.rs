//! Frames in, verdicts and frames out, in both engines.
//!
//! What is expected is built from nothing by etherparse, so equal bytes mean right checksums.

mod balancer;
mod chain;
mod egress;
mod established;
mod fairness;
mod lower;
mod modes;
mod nat;
mod network;
mod parser;
mod pinned;
mod sessions;
mod spared;
mod stress;
mod synthetic;
mod tcp;
mod twin;
mod wrapped;

use twinpath_testkit::packet as frames;
