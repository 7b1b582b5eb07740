//! `bench generate`: the traffic generator alone.

use std::fmt::{self, Display};

use anyhow::Result;
use serde::Serialize;
use twinpath_cli::table::grouped;
use twinpath_lab::Mac;

use super::contender::Task;
use super::generator::Generator;
use super::testbed::require_root;
use super::{Contender, Fate, Layout, Offer, Ports, Rig, Setup, Stream, Tally, Testbed};
use crate::harness::interrupt::Interrupt;
use crate::results::figure;

/// What came of it. The field names are those of the JSON, and are kept.
#[derive(Debug, Serialize)]
pub struct Report {
    seconds: f64,
    sent: u64,
    sent_per_second: f64,
    expected: u64,
    received: u64,
    lost: u64,
    reordered: u64,
    unexpected: u64,
    refused: u64,
    missed: u64,
    generator_limited: bool,
    latency_us: Option<Latency>,
}

#[derive(Debug, Serialize)]
struct Latency {
    min: f64,
    p50: f64,
    p99: f64,
    p99_9: f64,
    max: f64,
}

/// Sends `streams` from the first of the ports to the station there, and counts on all of them.
/// With no ports it makes a veth, whose other end sends everything back.
pub fn run(target: Option<(Ports, Mac)>, streams: &[Stream], offer: Offer) -> Result<Report> {
    streams.iter().try_for_each(|stream| stream.check(1))?;
    require_root()?;
    let interrupt = Interrupt::catch()?;
    let layout = Layout::default();
    let tally = match target {
        Some((ports, station)) => {
            let mut generator = Generator::new(ports.links, &layout, false)?;
            generator.aim(streams, &[station])?;
            generator.run(offer, &interrupt, || Ok(()))?.0
        }
        None => {
            let mirror = Contender {
                name: String::new(),
                setup: Setup::BareXdp(Task::L2fwd),
                layout,
            };
            let mut streams = streams.to_vec();
            streams.iter_mut().for_each(|it| it.fate = Fate::Pass);
            let mut rig = Rig::new(&Testbed::Veths, &mirror, &streams, &interrupt)?;
            rig.trial(offer)?.tally
        }
    };
    Ok(Report::new(&tally, offer))
}

impl Report {
    fn new(tally: &Tally, offer: Offer) -> Self {
        let lost = tally.expected.saturating_sub(tally.received);
        let latency = tally.delays.as_ref().map(|delays| {
            let at = |quantile| delays.value_at_quantile(quantile) as f64 / 1e3;
            Latency {
                min: at(0.0),
                p50: at(0.5),
                p99: at(0.99),
                p99_9: at(0.999),
                max: at(1.0),
            }
        });
        Self {
            seconds: tally.seconds,
            sent: tally.sent,
            sent_per_second: tally.sent as f64 / tally.seconds,
            expected: tally.expected,
            received: tally.received,
            lost,
            reordered: tally.reordered,
            unexpected: tally.strays,
            refused: tally.refused,
            missed: tally.missed,
            generator_limited: match offer.rate {
                Some(_) => tally.missed > tally.sent / 100,
                None => tally.blocked < 0.1 && lost <= tally.expected / 100,
            },
            latency_us: latency,
        }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (sent, rate) = (grouped(self.sent), figure(self.sent_per_second));
        writeln!(f, "sent {sent} in {:.2} s: {rate} a second", self.seconds)?;
        let [received, expected, lost, reordered] =
            [self.received, self.expected, self.lost, self.reordered].map(grouped);
        writeln!(
            f,
            "received {received} of {expected}: {lost} lost, {reordered} out of order"
        )?;
        if let Some(it) = &self.latency_us {
            let [min, p50, p99, p99_9, max] =
                [it.min, it.p50, it.p99, it.p99_9, it.max].map(figure);
            writeln!(
                f,
                "latency in µs: least {min}, median {p50}, 99% {p99}, 99.9% {p99_9}, most {max}"
            )?;
        }
        for (count, what) in [
            (self.unexpected, "came back that were to be dropped or kept"),
            (self.refused, "were not sent, as the link had no room"),
            (self.missed, "were not sent, as the generator fell behind"),
        ] {
            if count > 0 {
                writeln!(f, "{} {what}", grouped(count))?;
            }
        }
        match self.generator_limited {
            true => writeln!(f, "the generator was the limit"),
            false => Ok(()),
        }
    }
}
