//! Builds functions again when the host changes an address that they take from it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use tracing::{error, info, warn};
use twinpath_core::claims::Claims;
use twinpath_core::request::Daemon;
use twinpath_datapath::{now_ns, seconds};

use super::Instance;

impl Instance {
    fn sources(&self) -> BTreeSet<IpAddr> {
        self.functions.claims().flat_map(Claims::sources).collect()
    }

    /// For when the host has changed.
    pub(super) fn follow_addresses(&mut self) {
        if !self.functions.claims().any(Claims::follows_addresses) {
            return;
        }
        let resolved = self.config.functions.clone().resolve(self.routing.links());
        if resolved.answers == self.addresses.answers {
            return;
        }
        let before = self.sources();
        let all = Vec::from_iter(self.config.functions.iter().map(|(name, _)| name.clone()));
        if let Err(cause) = self.apply_again(&all, "the host's addresses have changed") {
            error!("cannot follow the host's addresses: {cause:#}");
        }
        let after = self.sources();
        (after.difference(&before)).for_each(|it| info!("translating to {it} now"));
        let gone: Vec<_> = before.difference(&after).copied().collect();
        for (_, it) in self.functions.iter().filter(|_| !gone.is_empty()) {
            it.function.end_sources(&gone, seconds(now_ns()));
        }
        (gone.iter()).for_each(|it| info!("{it} has gone, and its flows have ended"));
        resolved
            .warnings
            .iter()
            .for_each(|warning| warn!("{warning}"));
    }

    /// The functions that drop new flows until an interface has an address.
    pub(super) fn address_faults(&self) -> impl Iterator<Item = String> {
        let lacking = self
            .functions
            .iter()
            .filter(|(_, it)| it.claims.lacks_source());
        lacking.map(|(name, _)| format!("`{name}` has no address to translate to"))
    }
}
