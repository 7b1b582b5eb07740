//! Two result files side by side. The field names are those of the JSON, and are kept.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;
use twinpath_cli::table::Table;

use super::text::{clipped, figure, is_shown, plain};
use super::{Better, Metric, Outcome, Results, Row, Summary};

/// What `bench compare` prints.
#[derive(Debug, Serialize)]
pub struct Comparison {
    a: String,
    b: String,
    differences: Vec<Difference>,
    experiments: Vec<Shared>,
    only_in_a: Vec<Lone>,
    only_in_b: Vec<Lone>,
}

/// In the machines, the methods or the modes.
#[derive(Debug, PartialEq, Serialize)]
struct Difference {
    what: String,
    a: String,
    b: String,
}

/// An experiment that both files have.
#[derive(Debug, Serialize)]
struct Shared {
    name: String,
    figures: Vec<Pair>,
}

#[derive(Debug, Serialize)]
struct Pair {
    at: Option<f64>,
    contender: String,
    metric: String,
    unit: String,
    a: Side,
    b: Side,
    /// B's median over A's.
    ratio: Option<f64>,
    verdict: Verdict,
    /// How a table names its point, if a table has room for it.
    #[serde(skip)]
    shown_at: Option<String>,
}

#[derive(Debug, Serialize)]
struct Side {
    #[serde(flatten)]
    summary: Summary,
    generator_limited: bool,
}

/// How B stands to A.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Better,
    Worse,
    /// Beyond the spread, in a metric that has no better way.
    Differs,
    WithinSpread,
    OneRepeat,
    GeneratorLimited,
}

/// An experiment, or a row or a metric of one, that the other file has no figures for.
#[derive(Debug, Default, Serialize)]
struct Lone {
    experiment: String,
    contender: Option<String>,
    at: Option<f64>,
    metric: Option<String>,
}

impl Comparison {
    /// Each comes with its file's name.
    pub fn new((a_name, a): (&str, &Results), (b_name, b): (&str, &Results)) -> Self {
        let mut comparison = Self {
            a: a_name.into(),
            b: b_name.into(),
            differences: Vec::new(),
            experiments: Vec::new(),
            only_in_a: lone(a, b),
            only_in_b: lone(b, a),
        };
        for ((what, a), (_, b)) in a.facts().into_iter().zip(b.facts()) {
            comparison.differ(what.into(), &a, &b);
        }
        let notes = |it: &Results| {
            it.notes
                .iter()
                .map(|it| &it.text[..])
                .collect::<Vec<_>>()
                .join("; ")
        };
        comparison.differ("notes".into(), &notes(a), &notes(b));
        let complete = |it: &Results| if it.complete { "yes" } else { "cut short" };
        comparison.differ("complete".into(), complete(a), complete(b));
        for ours in &a.experiments {
            if let Some(theirs) = b.experiment(&ours.name) {
                comparison.add(ours, theirs);
            }
        }
        comparison
    }

    fn differ(&mut self, what: String, a: &str, b: &str) {
        if a != b && self.differences.iter().all(|known| known.what != what) {
            let (a, b) = (a.into(), b.into());
            self.differences.push(Difference { what, a, b });
        }
    }

    fn add(&mut self, a: &Outcome, b: &Outcome) {
        self.differ(a.name.clone(), &a.title, &b.title);
        let metrics: Vec<_> = a
            .metrics
            .iter()
            .filter(|it| b.metrics.contains(it))
            .collect();
        let mut figures = Vec::new();
        for ours in measured(a) {
            if let Some(theirs) = counterpart(b, ours) {
                self.differ(
                    format!("{}: {}", a.name, ours.contender),
                    &ours.mode,
                    &theirs.mode,
                );
                figures.extend(metrics.iter().filter_map(|it| Pair::new(it, ours, theirs)));
            }
        }
        let name = a.name.clone();
        self.experiments.push(Shared { name, figures });
    }
}

impl Results {
    fn experiment(&self, name: &str) -> Option<&Outcome> {
        self.experiments.iter().find(|outcome| outcome.name == name)
    }
}

fn measured(outcome: &Outcome) -> impl Iterator<Item = &Row> {
    outcome.rows.iter().filter(|row| !row.values.is_empty())
}

fn counterpart<'a>(outcome: &'a Outcome, row: &Row) -> Option<&'a Row> {
    measured(outcome).find(|it| it.at == row.at && it.contender == row.contender)
}

fn lone(own: &Results, other: &Results) -> Vec<Lone> {
    let mut all = Vec::new();
    for ours in &own.experiments {
        let whole = || Lone {
            experiment: ours.name.clone(),
            ..Lone::default()
        };
        let Some(theirs) = other.experiment(&ours.name) else {
            all.push(whole());
            continue;
        };
        let rows = measured(ours).filter(|row| counterpart(theirs, row).is_none());
        all.extend(rows.map(|row| Lone {
            contender: Some(row.contender.clone()),
            at: row.at,
            ..whole()
        }));
        let metrics = ours
            .metrics
            .iter()
            .filter(|it| !theirs.metrics.contains(it));
        all.extend(metrics.map(|metric| Lone {
            metric: Some(metric.name.clone()),
            ..whole()
        }));
    }
    all
}

impl Pair {
    fn new(metric: &Metric, ours: &Row, theirs: &Row) -> Option<Self> {
        let side = |row: &Row| {
            Some(Side {
                summary: row.summary(&metric.name)?,
                generator_limited: row.is_generator_limited(&metric.name),
            })
        };
        let (a, b) = (side(ours)?, side(theirs)?);
        let rose = b.summary.median > a.summary.median;
        let (lower, higher) = if rose { (&a, &b) } else { (&b, &a) };
        let verdict = match metric.better {
            // The lower figure is then only a bound.
            _ if lower.generator_limited => Verdict::GeneratorLimited,
            _ if a.summary.repeats.min(b.summary.repeats) < 2 => Verdict::OneRepeat,
            _ if !higher.summary.beats(&lower.summary, Better::Higher) => Verdict::WithinSpread,
            Better::Neither => Verdict::Differs,
            better if rose == (better == Better::Higher) => Verdict::Better,
            _ => Verdict::Worse,
        };
        Some(Self {
            at: ours.at,
            contender: ours.contender.clone(),
            metric: metric.name.clone(),
            unit: metric.unit.clone(),
            ratio: Some(b.summary.median / a.summary.median).filter(|it| it.is_finite()),
            a,
            b,
            verdict,
            shown_at: is_shown(metric).then(|| ours.at_text()),
        })
    }
}

impl Display for Side {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let bound = if self.generator_limited { ">" } else { "" };
        write!(f, "{bound}{}", figure(self.summary.median))?;
        self.summary
            .spread()
            .map_or(Ok(()), |it| write!(f, " {it:>5}"))
    }
}

impl Display for Verdict {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Better => "better",
            Self::Worse => "WORSE",
            Self::Differs => "different",
            Self::WithinSpread => "within the spread",
            Self::OneRepeat => "unknown: one repeat",
            Self::GeneratorLimited => "unknown: the generator was the limit",
        })
    }
}

impl Display for Lone {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(&plain(&self.experiment))?;
        for part in self.contender.iter().chain(&self.metric) {
            write!(f, ": {}", plain(part))?;
        }
        self.at.map_or(Ok(()), |at| write!(f, " at {at}"))
    }
}

impl Display for Shared {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let is_sweep = self.figures.iter().any(|pair| pair.at.is_some());
        let at = if is_sweep { ">at" } else { "" };
        let mut table = Table::new([
            at,
            "contender",
            "metric",
            ">A",
            ">B",
            "unit",
            ">B/A",
            "B is",
        ]);
        for pair in &self.figures {
            let Some(at) = &pair.shown_at else { continue };
            let [contender, metric, unit] =
                [&pair.contender, &pair.metric, &pair.unit].map(|it| clipped(it, 60));
            let ratio = pair.ratio.map_or("-".into(), |ratio| format!("{ratio:.2}"));
            table.row([
                at,
                &contender,
                &metric,
                &pair.a,
                &pair.b,
                &unit,
                &ratio,
                &pair.verdict,
            ]);
        }
        write!(f, "{}\n{table}", plain(&self.name))
    }
}

impl Display for Comparison {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "A is {}\nB is {}", plain(&self.a), plain(&self.b))?;
        if !self.differences.is_empty() {
            writeln!(f, "\nWhat differs")?;
        }
        for Difference { what, a, b } in &self.differences {
            let [a, b] = [a, b].map(|it| if it.is_empty() { "-".into() } else { plain(it) });
            writeln!(f, "  {}\n    A: {a}\n    B: {b}", plain(what))?;
        }
        let shared = || self.experiments.iter().filter(|it| !it.figures.is_empty());
        shared().try_for_each(|experiment| write!(f, "\n{experiment}"))?;
        if shared().next().is_none() {
            writeln!(f, "\nThe files have no figure in common.")?;
        }
        for (name, lone) in [("A", &self.only_in_a), ("B", &self.only_in_b)] {
            if !lone.is_empty() {
                writeln!(f, "\nOnly in {name}")?;
            }
            lone.iter().try_for_each(|it| writeln!(f, "  {it}"))?;
        }
        Ok(())
    }
}
