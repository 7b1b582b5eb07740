//! The host settings that the chains need: those that twinpath changes, and those it only names.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::Result;
use twinpath_rules::balancer::Balancer;
use twinpath_rules::service::Mode;

use super::Instance;
use crate::backends::sources;
use crate::config::{Config, Upf};
use crate::functions::Kind;
use crate::host::{Family, Link, Links, Route, Settings, Target, sysctl};
use crate::ports::Port;

/// The addresses of the backends of those services that have this `mode`.
pub(super) fn backends(balancer: &Balancer, mode: Mode) -> BTreeSet<IpAddr> {
    let services = balancer.services().iter().filter(|it| it.mode == mode);
    let backends = services.flat_map(|service| &service.backends);
    backends.map(|backend| backend.address.ip()).collect()
}

/// Where the route to each of `backends` leads, if there is one.
pub(super) fn targets<'a>(
    routes: &'a [Route],
    backends: &BTreeSet<IpAddr>,
) -> BTreeMap<IpAddr, &'a Target> {
    let mut covering: Vec<_> = routes
        .iter()
        .map(|route| {
            (
                route,
                backends.range(route.prefix.network()..=route.prefix.broadcast()),
            )
        })
        .filter(|(_, covered)| covered.clone().next().is_some())
        .collect();
    covering.sort_by_key(|(route, _)| route.prefix.prefix_len());
    let mut targets = BTreeMap::new();
    for (route, covered) in covering {
        targets.extend(covered.map(|&backend| (backend, &route.target)));
    }
    targets
}

/// A buffer is released at once, often to a base station that Linux must first resolve. By default
/// Linux would keep only the last hundred packets meanwhile.
fn hold_a_released_buffer(
    settings: &mut Settings,
    upf: &Upf,
    links: &Links,
    link: &Link,
) -> Result<()> {
    /// What Linux charges for a full-size packet in two fragments.
    const PACKET_BYTES: i32 = 4096;
    let wanted = i32::from(upf.buffer_packets) * PACKET_BYTES;
    for &n3 in &upf.n3 {
        let has_n3 = |link: &Link| link.addresses.iter().any(|own| own.net.addr() == n3);
        let elsewhere = links.iter().any(|other| other.ethernet && has_n3(other)) && !has_n3(link);
        let family = Family::of(n3);
        if !elsewhere && sysctl::get(family, &link.name, sysctl::UNRESOLVED_BYTES)? < wanted {
            settings.sysctl(link, family, sysctl::UNRESOLVED_BYTES, wanted)?;
        }
    }
    Ok(())
}

impl Instance {
    /// The chains that what arrives at `link` meets, there or at a port beneath.
    pub(super) fn chains_at<'a>(
        &'a self,
        config: &'a Config,
        link: &'a Link,
    ) -> impl Iterator<Item = &'a [String]> {
        let links = self.routing.links();
        let ports = self.ports.iter().zip(&config.interfaces);
        // A lower device gives a VLAN's frames to its own chain alone.
        let is_it = |port: &Port| port.ifindex == link.ifindex;
        let alone = self
            .ports
            .iter()
            .any(|port| port.options.stacked && is_it(port));
        let ports = ports.filter(move |(port, _)| !alone || is_it(port));
        ports.filter_map(move |(port, interface)| {
            let master = links.get(port.ifindex).and_then(|port| port.master);
            let mut beneath = [Some(port.ifindex), master].into_iter().flatten();
            beneath
                .any(|ifindex| ifindex == link.ifindex || Some(ifindex) == link.lower)
                .then_some(&interface.chain[..])
        })
    }

    /// Why replies that arrive at `link` would not be translated, if so. From an interface without
    /// a chain they pass Linux, and those that it forwards are translated as they leave.
    fn misses_balancer(&self, link: &Link, name: &String, mode: Mode) -> Option<String> {
        let chains: Vec<_> = self.chains_at(&self.config, link).collect();
        let passes_linux = chains.is_empty() && mode == Mode::Dnat;
        let link = &link.name;
        (!passes_linux && !chains.iter().any(|chain| chain.contains(name))).then(|| {
            format!(
                "is behind {link}, where its replies are not translated; \
                 give {link} a chain with `{name}`"
            )
        })
    }

    /// A warning for each place from which replies would not pass their balancer.
    fn untranslated_replies(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for (name, function) in self.functions.iter() {
            let Kind::Balancer(balancer) = &function.kind else {
                continue;
            };
            let mut seen = BTreeSet::new();
            for mode in [Mode::Dnat, Mode::Snat] {
                for (backend, target) in targets(self.routing.routes(), &backends(balancer, mode)) {
                    match target {
                        Target::Local if mode == Mode::Snat => warnings.push(format!(
                            "the backend {backend} is this host, whose replies to a translated \
                             source pass no interface; use `mode = \"dnat\"` for its service"
                        )),
                        Target::Local | Target::Linux => {}
                        Target::Via(hops) => warnings.extend(
                            (hops
                                .iter()
                                .filter_map(|hop| self.routing.links().get(hop.ifindex)))
                            .filter_map(|link| self.misses_balancer(link, name, mode))
                            .filter(|why| seen.insert(why.clone()))
                            .map(|why| format!("the backend {backend} {why}")),
                        ),
                    }
                }
            }
        }
        warnings
    }

    /// For when the routes have changed. It logs only what has not been said.
    pub(super) fn warn_of_untranslated_replies(&mut self) {
        let now = self.untranslated_replies();
        let said = std::mem::replace(&mut self.following.untranslated, now);
        let new = self
            .following
            .untranslated
            .iter()
            .filter(|it| !said.contains(it));
        new.for_each(|warning| tracing::warn!("{warning}"));
    }

    /// Changes what is twinpath's to change, and gives a warning for each thing that is not.
    pub(super) fn set_up_host(&mut self) -> Vec<String> {
        let links = self.routing.links();
        let mut warnings = self.untranslated_replies();
        self.following.untranslated.clone_from(&warnings);
        warnings.extend(self.blocked_probes());
        warnings.extend(sources::warnings(&self.functions, links));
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
            if let Some(upf) = self.config.upf.as_ref().filter(|_| interface.has_upf()) {
                let uppers = links
                    .iter()
                    .filter(|upper| upper.lower == Some(link.ifindex));
                for link in [link].into_iter().chain(uppers) {
                    changes.push(hold_a_released_buffer(&mut self.settings, upf, links, link));
                }
            }
            warnings.extend(
                changes
                    .into_iter()
                    .filter_map(Result::err)
                    .map(|e| format!("{e:#}")),
            );
        }
        warnings.extend(self.upf.iter().flat_map(|upf| upf.warnings(links)));
        warnings.extend(self.nat_warnings());
        warnings
    }
}
