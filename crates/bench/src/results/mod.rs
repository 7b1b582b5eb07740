//! The result file of `bench io` and `bench suite`.
//!
//! The field names are those of the JSON, and are kept. A field may be added, with
//! `#[serde(default)]`; any other change takes a new [`VERSION`], and a reader for the old one.

mod compare;
mod html;
mod placement;
mod plot;
mod text;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::compare::Comparison;
pub use self::html::page;
pub use self::placement::Advice;
pub use self::text::{figure, plain};

/// What the field `format` holds.
pub const FORMAT: &str = "twinpath-bench";
/// The version that this program writes, and the latest that it reads.
pub const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Results {
    pub format: String,
    pub version: u32,
    /// The version of the program that measured.
    pub twinpath: String,
    /// `io` or `suite`.
    pub command: String,
    /// When it began, in seconds since 1970.
    pub started: u64,
    /// False if it was interrupted, and holds only what was measured until then.
    pub complete: bool,
    /// The machine under test.
    pub machine: Machine,
    /// The machine that sent the traffic, if that is another.
    #[serde(default)]
    pub generator: Option<Machine>,
    /// How many repeats were asked for.
    pub repeats: u32,
    /// The length of a trial.
    pub trial_seconds: f64,
    /// What holds for the whole run.
    #[serde(default)]
    pub notes: Vec<Note>,
    /// In the order in which they ran.
    pub experiments: Vec<Outcome>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// The processor's model.
    pub cpu: String,
    /// How many CPUs the benchmark could use.
    pub cpus: usize,
    /// Linux's release.
    pub kernel: String,
    /// The driver of the ports.
    pub driver: String,
    /// The ports' names; none for veths that the benchmark made.
    #[serde(default)]
    pub ports: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// What selects it on the command line.
    pub name: String,
    /// What it does, in a line.
    pub title: String,
    /// What it sweeps, if anything.
    #[serde(default)]
    pub parameter: Option<Parameter>,
    /// The contender that ratios refer to.
    #[serde(default)]
    pub baseline: Option<String>,
    /// Every metric that a row has. The first is the headline.
    pub metrics: Vec<Metric>,
    /// One for each contender at each value of the parameter.
    pub rows: Vec<Row>,
    /// What holds for all rows.
    #[serde(default)]
    pub notes: Vec<Note>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parameter {
    /// Such as `rules`.
    pub name: String,
    /// Empty for a count.
    pub unit: String,
    /// Whether its values suit a logarithmic axis.
    #[serde(default)]
    pub logarithmic: bool,
}

/// Something that is measured.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Metric {
    /// A measure such as `flat_out`, or a detail of one, such as `flat_out.cpu_user`.
    pub name: String,
    /// Such as `Mpps`.
    pub unit: String,
    pub better: Better,
}

/// Which way a metric is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Better {
    /// As with a rate.
    Higher,
    /// As with a cost.
    Lower,
    /// It describes the trial, and has no ratio.
    Neither,
}

/// One contender at one value of the parameter.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// The parameter's value.
    #[serde(default)]
    pub at: Option<f64>,
    pub contender: String,
    /// How it ran, such as `native XDP`; empty if it did not.
    #[serde(default)]
    pub mode: String,
    /// For each metric, the figure of each repeat.
    #[serde(default)]
    pub values: BTreeMap<String, Vec<f64>>,
    /// What a reader of these figures must know.
    #[serde(default)]
    pub notes: Vec<Note>,
}

/// A remark on figures, or on their absence.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub kind: NoteKind,
    /// The metric that it is about, if only one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metric: Option<String>,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NoteKind {
    /// The contender cannot run here.
    Skipped,
    /// It should have run, and did not.
    Failed,
    /// The contender could do more than the figure says.
    GeneratorLimit,
    /// Anything else, and the kinds of later versions.
    #[serde(other)]
    Remark,
}

/// The middle and the ends of a metric's repeats.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Summary {
    /// The figure to quote.
    pub median: f64,
    /// The lowest repeat.
    pub lowest: f64,
    /// The highest repeat.
    pub highest: f64,
    pub repeats: usize,
}

impl Results {
    /// The rows whose contender failed, with their experiments.
    pub fn failures(&self) -> impl Iterator<Item = (&Outcome, &Row)> {
        let rows = self.experiments.iter();
        rows.flat_map(|outcome| outcome.rows.iter().map(move |row| (outcome, row)))
            .filter(|(_, row)| row.notes.iter().any(|note| note.kind == NoteKind::Failed))
    }
}

impl Outcome {
    /// How many times as good as the baseline the row is: above 1 is better, for a cost too.
    ///
    /// It is the median of the ratios within each repeat, whose turns were neighbours in time. A
    /// machine's speed can halve for seconds, and then two medians may fall on either side of that.
    pub fn ratio(&self, row: &Row, metric: &Metric) -> Option<f64> {
        let own = row.values.get(&metric.name)?;
        let baseline = self.baseline_of(row)?.values.get(&metric.name)?;
        let (above, below) = match metric.better {
            Better::Higher => (own, baseline),
            Better::Lower => (baseline, own),
            Better::Neither => return None,
        };
        let ratio = match above.len() == below.len() {
            true => {
                let ratios = above.iter().zip(below).map(|(a, b)| a / b);
                Summary::of(ratios.filter(|it| !it.is_nan()).collect())?.median
            }
            // Nothing says which repeat is missing.
            false => Summary::of(above.clone())?.median / Summary::of(below.clone())?.median,
        };
        ratio.is_finite().then_some(ratio)
    }

    /// Takes in the metrics and rows of `more`. A row that it has already gains their repeats.
    pub fn absorb(&mut self, more: Self) {
        for metric in more.metrics {
            if !self.metrics.contains(&metric) {
                self.metrics.push(metric);
            }
        }
        for row in more.rows {
            let mut own = self.rows.iter_mut();
            match own.find(|own| own.at == row.at && own.contender == row.contender) {
                None => self.rows.push(row),
                Some(own) => {
                    for (metric, repeats) in row.values {
                        own.values.entry(metric).or_default().extend(repeats);
                    }
                    row.notes.into_iter().for_each(|note| own.note(note));
                }
            }
        }
    }

    /// The baseline's row at the same value of the parameter.
    pub fn baseline_of(&self, row: &Row) -> Option<&Row> {
        let name = self.baseline.as_ref()?;
        let mut rows = self.rows.iter();
        rows.find(|other| other.at == row.at && other.contender == *name)
    }
}

impl Row {
    /// `None` if it has no such figures.
    pub fn summary(&self, metric: &str) -> Option<Summary> {
        Summary::of(self.values.get(metric)?.clone())
    }

    /// Whether the figures of `metric` are only a lower bound.
    pub fn is_generator_limited(&self, metric: &str) -> bool {
        self.notes.iter().any(|note| {
            note.kind == NoteKind::GeneratorLimit && note.metric.as_deref() == Some(metric)
        })
    }

    /// Adds a note, unless it has the same already.
    pub fn note(&mut self, note: Note) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}

impl Metric {
    pub fn new(name: impl Into<String>, unit: &str, better: Better) -> Self {
        Self {
            name: name.into(),
            unit: unit.into(),
            better,
        }
    }
}

impl Note {
    /// A note on all metrics.
    pub fn new(kind: NoteKind, text: impl Into<String>) -> Self {
        Self {
            kind,
            metric: None,
            text: text.into(),
        }
    }

    /// A [`NoteKind::Remark`].
    pub fn remark(text: impl Into<String>) -> Self {
        Self::new(NoteKind::Remark, text)
    }
}

impl Summary {
    fn of(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        let (lowest, highest) = (*values.first()?, *values.last()?);
        Some(Self {
            median: (values[values.len() / 2] + values[(values.len() - 1) / 2]) / 2.0,
            lowest,
            highest,
            repeats: values.len(),
        })
    }

    /// Whether every repeat is better than all of `other`'s. One repeat has no spread to go beyond.
    fn beats(&self, other: &Self, better: Better) -> bool {
        self.repeats.min(other.repeats) > 1
            && match better {
                Better::Higher => self.lowest > other.highest,
                Better::Lower => self.highest < other.lowest,
                Better::Neither => false,
            }
    }

    /// Half the distance between the ends, as a percentage of the median.
    pub fn spread_percent(&self) -> f64 {
        match self.median {
            0.0 => 0.0,
            median => 50.0 * (self.highest - self.lowest) / median.abs(),
        }
    }
}

/// What [`Machine::cpu`] is here. On arm64, Linux names no model.
pub(crate) fn cpu_model() -> procfs::ProcResult<String> {
    let cpus = <procfs::CpuInfo as procfs::Current>::current()?;
    Ok(cpus.model_name(0).unwrap_or(std::env::consts::ARCH).into())
}

#[cfg(test)]
mod tests {
    use anyhow::Result;

    use super::*;

    const SAMPLE: &str = include_str!("version1.json");

    #[test]
    fn a_ratio_is_taken_within_each_repeat() -> Result<()> {
        let mut outcome = Results::parse(SAMPLE)?.experiments.remove(0);
        let mut ratio = |own: &[f64], baseline: &[f64]| {
            let metric = &outcome.metrics[0];
            for (row, values) in outcome.rows.iter_mut().zip([own, baseline]) {
                row.values.insert(metric.name.clone(), values.into());
            }
            outcome.ratio(&outcome.rows[0], metric)
        };
        // The machine slows down between the two turns of the second repeat.
        assert_eq!(ratio(&[6.0, 6.0, 3.0], &[4.0, 2.0, 2.0]), Some(1.5));
        assert_eq!(ratio(&[6.0, 6.0], &[4.0, 2.0, 2.0]), Some(3.0));
        assert_eq!(ratio(&[0.0, 1.0, 1.0], &[0.0, 2.0, 2.0]), Some(0.5));
        assert_eq!(ratio(&[1.0], &[0.0]), None);
        Ok(())
    }

    #[test]
    fn version_1_opens_and_prints() -> Result<()> {
        let results = Results::parse(SAMPLE)?;
        let outcome = &results.experiments[0];
        let ratios = |metric| -> Vec<_> {
            let rows = outcome.rows.iter();
            rows.map(|row| outcome.ratio(row, &outcome.metrics[metric]))
                .collect()
        };
        assert_eq!(ratios(0), [Some(3.0 / 1.9), Some(1.0), None]);
        assert_eq!(ratios(1), [Some(2.0), Some(1.0), None]);

        let text = results.to_string();
        for part in [
            "1,000  ours",
            ">3.00 ±17%  1.58x",
            "absent: skipped: it is not installed",
            "the generator was the limit",
        ] {
            assert!(text.contains(part), "{part:?} is not in\n{text}");
        }
        assert_eq!(Results::parse(&serde_json::to_string(&results)?)?, results);
        Ok(())
    }
}
