//! `[metrics]`.

use std::net::SocketAddr;
use std::time::Duration;

use twinpath_rules::diagnostic::quote;

use super::walk::{Item, Walker};

const STALL_SECONDS: u32 = 60;

/// The HTTP port for metrics, health and readiness.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metrics {
    pub listen: SocketAddr,
    /// For how long the control thread may be held up before the instance counts as unhealthy.
    pub max_stall: Duration,
}

pub fn read(walker: &mut Walker, item: Item) -> Option<Metrics> {
    let table = walker.table(item, &["listen", "max_stall_seconds"])?;
    let stall = table.get("max_stall_seconds");
    let stall = stall.and_then(|item| walker.integer(item, 1..=3600));
    let item = table.get("listen")?;
    let text = walker.string(item)?;
    let listen = text.parse().ok().filter(|it: &SocketAddr| it.port() != 0);
    if listen.is_none() {
        walker.error(
            item.span(),
            format!("{} is not an IP address with a port", quote(text)),
            "write `127.0.0.1:9464` for this host alone, or `0.0.0.0:9464` or `[::]:9464` for all",
        );
    }
    Some(Metrics {
        listen: listen?,
        max_stall: Duration::from_secs(stall.unwrap_or(STALL_SECONDS).into()),
    })
}
