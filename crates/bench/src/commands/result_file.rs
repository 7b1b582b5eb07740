//! Reads a result file, which may be anybody's.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::functions::Report;
use crate::results::{FORMAT, Outcome, Results, VERSION, plain};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_EXPERIMENTS: usize = 200;
/// Of an experiment.
const MAX_ROWS: usize = 500;
const MAX_METRICS: usize = 100;
const MAX_NOTES: usize = 5000;
/// Of each list of `bench functions`.
const MAX_TIMINGS: usize = 20_000;
const MAX_FIGURE: f64 = 1e15;

/// What tells the kinds of file apart. A tree of the whole JSON could take 80 times its size.
#[derive(Default, Deserialize)]
struct Head {
    format: Option<String>,
    cpu: Option<String>,
    rows: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
struct Version {
    version: u64,
}

impl Results {
    /// Reads a result file of this version or an earlier one, or what `bench functions` printed.
    pub fn load(path: &Path) -> Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            let mut file = File::open(path)?.take(MAX_FILE_BYTES + 1);
            let length = file.read_to_end(&mut bytes)? as u64;
            ensure!(length <= MAX_FILE_BYTES, "it is larger than 16 MiB");
            Self::parse(&twinpath_rules::text::decode(&bytes))
        };
        let name = plain(&path.to_string_lossy());
        read().with_context(|| format!("cannot read results from {name}"))
    }

    pub(crate) fn parse(text: &str) -> Result<Self> {
        ensure!(!text.trim().is_empty(), "it is empty");
        serde_json::from_str::<IgnoredAny>(text).map_err(|error| match error.is_eof() {
            true => anyhow!("it is cut off at line {}", error.line()),
            false => anyhow!("it is not JSON: {error}\nhelp: save results with --json or -o"),
        })?;
        // Read again from the text, so that an error names its line.
        let damaged =
            |error: serde_json::Error| anyhow!("it is damaged: {}", plain(&error.to_string()));
        let head: Head = serde_json::from_str(text).unwrap_or_default();
        let results = if head.format.as_deref() == Some(FORMAT) {
            let version = serde_json::from_str(text).ok();
            let Version { version } = version.context("its version is no whole number")?;
            ensure!(
                version <= VERSION.into(),
                "it has version {version} of the format, and this twinpath reads up to {VERSION}"
            );
            serde_json::from_str(text).map_err(damaged)?
        } else if head.cpu.is_some() && head.rows.is_some() {
            let report: Report = serde_json::from_str(text).map_err(damaged)?;
            ensure!(
                report.longest_list() <= MAX_TIMINGS,
                "it has more than {MAX_TIMINGS} rows"
            );
            report.into_results()
        } else {
            bail!("it is not from `twinpath bench io`, `suite` or `functions`");
        };
        ensure!(
            results.experiments.len() <= MAX_EXPERIMENTS,
            "it has more than {MAX_EXPERIMENTS} experiments"
        );
        let mut names = HashSet::new();
        for outcome in &results.experiments {
            let name = || format!("the experiment {}", plain(&outcome.name));
            ensure!(names.insert(&outcome.name), "{} is there twice", name());
            outcome.check().with_context(name)?;
        }
        Ok(results)
    }
}

impl Outcome {
    fn check(&self) -> Result<()> {
        let notes = self.rows.iter().map(|row| row.notes.len()).sum();
        for (count, most, what) in [
            (self.rows.len(), MAX_ROWS, "rows"),
            (self.metrics.len(), MAX_METRICS, "metrics"),
            (notes, MAX_NOTES, "notes"),
        ] {
            ensure!(count <= most, "it has more than {most} {what}");
        }
        let mut rows = HashSet::new();
        for row in &self.rows {
            let name = plain(&row.contender);
            let is_new = rows.insert((&row.contender, row.at.map(f64::to_bits)));
            ensure!(is_new, "{name} has two rows at one point");
            let mut figures = row.values.values().flatten().chain(&row.at);
            ensure!(
                figures.all(|figure| figure.abs() <= MAX_FIGURE),
                "{name} has a figure beyond {MAX_FIGURE:e}"
            );
        }
        Ok(())
    }
}
