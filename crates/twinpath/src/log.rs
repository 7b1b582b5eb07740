//! A running instance's log, on standard error.

use std::io::{self, IsTerminal};

use tracing::Level;

/// `TWINPATH_LOG` may name the least level to show: `error`, `warn`, `info` or `debug`.
pub fn start() {
    let level = std::env::var("TWINPATH_LOG")
        .ok()
        .and_then(|level| level.parse().ok());
    tracing_subscriber::fmt()
        .with_max_level(level.unwrap_or(Level::INFO))
        .with_target(false)
        .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .with_writer(io::stderr)
        // A closed or full log must not stop the forwarding.
        .log_internal_errors(false)
        .init();
}
