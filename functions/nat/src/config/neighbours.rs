//! How a NAT fits the rest of the file: its chains, the UPF and other NATs.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use ipnet::IpNet;
use twinpath_core::claims::{GTPU_PORT, Tunnels};
use twinpath_core::config::address::lint_interfaces;
use twinpath_core::config::walk::{Item, Table, Walker};
use twinpath_core::config::{Config, Interface};
use twinpath_core::loading::section_of;
use twinpath_rules::diagnostic::{quote, suggest};
use twinpath_rules::rule::UDP;

use super::{in_pool, overlap};
use crate::tables::Settings;

/// One NAT, and where the file has it.
pub(super) struct Nat<'a> {
    pub name: &'a str,
    pub settings: &'a Settings,
    section: Item<'a>,
    /// The interfaces whose chains have it.
    pub interfaces: Vec<&'a Interface>,
}

pub(super) fn comes_before(interface: &Interface, first: &str, second: &str) -> bool {
    let mut rest = interface.chain.iter().skip_while(|name| *name != first);
    rest.any(|name| name == second)
}

/// Also gives a NAT that names no outside interfaces those at which it comes before the UPF.
pub fn check(walker: &mut Walker, root: &Table, config: &mut Config) {
    let with = |name: &String| {
        let interfaces = config.interfaces.iter();
        Vec::from_iter(interfaces.filter(|it| it.chain.contains(name)))
    };
    let nats = config.functions.of().filter_map(|(name, settings)| {
        Some(Nat {
            name,
            settings,
            section: section_of(root, name)?,
            interfaces: with(name),
        })
    });
    let nats = Vec::from_iter(nats);
    if nats.is_empty() {
        return;
    }
    let claims = config.functions.claims();
    let upf = claims
        .iter()
        .find_map(|(name, it)| Some((name.as_str(), it.tunnels()?)));
    let mut outsides = std::collections::BTreeMap::new();
    for (at, nat) in nats.iter().enumerate() {
        let named = nat.settings.interfaces.iter().collect();
        lint_interfaces(walker, nat.span("addresses"), named, config);
        let mut outside = nat.settings.outside_interfaces.clone();
        let has_both_sides = nat.has_both_sides(walker, config);
        if let Some(upf) = upf.filter(|(_, upf)| has_both_sides && nat.hides_subscribers(upf)) {
            outside.extend(nat.mirrors_upf(walker, upf, config));
        }
        upf.inspect(|(_, upf)| nat.spares_upf(walker, upf));
        for (name, other) in claims.iter().filter(|(_, it)| !it.services().is_empty()) {
            nat.spares_services(walker, name, other.services());
            if has_both_sides {
                nat.mirrors_services(walker, (name, other.services()), config, &outside);
            }
        }
        nat.passes_firewalls(walker, &claims, &outside);
        outsides.insert(nat.name.to_owned(), outside);
        for other in &nats[..at] {
            let mut pool = nat.settings.addresses.iter();
            let address = pool.find(|&&it| in_pool(other.settings, it.into()));
            let mut named = nat.settings.interfaces.iter();
            let name = named.find(|it| other.settings.interfaces.contains(it));
            if let Some(address) = address
                .map(ToString::to_string)
                .or(name.map(|it| quote(it)))
            {
                let message = format!("{address} is in the pool of {} too", quote(other.name));
                let help = "the two would give out the same ports; give each its own addresses";
                walker.error(nat.span("addresses"), message, help);
            }
        }
    }
    for (name, settings) in config.functions.of_mut::<Settings>() {
        if let Some(interfaces) = outsides.remove(name) {
            settings.outside_interfaces = interfaces;
        }
    }
}

impl Nat<'_> {
    pub(super) fn span(&self, key: &str) -> Range<usize> {
        self.section
            .child(key)
            .map_or(self.section.key_span(), |item| item.span())
    }

    fn names_outside(&self) -> bool {
        self.section.child("outside_interfaces").is_some()
    }

    /// False after an error.
    fn has_both_sides(&self, walker: &mut Walker, config: &Config) -> bool {
        let (name, outside) = (self.name, &self.settings.outside_interfaces);
        let span = self.span("outside_interfaces");
        let has_it = |listed: &&String| self.interfaces.iter().any(|it| it.name == **listed);
        if let Some(listed) = outside.iter().find(|listed| !has_it(listed)) {
            let known: Vec<_> = config.interfaces.iter().map(|it| &*it.name).collect();
            let (fault, help) = match known.contains(&&**listed) {
                true => (
                    format!("lacks `{name}` in its chain, so no reply would be translated"),
                    format!("add `{name}` to its chain"),
                ),
                false => ("is no `[[interface]]`".into(), suggest(listed, &known)),
            };
            walker.error(span, format!("{} {fault}", quote(listed)), help);
            return false;
        }
        if self.interfaces.iter().all(|it| outside.contains(&it.name)) {
            let message = format!("all interfaces with `{name}` are outside, so it has no inside");
            let help = format!("add `{name}` to the chain of the inside hosts' interface");
            walker.error(span, message, help);
            return false;
        }
        let ([only], false) = (&self.interfaces[..], self.names_outside()) else {
            return true;
        };
        let message = format!(
            "only {} has `{name}` in its chain: the return side lacks it, and replies would not be \
             translated",
            quote(&only.name)
        );
        let help = format!(
            "add `{name}` to the chain of the other side's interface; if both sides are on this \
             one, say so with `outside_interfaces = []`"
        );
        match config.interfaces.len() {
            1 => walker.warn(span, message, help),
            _ => walker.error(span, message, help),
        }
        config.interfaces.len() == 1
    }

    fn hides_subscribers(&self, tunnels: &Tunnels) -> bool {
        let mut pools = tunnels.subscribers.iter();
        pools.any(|pool| match pool {
            IpNet::V4(pool) => self.settings.inside.iter().any(|net| overlap(net, pool)),
            IpNet::V6(_) => false,
        })
    }

    /// Gives the interfaces that are outside by default.
    fn mirrors_upf(
        &self,
        walker: &mut Walker,
        (upf, tunnels): (&str, &Tunnels),
        config: &Config,
    ) -> Vec<String> {
        let (name, span) = (self.name, self.span("inside"));
        let ordered = |first, second| {
            let interfaces = self.interfaces.iter();
            Vec::from_iter(interfaces.filter(|it| comes_before(it, first, second)))
        };
        let (up, down) = (ordered(upf, name), ordered(name, upf));
        if up.is_empty() {
            walker.error(
                span,
                format!("no chain has `{name}` after `upf`, so subscribers' packets would leave untranslated"),
                format!("give the base stations' interface `chain = [\"upf\", \"{name}\"]`"),
            );
            return Vec::new();
        } else if down.is_empty() && self.interfaces.len() > 1 {
            walker.error(
                span,
                format!("no chain has `{name}` before `upf`, so the UPF would see replies before they are translated"),
                format!("give the data network's interface `chain = [\"{name}\", \"upf\"]`"),
            );
            return Vec::new();
        }
        let serves_a_network = |it: &Interface| tunnels.network_interfaces.contains(&it.name);
        let mut others = config.interfaces.iter().filter(|it| it.has(upf));
        if let Some(bare) = others.find(|it| !self.interfaces.contains(it) && !serves_a_network(it))
        {
            walker.warn(
                span,
                format!("{} has `upf` without `{name}`, so what subscribers send through it leaves untranslated", quote(&bare.name)),
                format!("add `{name}` to its chain"),
            );
        }
        let down = down.iter().filter(|_| !self.names_outside());
        down.map(|it| it.name.clone()).collect()
    }

    pub(super) fn forwards(&self, protocol: u8, address: SocketAddr) -> bool {
        let mut forwards = self.settings.forwards.iter();
        forwards.any(|it| it.protocol == protocol && address == it.outside.into())
    }

    fn spares_upf(&self, walker: &mut Walker, tunnels: &Tunnels) {
        for pool in &tunnels.subscribers {
            let mut addresses = self.settings.addresses.iter().copied().map(IpAddr::V4);
            if let Some(address) = addresses.find(|address| pool.contains(address)) {
                let message = format!("{address} is in the UPF's pool {pool}");
                let help = "a subscriber could be given it; use an address outside `ue_pools`";
                walker.error(self.span("addresses"), message, help);
            }
        }
        let n3 = tunnels.ends.iter().map(|&ip| (ip, GTPU_PORT).into());
        let mut own = n3.chain(tunnels.signalling.iter().copied());
        if let Some(address) = own.find(|&address| self.forwards(UDP, address)) {
            let message = format!("{address} is forwarded, and the UPF listens there");
            walker.error(self.span("forward"), message, "forward another port");
        }
    }
}
