//! Packets for each second of CPU time, with and without what the link itself takes.

use std::time::Duration;

use anyhow::Result;

use crate::results::{Better, Metric, Note, Outcome, Row};
use crate::wire::{Method, Offer, Reading, Rig};

const GROSS: &str = "gross";
const NET: &str = "net";
const NET_CPU: &str = "net.cpu";
const UNIT: &str = "Mpps per core";
/// A contender that loses more is overloaded.
const TOLERANCE: f64 = 0.01;
/// The peak is broad, and need not be found more closely.
const RESOLUTION: f64 = 0.05;
/// How often the last trial is made again with a lower offer, while it is overloaded.
const RETREATS: u32 = 3;
/// CPU time comes in steps of 10 ms, so a shorter trial is made up to five times as long.
const PRECISE: Duration = Duration::from_secs(1);

/// Measures at the offer that delivers the most. Flat out would not do: the driver then takes the
/// core for packets that a worker has no time left for.
pub fn at_peak(rig: &mut Rig, method: &Method) -> Result<Vec<Reading>> {
    let time = method.trial;
    let flat_out = rig.flat_out(time)?;
    let (mut rate, mut most) = (None, flat_out.rate());
    let (mut low, mut high) = (most, flat_out.offered());
    for _ in 0..method.steps {
        if high - low <= RESOLUTION * high {
            break;
        }
        let middle = (low + high) / 2.0;
        let trial = rig.trial(Offer {
            rate: Some(middle),
            time,
        })?;
        match trial.loss() <= TOLERANCE {
            true => low = middle,
            false => high = middle,
        }
        if trial.rate() > most {
            (rate, most) = (Some(middle), trial.rate());
        }
    }
    let time = PRECISE.clamp(time, 5 * time);
    let mut peak = rig.trial(Offer { rate, time })?;
    let mut last = peak.clone();
    // A short trial can be lucky at an offer under which a long one collapses.
    for _ in 0..RETREATS {
        if last.loss() <= TOLERANCE {
            break;
        }
        let rate = Some((last.rate() + last.offered()) / 2.0);
        last = rig.trial(Offer { rate, time })?;
        if last.rate() > peak.rate() {
            peak = last.clone();
        }
    }
    let gross = peak.rate() / peak.usage.busy() / 1e6;
    let mut readings = vec![Reading::new(GROSS, UNIT, Better::Higher, gross)];
    readings.extend(peak.throughput("peak", flat_out.is_unsaturated()));
    Ok(readings)
}

/// Takes the cost of the contender `floor` off that of the others, repeat by repeat.
pub fn add_net(outcome: &mut Outcome, floor: &str) {
    let costs_ns = |row: &Row| -> Vec<f64> {
        let rates = row.values.get(GROSS).into_iter().flatten();
        rates.map(|mpps| 1e3 / mpps).collect()
    };
    let (floors, others): (Vec<_>, Vec<_>) =
        (outcome.rows.iter_mut()).partition(|row| row.contender == floor);
    let mut any = false;
    for row in others {
        let link = floors.iter().find(|it| it.at == row.at);
        let link = link.map(|it| costs_ns(it)).unwrap_or_default();
        let net_ns = costs_ns(row)
            .into_iter()
            .zip(link)
            .map(|(all, link)| all - link);
        let net_ns: Vec<_> = net_ns.filter(|ns| ns.is_finite()).collect();
        if net_ns.is_empty() {
            continue;
        }
        // Leaving out the repeats that came out below the floor would make the rest look certain.
        if net_ns.iter().all(|&ns| ns > 0.0) {
            let rates = net_ns.iter().map(|ns| 1e3 / ns);
            row.values.insert(NET.into(), rates.collect());
        } else {
            row.note(Note::remark(
                "no net rate: in some repeat it cost no more than the link alone",
            ));
        }
        row.values.insert(NET_CPU.into(), net_ns);
        any = true;
    }
    if any {
        let metrics = [
            Metric::new(NET, UNIT, Better::Higher),
            Metric::new(NET_CPU, "ns/packet", Better::Neither),
        ];
        outcome.metrics.splice(1..1, metrics);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_net_rate_is_of_the_same_point_and_repeat() {
        let row = |at, contender: &str, gross: &[f64]| Row {
            at: Some(at),
            contender: contender.into(),
            values: [(GROSS.into(), gross.to_vec())].into(),
            ..Row::default()
        };
        let mut outcome = Outcome {
            name: String::new(),
            title: String::new(),
            parameter: None,
            baseline: None,
            metrics: vec![Metric::new(GROSS, UNIT, Better::Higher)],
            rows: vec![
                row(1.0, "ours", &[0.5, 0.25]),
                row(1.0, "floor", &[1.0, 0.5]),
                row(2.0, "ours", &[1.0, 4.0]),
                row(2.0, "floor", &[2.0, 2.0]),
                row(3.0, "ours", &[1.0]),
            ],
            notes: Vec::new(),
        };
        add_net(&mut outcome, "floor");
        let rows = &outcome.rows;
        assert_eq!(rows[0].values[NET], [1.0, 0.5]);
        assert_eq!(rows[2].values[NET_CPU], [500.0, -250.0]);
        assert_eq!(rows[2].notes.len(), 1);
        assert!(rows[1..].iter().all(|row| !row.values.contains_key(NET)));
        assert_eq!(outcome.metrics[1].name, NET);
    }
}
