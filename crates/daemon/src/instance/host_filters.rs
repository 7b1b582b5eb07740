//! Which of the host's filters bear on what this instance forwards, and telling of them.

use std::collections::{BTreeMap, BTreeSet};

use tracing::{info, warn};
use twinpath_core::claims::{Claims, Mode, Service};
use twinpath_core::config::{HostFilterMode, Interface, PolicyRules};
use twinpath_host::filters::{Crossing, FAMILIES, HostFilter, IpsecPolicy, Kind, Listing, Summary};
use twinpath_host::{Family, Link};

use super::Instance;
use crate::conntrack_fixup::{FastPath, Ingresses};
use crate::explain::{Explanation, Outcome, Tuple};
use crate::ports::Port;

/// What the log last said of each kind of filter.
pub(super) type Logged = BTreeMap<Kind, String>;

impl Instance {
    /// A port's device, and those above it that get what its chain has handled.
    fn devices_of(&self, port: &Port) -> Vec<&Link> {
        let links = self.routing.links();
        let own = links.get(port.ifindex);
        let mut devices = Vec::from_iter(own);
        devices.extend(own.and_then(|link| links.get(link.master?)));
        let is_above = |link: &&Link| {
            link.ethernet
                && devices.iter().any(|it| link.lower == Some(it.ifindex))
                && self.ports.iter().all(|it| it.ifindex != link.ifindex)
        };
        let above = Vec::from_iter(links.iter().filter(is_above));
        [devices, above].concat()
    }

    /// Whether the chain of `interface` sends packets of `family` on by the routes. Of its
    /// services, only those count that `counts` takes.
    fn chain_forwards(
        &self,
        port: &Port,
        interface: &Interface,
        family: Family,
        counts: fn(&Service) -> bool,
    ) -> bool {
        let speaks = || {
            let mut addresses = self
                .devices_of(port)
                .into_iter()
                .flat_map(|it| &it.addresses);
            addresses.any(|it| it.is_global() && Family::of(it.net.addr()) == family)
        };
        let mut claims = (interface.chain.iter()).map(|name| &self.functions.get(name).claims);
        claims.any(|claims| match claims {
            Claims::Routes => speaks(),
            Claims::Pool(_) => family == Family::V4,
            Claims::Services(services) => {
                (services.iter()).any(|it| Family::of(it.address.ip()) == family && counts(it))
            }
            Claims::Tunnels(tunnels) => tunnels.speak(family),
            // Only its packets show whether it does.
            Claims::Unknown { .. } => {
                let counters = self.routing.instance.counters(port.options.index);
                let slow = |name: &str| name.starts_with("slow_");
                speaks() && counters.iter().any(|it| slow(it.name) && it.value > 0)
            }
            Claims::Filter(_) | Claims::Nothing => false,
        })
    }

    fn crossings(&self) -> Vec<Crossing<'_>> {
        let ports = self.ports.iter().zip(&self.config.interfaces);
        let crossings = ports.filter(|(port, _)| !port.is_gone()).map(|(port, it)| {
            let families = |counts| {
                let forwards = |family: &Family| self.chain_forwards(port, it, *family, counts);
                FAMILIES.into_iter().filter(forwards).collect()
            };
            Crossing {
                devices: self.devices_of(port),
                name: &it.name,
                arriving: families(|_| true),
                leaving: Vec::new(),
                routed: families(|it| it.mode != Mode::Dsr),
                tunnels: it
                    .chain
                    .iter()
                    .any(|name| match &self.functions.get(name).claims {
                        Claims::Services(services) => {
                            services.iter().any(|it| it.mode == Mode::Dsr)
                        }
                        claims => claims.tunnels().is_some(),
                    }),
            }
        });
        let mut crossings = Vec::from_iter(crossings);
        // What arrives at any may leave by any.
        let forwarded = Vec::from_iter(crossings.iter().flat_map(|it| it.arriving.clone()));
        (crossings.iter_mut()).for_each(|it| it.leaving.clone_from(&forwarded));
        crossings
    }

    /// Those at `crossings`, with the IPsec policies that `selects` takes.
    fn filters_at(
        &self,
        crossings: &[Crossing],
        selects: impl Fn(&IpsecPolicy, &Crossing) -> bool,
    ) -> Vec<HostFilter> {
        let (mut listing, settings) = (Listing::default(), &self.config.dataplane);
        for at in crossings {
            let bypassed = settings.host_filters == HostFilterMode::Ignore;
            listing.add_filters(&self.host_filters, at, bypassed);
            if at.arriving.is_empty() {
                continue;
            }
            let policies = self.host_filters.policies().iter();
            listing.add_policies(policies.filter(|it| selects(it, at)), at.name);
            for rule in self.routing.policy() {
                let bypassed = settings.policy_rules == PolicyRules::Ignore;
                listing.add(Kind::PolicyRouting, rule, at.name, bypassed);
            }
        }
        listing.finish()
    }

    pub(super) fn list_host_filters(&self) -> Vec<HostFilter> {
        self.filters_at(&self.crossings(), |policy, at| {
            at.arriving.contains(&Family::of(policy.source.addr()))
        })
    }

    /// Acts on what has changed since the last call.
    pub(super) fn follow_host_filters(&mut self) {
        self.fix_up_conntrack();
        self.log_host_filters();
    }

    pub(super) fn fix_up_conntrack(&mut self) {
        (self.conntrack_fixup).follow(self.fast_path(), &self.functions);
    }

    pub(super) fn fast_path(&self) -> FastPath {
        let ignores = self.config.dataplane.host_filters == HostFilterMode::Ignore;
        let slow_paths = self.managers.iter().filter_map(|it| it.slow_path());
        let mut devices = BTreeSet::from_iter(slow_paths.map(|it| it.ifindex));
        let mut fast = Ingresses::new();
        for at in self.crossings() {
            for ifindex in at.devices.iter().map(|it| it.ifindex) {
                let is_fast = |it: &&Family| ignores || !self.host_filters.arriving(ifindex, **it);
                fast.extend(at.arriving.iter().filter(is_fast).map(|&it| (ifindex, it)));
                devices.insert(ifindex);
            }
        }
        FastPath {
            ingresses: fast,
            devices,
            ignores_rules: ignores,
        }
    }

    fn log_host_filters(&mut self) {
        let filters = self.list_host_filters();
        // The routing tells of policy rules.
        let summaries = Summary::all(&filters).filter(|it| it.kind() != Kind::PolicyRouting);
        let now =
            Logged::from_iter(summaries.map(|it| (it.kind(), format!("{it}; {}", it.help()))));
        for (kind, sentence) in &now {
            if self.logged_filters.get(kind) != Some(sentence) {
                warn!("{sentence}");
            }
        }
        for kind in self
            .logged_filters
            .keys()
            .filter(|it| !now.contains_key(it))
        {
            info!("forwarded packets no longer meet {}", kind.subject());
        }
        self.logged_filters = now;
    }

    /// Those that have decided the way of an explained packet, or that it bypasses.
    pub(super) fn filters_on_the_way(&self, way: &Explanation) -> Vec<HostFilter> {
        let Some(egress) = way.steps.last().filter(|step| step.function == "egress") else {
            return Vec::new();
        };
        let changes = way.steps.iter().filter_map(|step| step.becomes);
        let forms = Vec::from_iter([way.packet].into_iter().chain(changes));
        let destination = forms[forms.len() - 1].destination.ip();
        let route = self.routing.routes().route_to(destination.into());
        let hops = route.map_or(&[][..], |it| it.target.hops());
        let mut crossings = self.crossings();
        for at in &mut crossings {
            let arrives = at.name == way.interface;
            let leaves = hops
                .iter()
                .any(|hop| at.devices.iter().any(|it| it.ifindex == hop.ifindex));
            at.arriving = Vec::from_iter(arrives.then(|| Family::of(way.packet.source.ip())));
            at.tunnels &= arrives;
            at.routed.retain(|it| at.arriving.contains(it));
            at.leaving = Vec::from_iter(leaves.then(|| Family::of(destination)));
        }
        // A function with tunnels steps aside for a policy with all its packets, whichever that selects.
        let mut met = way
            .steps
            .iter()
            .filter_map(|it| self.functions.find(&it.function));
        let is_tunnelled = met.any(|it| it.claims.tunnels().is_some());
        let slow_path = self.managers.iter().find_map(|it| it.slow_path());
        let yields_to = slow_path
            .filter(|_| is_tunnelled)
            .and_then(|it| it.yields_to);
        let mut filters = self.filters_at(&crossings, |policy, _| {
            yields_to.as_ref() == Some(&policy.name)
                || (forms.iter()).any(
                    |&Tuple {
                         protocol,
                         source,
                         destination,
                     }| { policy.selects(protocol, source, destination) },
                )
        });
        let counted = |name: &str| {
            egress
                .events
                .iter()
                .chain(&egress.reason)
                .any(|it| it == name)
        };
        filters.retain(|it| match it.kind {
            _ if it.bypassed => way.outcome == Outcome::Sent,
            Kind::Ipsec if yields_to.is_some() && counted("slow_host_filter") => true,
            Kind::Ipsec => counted("slow_ipsec") || counted("ipsec_required"),
            Kind::PolicyRouting => counted("slow_no_route"),
            _ => counted("slow_host_filter"),
        });
        // It does so too for a filter on another interface, or of the other IP version.
        if filters.is_empty() && is_tunnelled && counted("slow_host_filter") {
            return self.list_host_filters();
        }
        filters
    }
}
