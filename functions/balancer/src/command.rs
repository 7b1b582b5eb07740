//! `twinpath backend`: changes a balancer's backends, and lists them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Write;
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Subcommand;
use twinpath_cli::InstanceName;
use twinpath_cli::table::{Table, grouped};
use twinpath_core::control::Client;

use crate::backends::Which;
use crate::edits::{ListedBackend, Origin, Services};
use crate::requests::{Listing, Request};
use crate::status::{BalancerStatus, state};

/// Counting sessions walks the whole table.
const POLL: Duration = Duration::from_secs(1);

/// Add, remove, list, drain or resume a balancer's backends
#[derive(clap::Parser)]
#[command(name = "backend")]
pub struct Args {
    #[command(flatten)]
    instance: InstanceName,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Give a service a backend, until `remove`; it outlasts reloads and restarts
    Add {
        /// The backend's address [default port: those known for that host, or else the service's]
        address: Which,
        #[command(flatten)]
        services: WhichServices,
        /// Its share of new flows [default: 1]
        #[arg(long, value_parser = clap::value_parser!(u16).range(..=1000))]
        weight: Option<u16>,
    },
    /// Take a backend out, until `add`, even if the file lists it; its TCP connections go on
    Remove {
        /// A backend's address; without a port, all backends on that host
        address: Which,
        #[command(flatten)]
        services: WhichServices,
    },
    /// List the backends of every service, with their origins, sessions and health
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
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

#[derive(clap::Args)]
pub struct WhichServices {
    /// The service's address; `add` needs it where there are several
    #[arg(long, value_name = "ADDRESS:PORT")]
    service: Option<SocketAddr>,
    /// Only the service of this protocol [default: both]
    #[arg(long, value_parser = ["tcp", "udp"])]
    protocol: Option<String>,
}

impl From<WhichServices> for Services {
    fn from(WhichServices { service, protocol }: WhichServices) -> Self {
        Self { service, protocol }
    }
}

fn backends(client: &Client, backend: Option<Which>) -> Result<Vec<ListedBackend>> {
    client
        .ask(&Request::ListBackends { backend })
        .map(|it: Listing| it.backends)
}

fn balancers(client: &Client) -> Result<BTreeMap<String, BalancerStatus>> {
    client.status(0)?.details.functions.each()
}

pub fn run(out: &mut dyn Write, Args { instance, command }: Args) -> Result<()> {
    let client = &Client::new(&instance.name);
    let (address, warnings, done) = match command {
        Command::Add {
            address,
            services,
            weight,
        } => return add(out, client, address, services.into(), weight),
        Command::Remove { address, services } => (
            address,
            client.order(&Request::RemoveBackend {
                backend: address,
                services: services.into(),
            })?,
            "removed",
        ),
        Command::Resume { address } => (
            address,
            client.order(&Request::Drain {
                backend: address,
                on: false,
            })?,
            "resumed",
        ),
        Command::Drain { address, wait } => return drain(out, client, address, wait),
        Command::List { json } => return list(out, client, json),
    };
    warnings.iter().for_each(twinpath_cli::complain);
    Ok(writeln!(out, "{address} is {done}")?)
}

fn add(
    out: &mut dyn Write,
    client: &Client,
    address: Which,
    of: Services,
    weight: Option<u16>,
) -> Result<()> {
    (client
        .order(&Request::AddBackend {
            backend: address,
            services: of.clone(),
            weight,
        })?
        .iter())
    .for_each(twinpath_cli::complain);
    let added = backends(client, Some(address))?.into_iter().filter(|it| {
        it.origin != Origin::Removed
            && of.service.is_none_or(|service| service == it.service)
            && (of.protocol.as_ref()).is_none_or(|name| *name == it.protocol)
    });
    for address in BTreeSet::from_iter(added.map(|it| it.address)) {
        writeln!(out, "{address} is added")?;
    }
    Ok(())
}

fn list(out: &mut dyn Write, client: &Client, json: bool) -> Result<()> {
    let (backends, balancers) = (backends(client, None)?, balancers(client)?);
    let mut known = HashMap::new();
    for (function, balancer) in &balancers {
        let each = balancer.backends.iter();
        known.extend(each.map(|it| ((function, &it.protocol, it.service, it.address), it)));
    }
    let mut table = Table::new(["service", "backend", ">weight", "origin", ">sessions", ""]);
    let mut rows = Vec::new();
    for it in &backends {
        let status = known.get(&(&it.function, &it.protocol, it.service, it.address));
        let sessions = status.map_or(0, |it| it.sessions);
        table.row([
            &format!("{} {}", it.protocol, it.service),
            &it.address,
            &it.weight,
            &it.origin,
            &grouped(sessions),
            &status.map(|it| state(it)).unwrap_or_default(),
        ]);
        let mut row = serde_json::to_value(it)?;
        row["sessions"] = sessions.into();
        row["draining"] = status.is_some_and(|it| it.draining).into();
        row["health"] = status.and_then(|it| it.health.clone()).into();
        rows.push(row);
    }
    match json {
        true => twinpath_cli::print_json(out, &serde_json::json!({"backends": rows})),
        false => Ok(write!(out, "{table}")?),
    }
}

fn drain(out: &mut dyn Write, client: &Client, address: Which, wait: Option<u32>) -> Result<()> {
    (client
        .order(&Request::Drain {
            backend: address,
            on: true,
        })?
        .iter())
    .for_each(twinpath_cli::complain);
    let started = Instant::now();
    loop {
        let balancers = balancers(client)?.into_values();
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
