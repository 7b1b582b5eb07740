//! Follows the ports' devices as they go, come back and change.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::{info, warn};
use twinpath_datapath::kernel::Dispatch;
use twinpath_xsk::Interface;

use super::{Instance, steering};
use crate::host::Link;
use crate::ports::{self, Attached, News, Port};

/// What keeps a program off a device, such as another program, can end unannounced.
const RETRY: Duration = Duration::from_secs(5);

/// A device that would not take its chain.
struct Refusal {
    link: Link,
    why: String,
    retry_at: Instant,
}

#[derive(Default)]
pub(super) struct Following {
    /// By port.
    refusals: BTreeMap<usize, Refusal>,
    /// Why the sockets did not open again.
    no_sockets: Option<String>,
    /// The TAP devices that the log says are down.
    taps_down: Vec<u32>,
    due: Due,
}

/// What changes of the devices have left to be done.
#[derive(Default)]
struct Due {
    /// Every chain is to be loaded again.
    chains: bool,
    /// The open sockets do not suit the devices.
    close_sockets: bool,
    open_sockets: bool,
    /// The ports that have a new device.
    set_up: Vec<usize>,
}

impl Instance {
    /// Puts what the mirror now has to work: the devices, and then the routes.
    pub(super) fn follow_host(&mut self) -> Result<()> {
        for at in 0..self.ports.len() {
            self.follow_device(at);
        }
        for at in 0..self.ports.len() {
            self.look_for_device(at);
        }
        self.follow_trunks()?;
        self.following.due.chains |= self.fit_upf()?;
        if self.following.due.close_sockets {
            self.close_sockets()?;
            self.following.due.close_sockets = false;
        }
        if self.following.due.chains {
            self.renew_chains()?;
            self.following.due.chains = false;
        }
        self.set_up_devices();
        self.rebuild_routes()?;
        self.watch_taps();
        if std::mem::take(&mut self.following.due.open_sockets) {
            self.reopen_sockets()?;
        }
        self.follow_addresses();
        Ok(())
    }

    /// For once a second. True if [`Self::follow_host`] has work that netlink does not announce.
    pub(super) fn devices_need_a_look(&self) -> bool {
        let mut refusals = self.following.refusals.values();
        refusals.any(|it| it.retry_at <= Instant::now())
            || self.ports.iter().any(Port::has_other_queues)
            || self.trunks.need_a_look()
    }

    fn follow_device(&mut self, at: usize) {
        let news = self.ports[at].follow(self.routing.links());
        if news.gone {
            self.release_device(at);
        }
        if news.mtu {
            self.fit_frames(at);
        }
        if news.queues {
            self.steer[at] = Default::default();
            self.following.due.close_sockets = true;
            let (port, interface) = (&self.ports[at..=at], &self.config.interfaces[at..=at]);
            if let Err(error) = steering::check_queues(port, interface) {
                warn!("{error:#}");
            }
        }
        // Whatever kept the sockets from opening may be over.
        self.following.due.open_sockets |=
            news != News::default() && self.following.no_sockets.is_some();
    }

    /// Takes all that is twinpath's off a port's device. The port keeps its counters and placement.
    pub(super) fn release_device(&mut self, at: usize) {
        self.steer[at] = Default::default();
        self.waiting[at] = Default::default();
        self.hooks[at] = Default::default();
        self.ports[at].release();
    }

    /// Puts a port's chain on `link`. The port must have no device. Its routes, hook, host settings
    /// and sockets come with the rest of [`Self::follow_host`].
    pub(super) fn give_device(&mut self, at: usize, link: &Link) -> Result<()> {
        // The sockets that it may have are bound to the last device.
        self.ports[at].dispatch = Dispatch::Kernel;
        self.ports[at].maps.dispatch(Dispatch::Kernel);
        let load = |options| self.kernel_chain(at, options, &self.config, &self.functions);
        let attached = Attached::new(link, self.ports[at].options, load)?;
        self.ports[at].take(link, attached);
        self.fit_frames(at);
        self.following.due.close_sockets = true;
        self.following.due.set_up.push(at);
        self.follow_headroom(link)
    }

    /// Has what the kernel engine sends to `link` get headroom, if its driver needs that.
    pub(super) fn follow_headroom(&mut self, link: &Link) -> Result<()> {
        if !ports::needing_headroom(std::slice::from_ref(link)).is_empty() {
            let (links, ports) = (self.routing.links(), self.all_ports());
            let others = ports.iter().filter(|port| port.ifindex != link.ifindex);
            let others = others.filter_map(|port| links.get(port.ifindex));
            let all: Vec<_> = others.chain([link]).cloned().collect();
            (self.dataplane).set_headroom_on(&ports::needing_headroom(&all))?;
            self.following.due.chains = true;
        }
        Ok(())
    }

    /// The device that a port without one should take.
    fn device_for(&self, at: usize) -> Option<&Link> {
        let port = Some(&self.ports[at]).filter(|port| port.is_gone())?;
        let names = [&self.config.interfaces[at].name, &port.name].into_iter();
        let mut links = names.filter_map(|name| self.routing.links().named(name).ok());
        links.find(|link| link.ethernet && self.ports.iter().all(|it| it.ifindex != link.ifindex))
    }

    fn look_for_device(&mut self, at: usize) {
        let last = self.following.refusals.remove(&at);
        let Some(link) = self.device_for(at).cloned() else {
            return;
        };
        let refusal = match last {
            Some(last) if last.link == link && Instant::now() < last.retry_at => last,
            last => {
                let Err(error) = self.give_device(at, &link) else {
                    return info!("{} is back, and has its chain", link.name);
                };
                let why = format!("{error:#}");
                if last.is_none_or(|last| last.why != why) {
                    warn!("{} is back, but runs no chain: {why}", link.name);
                }
                let retry_at = Instant::now() + RETRY;
                Refusal {
                    link,
                    why,
                    retry_at,
                }
            }
        };
        self.following.refusals.insert(at, refusal);
    }

    /// Has the frames grow to a port's MTU, if they can.
    fn fit_frames(&mut self, at: usize) {
        if let Ok(interface) = Interface::by_name(&self.ports[at].name) {
            self.fit_frames_to(&interface);
        }
    }

    pub(super) fn fit_frames_to(&mut self, interface: &Interface) {
        let before = self.layout.frame_max();
        if !self.layout.grow_for(interface) {
            if self.workers.is_some() {
                warn!(
                    "{interface}: no socket takes so large an MTU, so frames of over {before} \
                     bytes stay in the kernel engine"
                );
            }
        } else if self.layout.frame_max() != before {
            for port in &mut self.ports {
                port.options.socket_frame_max = self.layout.frame_max();
            }
            self.following.due.close_sockets = true;
            self.following.due.chains = true;
        }
    }

    /// The host settings of new devices. Warnings about other things have been given before.
    fn set_up_devices(&mut self) {
        let new = std::mem::take(&mut self.following.due.set_up);
        if new.is_empty() {
            return;
        }
        for warning in self.set_up_host() {
            if new.iter().any(|&at| warning.contains(&self.ports[at].name)) {
                warn!("{warning}");
            }
        }
    }

    /// All sockets share one UMEM, which is sized for their queues, so they close together. The
    /// kernel engine has every packet until they are open again.
    pub(super) fn close_sockets(&mut self) -> Result<()> {
        self.dispatch(&vec![Dispatch::Kernel; self.ports.len()])?;
        self.stop_workers();
        self.waiting.fill_with(Default::default);
        // Their programs were loaded for the ports as they were.
        self.sieves = Default::default();
        self.following.due.open_sockets = true;
        Ok(())
    }

    fn reopen_sockets(&mut self) -> Result<()> {
        self.probe_steering();
        let placements: Vec<_> = self.ports.iter().map(|port| port.placement).collect();
        let failure = self.prepare_placements(&placements).err();
        let failure = failure.map(|error| format!("{error:#}"));
        if let Some(why) = failure
            .as_ref()
            .filter(|_| failure != self.following.no_sockets)
        {
            warn!("the kernel engine has every packet, as sockets do not open: {why}");
        }
        self.following.no_sockets = failure;
        self.reconcile()
    }

    /// Why there are no sockets, although some were wanted.
    pub(super) fn socket_failure(&self) -> Option<&str> {
        let failure = self.following.no_sockets.as_ref();
        failure.filter(|_| self.workers.is_none())?.lines().next()
    }

    /// Whether the port's device is there, and would not take its chain.
    pub(super) fn is_refused(&self, port: &Port) -> bool {
        (self.following.refusals).contains_key(&port.options.index.into())
    }

    fn watch_taps(&mut self) {
        let taps = self.workers.iter().flat_map(|workers| workers.taps());
        let mut down = Vec::new();
        for (port, ifindex) in self.all_ports().into_iter().zip(taps) {
            let Some(Link { name, up, .. }) = self.routing.links().get(ifindex) else {
                continue;
            };
            match (up, self.following.taps_down.contains(&ifindex)) {
                (false, false) => warn!(
                    "{name} is down, so what the workers of {} have for Linux is lost; \
                     bring it up with `ip link set dev {name} up`",
                    port.name
                ),
                (true, true) => info!("{name} is up"),
                _ => {}
            }
            down.extend((!up).then_some(ifindex));
        }
        self.following.taps_down = down;
    }
}
