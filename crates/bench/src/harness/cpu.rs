//! Which CPUs there are, and what they spend their time on.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::time::ClockId;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use twinpath_linux::perf::{CACHE_MISSES, CYCLES, Counter};

/// `USER_HZ` is 100 on every architecture that has XDP.
const TICK_NS: f64 = 1e7;

/// The CPUs that this process may use: first one of each core, then their other threads.
pub(crate) fn available() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(Pid::this())?;
    let cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
    let mut cpus: Vec<_> = cpus.collect();
    cpus.sort_by_cached_key(|cpu| {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        let siblings = fs::read_to_string(path).unwrap_or_default();
        siblings.trim().split([',', '-']).next() != Some(&cpu.to_string())
    });
    Ok(cpus)
}

pub fn cpu_set(cpus: &[usize]) -> Result<CpuSet> {
    let mut set = CpuSet::new();
    cpus.iter().try_for_each(|&cpu| set.set(cpu))?;
    Ok(set)
}

/// Confines the calling thread, and those that it starts, to `cpus`.
pub fn pin(cpus: &[usize]) -> Result<()> {
    sched_setaffinity(Pid::from_raw(0), &cpu_set(cpus)?).context("cannot pin a thread")
}

#[inline]
pub(crate) fn clock_ns(clock: ClockId) -> u64 {
    Duration::from(clock.now().expect("Linux has this clock")).as_nanos() as u64
}

/// Reads what some CPUs have done, for whichever program.
pub struct Meter {
    cpus: Vec<usize>,
    cycles: Option<Counter>,
    cache_misses: Option<Counter>,
}

/// Sums over the CPUs, since some time.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Times {
    wall_ns: u64,
    cpus: usize,
    /// Ticks: user, system, softirq, and none of those.
    ticks: [u64; 4],
    /// Threads that stand in for softirqs. The kernel counts them as system time.
    driver_ns: u64,
    cycles: Option<u64>,
    cache_misses: Option<u64>,
}

/// What the device's CPUs did during a trial. Times are in cores: 1 is one core, all the time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// How long they were watched.
    pub seconds: f64,
    /// In programs.
    pub user: f64,
    /// In system calls and kernel threads.
    pub system: f64,
    /// In interrupts and in the driver.
    pub softirq: f64,
    /// `None` if the machine has no such counter.
    pub cycles: Option<u64>,
    /// Of the last level. `None` if the machine has no such counter.
    pub cache_misses: Option<u64>,
}

impl Meter {
    pub fn new(cpus: Vec<usize>) -> Self {
        Self {
            cycles: Counter::open(CYCLES, &cpus),
            cache_misses: Counter::open(CACHE_MISSES, &cpus),
            cpus,
        }
    }

    pub fn read(&self, driver_ns: u64) -> Result<Times> {
        Ok(Times {
            wall_ns: clock_ns(ClockId::CLOCK_MONOTONIC),
            cpus: self.cpus.len(),
            ticks: ticks(&fs::read_to_string("/proc/stat")?, &self.cpus)
                .context("cannot understand /proc/stat")?,
            driver_ns,
            cycles: self.cycles.as_ref().and_then(Counter::read),
            cache_misses: self.cache_misses.as_ref().and_then(Counter::read),
        })
    }
}

fn ticks(stat: &str, cpus: &[usize]) -> Option<[u64; 4]> {
    let (mut sums, all) = ([0; 4], Vec::from_iter(twinpath_linux::cpus::ticks(stat)));
    for cpu in cpus {
        let (_, ticks) = all.iter().find(|(number, _)| number == cpu)?;
        let own = [ticks.user, ticks.system, ticks.interrupts, ticks.idle];
        sums = std::array::from_fn(|at| sums[at] + own[at]);
    }
    Some(sums)
}

impl Times {
    /// Idle time is measured, but the rest is sampled at the timer's ticks. So the first gives the
    /// total, and the rest only its division.
    pub fn since(&self, start: &Self) -> Usage {
        let wall_ns = self.wall_ns.saturating_sub(start.wall_ns).max(1) as f64;
        let [user, system, softirq, idle] =
            std::array::from_fn(|at| self.ticks[at].saturating_sub(start.ticks[at]) as f64);
        let driver = self.driver_ns.saturating_sub(start.driver_ns) as f64 / wall_ns;
        let busy = (self.cpus as f64 - idle * TICK_NS / wall_ns).max(driver);
        let share = |ticks: f64| busy * ticks / (user + system + softirq).max(1.0);
        let softirq = (share(softirq) + driver).min(busy);
        let user = share(user).min(busy - softirq);
        let count = |end: Option<u64>, start: Option<u64>| end?.checked_sub(start?);
        Usage {
            seconds: wall_ns / 1e9,
            user,
            system: busy - softirq - user,
            softirq,
            cycles: count(self.cycles, start.cycles),
            cache_misses: count(self.cache_misses, start.cache_misses),
        }
    }
}

impl Usage {
    /// All of it, in cores.
    pub fn busy(&self) -> f64 {
        self.user + self.system + self.softirq
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_drivers_threads_count_as_softirq() {
        let stat = "cpu  9 9 9 9 9 9 9 9\ncpu1 10 10 50 15 5 4 6 0 0 0\ncpu10 1 1 1 1 1 1 1 1\n";
        let end = Times {
            wall_ns: 1_000_000_000,
            cpus: 1,
            ticks: ticks(stat, &[1]).unwrap(),
            driver_ns: 300_000_000,
            ..Times::default()
        };
        let usage = end.since(&Times::default());
        let percent = [usage.user, usage.system, usage.softirq].map(|it| (it * 100.0).round());
        assert_eq!(percent, [20.0, 20.0, 40.0]);
    }
}
