//! What may be a mistake, depending on the host's routes.

use twinpath_rules::diagnostic::{Diagnostic, quote};
use twinpath_rules::service::Mode;

use super::{Config, Function, Interface};

impl Config {
    /// Warnings for `check`. A running instance has the routes, and warns only of what is so.
    pub fn doubts(&self) -> Vec<Diagnostic> {
        let doubt = |(name, function): (&String, &Function)| {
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
        self.functions.iter().filter_map(doubt).collect()
    }
}
