//! `bench generate`.

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use twinpath_cli::bench::Generate;
use twinpath_cli::print_json;

use crate::wire::{Fate, Offer, Ports, Stream, Tunnel, generate};

fn streams(args: &Generate) -> Result<Vec<Stream>> {
    let (dropped, local) = (u32::from(args.drop), u32::from(args.local));
    ensure!(dropped + local <= 100, "--drop and --local exceed 100%");
    ensure!(args.size.len() <= 64, "give up to 64 sizes");
    let tunnel = args.gtpu.map(|destination| Tunnel {
        source: args.gtpu_source,
        destination,
        teid: args.teid,
        qfi: 1,
    });
    let passing = Stream {
        weight: 100 - dropped - local,
        flows: args.flows,
        source: args.source,
        destination: args.destination,
        tunnel,
        ..Stream::new(Fate::Pass)
    };
    let kinds = [
        Stream {
            fate: Fate::Drop,
            weight: dropped,
            source: args.drop_source,
            ..passing.clone()
        },
        Stream {
            fate: Fate::Local,
            weight: local,
            destination: args.local_destination,
            tunnel: None,
            ..passing.clone()
        },
        passing,
    ];
    let least = [tunnel.map_or(64, |_| 108)];
    let sizes = match args.size.is_empty() {
        true => &least[..],
        false => &args.size,
    };
    let of_size = |&size| kinds.clone().map(|kind| Stream { size, ..kind });
    Ok(sizes.iter().flat_map(of_size).collect())
}

pub fn run(out: &mut impl Write, args: Generate) -> Result<()> {
    let streams = streams(&args)?;
    let target = match args.to {
        Some(station) => Some((Ports::named(&args.port, args.force)?, station)),
        None => None,
    };
    let offer = Offer {
        rate: args.rate,
        time: Duration::from_secs_f64(args.seconds),
    };
    let report = generate::run(target, &streams, offer)?;
    match args.json {
        true => print_json(out, &report),
        false => Ok(write!(out, "{report}")?),
    }
}
