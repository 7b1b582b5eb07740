//! The rules that commands add to a running firewall. They come before its own, in the order in
//! which they were added, and pass from one compilation of it to the next.

mod table;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use twinpath_datapath::layout::{self, fw_added_head};
use twinpath_datapath::{Array, Dataplane, FunctionInstance};
use twinpath_rules::rule::Rule;

use self::table::Table;

/// The most added rules of a firewall.
pub const MAX_ADDED: usize = 100_000;
/// The most of them with the same addresses and the same single destination port, or none.
pub const MAX_ALIKE: usize = layout::FW_ADDED_CHAIN as usize / 2;
/// The most combinations of IP version, prefix lengths, and having a single destination port.
pub const MAX_SHAPES: usize = layout::FW_ADDED_SHAPES as usize;
/// The expiry of a rule that has no lifetime.
pub const NEVER: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "a firewall holds at most {MAX_ADDED} added rules\n\
         help: move them to a file that its `rules` include, and reload"
    )]
    Full,
    #[error(
        "`{0}` does not fit: at most {MAX_ALIKE} added rules have the same addresses and \
         destination port\nhelp: merge them into ranges, or put them into the configuration"
    )]
    Alike(Rule),
    #[error(
        "`{0}` does not fit: added rules have at most {MAX_SHAPES} combinations of prefix \
         lengths\nhelp: put them into the configuration, and reload"
    )]
    Shapes(Rule),
    /// It decides which tables and programs a firewall has.
    #[error(
        "`allow established` cannot be added to a running firewall\n\
         help: put it into the configuration, and reload"
    )]
    Established,
}

/// An added rule as it is now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listed {
    /// It rises with each rule that is added, from 1.
    pub serial: u64,
    pub rule: Rule,
    /// When it ends, by the monotonic clock; or [`NEVER`].
    pub expiry_ns: u64,
    /// The packets that it has decided, in both engines.
    pub packets: u64,
}

struct Entry {
    rule: Rule,
    place: usize,
    expiry_ns: u64,
}

struct Index {
    table: Table,
    room: usize,
    last_serial: u64,
    entries: BTreeMap<u64, Entry>,
    serials: HashMap<Rule, u64>,
    /// Each expiry, with its serial.
    expiries: BTreeSet<(u64, u64)>,
}

impl Index {
    fn insert(
        &mut self,
        rule: Rule,
        expiry_ns: u64,
        wait: &mut dyn FnMut(),
    ) -> Result<(), Refusal> {
        if rule.established {
            return Err(Refusal::Established);
        }
        if self.entries.len() == self.room {
            return Err(Refusal::Full);
        }
        let serial = self.last_serial + 1;
        let place = self.table.link(&rule, serial, expiry_ns, wait)?;
        self.last_serial = serial;
        let entry = Entry {
            rule,
            place,
            expiry_ns,
        };
        self.entries.insert(serial, entry);
        self.serials.insert(rule, serial);
        self.expiries.insert((expiry_ns, serial));
        Ok(())
    }

    fn renew(&mut self, serial: u64, expiry_ns: u64) {
        let entry = self.entries.get_mut(&serial).expect("it is in the index");
        let old = std::mem::replace(&mut entry.expiry_ns, expiry_ns);
        self.table.set_expiry(entry.place, expiry_ns);
        self.expiries.remove(&(old, serial));
        self.expiries.insert((expiry_ns, serial));
    }

    fn remove(&mut self, serial: u64) {
        let entry = self.entries.remove(&serial).expect("it is in the index");
        self.table.unlink(&entry.rule, entry.place);
        self.serials.remove(&entry.rule);
        self.expiries.remove(&(entry.expiry_ns, serial));
    }

    fn listed(&self, serial: u64, entry: &Entry) -> Listed {
        Listed {
            serial,
            rule: entry.rule,
            expiry_ns: entry.expiry_ns,
            packets: self.table.hits(entry.place),
        }
    }
}

/// The added rules of one firewall. Clones are the same rules.
#[derive(Clone)]
pub struct Added(Arc<Mutex<Index>>);

impl Added {
    /// With no rule, and room for [`MAX_ADDED`].
    pub fn new(dataplane: &Dataplane) -> twinpath_datapath::Result<Self> {
        Self::with_room(dataplane, MAX_ADDED)
    }

    /// With room for fewer.
    pub fn with_room(dataplane: &Dataplane, room: usize) -> twinpath_datapath::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(Index {
            table: Table::new(dataplane, room)?,
            room,
            last_serial: 0,
            entries: BTreeMap::new(),
            serials: HashMap::new(),
            expiries: BTreeSet::new(),
        }))))
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Its arrays, by the names that the C gives them.
    pub fn arrays(&self) -> [(String, Array); 3] {
        self.index().table.arrays()
    }

    /// Whether `other` is a clone of this.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Adds all of `rules`, each with its expiry, or none. One that is there keeps its place and
    /// its hits, and takes the new expiry. Gives the number of the others.
    ///
    /// `wait_for_packets` must return once every packet that is in a firewall has left it. It is
    /// called once in some thousands of removals at most.
    pub fn add(
        &self,
        rules: &[(Rule, u64)],
        mut wait_for_packets: impl FnMut(),
    ) -> Result<usize, Refusal> {
        let mut index = self.index();
        let before = index.last_serial;
        for &(rule, expiry_ns) in rules {
            if index.serials.contains_key(&rule) {
                continue;
            }
            if let Err(refusal) = index.insert(rule, expiry_ns, &mut wait_for_packets) {
                (before + 1..=index.last_serial).for_each(|serial| index.remove(serial));
                return Err(refusal);
            }
        }
        for (rule, expiry_ns) in rules {
            let serial = index.serials[rule];
            index.renew(serial, *expiry_ns);
        }
        Ok((index.last_serial - before) as usize)
    }

    /// Gives whether it was there.
    pub fn remove(&self, rule: &Rule) -> bool {
        let mut index = self.index();
        let serial = index.serials.get(rule).copied();
        serial.map(|serial| index.remove(serial)).is_some()
    }

    /// Takes out the rules that have ended, which packets ignore already.
    pub fn sweep(&self, now_ns: u64) {
        let mut index = self.index();
        while let Some(&(_, serial)) = index.expiries.first().filter(|it| it.0 <= now_ns) {
            index.remove(serial);
        }
    }

    /// How many there are, with those that have ended since the last [`Self::sweep`].
    pub fn count(&self) -> usize {
        self.index().entries.len()
    }

    /// That rule, if it is there.
    pub fn get(&self, rule: &Rule) -> Option<Listed> {
        let index = self.index();
        let serial = *index.serials.get(rule)?;
        Some(index.listed(serial, &index.entries[&serial]))
    }

    /// In their order, from `serial` on. It holds up no change for longer than a page takes.
    pub fn list_from(&self, mut serial: u64) -> impl Iterator<Item = Listed> {
        const PAGE: usize = 1024;
        let pages = std::iter::from_fn(move || {
            let index = self.index();
            let entries = index.entries.range(serial..).take(PAGE);
            let page = Vec::from_iter(entries.map(|(&serial, it)| index.listed(serial, it)));
            serial = page.last()?.serial + 1;
            Some(page)
        });
        pages.flatten()
    }

    /// The one that has decided a packet in `copy`, a trial's copy of the firewall.
    pub fn hit_in(&self, copy: &FunctionInstance) -> Option<Listed> {
        let head: fw_added_head = copy.array("fw_added_head").read(0);
        let place = head.witness as u32 & !layout::FW_ADDED_TRIAL;
        let index = self.index();
        let serial = index.table.serial(place as usize);
        Some(index.listed(serial, index.entries.get(&serial)?))
    }

    pub(super) fn clear_hit_in(copy: &FunctionInstance) {
        let array = copy.array("fw_added_head");
        let mut head: fw_added_head = array.read(0);
        head.witness = layout::FW_ADDED_TRIAL.into();
        array.write(0, &head);
    }
}
