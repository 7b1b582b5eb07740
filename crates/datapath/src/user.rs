//! The user engine: a chain's native build, run over batches.

mod lower;
mod merge;

use std::alloc::{Layout, alloc_zeroed, handle_alloc_error};
use std::ops::Range;

pub use self::merge::merge;
pub use crate::BATCH;
use crate::entry::{self, tp_batch, tp_frame, tp_instance};
use crate::grace::Reading;
use crate::layout::{self, tp_cpu_slot, tp_stage};
use crate::rust::Resumes;
use crate::tap::Tap;
use crate::{
    Array, ArrayMut, Dataplane, Engine, FunctionInstance, Memory, PortOptions, Result, Verdict,
};

/// A frame on its way in.
pub struct Buffer<'a> {
    /// The frame, with the room in front of it that a function may use.
    pub memory: &'a mut [u8],
    /// Where in `memory` the frame is.
    pub frame: Range<usize>,
    /// How much longer the frame was on the wire.
    pub missing: u32,
    /// When it arrived.
    pub now_ns: u64,
}

/// A frame on its way out.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub verdict: Verdict,
    /// With [`Verdict::Redirect`]: the port.
    pub out_port: u16,
    /// And its interface.
    pub out_ifindex: u32,
    /// The Tx queue that a function has picked for it.
    pub tx_queue: Option<u16>,
    /// Where in its memory it now is.
    pub frame: Range<usize>,
}

pub struct Chain {
    stage: tp_stage,
    native: Vec<tp_instance>,
    _instances: Vec<FunctionInstance>,
    /// A function reads entries that are freed after a [`Grace`](crate::Grace).
    needs_grace: bool,
    resumes: Option<Resumes>,
    tap: Option<Tap>,
}

// SAFETY: `native` points to constants and into `_instances`, which are `Send` and `Sync`. The C
// writes only to shared arrays, by the protocols in its headers.
unsafe impl Send for Chain {}
// SAFETY: as above.
unsafe impl Sync for Chain {}

impl Chain {
    /// Puts `functions` between the parser and `egress`.
    pub fn new(
        dataplane: &Dataplane,
        port: PortOptions,
        functions: &[FunctionInstance],
        egress: &FunctionInstance,
    ) -> Result<Self> {
        let mut instances = vec![crate::early::ingress(dataplane)?];
        instances.extend(functions.iter().chain([egress]).cloned());
        Ok(Self {
            stage: dataplane.stage(port, false),
            native: instances.iter().map(FunctionInstance::native).collect(),
            needs_grace: functions.iter().any(|f| f.needs_grace),
            resumes: Resumes::of(&instances),
            _instances: instances,
            tap: None,
        })
    }

    /// For the rest of a chain whose head runs in XDP, which may have left its parse of a frame.
    pub fn after_xdp(mut self) -> Self {
        self.stage.flags |= layout::TP_STAGE_METADATA;
        self
    }

    /// For fragments that have been held once.
    pub fn holding_nothing(mut self) -> Self {
        self.stage.flags &= !layout::TP_STAGE_HOLDS;
        self
    }

    /// Has it copy each packet to `tap`, if there is one.
    pub fn tapped(self, tap: Option<Tap>) -> Self {
        Self { tap, ..self }
    }

    /// Has it also finish the packets that the kernel engine's build of `other` hands over.
    pub fn also_resume(&mut self, other: &Self) {
        if let Some(theirs) = &other.resumes {
            match &mut self.resumes {
                Some(ours) => ours.add(theirs),
                None => self.resumes = Some(theirs.clone()),
            }
            self.needs_grace |= other.needs_grace;
        }
    }
}

/// What one worker runs batches in.
pub struct CpuSlot {
    batch: Box<tp_batch>,
    cpu_slots: Array,
    /// Which of `cpu_slots` is ours.
    place: usize,
    /// The lower devices' tables.
    ways: Option<Array>,
}

// SAFETY: between two calls of `run` the only pointer that counts is into `cpu_slots`.
unsafe impl Send for CpuSlot {}

fn cpu_slot_number(dataplane: &Dataplane, worker: usize) -> usize {
    let mut cpu_slots = dataplane.cpu_slots_of(Engine::User);
    cpu_slots.nth(worker).expect("a CPU slot for each worker")
}

impl CpuSlot {
    /// The CPU slot of the `worker`th worker. Two threads in one CPU slot would lose counts.
    pub fn new(dataplane: &Dataplane, worker: usize) -> Self {
        Self {
            ways: dataplane.lowers().map(|lowers| lowers.ways.clone()),
            ..Self::at(
                dataplane.cpu_slots.clone(),
                cpu_slot_number(dataplane, worker),
            )
        }
    }

    /// Likewise, but its packets are left out of the totals, which have counted them before, and
    /// no [`Grace`](crate::Grace) waits for it.
    pub fn apart(dataplane: &Dataplane, worker: usize) -> Result<Self> {
        let mut cpu_slot = ArrayMut::<tp_cpu_slot>::new(Memory::Private, 1)?;
        cpu_slot[0].number = cpu_slot_number(dataplane, worker) as u64;
        Ok(Self::at(cpu_slot.share(), 0))
    }

    fn at(cpu_slots: Array, place: usize) -> Self {
        let layout = Layout::new::<tp_batch>();
        // SAFETY: the layout is not empty.
        let memory = unsafe { alloc_zeroed(layout) };
        if memory.is_null() {
            handle_alloc_error(layout);
        }
        // SAFETY: the global allocator made it for this type, of which zeroes are a value.
        let mut batch = unsafe { Box::from_raw(memory.cast::<tp_batch>()) };
        batch.cpu_slot = cpu_slots
            .span()
            .base
            .cast::<tp_cpu_slot>()
            .wrapping_add(place);
        batch.owner = std::process::id();
        Self {
            batch,
            cpu_slots,
            place,
            ways: None,
        }
    }

    /// Runs the first [`BATCH`] of `buffers` through `chain`, and tells of each in their order.
    #[inline]
    pub fn run<'a, I: IntoIterator<Item = Buffer<'a>>>(
        &mut self,
        chain: &Chain,
        buffers: I,
    ) -> Outcomes<'_> {
        self.run_on(std::slice::from_ref(chain), 0, buffers)
    }

    /// Likewise for frames from `port`, which is an interface of `chains` or a lower device.
    #[inline]
    pub fn run_on<'a, I: IntoIterator<Item = Buffer<'a>>>(
        &mut self,
        chains: &[Chain],
        port: u16,
        buffers: I,
    ) -> Outcomes<'_> {
        let mut count = 0;
        for (slot, buffer) in self.batch.frames.iter_mut().zip(buffers) {
            let Range { start, end } = buffer.frame;
            assert!(start <= end && end <= buffer.memory.len());
            slot.floor = buffer.memory.as_mut_ptr();
            slot.start = slot.floor.wrapping_add(start);
            slot.end = slot.floor.wrapping_add(end);
            slot.missing = buffer.missing;
            slot.tx_queue = 0;
            slot.packet.now_ns = buffer.now_ns;
            count += 1;
        }
        // SAFETY: the first `count` frames point into memory that is ours alone for `'a`, which
        // outlasts this call.
        unsafe {
            match chains.get(usize::from(port)) {
                Some(chain) => self.run_filled(chain, count),
                None => self.run_lower(chains, port, count),
            }
        }
        Outcomes(self.batch.frames[..count as usize].iter())
    }

    /// # Safety
    /// The first `count` frames point into memory that is the caller's alone.
    #[inline]
    unsafe fn run_filled(&mut self, chain: &Chain, count: u32) {
        self.batch.stage = chain.stage;
        let (batch, stages) = (&mut *self.batch, &chain.native);
        let copies = chain.tap.as_ref().map(|tap| {
            let (frames, port) = (&batch.frames[..count as usize], chain.stage.port as u16);
            // SAFETY: the frames point into memory that is ours alone.
            (tap, unsafe {
                Tap::copy(frames, port, chain.resumes.as_ref())
            })
        });
        let _reading = chain
            .needs_grace
            .then(|| Reading::begin(&self.cpu_slots, self.place));
        // SAFETY: the frames are ours, and the C stays between `floor` and `end`. `chain` keeps
        // its instances alive, and they begin with ingress and end with egress.
        unsafe {
            match &chain.resumes {
                Some(resumes) => resumes.run(batch, count, stages),
                None => entry::tp_run_chain(batch, 0, count, stages.as_ptr(), stages.len() as u32),
            }
        }
        if let Some((tap, copies)) = copies {
            tap.send(copies, &self.batch.frames);
        }
    }
}

/// What became of each frame of a batch.
pub struct Outcomes<'a>(std::slice::Iter<'a, tp_frame>);

impl Iterator for Outcomes<'_> {
    type Item = Outcome;

    #[inline]
    fn next(&mut self) -> Option<Outcome> {
        let frame = self.0.next()?;
        let verdict = match frame.verdict {
            layout::TP_NEXT => Verdict::Linux,
            layout::TP_BOUNCE => Verdict::Bounce,
            layout::TP_REDIRECT => Verdict::Redirect,
            _ => Verdict::Drop,
        };
        let floor = frame.floor.addr();
        let range = frame.start.addr() - floor..frame.end.addr() - floor;
        Some(Outcome {
            verdict,
            out_port: frame.packet.out_port,
            out_ifindex: frame.packet.out_ifindex,
            tx_queue: frame.tx_queue.checked_sub(1).map(|queue| queue as u16),
            frame: range,
        })
    }
}
