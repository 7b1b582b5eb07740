//! Works out what each placement means for a port, and moves the packets there.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use tracing::info;
use twinpath_core::config::Placement;
use twinpath_core::function::{Compiled, Filter};
use twinpath_core::status::Placed;
use twinpath_datapath::kernel::{self, Dispatch, Selector};
use twinpath_host::cpus;

use super::Instance;
use crate::classes::Classes;
use crate::ports::Port;
use crate::workers::Workers;

impl Instance {
    /// The placement that is meant for now, which is never `auto`.
    pub(super) fn resolve(&self, port: &Port, placement: Placement) -> Placement {
        match placement {
            _ if self.hidden_tags(port).is_some() => Placement::Kernel,
            Placement::Auto if self.has_a_choice(port) => self.auto.state.choice.placement(),
            Placement::Auto => Placement::Kernel,
            fixed => fixed,
        }
    }

    pub(super) fn chain(&self, port: &Port) -> &[String] {
        &self.config.interfaces[usize::from(port.options.index)].chain
    }

    /// The first function of a chain, if it is a firewall.
    pub(super) fn head(&self, port: &Port) -> Option<(&Compiled, Arc<dyn Filter>)> {
        let head = self.functions.get(self.chain(port).first()?);
        Some((head, head.function.filter()?))
    }

    /// The firewall whose hottest drop rules the port should have in XDP.
    fn to_prefilter(&self, port: &Port) -> Option<(&Compiled, Arc<dyn Filter>)> {
        let placement = self.resolve(port, port.placement);
        self.head(port).filter(|(_, firewall)| match placement {
            Placement::Hybrid => firewall.searched_bytes() > cpus::cache_bytes(),
            Placement::Split => port.classes.forwards && port.mix.is_flood(),
            _ => false,
        })
    }

    /// How many rules it has there.
    fn offloaded(&self, port: &Port) -> Option<usize> {
        let (_, firewall) = self.to_prefilter(port)?;
        Some(self.prefilters.offloaded(&firewall, port))
    }

    fn dispatch_for(&self, port: &Port) -> Dispatch {
        let offloaded = self.offloaded(port);
        let user = |select| Dispatch::User {
            select,
            prefiltered: offloaded.is_some_and(|rules| rules > 0),
        };
        match self.resolve(port, port.placement) {
            Placement::Auto | Placement::Kernel => Dispatch::Kernel,
            Placement::Hybrid if self.head(port).is_some() && offloaded.is_none() => {
                match self.chain(port) {
                    [_] => Dispatch::Kernel,
                    _ => Dispatch::AfterFirst,
                }
            }
            Placement::User | Placement::Hybrid => user(Selector::All),
            Placement::Split if port.classes.forwards => user(self.split_selector(port)),
            Placement::Split => Dispatch::Kernel,
        }
    }

    /// Returns once every packet runs where `placements` says.
    pub(super) fn place(&mut self, placements: &[Placement]) -> Result<()> {
        for (port, &placement) in self.ports.iter_mut().zip(placements) {
            port.placement = placement;
        }
        self.reconcile()
    }

    /// Gives every port the dispatch that it should have now, as far as the workers allow.
    pub(super) fn reconcile(&mut self) -> Result<()> {
        self.follow_steering();
        let mut wanted: Vec<_> = self.ports.iter().map(|p| self.dispatch_for(p)).collect();
        let skips: Vec<_> = wanted.iter().map(|&d| d == Dispatch::AfterFirst).collect();
        self.set_skips(&skips)?;

        let settled = self.workers.as_ref().is_some_and(Workers::is_settled);
        let mut actives = Vec::new();
        for (port, wanted) in self.ports.iter().zip(&mut wanted) {
            let held = port.dispatch == Dispatch::Kernel && *wanted != Dispatch::Kernel && !settled;
            if held {
                *wanted = Dispatch::Kernel;
            }
            let meant = self.resolve(port, port.placement);
            actives.push(if held { Placement::Kernel } else { meant });
        }
        self.dispatch(&wanted)?;
        self.reflect_lowers();
        self.follow_waiting();
        for (at, active) in actives.into_iter().enumerate() {
            let moved = std::mem::replace(&mut self.ports[at].active, active) != active;
            if moved && !self.config.interfaces[at].is_vacant() {
                self.sockets_idle = None;
                self.ports[at].moves += 1;
                let port = &self.ports[at];
                info!(
                    "{}: moved to {active}: {}",
                    port.name,
                    self.placed(port).reason
                );
            }
        }
        Ok(())
    }

    /// Tells the workers, by port, whether to skip the firewall at the head. Nothing in a ring says
    /// whether it has met that firewall, so a port that changes is first drained into the kernel
    /// engine, and left there.
    pub(super) fn set_skips(&mut self, skips: &[bool]) -> Result<()> {
        let ports = || self.ports.iter().zip(skips);
        if ports().all(|(port, &skip)| port.skips_first == skip) {
            return Ok(());
        }
        let meanwhile = |(port, &skip): (&Port, &bool)| match port.skips_first == skip {
            true => port.dispatch,
            false => Dispatch::Kernel,
        };
        self.dispatch(&ports().map(meanwhile).collect::<Vec<_>>())?;
        let drained = self.workers.as_ref().is_none_or(Workers::is_settled);
        let mut changed = false;
        for (port, &skip) in self.ports.iter_mut().zip(skips) {
            // To meet the firewall twice only counts a hit twice.
            let skip = skip && (drained || port.skips_first);
            changed |= std::mem::replace(&mut port.skips_first, skip) != skip;
        }
        if let Some(workers) = self.workers.as_ref().filter(|_| changed) {
            workers.set_chains(self.user_chains(&self.config, &self.functions)?);
        }
        Ok(())
    }

    /// Returns once no packet is where the dispatch before `wanted` sent it.
    pub(super) fn dispatch(&mut self, wanted: &[Dispatch]) -> Result<()> {
        let mut moved = Vec::new();
        for (port, &wanted) in self.ports.iter_mut().zip(wanted) {
            match (std::mem::replace(&mut port.dispatch, wanted), wanted) {
                (before, _) if before == wanted => continue,
                (Dispatch::User { .. }, Dispatch::Kernel) => port.maps.dispatch(Dispatch::Draining),
                _ => port.maps.dispatch(wanted),
            }
            moved.push(port);
        }
        if !moved.is_empty() {
            kernel::wait_for_programs()?;
            self.workers.iter().for_each(Workers::settle);
        }
        for port in moved {
            port.maps.dispatch(port.dispatch);
        }
        Ok(())
    }

    /// Follows the hottest drop rules. Call [`Self::reconcile`] before and after.
    pub(super) fn tend_prefilters(&mut self) -> Result<()> {
        let mut prefilters = std::mem::take(&mut self.prefilters);
        let wanted = |port| {
            self.to_prefilter(port)
                .map(|(head, filter)| (port, head, filter))
        };
        let wanted: Vec<_> = self.ports.iter().filter_map(wanted).collect();
        let tended = prefilters.tend(&self.dataplane, &wanted);
        self.prefilters = prefilters;
        tended
    }

    /// Tells each port what is local, after a change of the chains or of the host's addresses.
    pub(super) fn classify(&mut self) {
        let ifindexes: Vec<_> = self.ports.iter().map(|port| port.ifindex).collect();
        let (config, links) = (&self.config, self.routing.links());
        let mut by_chain = HashMap::new();
        for (port, interface) in self.ports.iter_mut().zip(&config.interfaces) {
            let of = || Classes::of(&interface.chain, &self.functions, links, &ifindexes);
            let classes = by_chain.entry(&interface.chain).or_insert_with(of);
            if *classes != port.classes {
                port.maps
                    .set_local(classes.local.iter().map(|(&address, through)| {
                        (address, through.iter().map(|through| through.ports.clone()))
                    }));
                port.classes = classes.clone();
            }
        }
    }

    /// What the active placement comes to for this port's chain, where that needs saying.
    fn meaning(&self, port: &Port) -> Option<String> {
        let hot = self.offloaded(port).map(|rules| match rules {
            0 => "no drop rule is hot yet".into(),
            1 => "XDP has the hottest drop rule".into(),
            _ => format!("XDP has the {rules} hottest drop rules"),
        });
        Some(match (port.active, port.dispatch, hot) {
            (Placement::Hybrid, _, Some(hot)) => format!("the rules outgrow the cache, and {hot}"),
            (Placement::Hybrid, Dispatch::User { .. }, _) => {
                "with no firewall at its head, the whole chain runs in the workers".into()
            }
            (Placement::Hybrid, ..) => "the firewall runs in XDP".into(),
            (Placement::Split, Dispatch::Kernel, _) => "the chain passes nothing through".into(),
            (Placement::Split, _, hot) => {
                let flood = hot.map(|hot| format!("; under this flood {hot}"));
                self.split_meaning(port) + &flood.unwrap_or_default()
            }
            _ => return None,
        })
    }

    pub(super) fn placed(&self, port: &Port) -> Placed {
        let hidden = self.hidden_tags(port);
        let reason = match port.placement {
            _ if hidden.is_some() => {
                format!(
                    "sockets would lose VLAN tags: {}",
                    hidden.unwrap_or_default()
                )
            }
            _ if port.active != self.resolve(port, port.placement) => match self.socket_failure() {
                Some(why) => format!("sockets do not open: {why}"),
                None => "a worker does not answer, and the move waits for it".into(),
            },
            Placement::Auto => self.auto_reason(port),
            _ => "that was asked for".into(),
        };
        let parts = [
            Some(reason),
            self.meaning(port),
            self.functions.why_immovable(self.chain(port)),
            port.watch.remark(),
            self.lowers
                .beneath(port)
                .find_map(|it| Some(format!("on {}, {}", it.name, it.watch.remark()?))),
        ];
        Placed {
            placement: port.placement.to_string(),
            active: port.active.to_string(),
            reason: parts.into_iter().flatten().collect::<Vec<_>>().join("; "),
        }
    }
}
