//! Benchmarks with interfaces in the way.
//!
//! ```text
//!  tester                                   device under test
//!  Generator --- port 0 ---- cable ---- port 0 ---\
//!  its sink  <-- port 1 ---- cable ---- port 1 --- a contender
//! ```
//!
//! A [`Testbed`] says where the cables are: veths of our own, named ports, or on the way to another
//! machine. For each turn of a contender it gives a [`Rig`], on which trials run. [`run`] takes
//! [`Experiment`]s through their turns, and gives [`Results`](crate::results::Results).
//!
//! # Adding an experiment
//! Build an [`Experiment`], as `io.rs` does. It has a [`Point`] for each value of its parameter,
//! and a point has [`Stream`]s of traffic and [`Contender`]s. [`Stream::flow`] tells the addresses
//! that will be sent, for rules to match. The [`Measure`]s say what is found out at each point;
//! [`Measure::Custom`] runs any code on the rig, such as a client of memcached on the
//! [tester's ports](Rig::ports).
//!
//! # Adding a contender
//! Add a variant to [`Setup`], and a file in `contender/` that starts it on a [`Site`] and gives a
//! [`Running`]. The variant is sent to `bench serve`, so it holds numbers and enums, whose range
//! `start` checks, and never a path, a command or a configuration's text. Use [`skip`] where the
//! machine lacks something. One that adds addresses, routes, devices or rules says so in
//! [`Setup::needs_namespace`], and then need not clean up after itself.

mod clients;
pub mod contender;
mod device;
mod directions;
mod experiment;
mod frames;
pub mod generate;
mod generator;
pub mod io;
mod measure;
mod network;
mod progress;
pub mod remote;
mod rig;
mod stream;
pub mod suite;
mod testbed;
mod tuning;
mod workload;

pub use self::contender::{Running, Setup, Site};
pub use self::directions::Directions;
pub use self::experiment::{Contender, Experiment, Method, Point, run};
pub use self::generator::{Offer, Tally};
pub use self::measure::{Custom, Measure, Reading};
pub use self::rig::{Rig, Trial};
pub use self::stream::{Fate, Stream, Tunnel, Vary};
pub use self::testbed::{Layout, Ports, Spread, Testbed};
pub use self::workload::{Steering, Workload};
pub use crate::harness::cpu::Usage;
pub use crate::harness::skip;
