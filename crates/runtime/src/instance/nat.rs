//! What a running instance does for its NATs.

use std::net::IpAddr;

use tracing::{error, info, warn};
use twinpath_datapath::{now_ns, seconds};

use super::Instance;
use crate::config::UPF;
use crate::functions::Kind;
use crate::nat::EarlyFragments;

impl Instance {
    /// For once a second.
    pub(super) fn share_ports(&mut self) {
        let (links, routes) = (self.routing.links(), self.routing.routes());
        if let Err(cause) = self.sharing.follow(&self.functions, links, routes) {
            error!("NAT cannot follow the host's ports: {cause:#}");
        }
    }

    /// For the start, and after a reload.
    pub(super) fn hold_early_fragments(&mut self) {
        self.early_fragments = None;
        let lane = self.layout.cpus.len() + usize::from(self.upf.is_some());
        let interfaces = &self.config.interfaces;
        match EarlyFragments::start(&self.dataplane, &self.functions, interfaces, lane) {
            Ok(thread) => self.early_fragments = thread,
            Err(cause) => warn!("NAT will lose fragments that come before their first: {cause:#}"),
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

    pub(super) fn nat_warnings(&self) -> Vec<String> {
        [self.sharing.warnings(), &self.untranslated_subscribers()].concat()
    }
}
