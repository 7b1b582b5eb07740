//! Follows the ports' devices as they go, come back and change.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;
use tracing::{info, warn};
use twinpath_datapath::kernel::Dispatch;
use twinpath_host::Link;
use twinpath_xsk::Interface;

use super::arrivals::Refusal;
use super::{Instance, steering};
use crate::ports::{self, Attached, News, Port};
use crate::stacks::{self, AttachPoint};

#[derive(Default)]
pub(super) struct Following {
    /// The start is complete.
    pub started: bool,
    /// By port.
    pub refusals: BTreeMap<usize, Refusal>,
    /// Why the sockets did not open again.
    no_sockets: Option<String>,
    /// The last attempt to follow the host has failed.
    failed: bool,
    pub due: Due,
    /// A change is half done, and reports wait a little for the rest.
    pub is_unsettled: bool,
}

/// What changes of the devices have left to be done.
#[derive(Default)]
pub(super) struct Due {
    /// Every chain is to be loaded again.
    chains: bool,
    /// The open sockets do not suit the devices.
    pub close_sockets: bool,
    pub open_sockets: bool,
    /// The ports that have a new device.
    set_up: Vec<usize>,
}

impl Instance {
    /// Has reports wait for `work`, if it `unsettles`.
    pub(super) fn unsettled_if<T>(
        &mut self,
        unsettles: bool,
        work: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let before = self.following.is_unsettled;
        self.following.is_unsettled |= unsettles;
        let result = work(self);
        self.following.is_unsettled = before;
        result
    }

    /// For when the mirror is readable.
    pub(super) fn update_mirror(&mut self) -> Result<()> {
        let is_quick = self.routing.is_quick_to_dump();
        let due = self.routing.listen();
        let heard_of_devices = match &due {
            Ok(Some(feed)) => feed.mirror.has_heard_of_devices(),
            _ => self.routing.has_heard_of_devices(),
        };
        if heard_of_devices {
            self.mend_tags();
        }
        let Some(mut feed) = due? else { return Ok(()) };
        let changes = self.unsettled_if(is_quick || heard_of_devices, |it| {
            it.in_background(|| feed.update(true, is_quick))
        });
        self.following.is_unsettled |= self.routing.take_back(feed, changes)?;
        Ok(())
    }

    /// Shows the functions the routes that packets already go by. True if that has made work for
    /// [`Self::follow_host`].
    pub(super) fn follow_routes(&mut self) -> Result<bool> {
        let unhooked = self.postrouting.refused();
        self.refit_functions()?;
        self.follow_outbound()?;
        self.each_manager(|it, now| it.follow_host(now));
        Ok(self.following.due.chains || unhooked != self.postrouting.refused())
    }

    fn refit_functions(&mut self) -> Result<()> {
        for renewed in self.each_manager(|it, now| it.refit(now)) {
            let renewed = renewed?;
            self.following.due.chains |= renewed.iter().next().is_some();
            self.functions = renewed.or(&self.functions);
        }
        Ok(())
    }

    /// Puts what the mirror now has to work: the devices, and then the routes.
    pub(super) fn follow_host(&mut self) -> Result<()> {
        // Programs take a while to load, and NAT would translate for a new address meanwhile.
        self.each_manager(|it, now| it.follow_host(now));
        self.settle_devices()?;
        self.each_manager(|it, now| it.follow_host(now));
        self.follow_addresses();
        Ok(())
    }

    /// Likewise, but it applies no configuration, and so may be a part of a reload.
    pub(super) fn follow_devices(&mut self) -> Result<()> {
        self.following.is_unsettled = true;
        self.settle_devices()
    }

    fn settle_devices(&mut self) -> Result<()> {
        let followed = self.try_follow_devices();
        self.following.failed = followed.is_err();
        self.following.is_unsettled = false;
        self.follow_guard();
        followed
    }

    fn try_follow_devices(&mut self) -> Result<()> {
        for at in 0..self.ports.len() {
            self.follow_device(at);
        }
        // Loading a chain takes a while.
        self.follow_guard();
        self.look_for_devices();
        self.follow_lowers()?;
        self.follow_tags();
        self.follow_sockets();
        self.refit_functions()?;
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
        self.follow_guard();
        self.mend_taps();
        if std::mem::take(&mut self.following.due.open_sockets) {
            self.reopen_sockets()?;
        }
        Ok(())
    }

    /// For once a second. True if [`Self::follow_host`] has work that netlink does not announce.
    pub(super) fn devices_need_a_look(&self) -> bool {
        let mut refusals = self.following.refusals.values();
        refusals.any(|it| it.retry_at <= Instant::now())
            || self.following.failed
            || self.ports.iter().any(Port::has_other_queues)
            || self.lowers.need_a_look()
    }

    fn follow_device(&mut self, at: usize) {
        let served = self.ports[at].has_served();
        let news = self.ports[at].follow(self.routing.links());
        if news.name && self.is_misnamed(at, served) {
            let name = self.config.interfaces[at].name.clone();
            info!("{} gives up the chain of {name}", self.ports[at].name);
            self.following.due.close_sockets = true;
            self.release_device(at);
            return self.ports[at].forget_device(&name);
        }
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
        self.following.due.open_sockets |= news.state && self.ports[at].zero_copy.is_none();
        // Whatever kept the sockets from opening may be over.
        self.following.due.open_sockets |=
            news != News::default() && self.following.no_sockets.is_some();
    }

    /// Whether a port's device has been renamed because it was never the one that was meant, as
    /// udev does at boot. One that was in service keeps its chain, unless it is to have another.
    fn is_misnamed(&self, at: usize, served: bool) -> bool {
        let Some(link) = self.routing.links().get(self.ports[at].ifindex) else {
            return false;
        };
        let mut all = self.config.interfaces.iter();
        !link.answers_to(&self.config.interfaces[at].name)
            && (!served || all.any(|other| link.answers_to(&other.name)))
    }

    /// Takes all that is twinpath's off a port's device. The port keeps its counters and placement.
    pub(super) fn release_device(&mut self, at: usize) {
        let program = self.ports[at].release();
        self.follow_guard();
        drop(program);
        self.steer[at] = Default::default();
        self.waiting[at] = Default::default();
        self.hooks[at] = Default::default();
        self.lowers.reasons[at] = None;
    }

    /// Puts a port's chain on `link`. The port must have no device. Its lower devices, routes,
    /// hook, host settings and sockets come with the rest of [`Self::follow_host`].
    pub(super) fn give_device(
        &mut self,
        at: usize,
        link: &Link,
        attach_point: AttachPoint,
    ) -> Result<()> {
        self.following.is_unsettled = true;
        let mut options = self.ports[at].options;
        (options.stacked, options.generic) = (attach_point == AttachPoint::Beneath, false);
        let devices = stacks::devices(self.routing.links(), link, &attach_point);
        options.veth = stacks::may_have_veths(&devices);
        if options.stacked {
            self.dataplane_mut().add_lowers()?;
        } else if let Some(lowers) = self.dataplane.lowers() {
            lowers.clear_exit(at as u16);
        }
        let load = |options| {
            let chain = self.kernel_chain(at, options)?;
            // The sockets that it may have are bound to the last device.
            self.ports[at].dispatch = Dispatch::Kernel;
            self.ports[at].maps.dispatch(Dispatch::Kernel);
            Ok(chain)
        };
        let attached = Attached::new(link, options, load)?;
        self.ports[at].take(link, attached);
        self.following.refusals.remove(&at);
        self.lowers.reasons[at] = super::lowers::reason(link, &attach_point);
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
            (self.dataplane_mut()).set_headroom_on(&ports::needing_headroom(&all))?;
            self.following.due.chains = true;
        }
        Ok(())
    }

    /// A device that was down when the sockets opened has none.
    fn follow_sockets(&mut self) {
        let Some(workers) = &self.workers else { return };
        let lacks = |port: &&Port| port.takes_sockets() && !workers.has_sockets(port.options.index);
        self.following.due.close_sockets |= self.all_ports().iter().any(lacks);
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
        self.prefilters = Default::default();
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

    /// For a change of the host, and once a second.
    pub(super) fn mend_taps(&self) {
        if let Some(workers) = &self.workers {
            workers.mend_taps(&self.all_ports());
        }
    }
}
