//! Writes added rules into the arrays that `firewall_added.h` searches, under traffic.

use std::collections::HashMap;
use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use twinpath_datapath::layout::{
    self, fw_added_head, fw_added_rule, fw_added_shape, fw_ranges, tp_flow, tp_seed,
};
use twinpath_datapath::{Array, Dataplane, Result, raw_addr};
use twinpath_rules::rule::{Action, Endpoint, Rule};

use super::{MAX_ALIKE, MAX_SHAPES, Refusal};
use crate::tables::{Family, forest};

/// Spare places, so that a full table waits for packets only once in so many changes.
const SPARE: usize = 4096;
const FILTER_SHIFT: u32 = layout::FW_ADDED_FILTER_SHIFT;

/// The words of a `tp_flow`.
type Words = [u64; 5];

/// The place of the rule that a link leads to.
fn target(link: &AtomicU64) -> usize {
    link.load(Relaxed) as u32 as usize
}

/// Where a rule is filed.
struct Filing {
    key: Words,
    mask: Words,
    families: u64,
}

impl Filing {
    /// Under its addresses, and its destination port if it has just one.
    fn of(rule: &Rule) -> Self {
        let end = |end: Endpoint| match end.net {
            Some(net) => [net.addr(), net.netmask()].map(|it| raw_addr(it).word),
            None => [[0; 2]; 2],
        };
        let ([from, from_mask], [to, to_mask]) = (end(rule.from), end(rule.to));
        let net = rule.from.net.or(rule.to.net);
        let family = net.map(|net| if net.addr().is_ipv4() { 4 } else { 6 });
        let port = rule.to.ports.filter(|it| it.first == it.last);
        let flow = |[a, b]: [u64; 2], [c, d]: [u64; 2], port: Option<u16>, family: Option<u8>| {
            let [high, low] = port.unwrap_or(0).to_be_bytes();
            let word = [0, 0, high, low, 0, family.unwrap_or(0), 0, 0];
            [a, b, c, d, u64::from_ne_bytes(word)]
        };
        Self {
            key: flow(from, to, port.map(|it| it.first), family),
            mask: flow(from_mask, to_mask, port.map(|_| !0), family.map(|_| !0)),
            families: family.map_or(1 << 4 | 1 << 6, |family| 1 << family),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Shape {
    mask: Words,
    families: u64,
    rules: usize,
}

pub(super) struct Table {
    head: Array,
    index: Array,
    rules: Array,
    seed: tp_seed,
    shapes: Vec<Shape>,
    /// How many rules each key has.
    alike: HashMap<Words, usize>,
    /// By place: its key's bits in the filters of the links.
    tags: Vec<u64>,
    /// The places from here on were never used.
    fresh: usize,
    free: Vec<usize>,
    /// Unlinked, but a packet may still be there.
    cooling: Vec<usize>,
}

impl Table {
    pub fn new(dataplane: &Dataplane, room: usize) -> Result<Self> {
        let (buckets, places) = match room {
            0 => (1, 1),
            _ => (layout::FW_ADDED_BUCKETS as usize, room + SPARE),
        };
        let seed = dataplane.seed();
        let mut head = dataplane.array::<fw_added_head>(1)?;
        head[0].seed = seed;
        let mut rules = dataplane.array::<fw_added_rule>(places)?;
        rules[0].order = u64::MAX;
        Ok(Self {
            head: head.share(),
            index: dataplane.array::<u64>(buckets)?.share(),
            rules: rules.share(),
            seed,
            shapes: Vec::new(),
            alike: HashMap::new(),
            tags: vec![0; places],
            fresh: 1,
            free: Vec::new(),
            cooling: Vec::new(),
        })
    }

    pub fn arrays(&self) -> [(String, Array); 3] {
        [
            ("fw_added_head".into(), self.head.clone()),
            ("fw_added_index".into(), self.index.clone()),
            ("fw_added_rules".into(), self.rules.clone()),
        ]
    }

    fn in_head(&self, offset: usize) -> &AtomicU64 {
        &self.head.words()[offset / 8]
    }

    fn in_rule(&self, place: usize, offset: usize) -> &AtomicU64 {
        &self.rules.words()[(place * size_of::<fw_added_rule>() + offset) / 8]
    }

    fn hash(&self, key: Words) -> u64 {
        bytemuck::cast::<_, tp_flow>(key).hash(&self.seed)
    }

    /// The words that link the chain of `key`, from its bucket to the one that is zero.
    fn links(&self, key: Words) -> impl Iterator<Item = &AtomicU64> {
        let bucket = ((self.hash(key) >> 32) * u64::from(layout::FW_ADDED_BUCKETS)) >> 32;
        std::iter::successors(Some(&self.index.words()[bucket as usize]), |link| {
            let place = target(link);
            (place != 0).then(|| self.in_rule(place, offset_of!(fw_added_rule, next)))
        })
    }

    /// For a rule whose `next` is this.
    fn link_to(&self, place: usize, next: u64) -> u64 {
        next >> FILTER_SHIFT << FILTER_SHIFT | self.tags[place] | place as u64
    }

    fn rule_count(&self) -> &AtomicU64 {
        self.in_head(offset_of!(fw_added_head, rule_count))
    }

    fn shape_of(&self, filing: &Filing) -> Option<usize> {
        let same = |it: &Shape| (it.mask, it.families) == (filing.mask, filing.families);
        self.shapes.iter().position(same)
    }

    fn take_place(&mut self, wait_for_packets: &mut dyn FnMut()) -> usize {
        if self.free.is_empty() && self.fresh < self.rules.count() {
            self.fresh += 1;
            return self.fresh - 1;
        }
        if self.free.is_empty() {
            wait_for_packets();
            self.free.append(&mut self.cooling);
        }
        self.free.pop().expect("there are more places than rules")
    }

    /// Gives the rule's place. Of two rules that match, that with the lower `serial` decides.
    pub fn link(
        &mut self,
        rule: &Rule,
        serial: u64,
        expiry_ns: u64,
        wait_for_packets: &mut dyn FnMut(),
    ) -> Result<usize, Refusal> {
        let filing = Filing::of(rule);
        if self.alike.get(&filing.key) == Some(&MAX_ALIKE)
            || self.links(filing.key).count() > layout::FW_ADDED_CHAIN as usize
        {
            return Err(Refusal::Alike(*rule));
        }
        let vacant = || self.shapes.iter().position(|it| it.rules == 0);
        let shape = self.shape_of(&filing).or_else(vacant);
        let shape = shape.unwrap_or(self.shapes.len());
        if shape == MAX_SHAPES {
            return Err(Refusal::Shapes(*rule));
        }

        let place = self.take_place(wait_for_packets);
        let hash = self.hash(filing.key);
        self.tags[place] = (1 << (hash % 32) | 1 << (hash / 32 % 32)) << FILTER_SHIFT;
        let bucket = self.links(filing.key).next().expect("the bucket");
        let ([value @ .., _], [mask @ .., _]) = (filing.key, filing.mask);
        let nothing = fw_ranges { low: 1, high: 0 };
        let entry = fw_added_rule {
            value,
            mask,
            ranges: [Family::V4, Family::V6].map(|it| forest::ranges(rule, it).unwrap_or(nothing)),
            order: serial << 1 | u64::from(rule.action == Action::Drop),
            expiry_ns,
            next: bucket.load(Relaxed),
            hits: 0,
        };
        self.rules.write(place, &entry);
        bucket.store(self.link_to(place, entry.next), Release);
        self.rule_count().fetch_add(1, Relaxed);

        *self.alike.entry(filing.key).or_default() += 1;
        let rules = self.shapes.get(shape).map_or(0, |it| it.rules) + 1;
        self.set_shape(shape, &filing, rules);
        Ok(place)
    }

    pub fn unlink(&mut self, rule: &Rule, place: usize) {
        let filing = Filing::of(rule);
        let links = Vec::from_iter(self.links(filing.key));
        let at = links.iter().position(|it| target(it) == place);
        let at = at.expect("it was linked");
        let mut rest = links[at + 1].load(Relaxed);
        links[at].store(rest, Release);
        for link in links[..at].iter().rev() {
            rest = self.link_to(target(link), rest);
            link.store(rest, Release);
        }
        self.rule_count().fetch_sub(1, Relaxed);
        self.cooling.push(place);

        if let Some(more @ 2..) = self.alike.remove(&filing.key) {
            self.alike.insert(filing.key, more - 1);
        }
        let shape = self.shape_of(&filing).expect("it was linked");
        self.set_shape(shape, &filing, self.shapes[shape].rules - 1);
    }

    fn set_shape(&mut self, at: usize, filing: &Filing, rules: usize) {
        let shape = Shape {
            mask: filing.mask,
            families: if rules == 0 { 0 } else { filing.families },
            rules,
        };
        (self.shapes).resize(self.shapes.len().max(at + 1), Shape::default());
        if std::mem::replace(&mut self.shapes[at], shape).families == shape.families {
            return;
        }
        let start = offset_of!(fw_added_head, shapes) + at * size_of::<fw_added_shape>();
        let words = shape.mask.into_iter().chain([shape.families]);
        for (offset, word) in (start..).step_by(8).zip(words) {
            self.in_head(offset).store(word, Release);
        }
        while self.shapes.last().is_some_and(|it| it.rules == 0) {
            self.shapes.pop();
        }
        let count = self.in_head(offset_of!(fw_added_head, shape_count));
        count.store(self.shapes.len() as u64, Release);
    }

    pub fn set_expiry(&self, place: usize, ns: u64) {
        (self.in_rule(place, offset_of!(fw_added_rule, expiry_ns))).store(ns, Relaxed);
    }

    pub fn hits(&self, place: usize) -> u64 {
        (self.in_rule(place, offset_of!(fw_added_rule, hits))).load(Relaxed)
    }

    pub fn serial(&self, place: usize) -> u64 {
        (self.in_rule(place, offset_of!(fw_added_rule, order))).load(Relaxed) >> 1
    }
}
