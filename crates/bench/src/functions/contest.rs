//! Times the baseline and both engines on the same packets, in turns.

use std::hint::black_box;
use std::slice;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use twinpath_datapath::bench::{self, Attached, Driver, LAP};
use twinpath_datapath::kernel::{self, Program};
use twinpath_datapath::layout::{BENCH_FIELDS_OFFSET, bench_fields};
use twinpath_datapath::user::{self, BATCH, Buffer, CpuSlot};
use twinpath_datapath::{Engine, FunctionInstance, PortOptions, Verdict, now_ns};

use super::Bench;
use super::dpdk::{Dpdk, DpdkRules};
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
    pub dpdk: Option<&'a DpdkRules>,
}

/// A veth, as that costs each packet a test for a partial checksum, which a NIC's does not.
fn port() -> PortOptions {
    PortOptions {
        veth: true,
        ..PortOptions::default()
    }
}

/// A function's chain in each engine, as on a live port.
pub(super) struct Chains {
    pub user: user::Chain,
    attached: Attached,
    _kernel: (kernel::Chain, kernel::PortMaps, kernel::Egress),
}

impl Chains {
    pub fn program(&self) -> &Program {
        &self.attached.program
    }
}

/// Nanoseconds a packet.
pub(super) struct Figures {
    pub baseline: f64,
    pub kernel: f64,
    pub user: f64,
    /// The first two, with one packet a test run.
    pub single: [f64; 2],
    /// With the name of its table.
    pub dpdk: Option<(&'static str, f64)>,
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
    sequence: std::iter::Cycle<slice::Iter<'a, bench_fields>>,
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

    pub(super) fn user_chain(&self, functions: &[FunctionInstance]) -> Result<user::Chain> {
        let egress = &self.network.egress;
        Ok(user::Chain::new(
            &self.dataplane,
            port(),
            functions,
            egress,
        )?)
    }

    pub(super) fn chains(&self, function: &FunctionInstance) -> Result<Chains> {
        self.chains_of(slice::from_ref(function))
    }

    pub(super) fn chains_of(&self, functions: &[FunctionInstance]) -> Result<Chains> {
        let dataplane = &self.dataplane;
        let maps = kernel::PortMaps::new(dataplane)?;
        let egress = kernel::Egress::new(dataplane, &self.network.egress)?;
        let kernel = kernel::Chain::load(dataplane, &maps, port(), functions, &egress)?;
        Ok(Chains {
            user: self.user_chain(functions)?,
            attached: Attached::new(&kernel)?,
            _kernel: (kernel, maps, egress),
        })
    }

    /// Records a row for each of `traffic`.
    pub(super) fn contest<'a>(
        &mut self,
        (workload, entries): (&'static str, usize),
        function: &FunctionInstance,
        baseline: &Program,
        traffic: impl IntoIterator<Item = Traffic<'a>>,
    ) -> Result<()> {
        let chains = self.chains(function)?;
        for traffic in traffic {
            let sequence = traffic::sequence(traffic.flows, &mut Rng::with_seed(1));
            let packets = (&traffic::frame()[..], &sequence[..]);
            let repeats = self.time(baseline, &chains, packets, traffic.verdict, traffic.dpdk)?;
            let flows = traffic.flows.len();
            self.record(workload, [entries, flows], traffic.name, repeats)?;
        }
        Ok(())
    }

    /// Gives turns to the baseline, the kernel engine, `user` and `dpdk`. Each of the first two comes with
    /// the driver whose time is subtracted. Both engines must give `verdict` to every packet.
    pub(super) fn race(
        &self,
        drivers: [[&Driver; 2]; 2],
        (chain, mut user): (&user::Chain, impl FnMut(Option<&user::Chain>) -> Duration),
        mut dpdk: Option<Dpdk>,
        verdict: Verdict,
    ) -> Result<Vec<Figures>> {
        let others = self.others(verdict);
        let round = |laps| {
            let mut turns = Vec::new();
            for driver in drivers.as_flattened() {
                turns.extend([driver.time(laps)?, driver.time_singly(laps)?]);
            }
            turns.extend([Some(chain), None].map(|it| (0..laps).map(|_| user(it)).collect()));
            turns.extend(match &mut dpdk {
                Some(dpdk) => dpdk.turn(laps, verdict)?,
                None => [(); 2].map(|()| vec![Duration::ZERO; laps]),
            });
            Ok(turns.try_into().expect("twelve turns"))
        };
        let repeats: Vec<[f64; 12]> = self.network.namespace.run(|| self.medians(round))?;
        ensure!(
            self.others(verdict) == others,
            "an engine gave a wrong verdict"
        );
        let net = |ns: [f64; 12]| Figures {
            baseline: ns[0] - ns[2],
            kernel: ns[4] - ns[6],
            user: ns[8] - ns[9],
            single: [ns[1] - ns[3], ns[5] - ns[7]],
            dpdk: dpdk.as_ref().map(|it| (it.table, ns[10] - ns[11])),
        };
        Ok(repeats.into_iter().map(net).collect())
    }

    /// The packets of both engines that have had another verdict than this.
    pub(super) fn others(&self, verdict: Verdict) -> u64 {
        let totals = [Engine::Kernel, Engine::User].map(|engine| self.dataplane.totals(0, engine));
        let others = totals.iter().map(|t| match verdict {
            Verdict::Drop => t.passed + t.forwarded + t.faults.iter().map(|(_, n)| n).sum::<u64>(),
            Verdict::Linux => t.dropped + t.forwarded,
            Verdict::Bounce | Verdict::Redirect => t.dropped + t.passed + t.delivered,
        });
        others.sum()
    }

    pub(super) fn time(
        &self,
        baseline: &Program,
        chains: &Chains,
        (frame, sequence): (&[u8], &[bench_fields]),
        verdict: Verdict,
        dpdk: Option<&DpdkRules>,
    ) -> Result<Vec<Figures>> {
        let shared = self.dataplane.array_of(sequence)?;
        let drive = |program| Driver::new(&self.dataplane, program, frame, &shared);
        let empty = bench::empty()?;
        let (empty, baseline, kernel) =
            (drive(&empty)?, drive(baseline)?, drive(chains.program())?);
        let mut native = UserDriver::new(CpuSlot::new(&self.dataplane, 0), frame, sequence);
        native.skip(sequence.len() / 2);
        for _ in 0..BASELINE_SAMPLE {
            ensure!(
                self.network.namespace.run(|| baseline.run(1))? == verdict,
                "the baseline gave a wrong verdict"
            );
        }
        let dpdk = dpdk.map(|it| it.start(frame, sequence));
        self.race(
            [[&baseline, &empty], [&kernel, &empty]],
            (&chains.user, |chain| native.lap(chain)),
            dpdk.transpose()?.flatten(),
            verdict,
        )
    }
}
