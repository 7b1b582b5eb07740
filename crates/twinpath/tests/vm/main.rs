//! The real program on emulated NICs, for what veth cannot show. `CONTRIBUTING.md` has the rig.
//!
//! Each test begins with `require_nics!()`. `Network::new` then cables the guest's NICs, and
//! `Instance::start` waits for their links and checks the mode of their sockets.

#[allow(dead_code, unused_imports, reason = "tests/live uses the rest")]
#[path = "../live/fixture/mod.rs"]
mod fixture;

mod auto;
mod placement;
mod ports;
