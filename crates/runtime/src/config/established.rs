//! Warns of an `allow established` that cannot do what it was written for.

use twinpath_rules::diagnostic::quote;
use twinpath_rules::rule::Action;
use twinpath_rules::service::{Mode, Service};

use super::walk::Walker;
use super::{AllowSet, Balancer, Config, Firewall, Function, Interface, Packets, UPF};

pub(super) fn check(walker: &mut Walker, config: &Config) {
    for (name, function) in &config.functions {
        let Function::Firewall(firewall) = function else {
            continue;
        };
        let Some(index) = firewall.rules.established() else {
            continue;
        };
        let mut with = config
            .interfaces
            .iter()
            .filter(|it| it.chain.contains(name));
        let fault = is_idle(firewall, index).or_else(|| {
            with.find_map(|here| {
                let mut others = config.interfaces.iter();
                others.find_map(|there| misses_flows(config, name, here, there))
            })
        });
        if let Some((message, help)) = fault {
            let warning = firewall.rules.warning(index, &message, &help);
            walker.report.add(warning);
        }
    }
}

fn is_idle(firewall: &Firewall, index: usize) -> Option<(String, String)> {
    let mut later = firewall.rules.rules[index..].iter();
    let drops = firewall.default == Action::Drop || later.any(|it| it.action == Action::Drop);
    (!drops).then(|| {
        (
            "nothing after this rule drops, so tracking connections for it is in vain".into(),
            "set `default = \"drop\"`, or remove the rule".into(),
        )
    })
}

/// Why the firewall `name`, at `here`, would not know the replies to flows that begin at `there`.
fn misses_flows(
    config: &Config,
    name: &String,
    here: &Interface,
    there: &Interface,
) -> Option<(String, String)> {
    let kind = |name: &String| config.functions.get(name);
    let is_firewall = |name: &String| matches!(kind(name), Some(Function::Firewall(_)));
    let port = quote(&there.name);
    if !there.chain.iter().any(is_firewall) {
        let forwards = |it: &String| {
            it == UPF || matches!(kind(it), Some(Function::Router | Function::Nat(_)))
        };
        return there.chain.iter().any(forwards).then(|| {
            (
                format!(
                    "flows that begin at {port} meet no firewall, so this rule misses their replies"
                ),
                format!("put a firewall into the chain of {port}; one without rules will do"),
            )
        });
    }
    let place = |chain: &[String], name: &String| chain.iter().position(|it| it == name);
    let translates = |it: &&String| {
        *it == UPF || matches!(kind(it), Some(Function::Nat(_) | Function::Balancer(_)))
    };
    let mut translators = here.chain.iter().filter(translates);
    translators.find_map(|translator| {
        let (before, after) = there.chain.split_at(place(&there.chain, translator)?);
        let is_before = place(&here.chain, name) < place(&here.chain, translator);
        let (mirror, side, other) = match is_before {
            true => (after, "before", "after"),
            false => (before, "after", "before"),
        };
        if there.name == here.name || mirror.iter().any(is_firewall) {
            return None;
        }
        let matters = match kind(translator) {
            Some(Function::Balancer(balancer)) => {
                let sides = [std::slice::from_ref(name), &there.chain[..]];
                needs_tracking(config, balancer, sides, is_before)
            }
            // Nothing is translated between two inside interfaces.
            Some(Function::Nat(nat)) => {
                let outside = &nat.outside_interfaces;
                outside.is_empty() || outside.contains(&here.name) || outside.contains(&there.name)
            }
            // Both face data networks, if tunnels are filtered on a third.
            _ => {
                let filters_tunnels = |it: &Interface| {
                    let mut unwrapped = it.chain.iter().skip_while(|it| *it != UPF);
                    it.name != here.name && unwrapped.any(is_firewall)
                };
                !(is_before && config.interfaces.iter().any(filters_tunnels))
            }
        };
        matters.then(|| {
            (
                format!(
                    "this firewall and that of {port} both stand {side} `{translator}`, \
                     so one sees flows with other addresses than the other sees their replies"
                ),
                format!("a chain must mirror the other: move one firewall {other} `{translator}`"),
            )
        })
    })
}

/// Whether some service works in neither direction by the other rules of the firewalls in `sides`,
/// which all stand before the balancer, or all after it.
fn needs_tracking(
    config: &Config,
    balancer: &Balancer,
    sides: [&[String]; 2],
    is_before: bool,
) -> bool {
    let allow_set = |name: &String| AllowSet::named(config, name);
    let [one, other] = sides.map(|side| Vec::from_iter(side.iter().map(allow_set)));
    let passes = |side: &[AllowSet], packets| !side.iter().any(|it| it.blocks(packets));
    let fails = |service: &Service| {
        let protocol = service.protocol.number();
        service.backends.iter().any(|backend| {
            let (to, from) = match is_before {
                true => (service.address, backend.address),
                false => (backend.address, service.address),
            };
            let works = |clients, backends| {
                passes(clients, Packets::to(protocol, to))
                    && passes(backends, Packets::from(protocol, from))
            };
            !works(&one, &other) && !works(&other, &one)
        })
    };
    (balancer.services.iter()).any(|it| it.mode != Mode::Dsr && fails(it))
}
