//! How much of a port's traffic is dropped, passes through, or is local.

use std::time::Instant;

use twinpath_datapath::{Dataplane, Engine};

use crate::auto::{FLOOD, Sample, latch};

/// Fewer packets a second are no flood, whatever becomes of them.
const LEAST_FLOOD: f64 = 1000.0;

/// Of one port, in both engines.
pub(crate) struct Mix {
    sampled: Instant,
    counts: [u64; 3],
    /// The packets between the last two samples.
    pub last: Sample,
    /// Those of the last few.
    pub recent: Sample,
    flood: bool,
}

impl Mix {
    pub fn new() -> Self {
        Self {
            sampled: Instant::now(),
            counts: [0; 3],
            last: Sample::default(),
            recent: Sample::default(),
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
        let before = std::mem::replace(&mut self.counts, counts);
        let [dropped, through, local] =
            [0, 1, 2].map(|at| counts[at].saturating_sub(before[at]) as f64);
        let since = std::mem::replace(&mut self.sampled, Instant::now());
        self.last = Sample {
            seconds: since.elapsed().as_secs_f64(),
            dropped,
            through,
            local,
            ..Sample::default()
        };
        self.recent = self.recent.fading_into(&self.last);
        let now = self.recent.figures();
        self.flood = now.rate >= LEAST_FLOOD && latch(self.flood, now.dropped, FLOOD);
    }

    pub fn is_flood(&self) -> bool {
        self.flood
    }
}
