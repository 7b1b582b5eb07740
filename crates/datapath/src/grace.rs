//! Tells when no packet can still hold an entry that has been unlinked.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::thread;
use std::time::Duration;

use crate::layout::tp_cpu_slot;
use crate::{Array, Dataplane, Engine, Memory, Result, bpf};

fn phase(cpu_slots: &Array, cpu_slot: usize) -> &AtomicU64 {
    &cpu_slots.words()[(cpu_slot * size_of::<tp_cpu_slot>() + offset_of!(tp_cpu_slot, phase)) / 8]
}

/// A worker's batch, while it lasts.
pub(crate) struct Reading<'a> {
    phase: &'a AtomicU64,
    before: u64,
}

impl<'a> Reading<'a> {
    pub fn begin(cpu_slots: &'a Array, cpu_slot: usize) -> Self {
        let phase = phase(cpu_slots, cpu_slot);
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
    cpu_slots: Array,
    workers: Range<usize>,
    memory: Memory,
}

impl Grace {
    /// For the CPU slots of `dataplane`.
    pub fn new(dataplane: &Dataplane) -> Self {
        Self {
            cpu_slots: dataplane.cpu_slots.clone(),
            workers: dataplane.cpu_slots_of(Engine::User),
            memory: dataplane.memory(),
        }
    }

    /// Returns when every packet that was in a chain has left it, which takes some 20 ms.
    pub fn wait(&self) -> Result<()> {
        fence(Ordering::SeqCst);
        for cpu_slot in self.workers.clone() {
            let phase = phase(&self.cpu_slots, cpu_slot);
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
