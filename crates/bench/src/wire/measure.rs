//! What is found out about a contender, and how.

use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use hdrhistogram::Histogram;

use super::experiment::Method;
use super::generator::Offer;
use super::rig::{Rig, Trial};
use crate::harness::cpu::Usage;
use crate::results::{Better, Metric};

/// A search ends when its bounds are this close.
const RESOLUTION: f64 = 0.01;
const PERCENTILES: [(&str, f64); 3] = [("p50", 0.5), ("p99", 0.99), ("p99_9", 0.999)];

/// One or more trials, and the figures that come of them.
#[derive(Clone, Debug)]
pub enum Measure {
    /// `flat_out`: what gets through when the generator sends all it can.
    FlatOut,
    /// `rfc2544`: the highest rate with a loss of up to 0.1%.
    Rfc2544,
    /// `zero_loss`: the highest rate with no loss.
    ZeroLoss,
    /// `latency`: percentiles of the round trip, at so many packets a second.
    Latency(f64),
    /// `idle`: CPU time with no traffic.
    Idle,
    Custom(Custom),
}

/// Code that measures on a rig.
#[derive(Clone)]
pub struct Custom(Arc<Measuring>);

type Measuring = dyn Fn(&mut Rig, &Method) -> Result<Vec<Reading>>;

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Custom")
    }
}

/// One figure of one repeat.
#[derive(Clone, Debug)]
pub struct Reading {
    pub metric: Metric,
    /// In the metric's unit.
    pub value: f64,
    /// Whether the contender could have done more than it was offered.
    pub generator_limited: bool,
}

impl Reading {
    /// A figure that the generator did not limit.
    pub fn new(name: impl Into<String>, unit: &str, better: Better, value: f64) -> Self {
        Self {
            metric: Metric::new(name, unit, better),
            value,
            generator_limited: false,
        }
    }
}

impl Measure {
    /// A [`Measure::Custom`].
    pub fn custom(take: impl Fn(&mut Rig, &Method) -> Result<Vec<Reading>> + 'static) -> Self {
        Self::Custom(Custom(Arc::new(take)))
    }

    /// `flat_out` keeps that trial for the other measures of the turn.
    pub(super) fn take(
        &self,
        rig: &mut Rig,
        method: &Method,
        flat_out: &mut Option<Trial>,
    ) -> Result<Vec<Reading>> {
        let time = method.trial;
        let offer = |rate| Offer {
            rate: Some(rate),
            time,
        };
        let (name, tolerance) = match self {
            Self::FlatOut => ("flat_out", None),
            Self::Rfc2544 => ("rfc2544", Some(0.001)),
            Self::ZeroLoss => ("zero_loss", Some(0.0)),
            Self::Latency(rate) => return Ok(rig.trial(offer(*rate))?.latency("latency")),
            Self::Idle => {
                let percent = 100.0 * rig.trial(offer(0.0))?.usage.busy();
                let reading = Reading::new("idle", "% of a core", Better::Neither, percent);
                return Ok(vec![reading]);
            }
            Self::Custom(Custom(take)) => return take(rig, method),
        };
        let top = match flat_out {
            Some(top) => top,
            None => flat_out.insert(rig.flat_out(time)?),
        };
        let Some(tolerance) = tolerance else {
            return Ok(top.throughput(name, top.is_unsaturated()));
        };
        let best = search(top.offered(), method.steps, |rate| {
            let trial = rig.trial(offer(rate))?;
            Ok((trial.loss() <= tolerance).then_some(trial))
        })?;
        Ok(match best {
            Some((rate, best)) => {
                let at_the_top = top.is_unsaturated() && rate >= 0.95 * top.offered();
                best.throughput(name, at_the_top || best.offered() < 0.9 * rate)
            }
            None => vec![Reading::new(name, "Mpps", Better::Higher, 0.0)],
        })
    }
}

/// RFC 2544 26.1: bisects for the highest rate up to `top` that `passes`, in up to `steps` trials.
fn search<T>(
    top: f64,
    steps: u32,
    mut passes: impl FnMut(f64) -> Result<Option<T>>,
) -> Result<Option<(f64, T)>> {
    let (mut low, mut high, mut rate, mut best) = (0.0, top, top, None);
    for _ in 0..steps {
        match passes(rate)? {
            Some(trial) => (low, best) = (rate, Some((rate, trial))),
            None => high = rate,
        }
        if high - low <= RESOLUTION * high {
            break;
        }
        rate = (low + high) / 2.0;
    }
    Ok(best)
}

impl Trial {
    /// Whether a trial that was flat out left the device with room for more.
    pub fn is_unsaturated(&self) -> bool {
        match self.tally.sent {
            0 => self.tally.sink_load > 0.9,
            _ => self.loss() < 0.01 && self.tally.blocked < 0.1,
        }
    }

    /// The rate under `name`, and its details.
    pub fn throughput(&self, name: &str, generator_limited: bool) -> Vec<Reading> {
        let mut readings = vec![Reading {
            generator_limited,
            ..Reading::new(name, "Mpps", Better::Higher, self.rate() / 1e6)
        }];
        readings.extend(self.usage.readings(name, "packet", self.rate()));
        let mut add = |detail: &str, unit, better, value: f64| {
            readings.push(Reading::new(
                format!("{name}.{detail}"),
                unit,
                better,
                value,
            ));
        };
        if self.tally.sent > 0 {
            add("offered", "Mpps", Better::Neither, self.offered() / 1e6);
            add("loss", "%", Better::Neither, 100.0 * self.loss());
        }
        if self.tally.received > 0 {
            let reordered = self.tally.reordered as f64;
            add("reordered", "packets", Better::Neither, reordered);
        }
        readings
    }

    /// The percentiles of the round trip, as details of `name`.
    pub fn latency(&self, name: &str) -> Vec<Reading> {
        let Some(delays) = &self.tally.delays else {
            return Vec::new();
        };
        let loss = 100.0 * self.loss();
        let loss = Reading::new(format!("{name}.loss"), "%", Better::Neither, loss);
        percentiles(name, delays).chain([loss]).collect()
    }
}

impl Usage {
    /// As details of `name`, which is the `rate` of some `unit` of work a second.
    pub(super) fn readings(&self, name: &str, unit: &str, rate: f64) -> Vec<Reading> {
        let detail = |detail: &str, unit: &str, better, value| {
            Reading::new(format!("{name}.{detail}"), unit, better, value)
        };
        let share = |name, cores| detail(name, "% of a core", Better::Neither, 100.0 * cores);
        let each = |name, count: Option<u64>| {
            let value = count? as f64 / self.seconds / rate;
            Some(detail(name, &format!("/{unit}"), Better::Lower, value))
        };
        let cpu_ns = self.busy() * 1e9 / rate;
        let mut readings = vec![
            detail("cpu", &format!("ns/{unit}"), Better::Lower, cpu_ns),
            share("cpu_user", self.user),
            share("cpu_system", self.system),
            share("cpu_softirq", self.softirq),
        ];
        readings.extend(each("cycles", self.cycles));
        readings.extend(each("cache_misses", self.cache_misses));
        readings
    }
}

/// Those of `delays`, which are nanoseconds, as details of `name`.
pub(super) fn percentiles(name: &str, delays: &Histogram<u64>) -> impl Iterator<Item = Reading> {
    let wanted = PERCENTILES.into_iter().filter(|_| !delays.is_empty());
    wanted.map(move |(detail, quantile)| {
        let micros = delays.value_at_quantile(quantile) as f64 / 1e3;
        Reading::new(format!("{name}.{detail}"), "µs", Better::Lower, micros)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Tally;

    fn found(capacity: f64, steps: u32) -> (Option<f64>, u32) {
        let mut trials = 0;
        let passes = |rate| {
            trials += 1;
            Ok((rate <= capacity).then_some(()))
        };
        let best = search(1000.0, steps, passes).unwrap();
        (best.map(|(rate, ())| rate), trials)
    }

    #[test]
    fn the_search_closes_in_from_below() {
        assert_eq!(found(2000.0, 12), (Some(1000.0), 1));
        assert_eq!(found(0.0, 12), (None, 12));
        assert_eq!(found(800.0, 3), (Some(750.0), 3));
        for capacity in [990.0, 617.0, 123.0] {
            let rate = found(capacity, 12).0.unwrap();
            assert!((0.99 * capacity..=capacity).contains(&rate), "{rate}");
        }
    }

    #[test]
    fn the_generator_is_the_limit_unless_the_device_loses_or_blocks() {
        let limited = |delivered, blocked| {
            let tally = Tally {
                seconds: 1.0,
                sent: 1000,
                blocked,
                ..Tally::default()
            };
            let trial = Trial {
                tally,
                delivered,
                usage: Usage::default(),
            };
            trial.is_unsaturated()
        };
        assert!(limited(1000.0, 0.01));
        assert!(!limited(900.0, 0.01));
        assert!(!limited(1000.0, 0.4));
    }
}
