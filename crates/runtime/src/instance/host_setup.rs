//! The host settings that the chains need: those that twinpath changes, and those it only names.

use std::collections::BTreeSet;

use anyhow::Result;

use super::Instance;
use crate::functions::{Functions, Kind};
use crate::host::{Family, Link, Links, Settings, sysctl};

const STRICT_RP_FILTER: i32 = 1;
const LOOSE_RP_FILTER: i32 = 2;

/// Whether a chain sends packets of `family` on by the routes, and whether it translates them.
fn needs(functions: &Functions, chain: &[String], link: &Link, family: Family) -> (bool, bool) {
    let mut kinds = chain.iter().map(|name| &functions.get(name).kind);
    let translates = kinds.clone().any(|kind| match kind {
        Kind::Balancer(balancer) => balancer
            .services()
            .iter()
            .any(|service| Family::of(service.address.ip()) == family),
        _ => false,
    });
    let mut addresses = link.addresses.iter().map(|address| address.net.addr());
    let speaks = addresses.any(|address| {
        let link_local = matches!(address, std::net::IpAddr::V6(v6) if v6.is_unicast_link_local());
        Family::of(address) == family && !link_local
    });
    (
        translates || (speaks && kinds.any(|kind| matches!(kind, Kind::Router))),
        translates,
    )
}

/// A reply that the fast path cannot send reaches Linux with the service's address as its source,
/// on the backends' side. Linux must not take that for a forgery.
fn admit_translated(settings: &mut Settings, link: &Link) -> Result<()> {
    settings.sysctl(link, Family::V4, "accept_local", 1)?;
    if sysctl::rp_filter(link)? == STRICT_RP_FILTER {
        settings.sysctl(link, Family::V4, "rp_filter", LOOSE_RP_FILTER)?;
    }
    Ok(())
}

fn local_backends(functions: &Functions, links: &Links) -> impl Iterator<Item = String> {
    let services = functions
        .balancers()
        .flat_map(|balancer| balancer.services());
    let backends: BTreeSet<_> = services
        .flat_map(|s| &s.backends)
        .map(|b| b.address.ip())
        .collect();
    let own = links
        .iter()
        .flat_map(|link| &link.addresses)
        .map(|address| address.net.addr());
    own.filter(move |address| backends.contains(address))
        .map(|address| {
            format!(
                "the backend {address} is this host, whose replies this version does not translate"
            )
        })
}

impl Instance {
    /// Changes what is twinpath's to change, and gives a warning for each thing that is not.
    pub(super) fn set_up_host(&mut self) -> Vec<String> {
        let links = self.routing.links();
        let mut warnings: Vec<_> = local_backends(&self.functions, links).collect();
        for (port, interface) in self.ports.iter().zip(&self.config.interfaces) {
            let Some(link) = links.get(port.ifindex) else {
                continue;
            };
            let name = &link.name;
            let mut changes = Vec::new();
            if !link.up {
                warnings.push(format!(
                    "{name} is down; bring it up with `ip link set dev {name} up`"
                ));
            }
            // A tag that the NIC strips reaches neither XDP nor a socket, and so would be lost.
            if links.has_vlans(link.ifindex) {
                changes.push(self.settings.rx_vlan_offload(link, false));
            }
            for (family, switch) in [
                (Family::V4, "net.ipv4.ip_forward"),
                (Family::V6, "net.ipv6.conf.all.forwarding"),
            ] {
                let (forwards, translates) = needs(&self.functions, &interface.chain, link, family);
                if forwards && sysctl::forwarding(link, family).is_ok_and(|on| !on) {
                    warnings.push(format!(
                        "{name}: IP forwarding is off, so Linux drops what the fast path leaves to \
                         it, such as packets for a neighbour that is not resolved yet; \
                         run `sysctl -w {switch}=1`"
                    ));
                }
                if translates && family == Family::V4 {
                    let vlans = links
                        .iter()
                        .filter(|upper| upper.lower == Some(link.ifindex));
                    let arrivals = [link].into_iter().chain(vlans);
                    changes.extend(arrivals.map(|link| admit_translated(&mut self.settings, link)));
                }
            }
            warnings.extend(
                changes
                    .into_iter()
                    .filter_map(Result::err)
                    .map(|e| format!("{e:#}")),
            );
        }
        warnings
    }
}
