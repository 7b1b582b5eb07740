//! The routes by which Linux forwards a `dsr` packet whose backend is of the other IP version.
//!
//! The host's rules see it addressed to a stand-in, and leaving by the backend's interface.

use std::collections::BTreeSet;

use anyhow::Result;
use tracing::warn;
use twinpath_core::claims::Claims;
use twinpath_core::manager::Running;
use twinpath_datapath::egress::stand_ins;
use twinpath_host::undo_log::{Change, UndoEntry};
use twinpath_host::{Links, Mark, OwnRoute};

pub struct StandIns {
    mark: Mark,
    /// There while the host may have such routes.
    undo_entry: Option<UndoEntry>,
    /// `None` until it has followed the host.
    wanted: Option<BTreeSet<OwnRoute>>,
    /// As the log has told of them.
    refusals: Vec<String>,
}

impl StandIns {
    pub fn new(instance: &str) -> Self {
        let mark = Mark::of(&format!("{instance}/dsr"));
        Self {
            undo_entry: UndoEntry::inherited(&Change::Routes(mark)),
            wanted: None,
            refusals: Vec::new(),
            mark,
        }
    }

    pub fn follow(&mut self, now: &Running) -> Result<()> {
        let mut wanted = BTreeSet::new();
        for service in now.functions.claims().flat_map(Claims::services) {
            let ipv4 = service.address.is_ipv4();
            let backends = service.backends.iter().filter(|it| it.is_ipv4() != ipv4);
            let exits = backends.flat_map(|it| now.host.exits_to(it.ip()));
            wanted.extend(exits.map(|exit| OwnRoute::Outlet(stand_ins(exit, ipv4), exit)));
        }
        if self.undo_entry.is_some() && self.wanted.as_ref() != Some(&wanted) {
            self.mark.retain(|it| wanted.contains(it))?;
        }
        let undo_entry = self.undo_entry.take();
        self.undo_entry = (!wanted.is_empty())
            .then(|| undo_entry.unwrap_or_else(|| UndoEntry::new(Change::Routes(self.mark))));
        self.wanted = Some(wanted);
        self.mend(now.host.links);
        Ok(())
    }

    /// For once a second.
    pub fn mend(&mut self, links: &Links) {
        let refusal = |route| {
            let (Err(cause), &OwnRoute::Outlet(prefix, exit)) = (self.mark.install(route), route)
            else {
                return None;
            };
            Some(format!(
                "{}: cannot route {prefix}: {cause}; if the host has rules, `dsr` needs IPv6 enabled \
                 here to reach backends of the other IP version",
                links.get(exit)?.name
            ))
        };
        let refusals = Vec::from_iter(self.wanted.iter().flatten().filter_map(refusal));
        let new = refusals.iter().filter(|it| !self.refusals.contains(it));
        new.for_each(|refusal| warn!("{refusal}"));
        self.refusals = refusals;
    }
}

impl Drop for StandIns {
    fn drop(&mut self) {
        if let Some(undo_entry) = self.undo_entry.take() {
            self.mark.settle(undo_entry);
        }
    }
}
