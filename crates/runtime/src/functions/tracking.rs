//! Which firewalls track connections. None does until one has `allow established`.

use std::collections::BTreeMap;

use anyhow::Result;
use twinpath_datapath::{Dataplane, Table};
use twinpath_rules::balancer::Timeouts;
use twinpath_rules::firewall::Tracking;

use crate::config::{Config, Function};

/// What a successor knows their table by.
pub(super) const PINNED_AS: &str = "connections";

/// Each firewall's part, by its name. `old` is the table that is in use, if any.
pub(crate) fn plan(
    dataplane: &Dataplane,
    config: &Config,
    old: Option<&Table>,
) -> Result<BTreeMap<String, Tracking>> {
    let firewall = |name: &String| match config.functions.get(name) {
        Some(Function::Firewall(firewall)) => Some(firewall),
        _ => None,
    };
    let firewalls = config.functions.keys().filter_map(firewall);
    if !firewalls.clone().any(|it| it.rules.established().is_some()) {
        return Ok(BTreeMap::new());
    }
    let connections = match old {
        Some(table) => table.clone(),
        None => dataplane.restore_sessions(PINNED_AS, config.dataplane.max_sessions)?,
    };
    let default = Timeouts::default();
    let timeouts = Timeouts {
        tcp: (firewalls.clone().find_map(|it| it.tcp_idle_seconds)).unwrap_or(default.tcp),
        udp: (firewalls.clone().find_map(|it| it.udp_idle_seconds)).unwrap_or(default.udp),
    };
    // Of firewalls in a row, only the last knows that the chain allows a flow.
    let ends_a_row = |name: &String| {
        config.interfaces.iter().any(|interface| {
            let mut rest = interface.chain.iter().skip_while(|other| *other != name);
            rest.next().is_some() && rest.next().and_then(firewall).is_none()
        })
    };
    let names = config.functions.keys();
    let parts = names.filter(|name| firewall(name).is_some()).map(|name| {
        let (connections, opens) = (connections.clone(), ends_a_row(name));
        (
            name.clone(),
            Tracking {
                connections,
                opens,
                timeouts,
            },
        )
    });
    Ok(parts.collect())
}
