//! The host's devices, routes and filters, with the chains that an instance has on them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use twinpath_host::filters::HostFilters;
use twinpath_host::{Link, Links, NeighbourKey, Route, Routes, Target};

use crate::config::Interface;

pub struct Host<'a> {
    pub links: &'a Links,
    pub routes: &'a Routes,
    /// Those of `routes`.
    pub gateways: &'a BTreeSet<NeighbourKey>,
    pub filters: &'a HostFilters,
    pub ports: Vec<Port<'a>>,
}

/// An interface of the configuration.
pub struct Port<'a> {
    pub name: &'a str,
    pub chain: &'a [String],
    /// Of its device, whatever that is called by now.
    pub ifindex: u32,
    /// Its chain runs on the devices beneath it.
    pub stacked: bool,
}

/// The interfaces that a route leads out of.
pub fn exits(route: Route<'_>) -> impl Iterator<Item = u32> {
    route.target.hops().iter().map(|hop| hop.ifindex)
}

impl Host<'_> {
    /// The chains that what arrives at `link` meets, there or at a port beneath.
    pub fn chains_at(&self, link: &Link) -> impl Iterator<Item = &[String]> {
        // A lower device gives a VLAN's frames to its own chain alone.
        let is_it = |port: &Port| port.ifindex == link.ifindex;
        let alone = self.ports.iter().any(|port| port.stacked && is_it(port));
        let ports = self.ports.iter().filter(move |port| !alone || is_it(port));
        ports.filter_map(|port| {
            let master = self.links.get(port.ifindex).and_then(|port| port.master);
            let mut beneath = [Some(port.ifindex), master].into_iter().flatten();
            beneath
                .any(|ifindex| ifindex == link.ifindex || Some(ifindex) == link.lower)
                .then_some(port.chain)
        })
    }

    /// Where the route to each of `addresses` leads, if there is one.
    pub fn targets(&self, addresses: &BTreeSet<IpAddr>) -> BTreeMap<IpAddr, &Target> {
        let target = |&it: &IpAddr| Some((it, self.routes.route_to(it.into())?.target));
        addresses.iter().filter_map(target).collect()
    }

    /// The device of an interface of the configuration.
    pub fn link_of(&self, interface: &Interface) -> Option<&Link> {
        let attached = self.ports.iter().find(|it| it.name == interface.name);
        let attached = attached.and_then(|it| self.links.get(it.ifindex));
        attached.or_else(|| self.links.named(&interface.name).ok())
    }

    /// The interfaces that the host reaches an address by.
    pub fn exits_to(&self, address: IpAddr) -> impl Iterator<Item = u32> {
        self.routes
            .route_to(address.into())
            .into_iter()
            .flat_map(exits)
    }

    pub fn has(&self, address: IpAddr) -> bool {
        (self.routes.route_to(address.into())).is_some_and(|it| *it.target == Target::Local)
    }
}
