//! Finds the backends' replies that would miss their balancer, or that a firewall drops.

use std::collections::BTreeSet;

use twinpath_core::claims::{Mode, Packets};
use twinpath_core::manager::Running;
use twinpath_host::{Link, Target};

use crate::tables::Balancer;

/// Why replies that arrive at `link` would not be translated, if so. From an interface without
/// a chain they pass Linux, and those that it forwards are translated as they leave.
fn misses_balancer(now: &Running, link: &Link, name: &String, mode: Mode) -> Option<String> {
    let chains: Vec<_> = now.host.chains_at(link).collect();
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
pub fn untranslated(now: &Running) -> Vec<String> {
    let mut warnings = Vec::new();
    for (name, _) in now.functions.of::<Balancer>() {
        let claims = &now.functions.get(name).claims;
        let mut seen = BTreeSet::new();
        for mode in [Mode::Dnat, Mode::Snat] {
            for (backend, target) in now.host.targets(&claims.backends(mode)) {
                match target {
                    Target::Local if mode == Mode::Snat => warnings.push(format!(
                        "the backend {backend} is this host, whose replies to a translated \
                             source pass no interface; use `mode = \"dnat\"` for its service"
                    )),
                    Target::Local | Target::Linux => {}
                    Target::Via(hops) => warnings.extend(
                        (hops
                            .iter()
                            .filter_map(|hop| now.host.links.get(hop.ifindex)))
                        .filter_map(|link| misses_balancer(now, link, name, mode))
                        .filter(|why| seen.insert(why.clone()))
                        .map(|why| format!("the backend {backend} {why}")),
                    ),
                }
            }
        }
    }
    warnings
}

/// The firewall that drops `packets` when they arrive at `link`, if that is certain.
fn blocker<'a>(now: &'a Running, link: &Link, packets: Packets) -> Option<&'a String> {
    let claims = |name: &String| &now.functions.get(name).claims;
    now.host.chains_at(link).find_map(|chain| {
        let mut known = chain.iter().take_while(|it| !claims(it).is_unknown());
        known.find(|it| claims(it).allow_set().blocks(packets))
    })
}

/// A warning for each firewall and link.
pub fn blocked_probes(now: &Running) -> Vec<String> {
    let services = now.functions.claims().flat_map(|it| it.services());
    let probes = BTreeSet::from_iter(services.flat_map(|it| &it.probed).copied());
    let targets = now
        .host
        .targets(&probes.iter().map(|probed| probed.ip()).collect());
    let (mut warnings, mut seen) = (Vec::new(), BTreeSet::new());
    for probed in probes {
        let Some(Target::Via(hops)) = targets.get(&probed.ip()) else {
            continue;
        };
        for link in hops
            .iter()
            .filter_map(|hop| now.host.links.get(hop.ifindex))
        {
            let (blocker, link) = (
                blocker(now, link, Packets::replies_to_host(probed)),
                &link.name,
            );
            if let Some(name) = blocker.filter(|&name| seen.insert((name, link))) {
                warnings.push(format!(
                    "{probed} is behind {link}, where `{name}` drops the replies to its health \
                         probes; add `allow established` to the rules of `{name}`"
                ));
            }
        }
    }
    warnings
}
