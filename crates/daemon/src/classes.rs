//! Which of a port's traffic is local and which passes through, as `split` tells them apart.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use twinpath_core::function::Functions;
use twinpath_host::{Link, LinkKind, Links};

/// Ports of a local address at which a function takes traffic and sends it on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Through {
    pub protocol: u8,
    pub ports: RangeInclusive<u16>,
}

/// Traffic is local by its destination: an address of the host, or of a service with a backend on
/// it. All other traffic passes through.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Classes {
    /// Each local address, with its exceptions.
    pub local: BTreeMap<IpAddr, Vec<Through>>,
    /// False if the chain only filters, so that all that it lets by goes to Linux.
    pub forwards: bool,
}

impl Classes {
    /// Of the traffic that meets `chain`. `ports` are the ifindexes of all ports.
    pub fn of(chain: &[String], functions: &Functions, links: &Links, ports: &[u32]) -> Self {
        let own = links.iter().flat_map(|link| &link.addresses);
        let mut local: BTreeMap<_, _> = own.map(|own| (own.net.addr(), Vec::new())).collect();
        let mut here = Vec::new();
        for link in links.iter().filter(|it| !it.addresses.is_empty()) {
            let nested = leads_to_containers(link, links, ports);
            let nets = link.addresses.iter().map(|own| own.net);
            here.extend(nets.map(|net| if nested { net } else { net.addr().into() }));
        }
        let is_here = |address: IpAddr| here.iter().any(|net| net.contains(&address));

        let (mut through, mut forwards) = (Vec::new(), false);
        let mut pass =
            |address, protocol, ports| through.push((address, Through { protocol, ports }));
        for claims in chain.iter().map(|name| &functions.get(name).claims) {
            forwards |= !claims.is_filter();
            for service in claims.services() {
                let (address, port) = (service.address.ip(), service.address.port());
                if service.backends.iter().any(|it| is_here(it.ip())) {
                    local.entry(address).or_default();
                } else {
                    pass(address, service.protocol, port..=port);
                }
            }
            (claims.ports().into_iter())
                .for_each(|(address, protocol, ports)| pass(address, protocol, ports));
        }
        for (address, through) in through {
            local.entry(address).and_modify(|all| all.push(through));
        }
        Self { local, forwards }
    }
}

/// A veth or a bridge that is no port, and has none beneath it.
fn leads_to_containers(link: &Link, links: &Links, ports: &[u32]) -> bool {
    let mut ports = ports.iter().filter_map(|&ifindex| links.get(ifindex));
    matches!(link.kind, LinkKind::Veth | LinkKind::Bridge)
        && !ports.any(|port| port.ifindex == link.ifindex || port.master == Some(link.ifindex))
}
