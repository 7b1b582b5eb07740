//! Experiments, and the order in which their contenders take turns.

use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::contender::Setup;
use super::measure::Measure;
use super::progress::{Progress, planned};
use super::rig::Rig;
use super::stream::Stream;
use super::testbed::{Layout, Testbed, require_root};
use crate::functions::Cost;
use crate::harness::Skipped;
use crate::harness::interrupt::{Interrupt, Interrupted};
use crate::results::{FORMAT, Metric, Note, NoteKind, Outcome, Parameter, Results, Row, VERSION};

/// Contenders under the same traffic, at each value of a parameter.
#[derive(Clone, Debug, Default)]
pub struct Experiment {
    /// What selects it on the command line.
    pub name: String,
    /// What it does, in a line.
    pub title: String,
    /// What differs between its points, if there are several.
    pub parameter: Option<Parameter>,
    /// The name of the contender that ratios refer to.
    pub baseline: Option<String>,
    /// What is found out in each turn. The first gives the headline.
    pub measures: Vec<Measure>,
    /// Works out further figures from those of all contenders.
    pub conclude: Option<fn(&mut Outcome)>,
    /// At least one.
    pub points: Vec<Point>,
    /// What a reader of its figures must know.
    pub notes: Vec<Note>,
    /// If set, it times functions with no interface in the way, and its points are table sizes.
    pub cost: Option<Cost>,
}

/// One value of an experiment's parameter.
#[derive(Clone, Debug, Default)]
pub struct Point {
    /// That value.
    pub at: Option<f64>,
    /// What the generator sends.
    pub streams: Vec<Stream>,
    /// Each has the same name at every point.
    pub contenders: Vec<Contender>,
}

#[derive(Clone, Debug)]
pub struct Contender {
    pub name: String,
    pub setup: Setup,
    pub layout: Layout,
}

/// How thoroughly to measure.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Method {
    /// How many turns each contender has at each point.
    pub repeats: u32,
    /// The length of a trial.
    pub trial: Duration,
    /// The most trials of a search.
    pub steps: u32,
}

impl Method {
    /// For figures to quote.
    pub const FULL: Self = Self {
        repeats: 5,
        trial: Duration::from_secs(1),
        steps: 10,
    };
    /// For a first look.
    pub const QUICK: Self = Self {
        repeats: 2,
        trial: Duration::from_millis(200),
        steps: 6,
    };
}

/// Runs `experiments` for the command `bench COMMAND`, and prints each one's table to `out` when it
/// is over. A contender that fails gets a note, and the others go on. After Ctrl-C the results have
/// what was measured, and are not `complete`.
///
/// Call it before starting any thread, as it blocks signals.
pub fn run(
    command: &str,
    experiments: &[Experiment],
    testbed: &Testbed,
    method: &Method,
    out: &mut dyn Write,
) -> Result<Results> {
    require_root()?;
    let interrupt = Interrupt::catch()?;
    let (machine, generator) = testbed.machines()?;
    let mut results = Results {
        format: FORMAT.into(),
        version: VERSION,
        twinpath: env!("CARGO_PKG_VERSION").into(),
        command: command.into(),
        started: SystemTime::UNIX_EPOCH.elapsed()?.as_secs(),
        complete: true,
        notes: Vec::new(),
        machine,
        generator,
        repeats: method.repeats,
        trial_seconds: method.trial.as_secs_f64(),
        experiments: Vec::new(),
    };
    if results.machine.driver == "veth" {
        let text = "a veth copies every packet, and costs far more than a NIC with zero-copy";
        results.notes.push(Note::remark(text));
    }
    if cfg!(debug_assertions) {
        results.notes.push(Note::remark("this is a debug build"));
    }
    write!(out, "{}", results.heading())?;

    let progress = Progress::new(experiments, method)?;
    let runner = Runner {
        testbed,
        method,
        interrupt,
        progress,
    };
    for experiment in experiments {
        let mut outcome = Outcome {
            name: experiment.name.clone(),
            title: experiment.title.clone(),
            parameter: experiment.parameter.clone(),
            baseline: experiment.baseline.clone(),
            metrics: Vec::new(),
            rows: Vec::new(),
            notes: experiment.notes.clone(),
        };
        let mut points = experiment.points.iter();
        results.complete = points.all(|point| runner.point(experiment, point, &mut outcome));
        if let Some(conclude) = experiment.conclude {
            conclude(&mut outcome);
        }
        // The figures are worth keeping even if nobody reads the tables any more.
        let printed = runner.progress.suspend(|| write!(out, "\n{outcome}"));
        results.complete &= printed.is_ok();
        results.experiments.push(outcome);
        if !results.complete {
            break;
        }
    }
    Ok(results)
}

struct Runner<'a> {
    testbed: &'a Testbed,
    method: &'a Method,
    interrupt: Interrupt,
    progress: Progress,
}

impl Runner<'_> {
    /// Every contender has a turn before any has its next, so that a machine whose speed drifts
    /// treats all alike. Gives false if it was interrupted.
    fn point(&self, experiment: &Experiment, point: &Point, outcome: &mut Outcome) -> bool {
        let planned = planned(experiment, point, self.method);
        if let Some(cost) = experiment.cost {
            let entries = point.at.unwrap_or_default();
            self.progress
                .begin(&format!("{} at {entries}", outcome.name));
            let finished = self.cost(cost, entries, outcome);
            self.progress.end(planned, true);
            return finished;
        }
        let first = outcome.rows.len();
        outcome.rows.extend(point.contenders.iter().map(|it| Row {
            at: point.at,
            contender: it.name.clone(),
            ..Row::default()
        }));
        let is_out = |note: &Note| matches!(note.kind, NoteKind::Skipped | NoteKind::Failed);
        for _ in 0..self.method.repeats {
            for (contender, row) in point.contenders.iter().zip(&mut outcome.rows[first..]) {
                let at = point.at.map(|at| format!(" at {at}")).unwrap_or_default();
                let message = format!("{}{at}: {}", experiment.name, contender.name);
                self.progress.begin(&message);
                if !row.notes.iter().any(is_out) {
                    match self.turn(experiment, point, contender, row, &mut outcome.metrics) {
                        Ok(()) => {}
                        Err(error) if error.is::<Interrupted>() => return false,
                        Err(error) if error.is::<Skipped>() => {
                            row.note(Note::new(NoteKind::Skipped, format!("{error:#}")));
                        }
                        Err(error) => row.note(Note::new(NoteKind::Failed, format!("{error:#}"))),
                    }
                }
                self.progress.end(planned, !row.notes.iter().any(is_out));
            }
        }
        true
    }

    /// On the machine under test. Gives false if it was interrupted.
    fn cost(&self, cost: Cost, entries: f64, outcome: &mut Outcome) -> bool {
        let (size, method, interrupt) = (entries as usize, self.method, &self.interrupt);
        let measured = interrupt.check().and_then(|()| match self.testbed {
            Testbed::Remote { server, .. } => server.cost(cost, size, method, interrupt),
            _ => cost.measure(size, (method.repeats, method.trial), interrupt),
        });
        let (kind, error) = match measured {
            Ok(point) => {
                outcome.absorb(point);
                return true;
            }
            Err(error) if error.is::<Interrupted>() => return false,
            Err(error) if error.is::<Skipped>() => (NoteKind::Skipped, error),
            Err(error) => (NoteKind::Failed, error),
        };
        outcome.rows.push(Row {
            at: outcome.parameter.as_ref().map(|_| entries),
            contender: "both engines".into(),
            notes: vec![Note::new(kind, format!("{error:#}"))],
            ..Row::default()
        });
        true
    }

    fn turn(
        &self,
        experiment: &Experiment,
        point: &Point,
        contender: &Contender,
        row: &mut Row,
        metrics: &mut Vec<Metric>,
    ) -> Result<()> {
        self.interrupt.check()?;
        let mut rig = Rig::new(self.testbed, contender, &point.streams, &self.interrupt)?;
        rig.at = point.at;
        row.mode.clone_from(&rig.started.mode);
        for note in &rig.started.notes {
            row.note(Note::remark(note));
        }
        rig.warm_up((self.method.trial / 2).min(Duration::from_millis(250)))?;
        let mut flat_out = None;
        for measure in &experiment.measures {
            let readings = measure.take(&mut rig, self.method, &mut flat_out)?;
            for reading in readings.into_iter().filter(|it| it.value.is_finite()) {
                let name = &reading.metric.name;
                let repeats = row.values.entry(name.clone()).or_default();
                repeats.push(reading.value);
                if reading.generator_limited {
                    row.note(Note {
                        metric: Some(name.clone()),
                        ..Note::new(NoteKind::GeneratorLimit, "the generator was the limit")
                    });
                }
                if !metrics.contains(&reading.metric) {
                    metrics.push(reading.metric);
                }
            }
        }
        let Some(flat_out) = flat_out else {
            return Ok(());
        };
        let ring = contender.setup.ring();
        if ring.is_some_and(|ring| f64::from(ring) > 0.1 * flat_out.delivered) {
            row.note(Note::remark(
                "over a tenth of flat_out may have waited in the ring until the trial was over; \
                 give more --seconds",
            ));
        }
        if flat_out.tally.disturbed > 0.1 {
            row.note(Note::remark(
                "other programs took CPU time from the benchmark",
            ));
        }
        Ok(())
    }
}
