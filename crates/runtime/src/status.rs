//! What `status` and `replay` report. The field names are those of their JSON, and are kept.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use twinpath_datapath::{Counter, Dataplane, Engine, Instance};
use twinpath_rules::firewall::Firewall;
use twinpath_rules::set::Origins;

pub use crate::backends::{BackendStatus, BalancerStatus};
use crate::changes::{ADDED, Unconfirmed};
use crate::functions::{Functions, Kind};
use crate::host_filters::HostFilter;
use crate::nat::NatStatus;
pub use crate::pressure::{Pressure, Resource};
use crate::upf::UpfStatus;

/// Counts by name.
pub type Counts = BTreeMap<String, u64>;

/// A running instance.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The instance's name.
    pub name: String,
    /// The version of the program.
    pub version: String,
    /// Its process.
    pub pid: u32,
    /// For how long it has handled packets.
    pub uptime_seconds: u64,
    /// Over all interfaces; `mixed` where they differ.
    #[serde(flatten)]
    pub placed: Placed,
    /// Over all interfaces.
    pub engines: Engines,
    /// In the order of the configuration.
    pub interfaces: Vec<InterfaceStatus>,
    /// What makes Linux forward in its place, or is bypassed.
    pub host_filters: Vec<HostFilter>,
    /// There if forwarding would outlive the process.
    pub pinned: Option<Pinned>,
    /// The files of its state that cannot be written, each with the cause.
    pub unsaved: BTreeMap<String, String>,
    /// The tables, pools and caps that evict or refuse flows.
    pub pressure: Vec<Pressure>,
    /// Since the start.
    pub reloads_failed: u64,
    /// Why an interface that lacks its chain would not be held shut, in a sentence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unguarded: Option<String>,
    /// There while its configuration waits for `twinpath confirm`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unconfirmed: Option<Unconfirmed>,
    /// Over all interfaces.
    #[serde(flatten)]
    pub details: Details,
}

/// An instance's pins.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pinned {
    /// Their folder.
    pub path: String,
    /// Whether this process began with those of another.
    pub adopted: bool,
}

/// Where a chain runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placed {
    /// What was asked for.
    pub placement: String,
    /// What holds now.
    pub active: String,
    /// Why, in a sentence.
    pub reason: String,
}

/// One interface.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InterfaceStatus {
    /// As the configuration names it.
    pub name: String,
    /// Its functions, in order.
    pub chain: Vec<String>,
    /// Where they run.
    #[serde(flatten)]
    pub placed: Placed,
    /// `native` or `generic`; `gone` if the interface is.
    pub xdp: String,
    /// `zero-copy`, `copy` or `closed`.
    pub sockets: String,
    /// How its workers wait now: `poll`, `spin` or `busy-poll`. None while sockets are closed.
    pub wait: Option<String>,
    /// They are to busy-poll, and only spin, as the driver gives the sockets no NAPI id.
    pub busy_poll_inert: bool,
    /// Its receive queues.
    pub queues: u32,
    /// Whether `split` would tell its traffic apart by queue.
    pub can_steer: bool,
    /// The first queue of pass-through traffic, while it does.
    pub pass_through_queue: Option<u32>,
    /// The local flows that the NIC steers to their application's CPU.
    pub steered_flows: usize,
    /// Of a bond or a VLAN device: the ports beneath it that twinpath is attached to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<PortStatus>,
    /// Why it is attached to such a device itself instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_beneath: Option<String>,
    /// Why no chain runs there, in a sentence: it is missing, has gone, or takes no program.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_chain: Option<String>,
    /// Its packets.
    pub engines: Engines,
}

/// A port beneath a bond or a VLAN device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortStatus {
    /// What Linux calls it.
    pub name: String,
    /// Packets leave by it.
    pub active: bool,
    /// `zero-copy`, `copy` or `closed`.
    pub sockets: String,
    /// Its receive queues.
    pub queues: u32,
}

/// The work of both engines.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Engines {
    /// In XDP.
    pub kernel: EngineStatus,
    /// In the workers.
    pub user: EngineStatus,
}

/// The work of one engine.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct EngineStatus {
    /// Since the start.
    #[serde(flatten)]
    pub verdicts: Verdicts,
    /// Over the last second.
    pub packets_per_second: u64,
}

/// Packets by what became of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdicts {
    /// The sum of the other four.
    pub packets: u64,
    /// For any reason.
    pub dropped: u64,
    /// To Linux, untouched.
    pub passed: u64,
    /// Sent out by the fast path.
    pub forwarded: u64,
    /// Rewritten, and left to Linux to forward or to deliver.
    pub via_linux: u64,
}

/// What lies behind the totals.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Details {
    /// Dropped packets by `source.reason`. The source is a function, `ingress` or `egress`.
    pub drops: Counts,
    /// Packets lost in sockets, before or after their verdict.
    pub lost: Counts,
    /// There while sockets are open.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frames: Option<Frames>,
    /// Other events, by `source.event`.
    pub events: Counts,
    /// By instance.
    pub firewalls: BTreeMap<String, FirewallStatus>,
    /// There if a firewall has `allow established`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connections: Option<ConnectionsStatus>,
    /// By instance.
    pub balancers: BTreeMap<String, BalancerStatus>,
    /// By instance.
    pub nats: BTreeMap<String, NatStatus>,
    /// Of the plugins, by `function.table`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tables: BTreeMap<String, crate::plugin::TableStatus>,
    /// There if a chain has `upf`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upf: Option<UpfStatus>,
}

/// Where the frames of the sockets' memory are. The parts add up while no packet moves.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Frames {
    /// All that there are.
    pub total: usize,
    /// With the workers, and empty.
    pub free: usize,
    /// In fill and Rx rings, or with the NIC.
    pub receiving: usize,
    /// In Tx and completion rings. They are taken back when their queue next sends.
    pub sending: usize,
}

/// One firewall.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FirewallStatus {
    /// How many it has.
    pub rules: usize,
    /// How many more commands have added.
    pub added_rules: usize,
    /// The memory of its tables.
    pub bytes: usize,
    /// The rules with the most hits since they were loaded, from the top.
    pub hits: Vec<RuleHits>,
}

/// The connections that the firewalls track.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ConnectionsStatus {
    /// Live ones.
    pub sessions: u64,
    /// The room for them.
    pub max_sessions: usize,
    /// Those that a full table gave up before they were established.
    pub evicted: u64,
}

/// A rule that has decided packets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleHits {
    /// Its place among the rules, from 1; 0 for one that a command has added.
    pub number: usize,
    /// As it was understood.
    pub rule: String,
    /// Where it was written, as `file:line`.
    pub origin: String,
    /// How many.
    pub packets: u64,
}

impl AddAssign for Verdicts {
    fn add_assign(&mut self, other: Self) {
        self.packets += other.packets;
        self.dropped += other.dropped;
        self.passed += other.passed;
        self.forwarded += other.forwarded;
        self.via_linux += other.via_linux;
    }
}

impl AddAssign for EngineStatus {
    fn add_assign(&mut self, other: Self) {
        self.verdicts += other.verdicts;
        self.packets_per_second += other.packets_per_second;
    }
}

impl Verdicts {
    pub(crate) fn of(dataplane: &Dataplane, port: u16, engine: Engine) -> Self {
        let totals = dataplane.totals(port, engine);
        let (dropped, passed, via_linux) = (totals.dropped, totals.passed, totals.delivered);
        let forwarded = totals.forwarded.saturating_sub(via_linux);
        Self {
            packets: dropped + passed + forwarded + via_linux,
            dropped,
            passed,
            forwarded,
            via_linux,
        }
    }
}

/// Adds to a count, and leaves out those that are zero.
pub(crate) fn tally(counts: &mut Counts, source: &str, name: &str, value: u64) {
    if value > 0 {
        *counts.entry(format!("{source}.{name}")).or_default() += value;
    }
}

impl Details {
    /// Reads the counters of all ports, and the tables at the second `now`. Of each firewall it
    /// lists up to `rules` rules.
    pub(crate) fn gather(
        dataplane: &Dataplane,
        functions: &Functions,
        egress: Option<&Instance>,
        rules: usize,
        now: u32,
    ) -> Self {
        let mut details = Self::counted(dataplane, functions, egress);
        details.add_tables(functions, rules, now);
        details
    }

    /// The counters alone, which are quick to read.
    pub(crate) fn counted(
        dataplane: &Dataplane,
        functions: &Functions,
        egress: Option<&Instance>,
    ) -> Self {
        let mut details = Self::default();
        for port in 0..dataplane.port_count() as u16 {
            for engine in [Engine::Kernel, Engine::User] {
                for (fault, value) in dataplane.totals(port, engine).faults {
                    tally(&mut details.drops, "ingress", fault, value);
                }
            }
            let instances = functions
                .iter()
                .map(|(name, f)| (name.as_str(), &f.instance));
            for (source, instance) in instances.chain(egress.map(|egress| ("egress", egress))) {
                for Counter { name, drops, value } in instance.counters(port) {
                    let counts = if drops {
                        &mut details.drops
                    } else {
                        &mut details.events
                    };
                    tally(counts, source, name, value);
                }
            }
        }
        for (name, function) in functions.iter() {
            if let Kind::Rust(rust) = &function.kind {
                rust.count(name, &mut details);
            }
        }
        details
    }

    /// Walks every table.
    pub(crate) fn add_tables(&mut self, functions: &Functions, rules: usize, now: u32) {
        self.tables = crate::plugin::tables(functions, now);
        for (name, function) in functions.iter() {
            match &function.kind {
                Kind::Firewall {
                    rules: firewall,
                    origins,
                    ..
                } => {
                    let status = FirewallStatus::of(firewall, origins, rules);
                    self.firewalls.insert(name.clone(), status);
                }
                Kind::Balancer(balancer) => {
                    self.balancers
                        .insert(name.clone(), BalancerStatus::of(balancer, now));
                }
                Kind::Nat(nat) => {
                    self.nats.insert(name.clone(), NatStatus::of(nat, now));
                }
                Kind::Rust(_)
                | Kind::Plugin(_)
                | Kind::Router
                | Kind::Macswap
                | Kind::Synthetic
                | Kind::Upf => {}
            }
        }
        self.connections = functions.connections().map(|table| ConnectionsStatus {
            sessions: table.entries(now).count() as u64,
            max_sessions: table.capacity(),
            evicted: table.evicted(),
        });
    }
}

impl FirewallStatus {
    fn of(firewall: &Firewall, origins: &Origins, most: usize) -> Self {
        let mut top = BTreeMap::new();
        // `take` spares the walk over millions of counters when no rule is wanted.
        for hit in firewall.hits().take(if most == 0 { 0 } else { usize::MAX }) {
            let rank = (Reverse(hit.packets), hit.index);
            if top.len() < most || top.last_key_value().is_some_and(|(last, _)| rank < *last) {
                top.insert(rank, hit.rule);
            }
            if top.len() > most {
                top.pop_last();
            }
        }
        let hits = top
            .into_iter()
            .map(|((Reverse(packets), index), rule)| RuleHits {
                number: index + 1,
                rule: rule.to_string(),
                origin: origins
                    .get(index)
                    .map(|origin| origin.to_string())
                    .unwrap_or_default(),
                packets,
            });
        let added = firewall.added().list_from(0);
        let added = added.take_while(|_| most > 0).filter(|it| it.packets > 0);
        let added = added.map(|it| RuleHits {
            number: 0,
            rule: it.rule.to_string(),
            origin: ADDED.into(),
            packets: it.packets,
        });
        let mut hits = Vec::from_iter(added.chain(hits));
        hits.sort_by_key(|it| Reverse(it.packets));
        hits.truncate(most);
        Self {
            rules: firewall.len(),
            added_rules: firewall.added().count(),
            bytes: firewall.bytes(),
            hits,
        }
    }
}
