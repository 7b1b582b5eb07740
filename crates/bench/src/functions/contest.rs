//! Times the baseline and both engines on the same packets, in turns.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use twinpath_datapath::bench::{self, Driver, LAP};
use twinpath_datapath::kernel::{self, Program};
use twinpath_datapath::layout::{BENCH_FIELDS_OFFSET, bench_fields};
use twinpath_datapath::user::{self, BATCH, Buffer, CpuSlot};
use twinpath_datapath::{Engine, FunctionInstance, PortOptions, Verdict, egress, now_ns};

use super::Bench;
use super::traffic::{self, Flow};

/// Frames lie as they do in a UMEM, where they compete for the same few cache sets.
pub(super) const CHUNK: usize = 2048;
pub(super) const HEADROOM: usize = 256;
/// How many of the baseline's verdicts are checked. The engines count theirs, so all are.
const BASELINE_SAMPLE: usize = 256;

#[derive(Clone, Copy)]
pub(super) struct Effort {
    /// How many figures each contender gets, on the same tables.
    pub repeats: usize,
    /// How often each contender has its turn for one figure.
    pub rounds: usize,
    /// In a turn. The first half warm the caches; the median of all the others is the result, so
    /// a lap that was interrupted does not count.
    pub laps: usize,
}

/// Packets of one kind, all of which must get the same verdict.
pub(super) struct Traffic<'a> {
    pub name: &'static str,
    pub flows: &'a [Flow],
    pub verdict: Verdict,
}

/// A function's chain in each engine. It is as on a live port, but has no routes.
pub(super) struct Chains {
    pub kernel: kernel::Chain,
    pub user: user::Chain,
    _ends: (kernel::PortMaps, kernel::Egress),
}

/// Runs the frames that have been written into `memory`, if there is a chain.
#[inline]
pub(super) fn run_batch(
    cpu_slot: &mut CpuSlot,
    chain: Option<&user::Chain>,
    memory: &mut [u8],
    length: usize,
) {
    let chunks = black_box(memory).chunks_exact_mut(CHUNK);
    let Some(chain) = chain else { return };
    let (frame, now_ns) = (HEADROOM..HEADROOM + length, now_ns());
    let buffers = chunks.map(|memory| Buffer {
        memory,
        frame: frame.clone(),
        missing: 0,
        now_ns,
    });
    cpu_slot
        .run(chain, buffers)
        .for_each(|outcome| _ = black_box(outcome));
}

/// The user engine's counterpart of a [`Driver`].
pub(super) struct UserDriver<'a> {
    cpu_slot: CpuSlot,
    memory: Vec<u8>,
    length: usize,
    sequence: std::iter::Cycle<std::slice::Iter<'a, bench_fields>>,
}

impl<'a> UserDriver<'a> {
    pub fn new(cpu_slot: CpuSlot, frame: &[u8], sequence: &'a [bench_fields]) -> Self {
        let mut memory = vec![0; BATCH * CHUNK];
        for chunk in memory.chunks_exact_mut(CHUNK) {
            chunk[HEADROOM..][..frame.len()].copy_from_slice(frame);
        }
        Self {
            cpu_slot,
            memory,
            length: frame.len(),
            sequence: sequence.iter().cycle(),
        }
    }

    /// Leaves out so many packets. Each driver reads the sequence at a place of its own, or one
    /// would warm the cache for the next.
    pub fn skip(&mut self, packets: usize) {
        self.sequence.nth(packets);
    }

    /// Without a chain it only writes the packets.
    pub fn lap(&mut self, chain: Option<&user::Chain>) -> Duration {
        let start = Instant::now();
        for _ in 0..LAP / BATCH {
            for (chunk, fields) in self.memory.chunks_exact_mut(CHUNK).zip(&mut self.sequence) {
                let at = HEADROOM + BENCH_FIELDS_OFFSET as usize;
                chunk[at..][..size_of_val(fields)].copy_from_slice(bytemuck::bytes_of(fields));
            }
            run_batch(&mut self.cpu_slot, chain, &mut self.memory, self.length);
        }
        start.elapsed()
    }
}

pub(super) fn ns_per_packet(mut laps: Vec<Duration>) -> f64 {
    laps.sort();
    laps[laps.len() / 2].as_nanos() as f64 / LAP as f64
}

impl Bench<'_> {
    /// For each repeat, nanoseconds a packet of each contender. `round` gives each a turn of so
    /// many laps.
    pub(super) fn medians<const N: usize>(
        &self,
        mut round: impl FnMut(usize) -> Result<[Vec<Duration>; N]>,
    ) -> Result<Vec<[f64; N]>> {
        let Effort {
            repeats,
            rounds,
            laps,
        } = self.effort;
        let repeat = |_| {
            let mut times = [const { Vec::new() }; N];
            for _ in 0..rounds {
                self.check_interrupt()?;
                for (times, turn) in times.iter_mut().zip(round(laps)?) {
                    times.extend(&turn[laps / 2..]);
                }
            }
            Ok(times.map(ns_per_packet))
        };
        (0..repeats).map(repeat).collect()
    }

    pub(super) fn chains(&self, function: &FunctionInstance) -> Result<Chains> {
        let (options, functions) = (PortOptions::default(), [function.clone()]);
        let egress = egress::offline(&self.dataplane)?;
        let user = user::Chain::new(&self.dataplane, options, &functions, &egress)?;
        let port = kernel::PortMaps::new(&self.dataplane)?;
        let egress = kernel::Egress::new(&self.dataplane, &egress)?;
        let kernel = kernel::Chain::load(&self.dataplane, &port, options, &functions, &egress)?;
        Ok(Chains {
            kernel,
            user,
            _ends: (port, egress),
        })
    }

    /// Records a row for each of `traffic`.
    pub(super) fn contest(
        &mut self,
        (workload, entries): (&'static str, usize),
        function: &FunctionInstance,
        baseline: &Program,
        traffic: [Traffic<'_>; 2],
    ) -> Result<()> {
        let Chains { kernel, user, .. } = &self.chains(function)?;
        for traffic in traffic {
            let repeats = self.time(baseline, kernel.head(), user, &traffic)?;
            let flows = traffic.flows.len();
            self.record(workload, [entries, flows], traffic.name, repeats)?;
        }
        Ok(())
    }

    /// The packets of both engines that have had another verdict than this.
    pub(super) fn others(&self, verdict: Verdict) -> u64 {
        let totals = [Engine::Kernel, Engine::User].map(|engine| self.dataplane.totals(0, engine));
        let others = totals.iter().map(|t| match verdict {
            Verdict::Drop => t.passed + t.forwarded + t.faults.iter().map(|(_, n)| n).sum::<u64>(),
            Verdict::Linux => t.dropped + t.forwarded,
            Verdict::Bounce | Verdict::Redirect => t.dropped + t.passed,
        });
        others.sum()
    }

    fn time(
        &self,
        baseline: &Program,
        kernel: &Program,
        user: &user::Chain,
        traffic: &Traffic<'_>,
    ) -> Result<Vec<[f64; 3]>> {
        let (frame, sequence) = (
            traffic::frame(),
            traffic::sequence(traffic.flows, &mut Rng::with_seed(1)),
        );
        let shared = self.dataplane.array_of(&sequence)?;
        let drive = |program| Driver::new(&self.dataplane, program, &frame, &shared);
        let empty = bench::empty()?;
        let (empty, baseline, kernel) = (drive(&empty)?, drive(baseline)?, drive(kernel)?);
        let mut native = UserDriver::new(CpuSlot::new(&self.dataplane, 0), &frame, &sequence);

        let others = self.others(traffic.verdict);
        // Every flow once, which opens the sessions of a balancer.
        baseline.run(sequence.len() as u32)?;
        kernel.run(sequence.len() as u32)?;
        for _ in 0..BASELINE_SAMPLE {
            ensure!(
                baseline.run(1)? == traffic.verdict,
                "the baseline gave a wrong verdict"
            );
        }
        native.skip(sequence.len() / 2);

        let repeats = self.medians(|laps| {
            let mut in_user = |chain| (0..laps).map(|_| native.lap(chain)).collect();
            Ok([
                empty.time(laps)?,
                baseline.time(laps)?,
                kernel.time(laps)?,
                in_user(None),
                in_user(Some(user)),
            ])
        })?;
        ensure!(
            self.others(traffic.verdict) == others,
            "an engine gave a wrong verdict"
        );
        let net = |[empty, baseline, kernel, writing, user]: [f64; 5]| {
            [baseline - empty, kernel - empty, user - writing]
        };
        Ok(repeats.into_iter().map(net).collect())
    }
}
