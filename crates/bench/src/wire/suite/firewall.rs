//! Traffic that is all dropped, and that hits every rule equally often.

use anyhow::Result;

use super::{Options, Peers, count_of};
use crate::wire::{Experiment, Setup, Workload};

pub fn firewall(options: &Options) -> Result<Experiment> {
    let sizes = options.sizes(&[1, 10_000, 100_000, 1_000_000, 5_000_000], &[1, 100_000]);
    let points = sizes.into_iter().map(|rules| {
        let workload = Workload::Firewall(rules);
        let peers: Peers = vec![("nftables", Setup::Linux(workload))];
        options.point(Some(rules), workload, peers)
    });
    Ok(Experiment {
        parameter: count_of("rules"),
        ..options.throughput(points.collect::<Result<_>>()?, Some("nftables"))
    })
}

pub fn blocklist(options: &Options) -> Result<Experiment> {
    let sizes = options.sizes(&[100_000], &[100_000]);
    let points = sizes.into_iter().map(|sources| {
        let workload = Workload::Blocklist(sources);
        let peers: Peers = vec![
            ("xdp-filter", Setup::XdpFilter(workload)),
            ("nftables", Setup::Linux(workload)),
        ];
        options.point(Some(sources), workload, peers)
    });
    Ok(Experiment {
        parameter: count_of("sources"),
        ..options.throughput(points.collect::<Result<_>>()?, Some("xdp-filter"))
    })
}
