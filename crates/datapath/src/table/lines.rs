//! The action lines beside a table of sessions. `session_line.h` uses them. They are not pinned:
//! each process starts with none, and packets write them again.

use std::sync::atomic::Ordering::SeqCst;

use super::{Entry, Table};
use crate::layout::{self, session_epochs, session_line, session_run, session_timeouts};
use crate::{Array, ArrayMut, Result};

/// A smaller table stays in the cache, and keeps its timeouts to the second.
const MIN_CAPACITY: usize = 1 << 16;
/// The least timeouts that are rounded up. TCP's then has a period of 64 s: see `tcp_period_mask`.
const MIN_TCP_SECONDS: u32 = 1024;
const MIN_UDP_SECONDS: u32 = 64;
const RECORDS_PER_ELEMENT: usize = 4;

pub(super) struct Lines {
    lines: Array,
    epochs: Array,
    runs: Array,
    count: usize,
}

impl Table {
    /// Gives it so many lines, unless that is settled. By default a large table has one a record.
    pub fn with_action_lines(self, count: usize) -> Result<Self> {
        self.lines_or(count)?;
        Ok(self)
    }

    fn lines_or(&self, count: usize) -> Result<&Lines> {
        if let Some(lines) = self.lines.get() {
            return Ok(lines);
        }
        let (memory, records) = (self.arrays[0].memory(), self.capacity());
        let epochs = records.div_ceil(RECORDS_PER_ELEMENT) * usize::from(count > 0);
        let new = Lines {
            lines: ArrayMut::<session_line>::new(memory, count)?.share(),
            epochs: ArrayMut::<session_epochs>::new(memory, epochs)?.share(),
            runs: ArrayMut::<session_run>::new(memory, layout::SESSION_RUNS as usize)?.share(),
            count,
        };
        Ok(self.lines.get_or_init(|| new))
    }

    fn lines(&self) -> Result<&Lines> {
        let records = self.capacity();
        self.lines_or(if records < MIN_CAPACITY { 0 } else { records })
    }

    pub(super) fn line_arrays(&self, name: &str) -> Result<[(String, Array); 3]> {
        let Lines {
            lines,
            epochs,
            runs,
            ..
        } = self.lines()?;
        Ok([("lines", lines), ("epochs", epochs), ("runs", runs)]
            .map(|(part, array)| (format!("{name}_{part}"), array.clone())))
    }

    /// `timeouts` as a function must have them that tracks its connections here.
    pub fn fit(&self, timeouts: session_timeouts) -> Result<session_timeouts> {
        let count = self.lines()?.count;
        let slots = self.arrays[1].count() * layout::TP_BUCKET_SLOTS as usize;
        let grain = |is_long| u16::from(count > 0 && is_long) * layout::SESSION_GRAIN as u16;
        Ok(session_timeouts {
            tcp_grain: grain(timeouts.tcp >= MIN_TCP_SECONDS),
            udp_grain: grain(timeouts.udp >= MIN_UDP_SECONDS),
            line_scale: ((count << 16) / slots) as u32,
            ..timeouts
        })
    }

    /// As `session_end_actions` in C.
    pub(super) fn end_actions(&self, entry: &Entry) {
        if let Some(lines) = self.lines.get().filter(|it| it.count > 0) {
            let word = &lines.epochs.words()[entry.place() / RECORDS_PER_ELEMENT];
            word.fetch_add(1 << (entry.place() / 2 % 2 * 32), SeqCst);
        }
    }
}
