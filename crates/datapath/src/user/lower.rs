//! Runs a batch from a lower device: each interface's frames together, through its chain.

use super::{BATCH, Chain, CpuSlot};
use crate::entry::{self, tp_frame};
use crate::layout::{self, tp_arrival, tp_lower};

/// What counts of a frame before its chain and after it, and so moves with it to another slot.
#[derive(Clone, Copy)]
struct Saved {
    bounds: [*mut u8; 3],
    now_ns: u64,
    missing: u32,
    verdict: u32,
    tx_queue: u32,
    out_port: u16,
}

impl Saved {
    fn of(frame: &tp_frame) -> Self {
        Self {
            bounds: [frame.floor, frame.start, frame.end],
            now_ns: frame.packet.now_ns,
            missing: frame.missing,
            verdict: frame.verdict,
            tx_queue: frame.tx_queue,
            out_port: frame.packet.out_port,
        }
    }

    fn put(&self, frame: &mut tp_frame) {
        [frame.floor, frame.start, frame.end] = self.bounds;
        (frame.missing, frame.verdict, frame.tx_queue) =
            (self.missing, self.verdict, self.tx_queue);
        (frame.packet.now_ns, frame.packet.out_port) = (self.now_ns, self.out_port);
    }
}

impl CpuSlot {
    /// Gives the first `count` frames their verdicts. `port` is a lower device, and `chains` are by
    /// interface.
    ///
    /// # Safety
    /// Those frames point into memory that is the caller's alone.
    pub(super) unsafe fn run_lower(&mut self, chains: &[Chain], port: u16, count: u32) {
        let ways = self
            .ways
            .as_ref()
            .expect("a lower device has its table")
            .span();
        let number = u32::from(port) - chains[0].stage.ports;
        assert!(number < ways.count);
        let lower = ways.base.cast::<tp_lower>().wrapping_add(number as usize);
        let mut arrivals = [tp_arrival { tag: 0, way: 0 }; BATCH];
        // SAFETY: `lower` is an element of an array that `self` keeps, and no batch is longer than
        // `arrivals`. The C stays between each frame's `floor` and `end`.
        unsafe {
            entry::tp_enter_lower(
                &mut *self.batch,
                count,
                lower,
                number,
                arrivals.as_mut_ptr(),
            );
        }
        let interface_of = |at: usize| arrivals[at].way & layout::TP_WAY_INTERFACE;
        let mut saved = [Saved::of(&self.batch.frames[0]); BATCH];
        let mut waiting = 0u64;
        for (at, frame) in self.batch.frames[..count as usize].iter().enumerate() {
            saved[at] = Saved::of(frame);
            waiting |= u64::from(interface_of(at) != 0) << at;
        }
        let (mut places, mut theirs) = ([0; BATCH], arrivals);
        while waiting != 0 {
            let first = waiting.trailing_zeros() as usize;
            let (interface, mut size) = (interface_of(first), 0);
            for at in (first..count as usize).filter(|&at| interface_of(at) == interface) {
                saved[at].put(&mut self.batch.frames[size]);
                (places[size], theirs[size]) = (at, arrivals[at]);
                waiting &= !(1 << at);
                size += 1;
            }
            // SAFETY: the first `size` frames are some of the caller's, each once.
            unsafe {
                self.run_filled(&chains[interface as usize - 1], size as u32);
                entry::tp_leave_lower(&mut *self.batch, size as u32, theirs.as_ptr(), port.into());
            }
            for (&at, frame) in places[..size].iter().zip(&self.batch.frames) {
                saved[at] = Saved::of(frame);
            }
        }
        for (saved, frame) in saved[..count as usize].iter().zip(&mut self.batch.frames) {
            saved.put(frame);
        }
    }
}
