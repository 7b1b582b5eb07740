//! What a network function and the daemon know of each other.
//!
//! A function's crate implements the traits of [`kind`], [`function`] and [`manager`]. It reads its
//! section with [`config`], says what it does with packets in [`claims`], reports to [`stats`], and
//! answers each [`request`]. `functions/README.md` walks through a small one.

#![forbid(unsafe_code)]

pub mod addresses;
pub mod claims;
pub mod config;
pub mod control;
pub mod function;
pub mod host;
pub mod kind;
pub mod loading;
pub mod manager;
pub mod metrics;
pub mod pinned;
pub mod probe;
pub mod request;
pub mod sessions;
mod settings;
pub mod stats;
pub mod status;

/// An error as the user should see it. Those of a file begin with their place in it.
pub fn error_text(error: &anyhow::Error) -> String {
    let labelled = error.is::<config::Errors>() || error.is::<control::Refusal>();
    format!("{}{error:#}", if labelled { "" } else { "error: " })
}
