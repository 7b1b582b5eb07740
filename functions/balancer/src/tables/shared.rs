//! The entries that `balancer_shared.h` looks replies up in.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytemuck::Zeroable;
use twinpath_datapath::layout::{balancer_backend, balancer_service};
use twinpath_datapath::{Flow, raw_addr};

use crate::service::Service;

/// An entry of the services' table that is no service.
pub(super) fn entry(
    protocol: u8,
    address: IpAddr,
    source_port: u16,
    row: usize,
) -> balancer_service {
    let nobody: IpAddr = match address {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let flow = Flow {
        protocol,
        src: SocketAddr::new(nobody, source_port),
        dst: SocketAddr::new(address, 0),
    };
    balancer_service {
        key: flow.into(),
        first_backend: row as u32,
        ..Zeroable::zeroed()
    }
}

/// Appends the shared services' addresses to `rows`, and gives the entries that point at them.
/// A backend that is in two services gets none, as its replies could be of either.
pub(super) fn entries(
    services: &[Service],
    rows: &mut Vec<balancer_backend>,
) -> Vec<balancer_service> {
    let shared = services.iter().filter(|service| service.shared.is_some());
    let host = shared
        .clone()
        .flat_map(|it| &it.shared)
        .flat_map(|it| &it.host);
    let host: BTreeSet<_> = host.collect();
    let mut entries: Vec<_> = host.into_iter().map(|&it| entry(0, it, 0, 0)).collect();
    let mut uses = HashMap::new();
    for service in services {
        for backend in &service.backends {
            *uses.entry((service.protocol, backend.address)).or_insert(0) += 1;
        }
    }
    for service in shared {
        let protocol = service.protocol;
        let backends = service.backends.iter().map(|backend| backend.address);
        let own = backends.filter(|&address| uses[&(protocol, address)] == 1);
        entries.extend(own.map(|it| entry(protocol.number(), it.ip(), it.port(), rows.len())));
        rows.push(balancer_backend {
            address: raw_addr(service.address.ip()),
            port_be: service.address.port().to_be().into(),
            heir: 0,
        });
    }
    entries
}
