//! What every command that runs experiments shares: where, how thoroughly, and the output.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::slice;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use twinpath_bench::results::{Advice, Results, page};
use twinpath_bench::wire::remote::{Secret, Server};
use twinpath_bench::wire::{self, Bed, Experiment, Method, Ports};

use super::output::{Output, rescue};

#[derive(clap::Args)]
#[group(id = "common")]
pub struct Args {
    /// Take a first look, in under two minutes
    #[arg(long)]
    pub quick: bool,
    /// Measure each contender this often [default: 5, or 2 with --quick; in the suite 3 and 1]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=100))]
    repeats: Option<u32>,
    /// The length of a trial, 0.02 to 60 [default: 1, or 0.2 with --quick; in the suite 0.2 and 0.1]
    #[arg(long, value_name = "N", value_parser = |text: &str| super::within(text, 0.02, 60.0))]
    seconds: Option<f64>,
    /// Print JSON, and no tables
    #[arg(long)]
    json: bool,
    /// Write the JSON to this file too
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write a report with plots to this file, as one HTML page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    cables: Cables,
    /// The command's own method, if it has one.
    #[arg(skip)]
    pub usual: Option<Method>,
}

#[derive(clap::Args)]
struct Cables {
    /// Send from this port, or these two [default: veths in namespaces of its own]
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "far")]
    generator: Vec<String>,
    /// The ports under test, which are cabled to those in the same order
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[arg(group = "far", requires = "generator")]
    port: Vec<String>,
    /// A spare device for DPDK's own driver, cabled to the generator's last port
    #[arg(
        long,
        value_name = "PCI_ADDRESS",
        requires = "port",
        conflicts_with = "server"
    )]
    dpdk_device: Option<String>,
    /// Or the machine under test, which runs `bench serve` there
    #[arg(long, value_name = "ADDRESS:PORT")]
    #[arg(group = "far", requires_all = ["generator", "secret_file"])]
    server: Option<SocketAddr>,
    /// A file with the secret that both machines have
    #[arg(
        long,
        value_name = "FILE",
        requires = "server",
        conflicts_with = "port"
    )]
    secret_file: Option<PathBuf>,
    /// Use even a port that carries the default route
    #[arg(long, requires = "generator")]
    force: bool,
}

impl Cables {
    fn bed(&self) -> Result<Bed> {
        if self.generator.is_empty() {
            return Ok(Bed::Veths);
        }
        let tester = Ports::named(&self.generator, self.force)?;
        if let Some((address, file)) = self.server.zip(self.secret_file.as_ref()) {
            let server = Server::connect(address, &Secret::load(file)?)?;
            return Ok(Bed::Remote { tester, server });
        }
        let device = Ports::named(&self.port, self.force)?;
        let device = device.with_spare(self.dpdk_device.clone(), self.force)?;
        Ok(Bed::Cabled { tester, device })
    }
}

impl Args {
    pub fn names_ports(&self) -> bool {
        !self.cables.generator.is_empty()
    }

    /// Runs `experiments`, and prints and saves what was measured. Follow it with [`verdict`].
    pub fn run(
        &self,
        out: &mut impl Write,
        command: &str,
        experiments: &[Experiment],
    ) -> Result<Results> {
        let usual = self.usual.unwrap_or(match self.quick {
            true => Method::QUICK,
            false => Method::FULL,
        });
        let method = Method {
            repeats: self.repeats.unwrap_or(usual.repeats),
            trial: self.seconds.map_or(usual.trial, Duration::from_secs_f64),
            ..usual
        };
        let file = self.output.as_deref().map(Output::prepare).transpose()?;
        let html = self
            .html
            .as_deref()
            .map(Output::prepare_derived)
            .transpose()?;
        ensure!(
            file.is_none() || file != html,
            "--output and --html name the same file"
        );
        let tables: &mut dyn Write = if self.json { &mut io::sink() } else { out };
        let results = wire::run(command, experiments, &self.cables.bed()?, &method, tables)?;
        let json = serde_json::to_string_pretty(&results)? + "\n";
        let saved = file.map(|file| file.save(&json));
        let drawn = html.map(|html| html.save(&page(slice::from_ref(&results))?));
        let printed = match self.json {
            true => Some(out.write_all(json.as_bytes())),
            false if command == "suite" => {
                let experiments: Vec<_> = results.experiments.iter().collect();
                // Tables that nobody reads any more have cut the run short, which it says.
                let _ = write!(out, "\n{}", Advice::new(&experiments));
                None
            }
            false => None,
        };
        let printed = printed.map(|it| it.context("cannot print the results"));
        let is_kept = [&saved, &printed]
            .iter()
            .any(|it| matches!(it, Some(Ok(()))));
        match [saved, drawn, printed]
            .into_iter()
            .flatten()
            .find_map(Result::err)
        {
            None => Ok(results),
            Some(error) if is_kept => Err(error),
            Some(error) => bail!("{error:#}\nhelp: {}", rescue(&json)),
        }
    }
}

/// Fails if the run was cut short, or a contender failed.
pub fn verdict(results: &Results) -> Result<()> {
    ensure!(
        results.complete,
        "interrupted; the results have what was measured, and nothing is left behind"
    );
    let failures = results.failures();
    let names = failures.map(|(outcome, row)| format!("{} in {}", row.contender, outcome.name));
    let mut names: Vec<_> = names.collect();
    names.sort();
    names.dedup();
    ensure!(names.is_empty(), "these failed: {}", names.join(", "));
    Ok(())
}
