//! The CPU time that packets take, in both engines.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result};
use twinpath_core::config::Placement;
use twinpath_linux::cpus::{Ticks, ticks};

/// Names a JSON file such as `{"kernel": 900, "user": 700}`, whose nanoseconds a packet stand in for
/// the measured ones. It is for tests on emulated NICs, and only a debug build reads it.
const INJECTED: &str = "TWINPATH_AUTO_COSTS";
/// Linux does not say whose softirqs it ran. Time beyond this for a packet is another interface's.
const MOST_SOFTIRQ_SECONDS: f64 = 5e-6;
/// `USER_HZ`, the unit of /proc/stat.
const TICK_SECONDS: f64 = 0.01;

/// One CPU's seconds since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Times {
    interrupts: f64,
    tasks: f64,
    worker: f64,
}

pub struct Meter {
    last: BTreeMap<usize, Times>,
}

impl Meter {
    pub fn new() -> Self {
        Self {
            last: BTreeMap::new(),
        }
    }

    /// Makes the next reading the first.
    pub fn forget(&mut self) {
        self.last.clear();
    }

    /// The seconds since the last call, in which `packets` were handled under `placement`.
    /// `workers` has each one's CPU, and the seconds that it has run.
    pub fn read(
        &mut self,
        placement: Placement,
        packets: f64,
        workers: &[(usize, f64)],
    ) -> Result<f64> {
        if cfg!(debug_assertions) {
            if let Some(path) = env::var_os(INJECTED) {
                return Ok(packets * injected_ns(path.as_ref(), placement)? / 1e9);
            }
        }
        let stat = fs::read_to_string("/proc/stat").context("cannot read /proc/stat")?;
        Ok(self.account(&stat, packets, workers))
    }

    fn account(&mut self, stat: &str, packets: f64, workers: &[(usize, f64)]) -> f64 {
        let mut now: BTreeMap<_, _> = ticks(stat).map(in_seconds).collect();
        for &(cpu, seconds) in workers {
            now.entry(cpu).or_default().worker = seconds;
        }
        let (mut in_interrupts, mut in_workers) = (0.0, 0.0);
        for (cpu, now) in &now {
            let before = self.last.get(cpu).unwrap_or(now);
            in_interrupts += now.interrupts - before.interrupts;
            // On most kernels a thread's clock runs on through the interrupts that it suffers.
            in_workers +=
                (now.worker - before.worker).clamp(0.0, (now.tasks - before.tasks).max(0.0));
        }
        self.last = now;
        in_interrupts.clamp(0.0, packets * MOST_SOFTIRQ_SECONDS) + in_workers
    }
}

fn injected_ns(path: &Path, placement: Placement) -> Result<f64> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    let costs: BTreeMap<String, f64> =
        read().with_context(|| format!("{INJECTED} names {}", path.display()))?;
    let cost = costs.get(&placement.to_string()).copied();
    cost.with_context(|| format!("{INJECTED} has no `{placement}`"))
}

fn in_seconds((cpu, ticks): (usize, Ticks)) -> (usize, Times) {
    let times = Times {
        interrupts: ticks.interrupts as f64 * TICK_SECONDS,
        tasks: (ticks.user + ticks.system) as f64 * TICK_SECONDS,
        worker: 0.0,
    };
    (cpu, times)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_counts_interrupts_and_workers_once_and_no_application() {
        let before = "cpu  9 9 9 9 9 9 9\ncpu0 100 0 0 0 0 0 0\ncpu1 0 0 50 0 0 0 10 0 0 0\nctxt 5";
        let after = "cpu  9 9 9 9 9 9 9\ncpu0 190 0 0 0 0 4 6\ncpu1 40 0 80 0 0 0 40 0 0 0\nctxt 9";
        let spent = |packets, worker| {
            let mut meter = Meter::new();
            assert_eq!(meter.account(before, packets, &[(1, 2.0)]), 0.0);
            (meter.account(after, packets, &[(1, 2.0 + worker)]) * 100.0).round()
        };
        assert_eq!(spent(1e6, 0.5), 10.0 + 30.0 + 50.0);
        assert_eq!(
            spent(1e6, 1.0),
            10.0 + 30.0 + 70.0,
            "its clock had the softirqs"
        );
        assert_eq!(spent(10.0, 0.0), 0.0, "those were not for ten packets");
    }

    #[test]
    fn this_machine_is_understood() {
        let stat = fs::read_to_string("/proc/stat").unwrap();
        let tasks: f64 = ticks(&stat).map(in_seconds).map(|cpu| cpu.1.tasks).sum();
        assert!(tasks > 0.0);
    }
}
