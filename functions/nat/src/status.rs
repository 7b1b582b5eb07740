//! The NATs' part of `status`, `replay` and the metrics. The JSON has these field names.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::net::Ipv4Addr;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use twinpath_cli::table::{Table, grouped};
use twinpath_core::function::Functions;
use twinpath_core::stats::Stats;
use twinpath_core::status::{Part, Parts};
use twinpath_rules::rule::{TCP, UDP};

use crate::tables::Nat;

twinpath_core::metrics! {
    MAPPINGS = "nat_mappings" [function, address, protocol]
        "Ports in use at an address of the pool.";
    MAX_MAPPINGS = "nat_max_mappings" [function, address, protocol]
        "Ports that an address of the pool has.";
}

const ICMP: u8 = 1;
/// How many inside hosts a status lists.
const BUSIEST: usize = 10;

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
    pub addresses: Vec<AddressStatus>,
    /// The inside hosts with the most sessions or mappings, from the top.
    pub hosts: Vec<HostStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AddressStatus {
    pub address: Ipv4Addr,
    /// The host has it too.
    pub shared: bool,
    /// How many mappings each protocol can have on it.
    pub ports: u32,
    pub tcp: u64,
    pub udp: u64,
    /// Those of ICMP queries.
    pub icmp: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostStatus {
    pub address: Ipv4Addr,
    /// Over all protocols, as the cap counts them.
    pub mappings: u64,
    pub sessions: u64,
}

impl NatStatus {
    fn of(nat: &Nat, now: u32) -> Self {
        let (usage, sessions) = (nat.usage(now), &nat.tables().sessions);
        let addresses = nat.settings().addresses.iter().map(|&address| {
            let used = |protocol| *usage.ports.get(&(address, protocol)).unwrap_or(&0);
            AddressStatus {
                address,
                shared: nat.shares(address),
                ports: nat.ports_on(address),
                tcp: used(TCP),
                udp: used(UDP),
                icmp: used(ICMP),
            }
        });
        let hosts = usage.hosts.iter().take(BUSIEST);
        let hosts = hosts.map(|&(address, [mappings, sessions])| HostStatus {
            address,
            mappings,
            sessions,
        });
        Self {
            sessions: usage.sessions,
            mappings: usage.ports.values().sum(),
            max_sessions: sessions.capacity(),
            evicted: sessions.evicted(),
            addresses: addresses.collect(),
            hosts: hosts.collect(),
        }
    }
}

impl Part for NatStatus {
    const KEY: &str = "nats";
}

pub(crate) fn report(functions: &Functions, stats: &mut Stats) {
    let mut all = BTreeMap::new();
    for (name, nat) in functions.of() {
        let Some(nat) = stats.walk(name, |now| NatStatus::of(nat, now)) else {
            continue;
        };
        stats.table(
            name,
            "sessions",
            nat.sessions,
            nat.max_sessions,
            Some(nat.evicted),
        );
        stats.table(name, "mappings", nat.mappings, nat.max_sessions, None);
        for it in &nat.addresses {
            for (protocol, used) in [("tcp", it.tcp), ("udp", it.udp), ("icmp", it.icmp)] {
                let labels: [&dyn Display; 3] = [name, &it.address, &protocol];
                stats.metric(&MAPPINGS, labels, used);
                stats.metric(&MAX_MAPPINGS, labels, u64::from(it.ports));
            }
        }
        all.insert(name.clone(), nat);
    }
    stats.part(&all);
}

pub(crate) fn show(parts: &Parts, out: &mut dyn Write) -> Result<()> {
    Ok((parts.each()?.iter()).try_for_each(|(name, nat)| show_one(out, name, nat))?)
}

fn show_one(out: &mut dyn Write, name: &str, nat: &NatStatus) -> io::Result<()> {
    /// Of a large pool, the fullest.
    const ADDRESSES: usize = 16;
    let [sessions, most, mappings] =
        [nat.sessions, nat.max_sessions as u64, nat.mappings].map(grouped);
    writeln!(
        out,
        "\n{name}: sessions {sessions} of {most}, mappings {mappings}"
    )?;
    let mut addresses = Vec::from_iter(&nat.addresses);
    addresses.sort_by_key(|it| std::cmp::Reverse(it.tcp.max(it.udp)));
    let mut table = Table::new(["address", ">ports", ">tcp", ">udp", ">icmp", ""]);
    for it in addresses.iter().take(ADDRESSES) {
        let [ports, tcp, udp, icmp] = [it.ports.into(), it.tcp, it.udp, it.icmp].map(grouped);
        let shared = if it.shared {
            "shared with the host"
        } else {
            ""
        };
        table.row([&it.address, &ports, &tcp, &udp, &icmp, &shared]);
    }
    write!(out, "{table}")?;
    if let Some(host) = nat.hosts.first() {
        let (address, [sessions, mappings]) =
            (host.address, [host.sessions, host.mappings].map(grouped));
        writeln!(
            out,
            "  {address} has the most: sessions {sessions}, mappings {mappings}"
        )?;
    }
    Ok(())
}
