//! Frames in, verdicts and frames out, in both engines.
//!
//! What is expected is built from nothing by etherparse, so equal bytes mean right checksums.

mod balancer;
mod chain;
mod egress;
mod established;
mod frames;
mod kept;
mod modes;
mod nat;
mod network;
mod parser;
mod sessions;
mod spared;
mod stress;
mod synthetic;
mod trunk;
mod twin;
mod wrapped;
