//! Packets for tests, and a harness that runs them in both engines.
//!
//! A packet is a value, [`packet::Ip`], that a test changes and then turns into bytes. A test
//! builds what it expects in the same way as what it sends. The checksums are etherparse's, so
//! equal bytes mean that the data path's are right.
//!
//! ```
//! use twinpath_basic::MacswapAction;
//! use twinpath_datapath::{Dataplane, FunctionInstance, Offline, Verdict};
//! use twinpath_testkit::engines::{agreed, engines, run};
//! use twinpath_testkit::packet::{UDP, data, flow};
//!
//! let sent = data(flow(UDP, ([192, 0, 2, 1], 1000), ([192, 0, 2, 2], 53)));
//! let outcome = agreed(engines().iter().map(|&engine| {
//!     let dataplane = Dataplane::offline(engine).unwrap();
//!     let chain = [twinpath_basic::macswap(&dataplane, MacswapAction::Tx).unwrap()];
//!     let mut offline = Offline::new(&dataplane, engine, &chain).unwrap();
//!     run(&mut offline, vec![sent.frame().into()])
//! }));
//! let expected = sent.with(|ip| ip.macs.reverse());
//! assert_eq!(outcome, [(Verdict::Bounce, expected.frame())]);
//! ```
//!
//! Tests with real traffic get their namespaces and their instances from `twinpath_lab`.

#![forbid(unsafe_code)]

pub mod engines;
pub mod gtpu;
pub mod packet;
