//! `[upf]`: its addresses, bounds and applications. `docs/upf.md` says what they are for.

mod networks;
mod sessions;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use twinpath_core::claims::Tunnels;
use twinpath_core::config::walk::{Item, Table, Walker};
use twinpath_core::config::{Config, Interface, address};
use twinpath_datapath::kernel::MAX_QUEUES;
use twinpath_pfcp::flow::FlowDescription;
use twinpath_rules::diagnostic::quote;

pub use self::networks::Network;
pub use self::sessions::SessionRange;
use crate::rules::{MAX_FILTERS, NetworkIndex};

/// What chains call it.
pub const UPF: &str = "upf";
pub const PFCP_PORT: u16 = 8805;

const MAX_SESSIONS: u32 = 4_000_000;
/// Of N3, and of N4.
const MAX_ADDRESSES: usize = 8;
const MAX_LOCAL: usize = 256;
const MAX_REACHABLE: usize = 256;
const MAX_PEERS: usize = 256;
const MAX_APPLICATIONS: usize = 1024;

const KEYS: &[&str] = &[
    "n4",
    "n3",
    "n3_advertise",
    "n9",
    "pfcp_peers",
    "ue_pools",
    "local",
    "reachable",
    "max_sessions",
    "clamp_mss_to_mtu",
    "burst_ms",
    "tx_queue_by_qfi",
    "buffer_packets",
    "buffer_mib",
    "buffer_seconds",
    "network",
    "application",
    "session",
];

/// The settings of the user plane function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upf {
    /// Where it takes PFCP. Empty for static sessions only.
    pub n4: Vec<IpAddr>,
    /// Where it takes GTP-U. At least one.
    pub n3: Vec<IpAddr>,
    /// What SMFs are told in place of `n3`, at most one of each IP version.
    pub n3_advertise: Vec<IpAddr>,
    /// Those of `n3` that SMFs are given for tunnels from the core side.
    pub n9: Vec<IpAddr>,
    /// Who may speak PFCP. Empty means anybody who is in no data network.
    pub pfcp_peers: Vec<IpNet>,
    /// The host's addresses that subscribers may reach.
    pub local: Vec<IpAddr>,
    /// The base stations, SMFs and parts of their networks that subscribers may reach.
    pub reachable: Vec<IpNet>,
    /// Static ones included.
    pub max_sessions: u32,
    /// The size that subscribers' TCP packets are to stay within.
    pub clamp_mss_to_mtu: Option<u16>,
    /// How far a flow may get ahead of its bit rate.
    pub burst_ms: u32,
    /// Where the user engine sends the packets of a QoS flow.
    pub tx_queue_by_qfi: BTreeMap<u8, u16>,
    /// What one idle session keeps at most.
    pub buffer_packets: u16,
    /// What all of them keep at most.
    pub buffer_mib: u32,
    /// How long a packet is kept.
    pub buffer_seconds: u32,
    /// At least one; the first is the default. No two pools overlap.
    pub networks: Vec<Network>,
    /// Filters by application id.
    pub applications: BTreeMap<String, Vec<FlowDescription>>,
    /// Sorted by TEID. No two sessions share a TEID or an address.
    pub sessions: Vec<SessionRange>,
}

/// Those of a configuration in which some chain names it.
pub fn of(config: &Config) -> Option<&Upf> {
    config.functions.get(UPF)
}

/// `interfaces` are those of the file.
pub(super) fn read(walker: &mut Walker, table: &Table, interfaces: &[Interface]) -> Upf {
    walker.check_keys(table, KEYS);
    let networks = networks::read(walker, table, interfaces);
    let n3 = walker.required(table, "n3", "192.0.2.1");
    if let Some(empty) = n3.filter(Item::is_empty_list) {
        let help = "name the address that base stations send to";
        walker.error(empty.span(), "`n3` is empty", help);
    }
    let [n3, n4] = [n3, table.get("n4")].map(|item| own_addresses(walker, item, &networks));

    let mut number = |key, range| walker.integer(table.get(key)?, range);
    let mut upf = Upf {
        max_sessions: number("max_sessions", 1..=MAX_SESSIONS).unwrap_or(100_000),
        clamp_mss_to_mtu: number("clamp_mss_to_mtu", 576..=9000).map(|mtu| mtu as u16),
        burst_ms: number("burst_ms", 10..=2000).unwrap_or(50),
        buffer_packets: number("buffer_packets", 1..=65_535).unwrap_or(512) as u16,
        buffer_mib: number("buffer_mib", 1..=65_536).unwrap_or(64),
        buffer_seconds: number("buffer_seconds", 1..=86_400).unwrap_or(60),
        n3_advertise: address::one_per_version(walker, table.get("n3_advertise")),
        n9: n9(walker, table.get("n9"), &n3),
        pfcp_peers: pfcp_peers(walker, table.get("pfcp_peers")),
        local: address::values(address::hosts(walker, table.get("local"), MAX_LOCAL)),
        reachable: address::values(address::prefixes(
            walker,
            table.get("reachable"),
            MAX_REACHABLE,
        )),
        applications: applications(walker, table.get("application")),
        tx_queue_by_qfi: tx_queues(walker, table.get("tx_queue_by_qfi")),
        sessions: Vec::new(),
        n3,
        n4,
        networks,
    };
    upf.sessions = sessions::read(walker, table.get("session"), &upf);
    upf
}

fn own_addresses(walker: &mut Walker, item: Option<Item>, networks: &[Network]) -> Vec<IpAddr> {
    let found = address::hosts(walker, item, MAX_ADDRESSES);
    for (item, address) in &found {
        if let Some((_, pool)) = networks::holding(networks, *address) {
            let message = format!("{address} is in the pool {pool}");
            let help = "a subscriber could be given it; use an address outside the pools";
            walker.error(item.span(), message, help);
        }
    }
    address::values(found)
}

fn n9(walker: &mut Walker, item: Option<Item>, n3: &[IpAddr]) -> Vec<IpAddr> {
    let n9 = address::one_per_version(walker, item);
    if let Some((item, stray)) = item.zip(n9.iter().find(|it| !n3.contains(it))) {
        let help = "`n3` lists every address that tunnels end at; add it there";
        walker.error(item.span(), format!("{stray} is not in `n3`"), help);
    }
    n9
}

fn pfcp_peers(walker: &mut Walker, item: Option<Item>) -> Vec<IpNet> {
    if let Some(empty) = item.filter(Item::is_empty_list) {
        let help = "list the SMFs, or remove the key to allow any";
        walker.error(empty.span(), "`pfcp_peers` is empty", help);
    }
    address::values(address::prefixes(walker, item, MAX_PEERS))
}

fn tx_queues(walker: &mut Walker, item: Option<Item>) -> BTreeMap<u8, u16> {
    const HELP: &str = "give QFIs from 1 to 63 a queue each: `tx_queue_by_qfi = { 1 = 3, 9 = 0 }`";
    let mut queues = BTreeMap::new();
    if let Some(item) = item.filter(|item| !item.is_table()) {
        walker.error(item.span(), "`tx_queue_by_qfi` takes a table", HELP);
        return queues;
    }
    let table = item.and_then(|item| walker.open_table(item));
    for entry in table.unwrap_or_default().entries {
        let Some(qfi) = (1..=63).find(|qfi: &u8| qfi.to_string() == entry.key) else {
            let message = format!("{} is not a QFI", quote(entry.key));
            walker.error(entry.key_span(), message, HELP);
            continue;
        };
        let queue = walker.integer(entry, 0..=MAX_QUEUES - 1);
        queues.extend(queue.map(|queue| (qfi, queue as u16)));
    }
    queues
}

fn applications(walker: &mut Walker, list: Option<Item>) -> BTreeMap<String, Vec<FlowDescription>> {
    let mut applications = BTreeMap::new();
    for (count, item) in (1..).zip(walker.list(list)) {
        if !walker.within(item, count, MAX_APPLICATIONS, "applications") {
            break;
        }
        let Some(table) = walker.table(item, &["id", "filters"]) else {
            continue;
        };
        let filters = filters(walker, &table);
        let id = walker.required(&table, "id", "video");
        let Some((item, id)) = id.and_then(|item| Some((item, walker.string(item)?))) else {
            continue;
        };
        if applications.insert(id.to_owned(), filters).is_some() {
            let message = format!("the application {} appears twice", quote(id));
            walker.error(item.span(), message, "list all its filters in one section");
        }
    }
    applications
}

fn filters(walker: &mut Walker, table: &Table) -> Vec<FlowDescription> {
    const EXAMPLE: &str = "permit out 6 from 203.0.113.0/24 443 to assigned";
    let list = walker.required(table, "filters", EXAMPLE);
    let (mut filters, mut expanded) = (Vec::new(), 0);
    for item in walker.one_or_list(list) {
        let flow: FlowDescription = match walker.string(item).map(str::parse) {
            Some(Ok(flow)) => flow,
            Some(Err(error)) => {
                walker.error(item.span(), error.to_string(), format!("write `{EXAMPLE}`"));
                continue;
            }
            None => continue,
        };
        expanded += flow.remote.ports.len().max(1) * flow.subscriber.ports.len().max(1);
        if expanded > MAX_FILTERS {
            let message = format!("this is beyond the limit of {MAX_FILTERS} filters in a session");
            let help = "each pair of port ranges counts as one; merge prefixes or ranges";
            walker.error(item.span(), message, help);
            break;
        }
        filters.push(flow);
    }
    filters
}

impl Upf {
    /// How many static sessions there are.
    pub fn static_sessions(&self) -> usize {
        self.sessions.iter().map(|range| range.count as usize).sum()
    }

    /// The network in which a subscriber could have `address`.
    pub fn network_of_subscriber(&self, address: IpAddr) -> Option<NetworkIndex> {
        let (network, _) = networks::holding(&self.networks, address)?;
        (!self.local.contains(&address)).then_some(network)
    }

    /// The pools of all networks.
    pub fn pools(&self) -> impl Iterator<Item = IpNet> + Clone {
        let all = self.networks.iter().flat_map(|network| &network.ue_pools);
        all.copied()
    }

    /// The gateways of all networks, each once.
    pub fn gateways(&self) -> BTreeSet<IpAddr> {
        let all = self.networks.iter().flat_map(|network| &network.gateways);
        all.copied().collect()
    }

    pub fn tunnels(&self) -> Tunnels {
        Tunnels {
            ends: self.n3.clone(),
            signalling: self.n4.iter().map(|&it| (it, PFCP_PORT).into()).collect(),
            subscribers: self.pools().collect(),
            gateways: self.gateways().into_iter().collect(),
            network_interfaces: self
                .networks
                .iter()
                .flat_map(|it| it.interface.clone())
                .collect(),
        }
    }

    /// The keys that differ in `new` and cannot be reloaded.
    pub(super) fn needs_restart(&self, new: &Self) -> impl Iterator<Item = &'static str> {
        // Sessions name their network by its position, and keep their addresses.
        let pairs = || self.networks.iter().zip(&new.networks);
        let moved = new.networks.len() < self.networks.len()
            || pairs().any(|(was, is)| was.name != is.name);
        let shrunk = pairs().any(|(was, is)| {
            let kept = |pool| is.ue_pools.iter().any(|wider| wider.contains(pool));
            !was.ue_pools.iter().all(kept)
        });
        let keys = [
            ("upf.n4", self.n4 != new.n4),
            ("upf.n3", self.n3 != new.n3),
            ("upf.max_sessions", self.max_sessions != new.max_sessions),
            ("upf.network (removed, renamed or moved)", moved),
            ("upf.ue_pools (removed or narrowed)", shrunk && !moved),
        ];
        keys.into_iter()
            .filter_map(|(key, changed)| changed.then_some(key))
    }
}
