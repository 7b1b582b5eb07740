//! When the UPF steps aside: it then leaves its packets to Linux, which brings them to the slow
//! path. So the host's rules see subscribers' packets unwrapped, and the tunnels as the host's own.

use ipnet::IpNet;
use twinpath_core::claims::covers_tunnels;
use twinpath_core::config::{Config, HostFilterMode};
use twinpath_core::host::Host;
use twinpath_host::Family;
use twinpath_host::filters::{Direction, FAMILIES, IpsecPolicy};

use crate::config::{self, UPF};

/// Why it does.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Reason {
    /// Those are reported with the ports.
    Filters,
    /// The policy's name.
    Ipsec(String),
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
    let families = families.filter(|&it| upf.tunnels().speak(it) || upf.pools().count() == 0);
    let mut ports = config
        .interfaces
        .iter()
        .filter(|it| it.has(UPF))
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
