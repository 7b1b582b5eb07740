//! Carries on with the packets that the kernel engine has handed over.

use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::FunctionInstance;
use crate::entry::{self, tp_batch, tp_frame, tp_instance};
use crate::layout::{self, handover_note, handover_ticket, tp_flow, tp_packet};

/// What a note begins with. While it is unset, no frame is searched for one.
static MARK: OnceLock<u64> = OnceLock::new();

/// How much longer than it arrived a frame may reach a socket: by a note, and a tunnel's headers.
/// Zero in a program that has no functions in Rust.
pub fn handover_room() -> u32 {
    const TUNNEL: usize = 80;
    MARK.get()
        .map_or(0, |_| (size_of::<handover_note>() + TUNNEL) as u32)
}

/// Has the chains that are made from now on look for notes, whether they have a function in Rust
/// or not: a reload may add or remove one while frames wait in a ring.
pub fn expect_notes() {
    mark();
}

fn mark() -> u64 {
    // The standard library keys this hash from the kernel's random source.
    *MARK.get_or_init(|| RandomState::new().hash_one("mark"))
}

pub(super) fn new_ticket() -> handover_ticket {
    static FUNCTIONS: AtomicU64 = AtomicU64::new(0);
    handover_ticket {
        mark: mark(),
        function: FUNCTIONS.fetch_add(1, Ordering::Relaxed),
    }
}

impl FunctionInstance {
    /// Whether it is a function in Rust, at which the kernel engine's part of a chain ends.
    pub fn is_rust(&self) -> bool {
        self.ticket().is_some()
    }

    fn ticket(&self) -> Option<u64> {
        match *self.settings {
            [mark, function] if MARK.get() == Some(&mark) => Some(function),
            _ => None,
        }
    }
}

/// A chain from its first function in Rust on, egress included.
struct Tail {
    ticket: u64,
    native: Vec<tp_instance>,
    stages: Vec<FunctionInstance>,
}

impl Tail {
    fn new(ticket: u64, stages: &[FunctionInstance]) -> Self {
        Self {
            ticket,
            native: stages.iter().map(FunctionInstance::native).collect(),
            stages: stages.to_vec(),
        }
    }
}

impl Clone for Tail {
    fn clone(&self) -> Self {
        Self::new(self.ticket, &self.stages)
    }
}

/// The places at which one port's packets may go on.
#[derive(Clone)]
pub(crate) struct Resumes {
    mark: u64,
    /// Two during a reload.
    tails: Vec<Tail>,
}

impl Resumes {
    /// For a chain of these stages. `None` in a program that has no functions in Rust.
    pub fn of(stages: &[FunctionInstance]) -> Option<Self> {
        let mut places = stages.iter().enumerate();
        let tail = places.find_map(|(at, stage)| Some(Tail::new(stage.ticket()?, &stages[at..])));
        Some(Self {
            mark: *MARK.get()?,
            tails: tail.into_iter().collect(),
        })
    }

    pub fn add(&mut self, other: &Self) {
        self.tails.extend(other.tails.iter().cloned());
    }

    /// A frame less its note, if it has one.
    pub fn without_note<'a>(&self, frame: &'a [u8]) -> &'a [u8] {
        let rest = frame.get(size_of::<handover_note>()..);
        (rest.filter(|_| frame.starts_with(&self.mark.to_ne_bytes()))).unwrap_or(frame)
    }

    /// Runs the first `count` frames in their order: those with a note from where it says, and the
    /// others through `whole`.
    ///
    /// # Safety
    /// As for `tp_run_chain` with `whole`.
    pub unsafe fn run(&self, batch: &mut tp_batch, count: u32, whole: &[tp_instance]) {
        let mut tickets = [None; crate::BATCH];
        let tickets = &mut tickets[..count as usize];
        for (ticket, frame) in tickets.iter_mut().zip(&mut batch.frames) {
            // SAFETY: the frame's bytes are ours, as the caller promises.
            *ticket = unsafe { self.take_note(frame, batch.stage.port) };
        }
        let mut first = 0;
        for run in tickets.chunk_by(PartialEq::eq) {
            let tail = |ticket| self.tails.iter().find(|tail| tail.ticket == ticket);
            let stages = run[0].map_or(Some(whole), |it| Some(&tail(it)?.native));
            let count = run.len() as u32;
            match stages {
                // SAFETY: a tail ends with egress too, and its frames have their headers.
                Some(stages) => unsafe {
                    entry::tp_run_chain(batch, first, count, stages.as_ptr(), stages.len() as u32);
                },
                None => {
                    for frame in &mut batch.frames[first as usize..][..run.len()] {
                        frame.verdict = layout::TP_DROP;
                    }
                    // SAFETY: only this thread writes to the CPU slot.
                    let totals =
                        unsafe { &mut (*batch.cpu_slot).totals[batch.stage.port as usize] };
                    totals.dropped += u64::from(count);
                    totals.chain_gone += u64::from(count);
                }
            }
            first += count;
        }
    }

    /// If the frame has a note, takes it off, and gives its ticket.
    ///
    /// # Safety
    /// The frame's bytes are the caller's alone.
    #[inline]
    unsafe fn take_note(&self, frame: &mut tp_frame, port: u32) -> Option<u64> {
        let length = frame.end.addr() - frame.start.addr();
        // SAFETY: as the caller promises.
        let bytes = unsafe { std::slice::from_raw_parts_mut(frame.start, length) };
        let bytes = bytes.get_mut(..size_of::<handover_note>())?;
        let mark = self.mark.to_ne_bytes();
        if !bytes.starts_with(&mark) {
            return None;
        }
        let note: handover_note = bytemuck::pod_read_unaligned(bytes);
        // A function may make room here, and must not send the secret out.
        bytes[..mark.len()].fill(0);
        frame.start = frame.start.wrapping_add(bytes.len());
        frame.packet.port = port as u8;
        frame.packet.headers = note.headers;
        *arrived(&mut frame.packet) = note.arrived;
        frame.packet.sender_be = note.sender_be;
        Some(note.ticket.function)
    }
}

pub(super) fn arrived(packet: &mut tp_packet) -> &mut tp_flow {
    // SAFETY: it is the largest member of a union of plain data.
    unsafe { &mut packet.__bindgen_anon_1.arrived }
}
