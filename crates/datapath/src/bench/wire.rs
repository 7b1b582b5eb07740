//! The programs that benchmarks attach to interfaces.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use libbpf_rs::libbpf_sys as bpf;

use crate::array::{ArrayMut, Memory};
use crate::bpf::syscall::own;
use crate::kernel::{Program, XdpMode};
use crate::layout::{SINK_CPU_SLOTS, SINK_DELAYS, SINK_FLOWS, sink_control, sink_cpu_slot};
use crate::{Array, Result};

static OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/wire.bpf.o"));

/// A program that drops every frame, or with `swaps` sends it back to where it came from.
pub fn bare(swaps: bool) -> Result<Program> {
    let entry = if swaps { "bare_swap" } else { "bare_drop" };
    Program::load("bare", OBJECT, entry, &[], &[])
}

/// A program that is no chain, on an interface. It goes with this value.
pub struct Attached {
    _link: OwnedFd,
}

impl Attached {
    /// Attaches `program`, unless another is in the way.
    pub fn new(program: &impl AsFd, ifindex: u32, mode: XdpMode) -> Result<Self> {
        let options = bpf::bpf_link_create_opts {
            sz: size_of::<bpf::bpf_link_create_opts>() as _,
            flags: match mode {
                XdpMode::Native => bpf::XDP_FLAGS_DRV_MODE,
                XdpMode::Generic => bpf::XDP_FLAGS_SKB_MODE,
            },
            ..Default::default()
        };
        let program = program.as_fd().as_raw_fd();
        // SAFETY: the options are valid for the call.
        let link = unsafe { bpf::bpf_link_create(program, ifindex as i32, bpf::BPF_XDP, &options) };
        own(link, || "attach the XDP program".into()).map(|link| Self { _link: link })
    }
}

/// Counts and drops the frames that end in a `sink_stamp`.
pub struct Sink {
    program: Program,
    control: Array,
    cpu_slots: Array,
    latest: Array,
    delays: Array,
}

impl Sink {
    pub fn new() -> Result<Self> {
        fn array<T: bytemuck::Pod>(len: u32) -> Result<Array> {
            Ok(ArrayMut::<T>::new(Memory::Shared, len as usize)?.share())
        }
        let control = array::<sink_control>(1)?;
        let cpu_slots = array::<sink_cpu_slot>(SINK_CPU_SLOTS)?;
        let latest = array::<u64>(SINK_FLOWS)?;
        let delays = array::<u64>(SINK_DELAYS)?;
        let maps = [
            ("control", control.fd()),
            ("cpu_slots", cpu_slots.fd()),
            ("latest", latest.fd()),
            ("delays", delays.fd()),
        ];
        Ok(Self {
            program: Program::load("sink", OBJECT, "sink", &[], &maps)?,
            control,
            cpu_slots,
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
    pub fn totals(&self) -> sink_cpu_slot {
        let mut sum: sink_cpu_slot = bytemuck::Zeroable::zeroed();
        for cpu_slot in
            (0..self.cpu_slots.count()).map(|at| self.cpu_slots.read::<sink_cpu_slot>(at))
        {
            sum.received += cpu_slot.received;
            sum.reordered += cpu_slot.reordered;
            sum.strays += cpu_slot.strays;
            sum.unstamped += cpu_slot.unstamped;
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
