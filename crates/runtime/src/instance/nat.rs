//! What a running instance does for its NATs, and for all that translates to the host's addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use tracing::{error, info, warn};
use twinpath_datapath::{now_ns, seconds};

use super::Instance;
use crate::config::{Function, UPF};
use crate::functions::Kind;
use crate::nat::addresses;

impl Instance {
    /// For once a second.
    pub(super) fn share_ports(&mut self) {
        let (links, routes) = (self.routing.links(), self.routing.routes());
        if let Err(cause) = self.sharing.follow(&self.functions, links, routes) {
            error!("NAT cannot follow the host's ports: {cause:#}");
        }
    }

    /// For after a reload, once nothing runs the old chains.
    pub(super) fn end_stale_mappings(&self) {
        let now = seconds(now_ns());
        let ended: usize = self.functions.nats().map(|nat| nat.end_stale(now)).sum();
        if ended > 0 {
            info!("flows whose mapping NAT's new settings rule out: {ended}");
        }
    }

    /// Only the host tells which interface the base stations are behind.
    fn untranslated_subscribers(&self) -> Vec<String> {
        let n3 = self.config.upf.iter().flat_map(|upf| &upf.n3);
        let n3: Vec<IpAddr> = n3.copied().collect();
        let interfaces = self.ports.iter().zip(&self.config.interfaces);
        let wrong = interfaces.filter_map(|(port, interface)| {
            let link = self.routing.links().get(port.ifindex)?;
            link.addresses
                .iter()
                .find(|own| n3.contains(&own.net.addr()))?;
            let upf = interface.chain.iter().position(|name| name == UPF)?;
            let is_nat = |name: &&String| matches!(self.functions.get(name).kind, Kind::Nat(_));
            let nat = interface.chain[..upf].iter().find(is_nat)?;
            Some(format!(
                "{} has the N3 address, and `{nat}` before `upf`, so subscribers' packets leave \
                 untranslated; put `{nat}` after `upf` there",
                interface.name
            ))
        });
        wrong.collect()
    }

    /// The running sections with the host's present addresses, if any follows those, and warnings.
    fn resolved(&self) -> (BTreeMap<String, Function>, Vec<String>) {
        let running = &self.changes.sections.0;
        if !running.values().any(addresses::follows_host) {
            return Default::default();
        }
        let mut sections = running.clone();
        let warnings = addresses::resolve(&mut sections, self.routing.links());
        (sections, warnings)
    }

    fn runs_as(&self, name: &str, section: &Function) -> bool {
        match (section, &self.functions.get(name).kind) {
            (Function::Nat(settings), Kind::Nat(nat)) => settings == nat.settings(),
            (Function::Balancer(settings), Kind::Balancer(balancer)) => {
                let mut both = settings.services.iter().zip(balancer.services());
                both.all(|(a, b)| a.sources == b.sources && a.shared == b.shared)
            }
            _ => true,
        }
    }

    /// What the pools and the services' sources have.
    fn translations(&self) -> BTreeSet<IpAddr> {
        let pools = self
            .functions
            .nats()
            .flat_map(|it| &it.settings().addresses);
        let services = self.functions.balancers().flat_map(|it| it.services());
        let sources = services.flat_map(|it| &it.sources).copied();
        pools.map(|&it| it.into()).chain(sources).collect()
    }

    /// For when the host has changed.
    pub(super) fn follow_addresses(&mut self) {
        self.share_ports();
        let (sections, warnings) = self.resolved();
        if sections.iter().all(|(name, it)| self.runs_as(name, it)) {
            return;
        }
        let (before, running) = (self.translations(), self.running());
        let applied = self.apply_again(running, "the host's addresses have changed");
        self.changes.arm(false);
        if let Err(cause) = applied {
            error!("cannot follow the host's addresses: {cause:#}");
        }
        let after = self.translations();
        (after.difference(&before)).for_each(|it| info!("translating to {it} now"));
        let gone: Vec<_> = before.difference(&after).copied().collect();
        if !gone.is_empty() {
            let (now, balancers) = (seconds(now_ns()), self.functions.balancers());
            balancers.for_each(|it| _ = it.end_sources(&gone, now));
        }
        gone.iter()
            .for_each(|it| info!("{it} has gone, and its flows have ended"));
        warnings.iter().for_each(|warning| warn!("{warning}"));
    }

    /// The functions that drop new flows until an interface has an address.
    pub(super) fn address_faults(&self) -> impl Iterator<Item = String> {
        let lacking = self.functions.iter().filter(|(_, it)| match &it.kind {
            Kind::Nat(nat) => nat.settings().addresses.is_empty(),
            Kind::Balancer(balancer) => balancer.services().iter().any(|it| it.lacks_source()),
            _ => false,
        });
        lacking.map(|(name, _)| format!("`{name}` has no address to translate to"))
    }

    pub(super) fn nat_warnings(&self) -> Vec<String> {
        let (_, unresolved) = self.resolved();
        [
            self.sharing.warnings(),
            &self.untranslated_subscribers(),
            &unresolved,
        ]
        .concat()
    }
}
