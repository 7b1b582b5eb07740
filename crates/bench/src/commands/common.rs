//! What every command that runs experiments shares: where, how thoroughly, and the output.

use std::io::{self, Write};
use std::slice;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use twinpath_cli::bench::{Cables, Common};

use super::output::{Output, rescue};
use crate::results::{Advice, Results, page};
use crate::wire::remote::{Secret, Server};
use crate::wire::{self, Experiment, Method, Ports, Testbed};

fn testbed(cables: &Cables) -> Result<Testbed> {
    if cables.generator.is_empty() {
        return Ok(Testbed::Veths);
    }
    let tester = Ports::named(&cables.generator, cables.force)?;
    if let Some((address, file)) = cables.server.zip(cables.secret_file.as_ref()) {
        let server = Server::connect(address, &Secret::load(file)?)?;
        return Ok(Testbed::Remote { tester, server });
    }
    let device = Ports::named(&cables.port, cables.force)?;
    let device = device.with_spare(cables.dpdk_device.clone(), cables.force)?;
    Ok(Testbed::Cabled { tester, device })
}

/// Runs `experiments`, and prints and saves what was measured. Flags override the `usual` method.
/// Follow it with [`verdict`].
pub fn run(
    out: &mut impl Write,
    args: &Common,
    usual: Method,
    command: &str,
    experiments: &[Experiment],
) -> Result<Results> {
    let method = Method {
        repeats: args.repeats.unwrap_or(usual.repeats),
        trial: args.seconds.map_or(usual.trial, Duration::from_secs_f64),
        ..usual
    };
    let file = args.output.as_deref().map(Output::prepare).transpose()?;
    let html = args
        .html
        .as_deref()
        .map(Output::prepare_derived)
        .transpose()?;
    ensure!(
        file.is_none() || file != html,
        "--output and --html name the same file"
    );
    let tables: &mut dyn Write = if args.json { &mut io::sink() } else { out };
    let results = wire::run(
        command,
        experiments,
        &testbed(&args.cables)?,
        &method,
        tables,
    )?;
    let json = serde_json::to_string_pretty(&results)? + "\n";
    let saved = file.map(|file| file.save(&json));
    let drawn = html.map(|html| html.save(&page(slice::from_ref(&results))?));
    let printed = match args.json {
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
