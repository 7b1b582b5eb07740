//! The programs that benchmarks attach to interfaces.

use std::sync::atomic::Ordering::Relaxed;

use crate::array::{ArrayMut, Memory};
use crate::kernel::Program;
use crate::layout::{SINK_DELAYS, SINK_FLOWS, SINK_LANES, sink_control, sink_lane};
use crate::{Array, Result};

static OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/wire.bpf.o"));

/// A program that drops every frame, or with `swaps` sends it back to where it came from.
pub fn bare(swaps: bool) -> Result<Program> {
    let entry = if swaps { "bare_swap" } else { "bare_drop" };
    Program::load("bare", OBJECT, entry, &[], &[])
}

/// Counts and drops the frames that end in a `sink_stamp`.
pub struct Sink {
    program: Program,
    control: Array,
    lanes: Array,
    latest: Array,
    delays: Array,
}

impl Sink {
    /// Loads the program.
    pub fn new() -> Result<Self> {
        fn array<T: bytemuck::Pod>(len: u32) -> Result<Array> {
            Ok(ArrayMut::<T>::new(Memory::Shared, len as usize)?.share())
        }
        let control = array::<sink_control>(1)?;
        let lanes = array::<sink_lane>(SINK_LANES)?;
        let latest = array::<u64>(SINK_FLOWS)?;
        let delays = array::<u64>(SINK_DELAYS)?;
        let maps = [
            ("control", control.fd()),
            ("lanes", lanes.fd()),
            ("latest", latest.fd()),
            ("delays", delays.fd()),
        ];
        Ok(Self {
            program: Program::load("sink", OBJECT, "sink", &[], &maps)?,
            control,
            lanes,
            latest,
            delays,
        })
    }

    /// The program, for any number of interfaces.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Forgets order and delays, and from now on ignores the stamps of other trials. Frames with
    /// no stamp go to Linux, unless it `takes_all`.
    pub fn begin(&self, trial: u8, takes_all: bool) {
        let control = sink_control {
            trial: trial.into(),
            takes_all: takes_all.into(),
            delay_count: 0,
        };
        self.control.write(0, &control);
        for word in self.latest.words() {
            word.store(0, Relaxed);
        }
    }

    /// The counts since it was loaded.
    pub fn totals(&self) -> sink_lane {
        let mut sum: sink_lane = bytemuck::Zeroable::zeroed();
        for lane in (0..self.lanes.count()).map(|at| self.lanes.read::<sink_lane>(at)) {
            sum.received += lane.received;
            sum.reordered += lane.reordered;
            sum.strays += lane.strays;
            sum.unstamped += lane.unstamped;
        }
        sum
    }

    /// How long this trial's timed packets took, in nanoseconds: the last `SINK_DELAYS` of them.
    pub fn delays(&self) -> impl Iterator<Item = u64> {
        let count = self.control.read::<sink_control>(0).delay_count;
        let delays = self.delays.words().iter().take(count as usize);
        delays.map(|delay| delay.load(Relaxed))
    }
}
