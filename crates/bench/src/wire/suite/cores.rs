//! The balancer on more cores, which have a queue each and share the session table.

use anyhow::Result;

use super::{Mode, Options, count_of};
use crate::wire::{Experiment, Layout, Point, Workload};

const WORKLOAD: Workload = Workload::Balancer(10_000);

pub fn experiment(options: &Options) -> Result<Experiment> {
    let counts: &[u32] = options.either(&[1, 2, 4], &[1, 2]);
    let points = counts.iter().map(|&cores| {
        let layout = Layout {
            queues: cores,
            cores: cores as usize,
            ..Layout::default()
        };
        Point {
            at: Some(cores.into()),
            streams: WORKLOAD.streams(),
            contenders: options.instances(WORKLOAD, Mode::PUBLISHED, layout),
        }
    });
    Ok(Experiment {
        parameter: count_of("cores"),
        ..options.throughput(points.collect(), None)
    })
}
