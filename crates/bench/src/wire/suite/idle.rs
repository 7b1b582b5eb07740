//! What a firewall and a balancer cost while no packet comes.

use anyhow::Result;

use super::{Mode, Options, flood};
use crate::results::Note;
use crate::wire::{Experiment, Layout, Measure, Method, Point};

/// Linux counts idle time in hundredths of a second, so this takes longer than other trials.
const TRIALS: u32 = 4;

pub fn experiment(options: &Options) -> Result<Experiment> {
    let every_mode = Options {
        quick: false,
        ..options.clone()
    };
    let watch = Measure::custom(|rig, method| {
        let trial = method.trial * TRIALS;
        Measure::Idle.take(rig, &Method { trial, ..*method }, &mut None)
    });
    Ok(Experiment {
        measures: vec![watch],
        notes: vec![Note::remark("whatever else ran on that core is included")],
        points: vec![Point {
            contenders: every_mode.instances(flood::WORKLOAD, &Mode::ALL, Layout::default()),
            ..Point::default()
        }],
        ..Experiment::default()
    })
}
