//! What each mode adds to a packet's round trip.

use anyhow::Result;

use super::{Options, forwarding};
use crate::results::Better;
use crate::wire::{Experiment, Measure, Method, Offer, Reading, Rig};

/// Packets a second. They come one by one, and a worker that may sleep does.
const LIGHT: f64 = 10_000.0;

pub fn experiment(options: &Options) -> Result<Experiment> {
    Ok(Experiment {
        measures: vec![Measure::Latency(LIGHT), Measure::custom(at_half_load)],
        ..forwarding::macswap(options)?
    })
}

fn at_half_load(rig: &mut Rig, method: &Method) -> Result<Vec<Reading>> {
    let time = method.trial;
    let half = rig.flat_out(time)?.rate() / 2.0;
    let rate = Some(half.max(LIGHT));
    let trial = rig.trial(Offer { rate, time })?;
    let mut readings = trial.latency("half_load");
    let offered = trial.offered() / 1e6;
    readings.push(Reading::new(
        "half_load.offered",
        "Mpps",
        Better::Neither,
        offered,
    ));
    Ok(readings)
}
