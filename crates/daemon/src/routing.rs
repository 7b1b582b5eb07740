//! Keeps the egress stage's tables equal to Linux's routes and neighbours.

mod devices;
mod gateways;
mod heartbeat;
mod tightening;
mod uplink;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use anyhow::Result;
use tracing::{debug, info, warn};
use twinpath_core::claims::Tunnels;
use twinpath_core::config::{Config, HostFilterMode, PolicyRules};
use twinpath_datapath::egress::{self, Hop, Host, Neighbours};
use twinpath_datapath::lease::Scope;
use twinpath_datapath::{Dataplane, Instance, kernel};
use twinpath_host::filters::HostFilters;
use twinpath_host::{Links, Mac, Mirror, NeighbourKey, NextHop, Route, Target};

use self::devices::Devices;
use self::gateways::Gateways;
use self::heartbeat::Heartbeat;
use self::tightening::{Tightener, covers_tunnels};
use self::uplink::UplinkBypass;
use crate::ports::Port;

/// What the egress stage goes by, beside the mirror.
pub(crate) struct Surroundings<'a> {
    pub ports: &'a [Port],
    pub tunnels: Option<&'a Tunnels>,
    pub filters: &'a HostFilters,
    pub config: &'a Config,
    /// That of a function's slow path.
    pub tun: Option<u32>,
    /// The interfaces that would not take the program at TC egress.
    pub unhooked: Vec<u32>,
}

pub(crate) struct Routing {
    mirror: Mirror,
    neighbours: Neighbours,
    /// Of the devices that the fast path sends by.
    ifindexes: BTreeSet<u32>,
    pub policy_rules: PolicyRules,
    /// What has been logged of the host's policy rules, and under which setting.
    reported: (Vec<String>, PolicyRules),
    /// What `instance` was told of each port.
    takes_xdp_frames: Vec<bool>,
    /// That of `instance`, once it has ports.
    tightener: Option<Arc<Tightener>>,
    uplink: UplinkBypass,
    /// By port: the log has said that XDP may be unable to send through it.
    veth_warned: Vec<bool>,
    gateways: Gateways,
    _heartbeat: Heartbeat,
    pub instance: Instance,
    pub kernel: Arc<kernel::Egress>,
}

impl Routing {
    /// Until the first [`Self::rebuild`], every packet for the routes goes to Linux.
    pub fn new(
        dataplane: &Dataplane,
        mirror: Mirror,
        ifindexes: BTreeSet<u32>,
        policy_rules: PolicyRules,
    ) -> Result<Self> {
        let neighbours = Neighbours::new(dataplane)?;
        let host = Host {
            is_starting: true,
            ..Host::default()
        };
        let instance = egress::instance(dataplane, &neighbours, &[], &host, [])?;
        let routing = Self {
            kernel: kernel::Egress::new(dataplane, &instance)?.into(),
            reported: (Vec::new(), policy_rules),
            takes_xdp_frames: Vec::new(),
            tightener: None,
            uplink: UplinkBypass::default(),
            veth_warned: Vec::new(),
            gateways: Gateways::default(),
            _heartbeat: Heartbeat::start(neighbours.lease().clone())?,
            mirror,
            neighbours,
            ifindexes,
            policy_rules,
            instance,
        };
        for (key, neighbour) in routing.mirror.neighbours() {
            routing.set_neighbour(*key, Some(neighbour.mac));
        }
        Ok(routing)
    }

    pub fn links(&self) -> &Links {
        self.mirror.links()
    }

    pub fn routes(&self) -> &[Route] {
        self.mirror.routes()
    }

    /// The host's policy rules and VRFs, a sentence for each.
    pub fn policy(&self) -> &[String] {
        self.mirror.policy()
    }

    /// Readable when [`Self::follow`] has work.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.mirror.as_fd()
    }

    fn set_neighbour(&self, (ifindex, address): NeighbourKey, mac: Option<Mac>) {
        if self.ifindexes.contains(&ifindex) && !self.neighbours.set(ifindex, address, mac) {
            debug!("no room for the neighbour {address}: Linux forwards to it");
        }
    }

    /// Takes in what Linux has changed. True if that calls for [`Self::rebuild`].
    pub fn follow(&mut self) -> Result<bool> {
        let changes = self.mirror.update()?;
        for (key, mac) in changes.neighbours {
            self.set_neighbour(key, mac);
            if let Some(mac) = mac {
                self.gateways.hear(&self.mirror, key, mac);
            }
        }
        Ok(changes.routing)
    }

    /// For once a second. True if a port has changed in a way that Linux does not announce, which
    /// calls for [`Self::rebuild`].
    pub fn tick(&self, ports: &[Port]) -> bool {
        // Linux confirms a neighbour only when it sends to it itself.
        for key @ (ifindex, address) in self.neighbours.take_used() {
            if self
                .mirror
                .neighbours()
                .get(&key)
                .is_some_and(|neighbour| neighbour.stale)
            {
                if let Err(error) = self.mirror.refresh(ifindex, address) {
                    debug!("{error:#}");
                }
            }
        }
        let mut known = ports.iter().zip(&self.takes_xdp_frames);
        known.any(|(port, &did)| port.options.veth && port.takes_xdp_frames() == Some(!did))
    }

    /// Whether the host's filters call for [`Self::rebuild`].
    pub fn is_behind(&self) -> bool {
        self.tightener.as_ref().is_some_and(|it| it.is_behind())
    }

    /// Makes a new `instance`, and puts it to work in the kernel engine. Keep the result for as long
    /// as the user engine has the old one.
    pub fn rebuild(
        &mut self,
        dataplane: &Dataplane,
        around: Surroundings,
    ) -> Result<Option<Arc<Tightener>>> {
        let Surroundings {
            ports,
            tunnels,
            filters,
            config,
            ..
        } = around;
        self.report_policy();
        self.gateways.follow_routes(&self.mirror);
        let devices = Devices {
            links: self.mirror.links(),
            ports,
            filters,
            mode: config.dataplane.host_filters,
        };
        let described: Vec<_> = ports.iter().map(|port| devices.port(port)).collect();
        let uppers = devices.uppers();
        let ways_out =
            (devices.links.iter()).filter_map(|it| Some((it.ifindex, devices.way_out(it)?)));
        let ways_out: HashMap<_, _> = ways_out.collect();
        let before = std::mem::replace(&mut self.ifindexes, ways_out.keys().copied().collect());
        self.follow_devices(&before);
        let by_linux = self.policy_rules == PolicyRules::Linux && !self.mirror.policy().is_empty();
        let scope = match self.mirror.policy() {
            [] => Scope::AllTables,
            _ if by_linux => Scope::Mirrored,
            _ => Scope::MainTable,
        };
        let ifindexes: Vec<_> = ports.iter().map(|port| port.ifindex).collect();
        self.neighbours.lease().describe(scope, &ifindexes);
        let gateways = tunnels.map_or(&[][..], |it| &it.gateways);
        let essential = by_linux.then(|| essential(self.mirror.routes(), gateways));
        let routes = essential.as_deref().unwrap_or(self.mirror.routes()).iter();
        let routes = routes.map(|route| (route.prefix, self.target(&ways_out, &route.target)));
        let n3 = tunnels.map_or(&[][..], |it| &it.ends);
        let host = Host {
            uppers,
            policies: filters.policies(),
            covers_tunnels: covers_tunnels(filters.policies(), n3),
            tun: around.tun,
            unhooked: around.unhooked,
            is_starting: false,
            lacks_routes: by_linux,
        };
        let instance = egress::instance(dataplane, &self.neighbours, &described, &host, routes)?;
        let instance = instance.succeeding(&self.instance);
        let tightener = Tightener::start(&instance, &devices, n3);
        self.kernel.replace(dataplane, &instance)?;
        self.instance = instance;
        let old = self.tightener.replace(tightener);
        let ignores = config.dataplane.host_filters == HostFilterMode::Ignore;
        let tun = around.tun.filter(|_| ignores);
        self.uplink.follow(dataplane, &self.instance, tun);

        self.veth_warned.resize(ports.len(), false);
        for (port, warned) in ports.iter().zip(&mut self.veth_warned) {
            let link = self.mirror.links().get(port.ifindex);
            if port.options.veth && !port.options.generic && link.is_some_and(|it| it.carrier) {
                report_veth(port, warned);
            }
        }
        self.takes_xdp_frames = described.iter().map(|port| port.takes_xdp_frames).collect();
        Ok(old)
    }

    /// Brings in the neighbours of the devices that it sends by now, and forgets all others.
    fn follow_devices(&self, before: &BTreeSet<u32>) {
        if *before == self.ifindexes {
            return;
        }
        for (&(ifindex, address), neighbour) in self.mirror.neighbours() {
            if !before.contains(&ifindex) {
                self.set_neighbour((ifindex, address), Some(neighbour.mac));
            } else if !self.ifindexes.contains(&ifindex) {
                self.neighbours.set(ifindex, address, None);
            }
        }
    }

    /// `ways_out` has the port of each device that the fast path sends by.
    fn target(&self, ways_out: &HashMap<u32, u16>, target: &Target) -> egress::Target {
        let hop = |hop: &NextHop| {
            let link = self.links().get(hop.ifindex)?;
            Some(Hop {
                ifindex: hop.ifindex,
                port: ways_out.get(&hop.ifindex).copied(),
                gateway: hop.gateway,
                mtu: hop.mtu.map_or(link.mtu, |mtu| mtu.min(link.mtu)),
                weight: hop.weight,
            })
        };
        match target {
            Target::Local => egress::Target::Local,
            Target::Linux => egress::Target::Linux,
            Target::Via(hops) => {
                let hops = hops.iter().map(hop).collect::<Option<_>>();
                hops.map_or(egress::Target::Linux, egress::Target::Via)
            }
        }
    }

    fn report_policy(&mut self) {
        let now = (self.mirror.policy().to_vec(), self.policy_rules);
        if now == self.reported {
            return;
        }
        let list = now.0.join("; ");
        match (now.0.is_empty(), self.policy_rules) {
            (true, _) if self.reported.0.is_empty() => {}
            (true, _) => info!("the host has no policy rules or VRFs any more"),
            (false, PolicyRules::Linux) => warn!(
                "the host has policy routing ({list}), so Linux routes what twinpath forwards, which \
                 is slower; if it does not concern that traffic, set `policy_rules = \"ignore\"`"
            ),
            (false, PolicyRules::Ignore) => {
                warn!("twinpath forwards by the main table, and ignores policy routing ({list})");
            }
        }
        self.reported = now;
    }
}

/// What the fast path must know even while Linux does the routing: the host's own addresses, which
/// subscribers are kept from, and the ways to `gateways`, which Linux would not send to.
fn essential(routes: &[Route], gateways: &[IpAddr]) -> Vec<Route> {
    let to_gateways = gateways.iter().filter_map(|gateway| {
        let covering = routes.iter().filter(|route| route.prefix.contains(gateway));
        let longest = covering.max_by_key(|route| route.prefix.prefix_len())?;
        Some(Route {
            prefix: (*gateway).into(),
            target: longest.target.clone(),
        })
    });
    let local = routes.iter().filter(|route| route.target == Target::Local);
    local.cloned().chain(to_gateways).collect()
}

/// A veth silently drops what XDP sends through it, unless its peer is ready for that.
pub(crate) fn report_veth(port: &Port, warned: &mut bool) {
    let (name, takes) = (&port.name, port.takes_xdp_frames());
    let cure = "run `ethtool -K PEER gro on` on its peer";
    match (takes, std::mem::replace(warned, takes != Some(true))) {
        (Some(true), true) => info!("{name}: XDP can send through this veth now"),
        (Some(false), false) => warn!(
            "{name}: XDP cannot send through this veth, so the kernel engine leaves that to Linux; {cure}"
        ),
        (None, false) => warn!(
            "{name}: what XDP sends through a veth is lost unless the peer has GRO on, and this kernel does not tell; {cure}"
        ),
        _ => {}
    }
}
