//! Describes the ports, and the devices above them, to the egress stage.

use twinpath_core::config::HostFilterMode;
use twinpath_datapath::egress::{self, Arrival, Device, Upper};
use twinpath_host::filters::{Answers, FAMILIES, Facts, HostFilters};
use twinpath_host::{Link, LinkKind, Links, Macvlan};

use crate::ports::Port;

pub(super) struct Devices<'a> {
    pub links: &'a Links,
    pub ports: &'a [Port],
    pub filters: &'a HostFilters,
    pub mode: HostFilterMode,
}

/// A device of the egress stage, and one of the links whose filters count for it.
pub(super) struct StandIn {
    device: u32,
    link: u32,
    /// What leaves by the link leaves by the device.
    sends: bool,
}

impl StandIn {
    /// `None` if the link has gone.
    pub fn device(&self, facts: &Facts, mode: HostFilterMode) -> Option<Device> {
        let mut device = filtered(self.device, facts.answers(self.link)?, mode);
        device.shaped = device.shaped.map(|shaped| shaped && self.sends);
        Some(device)
    }
}

/// A device without its Ethernet address.
fn filtered(ifindex: u32, answers: Answers, mode: HostFilterMode) -> Device {
    let holds = mode == HostFilterMode::Linux;
    let arrival =
        |family: usize| match (answers.arriving[family], answers.settings.forwards[family]) {
            (false, true) => Arrival::Open,
            _ if !holds => Arrival::Ignored,
            (true, _) => Arrival::Filtered,
            (false, false) => Arrival::Closed,
        };
    Device {
        ifindex,
        arrival: [0, 1].map(arrival),
        shaped: answers.leaving.map(|shaped| holds && shaped),
        filters_tunnels: holds && answers.tunnels,
        rp_filter: answers.settings.rp_filter,
        ..Device::default()
    }
}

impl Devices<'_> {
    fn device(&self, link: &Link) -> Device {
        Device {
            mac: link.mac,
            ..filtered(link.ifindex, self.filters.answers(link.ifindex), self.mode)
        }
    }

    fn is_port(&self, link: &Link) -> bool {
        self.ports.iter().any(|port| port.ifindex == link.ifindex)
    }

    /// The devices that what a port's chain has handled may go on to, the nearest first.
    fn above(&self, port: &Port) -> Vec<&Link> {
        let mut found = Vec::from_iter(self.links.get(port.ifindex));
        let mut next = 0;
        while let Some(&below) = found.get(next) {
            let is_above = |link: &&Link| match link.kind {
                LinkKind::Bridge | LinkKind::Bond => below.master == Some(link.ifindex),
                // A lower device gives a VLAN's frames to its own chain alone.
                LinkKind::Vlan if port.options.stacked && self.is_port(link) => false,
                _ => link.ethernet && link.lower == Some(below.ifindex),
            };
            let above = self.links.iter().filter(is_above);
            // Linux allows no cycle, but a dump is not a snapshot.
            let new = above.filter(|link| found.iter().all(|it| it.ifindex != link.ifindex));
            found.extend(Vec::from_iter(new));
            next += 1;
        }
        found.into_iter().skip(1).collect()
    }

    pub fn port(&self, port: &Port) -> egress::EgressPort {
        let Some(link) = self.links.get(port.ifindex) else {
            return egress::EgressPort::default();
        };
        // A frame for the port's address may be for any device above that has the same.
        let mut device = self.device(link);
        for twin in self.above(port).into_iter().filter(|it| it.mac == link.mac) {
            let other = self.device(twin);
            device.arrival = [0, 1].map(|at| device.arrival[at].max(other.arrival[at]));
            device.rp_filter = device.rp_filter.max(other.rp_filter);
            if link.master == Some(twin.ifindex) {
                device.ifindex = twin.ifindex;
            }
        }
        egress::EgressPort {
            device,
            ifindex: link.ifindex,
            icmp_sources: FAMILIES.map(|family| self.links.icmp_source(link.ifindex, family)),
            generic: port.options.generic,
            takes_xdp_frames: port.takes_xdp_frames().unwrap_or(true),
            has_vlans: self.links.has_vlans(link.ifindex),
            mtu: link.mtu,
        }
    }

    /// Whether all that is addressed to `link` on its port is the host's, with no chain to meet.
    fn is_plain_macvlan(&self, link: &Link) -> bool {
        link.macvlan.is_some() && link.up && link.master.is_none() && !self.is_port(link)
    }

    pub fn uppers(&self) -> Vec<Upper> {
        let mut uppers = Vec::new();
        for (number, port) in (0..).zip(self.ports) {
            let own = self.links.get(port.ifindex).map(|link| link.mac);
            let others = self.above(port).into_iter();
            uppers.extend(others.filter(|it| Some(it.mac) != own).map(|link| Upper {
                port: number,
                device: self.device(link),
                is_direct: link.lower == Some(port.ifindex) && self.is_plain_macvlan(link),
            }));
        }
        uppers
    }

    /// For all that [`Self::port`] and [`Self::uppers`] give.
    pub fn stand_ins(&self) -> Vec<StandIn> {
        let mut all = Vec::new();
        for port in self.ports {
            let own = self.port(port).device;
            let links = self.links.get(port.ifindex).into_iter();
            all.extend(links.chain(self.above(port)).map(|link| {
                let is_upper = link.mac != own.mac;
                StandIn {
                    device: if is_upper { link.ifindex } else { own.ifindex },
                    link: link.ifindex,
                    sends: is_upper || link.ifindex == port.ifindex,
                }
            }));
        }
        all
    }

    /// The port by which the fast path can send what is routed to `link`.
    pub fn way_out(&self, link: &Link) -> Option<u16> {
        let number = |ifindex| {
            let is_it = |port: &Port| port.ifindex == ifindex && !port.is_gone();
            Some(self.ports.iter().position(is_it)? as u16)
        };
        // In bridge mode the neighbour may be another macvlan, which no frame on the wire reaches.
        let is_direct = link.macvlan == Some(Macvlan::ToTheWire)
            && self.is_plain_macvlan(link)
            && self.device(link).shaped == [false; 2];
        number(link.ifindex).or(link.lower.filter(|_| is_direct).and_then(number))
    }
}
