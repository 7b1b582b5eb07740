//! Fits the balancers' sources to the host: its addresses, and the ports that it uses itself.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail};
use tracing::warn;
use twinpath_core::config::Config;
use twinpath_core::function::Functions;
use twinpath_host::Links;
use twinpath_host::ports::{bound, ephemeral, ranges};
use twinpath_rules::diagnostic::quote;

use crate::config::Settings;
use crate::function::balancers;
use crate::service::Mode;
use crate::tables::SOURCE_PORTS;

const LOWEST: u16 = 1024;
/// Fewer ports than this are not worth having if there are more among the servers'.
const ENOUGH: usize = 1024;

fn is_own(links: &Links, address: IpAddr) -> bool {
    let mut own = links.iter().flat_map(|link| &link.addresses);
    own.any(|own| own.net.addr() == address)
}

/// As many as can be had beside the host's own, as a flood of SYNs goes round them all.
fn default_ports(host: &RangeInclusive<u16>, bound: &BTreeSet<u16>) -> Option<RangeInclusive<u16>> {
    let longest = |ranges: &[&RangeInclusive<u16>]| {
        let runs = ranges.iter().filter_map(|&it| unbound(it.clone(), bound));
        runs.max_by_key(|run| run.len())
    };
    let below = LOWEST..=host.start().saturating_sub(1);
    let quiet = *SOURCE_PORTS.start()..=*SOURCE_PORTS.end().min(below.end());
    let above = match host.end().checked_add(1) {
        Some(first) => first.max(LOWEST)..=u16::MAX,
        None => quiet.clone(),
    };
    let enough = longest(&[&quiet, &above]).filter(|run| run.len() >= ENOUGH);
    enough.or_else(|| longest(&[&below, &above]))
}

/// The longest run of `ports` on which no server of the host listens.
fn unbound(ports: RangeInclusive<u16>, bound: &BTreeSet<u16>) -> Option<RangeInclusive<u16>> {
    let free = ports.filter(|port| !bound.contains(port)).collect();
    ranges(&free).into_iter().max_by_key(|run| run.len())
}

/// Chooses the ports of each balancer that translates sources, or checks the file's choice.
pub(crate) fn settle_ports(config: &mut Config, links: &Links) -> Result<()> {
    for (name, balancer) in config.functions.of_mut::<Settings>() {
        let services = balancer.services.iter().filter(|it| it.mode == Mode::Snat);
        if services.clone().next().is_none() {
            continue;
        }
        // An interface's address is the host's, whatever it will be.
        let named = services.clone().flat_map(|it| &it.source_interfaces);
        let own = services
            .flat_map(|it| &it.sources)
            .filter(|&&it| is_own(links, it));
        let own = own
            .map(ToString::to_string)
            .chain(named.map(|it| quote(it)))
            .next();
        let host = ephemeral()?
            .pop()
            .context("the host has no ephemeral ports")?;
        let bound = bound(false)?;
        let ports = (balancer.source_ports.clone()).or_else(|| default_ports(&host, &bound));
        let ports = ports.unwrap_or(LOWEST..=u16::MAX);
        let overlaps = ports.start() <= host.end() && host.start() <= ports.end();
        if let Some(own) = own.as_ref().filter(|_| overlaps) {
            let [ours, its] = [ports, host].map(|it| format!("{}-{}", it.start(), it.end()));
            bail!(
                "`{name}` would translate to the ports {ours} of {own}, and this host uses {its} \
                 for its own connections\n\
                 help: set `source_ports` outside them, narrow net.ipv4.ip_local_port_range, or \
                 use a source that is only routed to this host"
            );
        }
        if let Some(port) = bound.range(ports.clone()).next().filter(|_| own.is_some()) {
            warn!(
                "this host listens on port {port}, which is among the `source_ports` of `{name}`"
            );
        }
        balancer.source_ports = Some(ports);
    }
    Ok(())
}

/// A warning for each source that replies would not come back to.
pub(crate) fn warnings(functions: &Functions, links: &Links) -> Vec<String> {
    let services = balancers(functions).flat_map(|it| it.services());
    let mut warnings = Vec::new();
    for service in services.filter(|it| it.mode == Mode::Snat) {
        for &source in service
            .sources
            .iter()
            .filter(|&&source| !is_own(links, source))
        {
            let on_link = (links.iter())
                .find(|link| link.addresses.iter().any(|own| own.net.contains(&source)));
            warnings.extend(on_link.map(|link| {
                format!(
                    "the source {source} is in the network of {0}, where nobody answers for it; \
                     run `ip address add {source} dev {0}`",
                    link.name
                )
            }));
        }
    }
    warnings.sort();
    warnings.dedup();
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_ports_are_never_the_hosts() {
        let beside = |host| default_ports(&host, &BTreeSet::new());
        assert_eq!(beside(32_768..=60_999), Some(16_384..=29_999));
        assert_eq!(beside(20_000..=60_999), Some(61_000..=65_535));
        assert_eq!(beside(20_000..=65_535), Some(16_384..=19_999));
        assert_eq!(beside(10_000..=65_000), Some(1024..=9999));
        assert_eq!(beside(1024..=65_000), Some(65_001..=65_535));
        assert_eq!(beside(1024..=65_535), None);
        let servers = [80, 17_000, 27_017].into();
        assert_eq!(
            default_ports(&(32_768..=60_999), &servers),
            Some(17_001..=27_016)
        );
    }
}
