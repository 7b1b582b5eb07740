//! What each interface faces: base stations, SMFs or a data network.
//!
//! The configuration does not say, so the host's addresses and routes must.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use twinpath_core::config::{Config, Interface};
use twinpath_core::host::{Host, exits};
use twinpath_host::{Family, Link, everywhere};

use super::aside;
use crate::config::{self, UPF};
use crate::plane;

/// A link with more routes than this leads to a data network, whatever addresses it has.
const MAX_INNER_ROUTES: usize = 256;
/// A prefix this short is a default route, or half of one.
const DEFAULT_ROUTE_BITS: u8 = 3;

/// The default makes every port everything, and closes nothing.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Sides {
    pub ports: Vec<plane::PortRole>,
    pub n3_mtu: Option<u16>,
    pub gateway_mtu: Option<u16>,
    /// Of all interfaces.
    pub addresses: Vec<IpAddr>,
    /// Those of `n3` and `n4` that the host lacks, each with its key.
    pub missing: Vec<(&'static str, IpAddr)>,
    /// The networks of base stations and SMFs.
    pub closed: Vec<IpNet>,
    /// By interface: the port with `upf` that its packets arrive at.
    pub arrivals: BTreeMap<u32, u16>,
    pub exposure: aside::Exposure,
    /// Why the UPF steps aside, if it does.
    pub aside: Option<aside::Reason>,
    /// Linux may forward the IPv4 uplink, as it would from the interfaces that tunnels arrive at.
    pub forwards: bool,
    /// Those of `local` that the host has. Subscribers can answer only these.
    pub sources: Vec<IpAddr>,
    /// By interface: the sources that PFCP is taken from there.
    pfcp_sources: BTreeMap<u32, Vec<IpNet>>,
    /// PFCP is taken on every other interface.
    open_elsewhere: bool,
}

/// The subnets in which `link` has one of `addresses`.
fn subnets<'a>(link: &'a Link, addresses: &'a [IpAddr]) -> impl Iterator<Item = IpNet> {
    let own = link.addresses.iter().map(|it| it.net);
    let own = own.filter(|net| addresses.contains(&net.addr()) && !net.addr().is_loopback());
    own.map(|net| net.trunc())
}

fn holds(link: &Link, addresses: &[IpAddr]) -> bool {
    subnets(link, addresses).next().is_some()
}

/// Whether what arrives at `port` can be for `link`.
fn carries(port: &Link, link: &Link) -> bool {
    let mut beneath = [Some(port.ifindex), port.master].into_iter().flatten();
    beneath.any(|ifindex| ifindex == link.ifindex || Some(ifindex) == link.lower)
}

struct Topology<'a> {
    upf: &'a config::Upf,
    host: &'a Host<'a>,
    /// By port: its device, if it has that and `upf`.
    ports: Vec<Option<&'a Link>>,
    /// By interface, up to one more than [`MAX_INNER_ROUTES`].
    routed: BTreeMap<u32, Vec<IpNet>>,
}

impl Topology<'_> {
    fn port_of(&self, link: &Link) -> Option<usize> {
        let find =
            |fits: &dyn Fn(&Link) -> bool| self.ports.iter().position(|it| it.is_some_and(fits));
        find(&|port| port.ifindex == link.ifindex).or_else(|| find(&|port| carries(port, link)))
    }

    /// By port: whether packets for `addresses` are expected there. They are where one of them is,
    /// and everywhere if one is on no port, as on a loopback device.
    fn facing(&self, addresses: &[IpAddr], all_ports: &[Option<&Link>]) -> Vec<bool> {
        let is_at = |port: &Option<&Link>, address: IpAddr| {
            let mut holders = self.host.links.iter().filter(|it| holds(it, &[address]));
            port.is_some_and(|port| holders.any(|link| carries(port, link)))
        };
        let everywhere = addresses.iter().any(|&address| {
            self.host.has(address)
                && !address.is_loopback()
                && !all_ports.iter().any(|port| is_at(port, address))
        });
        let faces = |port| everywhere || addresses.iter().any(|&it| is_at(port, it));
        all_ports.iter().map(faces).collect()
    }

    /// The interfaces that lead to a data network. `named` are the ports that networks name.
    fn data_links(&self, named: &[&Link]) -> BTreeSet<u32> {
        let (upf, links) = (self.upf, self.host.links);
        let is_wide = |routes: &Vec<IpNet>| {
            routes.len() > MAX_INNER_ROUTES
                || (routes.iter()).any(|it| it.prefix_len() <= DEFAULT_ROUTE_BITS)
        };
        let wide = self.routed.iter().filter(|(_, routes)| is_wide(routes));
        let mut data: BTreeSet<_> = wide.map(|(&ifindex, _)| ifindex).collect();
        data.extend((upf.gateways().into_iter()).flat_map(|it| self.host.exits_to(it)));
        data.extend(named.iter().map(|link| link.ifindex));
        let served = links.iter().filter(|it| self.port_of(it).is_some());
        let served: Vec<_> = served
            .filter(|it| self.routed.contains_key(&it.ifindex))
            .collect();
        let with = |n3, n4| {
            let fit = served
                .iter()
                .filter(move |it| (holds(it, &upf.n3), holds(it, &upf.n4)) == (n3, n4));
            fit.map(|it| it.ifindex)
        };
        data.extend(with(false, false));
        // The downlink must arrive somewhere.
        let has_one = |data: &BTreeSet<u32>| served.iter().any(|it| data.contains(&it.ifindex));
        if !has_one(&data) {
            data.extend(with(false, true));
        }
        if !has_one(&data) {
            data.extend(served.iter().map(|it| it.ifindex));
        }
        data
    }

    /// Where an interface is for N3 or N4 alone, that is all which the host routes there.
    fn closed(&self, data: &BTreeSet<u32>) -> Vec<IpNet> {
        let own = [&self.upf.n3[..], &self.upf.n4].concat();
        let mut closed = Vec::new();
        for link in self.host.links.iter().filter(|it| holds(it, &own)) {
            closed.extend(subnets(link, &own));
            if !data.contains(&link.ifindex) {
                closed.extend(self.routed.get(&link.ifindex).into_iter().flatten());
            }
        }
        closed.sort();
        closed.dedup();
        closed
    }

    /// A listed SMF may speak from a data network, if it is there.
    fn pfcp_sources_for_listed(&self, data: &BTreeSet<u32>) -> BTreeMap<u32, Vec<IpNet>> {
        let mut pfcp_sources: BTreeMap<_, _> = data.iter().map(|&it| (it, Vec::new())).collect();
        for &peer in &self.upf.pfcp_peers {
            let within = self.host.routes.overlapping(peer);
            let within = within.filter(|it| peer.contains(&it.prefix));
            for route in within.chain(self.host.routes.route_to(peer)) {
                for ifindex in exits(route) {
                    let sources = pfcp_sources
                        .get_mut(&ifindex)
                        .filter(|it| it.last() != Some(&peer));
                    sources.into_iter().for_each(|sources| sources.push(peer));
                }
            }
        }
        pfcp_sources
    }

    /// Without a list: on an interface for N3 or N4 that is no data network's. If it is one too,
    /// then from the subnet of the N4 address, unless the downlink is all that the port is for.
    fn pfcp_sources_for_anybody(&self, data: &BTreeSet<u32>) -> BTreeMap<u32, Vec<IpNet>> {
        let (n3, n4) = (&self.upf.n3, &self.upf.n4);
        let links = self.host.links.iter();
        let pfcp_sources = links
            .filter(|it| holds(it, n3) || holds(it, n4))
            .map(|link| {
                let sources = if !data.contains(&link.ifindex) {
                    [true, false].map(everywhere).into()
                } else if holds(link, n3) || self.port_of(link).is_none() {
                    subnets(link, n4).collect()
                } else {
                    Vec::new()
                };
                (link.ifindex, sources)
            });
        pfcp_sources.collect()
    }
}

impl Sides {
    /// `strays` are the subscribers that are in no pool.
    pub fn find(upf: &config::Upf, config: &Config, host: &Host, strays: Vec<IpNet>) -> Self {
        let interfaces = &config.interfaces;
        let devices: Vec<_> = interfaces.iter().map(|it| host.link_of(it)).collect();
        let mut routed = BTreeMap::<_, Vec<_>>::new();
        for route in host.routes.iter() {
            for ifindex in exits(route) {
                let prefixes = routed.entry(ifindex).or_default();
                prefixes.extend((prefixes.len() <= MAX_INNER_ROUTES).then_some(route.prefix));
            }
        }
        let with_upf = devices.iter().zip(interfaces);
        let topology = Topology {
            ports: with_upf
                .map(|(link, it)| link.filter(|_| it.has(UPF)))
                .collect(),
            upf,
            host,
            routed,
        };
        let network_of = |interface: &Interface| {
            let mut networks = (0..).zip(&upf.networks);
            let own = networks.find(|(_, it)| it.interface.as_ref() == Some(&interface.name));
            own.map(|(index, _)| index)
        };
        let named = devices.iter().zip(interfaces);
        let named = named.filter_map(|(link, it)| link.filter(|_| network_of(it).is_some()));
        let data = topology.data_links(&named.collect::<Vec<_>>());
        let [n3, n4] = [&upf.n3, &upf.n4].map(|addresses| topology.facing(addresses, &devices));
        let n3_links = devices.iter().zip(&n3).filter(|(_, n3)| **n3);
        let is_open = |link: &Link| host.filters.forwards(link.ifindex, Family::V4);
        let mut tunnel_ends = topology.ports.iter().zip(&n3).filter(|(_, n3)| **n3);
        let forwards = tunnel_ends.all(|(link, _)| link.is_none_or(is_open));
        let mtus = n3_links.filter_map(|(link, _)| (*link)?.mtu.try_into().ok());
        let own = (upf.n3.iter().map(|&it| ("n3", it))).chain(upf.n4.iter().map(|&it| ("n4", it)));
        let arrival = |link: &Link| Some((link.ifindex, topology.port_of(link)? as u16));
        let exposure = aside::Exposure::of(upf, config, host, strays);
        let mut sides = Self {
            sources: Vec::from_iter(upf.local.iter().copied().filter(|&it| host.has(it))),
            aside: exposure.reason(host.filters),
            exposure,
            forwards,
            ports: Vec::new(),
            n3_mtu: mtus.min(),
            gateway_mtu: (upf.gateways().into_iter().flat_map(|it| host.exits_to(it)))
                .filter_map(|ifindex| host.links.get(ifindex)?.mtu.try_into().ok())
                .min(),
            addresses: (host.links.iter().flat_map(|link| &link.addresses))
                .map(|it| it.net.addr())
                .collect(),
            missing: own.filter(|(_, address)| !host.has(*address)).collect(),
            closed: topology.closed(&data),
            arrivals: host.links.iter().filter_map(arrival).collect(),
            open_elsewhere: !upf.pfcp_peers.is_empty(),
            pfcp_sources: match upf.pfcp_peers.is_empty() {
                true => topology.pfcp_sources_for_anybody(&data),
                false => topology.pfcp_sources_for_listed(&data),
            },
        };
        let takes_pfcp = |link: &Link| match sides.pfcp_sources.get(&link.ifindex) {
            Some(sources) => !sources.is_empty(),
            None => sides.open_elsewhere,
        };
        let is_n3 = |at: usize| n3[at] && interfaces[at].has(UPF);
        let after_upf = |at: usize| {
            interfaces[at]
                .chain
                .iter()
                .skip_while(|it| *it != UPF)
                .skip(1)
        };
        let ranks = (0..interfaces.len()).map(|at| (is_n3(at), after_upf(at).count()));
        let strictest = plane::strictest_port(ranks);
        let ports = interfaces.iter().enumerate().map(|(at, interface)| {
            let mut above = host
                .links
                .iter()
                .filter(|it| devices[at].is_some_and(|port| carries(port, it)));
            plane::PortRole {
                n3: is_n3(at),
                is_strictest: strictest.is_some_and(|it| after_upf(it).eq(after_upf(at))),
                n4: n4[at] && above.any(takes_pfcp),
                network: network_of(interface),
            }
        });
        sides.ports = ports.collect();
        sides
    }

    /// Whether another host could speak PFCP without being listed.
    pub fn takes_pfcp(&self) -> bool {
        self.pfcp_sources
            .values()
            .any(|sources| !sources.is_empty())
    }

    /// Whether PFCP from another host is taken on this interface.
    pub fn admits(&self, ifindex: u32, source: IpAddr) -> bool {
        match self.pfcp_sources.get(&ifindex) {
            Some(sources) => sources.iter().any(|it| it.contains(&source)),
            None => self.open_elsewhere,
        }
    }
}
