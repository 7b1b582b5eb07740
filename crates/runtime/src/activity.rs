//! What `top` reports: the difference of two snapshots. The field names are those of its JSON, and
//! are kept.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use twinpath_datapath::{now_ns, seconds};
use twinpath_rules::rule::Protocol;

use crate::changes::ADDED;
use crate::functions::Kind;
pub use crate::snapshot::Fill;
use crate::snapshot::{Snapshot, TableStats};
use crate::status::{BackendStatus, Counts, EngineStatus, Engines, Placed};

/// For how long one measurement may last.
pub const MILLISECONDS: RangeInclusive<u64> = 100..=10_000;

/// What an instance did in an interval. Rates are for a second.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Activity {
    /// The instance's name.
    pub name: String,
    /// For how long it has handled packets.
    pub uptime_seconds: u64,
    /// The length of the interval.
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
    /// The busiest of all firewalls, from the top.
    pub rules: Vec<RuleActivity>,
    /// The busiest of all balancers, from the top.
    pub backends: Vec<BackendActivity>,
}

/// The work of both engines.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EngineRates {
    /// In XDP.
    pub kernel: VerdictRates,
    /// In the workers.
    pub user: VerdictRates,
}

/// Packets by what became of them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct VerdictRates {
    /// The sum of the other four.
    pub packets_per_second: f64,
    /// For any reason.
    pub dropped_per_second: f64,
    /// To Linux, untouched.
    pub passed_per_second: f64,
    /// Sent out by the fast path.
    pub forwarded_per_second: f64,
    /// Rewritten, and left to Linux.
    pub via_linux_per_second: f64,
}

/// One interface.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InterfaceActivity {
    /// As the configuration names it.
    pub name: String,
    /// Whether it is there, is up and has a carrier.
    pub up: bool,
    /// Where its chain runs.
    #[serde(flatten)]
    pub placed: Placed,
    /// Its packets.
    pub engines: EngineRates,
}

/// A rule that decided packets in the interval.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleActivity {
    /// Its firewall.
    pub function: String,
    /// Its place among the rules, from 1; 0 for one that a command has added.
    pub number: usize,
    /// As it was understood.
    pub rule: String,
    /// Where it was written, as `file:line`.
    pub origin: String,
    /// How many.
    pub packets_per_second: f64,
}

/// One backend of one service.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackendActivity {
    /// Its balancer.
    pub function: String,
    /// As in the status.
    #[serde(flatten)]
    pub status: BackendStatus,
    /// New ones. The packet path counts no packets by backend.
    pub sessions_per_second: f64,
}

/// The start of an interval.
pub(crate) struct Baseline {
    at: Instant,
    snapshot: Snapshot,
    /// By function: a firewall's hits by rule, or a balancer's roll of sessions.
    notes: HashMap<String, Vec<u64>>,
    /// By firewall: the hits of its added rules, by their serial.
    added: HashMap<String, HashMap<u64, u64>>,
}

impl Baseline {
    pub fn new(snapshot: Snapshot) -> Self {
        let at = Instant::now();
        let notes = snapshot.functions.iter().filter_map(|(name, function)| {
            let note = match &function.kind {
                Kind::Firewall { rules, .. } => {
                    let mut hits = vec![0; rules.len()];
                    rules.hits().for_each(|hit| hits[hit.index] = hit.packets);
                    hits
                }
                Kind::Balancer(balancer) => balancer.roll(seconds(now_ns())),
                _ => return None,
            };
            Some((name.clone(), note))
        });
        let notes = notes.collect();
        let added = snapshot.functions.iter().filter_map(|(name, function)| {
            let rules = function.firewall()?.added().list_from(0);
            Some((
                name.clone(),
                rules.map(|it| (it.serial, it.packets)).collect(),
            ))
        });
        let added = added.collect();
        Self {
            at,
            snapshot,
            notes,
            added,
        }
    }

    /// What has happened up to `end`, with up to `limit` rules and as many backends.
    pub fn until(self, mut end: Snapshot, table_stats: &TableStats, limit: usize) -> Activity {
        let interval = Interval(self.at.elapsed().as_secs_f64());
        let rules = self.rules(&end, interval, limit);
        let opened = self.opened(&end);
        table_stats.complete(&mut end);
        let (before, status) = (self.snapshot.status, end.status);
        let tables = Fill::all(&status.details);

        let mut backends = Vec::new();
        for (function, balancer) in status.details.balancers {
            for status in balancer.backends {
                let key = (status.protocol.clone(), status.service, status.address);
                let count = opened.get(&function).and_then(|it| it.get(&key));
                backends.push(BackendActivity {
                    function: function.clone(),
                    status,
                    sessions_per_second: interval.rate(0, *count.unwrap_or(&0)),
                });
            }
        }
        backends.sort_by(|a, b| {
            let by_rate = b.sessions_per_second.total_cmp(&a.sessions_per_second);
            by_rate.then(b.status.sessions.cmp(&a.status.sessions))
        });
        backends.truncate(limit);

        let interfaces = status.interfaces.into_iter().zip(&end.ports);
        let interfaces = interfaces.map(|(after, port)| {
            let before = before.interfaces.iter().find(|it| it.name == after.name);
            InterfaceActivity {
                engines: interval.engines(before.unwrap_or(&after).engines, after.engines),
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
            engines: interval.engines(before.engines, status.engines),
            interfaces: interfaces.collect(),
            drops_per_second: interval.counts(&before.details.drops, status.details.drops),
            lost_per_second: interval.counts(&before.details.lost, status.details.lost),
            tables,
            rules,
            backends,
        }
    }

    /// Every rule is looked at: one that has just become busy has few hits in all.
    fn rules(&self, end: &Snapshot, interval: Interval, limit: usize) -> Vec<RuleActivity> {
        let mut busiest = Vec::new();
        for (name, function) in end.functions.iter() {
            let Kind::Firewall { rules, origins, .. } = &function.kind else {
                continue;
            };
            busiest.extend(rules.added().list_from(0).filter_map(|it| {
                let before = self.added.get(name).and_then(|all| all.get(&it.serial));
                let before = *before.unwrap_or(&0);
                (it.packets > before).then(|| RuleActivity {
                    function: name.clone(),
                    number: 0,
                    rule: it.rule.to_string(),
                    origin: ADDED.into(),
                    packets_per_second: interval.rate(before, it.packets),
                })
            }));
            // Rules that a reload has changed count from zero.
            let mut earlier = self.snapshot.functions.iter();
            let same = earlier.any(|(it, function)| {
                it == name && function.firewall().is_some_and(|it| Arc::ptr_eq(it, rules))
            });
            let before = self.notes.get(name).filter(|_| same);
            let (mut ranks, mut kept) = (BinaryHeap::new(), HashMap::new());
            for hit in rules.hits() {
                let packets = (hit.packets).saturating_sub(before.map_or(0, |it| it[hit.index]));
                let rank = (Reverse(packets), hit.index);
                if packets > 0 && (ranks.len() < limit || Some(&rank) < ranks.peek()) {
                    ranks.push(rank);
                    kept.insert(hit.index, hit.rule);
                }
                if ranks.len() > limit {
                    ranks.pop().and_then(|(_, index)| kept.remove(&index));
                }
            }
            let ranks = ranks.into_sorted_vec().into_iter();
            busiest.extend(ranks.map(|(Reverse(packets), index)| RuleActivity {
                function: name.clone(),
                number: index + 1,
                rule: kept[&index].to_string(),
                origin: (origins.get(index).map(|it| it.to_string())).unwrap_or_default(),
                packets_per_second: interval.rate(0, packets),
            }));
        }
        busiest.sort_by(|a, b| b.packets_per_second.total_cmp(&a.packets_per_second));
        busiest.truncate(limit);
        busiest
    }

    /// The new sessions, by balancer and backend.
    fn opened(&self, end: &Snapshot) -> HashMap<String, HashMap<Backend, u64>> {
        let balancers = end.functions.iter().filter_map(|(name, function)| {
            let Kind::Balancer(balancer) = &function.kind else {
                return None;
            };
            let roll = self.notes.get(name).map_or(&[][..], Vec::as_slice);
            let opened = balancer.opened_since(roll, seconds(now_ns())).into_iter();
            let opened = opened.map(|((protocol, service, address), count)| {
                let protocol = Protocol::Number(protocol).to_string();
                ((protocol, service, address), count)
            });
            Some((name.clone(), opened.collect()))
        });
        balancers.collect()
    }
}

/// The protocol, the service's address and its own.
type Backend = (String, SocketAddr, SocketAddr);

/// In seconds.
#[derive(Clone, Copy)]
struct Interval(f64);

impl Interval {
    fn rate(self, before: u64, after: u64) -> f64 {
        (after.saturating_sub(before) as f64 / self.0 * 100.0).round() / 100.0
    }

    fn engines(self, before: Engines, after: Engines) -> EngineRates {
        let rates = |before: EngineStatus, after: EngineStatus| {
            let (before, after) = (before.verdicts, after.verdicts);
            VerdictRates {
                packets_per_second: self.rate(before.packets, after.packets),
                dropped_per_second: self.rate(before.dropped, after.dropped),
                passed_per_second: self.rate(before.passed, after.passed),
                forwarded_per_second: self.rate(before.forwarded, after.forwarded),
                via_linux_per_second: self.rate(before.via_linux, after.via_linux),
            }
        };
        EngineRates {
            kernel: rates(before.kernel, after.kernel),
            user: rates(before.user, after.user),
        }
    }

    fn counts(self, before: &Counts, after: Counts) -> BTreeMap<String, f64> {
        let rates = after.into_iter().map(|(name, count)| {
            let rate = self.rate(*before.get(&name).unwrap_or(&0), count);
            (name, rate)
        });
        rates.filter(|(_, rate)| *rate > 0.0).collect()
    }
}
