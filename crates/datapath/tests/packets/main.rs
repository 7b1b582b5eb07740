//! Frames in, verdicts and frames out, in both engines.
//!
//! What is expected is built from nothing by etherparse, so equal bytes mean right checksums.

mod chain;
mod egress;
mod fairness;
mod fib;
mod lower;
mod merge;
mod network;
mod parser;
mod pinned;
mod sessions;
mod stress;
mod synthetic;
mod tcp;
mod twin;

// Those of one function lie in its folder. They put it in chains with others, so they are built here.
#[path = "../../../../functions/balancer/tests/packets/balancer.rs"]
mod balancer;
#[path = "../../../../functions/firewall/tests/packets/established.rs"]
mod established;
#[path = "../../../../functions/balancer/tests/packets/modes/mod.rs"]
mod modes;
#[path = "../../../../functions/nat/tests/packets/mod.rs"]
mod nat;
#[path = "../../../../functions/firewall/tests/packets/spared.rs"]
mod spared;
#[path = "../../../../functions/firewall/tests/packets/wrapped.rs"]
mod wrapped;

use twinpath_testkit::packet as frames;
