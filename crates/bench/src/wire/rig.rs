//! A contender that is running, and the generator that is aimed at it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use twinpath_lab::{Link, Mac};

use super::contender::Setup;
use super::device::{Device, Loan, Started, Turn};
use super::experiment::Contender;
use super::generator::{Generator, Offer, Tally, settle};
use super::stream::{Fate, Stream};
use super::testbed::Testbed;
use crate::harness::cpu::Usage;
use crate::harness::interrupt::Interrupt;

/// Fewer packets than this may be others' chatter, on a port that the generator does not reach.
const CABLED: f64 = 100.0;
/// After so long without a packet, the contender is at fault, and not the machine's load.
const SILENT_FOR_GOOD: Duration = Duration::from_secs(5);

/// One turn of a contender. Dropping it stops the contender, and undoes all changes.
pub struct Rig<'a> {
    device: Box<dyn Device>,
    generator: Generator,
    pub(super) setup: Setup,
    pub(super) started: Started,
    streams: Vec<Stream>,
    /// Whether the contender is the one that sends.
    listens: bool,
    interrupt: &'a Interrupt,
    pub(super) contender: Contender,
    /// The value of the experiment's parameter.
    pub(super) at: Option<f64>,
    /// Of the tester's ports. It is the last to be dropped.
    _loan: Option<Loan>,
}

/// What came of one offer.
#[derive(Clone, Debug)]
pub struct Trial {
    /// As the generator saw it.
    pub tally: Tally,
    /// The packets that the contender did its work on. In a mix, those that should come back stand
    /// for all.
    pub delivered: f64,
    /// The device's CPUs.
    pub usage: Usage,
}

impl<'a> Rig<'a> {
    pub(super) fn new(
        testbed: &Testbed,
        contender: &Contender,
        streams: &[Stream],
        interrupt: &'a Interrupt,
    ) -> Result<Self> {
        let (mut ports, mut device) = testbed.open(contender)?;
        let borrows = contender.setup.has_clients() && !matches!(testbed, Testbed::Veths);
        let loan = borrows.then(|| Loan::new(&ports)).transpose()?;
        if let Some(loan) = &loan {
            ports.clone_from(&loan.moved);
        }
        let turn = Turn {
            setup: contender.setup.clone(),
            layout: contender.layout,
            peers: ports.iter().map(Link::mac).collect(),
        };
        let listens = contender.setup.sends();
        let generator = Generator::new(ports, &contender.layout, listens)?;
        let mut rig = Self {
            started: device.start(&turn, interrupt)?,
            setup: turn.setup,
            device,
            generator,
            streams: Vec::new(),
            listens,
            interrupt,
            contender: contender.clone(),
            at: None,
            _loan: loan,
        };
        rig.aim(streams)?;
        Ok(rig)
    }

    /// The tester's ports. What arrives there and is not the generator's goes to Linux.
    pub fn ports(&self) -> &[Link] {
        self.generator.ports()
    }

    /// The Ethernet addresses of the device's ports.
    pub fn peers(&self) -> &[Mac] {
        &self.started.macs
    }

    /// For waiting in a way that Ctrl-C ends.
    pub fn interrupt(&self) -> &'a Interrupt {
        self.interrupt
    }

    /// Changes what the next trials send.
    pub fn aim(&mut self, streams: &[Stream]) -> Result<()> {
        self.streams = streams.iter().filter(|it| it.weight > 0).cloned().collect();
        self.generator.aim(streams, &self.started.macs)
    }

    /// Runs a trial. At a rate of 0 it only watches the device's CPUs.
    pub fn trial(&mut self, offer: Offer) -> Result<Trial> {
        self.trial_between(offer, |_| ())
    }

    /// A trial at the generator's highest rate. One that delivers nothing is made again for a while:
    /// a busy machine can keep a worker from its core for all of a short trial.
    pub fn flat_out(&mut self, time: Duration) -> Result<Trial> {
        let start = Instant::now();
        loop {
            let trial = self.trial(Offer { rate: None, time })?;
            if trial.delivered > 0.0 || start.elapsed() >= SILENT_FOR_GOOD {
                return Ok(trial);
            }
        }
    }

    /// Has the generator leave its core to other programs while little is due.
    pub(super) fn share_core(&mut self) {
        self.generator.naps = true;
    }

    /// A trial that calls `running` with true as it begins to send, and with false as it ends.
    pub(super) fn trial_between(&mut self, offer: Offer, running: impl Fn(bool)) -> Result<Trial> {
        let (device, interrupt) = (&mut self.device, self.interrupt);
        let (handled, start) = (device.handled()?, device.times()?);
        running(true);
        let (tally, end) = self.generator.run(offer, interrupt, || {
            running(false);
            device.times()
        })?;
        ensure!(
            tally.strays == 0,
            "it sent on {} packets that it should have dropped or kept",
            tally.strays
        );
        let delivered = if self.listens {
            tally.foreign as f64
        } else if self.streams.iter().any(|it| it.fate == Fate::Pass) {
            let share = (tally.received as f64 / tally.expected.max(1) as f64).min(1.0);
            // What came back by another path than the contender's is not its work.
            let own = device.handled()?.saturating_sub(handled);
            (tally.sent as f64 * share).min(own as f64)
        } else {
            let count = || Ok(device.handled()?.saturating_sub(handled));
            settle(interrupt, tally.sent, count)?.min(tally.sent) as f64
        };
        Ok(Trial {
            tally,
            delivered,
            usage: end.since(&start),
        })
    }

    /// Sends until each flow has had its chance to open a session, and fails if nothing arrives.
    pub(super) fn warm_up(&mut self, time: Duration) -> Result<()> {
        if self.streams.is_empty() && !self.listens {
            return Ok(());
        }
        let weights: f64 = self.streams.iter().map(|it| f64::from(it.weight)).sum();
        // What is dropped opens none, and need only fill the caches.
        let flows = |it: &Stream| match it.fate {
            Fate::Drop => it.flows.min(100_000),
            _ => it.flows,
        };
        let lap = |it: &Stream| f64::from(flows(it)) * weights / f64::from(it.weight);
        let wanted = 2.0 * self.streams.iter().map(lap).fold(CABLED, f64::max);
        let (mut delivered, mut seconds) = (0.0, 0.0);
        // A NIC's link can take seconds to carry frames.
        while delivered < wanted && seconds < if delivered >= CABLED { 60.0 } else { 5.0 } {
            let trial = self.trial(Offer { rate: None, time })?;
            delivered += trial.delivered;
            seconds += trial.tally.seconds;
        }
        ensure!(
            delivered >= CABLED,
            "no packet got through: are the ports cabled in the order in which they are named?"
        );
        Ok(())
    }
}

impl Trial {
    /// Delivered packets a second.
    pub fn rate(&self) -> f64 {
        self.delivered / self.tally.seconds
    }

    /// Packets a second that were put to the device.
    pub fn offered(&self) -> f64 {
        (self.tally.sent + self.tally.refused) as f64 / self.tally.seconds
    }

    /// The share of those that was lost.
    pub fn loss(&self) -> f64 {
        match self.tally.sent + self.tally.refused {
            0 => 0.0,
            offered => 1.0 - self.delivered / offered as f64,
        }
    }
}
