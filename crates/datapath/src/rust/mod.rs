//! Functions in Rust, which only the user engine can run.
//!
//! In a native chain such a function is one more stage. In the kernel engine `core/handover.c`
//! stands in its place, and sends each packet to a worker, which [resumes](Resumes) the chain there.

mod packet;
mod panics;
mod resume;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

pub use self::packet::{Batch, FiveTuple, Packet};
pub use self::panics::catch;
pub(crate) use self::resume::Resumes;
pub use self::resume::{expect_notes, handover_room};
use crate::entry::{tp_batch, tp_instance};
use crate::function::REPARSE;
use crate::layout;
use crate::made::Made;
use crate::{Dataplane, FunctionInstance, Result};

/// The reasons for drops that every such function has, beside its own.
pub const RESERVED_COUNTERS: [&str; 3] = ["no_room", "no_worker", "panicked"];

/// Fragmented packets whose changed ports a function's own parser remembers at once.
const CHANGED_FRAGMENTS: u32 = 1024;

const HANDOVER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/handover.bpf.o"));

/// One CPU slot's copy of a function.
pub type Run = Box<dyn FnMut(Batch<'_>) + Send>;

/// A function, from which each CPU slot gets a copy.
pub trait Prototype: Send + Sync {
    /// Called in the worker's thread, before its first batch and after a panic.
    fn copy(&self) -> Run;
}

/// Only its worker writes to it, and no other to its cache line.
#[derive(Default)]
#[repr(align(64))]
struct PerCpu<T>(T);

/// One of a function's counters. Clones share the count.
#[derive(Clone)]
pub struct Tally {
    pub name: String,
    /// Whether it is a reason for drops.
    pub drops: bool,
    cpu_slots: Arc<[PerCpu<AtomicU64>]>,
}

impl Tally {
    #[inline]
    fn add(&self, cpu_slot: usize, amount: u64) {
        let count = &self.cpu_slots[cpu_slot].0;
        let sum = count.load(Ordering::Relaxed).wrapping_add(amount);
        count.store(sum, Ordering::Relaxed);
    }

    /// Over all CPU slots and ports.
    pub fn value(&self) -> u64 {
        let counts = self.cpu_slots.iter().map(|it| it.0.load(Ordering::Relaxed));
        counts.fold(0, u64::wrapping_add)
    }
}

/// An instance of a function in Rust.
pub struct Stage {
    name: String,
    prototype: Arc<dyn Prototype>,
    copies: Box<[PerCpu<Mutex<Option<Run>>>]>,
    tallies: Vec<Tally>,
    panicked: Tally,
    reports: panics::Reports,
    /// Parses a frame that the function has changed. It has a table of fragments of its own, so
    /// that no other function sees the change in a later fragment before its turn.
    parser: FunctionInstance,
}

impl Stage {
    /// `counters` has the name of each, and whether it is a reason for drops. Those that `old` has
    /// too count on.
    pub fn new(
        dataplane: &Dataplane,
        name: &str,
        prototype: Arc<dyn Prototype>,
        counters: &[(String, bool)],
        old: Option<&Self>,
    ) -> Result<Arc<Self>> {
        let cpu_slots = 0..dataplane.cpu_slot_count();
        let tally = |name: &str, drops| {
            let mut known = old.into_iter().flat_map(Self::tallies);
            let known = known.find(|it| it.name == name && it.drops == drops);
            known.cloned().unwrap_or_else(|| Tally {
                name: name.to_owned(),
                drops,
                cpu_slots: cpu_slots.clone().map(|_| PerCpu::default()).collect(),
            })
        };
        let tallies = counters.iter().map(|(name, drops)| tally(name, *drops));
        let fragments = dataplane.plain_table(CHANGED_FRAGMENTS)?;
        Ok(Arc::new(Self {
            name: name.to_owned(),
            prototype,
            copies: cpu_slots.clone().map(|_| PerCpu::default()).collect(),
            tallies: tallies.collect(),
            panicked: tally("panicked", true),
            reports: panics::Reports::default(),
            parser: FunctionInstance::new(
                dataplane,
                &REPARSE,
                &(),
                fragments.arrays("tp_fragments"),
            )?,
        }))
    }

    /// What stands for it in the chains of either engine.
    pub fn instance(self: &Arc<Self>, dataplane: &Dataplane) -> Result<FunctionInstance> {
        let mut counters = [None; 2];
        counters[layout::HANDOVER_NO_WORKER as usize] = Some(("no_worker", true));
        counters[layout::HANDOVER_NO_ROOM as usize] = Some(("no_room", true));
        let stage = self.clone();
        let run = move |_: &tp_instance, batch: &mut tp_batch| {
            // SAFETY: a stage has the batch and its frames to itself, and ingress has parsed them.
            stage.run(unsafe { packet::Frames::new(&stage, batch) });
        };
        let made = Made::new("handover", counters, Some(HANDOVER.into()), Box::new(run));
        let ticket: [u64; 2] = bytemuck::cast(resume::new_ticket());
        FunctionInstance::made(dataplane, made, &ticket, [])
    }

    /// Its counters. Those of the hand-over are its instance's.
    pub fn tallies(&self) -> impl Iterator<Item = &Tally> {
        self.tallies.iter().chain([&self.panicked])
    }

    fn run(&self, mut frames: packet::Frames<'_>) {
        let copy = self.copies[frames.cpu_slot].0.lock();
        let copy = &mut *copy.unwrap_or_else(PoisonError::into_inner);
        let outcome = catch(|| copy.get_or_insert_with(|| self.prototype.copy())(frames.batch()));
        if let Err(panic) = outcome {
            // It may be half way through a change of its state. Its destructor may panic too.
            let _ = catch(|| drop(copy.take()));
            frames.drop_all();
            self.reports.tell(&self.name, &panic);
        }
        frames.finish();
    }
}
