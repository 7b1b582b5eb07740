//! The command line of `twinpath-bench`. Its flags are defined in `twinpath_cli::bench`.

mod common;
mod generate;
mod io;
mod output;
mod report;
mod result_file;
mod serve;
mod suite;

use std::io::{Write, sink, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use twinpath_cli::bench::{self, Demo, Functions, OtherDemo};
use twinpath_cli::print_json;

use crate::harness::PROGRAM;
use crate::{demo, functions};

/// Twinpath's benchmarks and demos, which `twinpath bench` and `twinpath demo` run.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// The program that runs the instances [default: the `twinpath` beside this one]
    #[arg(long, value_name = "FILE")]
    program: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// The same as `twinpath bench`
    #[command(subcommand)]
    Bench(Box<bench::Command>),
    /// The same as `twinpath demo`
    Demo(Demo),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let Args { program, command } = Args::parse();
    if let Some(program) = program {
        PROGRAM.get_or_init(|| program);
    }
    twinpath_cli::exit_code(match command {
        Command::Bench(command) => run(&mut stdout(), *command),
        Command::Demo(Demo { other, seconds }) => match other {
            None => demo::edge(seconds),
            Some(OtherDemo::Upf) => demo::upf(),
        },
    })
}

fn run(out: &mut impl Write, command: bench::Command) -> Result<()> {
    match command {
        bench::Command::Io(args) => io::run(out, args),
        bench::Command::Suite(args) => suite::run(out, args),
        bench::Command::Generate(args) => generate::run(out, args),
        bench::Command::Serve(args) => serve::run(out, args),
        bench::Command::Report(args) => report::report(out, &args),
        bench::Command::Compare(args) => report::compare(out, &args),
        bench::Command::Functions(args) => time_functions(out, args),
    }
}

fn time_functions(out: &mut impl Write, args: Functions) -> Result<()> {
    let options = functions::Options {
        only: args.only,
        entries: args.entries,
        function: args.function,
        quick: args.quick,
        repeats: args.repeats,
    };
    match args.json {
        true => print_json(out, &functions::run(&options, &mut sink())?),
        false => functions::run(&options, out).map(drop),
    }
}
