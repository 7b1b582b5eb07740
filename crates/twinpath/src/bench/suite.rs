//! `bench suite`.

use std::io::Write;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use twinpath_bench::wire::suite::{EXPERIMENTS, Mode, Options, experiments, method};

use super::common;

#[derive(clap::Args)]
pub struct Args {
    /// Name the experiments, and run none
    #[arg(long, exclusive = true)]
    list: bool,
    /// Run only these experiments
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<String>,
    /// Run twinpath only in these modes [default: all that apply, or fewer with --quick]
    #[arg(long, value_name = "MODE", value_delimiter = ',', value_parser = modes())]
    mode: Vec<Mode>,
    /// The numbers of rules, sources and sessions to sweep [default: each experiment's own]
    #[arg(long, value_name = "COUNT", value_delimiter = ',')]
    entries: Vec<u32>,
    /// Measure only twinpath
    #[arg(long)]
    no_peers: bool,
    #[command(flatten)]
    common: common::Args,
}

fn modes() -> impl TypedValueParser<Value = Mode> {
    PossibleValuesParser::new(Mode::ALL.map(Mode::word)).try_map(|word| {
        let mut modes = Mode::ALL.into_iter();
        modes.find(|mode| mode.word() == word).ok_or("no such mode")
    })
}

pub fn run(out: &mut impl Write, mut args: Args) -> Result<()> {
    args.common.usual = Some(method(args.common.quick));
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
        named_ports: args.common.names_ports(),
        quick: args.common.quick,
    })?;
    common::verdict(&args.common.run(out, "suite", &experiments)?)
}
