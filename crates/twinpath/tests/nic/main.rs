//! Ways of waiting, and steering by the NIC.

#[allow(dead_code, unused_imports, reason = "tests/live uses the rest")]
#[path = "../live/fixture/mod.rs"]
mod fixture;

mod igb;
mod kills;
mod model;
mod queues;
mod sampler;
mod steering;
mod sysfs;
mod waiting;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use twinpath_lab::Veth;

use crate::fixture::*;

/// `in0` has four queues.
fn network() -> Result<Network> {
    Network::cabled(Veth::new().queues(4), Veth::new())?.addressed()
}

fn cpus() -> Vec<usize> {
    let set = sched_getaffinity(Pid::this()).expect("a process has an affinity");
    let cpus = 0..CpuSet::count();
    cpus.filter(|&cpu| set.is_set(cpu) == Ok(true)).collect()
}

/// Confines the calling thread.
fn pin(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu)?;
    Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
}
