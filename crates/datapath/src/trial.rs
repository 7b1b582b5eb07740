//! Runs one frame through a chain on copies of its state, and tells what each stage did.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use crate::entry::{tp_batch, tp_instance};
use crate::layout::{self, fw_added_head, tp_punt_ring};
use crate::made::Made;
use crate::user::{Buffer, Chain, CpuSlot};
use crate::{Array, Dataplane, Flow, FunctionInstance, Memory, PortOptions, Result};

/// As XDP leaves in front of a frame.
const HEADROOM: usize = 192;

/// Private copies of arrays. What instances share, their copies share too.
#[derive(Default)]
pub struct Copies {
    made: HashMap<usize, (Array, Array)>,
    blank: &'static [&'static str],
}

impl Copies {
    /// Whose arrays of these names are empty.
    pub fn without(blank: &'static [&'static str]) -> Self {
        let made = HashMap::new();
        Self { made, blank }
    }

    /// `instance` as it is now, with its counters at zero. An entry that an engine is writing
    /// meanwhile may be missed. The state of a function in Rust is not in arrays, and stays shared.
    pub fn of(&mut self, instance: &FunctionInstance) -> Result<FunctionInstance> {
        let mut copy = instance.clone();
        for (slot, (name, array)) in copy.arrays.iter_mut().enumerate() {
            // They are large, and a copy of their head keeps a packet from writing to them.
            if matches!(*name, "fw_added_index" | "fw_added_rules") {
                continue;
            }
            let address = array.span().base.addr();
            if let Some((_, known)) = self.made.get(&address) {
                *array = known.clone();
                continue;
            }
            let private = Array::zeroed(Memory::Private, array.element_size(), array.count())?;
            let is_blank = *name == "tp_punt_slots" || name.ends_with("_lines");
            if slot > 0 && !is_blank && !self.blank.contains(name) {
                // A page that is not written takes no memory.
                for (to, from) in private.words().iter().zip(array.words()) {
                    match from.load(Relaxed) {
                        0 => {}
                        word => to.store(word, Relaxed),
                    }
                }
            }
            if *name == "tp_punt_ring" {
                // The copy has no reader to wake.
                let mut ring: tp_punt_ring = private.read(0);
                ring.asleep = 0;
                private.write(0, &ring);
            }
            if *name == "fw_added_head" {
                let mut head: fw_added_head = private.read(0);
                head.witness = layout::FW_ADDED_TRIAL.into();
                private.write(0, &head);
            }
            let original = std::mem::replace(array, private.clone());
            self.made.insert(address, (original, private));
        }
        Ok(copy)
    }
}

impl FunctionInstance {
    /// The array that its C calls `name`.
    ///
    /// # Panics
    /// If there is none.
    pub fn array(&self, name: &str) -> &Array {
        let found = self.arrays.iter().find(|(known, _)| *known == name);
        &found.expect("the C declares it").1
    }
}

/// What a stage did with the frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Act {
    /// Let it go on.
    Next,
    /// Dropped it, perhaps for an ICMP error.
    Drop,
    /// Sent it out of this port.
    Send(u16),
    /// Gave it to the control code.
    Punt,
}

/// One stage that saw the frame.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// Its place among the functions. Egress comes after the last.
    pub stage: usize,
    pub act: Act,
    /// The frame's 5-tuple after it.
    pub flow: Flow,
}

/// Runs `frame` through instances that are [`Copies`], and leaves it as they do. No total counts
/// it. There are no steps if the parser refuses it.
pub fn run(
    dataplane: &Dataplane,
    port: u16,
    functions: &[FunctionInstance],
    egress: &FunctionInstance,
    frame: &mut Vec<u8>,
    now_ns: u64,
) -> Result<Vec<Step>> {
    let (sender, steps) = mpsc::channel();
    let stages = functions.iter().chain([egress]).enumerate();
    let stages =
        stages.map(|(at, it)| FunctionInstance::made(dataplane, watched(at, it, &sender), &[], []));
    let stages = stages.collect::<Result<Vec<_>>>()?;
    let options = PortOptions {
        index: port,
        ..PortOptions::default()
    };
    let (egress, functions) = (&stages[functions.len()], &stages[..functions.len()]);
    let chain = Chain::new(dataplane, options, functions, egress)?;

    let mut memory = [&[0; HEADROOM][..], frame].concat();
    let buffer = Buffer {
        frame: HEADROOM..memory.len(),
        memory: &mut memory,
        missing: 0,
        now_ns,
    };
    let outcome = CpuSlot::apart(dataplane, 0)?.run(&chain, [buffer]).next();
    *frame = memory[outcome.expect("one for each frame").frame].to_vec();
    Ok(steps.try_iter().collect())
}

/// A function that runs `instance` on a batch of one, and reports on it.
fn watched(stage: usize, instance: &FunctionInstance, steps: &mpsc::Sender<Step>) -> Arc<Made> {
    let (instance, steps) = (instance.clone(), steps.clone());
    let run = move |_: &tp_instance, batch: &mut tp_batch| {
        let native = instance.native();
        // SAFETY: `instance` keeps its function and arrays alive, and the batch is the one that the
        // chain would give it.
        unsafe { (*native.function).run.expect("every function has it")(&native, batch) };
        let (verdict, packet) = (batch.frames[0].verdict, &batch.frames[0].packet);
        let act = match verdict {
            _ if packet.headers.flags & layout::TP_REPLACED != 0 => Act::Drop,
            layout::TP_NEXT => Act::Next,
            // It only skips the rest of the chain.
            layout::TP_BOUNCE if packet.headers.flags & layout::TP_FOR_LINUX != 0 => Act::Next,
            layout::TP_BOUNCE => Act::Send(packet.port.into()),
            layout::TP_REDIRECT => Act::Send(packet.out_port),
            layout::TP_PUNTED => Act::Punt,
            _ => Act::Drop,
        };
        let flow = packet.headers.flow.into();
        // The receiver outlives the chain.
        let _ = steps.send(Step { stage, act, flow });
    };
    Made::new("trial", [], None, Box::new(run))
}
