//! Chains with no table to speak of.

use anyhow::Result;

use super::{Options, Peers};
use crate::wire::contender::Task;
use crate::wire::{Experiment, Setup, Workload};

const BARE: &str = "bare XDP";

pub fn drop(options: &Options) -> Result<Experiment> {
    beside_bare_xdp(options, Workload::Drop, Task::Rxdrop)
}

pub fn macswap(options: &Options) -> Result<Experiment> {
    beside_bare_xdp(options, Workload::Macswap, Task::L2fwd)
}

pub fn router(options: &Options) -> Result<Experiment> {
    let peers: Peers = vec![("Linux", Setup::Linux(Workload::Router))];
    let point = options.point(None, Workload::Router, peers)?;
    Ok(options.throughput(vec![point], Some("Linux")))
}

fn beside_bare_xdp(options: &Options, workload: Workload, task: Task) -> Result<Experiment> {
    let peers = vec![
        ("xdp-bench", Setup::XdpBench(task)),
        (BARE, Setup::BareXdp(task)),
    ];
    let point = options.point(None, workload, peers)?;
    Ok(options.throughput(vec![point], Some(BARE)))
}
