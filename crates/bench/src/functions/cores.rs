//! Two cores on the same tables, against one.
//!
//! Each core has half of the flows, as RSS would deal them out. It runs them alone, and then while
//! the other runs its own. So the caches that a second core brings do not flatter the result, and
//! 2 is the most that it can be.

use std::fmt::{self, Display};
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use nix::time::ClockId;
use serde::{Deserialize, Serialize};
use twinpath_balancer::service::Mode;
use twinpath_cli::table::grouped;
use twinpath_datapath::bench::{self, Driver, Pair};
use twinpath_datapath::kernel::Program;
use twinpath_datapath::user::{self, CpuSlot};
use twinpath_datapath::{FunctionInstance, Verdict};
use twinpath_firewall::tables::compile;
use twinpath_rules::rule::Action;

use super::contest::{UserDriver, ns_per_packet};
use super::traffic::{self, Flow};
use super::upf::Direction::{self, Downlink, Uplink};
use super::{Bench, balancer, firewall, moving, nat};
use crate::harness::cpu;
use crate::subscribers;

/// How often the cores try to run at the same time, in a round.
const TRIES: usize = 4;

/// The function whose tables are shared.
#[derive(Clone, Copy)]
pub(super) enum Shared {
    Firewall,
    Balancer,
    Nat,
    Upf,
}

impl Shared {
    pub const ALL: [Self; 4] = [Self::Firewall, Self::Balancer, Self::Nat, Self::Upf];
}

/// One function in one engine. The field names are those of the JSON, and are kept.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Scaling {
    pub workload: String,
    pub entries: usize,
    pub engine: String,
    /// A packet on one core while the other is idle.
    pub alone_ns: f64,
    /// While the other runs too. This and the rest are `None` on a machine too busy for that.
    pub together_ns: Option<f64>,
    /// How many times one core's packets both handle.
    pub speedup: Option<f64>,
    /// The same of the drivers alone, which share nothing: what this machine's cores give.
    pub unshared_speedup: Option<f64>,
}

pub(super) fn heading() -> String {
    format!(
        "cores: ns per packet on a core that runs alone, and beside another on the same tables;\n\
         how many times one core's packets both handle, and do in a loop that shares nothing.\n\n\
         {:17} {:>9} {:6} {:>8} {:>8} {:>7} {:>8}\n",
        "workload", "entries", "engine", "alone", "together", "speedup", "unshared"
    )
}

impl Display for Scaling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let together = self.together_ns.map_or("-".into(), |ns| format!("{ns:.1}"));
        let [speedup, unshared] = [self.speedup, self.unshared_speedup]
            .map(|times| times.map_or("-".into(), |times| format!("{times:.2}x")));
        write!(
            f,
            "{:17} {:>9} {:6} {:8.1} {together:>8} {speedup:>7} {unshared:>8}",
            self.workload,
            grouped(self.entries as u64),
            self.engine,
            self.alone_ns
        )
    }
}

/// A lap of the user engine, or without a chain only of its driver.
type UserLap<'a> = Box<dyn FnMut(Option<&user::Chain>) -> Duration + Send + 'a>;

/// What two cores do.
struct Work<'a> {
    name: &'static str,
    entries: usize,
    function: &'a FunctionInstance,
    verdict: Verdict,
    /// Makes a core's driver for a program.
    kernel: &'a dyn Fn(usize, &Program) -> twinpath_datapath::Result<Driver>,
    user: [UserLap<'a>; 2],
    /// The length of the longer sequence.
    packets: usize,
}

pub(super) fn compare(bench: &mut Bench<'_>, function: Shared, entries: usize) -> Result<()> {
    let (entries, rng) = (entries.max(2), &mut Rng::with_seed(9));
    let dataplane = &bench.dataplane;
    let scalings = match function {
        Shared::Firewall => {
            let flows: Vec<_> = firewall::random_flows(rng).take(entries).collect();
            let rules: Vec<_> = flows.iter().map(firewall::exact_rule).collect();
            let it = compile(dataplane, Action::Allow, &rules)?;
            drop(rules);
            of_flows(
                bench,
                "firewall-exact",
                it.instance(),
                &flows,
                Verdict::Drop,
            )?
        }
        Shared::Balancer => {
            let it = balancer::compile(dataplane, Mode::Dnat, entries)?;
            let flows = balancer::clients(entries, rng);
            of_flows(bench, "balancer", it.instance(), &flows, Verdict::Redirect)?
        }
        Shared::Nat => {
            let (it, flows) = (nat::compile(dataplane, entries)?, nat::hosts(entries, rng));
            of_flows(bench, "nat", it.instance(), &flows, Verdict::Redirect)?
        }
        Shared::Upf => {
            let plane = subscribers::plane(dataplane, entries as u32)?;
            let of = |name, ways| of_sessions(bench, name, plane.instance(), entries, ways);
            [
                of("upf-uplink", [Uplink, Uplink])?,
                of("upf-downlink", [Downlink, Downlink])?,
                of("upf-both", [Uplink, Downlink])?,
            ]
            .concat()
        }
    };
    for scaling in scalings {
        writeln!(bench.progress, "{scaling}")?;
        bench.report.cores.push(scaling);
    }
    Ok(())
}

fn of_flows(
    bench: &Bench<'_>,
    name: &'static str,
    function: &FunctionInstance,
    flows: &[Flow],
    verdict: Verdict,
) -> Result<Vec<Scaling>> {
    let (dataplane, frame) = (&bench.dataplane, traffic::frame());
    let halves: [_; 2] = flows.split_at(flows.len() / 2).into();
    let sequences = halves.map(|half| traffic::sequence(half, &mut Rng::with_seed(1)));
    let user = [0, 1].map(|core| {
        let mut driver = UserDriver::new(CpuSlot::new(dataplane, core), &frame, &sequences[core]);
        Box::new(move |chain: Option<&user::Chain>| driver.lap(chain)) as UserLap
    });
    let kernel = |core: usize, program: &Program| {
        let sequence = dataplane.array_of(&sequences[core])?;
        Driver::new(dataplane, program, &frame, &sequence)
    };
    bench.scale(Work {
        name,
        entries: flows.len(),
        function,
        verdict,
        kernel: &kernel,
        user,
        packets: sequences[0].len().max(sequences[1].len()),
    })
}

/// Cores with the same direction have every other session. With one each, both have all.
fn of_sessions(
    bench: &Bench<'_>,
    name: &'static str,
    function: &FunctionInstance,
    entries: usize,
    directions: [Direction; 2],
) -> Result<Vec<Scaling>> {
    let (dataplane, frames) = (&bench.dataplane, directions.map(Direction::frame));
    let step = 1 + usize::from(directions[0] == directions[1]);
    let sequences = [0, 1].map(|core| {
        let numbered = directions[core].subscribers();
        let subscriber = |at| numbered((1 + at * step + core % step) as u32);
        traffic::shuffled(entries / step, subscriber, &mut Rng::with_seed(core as u64))
    });
    let user = [0, 1].map(|core| {
        let (cpu_slot, (frame, offset)) = (CpuSlot::new(dataplane, core), &frames[core]);
        let mut driver = moving::UserDriver::new(cpu_slot, (frame, *offset), &sequences[core]);
        Box::new(move |chain: Option<&user::Chain>| driver.lap(chain)) as UserLap
    });
    let kernel = |core: usize, program: &Program| {
        let (sequence, (frame, offset)) = (dataplane.array_of(&sequences[core])?, &frames[core]);
        Driver::restoring(dataplane, program, frame, *offset, &sequence)
    };
    bench.scale(Work {
        name,
        entries,
        function,
        verdict: Verdict::Redirect,
        kernel: &kernel,
        user,
        packets: sequences[0].len(),
    })
}

/// The laps of one thing on each of two cores.
#[derive(Default)]
struct Laps {
    alone: [Vec<Duration>; 2],
    together: [Vec<Duration>; 2],
}

impl Laps {
    /// Adds a turn on each of `cpus`, and one on both. A run gives the times between its laps.
    fn round(
        &mut self,
        cpus: [usize; 2],
        mut runs: [impl FnMut() -> Result<Vec<u64>> + Send; 2],
    ) -> Result<()> {
        for (core, run) in runs.iter_mut().enumerate() {
            let times = at_once([(cpus[core], run)])?.remove(0);
            self.alone[core].extend(warm_laps(&times).map(|(_, lap)| lap));
        }
        for _ in 0..TRIES {
            let [first, second] = &mut runs;
            let times = at_once([(cpus[0], first), (cpus[1], second)])?;
            let laps = [0, 1].map(|core| beside(&times[core], &times[1 - core]));
            // Among few, the median may be a lap in which the core itself was set aside.
            if laps.iter().all(|laps| laps.len() >= times[0].len() / 5) {
                for (all, laps) in self.together.iter_mut().zip(laps) {
                    all.extend(laps);
                }
                break;
            }
        }
        Ok(())
    }

    /// Nanoseconds a packet on each core: alone, and together if they ever were.
    fn medians(self) -> ([f64; 2], Option<[f64; 2]>) {
        let met = self.together.iter().all(|laps| !laps.is_empty());
        let together = met.then(|| self.together.map(ns_per_packet));
        (self.alone.map(ns_per_packet), together)
    }
}

/// Starts each run on its CPU, all at the same moment.
fn at_once<const N: usize>(
    runs: [(usize, &mut (impl FnMut() -> Result<Vec<u64>> + Send)); N],
) -> Result<Vec<Vec<u64>>> {
    let barrier = &Barrier::new(N);
    thread::scope(|scope| {
        let threads = runs.map(|(cpu, run)| {
            scope.spawn(move || {
                let pinned = cpu::pin(&[cpu]);
                barrier.wait();
                pinned.and_then(|()| run())
            })
        });
        let results = threads.map(|thread| thread.join().expect("a run does not panic"));
        results.into_iter().collect()
    })
}

/// The middle and the length of each lap but the first quarter, which warm the caches.
fn warm_laps(times: &[u64]) -> impl Iterator<Item = (u64, Duration)> {
    let laps = times[times.len() / 4..].windows(2);
    laps.map(|lap| {
        (
            lap[0].midpoint(lap[1]),
            Duration::from_nanos(lap[1] - lap[0]),
        )
    })
}

/// The laps of `own` during which the other core was running, and had not been set aside.
fn beside(own: &[u64], other: &[u64]) -> Vec<Duration> {
    let mut lengths: Vec<_> = other.windows(2).map(|lap| lap[1] - lap[0]).collect();
    lengths.sort_unstable();
    let longest = 2 * lengths[lengths.len() / 2];
    let was_running = |at: u64| {
        let mut laps = other.windows(2);
        laps.any(|lap| (lap[0]..lap[1]).contains(&at) && lap[1] - lap[0] <= longest)
    };
    let laps = warm_laps(own).filter(|&(middle, _)| was_running(middle));
    laps.map(|(_, lap)| lap).collect()
}

impl Bench<'_> {
    fn scale(&self, mut work: Work<'_>) -> Result<Vec<Scaling>> {
        let (cpus, laps) = ([self.cpus[0], self.cpus[1]], self.effort.laps.max(32));
        let (chains, empty) = (self.chains(work.function)?, bench::empty()?);
        let drivers = |it| anyhow::Ok([(work.kernel)(0, it)?, (work.kernel)(1, it)?]);
        let (idle, busy) = (drivers(&empty)?, drivers(chains.program())?);
        let others = self.others(work.verdict);
        // Every flow once and on its own core, which opens the sessions.
        for (cpu, driver) in cpus.into_iter().zip(&busy) {
            let mut open = || Ok(driver.run(work.packets as u32).map(|_| Vec::new())?);
            at_once([(cpu, &mut open)])?;
        }
        let pair = |drivers| Pair::new(&self.dataplane, drivers, cpus[1]);
        let pairs = [pair(idle)?, pair(busy)?];

        let (mut in_kernel, mut in_user) = (Vec::new(), Vec::new());
        for _ in 0..self.effort.repeats {
            let (mut kernel, mut user) = <([Laps; 2], [Laps; 2])>::default();
            for _ in 0..self.effort.rounds {
                self.check_interrupt()?;
                for (all, pair) in kernel.iter_mut().zip(&pairs) {
                    all.round(
                        cpus,
                        [0, 1].map(|core| move || Ok(pair.lap_starts(core, laps)?)),
                    )?;
                }
                for (all, chain) in user.iter_mut().zip([None, Some(&chains.user)]) {
                    let runs = work.user.each_mut();
                    all.round(
                        cpus,
                        runs.map(|lap| move || Ok(lap_starts(lap, chain, laps))),
                    )?;
                }
            }
            in_kernel.push(work.scaling("kernel", kernel));
            in_user.push(work.scaling("user", user));
        }
        ensure!(
            self.others(work.verdict) == others,
            "an engine gave a wrong verdict"
        );
        Ok([in_kernel, in_user].concat())
    }
}

/// As [`Pair::lap_starts`].
fn lap_starts(lap: &mut UserLap<'_>, chain: Option<&user::Chain>, laps: usize) -> Vec<u64> {
    let mut times = vec![cpu::clock_ns(ClockId::CLOCK_MONOTONIC)];
    times.extend((0..laps).map(|_| {
        lap(chain);
        cpu::clock_ns(ClockId::CLOCK_MONOTONIC)
    }));
    times
}

impl Work<'_> {
    /// From the laps of the drivers alone, and of the drivers with the function.
    fn scaling(&self, engine: &str, laps: [Laps; 2]) -> Scaling {
        let [(idle_alone, idle_together), (alone, together)] = laps.map(Laps::medians);
        let less = |all: [f64; 2], idle: [f64; 2]| [all[0] - idle[0], all[1] - idle[1]];
        let alone = less(alone, idle_alone);
        let together = together
            .zip(idle_together)
            .map(|(all, idle)| less(all, idle));
        let speedup = |one: [f64; 2], two: [f64; 2]| one[0] / two[0] + one[1] / two[1];
        let mean = |ns: [f64; 2]| ns[0].midpoint(ns[1]);
        Scaling {
            workload: self.name.into(),
            entries: self.entries,
            engine: engine.into(),
            alone_ns: mean(alone),
            together_ns: together.map(mean),
            speedup: together.map(|together| speedup(alone, together)),
            unshared_speedup: idle_together.map(|together| speedup(idle_alone, together)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lap_counts_only_while_the_other_core_runs() {
        let own = [0, 10, 21, 33, 46, 60, 75, 91];
        let counted = |other: &[u64]| -> Vec<_> {
            beside(&own, other).iter().map(Duration::as_nanos).collect()
        };
        assert_eq!(counted(&[0, 30, 60, 95]), [12, 13, 14, 15, 16]);
        assert_eq!(counted(&[30, 40, 50, 55]), [13, 14]);
        // It was set aside from 30 to 80.
        assert_eq!(counted(&[10, 20, 30, 80, 90]), [12, 16]);
        assert!(counted(&[100, 110, 120]).is_empty());
    }
}
