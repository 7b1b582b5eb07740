//! Keeps the egress stage's tables equal to Linux's routes and neighbours.

mod devices;
mod feed;
mod gateways;
mod heartbeat;
mod stage;
mod tightening;
mod uplink;

use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::{debug, info, warn};
use twinpath_core::config::{Config, PolicyRules};
use twinpath_core::function::Functions;
use twinpath_datapath::egress::{self, Host, Neighbours};
use twinpath_datapath::lease::Scope;
use twinpath_datapath::{Dataplane, FunctionInstance, kernel};
use twinpath_host::filters::HostFilters;
use twinpath_linux::{Changes, Links, Mac, Mirror, NeighbourKey, Routes, Snapshot};

use self::devices::Devices;
use self::feed::{Feed, Outlook};
use self::gateways::Gateways;
use self::heartbeat::Heartbeat;
use self::stage::{Stage, StagePlan, Upkeep};
use self::tightening::Basis;
use self::uplink::UplinkBypass;
use crate::ports::Port;

/// The functions are shown new routes only so often.
const ROUTES_REST: Duration = Duration::from_millis(50);
/// Some walk all of them. So with many, the rest is also this many times as long as that took.
const REST_FACTOR: u32 = 50;
const MAX_REST_PER_ROUTE: Duration = Duration::from_micros(5);
/// While no function forwards, the changes of a large table are read only so often.
const NAP: Duration = Duration::from_millis(25);

/// What the egress stage goes by, beside the mirror.
pub(crate) struct Surroundings<'a> {
    pub ports: &'a [Port],
    pub functions: &'a Functions,
    pub filters: &'a HostFilters,
    pub config: &'a Config,
    /// That of a function's slow path.
    pub tun: Option<u32>,
    /// The interfaces that would not take the program at TC egress.
    pub unhooked: Vec<u32>,
}

pub(crate) struct Routing {
    /// `None` while another thread has it.
    feed: Option<Feed>,
    /// What the instance goes by. The stage may have newer routes.
    seen: Snapshot,
    rest_until: Instant,
    has_new_routes: bool,
    /// Whether the stage was made for a function that does.
    forwards: bool,
    nap_until: Instant,
    neighbours: Arc<Neighbours>,
    /// Of the devices that the fast path sends by.
    ifindexes: BTreeSet<u32>,
    pub policy_rules: PolicyRules,
    /// What has been logged of the host's policy rules, and under which setting.
    reported: (Vec<String>, PolicyRules),
    /// What `instance` was told of each port.
    takes_xdp_frames: Vec<bool>,
    /// That of `instance`, once it has ports.
    upkeep: Option<Upkeep>,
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
            upkeep: None,
            uplink: UplinkBypass::default(),
            veth_warned: Vec::new(),
            gateways: Gateways::default(),
            _heartbeat: Heartbeat::start(neighbours.lease().clone())?,
            seen: mirror.snapshot(),
            rest_until: Instant::now(),
            has_new_routes: false,
            forwards: true,
            nap_until: Instant::now(),
            feed: Some(Feed::new(mirror)),
            neighbours: neighbours.into(),
            ifindexes: BTreeSet::new(),
            policy_rules,
            instance,
        })
    }

    fn mirror(&self) -> &Mirror {
        &at_home(self.feed.as_ref()).mirror
    }

    pub fn links(&self) -> &Links {
        &self.seen.links
    }

    pub fn routes(&self) -> &Routes {
        &self.seen.routes
    }

    pub fn gateways(&self) -> &BTreeSet<NeighbourKey> {
        &self.seen.gateways
    }

    /// The host's policy rules and VRFs, a sentence for each.
    pub fn policy(&self) -> &[String] {
        &self.seen.policy
    }

    /// Readable when [`Self::listen`] has work.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.mirror().as_fd()
    }

    /// For how much longer that descriptor is to be ignored.
    pub fn nap(&self) -> Option<Duration> {
        self.nap_until.checked_duration_since(Instant::now())
    }

    /// Whether the stage has the routes that `functions` need, whatever the table grows to.
    pub fn suits(&self, functions: &Functions) -> bool {
        self.forwards == functions.claims().any(|it| it.may_forward())
    }

    fn set_neighbour(&self, (ifindex, address): NeighbourKey, mac: Option<Mac>) {
        if self.ifindexes.contains(&ifindex) && !self.neighbours.set(ifindex, address, mac) {
            debug!("no room for the neighbour {address}: Linux forwards to it");
        }
    }

    /// Readable when [`Self::listen_meanwhile`] has work.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.feed.as_ref()?.mirror.events())
    }

    pub fn has_heard_of_devices(&self) -> bool {
        self.mirror().has_heard_of_devices()
    }

    pub fn is_quick_to_dump(&self) -> bool {
        self.mirror().is_quick_to_dump()
    }

    /// Puts changes of routes and neighbours to work. If a dump is due, it lends the feed for that.
    pub fn listen(&mut self) -> Result<Option<Feed>> {
        let is_near = self.is_quick_to_dump();
        let changes = at_home(self.feed.as_mut()).update(false, is_near)?;
        if changes.routes && !self.forwards && !is_near && !self.has_heard_of_devices() {
            self.nap_until = Instant::now() + NAP;
        }
        self.follow(changes);
        Ok(self.feed.take_if(|it| it.mirror.is_dump_due()))
    }

    /// Likewise, while other work keeps any dump waiting.
    pub fn listen_meanwhile(&mut self) -> Result<()> {
        if let Some(feed) = &mut self.feed {
            let changes = feed.update(false, false)?;
            self.follow(changes);
        }
        Ok(())
    }

    /// After the dump that gave `changes`. True if the devices have changed.
    pub fn take_back(&mut self, feed: Feed, changes: Result<Changes>) -> Result<bool> {
        self.feed = Some(feed);
        let changes = changes?;
        let devices = changes.devices;
        self.follow(changes);
        if devices {
            self.look();
        }
        Ok(devices)
    }

    fn follow(&mut self, changes: Changes) {
        self.has_new_routes |= changes.routes;
        for (key, mac) in changes.neighbours {
            self.set_neighbour(key, mac);
            if let Some(mac) = mac {
                (self.gateways).hear(&at_home(self.feed.as_ref()).mirror, key, mac);
            }
        }
    }

    /// Shows the instance any new routes, if that is due. True if it has.
    pub fn look_at_routes(&mut self) -> bool {
        // They may belong to a device or an address that only the next dump will bring.
        let is_due = self.has_new_routes
            && !self.has_heard_of_devices()
            && Instant::now() >= self.rest_until;
        if is_due {
            self.look();
        }
        is_due
    }

    /// Says how long the functions `took` to follow those.
    pub fn rest(&mut self, took: Duration) {
        let most = MAX_REST_PER_ROUTE * self.routes().count() as u32;
        self.rest_until = Instant::now() + ROUTES_REST + (took * REST_FACTOR).min(most);
    }

    fn look(&mut self) {
        let mirror = &at_home(self.feed.as_ref()).mirror;
        self.seen = mirror.snapshot();
        self.has_new_routes = false;
        self.gateways.follow_routes(mirror, &self.seen.gateways);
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

    /// Whether the host's filters or routes call for a new stage.
    pub fn is_behind(&self) -> bool {
        self.upkeep.as_ref().is_some_and(Upkeep::wants_a_successor)
    }

    /// For the next stage, which [`Self::adopt`] is to get.
    pub fn plan(&mut self, dataplane: &Arc<Dataplane>, around: Surroundings) -> StagePlan {
        let Surroundings {
            ports,
            functions,
            filters,
            config,
            ..
        } = around;
        let tunnels = functions.tunnels();
        self.forwards = functions.claims().any(|it| it.may_forward());
        self.report_policy();
        let devices = Devices {
            links: &self.seen.links,
            ports,
            filters,
            mode: config.dataplane.host_filters,
        };
        let described: Vec<_> = ports.iter().map(|port| devices.port(port)).collect();
        let (uppers, stand_ins) = (devices.uppers(), devices.stand_ins());
        let links = devices.links.iter();
        let devices =
            HashMap::from_iter(links.map(|it| (it.ifindex, (it.mtu, devices.way_out(it)))));
        let ways_out = devices
            .iter()
            .filter_map(|(&ifindex, (_, port))| port.map(|_| ifindex));
        let before = std::mem::replace(&mut self.ifindexes, ways_out.collect());
        self.follow_devices(&before);
        let heeds_policy = self.policy_rules == PolicyRules::Linux;
        let scope = match self.policy() {
            [] => Scope::AllTables,
            _ if heeds_policy => Scope::Mirrored,
            _ => Scope::MainTable,
        };
        let ifindexes: Vec<_> = ports.iter().map(|port| port.ifindex).collect();
        self.neighbours.lease().describe(scope, &ifindexes);
        StagePlan {
            dataplane: dataplane.clone(),
            kernel: self.kernel.clone(),
            previous: self.instance.clone(),
            neighbours: self.neighbours.clone(),
            follower: at_home(self.feed.as_mut()).subscribe(Outlook {
                devices,
                gateways: tunnels.map(|it| it.gateways.clone()).unwrap_or_default(),
                heeds_policy,
                forwards: self.forwards,
            }),
            ports: described,
            host: Host {
                uppers,
                tun: around.tun,
                unhooked: around.unhooked,
                ..Host::default()
            },
            basis: Basis {
                facts: filters.facts().clone(),
                publisher: filters.publisher(),
                stand_ins,
                mode: config.dataplane.host_filters,
                n3: tunnels.map(|it| it.ends.clone()).unwrap_or_default(),
            },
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
    ) -> Option<Upkeep> {
        self.instance = stage.instance;
        self.uplink.follow(dataplane, &self.instance, bypassing);
        (self.gateways).follow_routes(&at_home(self.feed.as_ref()).mirror, &self.seen.gateways);
        self.veth_warned.resize(ports.len(), false);
        for (port, warned) in ports.iter().zip(&mut self.veth_warned) {
            let link = self.seen.links.get(port.ifindex);
            if port.options.veth && !port.options.generic && link.is_some_and(|it| it.carrier) {
                report_veth(port, warned);
            }
        }
        self.takes_xdp_frames = stage
            .ports
            .iter()
            .map(|port| port.takes_xdp_frames)
            .collect();
        self.upkeep.replace(stage.upkeep)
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
