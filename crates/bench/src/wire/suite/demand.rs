//! A function that needs more and more of the CPU, or of the memory.

use anyhow::Result;

use super::{Options, count_of};
use crate::results::Parameter;
use crate::wire::{Experiment, Workload};

pub fn cpu(options: &Options) -> Result<Experiment> {
    let counts = options.either(&[1, 16, 256][..], &[1, 256]);
    Ok(Experiment {
        parameter: count_of("checksums"),
        ..sweep(options, counts, Workload::Cpu)?
    })
}

pub fn memory(options: &Options) -> Result<Experiment> {
    let sizes = options.either(&[16, 8 << 10, 512 << 10][..], &[16, 128 << 10]);
    Ok(Experiment {
        parameter: Some(Parameter {
            name: "array".into(),
            unit: "KiB".into(),
            logarithmic: true,
        }),
        ..sweep(options, sizes, Workload::Memory)?
    })
}

fn sweep(options: &Options, values: &[u32], workload: fn(u32) -> Workload) -> Result<Experiment> {
    let point = |&at| options.point(Some(at), workload(at), Vec::new());
    let points = values.iter().map(point).collect::<Result<_>>()?;
    Ok(options.throughput(points, None))
}
