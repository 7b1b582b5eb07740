//! What the packet path is told, as plain values.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use bytemuck::Zeroable;
use ipnet::IpNet;
use twinpath_datapath::layout::{
    self, tp_trie_slot, upf_addresses, upf_network, upf_port, upf_settings,
};
use twinpath_datapath::{raw_addr, trie};

use super::index::Index;
use crate::rules::NetworkIndex;

/// Addresses in [`Settings::n3`], and in [`Settings::n4`].
pub const MAX_N3: usize = layout::UPF_MAX_ADDRESSES as usize;
pub const MAX_NETWORKS: usize = 1024;
pub const MAX_SESSIONS: u32 = 1 << 23;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// Our GTP-U addresses. A tunnel is sent from the one that shares the longest prefix with its
    /// peer. They last as long as the plane.
    pub n3: Vec<IpAddr>,
    /// What peers know as our GTP-U address, if that is another: one for each family at most.
    pub advertised: Vec<IpAddr>,
    /// Our PFCP addresses.
    pub n4: Vec<IpAddr>,
    /// Their UDP port.
    pub n4_port: u16,
    /// The host's other addresses.
    pub host: Vec<IpAddr>,
    /// Further addresses that no subscriber may reach.
    pub guarded: Vec<IpAddr>,
    /// Addresses of this host that subscribers may reach, except on the ports of GTP and PFCP.
    pub local: Vec<IpAddr>,
    /// Networks that no subscriber may reach, apart from the pools in them.
    pub closed: Vec<IpNet>,
    /// Exceptions from those, from `guarded`, and from the SMFs and the tunnels' peers. The ports
    /// of GTP and PFCP stay closed.
    pub reachable: Vec<IpNet>,
    /// By [`NetworkIndex`]; at least one.
    pub networks: Vec<Network>,
    /// By the port's index. A port that is missing has the default.
    pub ports: Vec<PortRole>,
    /// Sizes the tables, and bounds [`Seid::slot`](crate::n4::Seid::slot). It lasts as long as the
    /// plane.
    pub max_sessions: u32,
    /// A longer tunnel packet over IPv6 takes the slow path, to be fragmented.
    pub n3_mtu: u16,
    /// A longer uplink packet for a gateway takes the slow path, to be fragmented or answered.
    pub gateway_mtu: Option<u16>,
    /// Lowers the MSS in SYNs, both ways, so that packets fit this MTU; at least 576.
    pub clamp_mtu: Option<u16>,
    /// How far ahead of its bit rate traffic may get. The clock ticks every 1 to 10 ms, and a
    /// burst below that loses a part of the rate.
    pub burst: Duration,
    /// By QFI, from 1 to 63: the Tx queue that the user engine sends its packets on.
    pub tx_queues: BTreeMap<u8, u16>,
    /// What one session buffers at most, unless the SMF suggests less.
    pub buffer_packets: u16,
    /// What all sessions buffer at most.
    pub buffer_bytes: usize,
    /// How long a packet is buffered at most.
    pub buffer_time: Duration,
    /// No error indication is sent for this long after the start: TS 23.527 4.3.2.
    pub quiet_start: Duration,
    /// How often each tunnel peer is sent an echo request.
    pub echo_interval: Option<Duration>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            n3: Vec::new(),
            advertised: Vec::new(),
            n4: Vec::new(),
            n4_port: 8805,
            host: Vec::new(),
            guarded: Vec::new(),
            local: Vec::new(),
            closed: Vec::new(),
            reachable: Vec::new(),
            networks: vec![Network::default()],
            ports: Vec::new(),
            max_sessions: 65_536,
            n3_mtu: 1500,
            gateway_mtu: None,
            clamp_mtu: None,
            burst: Duration::from_millis(50),
            tx_queues: BTreeMap::new(),
            buffer_packets: 512,
            buffer_bytes: 64 << 20,
            buffer_time: Duration::from_secs(60),
            quiet_start: Duration::ZERO,
            // TS 29.281 7.2.1 allows no more.
            echo_interval: Some(Duration::from_secs(60)),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    /// Its subscribers' addresses. A packet for one that has no session is dropped.
    pub pools: Vec<IpNet>,
    /// Where its uplink goes, whatever the routes say: one for each family at most.
    pub gateways: Vec<IpAddr>,
}

impl Network {
    pub(super) fn gateway(&self, ipv4: bool) -> Option<IpAddr> {
        self.gateways.iter().copied().find(|g| g.is_ipv4() == ipv4)
    }
}

/// What an interface is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRole {
    /// GTP-U for our addresses may arrive here.
    pub n3: bool,
    /// PFCP for our addresses may arrive here.
    pub n4: bool,
    /// The functions after `upf` are those that a tunnel from this host itself must pass.
    pub is_strictest: bool,
    /// The data network that plain packets come from. With `None`, the pools tell, but a network
    /// that some port names is then out of reach.
    pub network: Option<NetworkIndex>,
}

impl Default for PortRole {
    fn default() -> Self {
        Self {
            n3: true,
            n4: true,
            is_strictest: true,
            network: None,
        }
    }
}

/// Of the ports for N3, or of all if there is none, the first with the most functions after `upf`.
/// A tunnel that came by no port, as from an SGW-U on this host, must not escape them.
/// `ports` has, for each, whether it is for N3 and the number of those functions.
pub(crate) fn strictest_port(ports: impl Iterator<Item = (bool, usize)>) -> Option<usize> {
    let first = ports
        .enumerate()
        .min_by_key(|&(_, rank)| std::cmp::Reverse(rank));
    first.map(|(at, _)| at)
}

pub(super) const ANY_NETWORK: u16 = layout::UPF_ANY_NETWORK as u16;

pub(super) fn family(address: IpAddr) -> u8 {
    if address.is_ipv4() { 4 } else { 6 }
}

fn raw_addresses(addresses: &[IpAddr]) -> upf_addresses {
    let mut raw = upf_addresses::zeroed();
    raw.count = addresses.len() as u64;
    for (at, &address) in addresses.iter().enumerate() {
        raw.address[at] = raw_addr(address);
        raw.family[at] = family(address);
    }
    raw
}

impl Settings {
    /// With `ports` in the place of our own.
    pub(super) fn raw(&self, index: &Index, ports: &[PortRole]) -> upf_settings {
        assert!(self.n3.len() <= MAX_N3 && self.n4.len() <= MAX_N3);
        assert!((1..=MAX_NETWORKS).contains(&self.networks.len()));
        let port = |at| {
            let port: PortRole = ports.get(at).copied().unwrap_or_default();
            let flags = u32::from(port.n3) * layout::UPF_PORT_N3
                + u32::from(port.n4) * layout::UPF_PORT_N4
                + u32::from(port.is_strictest) * layout::UPF_PORT_STRICTEST;
            upf_port {
                flags: flags as u16,
                network: port.network.unwrap_or(ANY_NETWORK),
            }
        };
        upf_settings {
            seed: index.seed,
            runs: index.runs,
            has_hints: (index.hints.count() > 1).into(),
            burst: (self.burst.as_nanos() as u64) << layout::UPF_TICK_BITS,
            n3_mtu: self.n3_mtu.into(),
            n4_port_be: self.n4_port.to_be(),
            clamp_mtu: self.clamp_mtu.unwrap_or(0),
            gateway_mtu: self.gateway_mtu.unwrap_or(0),
            has_networks: (self.networks.len() > 1).into(),
            has_gateways: self.networks.iter().any(|n| !n.gateways.is_empty()).into(),
            n3: raw_addresses(&self.n3),
            n4: raw_addresses(&self.n4),
            ports: std::array::from_fn(port),
            has_tx_queues: (!self.tx_queues.is_empty()).into(),
            tx_queues: std::array::from_fn(|qfi| {
                let queue = self.tx_queues.get(&(qfi as u8));
                queue.map_or(0, |queue| queue + 1)
            }),
            ..Zeroable::zeroed()
        }
    }

    pub(super) fn raw_networks(&self) -> Vec<upf_network> {
        let raw = |(index, network): (NetworkIndex, &Network)| upf_network {
            has_port: self
                .ports
                .iter()
                .any(|port| port.network == Some(index))
                .into(),
            gateway: [true, false]
                .map(|ipv4| network.gateway(ipv4).map_or(Zeroable::zeroed(), raw_addr)),
        };
        (0..).zip(&self.networks).map(raw).collect()
    }

    /// An address of our own may lie in a pool, and is no subscriber's.
    pub(super) fn pools(&self) -> Vec<tp_trie_slot> {
        let networks = (1..).zip(&self.networks);
        let pools = networks.flat_map(|(n, network)| network.pools.iter().map(move |&p| (p, n)));
        let ours = self.n3.iter().chain(&self.n4).chain(&self.local);
        trie::longest_prefix(pools.chain(ours.map(|&address| (address.into(), 0))))
    }

    pub(super) fn is_host(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.n3.contains(&address) || self.host.contains(&address)
    }

    pub(super) fn pools_hold(&self, prefix: IpNet) -> bool {
        let mut pools = self.networks.iter().flat_map(|network| &network.pools);
        pools.any(|pool| pool.contains(&prefix))
    }

    pub(super) fn limits(&self) -> Vec<tp_trie_slot> {
        let pools = self.networks.iter().flat_map(|network| &network.pools);
        let longest = |all: &mut dyn Iterator<Item = &IpNet>, prefix: &IpNet| {
            let around = all.filter(|it| it.contains(prefix));
            around.map(IpNet::prefix_len).max()
        };
        let limit = |prefix: &IpNet| {
            let closed =
                longest(&mut self.closed.iter(), prefix) > longest(&mut pools.clone(), prefix);
            let reachable = longest(&mut self.reachable.iter(), prefix).is_some();
            u32::from(closed) * layout::UPF_CLOSED + u32::from(reachable) * layout::UPF_REACHABLE
        };
        let all = self
            .closed
            .iter()
            .chain(&self.reachable)
            .chain(pools.clone());
        trie::longest_prefix(all.map(|prefix| (*prefix, limit(prefix))))
    }

    /// Which of `n3` sends to `peer`. `None` if none is of its family.
    pub(super) fn source_for(&self, peer: IpAddr) -> Option<usize> {
        let differing = |ours: IpAddr| match (ours, peer) {
            (IpAddr::V4(a), IpAddr::V4(b)) => Some((a.to_bits() ^ b.to_bits()).checked_ilog2()),
            (IpAddr::V6(a), IpAddr::V6(b)) => Some((a.to_bits() ^ b.to_bits()).checked_ilog2()),
            _ => None,
        };
        let candidates = self.n3.iter().enumerate();
        let ranked = candidates.filter_map(|(at, &ours)| Some((differing(ours)?, at)));
        ranked.min().map(|(_, at)| at)
    }
}
