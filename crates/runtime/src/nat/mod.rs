//! NAT in a running instance: how it shares addresses with the host, and its status.

pub(crate) mod addresses;
mod ports;
mod sharing;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};
use twinpath_datapath::Flow;
use twinpath_rules::nat::Nat;
use twinpath_rules::rule::{TCP, UDP};

pub(crate) use self::ports::{bound, ephemeral, ranges};
pub(crate) use self::sharing::{Sharing, give_back};

const ICMP: u8 = 1;
/// How many inside hosts a status lists.
const BUSIEST: usize = 10;

/// One NAT.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NatStatus {
    /// Live flows.
    pub sessions: u64,
    /// Ports that are in use, over all addresses and protocols.
    pub mappings: u64,
    /// The room for each of those two.
    pub max_sessions: usize,
    /// Sessions that a full table gave up: those that were not established.
    pub evicted: u64,
    /// The pool.
    pub addresses: Vec<AddressStatus>,
    /// The inside hosts with the most sessions or mappings, from the top.
    pub hosts: Vec<HostStatus>,
}

/// One address of a pool.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AddressStatus {
    /// Itself.
    pub address: Ipv4Addr,
    /// The host has it too.
    pub shared: bool,
    /// How many mappings each protocol can have on it.
    pub ports: u32,
    /// TCP's mappings.
    pub tcp: u64,
    /// UDP's.
    pub udp: u64,
    /// Those of ICMP queries.
    pub icmp: u64,
}

/// One inside host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostStatus {
    /// Its own.
    pub address: Ipv4Addr,
    /// Over all protocols, as the cap counts them.
    pub mappings: u64,
    /// Its flows.
    pub sessions: u64,
}

impl NatStatus {
    pub(crate) fn of(nat: &Nat, now: u32) -> Self {
        let (usage, sessions) = (nat.usage(now), &nat.tables().sessions);
        let addresses = nat.settings().addresses.iter().map(|&address| {
            let used = |protocol| *usage.outside.get(&(address, protocol)).unwrap_or(&0);
            AddressStatus {
                address,
                shared: nat.shares(address),
                ports: nat.ports_on(address),
                tcp: used(TCP),
                udp: used(UDP),
                icmp: used(ICMP),
            }
        });
        let mut counts = HashMap::<_, [u64; 2]>::new();
        counts.extend(
            usage
                .inside
                .iter()
                .map(|(&host, &mappings)| (host, [mappings, 0])),
        );
        for session in sessions.entries(now) {
            if let IpAddr::V4(host) = Flow::from(session.key()).src.ip() {
                counts.entry(host).or_default()[1] += 1;
            }
        }
        let hosts = counts
            .into_iter()
            .map(|(address, [mappings, sessions])| HostStatus {
                address,
                mappings,
                sessions,
            });
        let mut hosts = Vec::from_iter(hosts);
        let live = hosts.iter().map(|host| host.sessions).sum();
        hosts.sort_by_key(|host| (Reverse(host.sessions.max(host.mappings)), host.address));
        hosts.truncate(BUSIEST);
        Self {
            sessions: live,
            mappings: usage.outside.values().sum(),
            max_sessions: sessions.capacity(),
            evicted: sessions.evicted(),
            addresses: addresses.collect(),
            hosts,
        }
    }
}
