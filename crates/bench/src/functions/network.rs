//! The routes and neighbours that forwarded packets go by: Linux's for the baseline, and the same
//! in an egress stage. Packets arrive at port 0, and leave by port 1.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use twinpath_datapath::egress::{self, Device, EgressPort, Hop, Host, Neighbours, Target};
use twinpath_datapath::{Dataplane, FunctionInstance};
use twinpath_lab::{Namespace, Veth};

use crate::subscribers::N3;

/// The address of the host, and its neighbours' from the next one on.
const LINK: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 51, 100, 100), 24);
pub(super) const NEIGHBOURS: u32 = 16;
/// The neighbours have the ports' address, so a frame that was forwarded can arrive again.
pub(super) const MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
const MTU: u32 = 9000;

pub(super) fn neighbour(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(LINK.addr().to_bits() + 1 + number)
}

/// The same in IPv6, which only the egress stage knows.
pub(super) fn neighbour6(number: u32) -> Ipv6Addr {
    Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 1 + number as u16)
}

pub(super) struct Network {
    /// A test run asks the routes of the namespace that its thread is in.
    pub namespace: Namespace,
    pub egress: FunctionInstance,
}

impl Network {
    /// With a default route, and those to `prefixes`. The neighbours take turns as gateways.
    pub fn new(dataplane: &Dataplane, prefixes: &[Ipv4Net]) -> Result<Self> {
        let namespace = Namespace::without_ipv6()?;
        namespace.enable_forwarding()?;
        let veth = Veth::new().mtu(MTU);
        let links = <[_; 2]>::from(veth.connect(&namespace, "in0", &namespace, "out0")?);
        let out = &links[1];
        out.add_address(&LINK.to_string())?;
        let neighbours = Neighbours::new(dataplane)?;
        for address in (0..NEIGHBOURS).map(neighbour) {
            out.add_neighbour(&address.to_string(), MAC)?;
            neighbours.set(out.index(), address.into(), Some(MAC));
        }

        for address in (0..NEIGHBOURS).map(neighbour6) {
            neighbours.set(out.index(), address.into(), Some(MAC));
        }

        let via = |gateway: Option<IpAddr>| {
            Target::Via(vec![Hop {
                ifindex: out.index(),
                port: Some(1),
                gateway,
                mtu: MTU,
                weight: 1,
            }])
        };
        let local = [LINK.addr(), N3].map(|it| (IpAddr::from(it).into(), Target::Local));
        let mut routes = Vec::from(local);
        routes.push((LINK.trunc().into(), via(None)));
        routes.push((
            Ipv6Net::new_assert(neighbour6(0), 64).trunc().into(),
            via(None),
        ));
        let gateways = (0..NEIGHBOURS).cycle().map(neighbour);
        for (&prefix, gateway) in [Ipv4Net::default()].iter().chain(prefixes).zip(gateways) {
            namespace.add_route(&prefix.to_string(), &gateway.to_string())?;
            routes.push((IpNet::from(prefix), via(Some(gateway.into()))));
        }
        let ports = links.each_ref().map(|link| EgressPort {
            device: Device {
                mac: MAC,
                ifindex: link.index(),
                ..Device::default()
            },
            ifindex: link.index(),
            takes_xdp_frames: true,
            mtu: MTU,
            ..EgressPort::default()
        });
        let egress = egress::instance(dataplane, &neighbours, &ports, &Host::default(), routes)?;
        Ok(Self { namespace, egress })
    }
}
