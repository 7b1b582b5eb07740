//! Clients of one service. Each has its session before the first trial.

use anyhow::Result;

use super::{Options, Peers, count_of};
use crate::wire::{Experiment, Setup, Workload};

pub fn experiment(options: &Options) -> Result<Experiment> {
    let sizes = options.sizes(&[1, 10_000, 100_000, 1_000_000], &[1, 100_000]);
    let points = sizes.into_iter().map(|sessions| {
        let workload = Workload::Balancer(sessions);
        let peers: Peers = vec![
            ("nftables", Setup::Linux(workload)),
            ("nftables flowtable", Setup::Flowtable(workload)),
        ];
        options.point(Some(sessions), workload, peers)
    });
    Ok(Experiment {
        parameter: count_of("sessions"),
        ..options.throughput(points.collect::<Result<_>>()?, Some("nftables"))
    })
}
