//! What `top` reports: the difference of two snapshots. The field names are those of its JSON, and
//! are kept.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use twinpath_core::kind::gather;
use twinpath_core::kind::{Meter, kinds};
use twinpath_core::stats::{Interval, Stats, Walks};
use twinpath_core::status::{Counts, EngineStatus, Engines, Fill, Parts, Placed};

use crate::snapshot::{Snapshot, TableStats};

/// For how long one measurement may last.
pub const MILLISECONDS: RangeInclusive<u64> = 100..=10_000;

/// What an instance did in an interval. Rates are for a second.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Activity {
    pub name: String,
    /// For how long it has handled packets.
    pub uptime_seconds: u64,
    pub seconds: f64,
    /// At its end, over all interfaces.
    #[serde(flatten)]
    pub placed: Placed,
    /// Over all interfaces.
    pub engines: EngineRates,
    /// In the order of the configuration.
    pub interfaces: Vec<InterfaceActivity>,
    /// The rates of the status's `drops`. Those that are zero are left out.
    pub drops_per_second: BTreeMap<String, f64>,
    /// Likewise, of its `lost`.
    pub lost_per_second: BTreeMap<String, f64>,
    /// Every table that can run full.
    pub tables: Vec<Fill>,
    /// The busiest rules, backends and the like.
    #[serde(flatten)]
    pub functions: Parts,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EngineRates {
    pub kernel: VerdictRates,
    pub user: VerdictRates,
}

/// Packets by what became of them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct VerdictRates {
    /// The sum of the other four.
    pub packets_per_second: f64,
    pub dropped_per_second: f64,
    /// To Linux, untouched.
    pub passed_per_second: f64,
    /// Sent out by the fast path.
    pub forwarded_per_second: f64,
    /// Rewritten, and left to Linux.
    pub via_linux_per_second: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InterfaceActivity {
    pub name: String,
    /// Whether it is there, is up and has a carrier.
    pub up: bool,
    #[serde(flatten)]
    pub placed: Placed,
    pub engines: EngineRates,
}

/// The start of an interval.
pub(crate) struct Baseline {
    at: Instant,
    snapshot: Snapshot,
    meters: Vec<Meter>,
}

impl Baseline {
    pub fn new(snapshot: Snapshot) -> Self {
        let at = Instant::now();
        let meters = kinds()
            .filter_map(|it| it.meter(&snapshot.functions))
            .collect();
        Self {
            at,
            snapshot,
            meters,
        }
    }

    /// What has happened up to `end`, with up to `limit` of each list of busy things.
    pub fn until(self, end: Snapshot, table_stats: &TableStats, limit: usize) -> Activity {
        let (interval, mut functions) =
            (Interval(self.at.elapsed().as_secs_f64()), Parts::default());
        let mut walks = Walks::default();
        let mut stats = Stats {
            parts: Some(&mut functions),
            ..end.stats(&mut walks)
        };
        (self.meters.into_iter()).for_each(|it| it(&end.functions, &mut stats, interval, limit));
        let tables = table_stats.with(|walks| gather(end.stats(walks), &end.functions));
        let (before, status) = (self.snapshot.status, end.status);
        let interfaces = status.interfaces.into_iter().zip(&end.ports);
        let interfaces = interfaces.map(|(after, port)| {
            let before = before.interfaces.iter().find(|it| it.name == after.name);
            InterfaceActivity {
                engines: engines(interval, before.unwrap_or(&after).engines, after.engines),
                name: after.name,
                up: port.carrier,
                placed: after.placed,
            }
        });
        Activity {
            name: status.name,
            uptime_seconds: status.uptime_seconds,
            seconds: interval.0,
            placed: status.placed,
            engines: engines(interval, before.engines, status.engines),
            interfaces: interfaces.collect(),
            drops_per_second: counts(interval, &before.details.drops, status.details.drops),
            lost_per_second: counts(interval, &before.details.lost, status.details.lost),
            tables,
            functions,
        }
    }
}

fn engines(interval: Interval, before: Engines, after: Engines) -> EngineRates {
    let rates = |before: EngineStatus, after: EngineStatus| {
        let (before, after) = (before.verdicts, after.verdicts);
        VerdictRates {
            packets_per_second: interval.rate(before.packets, after.packets),
            dropped_per_second: interval.rate(before.dropped, after.dropped),
            passed_per_second: interval.rate(before.passed, after.passed),
            forwarded_per_second: interval.rate(before.forwarded, after.forwarded),
            via_linux_per_second: interval.rate(before.via_linux, after.via_linux),
        }
    };
    EngineRates {
        kernel: rates(before.kernel, after.kernel),
        user: rates(before.user, after.user),
    }
}

fn counts(interval: Interval, before: &Counts, after: Counts) -> BTreeMap<String, f64> {
    let rates = after.into_iter().map(|(name, count)| {
        let rate = interval.rate(*before.get(&name).unwrap_or(&0), count);
        (name, rate)
    });
    rates.filter(|(_, rate)| *rate > 0.0).collect()
}
