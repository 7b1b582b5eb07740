//! From what dropped share it pays to keep the firewall in XDP, and the balancer in workers.

use anyhow::Result;

use super::{Mode, Options};
use crate::results::Parameter;
use crate::wire::{Experiment, Fate, Layout, Point, Workload};

pub const WORKLOAD: Workload = Workload::Flood {
    rules: 1_000,
    sessions: 10_000,
};
/// Unless others are asked for.
const MODES: [Mode; 4] = [Mode::Xdp, Mode::AfXdpPoll, Mode::AfXdpSysc, Mode::Hybrid];

pub fn experiment(options: &Options) -> Result<Experiment> {
    let shares: &[u32] = options.either(&[0, 25, 50, 75, 90, 100], &[0, 90]);
    let modes = match options.modes[..] {
        [] => MODES.to_vec(),
        _ => [Mode::PUBLISHED, &[Mode::Hybrid]].concat(),
    };
    let points = shares.iter().map(|&dropped| {
        let mut streams = WORKLOAD.streams();
        for stream in &mut streams {
            stream.weight = match stream.fate {
                Fate::Drop => dropped,
                _ => 100 - dropped,
            };
        }
        Point {
            at: Some(dropped.into()),
            streams,
            contenders: options.instances(WORKLOAD, &modes, Layout::default()),
        }
    });
    Ok(Experiment {
        parameter: Some(Parameter {
            name: "dropped".into(),
            unit: "%".into(),
            logarithmic: false,
        }),
        ..options.throughput(points.collect(), None)
    })
}
