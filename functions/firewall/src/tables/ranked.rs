//! The counters of the rules that are not exact, and a copy of those rules to report with them.

use std::sync::atomic::{AtomicU64, Ordering};

use ipnet::IpNet;
use twinpath_datapath::{Array, Dataplane, FunctionInstance};
use twinpath_rules::rule::{Action, Endpoint, Protocol, Rule};

use super::{Error, Hit, Tables, lines, lists};

/// Beyond this, a row of counters for each CPU slot would cost more in cache misses than atomic
/// additions to one row do.
pub(super) const MAX_PER_CPU_BYTES: usize = 16 << 20;
pub(super) const COUNTERS_PER_CACHE_LINE: usize = 8;

/// Whether so many rules have a counter for each CPU slot.
pub(super) fn counts_by_cpu(dataplane: &Dataplane, rules: usize) -> bool {
    let row = rules.next_multiple_of(COUNTERS_PER_CACHE_LINE);
    row * dataplane.cpu_slot_count() * size_of::<u64>() <= MAX_PER_CPU_BYTES
}

/// A rule of a block list takes a third of the room of a [`Rule`].
enum Kept {
    Source(Action, IpNet),
    Destination(Action, IpNet),
    Other(Box<Rule>),
}

impl Kept {
    fn new(rule: &Rule) -> Self {
        match lists::prefix(rule) {
            Some(net) if rule.from.net.is_some() => Self::Source(rule.action, net),
            Some(net) => Self::Destination(rule.action, net),
            None => Self::Other(Box::new(*rule)),
        }
    }

    fn rule(&self) -> Rule {
        let (action, from, to) = match *self {
            Self::Source(action, net) => (action, Some(net), None),
            Self::Destination(action, net) => (action, None, Some(net)),
            Self::Other(ref rule) => return **rule,
        };
        let [from, to] = [from, to].map(|net| Endpoint { net, ports: None });
        Rule {
            action,
            protocol: Protocol::Any,
            from,
            to,
            icmp_type: None,
            established: false,
        }
    }
}

pub struct Ranked {
    /// By rank.
    indices: Vec<u32>,
    rules: Vec<Kept>,
    counters: Array,
    row: usize,
    listed: lines::Counters,
}

impl Ranked {
    pub fn compile(
        tables: &mut Tables<'_>,
        rules: &[Rule],
        indices: &[u32],
        listed: lines::Counters,
    ) -> Result<Self, Error> {
        let row = indices.len().next_multiple_of(COUNTERS_PER_CACHE_LINE);
        let cpu_slots = tables.dataplane.cpu_slot_count();
        let per_cpu = counts_by_cpu(tables.dataplane, row);
        let counters =
            tables
                .dataplane
                .array::<u64>(if per_cpu { row * cpu_slots } else { row })?;
        let counters = counters.share();
        tables.settings.hits_per_cpu = if per_cpu { row as u32 } else { 0 };
        tables.arrays.push(("fw_hits", counters.clone()));
        let rules = indices
            .iter()
            .map(|&index| Kept::new(&rules[index as usize]))
            .collect();
        Ok(Self {
            indices: indices.to_vec(),
            rules,
            counters,
            row,
            listed,
        })
    }

    /// What the instance's arrays do not include.
    pub fn private_bytes(&self) -> usize {
        let boxed = self
            .rules
            .iter()
            .filter(|kept| matches!(kept, Kept::Other(_)))
            .count();
        self.listed.private_bytes()
            + size_of_val(&*self.indices)
            + size_of_val(&*self.rules)
            + boxed * size_of::<Rule>()
    }

    fn packets(&self, rank: usize) -> u64 {
        let cpu_slots = self.counters.words()[rank..].iter().step_by(self.row);
        let counters = cpu_slots.chain(self.listed.of(rank));
        counters.map(|it| it.load(Ordering::Relaxed)).sum()
    }

    pub fn hit(&self, rank: usize) -> Hit {
        Hit {
            index: self.indices[rank] as usize,
            rule: self.rules[rank].rule(),
            packets: self.packets(rank),
        }
    }

    /// Every counter in a copy of its firewall's instance, with its rule's rank.
    pub fn counters_in<'a>(
        &'a self,
        copy: &'a FunctionInstance,
    ) -> impl Iterator<Item = (usize, &'a AtomicU64)> {
        let in_rows = (0..self.row).cycle().zip(copy.array("fw_hits").words());
        in_rows.chain(self.listed.all_in(copy.array(lines::ARRAY)))
    }

    pub fn hits(&self) -> impl Iterator<Item = Hit> {
        let ranks = (0..self.rules.len()).filter(|&rank| self.packets(rank) != 0);
        ranks.map(|rank| self.hit(rank))
    }
}
