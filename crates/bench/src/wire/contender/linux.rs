//! Linux's own forwarding, alone or with nftables.

use std::fmt::Write;

use anyhow::{Context, Result, bail};

use super::tool::Tool;
use super::{Running, Site, skip};
use crate::wire::workload::{BACKENDS, SERVICE};
use crate::wire::{Workload, network};

/// The elements that one `nft` is given. It holds them all in memory, at about a kilobyte each.
const CHUNK: u32 = 50_000;
/// At some ten microseconds each, more would take longer to load than to measure.
const MAX_ELEMENTS: u32 = 1_000_000;
const FROM_INPUT: &str = "--file -";

/// All that it has set up goes with the namespace.
struct Linux(&'static str);

/// With `flowtable`, a balancer's sessions take the short cut of that name.
pub fn start(workload: &Workload, flowtable: bool, site: &Site) -> Result<Box<dyn Running>> {
    workload.check()?;
    network::route(site)?;
    let mode = match *workload {
        Workload::Router => "forwarding, no netfilter",
        Workload::Blocklist(_) | Workload::Firewall(_) => drop_by_set(workload, site)?,
        Workload::Balancer(sessions) => balance(sessions, flowtable, site)?,
        _ => bail!("Linux is not set up for {workload:?}"),
    };
    Ok(Box::new(Linux(mode)))
}

impl Running for Linux {
    fn mode(&self) -> String {
        self.0.into()
    }
}

fn nft() -> Result<Tool> {
    Tool::find("nft", "nftables")
}

/// The ports' names as nft's strings, which have no escapes.
fn devices(site: &Site) -> Result<Vec<String>> {
    let quote = |name: &str| match name.contains(['"', '\\', '*']) {
        true => Err(skip("nft cannot be told this port's name")),
        false => Ok(format!("\"{name}\"")),
    };
    site.ports.iter().map(|port| quote(port.name())).collect()
}

/// One rule at the earliest hook. A set whose size is given is a plain hash table, which is faster
/// than one that can grow.
fn drop_by_set(workload: &Workload, site: &Site) -> Result<&'static str> {
    let (nft, blocked) = (nft()?, workload.blocked().context("nothing is blocked")?);
    let size = blocked.flows;
    if size > MAX_ELEMENTS {
        return Err(skip("nft takes too long to load over a million elements"));
    }
    let by_source = matches!(workload, Workload::Blocklist(_));
    let (kind, key) = match by_source {
        true => ("ipv4_addr", "ip saddr"),
        false => (
            "ipv4_addr . ipv4_addr . inet_proto . inet_service . inet_service",
            "ip saddr . ip daddr . ip protocol . th sport . th dport",
        ),
    };
    let mut rules = format!(
        "add table netdev bench\nadd set netdev bench blocked {{ type {kind}; size {size}; }}\n"
    );
    for (at, device) in devices(site)?.iter().enumerate() {
        let hook = format!("type filter hook ingress device {device} priority 0;");
        writeln!(rules, "add chain netdev bench port{at} {{ {hook} }}")?;
        writeln!(rules, "add rule netdev bench port{at} {key} @blocked drop")?;
    }
    nft.run_if_kernel_has("nftables at ingress", site, FROM_INPUT, &rules)?;

    for first in (0..size).step_by(CHUNK as usize) {
        let mut elements = String::from("add element netdev bench blocked {\n");
        for (from, to) in (first..size.min(first + CHUNK)).map(|flow| blocked.flow(flow)) {
            write!(elements, "{}", from.ip())?;
            if !by_source {
                let (address, ports) = (to.ip(), (from.port(), to.port()));
                write!(elements, " . {address} . 17 . {} . {}", ports.0, ports.1)?;
            }
            elements += ",\n";
        }
        nft.run(site, FROM_INPUT, &(elements + "}\n"))?;
    }
    Ok("a hash set at ingress")
}

/// Only a session's first packet sees the rule. Conntrack translates the others.
fn balance(sessions: u32, flowtable: bool, site: &Site) -> Result<&'static str> {
    let (nft, namespace) = (nft()?, site.namespace());
    // What is not translated then stays here, and cannot pass for work.
    let (address, port) = (SERVICE.ip(), SERVICE.port());
    namespace
        .link("lo")?
        .add_address(&format!("{address}/32"))?;

    let backends = BACKENDS.iter().enumerate();
    let backends = backends.map(|(at, to)| format!("{at} : {} . {}", to.ip(), to.port()));
    let rules = format!(
        "add table ip bench\n\
         add chain ip bench services {{ type nat hook prerouting priority dstnat; }}\n\
         add rule ip bench services ip daddr {address} udp dport {port} \
         dnat ip to jhash ip saddr . udp sport mod {} map {{ {} }}\n",
        BACKENDS.len(),
        backends.collect::<Vec<_>>().join(", ")
    );
    nft.run_if_kernel_has("NAT in nftables", site, FROM_INPUT, &rules)?;
    check_room(sessions, site)?;
    // No session may expire during a turn, and twinpath checks no UDP checksum either.
    for (key, value) in [("udp_timeout", "3600"), ("checksum", "0")] {
        namespace.set_sysctl(&format!("net.netfilter.nf_conntrack_{key}"), value)?;
    }
    // A kernel that was built without events has no such setting.
    let _ = namespace.set_sysctl("net.netfilter.nf_conntrack_events", "0");
    if !flowtable {
        return Ok("DNAT, conntrack");
    }
    let rules = format!(
        "add flowtable ip bench fast {{ hook ingress priority 0; devices = {{ {} }}; }}\n\
         add chain ip bench sessions {{ type filter hook forward priority 0; }}\n\
         add rule ip bench sessions flow add @fast\n",
        devices(site)?.join(", ")
    );
    nft.run_if_kernel_has("flowtables", site, FROM_INPUT, &rules)?;
    Ok("DNAT, flowtable")
}

/// Conntrack's table is the whole machine's, so it is left as it is. Measuring with one that is
/// too small would be unfair to it.
fn check_room(sessions: u32, site: &Site) -> Result<()> {
    let mut wanting = Vec::new();
    // A session has an entry for each direction.
    for (key, least) in [("max", sessions), ("buckets", 2 * sessions)] {
        let key = format!("net.netfilter.nf_conntrack_{key}");
        let value: u32 = site.namespace().sysctl(&key)?.parse()?;
        // A maximum of 0 is none.
        if (1..least).contains(&value) {
            wanting.push(format!("{key}={}", least.next_power_of_two()));
        }
    }
    match wanting.is_empty() {
        true => Ok(()),
        false => Err(skip(format!(
            "conntrack is too small for {sessions} sessions; `sysctl -w {}` would make room",
            wanting.join(" ")
        ))),
    }
}
