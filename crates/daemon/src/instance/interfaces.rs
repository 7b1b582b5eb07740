//! Adds and removes interfaces at a reload.
//!
//! An interface's number is in programs, tables and counters, and so never changes. One that is
//! removed leaves a vacant place among the ports and in the configuration that runs.
//!
//! A new one first gets an empty chain, which changes no packet's fate and can be taken off again.
//! Its own chain then comes in one step with all others. One that goes takes the opposite way.

use anyhow::{Context, Result, anyhow, bail};
use tracing::{error, info};
use twinpath_core::config::{Config, Interface, MAX_INTERFACES, Placement};
use twinpath_datapath::PortOptions;
use twinpath_datapath::kernel::PortMaps;

use super::Instance;
use crate::ports::{self, Port};

/// Each place costs every function a row of counters for each CPU slot.
const SPARE_PORTS: usize = 32;

pub(super) const MISSPELT: &str = "an interface that has its chain would lose it, so this may be a \
    mistake; if it is none, remove the one interface and add the other in separate steps";

/// How many ports an instance that starts with `interfaces` has room for.
pub(super) fn room(interfaces: usize) -> usize {
    (interfaces + SPARE_PORTS).min(MAX_INTERFACES)
}

impl Instance {
    /// Without the vacant places.
    pub(super) fn interfaces(&self) -> impl Iterator<Item = (&Port, &Interface)> + Clone {
        let all = self.ports.iter().zip(&self.config.interfaces);
        all.filter(|(_, interface)| !interface.is_vacant())
    }

    /// Puts the interfaces of a file in the order of the ports, and finds the new ones a place.
    pub(super) fn number_interfaces(&self, config: &mut Config) -> Result<()> {
        let (links, running) = (self.routing.links(), &self.config.interfaces);
        let mut places = vec![Interface::vacant(); running.len()];
        let (kept, new): (Vec<_>, Vec<_>) = std::mem::take(&mut config.interfaces)
            .into_iter()
            .partition(|it| self.config.interface(&it.name).is_some());
        for interface in kept {
            let at = self.config.port_of(&interface.name)?;
            places[at] = interface;
        }
        let mut missing = None;
        for interface in new {
            let link = links.named(&interface.name);
            let holder = |link: &&_| self.ports.iter().position(|it| it.has(link));
            let at = match link.as_ref().ok().and_then(holder) {
                // The file has caught up with a device that was renamed.
                Some(at) if places[at].is_vacant() => at,
                Some(at) => return Err(ports::configured_twice(&self.ports[at].name)),
                None => self.free_place(&places, &interface.name)?,
            };
            missing = missing.or(link.err());
            places.resize(places.len().max(at + 1), Interface::vacant());
            places[at] = interface;
        }
        let loses_chain = |(port, new): (&Port, &Interface)| !port.is_gone() && new.is_vacant();
        if let Some(missing) = missing.filter(|_| self.ports.iter().zip(&places).any(loses_chain)) {
            bail!("{missing:#}\nhelp: {MISSPELT}");
        }
        config.interfaces = places;
        Ok(())
    }

    /// While a reload waits to be confirmed: the interface that a rollback would give the port.
    pub(super) fn interface_before(&self, at: usize) -> Option<&Interface> {
        let previous = self.confirmed_commit.pending()?.previous.as_ref()?;
        (previous.config.interfaces.get(at)).filter(|it| !it.is_vacant())
    }

    /// Its own of before, else one that was never used, as a place keeps its counters.
    fn free_place(&self, places: &[Interface], name: &str) -> Result<usize> {
        let running = &self.config.interfaces;
        let mut free = (0..running.len()).filter(|&at| {
            places[at].is_vacant()
                && running[at].is_vacant()
                && self.interface_before(at).is_none_or(|it| it.name == name)
        });
        let room = self.dataplane.port_count();
        (free.clone().find(|&at| self.ports[at].name == name))
            .or((places.len() < room).then_some(places.len()))
            .or_else(|| free.next())
            .ok_or_else(|| {
                anyhow!(
                    "nothing was reloaded, as the instance has room for {room} interfaces, those \
                     that this reload removes included\nhelp: restart it"
                )
            })
    }

    /// Attaches the interfaces that `config` adds, with empty chains. Unless the reload then takes
    /// effect, [`Self::withdraw_interfaces`] must be called with the interfaces as they were.
    ///
    /// A configuration that has run must come back even if a device now refuses its program.
    pub(super) fn stage_interfaces(&mut self, config: &Config, has_run: bool) -> Result<()> {
        let mut added = Vec::new();
        for (at, new) in config.interfaces.iter().enumerate() {
            let old = self.config.interfaces.get(at);
            let old = old.filter(|old| !old.is_vacant());
            if new.is_vacant() || old.is_some_and(|it| (it.wait, &it.cpus) == (new.wait, &new.cpus))
            {
                continue;
            }
            let is_added = old.is_none();
            self.layout.plan(at as u16, new, None)?;
            self.following.due.close_sockets |= !is_added;
            if is_added {
                self.occupy(at, new)?;
                added.extend(self.ports[at].is_gone().then_some(at));
            }
        }
        if added.is_empty() {
            return Ok(());
        }
        if has_run {
            return self.follow_devices();
        }
        let interfaces = &self.config.interfaces;
        let new: Vec<_> = added.iter().map(|&at| interfaces[at].clone()).collect();
        let found = ports::resolve(self.routing.links(), &new)?;
        let unreloaded = "nothing was reloaded, as a new interface takes no chain";
        for (&at, link) in added.iter().zip(found) {
            (link.iter().try_for_each(|link| self.attach(at, link))).context(unreloaded)?;
        }
        self.follow_devices()?;
        match added
            .iter()
            .find_map(|at| self.following.refusals.remove(at))
        {
            Some(refusal) => Err(refusal.error.context(unreloaded)),
            None => Ok(()),
        }
    }

    /// Gives `interface` a vacant place or the next new one, with an empty chain.
    pub(super) fn occupy(&mut self, at: usize, interface: &Interface) -> Result<()> {
        if at == self.ports.len() {
            let options = PortOptions {
                index: at as u16,
                socket_frame_max: self.layout.frame_max(),
                ..PortOptions::default()
            };
            (self.ports).push(Port::absent(PortMaps::new(&self.dataplane)?, options));
            self.steer.push(Default::default());
            self.hooks.push(Default::default());
            self.lowers.reasons.push(None);
            self.config.interfaces.push(Interface::vacant());
        }
        if self.ports[at].is_gone() {
            self.ports[at].forget_device(&interface.name);
        }
        self.config.interfaces[at] = Interface {
            chain: Vec::new(),
            placement: Placement::Kernel,
            ..interface.clone()
        };
        Ok(())
    }

    /// Undoes [`Self::stage_interfaces`].
    pub(super) fn withdraw_interfaces(&mut self, mut before: Vec<Interface>) {
        before.resize(self.ports.len(), Interface::vacant());
        if before != self.config.interfaces {
            self.config.interfaces = before;
            self.settle_interfaces();
        }
    }

    /// For once a reload has taken effect: takes twinpath off the interfaces that it has removed.
    pub(super) fn commit_interfaces(&mut self, before: &[Interface]) {
        let mut changed = self.following.due.close_sockets;
        for (at, new) in self.config.interfaces.iter().enumerate() {
            let old = before.get(at).map_or("", |it| &it.name);
            changed |= old != new.name;
            match (old, &*new.name) {
                (old, new) if old == new => {}
                ("", new) => info!("{new} is added"),
                (old, "") => info!("{old} is removed"),
                (old, new) => info!("{old} is now configured as {new}"),
            }
        }
        match changed {
            true => self.settle_interfaces(),
            false => self.follow_guard(),
        }
    }

    /// For once a reload is confirmed.
    pub(super) fn release_removed(&mut self) {
        let mut all = self.ports.iter().zip(&self.config.interfaces);
        if all.any(|(port, interface)| interface.is_vacant() && !port.is_gone()) {
            self.settle_interfaces();
        }
    }

    /// One that a rollback would bring back keeps its empty chain, for XDP to fall back from.
    /// What fails here is tried again, like any change of the host.
    fn settle_interfaces(&mut self) {
        for at in 0..self.ports.len() {
            let is_awaited = self.interface_before(at).is_some();
            let port = &mut self.ports[at];
            if self.config.interfaces[at].is_vacant() {
                port.placement = Placement::Kernel;
                if !port.is_gone() && !is_awaited {
                    let ifindex = port.ifindex;
                    self.following.due.close_sockets |= port.has_program();
                    self.release_device(at);
                    if self.lowers.find(ifindex).is_none() {
                        self.settings.restore(ifindex);
                    }
                }
            }
        }
        // What Linux sends there still needs its source translated, sooner than routes are built.
        let hooked = self.follow_postrouting(false);
        if let Err(cause) = self.follow_devices().and(hooked) {
            error!("{cause:#}");
        }
    }
}
