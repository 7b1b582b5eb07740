//! Counts who has the mappings and the sessions, in a few MiB whatever the tables' size.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;

use twinpath_datapath::Table;

use super::{Nat, ends};

/// The most inside hosts that are counted at once.
const CANDIDATES: usize = 1 << 16;

/// The hosts that come most often. None is missed that has more than one in [`CANDIDATES`] of all,
/// nor any if there are no more than so many: Misra and Gries, 1982.
fn candidates(hosts: impl Iterator<Item = Ipv4Addr>) -> impl Iterator<Item = Ipv4Addr> {
    let mut counts = HashMap::<_, u32>::new();
    for host in hosts {
        if counts.len() < CANDIDATES || counts.contains_key(&host) {
            *counts.entry(host).or_default() += 1;
        } else {
            counts.values_mut().for_each(|count| *count -= 1);
            counts.retain(|_, count| *count > 0);
        }
    }
    counts.into_keys()
}

fn hosts_in(table: &Table, now: u32) -> impl Iterator<Item = Ipv4Addr> {
    table.entries(now).map(|entry| *ends(&entry).1.ip())
}

impl Nat {
    /// The mappings at the second `now`, by outside address and protocol.
    pub fn ports_in_use(&self, now: u32) -> BTreeMap<(Ipv4Addr, u8), u64> {
        let mut used = BTreeMap::new();
        for mapping in self.tables.mappings.entries(now) {
            let (protocol, _, outside) = ends(&mapping);
            *used.entry((*outside.ip(), protocol)).or_default() += 1;
        }
        used
    }

    /// The busiest inside hosts from the top, each with its mappings and its sessions.
    pub fn busiest_hosts(&self, now: u32) -> Vec<(Ipv4Addr, [u64; 2])> {
        let tables = [&self.tables.mappings, &self.tables.sessions];
        let all = candidates(tables.iter().flat_map(|table| hosts_in(table, now)));
        let mut counts: HashMap<_, _> = all.map(|host| (host, [0; 2])).collect();
        for (nth, table) in tables.iter().enumerate() {
            for host in hosts_in(table, now) {
                counts.entry(host).and_modify(|it| it[nth] += 1);
            }
        }
        let mut hosts = Vec::from_iter(counts);
        hosts.sort_by_key(|&(host, [mappings, sessions])| (Reverse(mappings.max(sessions)), host));
        hosts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_host_is_found_among_more_than_are_counted_at_once() {
        let busy = Ipv4Addr::BROADCAST;
        let host = |nth: u32| if nth % 10_000 == 0 { busy } else { nth.into() };
        let found = Vec::from_iter(candidates((0..4 * CANDIDATES as u32).map(host)));
        assert!(found.contains(&busy) && found.len() <= CANDIDATES);
    }
}
