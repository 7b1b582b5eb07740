//! What may be a mistake, depending on the host.

use std::collections::BTreeMap;

use twinpath_core::claims::{Claims, Mode, Packets};
use twinpath_core::config::address::lint_interfaces;
use twinpath_core::config::walk::{Table, Walker};
use twinpath_core::config::{Config, Interface};
use twinpath_core::loading::section_of;
use twinpath_rules::diagnostic::{Diagnostic, quote};

use super::Settings;

pub fn source_interfaces(walker: &mut Walker, root: &Table, config: &Config) {
    for (name, balancer) in config.functions.of::<Settings>() {
        let named = balancer
            .services
            .iter()
            .flat_map(|it| &it.source_interfaces);
        if let Some(section) = section_of(root, name) {
            lint_interfaces(walker, section.key_span(), named.collect(), config);
        }
    }
}

pub fn warnings(config: &Config) -> Vec<Diagnostic> {
    let (balancers, claims) = (config.functions.of::<Settings>(), config.functions.claims());
    let sides = balancers
        .clone()
        .filter_map(|(name, it)| one_sided(config, name, it));
    let probes = balancers.filter_map(|(name, _)| blocked_probes(config, &claims, name));
    sides.chain(probes).collect()
}

fn one_sided(config: &Config, name: &String, balancer: &Settings) -> Option<Diagnostic> {
    balancer.services.iter().find(|it| it.mode != Mode::Dsr)?;
    let (with, without): (Vec<&Interface>, Vec<_>) =
        (config.interfaces.iter()).partition(|it| it.chain.contains(name));
    let ([only], [other, ..]) = (&with[..], &without[..]) else {
        return None;
    };
    let [only, other] = [only, other].map(|it| quote(&it.name));
    Some(Diagnostic::warning(
        format!(
            "only {only} has `{name}` in its chain, so replies that arrive at {other} \
                     are not translated"
        ),
        format!("if backends are behind {other}, add `{name}` to its chain"),
    ))
}

/// Only the routes tell where a backend is, so every chain must drop its replies.
fn blocked_probes(
    config: &Config,
    claims: &BTreeMap<String, Claims>,
    name: &str,
) -> Option<Diagnostic> {
    let mut probed = claims[name].services().iter().flat_map(|it| &it.probed);
    let probed = probed.find(|&&probed| {
        config.interfaces.iter().all(|interface| {
            let mut known =
                (interface.chain.iter().map(|it| &claims[it])).take_while(|it| !it.is_unknown());
            known.any(|it| it.allow_set().blocks(Packets::replies_to_host(probed)))
        })
    })?;
    Some(Diagnostic::warning(
        format!("every chain has a firewall that drops the replies to health probes of {probed}"),
        "if that backend is behind one of these interfaces, add `allow established` to its firewall",
    ))
}
