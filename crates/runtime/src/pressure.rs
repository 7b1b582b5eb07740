//! Notices a table, a pool of ports or a cap that evicts or refuses flows, and logs once who fills it.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::hash::Hash;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tracing::{info, warn};
use twinpath_datapath::{Dataplane, Entry, Flow, Table, now_ns, seconds};
use twinpath_rules::balancer::Balancer;
use twinpath_rules::nat::Nat;
use twinpath_rules::rule::Protocol;

use crate::functions::{Functions, Kind};

/// Pressure is over once no flow has been evicted or refused for this long.
const CALM: Duration = Duration::from_secs(60);
/// The most sessions by which shares are estimated.
const SAMPLE: usize = 1 << 14;
/// A client or service with a smaller share is not named.
const NOTABLE_PERCENT: usize = 5;
/// The name of the table that all firewalls share.
const FIREWALLS: &str = "firewall";

/// What can run out.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Resource {
    /// The room of `max_sessions`.
    Table,
    /// Those of a NAT's address, or of a balancer's source towards a backend.
    Ports,
    /// A service's `max_sessions`, or NAT's `max_ports_per_host`.
    Cap,
}

/// A resource for which flows have been evicted or refused in the last minute.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pressure {
    /// Whose it is. The firewalls share their table, under `firewall`.
    pub function: String,
    /// What has run out.
    pub resource: Resource,
    /// Who held it when the pressure began, in words. None until that has been counted.
    pub filled_by: Option<String>,
}

impl Resource {
    /// The counters of the flows that it has evicted or refused.
    fn counters(self) -> &'static [&'static str] {
        match self {
            Self::Table => &["table_full", "connections_not_tracked"],
            Self::Ports => &["no_free_port", "ports_reclaimed", "source_ports_reclaimed"],
            Self::Cap => &["host_at_cap", "service_at_cap", "evicted_at_cap"],
        }
    }
}

impl fmt::Display for Pressure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.resource {
            Resource::Table => "has a full table",
            Resource::Ports => "is short of ports",
            Resource::Cap => "has reached a cap",
        };
        let name = &self.function;
        write!(f, "`{name}` {what}, and evicts or refuses flows")?;
        (self.filled_by.iter()).try_for_each(|who| write!(f, "; it is filled by {who}"))
    }
}

type Key = (String, Resource);

/// Each resource of `functions`, with the flows that it has evicted or refused so far.
fn losses(dataplane: &Dataplane, functions: &Functions) -> BTreeMap<Key, u64> {
    let mut losses = BTreeMap::from_iter(resources(functions).map(|key| (key, 0)));
    let mut add = |name: &str, resource, count| {
        let key = (name.to_owned(), resource);
        losses.entry(key).and_modify(|sum| *sum += count);
    };
    let shared = functions.connections();
    add(FIREWALLS, Resource::Table, shared.map_or(0, Table::evicted));
    for (name, function) in functions.iter() {
        let (name, evicted) = match &function.kind {
            Kind::Balancer(it) => (&**name, it.sessions().evicted()),
            Kind::Nat(it) => {
                let tables = it.tables();
                (
                    &**name,
                    tables.sessions.evicted() + tables.mappings.evicted(),
                )
            }
            Kind::Firewall { .. } if shared.is_some() => (FIREWALLS, 0),
            _ => continue,
        };
        add(name, Resource::Table, evicted);
        let ports = 0..dataplane.port_count() as u16;
        for counter in ports.flat_map(|port| function.instance.counters(port)) {
            let mut all = RESOURCES.into_iter();
            if let Some(resource) = all.find(|it| it.counters().contains(&counter.name)) {
                add(name, resource, counter.value);
            }
        }
    }
    losses
}

const RESOURCES: [Resource; 3] = [Resource::Table, Resource::Ports, Resource::Cap];

/// All that can come under pressure.
pub(crate) fn resources(functions: &Functions) -> impl Iterator<Item = Key> {
    let own = functions.iter();
    let own = own.filter(|(_, it)| matches!(it.kind, Kind::Balancer(_) | Kind::Nat(_)));
    let shared = functions.connections();
    (own.flat_map(|(name, _)| RESOURCES.map(|resource| (name.clone(), resource))))
        .chain(shared.map(|_| (FIREWALLS.into(), Resource::Table)))
}

struct Episode {
    last_loss: Instant,
    filled_by: Arc<OnceLock<String>>,
}

/// It reads only counters. A thread of its own walks a table, once for each time of pressure.
pub(crate) struct PressureWatch {
    losses: BTreeMap<Key, u64>,
    episodes: BTreeMap<Key, Episode>,
}

impl PressureWatch {
    /// What a predecessor has lost is no news.
    pub fn new(dataplane: &Dataplane, functions: &Functions) -> Self {
        Self {
            losses: losses(dataplane, functions),
            episodes: BTreeMap::new(),
        }
    }

    pub fn tick(&mut self, dataplane: &Dataplane, functions: &Functions) {
        let before = std::mem::replace(&mut self.losses, losses(dataplane, functions));
        for (key, count) in &self.losses {
            if count > before.get(key).unwrap_or(&0) {
                let episode = self.episodes.entry(key.clone());
                let episode = episode.or_insert_with(|| begin(key.clone(), functions.clone()));
                episode.last_loss = Instant::now();
            }
        }
        self.episodes.retain(|key @ (name, resource), episode| {
            let is_over = episode.last_loss.elapsed() >= CALM;
            if is_over {
                info!("the pressure on the {resource} of `{name}` is over");
            }
            !is_over && self.losses.contains_key(key)
        });
    }

    pub fn status(&self) -> Vec<Pressure> {
        let pressure = |((function, resource), episode): (&Key, &Episode)| Pressure {
            function: function.clone(),
            resource: *resource,
            filled_by: episode.filled_by.get().cloned(),
        };
        self.episodes.iter().map(pressure).collect()
    }
}

fn begin((function, resource): Key, functions: Functions) -> Episode {
    let filled_by = Arc::new(OnceLock::new());
    let mut pressure = Pressure {
        function,
        resource,
        filled_by: None,
    };
    let (found, plain) = (filled_by.clone(), pressure.to_string());
    let count = move || {
        pressure.filled_by = culprits(&functions, &pressure.function, resource);
        warn!("{pressure}");
        pressure.filled_by.map(|who| found.set(who));
    };
    if let Err(cause) = thread::Builder::new().name("pressure".into()).spawn(count) {
        warn!("{plain}; cannot count who fills it: {cause}");
    }
    Episode {
        last_loss: Instant::now(),
        filled_by,
    }
}

/// None if nobody holds any of it.
fn culprits(functions: &Functions, name: &str, resource: Resource) -> Option<String> {
    let now = seconds(now_ns());
    let function = functions.iter().find(|(other, _)| *other == name);
    match function.map(|(_, it)| &it.kind) {
        Some(Kind::Balancer(balancer)) => of_balancer(balancer, resource, now),
        Some(Kind::Nat(nat)) => of_nat(nat, resource, now),
        _ => shares(&sample(functions.connections()?, now, |_| true)),
    }
}

fn of_balancer(balancer: &Balancer, resource: Resource, now: u32) -> Option<String> {
    let table = balancer.sessions();
    match resource {
        Resource::Table => shares(&sample(table, now, |_| true)),
        Resource::Ports => {
            let pool = |entry: &Entry| {
                let (request, reply) = (Flow::from(entry.key()), Flow::from(entry.reverse_key()));
                let is_hidden = reply.dst.ip() != request.src.ip();
                is_hidden.then_some((reply.protocol, reply.src, reply.dst.ip()))
            };
            let (fullest, _) = commonest(table.entries(now).filter_map(|it| pool(&it)))?;
            let who = shares(&sample(table, now, |it| pool(it) == Some(fullest)))?;
            let (_, backend, source) = fullest;
            Some(format!("{who}, from {source} to the backend {backend}"))
        }
        Resource::Cap => {
            let mut sessions = HashMap::<_, u64>::new();
            for ((protocol, service, _), count) in balancer.load(now) {
                *sessions.entry((protocol, service)).or_default() += count;
            }
            let fills = balancer.services().iter().filter_map(|service| {
                let key = (service.protocol.number(), service.address);
                Some((
                    sessions.get(&key)? * 1000 / u64::from(service.max_sessions?),
                    key,
                ))
            });
            let (_, fullest) = fills.max()?;
            shares(&sample(table, now, |entry| {
                let flow = Flow::from(entry.key());
                (flow.protocol, flow.dst) == fullest
            }))
        }
    }
}

fn of_nat(nat: &Nat, resource: Resource, now: u32) -> Option<String> {
    let tables = nat.tables();
    let usage = || nat.usage(now);
    match resource {
        Resource::Table => shares(&sample(&tables.sessions, now, |_| true)),
        Resource::Ports => {
            let fill = |&((address, _), used): &(_, u64)| {
                used * 1000 / u64::from(nat.ports_on(address).max(1))
            };
            let ((address, protocol), _) = usage().outside.into_iter().max_by_key(fill)?;
            let who = shares(&sample(&tables.mappings, now, |entry| {
                let reply = Flow::from(entry.reverse_key());
                (reply.protocol, reply.dst.ip()) == (protocol, address.into())
            }))?;
            Some(format!(
                "{who}, for {} at {address}",
                Protocol::Number(protocol)
            ))
        }
        Resource::Cap => {
            let (host, _) = usage().inside.into_iter().max_by_key(|it| it.1)?;
            Some(format!("flows from {host}"))
        }
    }
}

/// An even sample of the flows that are `wanted`.
fn sample(table: &Table, now: u32, wanted: impl Fn(&Entry) -> bool) -> Vec<Flow> {
    let flows = table.entries(now).filter(wanted);
    fastrand::choose_multiple(flows.map(|it| it.key().into()), SAMPLE)
}

fn commonest<T: Eq + Hash>(all: impl Iterator<Item = T>) -> Option<(T, usize)> {
    let mut counts = HashMap::new();
    all.for_each(|it| *counts.entry(it).or_default() += 1);
    counts.into_iter().max_by_key(|it| it.1)
}

/// The client and the service with the most of `flows`, the larger share first.
fn shares(flows: &[Flow]) -> Option<String> {
    let (client, from) = commonest(flows.iter().map(|it| it.src.ip()))?;
    let mut shares = vec![(from, format!("from {client}"))];
    // NAT's mappings have no destination.
    let served = flows.iter().filter(|it| !it.dst.ip().is_unspecified());
    if let Some(((protocol, service), to)) = commonest(served.map(|it| (it.protocol, it.dst))) {
        shares.push((to, format!("to {} {service}", Protocol::Number(protocol))));
    }
    shares.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
    let notable = shares.into_iter().filter_map(|(count, who)| {
        let percent = count * 100 / flows.len();
        (percent >= NOTABLE_PERCENT).then(|| format!("{who} ({percent}%)"))
    });
    Some(match Vec::from_iter(notable).join(" and ") {
        none if none.is_empty() => "many clients' flows to many services".into(),
        some => format!("flows {some}"),
    })
}
