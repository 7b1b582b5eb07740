//! Which CPUs there are, what they spend their time on, and pinning a thread to one.

use std::fs;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::{Pid, getpid};

/// The CPUs that this process may run on, ascending. It asks about the main
/// thread, so a pinned worker gets the same answer.
pub fn allowed() -> Result<Vec<usize>> {
    let set = sched_getaffinity(getpid()).context("cannot read the CPU affinity")?;
    Ok((0..CpuSet::count())
        .filter(|&cpu| set.is_set(cpu) == Ok(true))
        .collect())
}

/// The CPUs of a NUMA node, ascending, whether allowed or not.
pub fn of_node(node: u32) -> Result<Vec<usize>> {
    let path = format!("/sys/devices/system/node/node{node}/cpulist");
    let list = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
    parse_list(&list).with_context(|| format!("{path} is not a list of CPUs"))
}

/// The size of a core's second-level cache, beyond which a table's lookups begin to wait for memory.
pub fn cache_bytes() -> usize {
    static KIB: LazyLock<usize> = LazyLock::new(|| {
        let size = fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size").ok();
        let size = size.and_then(|size| size.trim().strip_suffix('K')?.parse::<usize>().ok());
        // Some CPUs share a larger one between cores.
        size.map_or(1024, |size| size.clamp(512, 2048))
    });
    *KIB << 10
}

/// Confines the calling thread to `cpu`.
pub fn pin(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    let Err(error) = set
        .set(cpu)
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set))
    else {
        return Ok(());
    };
    Err(anyhow!(
        "cannot run on CPU {cpu}: {error}\nhelp: choose from {:?}",
        allowed()?
    ))
}

/// A CPU's time since it started, in ticks of `USER_HZ`, which are 10 ms.
#[derive(Clone, Copy, Debug)]
pub struct Ticks {
    pub user: u64,
    pub system: u64,
    /// Hard and soft ones.
    pub interrupts: u64,
    /// With the time that a hypervisor took.
    pub idle: u64,
}

/// Each CPU in the text of /proc/stat, with its number. The procfs crate drops the numbers, which
/// have gaps where a CPU is offline.
pub fn ticks(stat: &str) -> impl Iterator<Item = (usize, Ticks)> {
    stat.lines().filter_map(|line| {
        let mut words = line.split_whitespace();
        let cpu = words.next()?.strip_prefix("cpu")?.parse().ok()?;
        let [user, nice, system, idle, iowait, irq, softirq, steal] =
            std::array::from_fn(|_| words.next().and_then(|it| it.parse::<u64>().ok()));
        let ticks = Ticks {
            user: user? + nice?,
            system: system?,
            interrupts: irq? + softirq?,
            idle: idle? + iowait? + steal.unwrap_or(0),
        };
        Some((cpu, ticks))
    })
}

/// Parses the kernel's form, such as `0-3,8`.
fn parse_list(list: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for range in list.trim().split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

/// Runs `work` here and on other CPUs at once, on up to `most` in all. Each is to take the next part
/// until none is left, so that a thread which does not start is not missed.
pub fn share(most: usize, work: impl Fn() + Sync) {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        for _ in 1..cpus.min(most) {
            let _ = std::thread::Builder::new().spawn_scoped(scope, &work);
        }
        work();
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_parse() {
        assert_eq!(parse_list("0-2,8,10-11\n"), Some(vec![0, 1, 2, 8, 10, 11]));
        assert_eq!(parse_list("\n"), Some(vec![]), "a node with memory only");
        assert_eq!(parse_list("0-x"), None);
    }

    #[test]
    fn a_numa_node_has_cpus() {
        if !std::path::Path::new("/sys/devices/system/node/node0").exists() {
            twinpath_lab::skip!("this kernel shows no NUMA nodes");
        }
        assert!(!of_node(0).unwrap().is_empty());
        assert!(of_node(u32::MAX).is_err());
    }

    #[test]
    fn a_pinned_thread_runs_where_it_was_put() {
        let cpus = allowed().unwrap();
        let worker = std::thread::spawn(move || {
            for &cpu in &cpus {
                pin(cpu).unwrap();
                assert_eq!(nix::sched::sched_getcpu(), Ok(cpu));
                assert_eq!(allowed().unwrap(), cpus);
            }
            let error = pin(1 << 20).unwrap_err().to_string();
            assert!(error.ends_with(&format!("choose from {cpus:?}")), "{error}");
        });
        worker.join().unwrap();
    }
}
