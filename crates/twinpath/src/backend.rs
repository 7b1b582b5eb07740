//! `twinpath backend`: takes a balancer's backends out of service, and puts them back.

use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Subcommand;
use twinpath_runtime::backends::Which;
use twinpath_runtime::control::Client;
use twinpath_runtime::status::BackendStatus;

/// Counting sessions walks the whole table.
const POLL: Duration = Duration::from_secs(1);

#[derive(Subcommand)]
pub enum Command {
    /// Send it no new flows, and let its present ones go on; holds until `resume` or a restart
    Drain {
        /// A backend's address; without a port, all backends on that host
        address: Which,
        /// Return when it has no session left, and fail if that takes longer than this
        #[arg(long, value_name = "SECONDS")]
        wait: Option<u32>,
    },
    /// Undo `drain`
    Resume {
        /// A backend's address; without a port, all backends on that host
        address: Which,
    },
}

pub fn run(out: &mut impl Write, client: &Client, command: Command) -> Result<()> {
    let (Command::Drain { address, .. } | Command::Resume { address }) = command;
    let warnings = client.drain(address, matches!(command, Command::Drain { .. }))?;
    warnings.iter().for_each(crate::complain);
    let Command::Drain { wait, .. } = command else {
        return Ok(writeln!(out, "{address} is resumed")?);
    };
    let started = Instant::now();
    loop {
        let balancers = client.status(0)?.details.balancers.into_values();
        let backends = balancers.flat_map(|balancer| balancer.backends);
        let named = backends.filter(|backend| address.names(backend.address));
        let left: u64 = named.map(|backend| backend.sessions).sum();
        match (left, wait) {
            (0, _) => return Ok(writeln!(out, "{address} is drained")?),
            (_, None) => return Ok(writeln!(out, "{address} is draining; sessions: {left}")?),
            (_, Some(seconds)) => ensure!(
                started.elapsed().as_secs() < seconds.into(),
                "{address} is still draining after {seconds} s; sessions: {left}"
            ),
        }
        thread::sleep(POLL);
    }
}

/// As `status` shows it.
pub fn state(backend: &BackendStatus) -> String {
    let health = backend
        .health
        .as_deref()
        .map(|health| match (health, &backend.last_failure) {
            (_, None) => health.to_owned(),
            ("down", Some(reason)) => format!("down: {reason}"),
            (_, Some(reason)) => format!("{health} (last failure: {reason})"),
        });
    let drain = (backend.draining).then_some(if backend.drained {
        "drained"
    } else {
        "draining"
    });
    let parts: Vec<_> = drain.into_iter().chain(health.as_deref()).collect();
    parts.join(", ")
}
