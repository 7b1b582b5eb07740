//! From the configuration and the host to the settings of the node and of the data path.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use twinpath_upf::{n4, plane};

use crate::config::{self, Interface};
use crate::host::{Link, Links};

/// Open5GS notices a restart at its next heartbeat, within 11 s, and then restores its sessions.
/// An error indication before that would have the base station drop the bearer.
const QUIET_START: Duration = Duration::from_secs(15);

/// What each port faces. The default makes every port everything.
#[derive(Default)]
pub(super) struct Sides {
    ports: Vec<plane::Port>,
    n3_mtu: Option<u16>,
    /// Of all interfaces.
    addresses: Vec<IpAddr>,
}

impl Sides {
    pub fn find(upf: &config::Upf, interfaces: &[Interface], links: &Links) -> Self {
        // An interface that has gone gets an index that no link has.
        let ifindex = |it: &Interface| links.named(&it.name).map_or(0, |link| link.ifindex);
        let ifindexes: Vec<_> = interfaces.iter().map(ifindex).collect();
        let [n3, n4] = [&upf.n3, &upf.n4].map(|addresses| facing(addresses, &ifindexes, links));
        let ports = interfaces.iter().enumerate().map(|(at, interface)| {
            let mut networks = (0..).zip(&upf.networks);
            let own = networks.find(|(_, it)| it.interface.as_ref() == Some(&interface.name));
            plane::Port {
                n3: n3[at],
                n4: n4[at],
                network: own.map(|(index, _)| index),
            }
        });
        let n3_links = ifindexes.iter().zip(&n3).filter(|(_, n3)| **n3);
        let mtus = n3_links.filter_map(|(&ifindex, _)| links.get(ifindex)?.mtu.try_into().ok());
        Self {
            n3_mtu: mtus.min(),
            addresses: links
                .iter()
                .flat_map(|link| &link.addresses)
                .map(|it| it.net.addr())
                .collect(),
            ports: ports.collect(),
        }
    }
}

/// By port: whether packets for `addresses` are expected there. They are where one of them is,
/// and everywhere if one is on no port, as on a loopback device.
fn facing(addresses: &[IpAddr], ifindexes: &[u32], links: &Links) -> Vec<bool> {
    let holds = |ifindex: u32, address: &IpAddr| {
        let on_port = |link: &&Link| link.ifindex == ifindex || link.lower == Some(ifindex);
        let mut all = links.iter().filter(on_port).flat_map(|it| &it.addresses);
        all.any(|it| it.net.addr() == *address)
    };
    let on_no_port = |address| ifindexes.iter().all(|&ifindex| !holds(ifindex, address));
    let everywhere = addresses.iter().any(on_no_port);
    let faces = |&ifindex: &u32| everywhere || addresses.iter().any(|it| holds(ifindex, it));
    ifindexes.iter().map(faces).collect()
}

pub(super) fn for_plane(upf: &config::Upf, sides: &Sides) -> plane::Settings {
    let networks = upf.networks.iter().map(|network| plane::Network {
        pools: network.ue_pools.clone(),
        gateways: network.gateways.clone(),
    });
    let is_host = |peer: &&IpNet| peer.prefix_len() == peer.max_prefix_len();
    let smfs = upf.pfcp_peers.iter().filter(is_host).map(IpNet::addr);
    let default = plane::Settings::default();
    plane::Settings {
        n3: upf.n3.clone(),
        advertised: upf.n3_advertise.clone(),
        n4: upf.n4.clone(),
        guarded: smfs.collect(),
        local: upf.local.clone(),
        networks: networks.collect(),
        ports: sides.ports.clone(),
        max_sessions: upf.max_sessions,
        n3_mtu: sides.n3_mtu.unwrap_or(default.n3_mtu),
        clamp_mtu: upf.clamp_mss_to_mtu,
        burst: Duration::from_millis(upf.burst_ms.into()),
        tx_queues: upf.tx_queue_by_qfi.clone(),
        buffer_packets: upf.buffer_packets,
        buffer_bytes: (upf.buffer_mib as usize) << 20,
        buffer_time: Duration::from_secs(upf.buffer_seconds.into()),
        quiet_start: match upf.n4.is_empty() {
            true => Duration::ZERO,
            false => QUIET_START,
        },
        ..default
    }
}

pub(super) fn for_node(upf: &config::Upf, sides: &Sides) -> n4::Settings {
    let mut n3 = n4::Addresses::default();
    for address in upf.n3_advertise.iter().chain(&upf.n3) {
        match *address {
            IpAddr::V4(v4) => n3.ipv4 = n3.ipv4.or(Some(v4)),
            IpAddr::V6(v6) => n3.ipv6 = n3.ipv6.or(Some(v6)),
        }
    }
    let networks = upf.networks.iter().map(|network| n4::Network {
        instance: network.name.clone(),
        pools: network.ue_pools.clone(),
    });
    n4::Settings {
        n4: upf.n4.clone(),
        n3,
        networks: networks.collect(),
        host: sides.addresses.clone(),
        peers: upf.pfcp_peers.clone(),
        applications: upf.applications.clone().into_iter().collect(),
        max_sessions: upf.max_sessions,
        ..n4::Settings::default()
    }
}
