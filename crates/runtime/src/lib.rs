//! A running twinpath instance: configuration, ports, workers and control.
//!
//! This crate is a part of the `twinpath` program, and no interface for others.

#![forbid(unsafe_code)]

pub mod activity;
mod auto;
pub mod backends;
pub mod capture;
pub mod changes;
mod classes;
pub mod config;
pub mod control;
pub mod doctor;
pub mod explain;
mod failpoint;
mod fragments;
mod functions;
mod guard;
mod host;
pub mod host_filters;
mod instance;
mod metrics;
mod mix;
pub mod nat;
pub mod pcap;
pub mod pinned;
pub mod plugin;
mod ports;
mod pressure;
pub mod replay;
mod routing;
pub mod sessions;
mod snapshot;
mod stacks;
pub mod status;
mod steering;
pub mod store;
mod systemd;
mod undo_log;
pub mod upf;
mod watch;
mod workers;

pub use changes::last_good::despite_bad_lists;
pub use functions::check;
pub use instance::run;

/// An error as the user should see it. Those of a file begin with their place in it.
pub fn error_text(error: &anyhow::Error) -> String {
    let labelled = error.is::<config::Errors>() || error.is::<control::Refusal>();
    format!("{}{error:#}", if labelled { "" } else { "error: " })
}
