//! Keeps the egress stage's tables equal to Linux's routes and neighbours.

mod devices;
mod gateways;
mod heartbeat;
mod stage;
mod tightening;
mod uplink;

use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use anyhow::Result;
use tracing::{debug, info, warn};
use twinpath_core::claims::Tunnels;
use twinpath_core::config::{Config, PolicyRules};
use twinpath_datapath::egress::{self, Host, Neighbours};
use twinpath_datapath::lease::Scope;
use twinpath_datapath::{Dataplane, FunctionInstance, kernel};
use twinpath_host::filters::HostFilters;
use twinpath_linux::{Changes, Dump, Links, Mac, Mirror, NeighbourKey, Route};

use self::devices::Devices;
use self::gateways::Gateways;
use self::heartbeat::Heartbeat;
use self::stage::{Stage, StagePlan};
use self::tightening::{Basis, Tightener};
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
    /// `None` while another thread has it.
    mirror: Option<Mirror>,
    dump: Arc<Dump>,
    neighbours: Arc<Neighbours>,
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
    pub instance: FunctionInstance,
    pub kernel: Arc<kernel::Egress>,
}

impl Routing {
    /// It has no routes until the first [`Self::adopt`].
    pub fn new(dataplane: &Dataplane, mirror: Mirror, policy_rules: PolicyRules) -> Result<Self> {
        let neighbours = Neighbours::new(dataplane)?;
        let instance = egress::instance(dataplane, &neighbours, &[], &Host::default(), [])?;
        Ok(Self {
            kernel: kernel::Egress::new(dataplane, &instance)?.into(),
            reported: (Vec::new(), policy_rules),
            takes_xdp_frames: Vec::new(),
            tightener: None,
            uplink: UplinkBypass::default(),
            veth_warned: Vec::new(),
            gateways: Gateways::default(),
            _heartbeat: Heartbeat::start(neighbours.lease().clone())?,
            dump: mirror.last_dump().clone(),
            mirror: Some(mirror),
            neighbours: neighbours.into(),
            ifindexes: BTreeSet::new(),
            policy_rules,
            instance,
        })
    }

    fn mirror(&self) -> &Mirror {
        at_home(self.mirror.as_ref())
    }

    pub fn links(&self) -> &Links {
        &self.dump.links
    }

    pub fn routes(&self) -> &[Route] {
        &self.dump.routes
    }

    pub fn gateways(&self) -> &BTreeSet<NeighbourKey> {
        &self.dump.gateways
    }

    /// The host's policy rules and VRFs, a sentence for each.
    pub fn policy(&self) -> &[String] {
        &self.dump.policy
    }

    /// Readable when [`Self::listen`] has work.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.mirror().as_fd()
    }

    fn set_neighbour(&self, (ifindex, address): NeighbourKey, mac: Option<Mac>) {
        if self.ifindexes.contains(&ifindex) && !self.neighbours.set(ifindex, address, mac) {
            debug!("no room for the neighbour {address}: Linux forwards to it");
        }
    }

    /// Takes in the neighbours that have changed. If more may have, it lends the mirror for a dump.
    pub fn listen(&mut self) -> Result<Option<Mirror>> {
        let changes = at_home(self.mirror.as_mut()).update_with(false)?;
        self.follow(changes);
        Ok(self.mirror.take_if(|it| it.is_dump_due()))
    }

    /// Gives the dump that it had before.
    pub fn take_back(&mut self, mirror: Mirror) -> Arc<Dump> {
        let dump = self.mirror.insert(mirror).last_dump().clone();
        std::mem::replace(&mut self.dump, dump)
    }

    /// True if the changes call for a new stage.
    pub fn follow(&mut self, changes: Changes) -> bool {
        for (key, mac) in changes.neighbours {
            self.set_neighbour(key, mac);
            if let Some((mac, mirror)) = mac.zip(self.mirror.as_ref()) {
                self.gateways.hear(mirror, key, mac);
            }
        }
        changes.routing
    }

    /// For once a second. True if a port has changed in a way that Linux does not announce, which
    /// calls for a new stage.
    pub fn tick(&self, ports: &[Port]) -> bool {
        // Linux confirms a neighbour only when it sends to it itself.
        for key @ (ifindex, address) in self.neighbours.take_used() {
            if self
                .mirror()
                .neighbours()
                .get(&key)
                .is_some_and(|neighbour| neighbour.stale)
            {
                if let Err(error) = self.mirror().refresh(ifindex, address) {
                    debug!("{error:#}");
                }
            }
        }
        let mut known = ports.iter().zip(&self.takes_xdp_frames);
        known.any(|(port, &did)| port.options.veth && port.takes_xdp_frames() == Some(!did))
    }

    /// Whether the host's filters call for a new stage.
    pub fn is_behind(&self) -> bool {
        self.tightener.as_ref().is_some_and(|it| it.is_behind())
    }

    /// For the next stage, which [`Self::adopt`] is to get.
    pub fn plan(&mut self, dataplane: &Arc<Dataplane>, around: Surroundings) -> StagePlan {
        let Surroundings {
            ports,
            tunnels,
            filters,
            config,
            ..
        } = around;
        self.report_policy();
        let dump = self.dump.clone();
        let devices = Devices {
            links: &dump.links,
            ports,
            filters,
            mode: config.dataplane.host_filters,
        };
        let described: Vec<_> = ports.iter().map(|port| devices.port(port)).collect();
        let (uppers, stand_ins) = (devices.uppers(), devices.stand_ins());
        let ways_out =
            (devices.links.iter()).filter_map(|it| Some((it.ifindex, devices.way_out(it)?)));
        let ways_out: HashMap<_, _> = ways_out.collect();
        let before = std::mem::replace(&mut self.ifindexes, ways_out.keys().copied().collect());
        self.follow_devices(&before);
        let by_linux = self.policy_rules == PolicyRules::Linux && !self.policy().is_empty();
        let scope = match self.policy() {
            [] => Scope::AllTables,
            _ if by_linux => Scope::Mirrored,
            _ => Scope::MainTable,
        };
        let ifindexes: Vec<_> = ports.iter().map(|port| port.ifindex).collect();
        self.neighbours.lease().describe(scope, &ifindexes);
        StagePlan {
            dataplane: dataplane.clone(),
            kernel: self.kernel.clone(),
            previous: self.instance.clone(),
            neighbours: self.neighbours.clone(),
            dump,
            ports: described,
            ways_out,
            host: Host {
                uppers,
                tun: around.tun,
                unhooked: around.unhooked,
                lacks_routes: by_linux,
                ..Host::default()
            },
            basis: Basis {
                facts: filters.facts().clone(),
                publisher: filters.publisher(),
                stand_ins,
                mode: config.dataplane.host_filters,
                n3: tunnels.map(|it| it.ends.clone()).unwrap_or_default(),
            },
            gateways: tunnels.map(|it| it.gateways.clone()).unwrap_or_default(),
        }
    }

    /// Makes it the `instance`. Keep the result for as long as the user engine has the old one.
    /// What arrives at `bypassing` is to skip the host's rules.
    pub fn adopt(
        &mut self,
        dataplane: &Dataplane,
        stage: Stage,
        ports: &[Port],
        bypassing: Option<u32>,
    ) -> Option<Arc<Tightener>> {
        self.instance = stage.instance;
        self.uplink.follow(dataplane, &self.instance, bypassing);
        self.gateways.follow_routes(at_home(self.mirror.as_ref()));
        self.veth_warned.resize(ports.len(), false);
        for (port, warned) in ports.iter().zip(&mut self.veth_warned) {
            let link = self.dump.links.get(port.ifindex);
            if port.options.veth && !port.options.generic && link.is_some_and(|it| it.carrier) {
                report_veth(port, warned);
            }
        }
        self.takes_xdp_frames = stage
            .ports
            .iter()
            .map(|port| port.takes_xdp_frames)
            .collect();
        self.tightener.replace(stage.tightener)
    }

    /// Brings in the neighbours of the devices that it sends by now, and forgets all others.
    fn follow_devices(&self, before: &BTreeSet<u32>) {
        if *before == self.ifindexes {
            return;
        }
        for (&(ifindex, address), neighbour) in self.mirror().neighbours() {
            if !before.contains(&ifindex) {
                self.set_neighbour((ifindex, address), Some(neighbour.mac));
            } else if !self.ifindexes.contains(&ifindex) {
                self.neighbours.set(ifindex, address, None);
            }
        }
    }

    fn report_policy(&mut self) {
        let now = (self.policy().to_vec(), self.policy_rules);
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

fn at_home<T>(mirror: Option<T>) -> T {
    mirror.expect("the mirror is back from its dump")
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
