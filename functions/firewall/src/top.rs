//! The busiest rules, for `top`.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use twinpath_cli::table::{Table, rate};
use twinpath_core::function::{Functions, RuleRef};
use twinpath_core::kind::Meter;
use twinpath_core::status::{Part, Parts};

use crate::function::Loaded;
use crate::status::busiest;
use crate::tables::Firewall;

/// A rule that decided packets in the interval. The JSON has these field names.
#[derive(Serialize, Deserialize)]
struct RuleActivity {
    function: String,
    #[serde(flatten)]
    of: RuleRef,
    packets_per_second: f64,
}

impl Part for RuleActivity {
    const KEY: &str = "rules";
}

/// A firewall's hits at the start of an interval.
struct Baseline {
    rules: Arc<Firewall>,
    /// By the rules' indices.
    own: Vec<u64>,
    /// By their serials.
    added: HashMap<u64, u64>,
}

impl Baseline {
    fn of(rules: &Arc<Firewall>) -> Self {
        // The pages that no hit falls in take no memory.
        let mut own = vec![0; rules.len()];
        rules.hits().for_each(|hit| own[hit.index] = hit.packets);
        let added = rules.added().list_from(0).map(|it| (it.serial, it.packets));
        Self {
            rules: rules.clone(),
            own,
            added: added.collect(),
        }
    }

    /// Rules that a reload has changed count from zero.
    fn hits(&self, now: &Arc<Firewall>, rule: Result<usize, u64>) -> Option<u64> {
        match rule {
            Ok(index) => Arc::ptr_eq(&self.rules, now).then(|| self.own[index]),
            Err(serial) => self.added.get(&serial).copied(),
        }
    }
}

/// Every rule is looked at: one that has just become busy has few hits in all.
pub fn meter(functions: &Functions) -> Meter {
    let firewalls = functions.of::<Loaded>();
    let before: HashMap<_, _> = firewalls
        .map(|(name, it)| (name.clone(), Baseline::of(&it.rules)))
        .collect();
    Box::new(move |functions, stats, interval, limit| {
        let mut all = Vec::new();
        for (name, firewall) in functions.of::<Loaded>() {
            let before = before.get(name);
            let since = |rule, packets: u64| {
                packets.saturating_sub(
                    before
                        .and_then(|it| it.hits(&firewall.rules, rule))
                        .unwrap_or(0),
                )
            };
            all.extend(
                busiest(firewall, limit, since)
                    .into_iter()
                    .map(|it| RuleActivity {
                        function: name.clone(),
                        of: it.of,
                        packets_per_second: interval.rate(0, it.packets),
                    }),
            );
        }
        all.sort_by(|a, b| b.packets_per_second.total_cmp(&a.packets_per_second));
        all.truncate(limit);
        stats.part(&all);
    })
}

pub fn show(parts: &Parts) -> Option<String> {
    let mut table = Table::new([">packets/s", "rule", "of", "from"]);
    for it in parts.get::<Vec<RuleActivity>>().ok()?? {
        table.row([
            &rate(it.packets_per_second),
            &it.of.rule,
            &it.function,
            &it.of.origin,
        ]);
    }
    Some(table.to_string())
}
