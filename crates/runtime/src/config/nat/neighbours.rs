//! How a NAT fits the rest of the file: its chains, the UPF and other NATs.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use ipnet::IpNet;
use nix::net::if_::if_nametoindex;
use twinpath_datapath::layout::UPF_GTPU_PORT;
use twinpath_rules::diagnostic::{quote, suggest};
use twinpath_rules::nat::Settings;
use twinpath_rules::rule::UDP;

use super::{in_pool, overlap};
use crate::config::walk::{Item, Table, Walker};
use crate::config::{Config, Function, Interface, UPF, Upf};

const PFCP_PORT: u16 = 8805;

/// One NAT, and where the file has it.
pub(super) struct Nat<'a> {
    pub name: &'a str,
    pub settings: &'a Settings,
    section: Item<'a>,
    /// The interfaces whose chains have it.
    pub interfaces: Vec<&'a Interface>,
}

/// The value of `key`, if `item` is a table that has it. What is amiss has been reported.
fn child<'a>(item: Item<'a>, key: &str) -> Option<Item<'a>> {
    item.entries().find(|entry| entry.key == key)
}

fn section<'a>(root: &Table<'a>, name: &str) -> Option<Item<'a>> {
    let named = root.get("function").and_then(|all| child(all, name));
    named.or(root.get(name))
}

pub(super) fn comes_before(interface: &Interface, first: &str, second: &str) -> bool {
    let mut rest = interface.chain.iter().skip_while(|name| *name != first);
    rest.any(|name| name == second)
}

/// Warns of names that stand for addresses, and that neither the file nor this host has.
fn lint_interfaces(
    walker: &mut Walker,
    span: Range<usize>,
    named: BTreeSet<&String>,
    config: &Config,
) {
    let known: Vec<_> = config.interfaces.iter().map(|it| &*it.name).collect();
    for name in named {
        if !known.contains(&&**name) && if_nametoindex(&**name).is_err() {
            let message = format!(
                "{} is no address, no `[[interface]]` and no interface of this host now; \
                 flows that need its address are dropped until it has one",
                quote(name)
            );
            walker.warn(span.clone(), message, suggest(name, &known));
        }
    }
}

/// Also gives a NAT that names no outside interfaces those at which it comes before the UPF.
pub(in crate::config) fn check(walker: &mut Walker, root: &Table, config: &mut Config) {
    let with = |name: &String| {
        let interfaces = config.interfaces.iter();
        Vec::from_iter(interfaces.filter(|it| it.chain.contains(name)))
    };
    let (mut nats, mut balancers) = (Vec::new(), Vec::new());
    for (name, function) in &config.functions {
        match (function, section(root, name)) {
            (Function::Nat(settings), Some(section)) => nats.push(Nat {
                name,
                settings,
                section,
                interfaces: with(name),
            }),
            (Function::Balancer(balancer), _) => balancers.push((name, balancer)),
            _ => {}
        }
    }
    for &(name, balancer) in &balancers {
        let named = balancer
            .services
            .iter()
            .flat_map(|it| &it.source_interfaces);
        if let Some(section) = section(root, name) {
            lint_interfaces(walker, section.key_span(), named.collect(), config);
        }
    }
    let mut outsides = Vec::new();
    for (at, nat) in nats.iter().enumerate() {
        let named = nat.settings.interfaces.iter().collect();
        lint_interfaces(walker, nat.span("addresses"), named, config);
        let upf = config.upf.as_ref();
        let mut outside = nat.settings.outside_interfaces.clone();
        let has_both_sides = nat.has_both_sides(walker, config);
        if let Some(upf) = upf.filter(|upf| has_both_sides && nat.hides_subscribers(upf)) {
            outside.extend(nat.mirrors_upf(walker, upf, config));
        }
        upf.inspect(|upf| nat.spares_upf(walker, upf));
        for (name, balancer) in &balancers {
            nat.spares_balancer(walker, name, balancer);
            if has_both_sides {
                nat.mirrors_balancer(walker, (name, balancer), config, &outside);
            }
        }
        nat.passes_firewalls(walker, config, &outside);
        outsides.push((nat.name.to_owned(), outside));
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
    for (name, interfaces) in outsides {
        if let Some(Function::Nat(settings)) = config.functions.get_mut(&name) {
            settings.outside_interfaces = interfaces;
        }
    }
}

impl Nat<'_> {
    pub(super) fn span(&self, key: &str) -> Range<usize> {
        child(self.section, key).map_or(self.section.key_span(), |item| item.span())
    }

    fn names_outside(&self) -> bool {
        child(self.section, "outside_interfaces").is_some()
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

    fn hides_subscribers(&self, upf: &Upf) -> bool {
        let mut pools = upf.networks.iter().flat_map(|network| &network.ue_pools);
        pools.any(|pool| match pool {
            IpNet::V4(pool) => self.settings.inside.iter().any(|net| overlap(net, pool)),
            IpNet::V6(_) => false,
        })
    }

    /// Gives the interfaces that are outside by default.
    fn mirrors_upf(&self, walker: &mut Walker, upf: &Upf, config: &Config) -> Vec<String> {
        let (name, span) = (self.name, self.span("inside"));
        let ordered = |first, second| {
            let interfaces = self.interfaces.iter();
            Vec::from_iter(interfaces.filter(|it| comes_before(it, first, second)))
        };
        let (up, down) = (ordered(UPF, name), ordered(name, UPF));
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
        let serves_a_network = |it: &Interface| {
            (upf.networks.iter()).any(|network| network.interface.as_ref() == Some(&it.name))
        };
        let mut others = config.interfaces.iter().filter(|it| it.has_upf());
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

    fn spares_upf(&self, walker: &mut Walker, upf: &Upf) {
        for pool in upf.networks.iter().flat_map(|network| &network.ue_pools) {
            let mut addresses = self.settings.addresses.iter().copied().map(IpAddr::V4);
            if let Some(address) = addresses.find(|address| pool.contains(address)) {
                let message = format!("{address} is in the UPF's pool {pool}");
                let help = "a subscriber could be given it; use an address outside `ue_pools`";
                walker.error(self.span("addresses"), message, help);
            }
        }
        let n3 = upf.n3.iter().map(|&ip| (ip, UPF_GTPU_PORT as u16).into());
        let mut own = n3.chain(upf.n4.iter().map(|&ip| (ip, PFCP_PORT).into()));
        if let Some(address) = own.find(|&address| self.forwards(UDP, address)) {
            let message = format!("{address} is forwarded, and the UPF listens there");
            walker.error(self.span("forward"), message, "forward another port");
        }
    }
}
