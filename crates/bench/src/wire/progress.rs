//! How far a run has come, on standard error: a bar on a terminal, and elsewhere a line now and then.

use std::cell::Cell;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{Experiment, Measure, Method, Point};

const BETWEEN_LINES: Duration = Duration::from_secs(20);
/// To make the cables and start a contender.
const START_SECONDS: f64 = 0.5;
/// As much of the plan is taken to have gone as planned, so that the first turns do not sway it.
const TRUSTED_SECONDS: f64 = 5.0;

/// Counts in planned seconds, as turns differ much in length.
pub(super) struct Progress {
    bar: ProgressBar,
    started: Instant,
    next_line: Cell<Instant>,
    done: Cell<f64>,
    left: Cell<f64>,
}

/// What one turn at `point` should take; for a function's cost, all of the point.
pub(super) fn planned(experiment: &Experiment, point: &Point, method: &Method) -> f64 {
    let trial = method.trial.as_secs_f64();
    if let Some(cost) = experiment.cost {
        return cost.planned(point.at.unwrap_or(0.0), trial * f64::from(method.repeats));
    }
    let trials = experiment.measures.iter().map(|measure| match measure {
        Measure::Rfc2544 | Measure::ZeroLoss => method.steps.min(7),
        _ => 1,
    });
    START_SECONDS + trial * f64::from(trials.sum::<u32>())
}

impl Progress {
    pub fn new(experiments: &[Experiment], method: &Method) -> Result<Self> {
        let mut total = 0.0;
        for experiment in experiments {
            for point in &experiment.points {
                let turns = point.contenders.len() as f64 * f64::from(method.repeats);
                let least = f64::from(experiment.cost.is_some());
                total += turns.max(least) * planned(experiment, point, method);
            }
        }
        let bar = ProgressBar::new(100)
            .with_style(ProgressStyle::with_template("{bar:24} {wide_msg}")?)
            .with_finish(ProgressFinish::AndClear);
        Ok(Self {
            bar,
            started: Instant::now(),
            next_line: Instant::now().into(),
            done: 0.0.into(),
            left: total.into(),
        })
    }

    /// Shows what runs next.
    pub fn begin(&self, what: &str) {
        let (done, left) = (self.done.get(), self.left.get());
        let percent = (100.0 * done / (done + left)) as u64;
        let time = time_left(self.started.elapsed().as_secs_f64(), done, left);
        let text = format!("{percent}%, {time} left: {what}");
        if self.bar.is_hidden() && Instant::now() >= self.next_line.get() {
            let _ = writeln!(io::stderr(), "{text}");
            self.next_line.set(Instant::now() + BETWEEN_LINES);
        }
        self.bar.set_position(percent);
        self.bar.set_message(text);
    }

    /// Strikes `planned` seconds off. A turn that was left out says nothing of the pace.
    pub fn end(&self, planned: f64, ran: bool) {
        self.left.set((self.left.get() - planned).max(0.0));
        if ran {
            self.done.set(self.done.get() + planned);
        }
    }

    /// Hides the bar while `print` runs.
    pub fn suspend<T>(&self, print: impl FnOnce() -> T) -> T {
        self.bar.suspend(print)
    }
}

fn time_left(elapsed: f64, done: f64, left: f64) -> String {
    let pace = (elapsed + TRUSTED_SECONDS) / (done + TRUSTED_SECONDS);
    let seconds = (left * pace).ceil() as u64;
    match (seconds + 30) / 60 {
        ..2 => format!("about {seconds} s"),
        minutes @ ..60 => format!("about {minutes} min"),
        minutes => format!("about {} h {} min", minutes / 60, minutes % 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_follows_the_pace_so_far() {
        assert_eq!(time_left(0.0, 0.0, 80.0), "about 80 s");
        assert_eq!(time_left(195.0, 95.0, 300.0), "about 10 min");
        assert_eq!(time_left(45.0, 95.0, 9000.0), "about 1 h 15 min");
    }
}
