//! NAT in a running instance: how it shares addresses with the host, and its status.

pub(crate) mod addresses;
mod early;
mod ports;
mod sharing;

use std::cmp::Reverse;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use twinpath_rules::nat::Nat;
use twinpath_rules::rule::{TCP, UDP};

pub(crate) use self::early::{EarlyFragments, FilteredPort};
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
    /// Sessions that a full table gave up: closed ones, and unfinished ones from outside.
    pub evicted: u64,
    /// The pool.
    pub addresses: Vec<AddressStatus>,
    /// The inside hosts with the most mappings, from the top.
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
        let hosts = usage.inside.iter();
        let mut hosts: Vec<_> = hosts
            .map(|(&address, &mappings)| HostStatus { address, mappings })
            .collect();
        hosts.sort_by_key(|host| (Reverse(host.mappings), host.address));
        hosts.truncate(BUSIEST);
        Self {
            sessions: sessions.entries(now).count() as u64,
            mappings: usage.outside.values().sum(),
            max_sessions: sessions.capacity(),
            evicted: sessions.evicted(),
            addresses: addresses.collect(),
            hosts,
        }
    }
}
