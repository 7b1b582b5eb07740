//! How much of a port's traffic is dropped, passes through, or is local.

use std::time::Instant;

use twinpath_datapath::{Dataplane, Engine};

/// A rate follows a step to two thirds within this many seconds.
const SMOOTHING: f64 = 0.15;
/// The dropped share at which a flood begins, and that at which it ends.
const FLOOD: (f64, f64) = (0.75, 0.6);
/// Fewer dropped packets a second are no flood, whatever their share.
const LEAST_FLOOD: f64 = 1000.0;

/// Packets a second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Rates {
    pub dropped: f64,
    pub through: f64,
    pub local: f64,
}

impl Rates {
    pub fn all(&self) -> f64 {
        self.dropped + self.through + self.local
    }
}

/// Of one port, in both engines.
pub(crate) struct Mix {
    sampled: Instant,
    counts: [u64; 3],
    pub rates: Rates,
    flood: bool,
}

impl Mix {
    pub fn new() -> Self {
        Self {
            sampled: Instant::now(),
            counts: [0; 3],
            rates: Rates::default(),
            flood: false,
        }
    }

    pub fn sample(&mut self, dataplane: &Dataplane, port: u16) {
        let mut counts = [0; 3];
        for totals in [Engine::Kernel, Engine::User].map(|engine| dataplane.totals(port, engine)) {
            counts[0] += totals.dropped;
            counts[1] += totals.forwarded.saturating_sub(totals.delivered);
            counts[2] += totals.passed + totals.delivered;
        }
        let seconds = std::mem::replace(&mut self.sampled, Instant::now()).elapsed();
        let seconds = seconds.as_secs_f64();
        let weight = 1.0 - (-seconds / SMOOTHING).exp();
        let rates = &mut self.rates;
        let each = [&mut rates.dropped, &mut rates.through, &mut rates.local];
        for ((rate, now), before) in each.into_iter().zip(counts).zip(self.counts) {
            *rate += weight * (now.saturating_sub(before) as f64 / seconds - *rate);
        }
        self.counts = counts;
        let share = if self.flood { FLOOD.1 } else { FLOOD.0 };
        self.flood = rates.dropped > LEAST_FLOOD.max(share * rates.all());
    }

    pub fn is_flood(&self) -> bool {
        self.flood
    }
}
