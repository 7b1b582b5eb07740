//! A running twinpath instance: its ports, workers, placement and control socket. It knows the
//! functions only by the traits of `twinpath_core`.

#![forbid(unsafe_code)]

pub mod activity;
mod auto;
pub mod capture;
mod check;
mod classes;
mod confirmed_commit;
mod conntrack_fixup;
pub mod control;
pub mod detach;
pub mod doctor;
pub mod explain;
mod failpoint;
mod fragments;
mod guard;
mod instance;
mod last_good;
mod metrics;
mod mix;
pub mod pcap;
mod ports;
mod pressure;
pub mod replay;
mod routing;
pub mod sessions;
mod snapshot;
mod stacks;
mod steering;
mod systemd;
mod watch;
mod workers;

pub use check::check;
pub use confirmed_commit::MAX_CONFIRM_SECONDS;
pub use instance::run;
pub use last_good::despite_bad_lists;
