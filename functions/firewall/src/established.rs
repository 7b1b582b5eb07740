//! Warns of an `allow established` that cannot do what it was written for.

use std::collections::BTreeMap;

use twinpath_core::claims::{AllowSet, Claims, Mode, Packets, Service};
use twinpath_core::config::walk::Walker;
use twinpath_core::config::{Config, Interface};
use twinpath_rules::diagnostic::quote;
use twinpath_rules::rule::Action;

use crate::Settings;

type AllClaims = BTreeMap<String, Claims>;

pub fn check(walker: &mut Walker, config: &Config) {
    let mut claims = None;
    for (name, firewall) in config.functions.of::<Settings>() {
        let Some(index) = firewall.rules.established() else {
            continue;
        };
        let claims = claims.get_or_insert_with(|| config.functions.claims());
        let mut with = config
            .interfaces
            .iter()
            .filter(|it| it.chain.contains(name));
        let fault = is_idle(firewall, index).or_else(|| {
            with.find_map(|here| {
                let mut others = config.interfaces.iter();
                others.find_map(|there| misses_flows(config, claims, name, here, there))
            })
        });
        if let Some((message, help)) = fault {
            let warning = firewall.rules.warning(index, &message, &help);
            walker.report.add(warning);
        }
    }
}

fn is_idle(firewall: &Settings, index: usize) -> Option<(String, String)> {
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
    claims: &AllClaims,
    name: &String,
    here: &Interface,
    there: &Interface,
) -> Option<(String, String)> {
    let kind = |name: &String| claims.get(name);
    let is_firewall = |name: &String| kind(name).is_some_and(Claims::is_filter);
    let is_tunnel = |name: &String| kind(name).and_then(Claims::tunnels).is_some();
    let port = quote(&there.name);
    if !there.chain.iter().any(is_firewall) {
        let forwards = |it: &String| {
            matches!(
                kind(it),
                Some(Claims::Routes | Claims::Pool(_) | Claims::Tunnels(_))
            )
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
        matches!(
            kind(it),
            Some(Claims::Services(_) | Claims::Pool(_) | Claims::Tunnels(_))
        )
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
            Some(Claims::Services(services)) => {
                let sides = [std::slice::from_ref(name), &there.chain[..]];
                needs_tracking(claims, services, sides, is_before)
            }
            // Nothing is translated between two inside interfaces.
            Some(Claims::Pool(pool)) => {
                let outside = &pool.outside_interfaces;
                outside.is_empty() || outside.contains(&here.name) || outside.contains(&there.name)
            }
            // Both face data networks, if tunnels are filtered on a third.
            _ => {
                let filters_tunnels = |it: &Interface| {
                    let mut unwrapped = it.chain.iter().skip_while(|it| !is_tunnel(it));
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
/// which all stand before its function, or all after it.
fn needs_tracking(
    claims: &AllClaims,
    services: &[Service],
    sides: [&[String]; 2],
    is_before: bool,
) -> bool {
    let allow_set = |name: &String| {
        claims
            .get(name)
            .map_or(AllowSet::ANYTHING, Claims::allow_set)
    };
    let [one, other] = sides.map(|side| Vec::from_iter(side.iter().map(allow_set)));
    let passes = |side: &[&AllowSet], packets| !side.iter().any(|it| it.blocks(packets));
    let fails = |service: &Service| {
        let protocol = service.protocol;
        service.backends.iter().any(|&backend| {
            let (to, from) = match is_before {
                true => (service.address, backend),
                false => (backend, service.address),
            };
            let works = |clients, backends| {
                passes(clients, Packets::to(protocol, to))
                    && passes(backends, Packets::from(protocol, from))
            };
            !works(&one, &other) && !works(&other, &one)
        })
    };
    services.iter().any(|it| it.mode != Mode::Dsr && fails(it))
}
