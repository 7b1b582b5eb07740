//! A running twinpath instance: configuration, ports, workers and control.
//!
//! This crate is a part of the `twinpath` program, and no interface for others.

pub mod activity;
mod auto;
pub mod backends;
pub mod capture;
pub mod changes;
mod classes;
pub mod config;
pub mod control;
pub mod doctor;
mod door;
pub mod explain;
mod functions;
mod guard;
mod host;
pub mod host_filters;
mod instance;
pub mod kept;
mod metrics;
mod mix;
pub mod nat;
mod notes;
pub mod outside;
pub mod pcap;
mod ports;
pub mod replay;
mod routing;
pub mod sessions;
mod stacks;
pub mod status;
mod steering;
pub mod store;
mod survey;
mod systemd;
pub mod upf;
mod watch;
mod workers;

pub use functions::check;
pub use host::Tun;
pub use instance::run;

/// An error as the user should see it. Those of a file begin with their place in it.
pub fn error_text(error: &anyhow::Error) -> String {
    let labelled = error.is::<config::Errors>() || error.is::<control::Refusal>();
    format!("{}{error:#}", if labelled { "" } else { "error: " })
}
