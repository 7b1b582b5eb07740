//! The devices beneath the bonds and VLANs, as they fail over, come and go.
//!
//! Such an interface is a [`Port`] with a chain and a placement, but without sockets or a program
//! on its device. Each of its lower devices is a port of its own, which has just those two.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tracing::{info, warn};
use twinpath_core::status::PortStatus;
use twinpath_datapath::PortOptions;
use twinpath_datapath::kernel::{Dispatch, PortMaps, TcHook, TcPlace};
use twinpath_datapath::lower::{Arrival, MAX_LOWERS, Member};
use twinpath_host::{Link, LinkKind};
use twinpath_xsk::Interface;

use super::Instance;
use crate::ports::{Attached, Handover, Port};
use crate::routing::report_veth;
use crate::stacks::{self, AttachPoint};

#[derive(Default)]
pub(super) struct LowerDevices {
    /// One that has gone keeps its place, for the next.
    pub ports: Vec<Port>,
    /// In the same order.
    loads: Vec<Load>,
    /// By interface: why a bond or a VLAN device has its chain on itself.
    pub reasons: Vec<Option<String>>,
    /// By bond: the members that the log says it sends by.
    senders: BTreeMap<u32, Vec<String>>,
    /// By lower device: how many frames with hidden tags have been logged, and when last.
    hidden: BTreeMap<usize, (u64, Instant)>,
    /// By device: the links of the ports that are becoming their own lower devices.
    handovers: BTreeMap<u32, Handover>,
}

#[derive(Default)]
struct Load {
    arrivals: Vec<Arrival>,
    takes_xdp_frames: bool,
    veth_warned: bool,
    /// Drops the frames whose tags XDP has not seen, once a VLAN is configured there.
    tag_check: Option<Result<TcHook, ()>>,
}

/// The devices that should be lower devices, and what arrives at each.
type Wanted = BTreeMap<u32, Vec<Arrival>>;

/// Interfaces that cannot stay on their lower devices, and why.
type Refusal = (Vec<usize>, String);

/// Why a bond or a VLAN device has its chain on itself, which this logs.
pub(super) fn reason(link: &Link, attach_point: &AttachPoint) -> Option<String> {
    let (AttachPoint::Itself(Some(why)), name) = (attach_point, &link.name) else {
        return None;
    };
    match &**why {
        stacks::ASKED => info!("{name}: its chain runs on the device itself, as {why}"),
        _ => warn!("{name}: its chain runs on the device itself, and not beneath it, as {why}"),
    }
    Some(why.clone())
}

impl LowerDevices {
    pub fn find(&self, ifindex: u32) -> Option<usize> {
        self.ports.iter().position(|port| port.ifindex == ifindex)
    }

    /// The lower devices of an interface.
    pub fn beneath(&self, port: &Port) -> impl Iterator<Item = &Port> + Clone {
        let interface = port.options.index;
        let all = self.ports.iter().zip(&self.loads);
        all.filter(move |(_, load)| load.arrivals.iter().any(|it| it.interface == interface))
            .map(|(port, _)| port)
    }

    /// The interfaces of a lower device. Any other port has none.
    pub fn above(&self, port: &Port) -> impl Iterator<Item = usize> {
        let mut ports = self.ports.iter();
        let at = ports.position(|it| it.options.index == port.options.index);
        let arrivals = at.into_iter().flat_map(|at| &self.loads[at].arrivals);
        arrivals.map(|arrival| arrival.interface.into())
    }

    /// Whether one has changed in a way that Linux does not announce.
    pub fn need_a_look(&self) -> bool {
        self.ports.iter().zip(&self.loads).any(|(port, load)| {
            let takes = || port.takes_xdp_frames() == Some(!load.takes_xdp_frames);
            port.has_other_queues() || (port.options.veth && takes())
        })
    }
}

impl Instance {
    /// The interfaces and then the lower devices, in the order of their numbers.
    pub(super) fn all_ports(&self) -> Vec<&Port> {
        self.ports.iter().chain(&self.lowers.ports).collect()
    }

    /// Brings the lower devices in line with the host's links. An interface that cannot be on its
    /// lower devices any more has its chain on its own device from then on.
    pub(super) fn follow_lowers(&mut self) -> Result<()> {
        if self.dataplane.lowers().is_none() {
            return Ok(());
        }
        self.follow_lower_links()?;
        self.hand_over_ports()?;
        let mut lifted = Vec::new();
        while let Some((interfaces, why)) = self.fit_lowers()? {
            for at in interfaces {
                let link = self.routing.links().get(self.ports[at].ifindex).cloned();
                self.release_device(at);
                self.ports[at].options.stacked = false;
                let Some(link) = link else { continue };
                let is_stack = matches!(link.kind, LinkKind::Bond | LinkKind::Vlan);
                lifted.push((at, link, AttachPoint::Itself(is_stack.then(|| why.clone()))));
            }
        }
        self.lowers.handovers.clear();
        self.check_tags();
        self.set_exits();
        self.reflect_lowers();
        // Linux refuses a program beneath a device that has one.
        lifted.sort_by_key(|(_, link, _)| link.kind == LinkKind::Vlan);
        for (at, link, attach_point) in lifted {
            if let Err(error) = self.give_device(at, &link, attach_point) {
                self.refuse(at, &link, error);
            }
        }
        Ok(())
    }

    /// A device has one program, so a port that now carries a VLAN becomes its own lower device.
    fn hand_over_ports(&mut self) -> Result<()> {
        for at in 0..self.ports.len() {
            let (port, links) = (&self.ports[at], self.routing.links());
            let stacked = self.ports.iter().filter(|it| it.options.stacked);
            let mut bases = stacked.filter_map(|it| links.get(it.ifindex)?.lower);
            let is_native = port.has_program() && !port.options.generic;
            if !is_native || self.lowers.reasons[at].is_some() || bases.all(|it| it != port.ifindex)
            {
                continue;
            }
            let (ifindex, stacked) = (port.ifindex, true);
            let options = PortOptions {
                stacked,
                ..port.options
            };
            let chain = self.kernel_chain(at, options)?;
            self.close_sockets()?;
            self.following.due.close_sockets = true;
            self.steer[at] = Default::default();
            let handover = self.ports[at].hand_over(chain)?;
            (self.lowers.handovers).extend(handover.map(|it| (ifindex, it)));
        }
        Ok(())
    }

    fn follow_lower_links(&mut self) -> Result<()> {
        for at in 0..self.lowers.ports.len() {
            let (port, links) = (&mut self.lowers.ports[at], self.routing.links());
            let news = match self.ports.iter().any(|it| it.ifindex == port.ifindex) {
                // The log has had its news from the interface.
                true => {
                    tracing::dispatcher::with_default(&Default::default(), || port.follow(links))
                }
                false => port.follow(links),
            };
            self.following.due.open_sockets |= news.state && port.zero_copy.is_none();
            if news.gone {
                self.release_lower(at);
            } else if news.queues {
                self.close_sockets()?;
            }
        }
        Ok(())
    }

    fn release_lower(&mut self, at: usize) {
        let port = &mut self.lowers.ports[at];
        self.waiting[usize::from(port.options.index)] = Default::default();
        port.release();
        self.lowers.loads[at] = Load::default();
    }

    fn wanted_lowers(&self) -> Result<Wanted, Refusal> {
        let links = self.routing.links();
        let named: Vec<_> = self.ports.iter().map(|port| port.ifindex).collect();
        let mut wanted = Wanted::new();
        for (at, port) in self.ports.iter().enumerate() {
            let Some(link) = links.get(port.ifindex).filter(|_| port.options.stacked) else {
                continue;
            };
            let refuse = |why| (vec![at], why);
            let stack = links.stack(link).map_err(refuse)?;
            for device in &stack.devices {
                if (self.lowers.beneath(port)).all(|known| known.ifindex != device.ifindex) {
                    let attach = self.config.interfaces[at].attach;
                    stacks::check_device(&stack, device, attach, &named).map_err(refuse)?;
                }
                wanted.entry(device.ifindex).or_default().push(Arrival {
                    interface: port.options.index,
                    tag: stack.tag,
                    standby: device.stacking.standby || !link.up,
                });
            }
        }
        Ok(wanted)
    }

    /// Attaches and releases lower devices, and tells each what arrives there, unless refused.
    fn fit_lowers(&mut self) -> Result<Option<Refusal>> {
        let wanted = match self.wanted_lowers() {
            Ok(wanted) => wanted,
            Err(refusal) => return Ok(Some(refusal)),
        };
        for at in 0..self.lowers.ports.len() {
            let port = &self.lowers.ports[at];
            if !port.is_gone() && !wanted.contains_key(&port.ifindex) {
                info!("{} is no longer beneath any interface", port.name);
                let ifindex = port.ifindex;
                self.release_lower(at);
                self.settings.restore(ifindex);
                // Its sockets would keep its queues from others.
                self.close_sockets()?;
            }
        }
        for (ifindex, arrivals) in wanted {
            let Some(link) = self.routing.links().get(ifindex).cloned() else {
                continue;
            };
            if self.lowers.find(ifindex).is_none() {
                self.close_sockets()?;
            }
            if let Err(error) = self.fit_lower(&link, &arrivals) {
                let interfaces = arrivals.iter().map(|it| it.interface.into()).collect();
                return Ok(Some((
                    interfaces,
                    format!("{error:#}").replace("\nhelp:", ";"),
                )));
            }
        }
        Ok(None)
    }

    fn fit_lower(&mut self, link: &Link, arrivals: &[Arrival]) -> Result<()> {
        let known = self.lowers.find(link.ifindex);
        let links = self.routing.links();
        if links.has_vlans_above(link) || links.passes_frames_on(link) {
            self.mend_tags();
            match self.show_tags(link) {
                Err(error) if arrivals.iter().any(|it| it.tag.is_some()) => return Err(error),
                Err(error) if known.is_none() => warn!("{error:#}"),
                _ => {}
            }
        }
        let free = || self.lowers.ports.iter().position(Port::is_gone);
        let at = known.or_else(free).unwrap_or(self.lowers.ports.len());
        let lowers = (self.dataplane.lowers().filter(|_| at < MAX_LOWERS))
            .ok_or_else(|| anyhow!("an instance goes beneath to {MAX_LOWERS} ports at most"))?;
        lowers.set_arrivals(at as u16, arrivals);
        if known.is_none() {
            let index = lowers.port(at as u16);
            self.attach_lower(at, index, link, arrivals[0].interface)?;
            let names = arrivals
                .iter()
                .map(|it| &*self.ports[usize::from(it.interface)].name);
            info!("{} carries {}", link.name, Vec::from_iter(names).join(", "));
        }
        self.lowers.loads[at].arrivals = arrivals.to_vec();
        Ok(())
    }

    /// Its workers are those of `interface`.
    fn attach_lower(&mut self, at: usize, index: u16, link: &Link, interface: u16) -> Result<()> {
        self.follow_headroom(link)?;
        let options = PortOptions {
            index,
            ..PortOptions::default()
        };
        let attached = match self.lowers.handovers.remove(&link.ifindex) {
            Some(handover) => handover.complete(&self.dataplane, index)?,
            None => Attached::lower(&self.dataplane, link, options)?,
        };
        if at == self.lowers.ports.len() {
            let maps = PortMaps::of_lower(&self.dataplane, at as u16)?;
            self.lowers.ports.push(Port::absent(maps, options));
            self.lowers.loads.push(Load::default());
        }
        self.lowers.ports[at].take(link, attached);
        self.layout.share(interface, index);
        if let Ok(device) = Interface::by_name(&link.name) {
            self.fit_frames_to(&device);
        }
        Ok(())
    }

    /// Gives each lower device that has VLANs the program that finds hidden tags.
    pub(super) fn check_tags(&mut self) {
        // A predecessor's links are left alone until the start cannot fail any more.
        let dataplane = &self.dataplane;
        let Some(lowers) = dataplane.lowers().filter(|_| !dataplane.is_adopting()) else {
            return;
        };
        for (port, load) in self.lowers.ports.iter().zip(&mut self.lowers.loads) {
            if load.tag_check.is_none() && load.arrivals.iter().any(|it| it.tag.is_some()) {
                let attached = lowers
                    .tag_check(dataplane, port.options)
                    .and_then(|program| {
                        TcHook::lasting(dataplane, &program, port.ifindex, TcPlace::Lower)
                    });
                let name = &port.name;
                let failed = |error| warn!("{name}: a hidden tag would pass its chain by: {error}");
                load.tag_check = Some(attached.map_err(failed));
            }
        }
    }

    /// The lower devices, each with the frames dropped there as XDP had not seen their tags.
    pub(super) fn hidden_tag_drops(&self) -> Vec<(&Port, u64)> {
        let count = |at| self.dataplane.lowers().map_or(0, |it| it.hidden_tags(at));
        self.lowers.ports.iter().zip((0..).map(count)).collect()
    }

    /// For once a second.
    pub(super) fn report_hidden_tags(&mut self) {
        const REST: Duration = Duration::from_secs(60);
        let counts = self.hidden_tag_drops().into_iter().map(|(_, count)| count);
        for (at, count) in Vec::from_iter(counts).into_iter().enumerate() {
            let last = self.lowers.hidden.get(&at);
            let new = count - last.map_or(0, |(known, _)| *known);
            if new > 0 && last.is_none_or(|(_, when)| when.elapsed() > REST) {
                warn!(
                    "{}: dropped {new} frames whose VLAN tags were hidden from XDP; the tag \
                     offloads of a NIC, or of a veth's peer, must stay off",
                    self.lowers.ports[at].name
                );
                self.lowers.hidden.insert(at, (count, Instant::now()));
            }
        }
    }

    /// Tells egress by which lower devices each interface sends.
    fn set_exits(&mut self) {
        let (links, ours) = (self.routing.links(), &mut self.lowers);
        for (port, load) in ours.ports.iter().zip(&mut ours.loads) {
            load.takes_xdp_frames = port.takes_xdp_frames().unwrap_or(true);
            if port.options.veth && links.get(port.ifindex).is_some_and(|it| it.carrier) {
                report_veth(port, &mut load.veth_warned);
            }
        }
        let Some(lowers) = self.dataplane.lowers() else {
            return;
        };
        for port in self.ports.iter().filter(|port| port.options.stacked) {
            let Some(Ok(stack)) = links.get(port.ifindex).map(|link| links.stack(link)) else {
                lowers.set_exit(port.options.index, None, false, &[]);
                continue;
            };
            let senders = stack.devices.iter().filter(|device| device.sends());
            let member = |device: &&Link| {
                let at = ours.find(device.ifindex)?;
                Some(Member {
                    lower: at as u16,
                    ifindex: device.ifindex,
                    takes_xdp_frames: ours.loads[at].takes_xdp_frames,
                })
            };
            let members: Vec<_> = senders.clone().filter_map(member).collect();
            let bonded = stack.base.kind == LinkKind::Bond;
            lowers.set_exit(port.options.index, stack.tag, bonded, &members);

            let names: Vec<_> = senders.map(|device| device.name.clone()).collect();
            let (bond, list) = (&stack.base.name, names.join(", "));
            let before = ours.senders.insert(stack.base.ifindex, names.clone());
            match bonded && before != Some(names) {
                true if list.is_empty() => warn!("{bond} has no active member"),
                true => info!("{bond} sends by {list}"),
                false => {}
            }
        }
    }

    /// Gives the interfaces what only their lower devices know, and the other way round.
    pub(super) fn reflect_lowers(&mut self) {
        for port in self.ports.iter_mut().filter(|port| port.options.stacked) {
            let beneath: Vec<_> = self.lowers.beneath(port).collect();
            port.queues = beneath
                .iter()
                .map(|it| it.queues)
                .max()
                .unwrap_or(port.queues);
            let mut modes = beneath.iter().map(|it| it.zero_copy);
            port.zero_copy = match beneath.is_empty() || modes.clone().any(|it| it == Some(false)) {
                true => Some(false),
                false => modes.all(|it| it.is_some()).then_some(true),
            };
        }
        for (lower, load) in self.lowers.ports.iter_mut().zip(&self.lowers.loads) {
            let above = load.arrivals.iter();
            let mut above = above.map(|it| self.ports[usize::from(it.interface)].dispatch);
            lower.dispatch = (above.find(|&it| it != Dispatch::Kernel)).unwrap_or(Dispatch::Kernel);
        }
    }

    /// For the status of an interface.
    pub(super) fn ports_beneath(&self, port: &Port) -> Vec<PortStatus> {
        let status = |lower: &Port| PortStatus {
            name: lower.name.clone(),
            active: (self.routing.links().get(lower.ifindex)).is_some_and(Link::sends),
            sockets: (self.workers.as_ref()).map_or("closed".into(), |it| {
                it.mode(lower.options.index).to_string()
            }),
            queues: lower.queues,
        };
        self.lowers.beneath(port).map(status).collect()
    }
}
