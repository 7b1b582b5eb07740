//! A firewall's part in tracking connections, for `allow established`.

use twinpath_datapath::layout::{self, session_timeouts};
use twinpath_datapath::{Table, Timeouts};

use super::{Error, Member, Tables};

/// What a firewall needs once it, or another, has `allow established`.
#[derive(Clone)]
pub struct Tracking {
    /// The table of sessions that all firewalls share.
    pub connections: Table,
    /// Whether what this one allows begins a connection.
    pub opens: bool,
    /// The same for all that share the table.
    pub timeouts: Timeouts,
}

/// `rule` is the first `allow established`.
pub(super) fn compile(
    tables: &mut Tables<'_>,
    tracking: Option<&Tracking>,
    rule: Option<Member>,
) -> Result<(), Error> {
    let settings = &mut tables.settings;
    settings.established = rule.map_or(layout::FW_NO_MATCH, |rule| rule.verdict);
    let Timeouts { tcp, udp } = tracking.map(|it| it.timeouts).unwrap_or_default();
    settings.tracking = match tracking {
        Some(tracking) if tracking.opens => layout::FW_OPENS,
        Some(_) if rule.is_some() => layout::FW_FOLLOWS,
        _ => layout::FW_STATELESS,
    };
    let connections = match tracking {
        Some(tracking) => tracking.connections.clone(),
        None => tables.dataplane.session_table(1)?,
    };
    tables.settings.timeouts = connections.fit(session_timeouts::new(tcp, udp))?;
    let arrays = connections.arrays_with_tcp("fw_connections")?;
    tables.shared.extend(arrays);
    Ok(())
}
