//! The firewalls' part of `status`, `replay` and the metrics. The JSON has these field names.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use twinpath_cli::table::{Table, grouped};
use twinpath_core::function::{Functions, RuleRef};
use twinpath_core::stats::Stats;
use twinpath_core::status::{Part, Parts};

use crate::NAME;
use crate::function::{Loaded, connections};

twinpath_core::metrics! {
    RULES = "firewall_rules" [function]
        "The rules of a firewall.";
    ADDED_RULES = "firewall_added_rules" [function]
        "The rules that commands have added to a firewall.";
    RULE_BYTES = "firewall_memory_bytes" [function]
        "The memory of a firewall's tables.";
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FirewallStatus {
    pub rules: usize,
    /// How many more commands have added.
    pub added_rules: usize,
    /// The memory of its tables.
    pub bytes: usize,
    /// The rules with the most hits since they were loaded, from the top.
    pub hits: Vec<RuleHits>,
}

/// The connections that the firewalls track.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ConnectionsStatus {
    /// Live ones.
    pub sessions: u64,
    pub max_sessions: usize,
    /// Those that a full table gave up before they were established.
    pub evicted: u64,
}

/// A rule that has decided packets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleHits {
    #[serde(flatten)]
    pub of: RuleRef,
    pub packets: u64,
}

impl Part for FirewallStatus {
    const KEY: &str = "firewalls";
}

impl Part for ConnectionsStatus {
    const KEY: &str = "connections";
}

/// Up to `most` rules, by `count` of their hits, from the top.
/// That is given a rule's index, or for an added rule its serial.
pub(crate) fn busiest(
    firewall: &Loaded,
    most: usize,
    count: impl Fn(Result<usize, u64>, u64) -> u64,
) -> Vec<RuleHits> {
    // This spares the walk over millions of counters.
    if most == 0 {
        return Vec::new();
    }
    let added = firewall.rules.added().list_from(0);
    let added = added.map(|it| (count(Err(it.serial), it.packets), None, it.rule));
    let own = firewall.rules.hits();
    let own = own.map(|it| (count(Ok(it.index), it.packets), Some(it.index), it.rule));
    let mut top = BTreeMap::new();
    for (nth, (packets, index, rule)) in added.chain(own).enumerate().filter(|it| it.1.0 > 0) {
        let rank = (Reverse(packets), index, nth);
        if top.len() < most || top.last_key_value().is_some_and(|(last, _)| rank < *last) {
            top.insert(rank, rule);
        }
        if top.len() > most {
            top.pop_last();
        }
    }
    let hits = |((Reverse(packets), index, _), rule)| RuleHits {
        of: firewall.name_rule(index, &rule),
        packets,
    };
    top.into_iter().map(hits).collect()
}

pub(crate) fn report(functions: &Functions, stats: &mut Stats) {
    let (mut all, most) = (BTreeMap::new(), stats.rules);
    for (name, firewall) in functions.of::<Loaded>() {
        let status = stats.walk(name, |_| FirewallStatus {
            rules: firewall.rules.len(),
            added_rules: firewall.rules.added().count(),
            bytes: firewall.rules.bytes(),
            hits: busiest(firewall, most, |_, packets| packets),
        });
        let Some(status) = status else { continue };
        stats.metric(&RULES, [name], status.rules as u64);
        stats.metric(&ADDED_RULES, [name], status.added_rules as u64);
        stats.metric(&RULE_BYTES, [name], status.bytes as u64);
        all.insert(name.clone(), status);
    }
    stats.part(&all);
    let shared = connections(functions).and_then(|table| {
        stats.walk(NAME, |now| ConnectionsStatus {
            sessions: table.entries(now).count() as u64,
            max_sessions: table.capacity(),
            evicted: table.evicted(),
        })
    });
    if let Some(it) = shared {
        stats.table(
            NAME,
            "connections",
            it.sessions,
            it.max_sessions,
            Some(it.evicted),
        );
        stats.part(&it);
    }
}

pub(crate) fn show(parts: &Parts, out: &mut dyn Write) -> Result<()> {
    for (name, firewall) in parts.each::<FirewallStatus>()? {
        let mib = firewall.bytes as f64 / f64::from(1 << 20);
        let added = match firewall.added_rules as u64 {
            0 => String::new(),
            count => format!(", added {}", grouped(count)),
        };
        writeln!(
            out,
            "\n{name}: rules {}{added}, memory {mib:.1} MiB",
            grouped(firewall.rules as u64)
        )?;
        let mut table = Table::new([">hits", "rule", "from"]);
        for hit in &firewall.hits {
            table.row([&grouped(hit.packets), &hit.of.rule, &hit.of.origin]);
        }
        if !firewall.hits.is_empty() {
            write!(out, "{table}")?;
        }
    }
    if let Some(it) = parts.get::<ConnectionsStatus>()? {
        let [live, most, evicted] = [it.sessions, it.max_sessions as u64, it.evicted].map(grouped);
        writeln!(
            out,
            "\nfirewalls: connections {live} of {most}, evicted {evicted}"
        )?;
    }
    Ok(())
}
