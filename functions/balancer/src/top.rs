//! The busiest backends, for `top`.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use twinpath_cli::table::{Table, grouped, rate};
use twinpath_core::function::Functions;
use twinpath_core::kind::Meter;
use twinpath_core::status::{Part, Parts};
use twinpath_datapath::{now_ns, seconds};

use crate::status::{BackendStatus, BalancerStatus, state};
use crate::tables::{Balancer, Roll};

/// One backend of one service. The JSON has these field names.
#[derive(Serialize, Deserialize)]
struct BackendActivity {
    function: String,
    #[serde(flatten)]
    status: BackendStatus,
    /// New ones. The packet path counts no packets by backend.
    sessions_per_second: f64,
}

impl Part for BackendActivity {
    const KEY: &str = "backends";
}

pub fn meter(functions: &Functions) -> Meter {
    let roll = |(name, it): (&String, &Balancer)| (name.clone(), it.roll(seconds(now_ns())));
    let rolls: HashMap<_, _> = functions.of().map(roll).collect();
    Box::new(move |functions, stats, interval, limit| {
        let mut all = Vec::new();
        for (name, balancer) in functions.of::<Balancer>() {
            let opened =
                balancer.opened_since(rolls.get(name).unwrap_or(&Roll::default()), stats.now);
            let Some((status, members)) = BalancerStatus::of(name, balancer, stats) else {
                continue;
            };
            all.extend(
                status
                    .backends
                    .into_iter()
                    .zip(members)
                    .map(|(status, member)| BackendActivity {
                        function: name.clone(),
                        status,
                        sessions_per_second: interval.rate(0, *opened.get(&member).unwrap_or(&0)),
                    }),
            );
        }
        all.sort_by(|a, b| {
            let by_rate = b.sessions_per_second.total_cmp(&a.sessions_per_second);
            by_rate.then(b.status.sessions.cmp(&a.status.sessions))
        });
        all.truncate(limit);
        stats.part(&all);
    })
}

pub fn show(parts: &Parts) -> Option<String> {
    let mut table = Table::new([">new/s", ">sessions", "backend", "service", "state"]);
    for it in parts.get::<Vec<BackendActivity>>().ok()?? {
        let status = &it.status;
        table.row([
            &rate(it.sessions_per_second),
            &grouped(status.sessions),
            &status.address,
            &format!("{} {}", status.protocol, status.service),
            &state(status),
        ]);
    }
    Some(table.to_string())
}
