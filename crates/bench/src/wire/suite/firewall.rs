//! Traffic that is all dropped, and that hits every rule equally often.

use anyhow::Result;

use super::{Options, Peers, count_of};
use crate::wire::{Experiment, Workload};

pub fn firewall(options: &Options) -> Result<Experiment> {
    let sizes = options.sizes(&[1, 10_000, 100_000, 1_000_000, 5_000_000], &[1, 100_000]);
    let points = sizes.into_iter().map(|rules| {
        let peers: Peers = vec![];
        options.point(Some(rules), Workload::Firewall(rules), peers)
    });
    Ok(Experiment {
        parameter: count_of("rules"),
        ..options.throughput(points.collect::<Result<_>>()?, None)
    })
}

pub fn blocklist(options: &Options) -> Result<Experiment> {
    let sizes = options.sizes(&[100_000], &[100_000]);
    let points = sizes.into_iter().map(|sources| {
        let peers: Peers = vec![];
        options.point(Some(sources), Workload::Blocklist(sources), peers)
    });
    Ok(Experiment {
        parameter: count_of("sources"),
        ..options.throughput(points.collect::<Result<_>>()?, None)
    })
}
