//! What may be a mistake, depending on the host's routes.

use twinpath_rules::diagnostic::{Diagnostic, quote};
use twinpath_rules::service::Mode;

use super::allow_set::foreseeable;
use super::{AllowSet, Config, Function, Interface, Packets};

impl Config {
    /// Warnings for `check`. A running instance has the routes, and warns only of what is so.
    pub fn lint(&self) -> Vec<Diagnostic> {
        let warning = |(name, function): (&String, &Function)| {
            let Function::Balancer(balancer) = function else {
                return None;
            };
            balancer.services.iter().find(|it| it.mode != Mode::Dsr)?;
            let (with, without): (Vec<&Interface>, Vec<_>) =
                (self.interfaces.iter()).partition(|it| it.chain.contains(name));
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
        };
        let probes = self
            .functions
            .keys()
            .filter_map(|it| self.blocked_probes(it));
        self.functions
            .iter()
            .filter_map(warning)
            .chain(probes)
            .collect()
    }

    /// Only the routes tell where a backend is, so every chain must drop its replies.
    fn blocked_probes(&self, name: &str) -> Option<Diagnostic> {
        let Function::Balancer(balancer) = &self.functions[name] else {
            return None;
        };
        let allow_set = |it: &Interface| {
            let chain = foreseeable(self, &it.chain).iter();
            Vec::from_iter(chain.map(|name| AllowSet::named(self, name)))
        };
        let chains: Vec<_> = self.interfaces.iter().map(allow_set).collect();
        let mut probes = balancer.services.iter().flat_map(Packets::probe_replies);
        let (probed, _) = probes.find(|&(_, replies)| {
            (chains.iter()).all(|chain| chain.iter().any(|it| it.blocks(replies)))
        })?;
        Some(Diagnostic::warning(
            format!(
                "every chain has a firewall that drops the replies to health probes of {probed}"
            ),
            "if that backend is behind one of these interfaces, add `allow established` to its firewall",
        ))
    }
}
