//! Gives a port that has no device the one with its name, and tells of those that still have none.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use tracing::{info, warn};
use twinpath_datapath::PinnedState;
use twinpath_datapath::pins::find_links;
use twinpath_host::Link;

use super::Instance;
use crate::ports::{self, InTheWay, Port};
use crate::stacks;

/// What keeps a program off a device, such as another program, can end unannounced.
const RETRY: Duration = Duration::from_secs(5);
/// For a successor: by interface, whether a device without its chain is held shut.
const GUARDED: &str = "guarded";

/// A device that would not take its chain.
pub(super) struct Refusal {
    link: Link,
    pub error: anyhow::Error,
    pub retry_at: Instant,
    /// It was in service before the instance began. To shut it might lock the operator out for good.
    left_open: bool,
}

fn one_line(error: &anyhow::Error) -> String {
    format!("{error:#}").replace("\nhelp:", ";")
}

impl Instance {
    /// The device that a port without one should take.
    fn device_for(&self, at: usize) -> Option<&Link> {
        let (port, interface) = (&self.ports[at], &self.config.interfaces[at]);
        if !port.is_gone() || interface.is_vacant() {
            return None;
        }
        let last = Some(&port.name).filter(|name| self.config.interface(name).is_none());
        let names = [&interface.name].into_iter().chain(last);
        let mut links = names.filter_map(|name| self.routing.links().answering_to(name));
        links.find(|link| self.ports.iter().all(|it| it.ifindex != link.ifindex))
    }

    /// Tries each port that has no device, but not one that has just been refused.
    pub(super) fn look_for_devices(&mut self) {
        for at in 0..self.ports.len() {
            let Some(link) = self.device_for(at).cloned() else {
                self.following.refusals.remove(&at);
                continue;
            };
            let last = self.following.refusals.get(&at);
            if last.is_some_and(|last| last.link == link && Instant::now() < last.retry_at) {
                continue;
            }
            let arrival = self.ports[at].arrival();
            match self.attach(at, &link) {
                Ok(()) if !self.following.started => {}
                Ok(()) => info!("{} {arrival}, and has its chain", link.name),
                Err(error) => self.refuse(at, &link, error),
            }
        }
    }

    /// Puts a port's chain on `link`, or beneath it if that can be.
    pub(super) fn attach(&mut self, at: usize, link: &Link) -> Result<()> {
        ports::check(link)?;
        let links = self.routing.links();
        let device = |other: usize| match other == at {
            true => Some(link),
            false => links
                .get(self.ports[other].ifindex)
                .or(self.device_for(other)),
        };
        let found: Vec<_> = (0..self.ports.len()).map(device).collect();
        let attach_point = stacks::plan(links, &self.config.interfaces, &found).swap_remove(at);
        let first = stacks::devices(links, link, &attach_point).swap_remove(0);
        (self.layout).plan(at as u16, &self.config.interfaces[at], Some(&first))?;
        self.give_device(at, link, attach_point)
    }

    /// Notes that a port's device runs no chain, to try again later.
    pub(super) fn refuse(&mut self, at: usize, link: &Link, error: anyhow::Error) {
        let last = self.following.refusals.remove(&at);
        let last = last.filter(|last| last.link.ifindex == link.ifindex);
        let left_open = match self.following.started {
            true => last.as_ref().is_some_and(|last| last.left_open),
            false => link.up && self.was_guarded(at) != Some(true),
        };
        let is_news = last.is_none_or(|last| one_line(&last.error) != one_line(&error));
        if is_news && self.following.started {
            let arrival = self.ports[at].arrival();
            warn!("{} {arrival}, but runs no chain: {error:#}", link.name);
        }
        let refusal = Refusal {
            link: link.clone(),
            error,
            retry_at: Instant::now() + RETRY,
            left_open,
        };
        self.following.refusals.insert(at, refusal);
    }

    fn refusal(&self, port: &Port) -> Option<&Refusal> {
        self.following.refusals.get(&port.options.index.into())
    }

    pub(super) fn is_left_open(&self, port: &Port) -> bool {
        self.refusal(port).is_some_and(|it| it.left_open)
    }

    /// `None` unless a predecessor had this interface.
    fn was_guarded(&self, at: usize) -> Option<bool> {
        let all: BTreeMap<String, bool> = self.dataplane.restored().note(GUARDED)?;
        all.get(&self.config.interfaces[at].name).copied()
    }

    pub(super) fn pin_interfaces(&self, pinned: &mut PinnedState) {
        let all = self.interfaces();
        let all = all.map(|(port, interface)| (&interface.name, !self.is_left_open(port)));
        pinned.put_note(GUARDED, &BTreeMap::from_iter(all));
    }

    /// Fails a start that would do no good, or would undo a predecessor's.
    pub(super) fn check_start(&mut self) -> Result<()> {
        let refusals = &mut self.following.refusals;
        let useless = refusals.values().filter(|it| it.left_open).count() == self.ports.len();
        let adopting = self.dataplane.is_adopting();
        let is_fatal = |it: &Refusal| useless || (adopting && it.error.is::<InTheWay>());
        if let Some(refusal) = refusals.values_mut().find(|it| is_fatal(it)) {
            return Err(std::mem::replace(&mut refusal.error, anyhow!("")));
        }
        let Some(pins) = self.dataplane.pins().filter(|_| adopting) else {
            return Ok(());
        };
        let is_new = |&at: &usize| self.ports[at].is_gone() && self.was_guarded(at).is_none();
        let new = (0..self.ports.len()).filter(is_new);
        let mut names = new.map(|at| &self.config.interfaces[at].name);
        let Some(missing) = names.find_map(|name| self.routing.links().named(name).err()) else {
            return Ok(());
        };
        let pinned = find_links(pins.folder())?;
        let taken = self.all_ports().into_iter().filter(|it| it.has_program());
        if pinned.iter().filter(|it| it.is_here()).count() > taken.count() {
            bail!("{missing:#}\nhelp: {}", super::interfaces::MISSPELT);
        }
        Ok(())
    }

    /// Why a port has no device, in words that follow its name.
    pub(super) fn absence(&self, port: &Port) -> Option<String> {
        port.is_gone().then(|| match self.refusal(port) {
            Some(_) => format!("{}, but runs no chain", port.arrival()),
            None if port.has_had_a_device() => "has gone".into(),
            None => "is missing".into(),
        })
    }

    /// Likewise in a sentence, with the cause and what becomes of its packets.
    pub(super) fn no_chain(&self, port: &Port) -> Option<String> {
        let name = &self.config.interfaces[usize::from(port.options.index)].name;
        let (absence, refusal) = (self.absence(port)?, self.refusal(port));
        let is_open = self.is_left_open(port)
            || self.chain(port).is_empty()
            || self.guard.failure().is_some();
        Some(match (refusal, self.routing.links().named(name)) {
            (Some(refusal), _) => {
                let fate = if is_open { "UNFILTERED" } else { "held shut" };
                format!(
                    "{name} {absence}, and is {fate}: {}",
                    one_line(&refusal.error)
                )
            }
            (None, Err(error)) => format!(
                "{name} {absence}, and gets its chain when it appears: {}",
                one_line(&error)
            ),
            (None, Ok(link)) => format!(
                "{name} {absence}: it is a name of {}, which is configured too",
                link.name
            ),
        })
    }

    /// For a start and a reload.
    pub(super) fn missing_chains(&self) -> Vec<String> {
        let ports = self.interfaces();
        ports.filter_map(|(port, _)| self.no_chain(port)).collect()
    }
}
