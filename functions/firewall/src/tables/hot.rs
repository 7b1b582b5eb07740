//! The busiest drop rules of a large firewall, as a small one that XDP can afford.
//!
//! The small firewall drops only what the large one would, and what it allows meets the large one.
//! Both have the same added rules before their own.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use twinpath_datapath::{Array, Dataplane, FunctionInstance, layout};
use twinpath_rules::rule::{Action, Endpoint, ICMPV4, ICMPV6, Protocol, Rule};

use super::{Error, Firewall, Hit, Tables, build};

/// The most drop rules in the small firewall: some 150 KiB of 5-tuples.
pub const MAX_HOT_RULES: usize = 4096;
/// A rule that is not exact can be offloaded if no more allow rules than this come before it.
const MAX_ALLOWS: usize = 1024;
/// The most rules whose counters are read at each look.
const MAX_WATCHED: usize = 2 * MAX_HOT_RULES;
/// How much of a rule's score is left at the next look.
const COOLING: f32 = 0.75;
/// A rule with a lower score is forgotten.
const COLD: f32 = 0.5;
/// The share of the score that another choice must gain, to be worth loading a program.
const GAIN: f32 = 0.1;

/// What a firewall keeps so that rules can be offloaded from it.
pub(super) struct Offloading {
    noticed: Array,
    /// The first allow rules, by their index.
    allows: Vec<(usize, Rule)>,
    /// Before this index, `allows` has them all.
    known_before: usize,
    /// The index of `allow established`, which any later rule may or may not come second to.
    stateless_before: usize,
    /// The hits of offloaded rules, by their index.
    hits: Mutex<HashMap<usize, u64>>,
}

impl Offloading {
    pub fn new(tables: &mut Tables<'_>, rules: &[Rule]) -> Result<Self, Error> {
        let slots = layout::FW_NOTICED_SLOTS as usize;
        let noticed = tables.dataplane.array::<u64>(slots)?.share();
        tables.arrays.push(("fw_noticed", noticed.clone()));
        let mut allows = (0..)
            .zip(rules.iter().copied())
            .filter(|(_, rule)| rule.action == Action::Allow);
        Ok(Self {
            noticed,
            allows: allows.by_ref().take(MAX_ALLOWS).collect(),
            known_before: allows.next().map_or(usize::MAX, |(index, _)| index),
            stateless_before: (rules.iter().position(|rule| rule.established))
                .unwrap_or(usize::MAX),
            hits: Mutex::default(),
        })
    }

    pub fn hits(&self) -> MutexGuard<'_, HashMap<usize, u64>> {
        self.hits.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Firewall {
    /// Whether `allow established` comes before the rule at `index`.
    pub fn follows_established(&self, index: usize) -> bool {
        self.offloading.stateless_before < index
    }
}

/// Where a rule's counter is, as `fw_notice` says it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Spot(u64);

impl Spot {
    fn structure(self) -> layout::fw_structure {
        (self.0 % (1 << layout::FW_SPOT_SHIFT)) as _
    }

    fn read(self, firewall: &Firewall) -> Hit {
        let place = (self.0 >> layout::FW_SPOT_SHIFT) as usize;
        match self.structure() {
            layout::FW_IN_RANKED => firewall.ranked.hit(place),
            structure => firewall.exact.hit(structure == layout::FW_IN_EXACT6, place),
        }
    }
}

struct Watched {
    /// With its packets in both firewalls at the last look.
    hit: Hit,
    /// Its recent hits, the older ones counting for less.
    score: f32,
    offloaded: bool,
}

/// A firewall of offloaded rules.
pub struct Small {
    firewall: Firewall,
    large: Arc<Firewall>,
    /// For each of its rules: its index in the large one, and the hits that were credited there.
    origins: Vec<(usize, u64)>,
    drop_rules: usize,
}

impl Small {
    pub fn instance(&self) -> &FunctionInstance {
        self.firewall.instance()
    }

    /// How many of its rules drop.
    pub fn drop_rules(&self) -> usize {
        self.drop_rules
    }

    /// Adds its new hits to those of the large firewall, which counts the allowed packets itself.
    pub fn credit(&mut self) {
        let mut hits = self.large.offloading.hits();
        for hit in self.firewall.hits() {
            let (index, credited) = &mut self.origins[hit.index];
            if hit.rule.action == Action::Drop {
                *hits.entry(*index).or_default() += hit.packets - *credited;
                *credited = hit.packets;
            }
        }
    }
}

impl Drop for Small {
    fn drop(&mut self) {
        self.credit();
    }
}

/// Follows which drop rules of a firewall are busy.
pub struct HotRules {
    firewall: Arc<Firewall>,
    watched: HashMap<Spot, Watched>,
}

impl HotRules {
    /// With no rule hot yet.
    pub fn new(firewall: Arc<Firewall>) -> Self {
        Self {
            firewall,
            watched: HashMap::new(),
        }
    }

    /// The drop rules in the last [`Self::offload`] that are still warm.
    pub fn offloaded(&self) -> usize {
        self.watched.values().filter(|rule| rule.offloaded).count()
    }

    /// Takes in the hits since the last look. True if other rules should be offloaded now.
    pub fn look(&mut self) -> bool {
        let offloading = &self.firewall.offloading;
        let offloaded_hits = offloading.hits();
        let read = |spot: Spot| {
            let mut hit = spot.read(&self.firewall);
            hit.packets += offloaded_hits.get(&hit.index).unwrap_or(&0);
            hit
        };
        for (&spot, rule) in &mut self.watched {
            let before = std::mem::replace(&mut rule.hit, read(spot)).packets;
            rule.score = rule.score * COOLING + (rule.hit.packets - before) as f32;
        }
        let slots = offloading.noticed.words().iter();
        for slot in slots.filter(|slot| slot.load(Ordering::Relaxed) != 0) {
            let spot = Spot(slot.swap(0, Ordering::Relaxed));
            let hit = read(spot);
            let is_exact = spot.structure() != layout::FW_IN_RANKED;
            if hit.index < offloading.stateless_before
                && (is_exact || hit.index < offloading.known_before)
            {
                let (score, offloaded) = (1.0, false);
                (self.watched.entry(spot)).or_insert(Watched {
                    hit,
                    score,
                    offloaded,
                });
            }
        }
        drop(offloaded_hits);

        let mut scores: Vec<f32> = self.watched.values().map(|rule| rule.score).collect();
        scores.sort_unstable_by(|a, b| b.total_cmp(a));
        let least = scores
            .get(MAX_WATCHED)
            .map_or(COLD, |score| score.max(COLD));
        self.watched.retain(|_, rule| rule.score > least);
        let hottest = scores.iter().take(MAX_HOT_RULES);
        let best: f32 = hottest.filter(|&&score| score > least).sum();
        let offloaded = self.watched.values().filter(|rule| rule.offloaded);
        let caught: f32 = offloaded.map(|rule| rule.score).sum();
        best - caught > GAIN * best
    }

    /// Compiles the hottest drop rules, with the earlier allow rules that overlap them.
    pub fn offload(&mut self, dataplane: &Dataplane) -> Result<Small, Error> {
        let mut hottest: Vec<_> = self.watched.iter_mut().collect();
        hottest.sort_unstable_by(|(_, a), (_, b)| b.score.total_cmp(&a.score));
        let mut rules = BTreeMap::new();
        for (place, (spot, watched)) in hottest.into_iter().enumerate() {
            watched.offloaded = place < MAX_HOT_RULES;
            if !watched.offloaded {
                continue;
            }
            let Hit { index, rule, .. } = watched.hit;
            rules.insert(index, rule);
            // An exact rule has one flow, and has been seen to be the first for it.
            if spot.structure() == layout::FW_IN_RANKED {
                let allows = self.firewall.offloading.allows.iter().copied();
                let earlier = allows.take_while(|(at, _)| *at < index);
                rules.extend(earlier.filter(|(_, allow)| may_overlap(allow, &rule)));
            }
        }
        let (origins, rules): (_, Vec<_>) = rules
            .into_iter()
            .map(|(index, rule)| ((index, 0), rule))
            .unzip();
        let added = self.firewall.added();
        Ok(Small {
            firewall: build(dataplane, Action::Allow, &rules, None, added, true)?,
            large: self.firewall.clone(),
            origins,
            drop_rules: self.offloaded(),
        })
    }
}

/// False only if no packet matches both.
fn may_overlap(a: &Rule, b: &Rule) -> bool {
    let protocols = match (a.protocol, b.protocol) {
        (Protocol::Number(a), Protocol::Number(b)) => a == b,
        (Protocol::Icmp, Protocol::Number(n)) | (Protocol::Number(n), Protocol::Icmp) => {
            n == ICMPV4 || n == ICMPV6
        }
        _ => true,
    };
    let ends = |a: &Endpoint, b: &Endpoint| {
        let (nets, ports) = (a.net.zip(b.net), a.ports.zip(b.ports));
        nets.is_none_or(|(a, b)| a.contains(&b) || b.contains(&a))
            && ports.is_none_or(|(a, b)| a.first <= b.last && b.first <= a.last)
    };
    protocols && ends(&a.from, &b.from) && ends(&a.to, &b.to)
}
