//! `bench suite`.

use std::io::Write;

use anyhow::Result;
use twinpath_cli::bench::Suite;

use super::common;
use crate::wire::suite::{EXPERIMENTS, Options, experiments, method};

pub fn run(out: &mut impl Write, args: Suite) -> Result<()> {
    if args.list {
        for entry in EXPERIMENTS {
            writeln!(out, "{:17} {}", entry.name, entry.title)?;
        }
        return Ok(());
    }
    let experiments = experiments(&Options {
        only: args.only,
        modes: args.mode,
        entries: args.entries,
        peers: !args.no_peers,
        named_ports: !args.common.cables.generator.is_empty(),
        quick: args.common.quick,
    })?;
    let usual = method(args.common.quick);
    common::verdict(&common::run(
        out,
        &args.common,
        usual,
        "suite",
        &experiments,
    )?)
}
