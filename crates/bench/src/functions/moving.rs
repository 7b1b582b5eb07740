//! Times a function that moves the frame's head and overwrites its headers.
//!
//! Both engines' drivers put the frame back for every packet. They do so with the same steps
//! whatever was done to it, and the same drivers with nothing to drive are what is subtracted.

use std::iter::Cycle;
use std::slice;
use std::time::{Duration, Instant};

use anyhow::Result;
use twinpath_datapath::bench::{self, Driver, LAP};
use twinpath_datapath::layout::{
    BENCH_FIELDS_OFFSET, BENCH_HEAD_SIZE, BENCH_SEQUENCE_OFFSET, BENCH_TEID_OFFSET,
    bench_subscriber,
};
use twinpath_datapath::user::{self, BATCH, CpuSlot};
use twinpath_datapath::{FunctionInstance, Verdict};

use super::Bench;
use super::contest::{CHUNK, Figures, HEADROOM, run_batch};
use super::traffic::{self, Flow};

/// Makes a frame that is as long as what the drivers put back.
const PAYLOAD: usize = 54;

/// The parts of `frame` that a driver writes anew for each packet.
pub(super) fn varying(frame: &[u8], fields_offset: usize) -> bench_subscriber {
    fn read<T: bytemuck::Pod>(frame: &[u8], at: usize) -> T {
        bytemuck::pod_read_unaligned(&frame[at..][..size_of::<T>()])
    }
    bench_subscriber {
        fields: read(frame, fields_offset),
        teid_be: read(frame, BENCH_TEID_OFFSET as usize),
        sequence_be: read(frame, BENCH_SEQUENCE_OFFSET as usize),
    }
}

/// The user engine's counterpart of [`Driver::restoring`].
pub(super) struct UserDriver<'a> {
    cpu_slot: CpuSlot,
    memory: Vec<u8>,
    frame: &'a [u8],
    fields_offset: usize,
    sequence: Cycle<slice::Iter<'a, bench_subscriber>>,
}

impl<'a> UserDriver<'a> {
    pub fn new(
        cpu_slot: CpuSlot,
        (frame, fields_offset): (&'a [u8], usize),
        sequence: &'a [bench_subscriber],
    ) -> Self {
        Self {
            cpu_slot,
            memory: vec![0; BATCH * CHUNK],
            frame,
            fields_offset,
            sequence: sequence.iter().cycle(),
        }
    }

    /// Without a chain it only writes the packets.
    pub fn lap(&mut self, chain: Option<&user::Chain>) -> Duration {
        let head = &self.frame[..BENCH_HEAD_SIZE as usize];
        let start = Instant::now();
        for _ in 0..LAP / BATCH {
            for (chunk, next) in self.memory.chunks_exact_mut(CHUNK).zip(&mut self.sequence) {
                let mut put = |at: usize, bytes: &[u8]| {
                    chunk[HEADROOM + at..][..bytes.len()].copy_from_slice(bytes);
                };
                put(0, head);
                put(BENCH_TEID_OFFSET as usize, &next.teid_be.to_ne_bytes());
                put(
                    BENCH_SEQUENCE_OFFSET as usize,
                    &next.sequence_be.to_ne_bytes(),
                );
                put(self.fields_offset, bytemuck::bytes_of(&next.fields));
            }
            run_batch(
                &mut self.cpu_slot,
                chain,
                &mut self.memory,
                self.frame.len(),
            );
        }
        start.elapsed()
    }
}

impl Bench<'_> {
    /// As [`Self::time_moving`], for datagrams of `flows` with `tag` after the MAC addresses.
    pub(super) fn time_flows(
        &self,
        chain: &[FunctionInstance],
        (flows, tag): (&[Flow], &[u8]),
        yardstick: &[Driver; 2],
    ) -> Result<Vec<Figures>> {
        let mut frame = traffic::frame_with(PAYLOAD);
        frame.splice(12..12, tag.iter().copied());
        let offset = BENCH_FIELDS_OFFSET as usize + tag.len();
        let plain = varying(&frame, offset);
        let packet = |at: usize| bench_subscriber {
            fields: flows[at].fields_with(PAYLOAD),
            ..plain
        };
        let sequence = traffic::shuffled(flows.len(), packet, &mut fastrand::Rng::with_seed(2));
        self.time_moving(chain, (&frame, offset), &sequence, yardstick)
    }

    /// Beside `baseline` less `empty`. All packets must be forwarded.
    pub(super) fn time_moving(
        &self,
        functions: &[FunctionInstance],
        (frame, fields_offset): (&[u8], usize),
        sequence: &[bench_subscriber],
        [baseline, empty]: &[Driver; 2],
    ) -> Result<Vec<Figures>> {
        let dataplane = &self.dataplane;
        let chains = self.chains_of(functions)?;
        let shared = dataplane.array_of(sequence)?;
        let drive = |program| Driver::restoring(dataplane, program, frame, fields_offset, &shared);
        let nothing = bench::empty()?;
        let (restoring, in_kernel) = (drive(&nothing)?, drive(chains.program())?);
        let mut native =
            UserDriver::new(CpuSlot::new(dataplane, 0), (frame, fields_offset), sequence);

        in_kernel.run(sequence.len() as u32)?;
        // Each reads the sequence at a place of its own, or one would warm the cache for the next.
        native.sequence.nth(sequence.len() / 2);
        self.race(
            [[baseline, empty], [&in_kernel, &restoring]],
            (&chains.user, |chain| native.lap(chain)),
            None,
            Verdict::Redirect,
        )
    }
}
