//! How a NAT fits another function's services: their addresses, and their order in the chains.

use std::net::IpAddr;

use twinpath_core::claims::{Mode, Service};
use twinpath_core::config::walk::Walker;
use twinpath_core::config::{Config, Interface};
use twinpath_rules::diagnostic::quote;
use twinpath_rules::rule::Protocol;

use super::in_pool;
use super::neighbours::{Nat, comes_before};

impl Nat<'_> {
    pub(super) fn spares_services(&self, walker: &mut Walker, name: &str, services: &[Service]) {
        let (nat, settings) = (self.name, self.settings);
        for service in services {
            let (address, protocol) = (service.address, Protocol::Number(service.protocol));
            if self.forwards(service.protocol, address) {
                let message =
                    format!("{address} is forwarded, and is a {protocol} service of `{name}` too");
                walker.error(self.span("forward"), message, "remove one of the two");
            } else if in_pool(settings, address.ip())
                && settings.port_range().contains(&address.port())
            {
                walker.error(
                    self.span("addresses"),
                    format!("`{nat}` could give out {address}, which is a service of `{name}`"),
                    "set `ports` to a range without that port, or use another address",
                );
            }
            let mut sources = service
                .sources
                .iter()
                .filter(|_| service.mode == Mode::Snat);
            let source = sources.find(|&&source| in_pool(settings, source));
            let mut named = service
                .source_interfaces
                .iter()
                .filter(|_| address.is_ipv4());
            let name = named.find(|it| settings.interfaces.contains(it));
            if let Some(source) = source.map(ToString::to_string).or(name.map(|it| quote(it))) {
                let message = format!("{source} is the source of the service {address} too");
                let help = "the two would give out the same ports; give each its own addresses";
                walker.error(self.span("addresses"), message, help);
            }
        }
    }

    fn hides(&self, address: IpAddr) -> bool {
        matches!(address, IpAddr::V4(v4) if self.settings.is_inside(v4))
    }

    /// Replies must be translated back in the reverse order.
    pub(super) fn mirrors_services(
        &self,
        walker: &mut Walker,
        (name, services): (&String, &[Service]),
        config: &Config,
        outside: &[String],
    ) {
        let services = services.iter();
        let services = services.filter(|it| it.mode != Mode::Dsr && it.address.is_ipv4());
        let mut backends = services.clone().flat_map(|it| &it.backends);
        let hidden = backends.find(|it| self.hides(it.ip()));
        let inside = config.interfaces.iter();
        let inside: Vec<_> = inside.filter(|it| !outside.contains(&it.name)).collect();
        let fault = hidden.and_then(|it| self.takes_replies(it.ip(), name, &inside, outside));
        if let Some((message, help)) = fault {
            return walker.error(self.span("inside"), message, help);
        }

        let nat = self.name;
        let count = |first, second| {
            let interfaces = self.interfaces.iter();
            interfaces
                .filter(|it| comes_before(it, first, second))
                .count()
        };
        let (nat_first, other_first) = (count(nat, name), count(name, nat));
        let is_forwarded_to = |service: &&Service| {
            self.settings
                .forwards
                .iter()
                .any(|it| (it.protocol, it.inside.into()) == (service.protocol, service.address))
        };
        if nat_first == 0 && other_first > 0 {
            if let Some(Service { address, .. }) = services.clone().find(is_forwarded_to) {
                return walker.error(
                    self.span("forward"),
                    format!("a forward leads to the service {address}, but no chain has `{name}` after `{nat}`"),
                    format!("put `{name}` after `{nat}` in the outside's chain, and name that in `outside_interfaces`"),
                );
            }
        }

        let side = match (nat_first, other_first) {
            (2.., 0) => "after",
            (0, 2..) => "before",
            _ => return,
        };
        let is_translated_twice = |service: &&Service| {
            let leaves = |ip: IpAddr| {
                let mut except = self.settings.except.iter();
                !self.hides(ip)
                    && !matches!(ip, IpAddr::V4(v4) if except.any(|it| it.contains(&v4)))
            };
            // NAT leaves alone what the balancer has given an outside source.
            let is_spared = other_first > 0
                && service.mode == Mode::Snat
                && !service.sources.iter().any(|&it| self.hides(it));
            !is_spared && service.backends.iter().any(|it| leaves(it.ip()))
        };
        if let Some(Service { address, .. }) = services.clone().find(is_translated_twice) {
            walker.warn(
                self.span("inside"),
                format!("`{name}` stands {side} `{nat}` on both sides, so inside clients of {address} get no replies from backends that are outside"),
                format!("put `{name}` before `{nat}` in the inside's chain, and after it in the outside's"),
            );
        }
    }

    /// Why the replies of `backend` may meet NAT first. Any of `inside` may be where it is.
    fn takes_replies(
        &self,
        backend: IpAddr,
        name: &String,
        inside: &[&Interface],
        outside: &[String],
    ) -> Option<(String, String)> {
        let nat = self.name;
        let cure = format!("give the backends' interface `chain = [\"{name}\", \"{nat}\"]`");
        let wrong = inside.iter().find(|it| comes_before(it, nat, name));
        if wrong.is_none() && inside.iter().any(|it| it.chain.contains(name)) {
            return None;
        }
        let place = wrong.map_or(String::new(), |it| format!("at {} ", quote(&it.name)));
        let message = format!(
            "the backend {backend} is inside, and `{nat}` would take its replies {place}before \
             `{name}` has seen them"
        );
        let help = match wrong.filter(|_| outside.is_empty()) {
            Some(it) => format!(
                "{cure}; if {} faces the outside, say so in `outside_interfaces`",
                quote(&it.name)
            ),
            None => cure,
        };
        Some((message, help))
    }
}
