//! `bench report` and `bench compare`, which read result files.

use std::collections::HashSet;
use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use twinpath_cli::bench::{Compare, Report};
use twinpath_cli::print_json;

use super::output::Output;
use crate::results::{Advice, Comparison, Results, page};

pub fn report(out: &mut impl Write, args: &Report) -> Result<()> {
    let runs = args.files.iter().map(|file| Results::load(file));
    let runs = runs.collect::<Result<Vec<_>>>()?;
    if let Some(name) = &args.metric {
        let experiments = runs.iter().flat_map(|results| &results.experiments);
        let mut metrics = experiments.flat_map(|outcome| &outcome.metrics);
        ensure!(
            metrics.any(|it| it.name == *name),
            "no experiment has the metric {name:?}"
        );
    }
    if let Some(folder) = &args.plots {
        let made = fs::create_dir_all(folder);
        made.with_context(|| format!("cannot make the folder {}", folder.display()))?;
    }
    if let Some(path) = &args.html {
        Output::prepare_derived(path)?.save(&page(&runs)?)?;
    }
    if let Some(folder) = &args.plots {
        plots(&runs, args.metric.as_deref(), folder)?;
    }
    if args.html.is_none() && args.plots.is_none() {
        for results in &runs {
            writeln!(out, "{results}")?;
        }
        let machines = Advice::for_each_machine(&runs);
        for (machine, advice) in &machines {
            if machines.len() > 1 {
                writeln!(out, "\n{machine}")?;
            }
            write!(out, "{advice}")?;
        }
    }
    Ok(())
}

fn plots(runs: &[Results], metric: Option<&str>, folder: &Path) -> Result<()> {
    let mut taken = HashSet::new();
    for outcome in runs.iter().flat_map(|results| &results.experiments) {
        let chosen = outcome
            .metrics
            .iter()
            .find(|it| Some(&it.name[..]) == metric);
        let plot = chosen
            .or(outcome.metrics.first())
            .map(|it| outcome.plot(it));
        let Some(svg) = plot.transpose()?.flatten() else {
            continue;
        };
        // The name comes from a file, and must not lead out of the folder.
        let safe = |c: char| {
            if c.is_ascii_alphanumeric() || c == '-' {
                c
            } else {
                '_'
            }
        };
        let stem: String = outcome.name.chars().take(64).map(safe).collect();
        let mut name = format!("{stem}.svg");
        for number in 2.. {
            if taken.insert(name.clone()) {
                break;
            }
            name = format!("{stem}-{number}.svg");
        }
        Output::prepare_derived(&folder.join(name))?.save(&svg)?;
    }
    Ok(())
}

pub fn compare(out: &mut impl Write, args: &Compare) -> Result<()> {
    let (a, b) = (Results::load(&args.a)?, Results::load(&args.b)?);
    let [a_name, b_name] = [&args.a, &args.b].map(|path| path.to_string_lossy());
    let comparison = Comparison::new((&a_name, &a), (&b_name, &b));
    match args.json {
        true => print_json(out, &comparison),
        false => Ok(write!(out, "{comparison}")?),
    }
}
