//! Counts who has the mappings and the sessions, in a few MiB whatever the tables' size.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;

use super::{Nat, ends};

/// The most inside hosts that are counted at once.
const CANDIDATES: usize = 1 << 16;
const MAPPINGS: usize = 0;
const SESSIONS: usize = 1;

#[derive(Default)]
pub struct Usage {
    /// The mappings, by outside address and protocol.
    pub ports: BTreeMap<(Ipv4Addr, u8), u64>,
    pub sessions: u64,
    /// The busiest inside hosts from the top, each with its mappings and its sessions.
    pub hosts: Vec<(Ipv4Addr, [u64; 2])>,
}

/// The hosts that come most often. None is missed that has more than one in [`CANDIDATES`] of all,
/// nor any if there are no more than so many: Misra and Gries, 1982.
#[derive(Default)]
struct Candidates {
    counts: HashMap<Ipv4Addr, [u64; 2]>,
    /// There were more hosts, so the counts are too low.
    overflowed: bool,
}

impl Candidates {
    fn count(&mut self, host: Ipv4Addr, table: usize) {
        if self.counts.len() < CANDIDATES || self.counts.contains_key(&host) {
            self.counts.entry(host).or_default()[table] += 1;
            return;
        }
        self.overflowed = true;
        self.counts.retain(|_, count| {
            count[usize::from(count[MAPPINGS] == 0)] -= 1;
            *count != [0; 2]
        });
    }
}

impl Nat {
    /// Each live entry's table, protocol, inside host and outside address.
    fn entries(&self, now: u32) -> impl Iterator<Item = (usize, u8, Ipv4Addr, Ipv4Addr)> {
        let tables = [
            (MAPPINGS, &self.tables.mappings),
            (SESSIONS, &self.tables.sessions),
        ];
        tables.into_iter().flat_map(move |(which, table)| {
            let all = table.entries(now).map(|entry| ends(&entry));
            all.map(move |(protocol, inside, outside)| {
                (which, protocol, *inside.ip(), *outside.ip())
            })
        })
    }

    /// At the second `now`. It walks the tables once, or twice if they have over 65,536 hosts.
    pub fn usage(&self, now: u32) -> Usage {
        let (mut usage, mut candidates) = (Usage::default(), Candidates::default());
        for (table, protocol, host, outside) in self.entries(now) {
            candidates.count(host, table);
            match table {
                MAPPINGS => *usage.ports.entry((outside, protocol)).or_default() += 1,
                _ => usage.sessions += 1,
            }
        }
        let mut counts = candidates.counts;
        if candidates.overflowed {
            counts.values_mut().for_each(|count| *count = [0; 2]);
            for (table, _, host, _) in self.entries(now) {
                counts.entry(host).and_modify(|count| count[table] += 1);
            }
        }
        usage.hosts = Vec::from_iter(counts);
        (usage.hosts)
            .sort_by_key(|&(host, [mappings, sessions])| (Reverse(mappings.max(sessions)), host));
        usage
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_host_is_found_among_more_than_are_counted_at_once() {
        let (busy, mut found) = (Ipv4Addr::BROADCAST, Candidates::default());
        for nth in 0..4 * CANDIDATES as u32 {
            let host = if nth % 10_000 == 0 { busy } else { nth.into() };
            found.count(host, nth as usize % 3 % 2);
        }
        assert!(found.overflowed && found.counts.len() <= CANDIDATES);
        assert!(found.counts.contains_key(&busy));
    }
}
