//! The commands of `bench` that move packets over interfaces, and that read their results.

mod common;
mod generate;
mod io;
mod output;
mod report;
mod serve;
mod suite;

use std::io::Write;

use anyhow::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Measure receiving, sending and forwarding over AF_XDP, beside DPDK and XDP
    Io(io::Args),
    /// Repeat the published experiments in every mode, beside other data planes
    Suite(suite::Args),
    /// Send traffic, and count the loss, reordering and latency of what comes back
    Generate(generate::Args),
    /// Be the machine under test, for a benchmark that another machine drives
    Serve(serve::Args),
    /// Show result files as tables, as one HTML page, or as plots; needs no root
    Report(report::Report),
    /// Set two result files side by side; needs no root
    Compare(report::Compare),
}

pub fn run(out: &mut impl Write, command: Command) -> Result<()> {
    match command {
        Command::Io(args) => io::run(out, args),
        Command::Suite(args) => suite::run(out, args),
        Command::Generate(args) => generate::run(out, args),
        Command::Serve(args) => serve::run(out, args),
        Command::Report(args) => report::report(out, &args),
        Command::Compare(args) => report::compare(out, &args),
    }
}

/// A number within `least..=most`, which may have a fraction.
fn within(text: &str, least: f64, most: f64) -> Result<f64, String> {
    let number = text.parse().ok().filter(|it| (least..=most).contains(it));
    number.ok_or_else(|| format!("write a number from {least} to {most}"))
}
