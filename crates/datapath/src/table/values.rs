//! The values of a plain table. A plugin's may be longer than the rest of a record's first line.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::{Entry, Inserted, LINE, Table};
use crate::allocator::Allocator;
use crate::layout::{TP_ASSURED, TP_FOREVER, tp_flow};
use crate::{Result, entry};

/// A value follows the control word and the key.
const VALUE_OFFSET: usize = size_of::<u64>() + size_of::<tp_flow>();

impl Table {
    /// A plain table whose values have so many `bytes`.
    pub(crate) fn of_values(from: &Allocator, capacity: u32, bytes: usize) -> Result<Self> {
        Self::with_lines(from, capacity, false, (VALUE_OFFSET + bytes).div_ceil(LINE))
    }

    /// The control word of an entry's record, and the room for its value.
    fn in_place(&self, entry: &Entry) -> (&AtomicU64, &[AtomicU64]) {
        let words = self.arrays[2].element_size() / 8;
        let record = &self.arrays[2].words()[entry.place() * words..][..words];
        (&record[0], &record[VALUE_OFFSET / 8..])
    }

    /// A copy of an entry's value. `None` if the entry has gone since.
    pub(crate) fn value(&self, entry: &Entry) -> Option<Vec<u64>> {
        let (control, value) = self.in_place(entry);
        let copy = value.iter().map(|it| it.load(Ordering::Relaxed)).collect();
        fence(Ordering::Acquire);
        let change = control.load(Ordering::Relaxed) ^ entry.0.hit.record.control;
        (change >> 32 == 0).then_some(copy)
    }

    /// Inserts an entry that a full table does not give up.
    pub(crate) fn add(&self, key: &tp_flow, value: &[u64], expiry: u32, now: u32) -> Inserted {
        assert!(!self.holds_sessions && (1..=TP_FOREVER).contains(&expiry));
        assert!(VALUE_OFFSET + size_of_val(value) <= self.arrays[2].element_size());
        let (words, value) = (value.len() as u32, value.as_ptr());
        // SAFETY: the handle is valid, a record has room for the value, and both are only read.
        Inserted::of(unsafe {
            entry::tp_control_add(&self.handle(), key, value, words, TP_ASSURED, expiry, now)
        })
    }

    /// Sets an entry's expiry, and gives its value in place. `None` if it has changed since.
    pub(crate) fn renew(&self, entry: &Entry, expiry: u32) -> Option<&[AtomicU64]> {
        let (control, value) = self.in_place(entry);
        let old = entry.0.hit.record.control;
        let new = old & !u64::from(TP_FOREVER) | u64::from(expiry);
        let renewed = control.compare_exchange(old, new, Ordering::SeqCst, Ordering::SeqCst);
        renewed.is_ok().then_some(value)
    }
}
