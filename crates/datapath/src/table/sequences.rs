//! TCP's sequence numbers, which lie beside a table of sessions. `session_tcp.h` uses them.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use super::{Entry, Table};
use crate::layout::tcp_sequences;
use crate::{Array, ArrayMut, Result};

/// `TP_GENERATION`.
const GENERATION: u64 = 1 << 43;

fn life(entry: &Entry) -> u32 {
    (entry.0.hit.record.control / GENERATION) as u32 + 1
}

impl Table {
    /// Its arrays, under the names that `SESSION_TABLE(name, ..)` and `SESSION_TCP(name, ..)` give
    /// them. A table that had no sequence numbers gets room for them.
    pub fn arrays_with_tcp(&self, name: &str) -> Result<Vec<(String, Array)>> {
        let sequences = match self.sequences.get() {
            Some(sequences) => sequences,
            None => {
                let new = ArrayMut::<tcp_sequences>::new(self.arrays[0].memory(), self.capacity())?;
                self.sequences.get_or_init(|| new.share())
            }
        };
        let sequences = (format!("{name}_tcp"), sequences.clone());
        let all = self.arrays(name).chain([sequences]);
        Ok(all.chain(self.line_arrays(name)?).collect())
    }

    pub(crate) fn sequences(&self) -> Option<&Array> {
        self.sequences.get()
    }

    /// Takes a predecessor's numbers, if they fit. Else its sessions learn theirs anew.
    pub(crate) fn restore_sequences(&self, pinned: &Array) {
        if (pinned.element_size(), pinned.count()) == (size_of::<tcp_sequences>(), self.capacity())
        {
            self.sequences.get_or_init(|| pinned.clone());
        }
    }

    /// Gives the new copy of a TCP session of `old` the numbers of the original.
    pub(super) fn copy_sequences(&self, old: &Self, original: &Entry, now: u32) {
        let (Some(from), Some(to)) = (old.sequences(), self.sequences()) else {
            return;
        };
        let numbers: tcp_sequences = from.read(original.place());
        let copy = self.get(&original.reverse_key(), now);
        if let Some(copy) = copy.filter(|_| numbers.life == life(original)) {
            let (life, orphaned) = (life(&copy), 0);
            let numbers = tcp_sequences {
                life,
                orphaned,
                ..numbers
            };
            to.write(copy.place(), &numbers);
        }
    }

    /// Notes that the backend of a TCP session may be gone, so that an unanswered SYN ends it.
    pub fn orphan(&self, entry: &Entry) {
        const FIELD: usize = offset_of!(tcp_sequences, orphaned);
        let Some(sequences) = self.sequences() else {
            return;
        };
        let word = &sequences.words()[(entry.place() * size_of::<tcp_sequences>() + FIELD) / 8];
        // Packets write the other half.
        let _ = word.fetch_update(Relaxed, Relaxed, |word| {
            let mut halves: [u32; 2] = bytemuck::cast(word);
            halves[FIELD / 4 % 2] = life(entry);
            Some(bytemuck::cast(halves))
        });
    }
}
