//! The control code's hold on a table that packets write too. The protocol is in `table.h`.

mod lines;
mod pinned;
mod sequences;
mod values;

use std::mem::{MaybeUninit, offset_of};
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use bytemuck::Zeroable;

use crate::allocator::Allocator;
use crate::entry::{self, tp_entry, tp_table_handle};
use crate::layout::{self, tp_addr, tp_bucket, tp_flow, tp_record, tp_table_head};
use crate::{Array, ArrayMut, Result, raw_addr};

/// With five keys to two buckets of fifteen slots, one insert in 14 million finds its bucket full,
/// and then only in a table that is full too.
const KEYS_PER_TWO_BUCKETS: u64 = 5;
/// The bytes of a record, unless its value is long.
const LINE: usize = size_of::<tp_record>();

/// A hash table in shared memory. Clones are the same table.
#[derive(Clone)]
pub struct Table {
    /// The head, the index and the records.
    arrays: [Array; 3],
    holds_sessions: bool,
    /// TCP's sequence numbers, once a function tracks connections in it.
    sequences: Arc<OnceLock<Array>>,
    /// Likewise.
    lines: Arc<OnceLock<lines::Lines>>,
}

/// A copy of a live record.
pub struct Entry(tp_entry);

impl Entry {
    /// Its key; for a session, the flow from the client to the service.
    pub fn key(&self) -> tp_flow {
        self.0.key[0]
    }

    /// A session's other key: the flow from the backend to the client.
    pub fn reverse_key(&self) -> tp_flow {
        self.0.key[1]
    }

    /// What its function has noted in an IPv4 session with a source of its own.
    pub fn note(&self) -> u64 {
        self.0.hit.record.word[layout::SESSION_NOTE_WORD as usize]
    }

    /// Which of the table's records it is, for as long as it lives.
    pub fn place(&self) -> usize {
        self.0.hit.index as usize
    }

    /// Names this life of its record: the high half of the control word, and its place plus one.
    pub fn life(&self) -> u64 {
        self.0.hit.record.control >> 32 << 32 | u64::from(self.0.hit.index + 1)
    }

    /// The bits that the table's function keeps with it.
    pub fn state(&self) -> u32 {
        self.0.state
    }

    /// The second from which it is dead.
    pub fn expiry(&self) -> u32 {
        self.0.expiry
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inserted {
    /// The record is in the table.
    Yes,
    /// Another record has one of its keys.
    KeyTaken,
    /// No record could be given up for it.
    Full,
    /// Another writer took the record, or holds a bucket and may be stopped or dead.
    Contended,
}

impl Inserted {
    fn of(result: layout::tp_insert_result) -> Self {
        match result {
            layout::TP_INSERTED => Self::Yes,
            layout::TP_EXISTS | layout::TP_CLASH => Self::KeyTaken,
            layout::TP_FULL => Self::Full,
            _ => Self::Contended,
        }
    }
}

fn coprime(a: u32, b: u32) -> bool {
    if b == 0 { a == 1 } else { coprime(b, a % b) }
}

impl Table {
    pub(crate) fn allocate(from: &Allocator, capacity: u32, holds_sessions: bool) -> Result<Self> {
        Self::with_lines(from, capacity, holds_sessions, 1)
    }

    /// Each record takes so many cache `lines`.
    fn with_lines(
        from: &Allocator,
        capacity: u32,
        holds_sessions: bool,
        lines: usize,
    ) -> Result<Self> {
        assert!(
            (1..=1 << 24).contains(&capacity),
            "a slot has no room for more"
        );
        let keys = u64::from(capacity) * if holds_sessions { 2 } else { 1 };
        let buckets = (keys * 2).div_ceil(KEYS_PER_TWO_BUCKETS) as u32;
        // The golden ratio spreads the tries evenly over runs of records of one age.
        let near = (f64::from(capacity) * 0.618) as u32;
        let mut head = ArrayMut::new(from.memory, 1)?;
        head[0] = tp_table_head {
            seed: from.seed(),
            buckets,
            records: capacity,
            tag_mask: !((capacity * 2).next_power_of_two() - 1),
            stride: (near..)
                .find(|&stride| coprime(capacity, stride))
                .expect("there are many"),
            ..Zeroable::zeroed()
        };
        let index = ArrayMut::<tp_bucket>::new(from.memory, buckets as usize)?;
        let records = Array::zeroed(from.memory, lines * LINE, capacity as usize)?;
        Ok(Self {
            arrays: [head.share(), index.share(), records],
            holds_sessions,
            sequences: Arc::default(),
            lines: Arc::default(),
        })
    }

    /// Its arrays, under the names that `TP_TABLE(name, ..)` gives them.
    pub fn arrays(&self, name: &str) -> impl Iterator<Item = (String, Array)> + use<> {
        let names = ["head", "index", "records"].map(|part| format!("{name}_{part}"));
        names.into_iter().zip(self.arrays.clone())
    }

    /// The capacity at which one service or client can have `sessions`. The last eighth of a table
    /// is a reserve: see `session_room.h`.
    pub fn capacity_for(sessions: u32) -> u32 {
        (sessions.div_ceil(7) * 8).min(1 << 24)
    }

    /// The most records that it holds.
    pub fn capacity(&self) -> usize {
        self.arrays[2].count()
    }

    /// How many live records have given way to new ones.
    pub fn evicted(&self) -> u64 {
        self.arrays[0].read::<tp_table_head>(0).evicted
    }

    /// What `session_set_source` takes for `address`. An IPv6 address becomes one of the table's
    /// aliases for as long as the table lives: `None` if all 128 are taken. For one thread.
    pub fn source(&self, address: IpAddr) -> Option<u32> {
        let raw = raw_addr(address);
        if address.is_ipv4() {
            return Some(raw.word[0] as u32);
        }
        let first = offset_of!(tp_table_head, aliases) / size_of::<tp_addr>();
        let number = (0..layout::TP_TABLE_ALIASES).find(|&number| {
            let alias: tp_addr = self.arrays[0].read(first + number as usize);
            alias.word == raw.word || alias.word == [0; 2]
        })?;
        self.arrays[0].write(first + number as usize, &raw);
        Some(number)
    }

    /// Valid while `self` lives.
    fn handle(&self) -> tp_table_handle {
        // SAFETY: all zeroes is null pointers and empty spans.
        let mut handle: tp_table_handle = unsafe { std::mem::zeroed() };
        let spans = &mut handle.arrays.arrays[entry::TP_HANDLE_ARRAYS as usize..];
        for (span, array) in spans.iter_mut().zip(&self.arrays) {
            *span = array.span();
        }
        handle.owner = std::process::id();
        handle.more_lines = (self.arrays[2].element_size() / LINE - 1) as u32;
        handle.holds_sessions = self.holds_sessions;
        handle
    }

    /// The record that has `key` as either of its keys, at the second `now`.
    pub fn get(&self, key: &tp_flow, now: u32) -> Option<Entry> {
        let mut found = MaybeUninit::zeroed();
        // SAFETY: the handle is valid, and any bytes are a `tp_entry`.
        unsafe {
            entry::tp_control_get(&self.handle(), key, now, found.as_mut_ptr())
                .then(|| Entry(found.assume_init()))
        }
    }

    /// Every record that is alive from before this call until the iterator reaches it.
    pub fn entries(&self, now: u32) -> impl Iterator<Item = Entry> {
        self.entries_from(0, now)
    }

    /// Those from this [`Entry::place`] on.
    pub fn entries_from(&self, mut index: u32, now: u32) -> impl Iterator<Item = Entry> {
        let handle = self.handle();
        std::iter::from_fn(move || {
            let mut found = MaybeUninit::zeroed();
            // SAFETY: as in `get`. The iterator's type borrows `self`.
            let found = unsafe {
                entry::tp_control_next(&handle, index, now, found.as_mut_ptr())
                    .then(|| found.assume_init())?
            };
            index = found.hit.index + 1;
            Some(Entry(found))
        })
    }

    /// Inserts a session by its two keys. A plain table takes `keys[1].src` for the value.
    pub fn insert(&self, keys: [tp_flow; 2], state: u32, expiry: u32, now: u32) -> Inserted {
        assert!(state < 16 && (1..=layout::TP_FOREVER).contains(&expiry));
        let [key, second] = &keys;
        // SAFETY: the handle is valid, and the keys are only read.
        Inserted::of(unsafe {
            entry::tp_control_insert(&self.handle(), key, second, state, expiry, now)
        })
    }

    /// Removes a record. False if it has gone already.
    pub fn remove(&self, entry: &Entry) -> bool {
        // SAFETY: the handle is valid, and the C checks the record's number.
        let removed = unsafe { entry::tp_control_remove(&self.handle(), &entry.0) };
        self.end_actions(entry);
        removed
    }

    /// Frees a session's forward key for a new session. Replies still find the old one, until it
    /// expires. False if the key was free already.
    pub fn release_key(&self, entry: &Entry) -> bool {
        // SAFETY: as in `remove`.
        let released = unsafe { entry::tp_control_release_key(&self.handle(), &entry.0) };
        self.end_actions(entry);
        released
    }

    pub(crate) fn set_state(&self, entry: &Entry, state: u32) -> bool {
        // SAFETY: as in `remove`.
        let is_set = unsafe { entry::tp_control_set_state(&self.handle(), &entry.0, state) };
        self.end_actions(entry);
        is_set
    }

    /// Frees the locks and records that a process held when it died, and counts them.
    pub fn repair(&self, dead_process: u32) -> u32 {
        // SAFETY: the handle is valid.
        unsafe { entry::tp_control_repair(&self.handle(), dead_process) }
    }
}
