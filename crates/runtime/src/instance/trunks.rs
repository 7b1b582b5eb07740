//! The devices beneath the bonds and VLANs, as they fail over, come and go.
//!
//! Such an interface is a [`Port`] with a chain and a placement, but without sockets or a program
//! on its device. Each device beneath is a port of its own, a trunk, which has just those two.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use tracing::{info, warn};
use twinpath_datapath::PortOptions;
use twinpath_datapath::kernel::Dispatch;
use twinpath_datapath::trunk::{Arrival, MAX_TRUNKS, Member};
use twinpath_xsk::Interface;

use super::Instance;
use crate::host::{Link, LinkKind};
use crate::ports::{Attached, Port};
use crate::routing::report_veth;
use crate::stacks::{self, Footing};
use crate::status::PortStatus;

#[derive(Default)]
pub(super) struct Trunks {
    /// One that has gone keeps its place, for the next.
    pub ports: Vec<Port>,
    /// In the same order.
    loads: Vec<Load>,
    /// By interface: why a bond or a VLAN device has its chain on itself.
    pub reasons: Vec<Option<String>>,
    /// By bond: the members that the log says it sends by.
    senders: BTreeMap<u32, Vec<String>>,
}

#[derive(Default)]
struct Load {
    arrivals: Vec<Arrival>,
    takes_xdp_frames: bool,
    veth_warned: bool,
}

/// The devices that should be trunks, and what arrives at each.
type Wanted = BTreeMap<u32, Vec<Arrival>>;

/// Interfaces that cannot stay on their trunks, and why.
type Refusal = (Vec<usize>, String);

fn say_why(name: &str, why: &str) {
    match why {
        stacks::ASKED => info!("{name}: its chain runs on the device itself, as {why}"),
        _ => warn!("{name}: its chain runs on the device itself, and not beneath it, as {why}"),
    }
}

impl Trunks {
    pub fn new(links: &[Link], footings: &[Footing]) -> Self {
        let reason = |(link, footing): (&Link, &Footing)| match footing {
            Footing::Itself(why) => why.clone().inspect(|why| say_why(&link.name, why)),
            Footing::Beneath => None,
        };
        Self {
            reasons: links.iter().zip(footings).map(reason).collect(),
            ..Self::default()
        }
    }

    fn find(&self, ifindex: u32) -> Option<usize> {
        self.ports.iter().position(|port| port.ifindex == ifindex)
    }

    /// The trunks of an interface.
    pub fn beneath(&self, port: &Port) -> impl Iterator<Item = &Port> + Clone {
        let interface = port.options.index;
        let all = self.ports.iter().zip(&self.loads);
        all.filter(move |(_, load)| load.arrivals.iter().any(|it| it.interface == interface))
            .map(|(port, _)| port)
    }

    /// The interfaces of a trunk. Any other port has none.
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
    /// The interfaces and then the trunks, as the workers number them.
    pub(super) fn all_ports(&self) -> Vec<&Port> {
        self.ports.iter().chain(&self.trunks.ports).collect()
    }

    /// Brings the trunks in line with the host's links. An interface that cannot be on its trunks
    /// any more has its chain on its own device from then on.
    pub(super) fn follow_trunks(&mut self) -> Result<()> {
        if self.dataplane.trunks().is_none() {
            return Ok(());
        }
        self.follow_trunk_devices()?;
        let mut lifted = Vec::new();
        while let Some((interfaces, why)) = self.fit_trunks()? {
            for at in interfaces {
                let link = self.routing.links().get(self.ports[at].ifindex).cloned();
                self.release_device(at);
                self.ports[at].options.stacked = false;
                let trunks = self.dataplane.trunks();
                trunks.inspect(|trunks| trunks.clear_exit(at as u16));
                let Some(link) = link else { continue };
                if matches!(link.kind, LinkKind::Bond | LinkKind::Vlan) {
                    say_why(&link.name, &why);
                    self.trunks.reasons[at] = Some(why.clone());
                }
                lifted.push((at, link));
            }
        }
        self.set_exits();
        self.reflect_trunks();
        // Linux refuses a program beneath a device that has one.
        lifted.sort_by_key(|(_, link)| link.kind == LinkKind::Vlan);
        (lifted.iter()).try_for_each(|(at, link)| self.give_device(*at, link))
    }

    fn follow_trunk_devices(&mut self) -> Result<()> {
        for at in 0..self.trunks.ports.len() {
            let (port, links) = (&mut self.trunks.ports[at], self.routing.links());
            let news = match self.ports.iter().any(|it| it.ifindex == port.ifindex) {
                // The log has had its news from the interface.
                true => {
                    tracing::dispatcher::with_default(&Default::default(), || port.follow(links))
                }
                false => port.follow(links),
            };
            if news.gone {
                self.release_trunk(at);
            } else if news.queues {
                self.close_sockets()?;
            }
        }
        Ok(())
    }

    fn release_trunk(&mut self, at: usize) {
        let port = &mut self.trunks.ports[at];
        self.waiting[usize::from(port.options.index)] = Default::default();
        port.release();
        self.trunks.loads[at] = Load::default();
    }

    fn wanted_trunks(&self) -> Result<Wanted, Refusal> {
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
                if (self.trunks.beneath(port)).all(|known| known.ifindex != device.ifindex) {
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

    /// Attaches and releases trunks, and tells each what arrives there, unless it is refused.
    fn fit_trunks(&mut self) -> Result<Option<Refusal>> {
        let wanted = match self.wanted_trunks() {
            Ok(wanted) => wanted,
            Err(refusal) => return Ok(Some(refusal)),
        };
        for at in 0..self.trunks.ports.len() {
            let port = &self.trunks.ports[at];
            if !port.is_gone() && !wanted.contains_key(&port.ifindex) {
                info!("{} is no longer beneath any interface", port.name);
                self.release_trunk(at);
                // Its sockets would keep its queues from others.
                self.close_sockets()?;
            }
        }
        for (ifindex, arrivals) in wanted {
            let Some(link) = self.routing.links().get(ifindex).cloned() else {
                continue;
            };
            if self.trunks.find(ifindex).is_none() {
                self.close_sockets()?;
            }
            if let Err(error) = self.fit_trunk(&link, &arrivals) {
                let interfaces = arrivals.iter().map(|it| it.interface.into()).collect();
                return Ok(Some((
                    interfaces,
                    format!("{error:#}").replace("\nhelp:", ";"),
                )));
            }
        }
        Ok(None)
    }

    fn fit_trunk(&mut self, link: &Link, arrivals: &[Arrival]) -> Result<()> {
        let known = self.trunks.find(link.ifindex);
        if self.routing.links().has_vlans(link.ifindex) {
            match self.settings.rx_vlan_offload(link, false) {
                Err(error) if arrivals.iter().any(|it| it.tag.is_some()) => return Err(error),
                Err(error) if known.is_none() => warn!("{error:#}"),
                _ => {}
            }
        }
        let free = || self.trunks.ports.iter().position(Port::is_gone);
        let at = known.or_else(free).unwrap_or(self.trunks.ports.len());
        let trunks = (self.dataplane.trunks().filter(|_| at < MAX_TRUNKS))
            .ok_or_else(|| anyhow!("an instance goes beneath to {MAX_TRUNKS} ports at most"))?;
        trunks.set_arrivals(at as u16, arrivals);
        if known.is_none() {
            let index = trunks.port(at as u16);
            self.attach_trunk(at, index, link, arrivals[0].interface)?;
            let names = arrivals
                .iter()
                .map(|it| &*self.ports[usize::from(it.interface)].name);
            info!("{} carries {}", link.name, Vec::from_iter(names).join(", "));
        }
        self.trunks.loads[at].arrivals = arrivals.to_vec();
        Ok(())
    }

    /// Its workers are those of `interface`.
    fn attach_trunk(&mut self, at: usize, index: u16, link: &Link, interface: u16) -> Result<()> {
        self.follow_headroom(link)?;
        let options = PortOptions {
            index,
            ..PortOptions::default()
        };
        let attached = Attached::trunk(&self.dataplane, link, options)?;
        match self.trunks.ports.get_mut(at) {
            Some(port) => port.take(link, attached),
            None => {
                let port = Port::trunk(&self.dataplane, at as u16, link, attached)?;
                self.trunks.ports.push(port);
                self.trunks.loads.push(Load::default());
                self.waiting.push(Default::default());
            }
        }
        self.layout.share(interface, index);
        if let Ok(device) = Interface::by_name(&link.name) {
            self.fit_frames_to(&device);
        }
        Ok(())
    }

    /// Tells egress by which trunks each interface sends.
    fn set_exits(&mut self) {
        let (links, ours) = (self.routing.links(), &mut self.trunks);
        for (port, load) in ours.ports.iter().zip(&mut ours.loads) {
            load.takes_xdp_frames = port.takes_xdp_frames().unwrap_or(true);
            if port.options.veth && links.get(port.ifindex).is_some_and(|it| it.carrier) {
                report_veth(port, &mut load.veth_warned);
            }
        }
        let Some(trunks) = self.dataplane.trunks() else {
            return;
        };
        for port in self.ports.iter().filter(|port| port.options.stacked) {
            let Some(Ok(stack)) = links.get(port.ifindex).map(|link| links.stack(link)) else {
                trunks.set_exit(port.options.index, None, false, &[]);
                continue;
            };
            let senders = stack.devices.iter().filter(|device| device.sends());
            let member = |device: &&Link| {
                let at = ours.find(device.ifindex)?;
                Some(Member {
                    trunk: at as u16,
                    ifindex: device.ifindex,
                    takes_xdp_frames: ours.loads[at].takes_xdp_frames,
                })
            };
            let members: Vec<_> = senders.clone().filter_map(member).collect();
            let bonded = stack.base.kind == LinkKind::Bond;
            trunks.set_exit(port.options.index, stack.tag, bonded, &members);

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

    /// Gives the interfaces what only their trunks know, and the other way round.
    pub(super) fn reflect_trunks(&mut self) {
        for port in self.ports.iter_mut().filter(|port| port.options.stacked) {
            let beneath: Vec<_> = self.trunks.beneath(port).collect();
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
        for (trunk, load) in self.trunks.ports.iter_mut().zip(&self.trunks.loads) {
            let above = load.arrivals.iter();
            let mut above = above.map(|it| self.ports[usize::from(it.interface)].dispatch);
            trunk.dispatch = (above.find(|&it| it != Dispatch::Kernel)).unwrap_or(Dispatch::Kernel);
        }
    }

    /// For the status of an interface.
    pub(super) fn ports_beneath(&self, port: &Port) -> Vec<PortStatus> {
        let status = |trunk: &Port| PortStatus {
            name: trunk.name.clone(),
            active: (self.routing.links().get(trunk.ifindex)).is_some_and(Link::sends),
            sockets: (self.workers.as_ref()).map_or("closed".into(), |it| {
                it.mode(trunk.options.index).to_string()
            }),
            queues: trunk.queues,
        };
        self.trunks.beneath(port).map(status).collect()
    }
}
