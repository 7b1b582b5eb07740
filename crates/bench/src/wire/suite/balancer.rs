//! Clients of one service. Each has its session before the first trial.

use anyhow::Result;

use super::{Options, Peers, count_of};
use crate::wire::{Experiment, Workload};

pub fn experiment(options: &Options) -> Result<Experiment> {
    let sizes = options.sizes(&[1, 10_000, 100_000, 1_000_000], &[1, 100_000]);
    let points = sizes.into_iter().map(|sessions| {
        let peers: Peers = vec![];
        options.point(Some(sessions), Workload::Balancer(sessions), peers)
    });
    Ok(Experiment {
        parameter: count_of("sessions"),
        ..options.throughput(points.collect::<Result<_>>()?, None)
    })
}
