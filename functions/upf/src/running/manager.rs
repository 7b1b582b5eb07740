//! The UPF's part in each step of a running instance.

use std::any::Any;

use anyhow::Result;
use twinpath_core::function::{Functions, Section};
use twinpath_core::manager::{Manager, Next, Running, SlowPath};
use twinpath_datapath::PinnedState;
use twinpath_host::{Family, Link, Links, Settings, sysctl};

use super::{Upf, aside, lacking};
use crate::config::{self, UPF};

impl Manager for Upf {
    fn prepare(&mut self, now: &Running, next: &mut Next) -> Result<()> {
        let Some(settings) = config::of(&next.config).filter(|_| next.built.find(UPF).is_none())
        else {
            return Ok(());
        };
        let instance = if now.functions.find(UPF).is_some() {
            let reload = self.reload(now.dataplane, settings.clone(), &next.config, &now.host)?;
            self.next.insert(reload).plane.instance().clone()
        } else {
            self.thread.turn().node.plane().instance().clone()
        };
        (next.built).insert(UPF, Box::new(instance), settings.claims(), now.functions);
        Ok(())
    }

    fn swap(&mut self, swap: &mut dyn FnMut() -> Result<()>) -> Result<Vec<String>> {
        match self.next.take() {
            Some(next) => next.commit(swap).map(Vec::from_iter),
            None => swap().map(|()| Vec::new()),
        }
    }

    fn withdraw(&mut self, _: &Running) -> Result<()> {
        self.next = None;
        Ok(())
    }

    fn reconcile(&mut self, now: &Running) -> Result<()> {
        self.follow(now.dataplane, now.config, now.functions)?;
        self.thread.start()
    }

    fn set_up_host(&mut self, now: &Running, settings: &mut Settings) -> Vec<String> {
        let Some(upf) = config::of(now.config) else {
            return Vec::new();
        };
        let links = now.host.links;
        let ports = now
            .host
            .ports
            .iter()
            .filter(|port| port.chain.iter().any(|it| it == UPF));
        let devices = ports.flat_map(|port| {
            (links.iter()).filter(|it| it.ifindex == port.ifindex || it.lower == Some(port.ifindex))
        });
        let failures =
            devices.filter_map(|link| hold_a_released_buffer(settings, upf, links, link).err());
        failures
            .map(|cause| format!("{cause:#}"))
            .chain(self.warnings(links))
            .collect()
    }

    fn refit(&mut self, now: &Running) -> Result<Functions> {
        let mut renewed = Functions::default();
        if let Some(instance) = self.follow_devices(now.dataplane, now.config, &now.host)? {
            let claims = now.functions.get(UPF).claims.clone();
            renewed.insert(UPF, Box::new(instance), claims, now.functions);
        }
        Ok(renewed)
    }

    fn follow_egress(&mut self) {
        self.switch.return_if_due();
    }

    fn tick(&mut self, _: &Running) -> Result<bool> {
        self.thread.check()?;
        // A journal that could not be written is tried again.
        self.thread.shared().wake();
        self.resolve_gateways();
        self.mend(None)?;
        // A filter may have come and gone before the control thread has looked.
        Ok(self.switch.is_aside() && self.thread.turn().sides.aside.is_none())
    }

    fn faults(&self) -> Vec<String> {
        let state = self.thread.turn();
        let failure = state.sockets.outlet.routes.failure.iter();
        let failure = failure.map(|it| it.lines().next().unwrap_or_default().to_owned());
        state
            .sides
            .missing
            .iter()
            .map(lacking)
            .chain(failure)
            .collect()
    }

    fn pin(&self, _: &Functions, pinned: &mut PinnedState) {
        let state = self.thread.turn();
        if let Some(keeper) = &state.keeper {
            keeper.pin_into(&state.node, &state.settings, pinned);
        }
    }

    fn detach(&mut self) {
        self.thread.turn().keeper = None;
    }

    fn snapshot(&self) -> Option<Box<dyn Any + Send>> {
        Some(Box::new(self.status()))
    }

    fn slow_path(&self) -> Option<SlowPath> {
        let state = self.thread.turn();
        Some(SlowPath {
            ifindex: state.sockets.outlet.routes.tun.ifindex(),
            yields_to: match &state.sides.aside {
                Some(aside::Reason::Ipsec(policy)) => Some(policy.clone()),
                _ => None,
            },
        })
    }
}

/// A buffer is released at once, often to a base station that Linux must first resolve. By default
/// Linux would keep only the last hundred packets meanwhile.
fn hold_a_released_buffer(
    settings: &mut Settings,
    upf: &config::Upf,
    links: &Links,
    link: &Link,
) -> Result<()> {
    /// What Linux charges for a full-size packet in two fragments.
    const PACKET_BYTES: i32 = 4096;
    let wanted = i32::from(upf.buffer_packets) * PACKET_BYTES;
    for &n3 in &upf.n3 {
        let has_n3 = |link: &Link| link.addresses.iter().any(|own| own.net.addr() == n3);
        let elsewhere = links.iter().any(|other| other.ethernet && has_n3(other)) && !has_n3(link);
        let family = Family::of(n3);
        if !elsewhere && sysctl::get(family, &link.name, sysctl::UNRESOLVED_BYTES)? < wanted {
            settings.sysctl(link, family, sysctl::UNRESOLVED_BYTES, wanted)?;
        }
    }
    Ok(())
}
