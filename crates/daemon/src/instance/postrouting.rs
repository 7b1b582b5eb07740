//! Keeps a TC egress program on every interface that Linux may forward through.
//!
//! A packet on the slow path has its source translated as it leaves, and Linux chooses where.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use tracing::warn;
use twinpath_datapath::PortOptions;
use twinpath_datapath::kernel::{Outbound, TcHook, TcPlace};
use twinpath_host::{Link, LinkKind, Tap};

use super::Instance;

const LOOPBACK: u32 = 1;

#[derive(Default)]
pub(super) struct Postrouting {
    /// Some chain has needed it. Its sessions may outlast a reload that ends that.
    is_wanted: bool,
    /// On interfaces that are no ports, by index. Each has the [`Link::returns`] that it had.
    hooks: BTreeMap<u32, (u32, TcHook)>,
    refused: BTreeSet<u32>,
    /// Those that run no function's step, by [`Plain`].
    programs: [OnceCell<Arc<Outbound>>; 3],
}

/// Where no function has a step. An interface that becomes a port has the programs of both for a
/// moment, and Linux takes one program only once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Plain {
    Port,
    Ethernet,
    NoLinkHeader,
}

impl Postrouting {
    /// The interfaces that would not take the program.
    pub fn refused(&self) -> Vec<u32> {
        self.refused.iter().copied().collect()
    }
}

impl Instance {
    /// The programs for an interface where no function has a step.
    pub(super) fn plain_outbound(&self, place: Plain) -> Result<Arc<Outbound>> {
        let programs = &self.postrouting.programs[place as usize];
        if let Some(programs) = programs.get() {
            return Ok(programs.clone());
        }
        let (egress, options) = (&self.routing.kernel, PortOptions::default());
        let ethernet = place != Plain::NoLinkHeader;
        let loaded = Outbound::load(&self.dataplane, egress, options, ethernet, &[])?;
        Ok(programs.get_or_init(|| Arc::new(loaded)).clone())
    }

    /// Those that are no ports. One without a route counts, as Linux would use that before it is known.
    fn other_ways_out(&self) -> Vec<Link> {
        let links = self.routing.links();
        let ports = self.ports.iter().map(|port| port.ifindex);
        let ours: BTreeSet<_> = ports.chain([LOOPBACK]).collect();
        let is_way_out = |link: &&Link| {
            let master = link.master.and_then(|master| links.get(master));
            !ours.contains(&link.ifindex)
                && !Tap::is_one(link)
                && master.is_none_or(|it| it.kind == LinkKind::Vrf)
        };
        links.iter().filter(is_way_out).cloned().collect()
    }

    /// Those that have the program, or are this instance's own and need none.
    pub(super) fn translating_devices(&self) -> BTreeSet<u32> {
        let ports = self.ports.iter().zip(&self.hooks);
        let ports = ports.filter_map(|(port, hooks)| hooks.has_egress().then_some(port.ifindex));
        let taps = self.routing.links().iter().filter(|it| Tap::is_one(it));
        let others = self.postrouting.hooks.keys().copied();
        (ports.chain(others).chain(taps.map(|it| it.ifindex))).collect()
    }

    /// Follows the host's interfaces, from when it is first `wanted`.
    pub(super) fn follow_postrouting(&mut self, wanted: bool) -> Result<()> {
        self.postrouting.is_wanted |= wanted;
        if !self.postrouting.is_wanted {
            return Ok(());
        }
        let (links, ports) = (self.routing.links(), &self.ports);
        self.postrouting.hooks.retain(|&ifindex, (returns, _)| {
            links.get(ifindex).is_some_and(|it| it.returns == *returns)
                && ports.iter().all(|port| port.ifindex != ifindex)
        });
        let mut refused = BTreeSet::new();
        for link in self.other_ways_out() {
            if self.postrouting.hooks.contains_key(&link.ifindex) {
                continue;
            }
            let programs = self.plain_outbound(match link.ethernet {
                true => Plain::Ethernet,
                false => Plain::NoLinkHeader,
            })?;
            let place = TcPlace::Shared(&self.config.name);
            match TcHook::lasting(&self.dataplane, programs.head(), link.ifindex, place) {
                Ok(hook) => _ = (self.postrouting.hooks).insert(link.ifindex, (link.returns, hook)),
                Err(error) if error.errno() == Some(libc::ENODEV) => {}
                Err(error) => {
                    if !self.postrouting.refused.contains(&link.ifindex) {
                        warn!(
                            "{}: packets that would leave here with a translated source are \
                             dropped: {:#}",
                            link.name,
                            anyhow::Error::from(error)
                        );
                    }
                    refused.insert(link.ifindex);
                }
            }
        }
        self.postrouting.refused = refused;
        Ok(())
    }

    /// Removes the filters that an earlier process left where this one has none.
    pub(super) fn clear_stale_postrouting(&self) -> Result<()> {
        let in_use = |ifindex| self.postrouting.hooks.contains_key(&ifindex);
        crate::detach::remove_shared_filters(&self.config.name, self.routing.links(), in_use)
    }
}
