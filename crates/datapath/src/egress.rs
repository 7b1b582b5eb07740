//! The tables of the egress stage: routes, ports and neighbours.

use std::collections::HashMap;
use std::net::IpAddr;

use bytemuck::Zeroable;
use ipnet::IpNet;

use crate::flow::family;
use crate::function::EGRESS;
use crate::layout::{
    self, egress_hop, egress_limit, egress_port, egress_settings, tp_addr, tp_exit, tp_flow,
};
use crate::lease::Lease;
use crate::{Dataplane, Inserted, Instance, Result, Table, raw_addr, trie};

/// Neighbours beyond these are reached through Linux.
const MAX_NEIGHBOURS: u32 = 65_536;
/// The finest share of a multipath route's flows that a hop can get is one in this many.
const MAX_ROW: u64 = 256;

/// An interface that chains run on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Port {
    /// Its Ethernet address.
    pub mac: [u8; 6],
    /// The source of the ICMP errors that leave by it, IPv4 and IPv6.
    pub icmp_sources: [Option<IpAddr>; 2],
    /// It runs generic XDP.
    pub generic: bool,
    /// Native XDP can send through it.
    pub takes_xdp_frames: bool,
    /// Linux has VLAN devices on it.
    pub has_vlans: bool,
    /// Its MTU.
    pub mtu: u32,
}

/// One way to a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hop {
    /// The interface.
    pub ifindex: u32,
    /// Its number, if it is a port.
    pub port: Option<u16>,
    /// `None` if the destination is on the link.
    pub gateway: Option<IpAddr>,
    /// The longest IP packet.
    pub mtu: u32,
    /// Its share of the route's flows, from 1.
    pub weight: u32,
}

/// Where a route leads.
#[derive(Clone, Debug)]
pub enum Target {
    /// To this host.
    Local,
    /// Wherever Linux sends it.
    Linux,
    /// Over one of these, of which there is at least one.
    Via(Vec<Hop>),
}

/// The MAC addresses of the neighbours, which change while packets read them.
pub struct Neighbours(Table, Lease);

fn neighbour_key(ifindex: u32, address: IpAddr) -> tp_flow {
    let [a, b, c, d] = ifindex.to_ne_bytes();
    tp_flow::new(
        tp_addr::zeroed(),
        raw_addr(address),
        [a, b, c, d, 0, family(address), 0, 0],
    )
}

impl Neighbours {
    /// An empty table.
    pub fn new(dataplane: &Dataplane) -> Result<Self> {
        Self::with_room(dataplane, MAX_NEIGHBOURS)
    }

    fn with_room(dataplane: &Dataplane, room: u32) -> Result<Self> {
        Ok(Self(dataplane.plain_table(room)?, Lease::new(dataplane)?))
    }

    /// For how long they hold, and the routes that lead to them.
    pub fn lease(&self) -> &Lease {
        &self.1
    }

    /// Adds, changes or removes a neighbour. While it changes, packets for it go through Linux.
    /// False if there was no room for it.
    pub fn set(&self, ifindex: u32, address: IpAddr, mac: Option<[u8; 6]>) -> bool {
        let key = neighbour_key(ifindex, address);
        if let Some(old) = self.0.get(&key, 0) {
            self.0.remove(&old);
        }
        let Some([a, b, c, d, e, f]) = mac else {
            return true;
        };
        let mut value = tp_flow::zeroed();
        value.src.word[0] = u64::from_ne_bytes([a, b, c, d, e, f, 0, 0]);
        self.0
            .insert([key, value], layout::TP_FIRM, layout::TP_FOREVER, 0)
            == Inserted::Yes
    }

    /// The neighbours that packets have gone to since the last call.
    pub fn take_used(&self) -> Vec<(u32, IpAddr)> {
        let used = self
            .0
            .entries(0)
            .filter(|n| n.state() & layout::EGRESS_NEIGHBOUR_USED != 0);
        let named = used.map(|neighbour| {
            self.0.set_state(&neighbour, layout::TP_FIRM);
            let key = neighbour.key();
            let [a, b, c, d, ..] = key.word();
            (u32::from_ne_bytes([a, b, c, d]), key.address(key.dst))
        });
        named.collect()
    }
}

/// An egress stage with these ports and routes. Routes beyond what a trie holds are a case for
/// Linux, and as any of them might be the longest match, so are all others then.
pub fn instance(
    dataplane: &Dataplane,
    neighbours: &Neighbours,
    ports: &[Port],
    routes: impl IntoIterator<Item = (IpNet, Target)>,
) -> Result<Instance> {
    let mut hops = Vec::new();
    let mut rows = HashMap::new();
    let mut value = |target| match target {
        Target::Local => layout::EGRESS_LOCAL,
        Target::Linux => layout::EGRESS_LINUX,
        Target::Via(ways) => *rows.entry(ways).or_insert_with_key(|ways: &Vec<Hop>| {
            let first = hops.len() as u32;
            hops.extend(row(ways));
            layout::EGRESS_FIRST_HOP + first
        }),
    };
    let mut prefixes: Vec<_> = routes
        .into_iter()
        .map(|(net, target)| (net, value(target)))
        .collect();
    if prefixes.len() > trie::MAX_PREFIXES || hops.len() >= trie::MAX_VALUE as usize {
        // What is for this host stays known, as guarded packets must not get there.
        prefixes.retain(|&(_, value)| value == layout::EGRESS_LOCAL);
    }
    assemble(dataplane, false, neighbours, ports, &hops, prefixes)
}

/// An egress stage without routes, for a chain that has no interfaces.
pub fn offline(dataplane: &Dataplane) -> Result<Instance> {
    assemble(
        dataplane,
        true,
        &Neighbours::with_room(dataplane, 1)?,
        &[],
        &[],
        Vec::new(),
    )
}

/// Each of `ways`, as often as its weight says.
fn row(ways: &[Hop]) -> Vec<egress_hop> {
    let total: u64 = ways.iter().map(|way| u64::from(way.weight)).sum();
    let copies = |way: &Hop| match ways.len() {
        1 => 1,
        _ => (u64::from(way.weight) * total.min(MAX_ROW) / total).max(1) as usize,
    };
    let length = ways.iter().map(copies).sum::<usize>() as u32;
    let raw = |way: &Hop| egress_hop {
        gateway: way.gateway.map_or(tp_addr::zeroed(), raw_addr),
        gateway_family: way.gateway.map_or(0, |gateway| family(gateway).into()),
        ifindex: way.ifindex,
        mtu: way.mtu,
        row: length,
        port: way.port.unwrap_or(layout::EGRESS_NO_PORT as u16),
    };
    ways.iter()
        .flat_map(|way| std::iter::repeat_n(raw(way), copies(way)))
        .collect()
}

fn assemble(
    dataplane: &Dataplane,
    offline: bool,
    neighbours: &Neighbours,
    ports: &[Port],
    hops: &[egress_hop],
    prefixes: Vec<(IpNet, u32)>,
) -> Result<Instance> {
    let ports = ports.iter().map(|port| egress_port {
        address: port
            .icmp_sources
            .map(|source| source.map_or(tp_addr::zeroed(), raw_addr)),
        mac: bytemuck::cast(port.mac),
        generic: port.generic.into(),
        takes_xdp_frames: port.takes_xdp_frames.into(),
        has_vlans: port.has_vlans.into(),
        mtu: port.mtu,
    });
    let mut arrays: Vec<_> = neighbours.0.arrays("neighbours").collect();
    arrays.push(("mirror_lease".into(), neighbours.lease().0.clone()));
    arrays.push((
        "routes".into(),
        dataplane.array_of(&trie::longest_prefix(prefixes))?,
    ));
    arrays.push(("hops".into(), dataplane.array_of(hops)?));
    arrays.push((
        "ports".into(),
        dataplane.array_of(&ports.collect::<Vec<_>>())?,
    ));
    arrays.push((
        "icmp_limit".into(),
        dataplane.array::<egress_limit>(1)?.share(),
    ));
    let exits = match dataplane.trunks() {
        Some(trunks) => trunks.exits.clone(),
        None => dataplane.array::<tp_exit>(1)?.share(),
    };
    arrays.push(("exits".into(), exits));
    Instance::new(
        dataplane,
        &EGRESS,
        &egress_settings {
            offline: offline.into(),
            stacked: dataplane.trunks().is_some().into(),
        },
        arrays,
    )
}
