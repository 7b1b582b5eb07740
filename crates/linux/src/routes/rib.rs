//! Changes [`Routes`], by notifications and by dumps.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use ipnet::IpNet;

use super::entry::{Entry, NEVER_FORWARDED, Notice, Rivals};
use super::{Routes, Target};
use crate::NeighbourKey;

/// What a dump has given so far.
#[derive(Default)]
pub(crate) struct Dumped {
    entries: Vec<(IpNet, Arc<Entry>)>,
    distinct: HashSet<Arc<Entry>>,
}

impl Dumped {
    pub fn push(&mut self, Notice { prefix, entry, .. }: Notice) {
        let shared = self.distinct.get(&entry).cloned().unwrap_or_else(|| {
            let shared = Arc::new(entry);
            self.distinct.insert(shared.clone());
            shared
        });
        self.entries.push((prefix, shared));
    }
}

#[derive(Default)]
pub(crate) struct Rib {
    pub routes: Routes,
    /// The prefixes whose choice has changed, for the caller to take.
    pub changed: Vec<IpNet>,
    /// How many prefixes have each. A full table has only a few hundred.
    uses: HashMap<Arc<Rivals>, usize>,
    doubts: usize,
}

impl Rib {
    /// Whether some prefix waits for a dump.
    pub fn has_doubts(&self) -> bool {
        self.doubts > 0
    }

    pub fn gateways(&self) -> BTreeSet<NeighbourKey> {
        let chosen = self.uses.keys().filter_map(|it| it.chosen());
        let hops = chosen.flat_map(|(_, target)| target.hops());
        (hops.filter_map(|hop| Some((hop.ifindex, hop.gateway?)))).collect()
    }

    /// Whether a route forwards by this device, or would if it were up.
    pub fn uses_device(&self, ifindex: u32) -> bool {
        let mut forwarding = self.entries().filter(|it| it.target != Some(Target::Local));
        forwarding.any(|it| it.devices.contains(&ifindex))
    }

    pub fn uses_object(&self, id: u32) -> bool {
        self.entries().any(|it| it.object == Some(id))
    }

    fn entries(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.uses.keys().flat_map(|it| &it.entries)
    }

    pub fn hear(&mut self, notice: &Notice) {
        let rivals = match self.routes.all.get(&notice.prefix) {
            Some(old) => old.after(notice),
            None => Rivals::default().after(notice),
        };
        self.set(notice.prefix, rivals);
    }

    /// Takes in a dump, during which `heard` came in. Unless Linux may have changed routes in
    /// `silence`, what notifications have kept up is trusted. True if another dump is called
    /// for, as this one had news and may have skipped more.
    pub fn merge(&mut self, dumped: Dumped, heard: &[Notice], silence: bool) -> bool {
        let (old, before) = (self.routes.clone(), self.changed.len());
        let is_sure = |it: &IpNet| !silence && old.all.get(it).is_none_or(|it| !it.is_doubtful);
        let kept = HashSet::<_>::from_iter(heard.iter().map(|it| it.prefix).filter(is_sure));
        let mut entries = dumped.entries;
        entries.extend(NEVER_FORWARDED.map(|it| (it, Entry::never_forwarded().into())));
        entries.sort_by_key(|(prefix, _)| *prefix);

        // When its table changes, an IPv6 dump finds its place again by counting from the start
        // (fib6_dump_table). So it skips routes or repeats them, and does not set NLM_F_DUMP_INTR.
        let is_ipv6 = |prefix: &IpNet| matches!(prefix, IpNet::V6(_));
        let may_skip = heard.iter().any(|it| is_ipv6(&it.prefix));
        entries.dedup_by(|a, b| is_ipv6(&a.0) && a == b);
        let miss = |rib: &mut Self, (prefix, known): (&IpNet, &Arc<Rivals>)| {
            let is_skipped = may_skip && is_ipv6(prefix) && !known.is_doubtful;
            if !kept.contains(prefix) && (silence || !is_skipped) {
                let rivals = Rivals {
                    entries: Vec::from_iter(known.entries.iter().filter(|_| is_skipped).cloned()),
                    is_doubtful: is_skipped,
                };
                rib.set(*prefix, rivals);
            }
        };

        let mut known = old.all.into_iter().peekable();
        for found in entries.chunk_by(|a, b| a.0 == b.0) {
            let prefix = found[0].0;
            while let Some(missing) = known.next_if(|(it, _)| **it < prefix) {
                miss(self, missing);
            }
            let rivals = Rivals::of(found.iter().map(|(_, it)| it.clone()).collect());
            let known = known.next_if(|(it, _)| **it == prefix);
            if known.is_none_or(|(_, it)| **it != rivals) && !kept.contains(&prefix) {
                self.set(prefix, rivals);
            }
        }
        known.for_each(|missing| miss(self, missing));
        let has_news = self.changed.len() > before;
        let replayed = heard.iter().filter(|it| !kept.contains(&it.prefix));
        replayed.for_each(|notice| self.hear(notice));
        has_news && may_skip
    }

    fn set(&mut self, prefix: IpNet, rivals: Rivals) {
        let new = (rivals != Rivals::default()).then(|| {
            let shared = self.uses.get_key_value(&rivals).map(|(it, _)| it.clone());
            let shared = shared.unwrap_or_else(|| rivals.into());
            *self.uses.entry(shared.clone()).or_default() += 1;
            self.doubts += usize::from(shared.is_doubtful);
            shared
        });
        let old = match new.clone() {
            Some(new) => self.routes.all.insert_cow(prefix, new),
            None => self.routes.all.remove_cow(&prefix),
        };
        let [was, is] = [&old, &new].map(|it| it.as_ref()?.chosen());
        if was != is {
            self.changed.push(prefix);
            match [was, is].map(|it| matches!(it, Some((_, Target::Local)))) {
                [false, true] => drop(self.routes.local.insert_cow(prefix)),
                [true, false] => drop(self.routes.local.remove_cow(&prefix)),
                _ => {}
            }
        }
        if let Some(old) = old {
            self.doubts -= usize::from(old.is_doubtful);
            let uses = self.uses.get_mut(&old).expect("each is counted");
            *uses -= 1;
            if *uses == 0 {
                self.uses.remove(&old);
            }
        }
    }
}
