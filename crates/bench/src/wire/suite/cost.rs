//! What the functions cost with no interface in the way, which a wire rate may hide.

use anyhow::{Result, ensure};

use super::Options;
use crate::functions::{Cost, MAX_ENTRIES};
use crate::wire::{Experiment, Point};

const SWEEP: &[u32] = &[1, 1000, 10_000, 100_000, 1_000_000];

pub fn of(cost: Cost, options: &Options) -> Result<Experiment> {
    let sizes = match cost {
        Cost::Firewall | Cost::Balancer => options.sizes(SWEEP, &[1000, 100_000]),
        Cost::Nat => options.sizes(SWEEP, &[100_000]),
        Cost::Uplink | Cost::Downlink => options.sizes(&[1, 8000, 1_000_000], &[8000]),
        Cost::BlockList => options.sizes(&[1000, 100_000, 1_000_000], &[100_000]),
        Cost::Cores => options.sizes(&[8000, 1_000_000], &[8000]),
    };
    let fits = |&size: &u32| (1..=MAX_ENTRIES).contains(&(size as usize));
    ensure!(
        sizes.iter().all(fits),
        "a table has 1 to {MAX_ENTRIES} entries"
    );
    let point = |&entries: &u32| Point {
        at: Some(entries.into()),
        ..Point::default()
    };
    let empty = cost.empty();
    Ok(Experiment {
        name: empty.name,
        title: empty.title,
        parameter: empty.parameter,
        baseline: empty.baseline,
        notes: empty.notes,
        points: sizes.iter().map(point).collect(),
        cost: Some(cost),
        ..Experiment::default()
    })
}
