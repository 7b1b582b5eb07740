//! When the UPF steps aside: it then leaves its packets to Linux, which brings them to the slow
//! path. So the host's rules see subscribers' packets unwrapped, and the tunnels as the host's own.

use std::net::IpAddr;

use ipnet::IpNet;
use twinpath_datapath::layout::UPF_GTPU_PORT;
use twinpath_rules::rule::UDP;

use super::Host;
use crate::config::{self, Config, HostFilterMode};
use crate::host::Family;
use crate::host_filters::{Direction, FAMILIES, IpsecPolicy};

/// Why it does.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Reason {
    /// Those are reported with the ports.
    Filters,
    /// The policy's name.
    Ipsec(String),
}

/// Whether `policy` selects any of the tunnels on N3.
pub(crate) fn covers_tunnels(policy: &IpsecPolicy, n3: &[IpAddr]) -> bool {
    let takes = |(value, mask): (u16, u16)| (value ^ UPF_GTPU_PORT as u16) & mask == 0;
    let (ours, ports) = match policy.direction {
        Direction::In => (policy.destination, takes(policy.destination_port)),
        Direction::Out => (
            policy.source,
            takes(policy.source_port) && takes(policy.destination_port),
        ),
        Direction::Forward => return false,
    };
    ports && matches!(policy.protocol, 0 | UDP) && n3.iter().any(|it| ours.contains(it))
}

fn covers(policy: &IpsecPolicy, subscribers: IpNet) -> bool {
    let overlaps = |net: IpNet| net.contains(&subscribers) || subscribers.contains(&net);
    policy.direction != Direction::In && (overlaps(policy.source) || overlaps(policy.destination))
}

/// `strays` are the subscribers that are in no pool.
pub(super) fn reason(
    upf: &config::Upf,
    config: &Config,
    host: &Host,
    strays: impl Iterator<Item = IpNet> + Clone,
) -> Option<Reason> {
    let mut protecting = host.filters.policies().iter().filter(|it| it.protects);
    let subscribers = upf.pools().chain(strays);
    let policy = protecting.find(|policy| {
        covers_tunnels(policy, &upf.n3) || subscribers.clone().any(|it| covers(policy, it))
    });
    if let Some(policy) = policy {
        return Some(Reason::Ipsec(policy.name.clone()));
    }
    let families = FAMILIES.into_iter();
    let families = families.filter(|&it| upf.speaks(it == Family::V4) || upf.pools().count() == 0);
    let mut ports = config
        .interfaces
        .iter()
        .filter(|it| it.has_upf())
        .filter_map(|it| host.link_of(it));
    let arriving = ports.any(|port| {
        let is_closed = |pool: IpNet| !host.filters.forwards(port.ifindex, Family::of(pool.addr()));
        (families.clone()).any(|it| host.filters.arriving(port.ifindex, it))
            || upf.pools().any(is_closed)
    });
    // The fast path cannot give Linux a packet for a gateway.
    let leaving = upf.gateways().into_iter().any(|gateway| {
        (host.exits_to(gateway)).any(|it| host.filters.leaving(it, Family::of(gateway)))
    });
    (config.dataplane.host_filters == HostFilterMode::Linux && (arriving || leaving))
        .then_some(Reason::Filters)
}
