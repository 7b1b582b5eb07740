//! Tells when no packet can still hold an entry that has been unlinked.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::thread;
use std::time::Duration;

use crate::layout::tp_lane;
use crate::{Array, Dataplane, Engine, Memory, Result, bpf};

fn phase(lanes: &Array, lane: usize) -> &AtomicU64 {
    &lanes.words()[(lane * size_of::<tp_lane>() + offset_of!(tp_lane, phase)) / 8]
}

/// A worker's batch, while it lasts.
pub(crate) struct Reading<'a> {
    phase: &'a AtomicU64,
    before: u64,
}

impl<'a> Reading<'a> {
    pub fn begin(lanes: &'a Array, lane: usize) -> Self {
        let phase = phase(lanes, lane);
        let before = phase.fetch_or(1, Ordering::SeqCst);
        // Either a waiter sees the odd phase, or this batch sees what the waiter unlinked. On x86
        // the locked instruction has done that already.
        if !cfg!(target_arch = "x86_64") {
            fence(Ordering::SeqCst);
        }
        Self { phase, before }
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        self.phase.store((self.before | 1) + 1, Ordering::Release);
    }
}

/// Waits out the packets that are inside `upf`, in either engine.
#[derive(Clone)]
pub struct Grace {
    lanes: Array,
    workers: Range<usize>,
    memory: Memory,
}

impl Grace {
    /// For the lanes of `dataplane`.
    pub fn new(dataplane: &Dataplane) -> Self {
        Self {
            lanes: dataplane.lanes.clone(),
            workers: dataplane.lanes_of(Engine::User),
            memory: dataplane.memory(),
        }
    }

    /// Returns when every packet that was in a chain has left it, which takes some 20 ms.
    pub fn wait(&self) -> Result<()> {
        fence(Ordering::SeqCst);
        for lane in self.workers.clone() {
            let phase = phase(&self.lanes, lane);
            let seen = phase.load(Ordering::Acquire);
            while seen % 2 == 1 && phase.load(Ordering::Acquire) == seen {
                thread::sleep(Duration::from_micros(100));
            }
        }
        match self.memory {
            Memory::Shared => bpf::wait_for_programs(),
            Memory::Private => Ok(()),
        }
    }
}
