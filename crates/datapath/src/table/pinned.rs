//! A table that another process has written.

use std::collections::BTreeSet;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Entry, LINE, Table};
use crate::layout::{self, tp_addr, tp_bucket, tp_table_head};
use crate::{Array, Inserted, entry};

/// `TP_BUSY`.
const BUSY: u64 = 1 << 42;
/// How often to try an insert that packets get in the way of.
const TRIES: usize = 100;

impl Table {
    /// Whether its records have two keys.
    pub fn holds_sessions(&self) -> bool {
        self.holds_sessions
    }

    /// Its head, index and records, and whether those are sessions.
    pub(crate) fn parts(&self) -> (&[Array; 3], bool) {
        (&self.arrays, self.holds_sessions)
    }

    /// `None` unless the arrays fit together.
    pub(crate) fn of_parts(arrays: [Array; 3], holds_sessions: bool) -> Option<Self> {
        let [head, bucket, record] = arrays.each_ref().map(Array::element_size);
        let whole_lines = record == LINE || !holds_sessions && record % LINE == 0;
        let sizes = [size_of::<tp_table_head>(), size_of::<tp_bucket>()];
        let fits = whole_lines && [head, bucket] == sizes && {
            let head: tp_table_head = arrays[0].read(0);
            [head.buckets, head.records].map(|it| it as usize)
                == [1, 2].map(|it| arrays[it].count())
        };
        fits.then_some(Self {
            arrays,
            holds_sessions,
            sequences: Arc::default(),
            lines: Arc::default(),
        })
    }

    /// Frees the locks and records that any process holds, and counts them. For when all that have
    /// written it are dead: their ids say nothing, as in a container each may have had this one's.
    pub fn repair_all(&self) -> u32 {
        let elements = |at: usize| {
            let array = &self.arrays[at];
            array.words().chunks_exact(array.element_size() / 8)
        };
        let lock = offset_of!(tp_bucket, lock);
        let locks = elements(1).map(|bucket| {
            let halves: [u32; 2] = bytemuck::cast(bucket[lock / 8].load(Relaxed));
            halves[lock / 4 % 2]
        });
        let controls = elements(2).map(|record| record[0].load(Relaxed));
        let writers = controls.filter(|it| it & BUSY != 0).map(|it| it as u32);
        let owners = locks
            .chain(writers)
            .filter(|&it| it != 0 && it != layout::TP_OWNER_KERNEL);
        let owners: BTreeSet<_> = owners.collect();
        owners.into_iter().map(|owner| self.repair(owner)).sum()
    }

    /// Gives a new table the aliases of `old`, under the numbers that its records know them by.
    pub(crate) fn take_aliases(&self, old: &Self) {
        let first = offset_of!(tp_table_head, aliases) / size_of::<tp_addr>();
        for at in first..first + layout::TP_TABLE_ALIASES as usize {
            self.arrays[0].write(at, &old.arrays[0].read::<tp_addr>(at));
        }
    }

    /// Copies the live records of `old` that it lacks, and counts those that found no room. Both
    /// may be in use. It must have that table's aliases.
    pub fn catch_up_with(&self, old: &Self, now: u32) -> usize {
        let copy = |entry: &Entry| {
            // SAFETY: the handle is valid, and the record is only read.
            let insert = |_| unsafe { entry::tp_control_copy(&self.handle(), &entry.0, now) };
            let mut results = (0..TRIES).map(insert).map(Inserted::of);
            results.find(|it| *it != Inserted::Contended)
        };
        let is_lost = |entry: &Entry| {
            let released = self.holds_sessions
                && (old.get(&entry.key(), now)).is_none_or(|it| it.place() != entry.place());
            let inserted = copy(entry);
            if inserted == Some(Inserted::Yes) {
                self.copy_sequences(old, entry, now);
            }
            match inserted {
                Some(Inserted::Yes) if released => {
                    let copy = self.get(&entry.reverse_key(), now);
                    copy.inspect(|it| _ = self.release_key(it));
                    false
                }
                Some(Inserted::KeyTaken) if !released => {
                    self.advance(entry, now);
                    false
                }
                Some(Inserted::Yes | Inserted::KeyTaken) => false,
                _ => true,
            }
        };
        // In a table that is too small, the established connections are to stay.
        let part = |assured| {
            let entries = old.entries(now);
            entries.filter(move |it| (it.state() & layout::TP_ASSURED != 0) == assured)
        };
        let lost = part(true).filter(is_lost).count();
        lost + part(false).filter(is_lost).count()
    }

    /// A connection may have been established, or renewed, since it was copied.
    fn advance(&self, original: &Entry, now: u32) {
        let copy = self.get(&original.key(), now).filter(|copy| {
            copy.0.hit.record.word == original.0.hit.record.word
                && copy.state() & !original.state() == 0
        });
        if let Some(copy) = copy {
            self.renew(&copy, copy.expiry().max(original.expiry()));
            self.set_state(&copy, original.state());
        }
    }
}
