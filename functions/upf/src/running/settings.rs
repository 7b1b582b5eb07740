//! From the configuration and the host to the settings of the node and of the data path.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use super::sides::Sides;
use crate::config;
use crate::{n4, plane};

/// Open5GS notices a restart at its next heartbeat, within 11 s, and then restores its sessions.
/// An error indication before that would have the base station drop the bearer.
const QUIET_START: Duration = Duration::from_secs(15);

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
        host: sides.addresses.clone(),
        guarded: smfs.collect(),
        local: upf.local.clone(),
        closed: sides.closed.clone(),
        reachable: upf.reachable.clone(),
        networks: networks.collect(),
        ports: sides.ports.clone(),
        max_sessions: upf.max_sessions,
        n3_mtu: sides.n3_mtu.unwrap_or(default.n3_mtu),
        gateway_mtu: sides.gateway_mtu,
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

/// The first of each IP version.
fn firsts<'a>(addresses: impl Iterator<Item = &'a IpAddr>) -> n4::Addresses {
    let mut firsts = n4::Addresses::default();
    for address in addresses {
        match *address {
            IpAddr::V4(v4) => firsts.ipv4 = firsts.ipv4.or(Some(v4)),
            IpAddr::V6(v6) => firsts.ipv6 = firsts.ipv6.or(Some(v6)),
        }
    }
    firsts
}

pub(super) fn for_node(upf: &config::Upf, sides: &Sides) -> n4::Settings {
    let others = upf.n3.iter().filter(|it| !upf.n9.contains(it));
    let networks = upf.networks.iter().map(|network| n4::Network {
        instance: network.name.clone(),
        pools: network.ue_pools.clone(),
    });
    n4::Settings {
        n4: upf.n4.clone(),
        n3: firsts(upf.n3_advertise.iter().chain(others).chain(&upf.n3)),
        n9: firsts(upf.n9.iter()),
        buffer_time: Duration::from_secs(upf.buffer_seconds.into()),
        networks: networks.collect(),
        host: sides.addresses.clone(),
        peers: upf.pfcp_peers.clone(),
        applications: upf.applications.clone().into_iter().collect(),
        max_sessions: upf.max_sessions,
        ..n4::Settings::default()
    }
}
