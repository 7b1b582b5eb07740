//! Rules that name one 5-tuple.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;
use twinpath_datapath::layout::{
    self, fw_exact_table, fw_exact4, fw_exact6, fw_tally, tp_flow, tp_seed,
};
use twinpath_datapath::{Array, Dataplane, Flow, FunctionInstance};
use twinpath_rules::rule::{Action, Endpoint, Ports, Protocol, Rule, SCTP, TCP, UDP};

use super::perfect::Perfect;
use super::ranked::{COUNTERS_PER_CACHE_LINE, MAX_PER_CPU_BYTES};
use super::{Error, Hit, Member, Tables};

/// So few rules stay in a core's cache, unless other cores write to them. So they have a row of
/// counters for each CPU slot. Among more, that would be one more miss than counting in the entry.
const MAX_COUNTED_BY_CPU: usize = 16_384;
const COUNTERS: &str = "fw_exact_hits";

/// The 5-tuple, if this is such a rule.
pub fn flow(rule: &Rule) -> Option<Flow> {
    let socket = |end: &Endpoint| {
        let net = end
            .net
            .filter(|net| net.prefix_len() == net.max_prefix_len())?;
        let ports = end.ports.filter(|ports| ports.first == ports.last)?;
        Some(SocketAddr::new(net.addr(), ports.first))
    };
    let Protocol::Number(protocol @ (TCP | UDP | SCTP)) = rule.protocol else {
        return None;
    };
    Some(Flow {
        protocol,
        src: socket(&rule.from)?,
        dst: socket(&rule.to)?,
    })
}

/// The words of a [`tp_flow`].
type Key = [u64; 5];

trait Entry: Pod {
    const PILOTS: &str;
    const SLOTS: &str;

    fn new(key: Key, tally: fw_tally) -> Self;
    /// All zero in an empty slot.
    fn key(&self) -> Key;
    fn tally(&self) -> fw_tally;
}

impl Entry for fw_exact4 {
    const PILOTS: &str = "fw_pilots4";
    const SLOTS: &str = "fw_exact4";

    fn new([src, _, dst, _, word]: Key, tally: fw_tally) -> Self {
        Self {
            src_be: src as u32,
            dst_be: dst as u32,
            word,
            tally,
        }
    }

    fn key(&self) -> Key {
        [self.src_be.into(), 0, self.dst_be.into(), 0, self.word]
    }

    fn tally(&self) -> fw_tally {
        self.tally
    }
}

impl Entry for fw_exact6 {
    const PILOTS: &str = "fw_pilots6";
    const SLOTS: &str = "fw_exact6";

    fn new(key: Key, tally: fw_tally) -> Self {
        Self {
            flow: bytemuck::cast(key),
            unused: 0,
            tally,
        }
    }

    fn key(&self) -> Key {
        bytemuck::cast(self.flow)
    }

    fn tally(&self) -> fw_tally {
        self.tally
    }
}

/// The entries of each IP version, and their counters: all that there is to know of their rules.
pub struct Exact {
    v4: Array,
    v6: Array,
    counters: Array,
    /// The length of a CPU slot's row in `counters`, or 0 if the entries count.
    row: usize,
}

impl Exact {
    pub fn compile(
        tables: &mut Tables<'_>,
        rules: &[Rule],
        v4: &[Member],
        v6: &[Member],
    ) -> Result<Self, Error> {
        let cpu_slots = tables.dataplane.cpu_slot_count();
        let row = (v4.len() + v6.len()).next_multiple_of(COUNTERS_PER_CACHE_LINE);
        let fits =
            row <= MAX_COUNTED_BY_CPU && row * cpu_slots * size_of::<u64>() <= MAX_PER_CPU_BYTES;
        let row = if fits { row } else { 0 };
        let counters = tables.dataplane.array::<u64>(row * cpu_slots)?.share();
        tables.settings.exact_hits_per_cpu = row as u32;
        tables.arrays.push((COUNTERS, counters.clone()));
        let [first4, first6] = [0, v4.len()].map(|column| fits.then_some(column));
        // A seed fails if two flows get the same 64 bits, which is next to never.
        loop {
            let seed = tables.dataplane.seed();
            let v4 = Filled::new::<fw_exact4>(tables.dataplane, &seed, rules, v4, first4)?;
            let v6 = Filled::new::<fw_exact6>(tables.dataplane, &seed, rules, v6, first6)?;
            if let (Some(v4), Some(v6)) = (v4, v6) {
                let settings = &mut tables.settings;
                (settings.seed, settings.exact4, settings.exact6) = (seed, v4.size, v6.size);
                let exact = Self {
                    v4: v4.slots.1.clone(),
                    v6: v6.slots.1.clone(),
                    counters,
                    row,
                };
                tables
                    .arrays
                    .extend([v4.pilots, v4.slots, v6.pilots, v6.slots]);
                return Ok(exact);
            }
        }
    }

    /// Those of a copy of its firewall's instance.
    pub fn in_copy(&self, copy: &FunctionInstance) -> Self {
        Self {
            v4: copy.array(fw_exact4::SLOTS).clone(),
            v6: copy.array(fw_exact6::SLOTS).clone(),
            counters: copy.array(COUNTERS).clone(),
            row: self.row,
        }
    }

    /// Not while an engine runs on it.
    pub fn clear_hits_in(copy: &FunctionInstance) {
        match copy.array(COUNTERS).words() {
            // An array is never empty.
            [_] => {
                clear_hits::<fw_exact4>(copy.array(fw_exact4::SLOTS));
                clear_hits::<fw_exact6>(copy.array(fw_exact6::SLOTS));
            }
            rows => rows.iter().for_each(|hits| hits.store(0, Relaxed)),
        }
    }

    /// The rule in a slot that has one.
    pub fn hit(&self, ipv6: bool, slot: usize) -> Hit {
        match ipv6 {
            false => hit(self.counted::<fw_exact4>(&self.v4, slot)),
            true => hit(self.counted::<fw_exact6>(&self.v6, slot)),
        }
    }

    pub fn hits(&self) -> impl Iterator<Item = Hit> {
        (self.hits_of::<fw_exact4>(&self.v4)).chain(self.hits_of::<fw_exact6>(&self.v6))
    }

    fn hits_of<E: Entry>(&self, slots: &Array) -> impl Iterator<Item = Hit> {
        let entries = (0..slots.count()).map(|slot| self.counted::<E>(slots, slot));
        entries.filter(|entry| entry.tally().hits != 0).map(hit)
    }

    /// An entry with its hits in it, wherever they are counted.
    fn counted<E: Entry>(&self, slots: &Array, slot: usize) -> E {
        let entry = slots.read::<E>(slot);
        if self.row == 0 || entry.key() == Key::default() {
            return entry;
        }
        let tally = entry.tally();
        let cpu_slots = self.counters.words()[tally.hits as usize..]
            .iter()
            .step_by(self.row);
        let hits = cpu_slots.map(|hits| hits.load(Relaxed)).sum();
        E::new(entry.key(), fw_tally { hits, ..tally })
    }
}

/// The table of one IP version.
struct Filled {
    size: fw_exact_table,
    pilots: (&'static str, Array),
    slots: (&'static str, Array),
}

impl Filled {
    /// `None` asks for another seed. `first_column` is where its rules begin in a CPU slot's counters.
    fn new<E: Entry>(
        dataplane: &Dataplane,
        seed: &tp_seed,
        rules: &[Rule],
        members: &[Member],
        first_column: Option<usize>,
    ) -> Result<Option<Self>, Error> {
        let flows = || {
            let flows = members.iter().map(|member| flow(member.rule(rules)));
            flows.map(|flow| tp_flow::from(flow.expect("sorted as exact")))
        };
        let hashes: Vec<u64> = flows().map(|flow| flow.hash(seed)).collect();
        let Some(perfect) = Perfect::new(&hashes) else {
            return Ok(None);
        };
        // In a pass of their own, the cache misses on the pilots overlap.
        let places: Vec<usize> = hashes.into_iter().map(|hash| perfect.slot(hash)).collect();

        let mut slots = dataplane.array::<E>(perfect.slots as usize)?;
        let mut filled = vec![false; slots.len()];
        for (at, ((flow, member), place)) in flows().zip(members).zip(places).enumerate() {
            let key = bytemuck::cast(flow);
            if !std::mem::replace(&mut filled[place], true) {
                let tally = fw_tally {
                    hits: first_column.map_or(0, |first| (first + at) as u64),
                    verdict: member.verdict,
                    rule: member.index,
                };
                slots[place] = E::new(key, tally);
            } else if slots[place].key() != key {
                return Ok(None);
            }
        }
        Ok(Some(Self {
            size: fw_exact_table {
                pilots: perfect.pilots.len() as u32,
                slots: perfect.slots,
            },
            pilots: (E::PILOTS, dataplane.array_of(&perfect.pilots)?),
            slots: (E::SLOTS, slots.share()),
        }))
    }
}

fn clear_hits<E: Entry>(slots: &Array) {
    for slot in 0..slots.count() {
        let entry = slots.read::<E>(slot);
        let tally = entry.tally();
        if tally.hits != 0 {
            slots.write(slot, &E::new(entry.key(), fw_tally { hits: 0, ..tally }));
        }
    }
}

fn hit(entry: impl Entry) -> Hit {
    let fw_tally {
        hits,
        verdict,
        rule: index,
    } = entry.tally();
    let flow = Flow::from(bytemuck::cast::<_, tp_flow>(entry.key()));
    let end = |socket: SocketAddr| Endpoint {
        net: Some(socket.ip().into()),
        ports: Some(Ports {
            first: socket.port(),
            last: socket.port(),
        }),
    };
    let rule = Rule {
        action: if verdict & layout::FW_DROPS == 0 {
            Action::Allow
        } else {
            Action::Drop
        },
        protocol: Protocol::Number(flow.protocol),
        from: end(flow.src),
        to: end(flow.dst),
        icmp_type: None,
        established: false,
    };
    Hit {
        index: index as usize,
        rule,
        packets: hits,
    }
}
