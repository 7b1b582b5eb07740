//! The made-up host that the tests run on. Each network exists in both IP versions.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use twinpath_balancer::service::{Backend, Protocol, Service};
use twinpath_datapath::egress::{self, Device, EgressPort, Hop, Host, Neighbours, Target};
use twinpath_datapath::{Dataplane, Flow, FunctionInstance};

use crate::frames::{MACS, TCP, UDP, flow};

/// On the link of port 0, where all packets arrive.
pub const CLIENTS: u8 = 0;
/// This host's own.
pub const SERVICES: u8 = 1;
/// On the link of port 1.
pub const BACKENDS: u8 = 2;
/// Behind host 1 of [`BACKENDS`], by its IPv6 address for both versions.
pub const FAR: u8 = 3;
/// Likewise, with an MTU of 1280.
pub const NARROW: u8 = 4;
/// Behind hosts 1 and 2 of [`BACKENDS`], with the weights 1 and 3.
pub const SPREAD: u8 = 5;
/// On an interface that is no port.
pub const NOT_A_PORT: u8 = 6;
/// On the link of port 2, which takes no frames from native XDP.
pub const NO_XDP_FRAMES: u8 = 7;
/// With a route that only Linux can follow.
pub const LINUX_ONLY: u8 = 8;
pub const NO_ROUTE: u8 = 9;
/// Behind host 1 of [`CLIENTS`].
pub const UPSTREAM: u8 = 10;

pub const PORTS: u16 = 3;
/// On each link, the hosts from 1 to this are known neighbours.
pub const NEIGHBOURS: u8 = 9;
/// This host, on the link of port 0.
pub const OWN: u8 = 254;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Version {
    V4,
    V6,
}

pub const VERSIONS: [Version; 2] = [Version::V4, Version::V6];

/// Every IP version with TCP and with UDP.
pub fn kinds() -> impl Iterator<Item = (Version, u8)> {
    VERSIONS.into_iter().flat_map(|v| [(v, TCP), (v, UDP)])
}

impl Version {
    pub fn host(self, network: u8, host: u8) -> IpAddr {
        let (n, h) = (network.into(), host.into());
        match self {
            Self::V4 => [198, 18, network, host].into(),
            Self::V6 => Ipv6Addr::new(0x2001, 0xdb8, n, h, n, 0, 0, h).into(),
        }
    }

    pub fn network(self, network: u8) -> IpNet {
        let length = if self == Self::V4 { 24 } else { 48 };
        IpNet::new(self.host(network, 0), length).unwrap().trunc()
    }

    /// From a client's `port` to the first service.
    pub fn request(self, protocol: u8, port: u16) -> Flow {
        flow(
            protocol,
            (self.host(CLIENTS, 1), port),
            (self.host(SERVICES, 1), 80),
        )
    }

    pub fn backend(self, host: u8) -> SocketAddr {
        (self.host(BACKENDS, host), 8080).into()
    }

    /// What `request` becomes if it goes to that backend.
    pub fn to_backend(self, request: Flow, host: u8) -> Flow {
        Flow {
            dst: self.backend(host),
            ..request
        }
    }
}

pub fn mac(network: u8, host: u8) -> [u8; 6] {
    [2, 0, 0, 0, network, host]
}

pub fn port_mac(port: u16) -> [u8; 6] {
    let mut mac = MACS[0];
    mac[5] = port as u8;
    mac
}

pub fn ifindex(port: u16) -> u32 {
    100 + u32::from(port)
}

/// The service that `request` is for.
pub fn service(request: Flow, backends: impl IntoIterator<Item = SocketAddr>) -> Service {
    let protocol = match request.protocol {
        TCP => Protocol::Tcp,
        _ => Protocol::Udp,
    };
    let backends = backends.into_iter().map(Backend::new).collect();
    Service::new(request.dst, protocol, backends)
}

/// The first service, of each kind, with these hosts of [`BACKENDS`].
pub fn services(hosts: &[u8]) -> Vec<Service> {
    let one = |(v, protocol): (Version, u8)| {
        service(
            v.request(protocol, 0),
            hosts.iter().map(|&host| v.backend(host)),
        )
    };
    kinds().map(one).collect()
}

fn routes(v: Version) -> impl Iterator<Item = (IpNet, Target)> {
    let link = |port| Hop {
        ifindex: ifindex(port),
        port: Some(port),
        gateway: None,
        mtu: 1500,
        weight: 1,
    };
    let via = |host, weight| Hop {
        gateway: Some(v.host(BACKENDS, host)),
        weight,
        ..link(1)
    };
    let far = Hop {
        gateway: Some(Version::V6.host(BACKENDS, 1)),
        ..link(1)
    };
    let targets = [
        (CLIENTS, Target::Via(vec![link(0)])),
        (SERVICES, Target::Local),
        (BACKENDS, Target::Via(vec![link(1)])),
        (FAR, Target::Via(vec![far])),
        (NARROW, Target::Via(vec![Hop { mtu: 1280, ..far }])),
        (SPREAD, Target::Via(vec![via(1, 1), via(2, 3)])),
        (
            NOT_A_PORT,
            Target::Via(vec![Hop {
                port: None,
                ..link(7)
            }]),
        ),
        (NO_XDP_FRAMES, Target::Via(vec![link(2)])),
        (LINUX_ONLY, Target::Linux),
        (
            UPSTREAM,
            Target::Via(vec![Hop {
                gateway: Some(v.host(CLIENTS, 1)),
                ..link(0)
            }]),
        ),
    ];
    let own = (v.host(CLIENTS, OWN).into(), Target::Local);
    targets
        .into_iter()
        .map(move |(network, target)| (v.network(network), target))
        .chain([own])
}

/// The egress stage of this host. `adjust` changes port 0, and `adjust_host` the rest.
pub fn routed(
    dataplane: &Dataplane,
    adjust: fn(&mut EgressPort),
    adjust_host: fn(&mut Host),
) -> (FunctionInstance, Neighbours) {
    let neighbours = Neighbours::new(dataplane).unwrap();
    for (port, network) in [(0, CLIENTS), (1, BACKENDS), (2, NO_XDP_FRAMES)] {
        for (v, host) in VERSIONS
            .iter()
            .flat_map(|v| (1..=NEIGHBOURS).map(move |h| (v, h)))
        {
            assert!(neighbours.set(
                ifindex(port),
                v.host(network, host),
                Some(mac(network, host))
            ));
        }
    }
    let port = |port| EgressPort {
        device: Device {
            mac: port_mac(port),
            ifindex: ifindex(port),
            ..Device::default()
        },
        ifindex: ifindex(port),
        takes_xdp_frames: port != 2,
        ..EgressPort::default()
    };
    let mut ports: Vec<_> = (0..PORTS).map(port).collect();
    ports[0].icmp_sources = VERSIONS.map(|v| Some(v.host(CLIENTS, OWN)));
    adjust(&mut ports[0]);
    let mut host = Host::default();
    adjust_host(&mut host);
    let routes = VERSIONS.into_iter().flat_map(routes);
    (
        egress::instance(dataplane, &neighbours, &ports, &host, routes).unwrap(),
        neighbours,
    )
}
