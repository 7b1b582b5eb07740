//! Finds the health probes whose replies a firewall drops.

use std::collections::{BTreeMap, BTreeSet};

use super::Instance;
use super::host_setup::targets;
use crate::config::Packets;
use crate::functions::Kind;
use crate::host::{Link, Target};

impl Instance {
    /// The firewall that drops `packets` when they arrive at `link`, if that is certain.
    fn blocker<'a>(&'a self, link: &'a Link, packets: Packets) -> Option<&'a String> {
        self.chains_at(&self.config, link).find_map(|chain| {
            let kinds = chain
                .iter()
                .map(|name| (name, &self.functions.get(name).kind));
            let mut known =
                kinds.take_while(|(_, it)| !matches!(it, Kind::Rust(_) | Kind::Plugin(_)));
            known.find_map(|(name, kind)| match kind {
                Kind::Firewall { allow_set, .. } => allow_set.blocks(packets).then_some(name),
                _ => None,
            })
        })
    }

    /// A warning for each firewall and link.
    pub(super) fn blocked_probes(&self) -> Vec<String> {
        let services = self.functions.balancers().flat_map(|it| it.services());
        let probes: BTreeMap<_, _> = services.flat_map(Packets::probe_replies).collect();
        let backends = probes.keys().map(|probed| probed.ip()).collect();
        let targets = targets(self.routing.routes(), &backends);
        let (mut warnings, mut seen) = (Vec::new(), BTreeSet::new());
        for (probed, replies) in probes {
            let Some(Target::Via(hops)) = targets.get(&probed.ip()) else {
                continue;
            };
            for link in hops
                .iter()
                .filter_map(|hop| self.routing.links().get(hop.ifindex))
            {
                let (blocker, link) = (self.blocker(link, replies), &link.name);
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
}
