//! The user plane function in an instance: its sockets, its thread, and what it reports.
//!
//! The PFCP node and the slow path have no I/O and no locks of their own. One thread feeds both,
//! and the control thread takes a turn between two of its rounds.

mod kept;
mod listing;
mod offline;
mod report;
mod settings;
mod sockets;
mod statics;
mod thread;

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::Result;
use tracing::debug;
use twinpath_datapath::{Dataplane, Estate, Instance};
use twinpath_upf::plane::{self, Plane};

pub(crate) use self::kept::forget;
pub use self::listing::{FarRule, Page, PdrRule, Pick, QerRule, Session, Traffic, UrrRule};
pub(crate) use self::offline::Offline;
pub use self::report::{Smf, UpfStatus};
use self::settings::Sides;
use self::sockets::Sockets;
use self::thread::{Shared, State, Thread};
use crate::config::{self, Config, UPF};
use crate::functions::Functions;
use crate::host::{Links, Lookup, Way};
use crate::store::Store;

type Node = twinpath_upf::n4::Node<Plane>;

/// Makes the tables and the node, with the static sessions in them.
fn node(
    dataplane: &Dataplane,
    settings: &config::Upf,
    sides: &Sides,
    lane: Option<usize>,
    now: Instant,
) -> Result<Node> {
    let plane = Plane::new(dataplane, &settings::for_plane(settings, sides), lane)?;
    let mut node = Node::new(
        settings::for_node(settings, sides),
        plane,
        now,
        SystemTime::now(),
    )?;
    statics::add(&mut node, &settings.sessions)?;
    Ok(node)
}

/// Keeps subscribers away from the SMFs that are associated now.
fn guard_smfs(node: &mut Node) {
    let smfs: Vec<_> = node.peers().map(|peer| peer.address.ip()).collect();
    node.plane_mut().set_smfs(smfs);
}

/// A running UPF. Dropping it ends its thread, and takes its device and routes away.
pub(crate) struct Upf {
    thread: Thread,
    lookup: Lookup,
}

impl Upf {
    /// Starts the UPF of `config`, if it has one, as far as packets need it; [`Self::serve`] does
    /// the rest. `lane` is a worker's lane that no worker has.
    pub fn start(
        dataplane: &Dataplane,
        store: &Store,
        config: &Config,
        links: &Links,
        lane: usize,
    ) -> Result<Option<Self>> {
        let Some(settings) = config.upf.clone() else {
            return Ok(None);
        };
        let mut sockets = Sockets::open(&settings)?;
        sockets.outlet.serve(&settings)?;
        let sides = Sides::find(&settings, &config.interfaces, links);
        let (node, keeper) = if dataplane.pins().is_some() && !settings.n4.is_empty() {
            let start = kept::Start {
                dataplane,
                store,
                settings: &settings,
                sides: &sides,
                lane,
            };
            start.node().map(|(node, keeper)| (node, Some(keeper)))?
        } else {
            let now = Instant::now();
            (node(dataplane, &settings, &sides, Some(lane), now)?, None)
        };
        Ok(Some(Self {
            thread: Thread::new(State {
                node,
                sockets,
                settings,
                keeper,
            })?,
            lookup: Lookup::new()?,
        }))
    }

    /// Begins PFCP and the slow path, once this process's programs have the packets.
    pub fn serve(&mut self) -> Result<()> {
        self.thread.start()
    }

    /// Adds its part to what a successor is to find.
    pub fn bequeath(&self, estate: &mut Estate) {
        let state = self.thread.turn();
        if let Some(keeper) = &state.keeper {
            keeper.bequeath(&state.node, &state.settings, estate);
        }
    }

    /// For a stop that ends the sessions.
    pub fn close_journal(&self) {
        self.thread.turn().keeper = None;
    }

    /// For the chains.
    pub fn instance(&self) -> Instance {
        self.thread.turn().node.plane().instance().clone()
    }

    /// The TUN device that the pools are routed to.
    #[allow(dead_code)]
    pub fn tun_ifindex(&self) -> Option<u32> {
        Some(self.thread.turn().sockets.outlet.tun.ifindex())
    }

    /// Follows a start or a reload. Tells the slow path what comes after `upf` in each chain.
    pub fn follow(&self, dataplane: &Dataplane, config: &Config, all: &Functions) -> Result<()> {
        self.resolve_gateways();
        let followers = followers(config, all);
        let node = &mut self.thread.turn().node;
        Ok(node.plane_mut().set_followers(dataplane, &followers)?)
    }

    /// `mtus` is by port. Gives a new instance for the chains if tunnels have another MTU now.
    pub fn follow_mtus(
        &self,
        dataplane: &Dataplane,
        mtus: &[Option<u16>],
    ) -> Result<Option<Instance>> {
        let node = &mut self.thread.turn().node;
        let changed = node.plane_mut().follow_mtus(dataplane, mtus)?;
        Ok(changed.then(|| node.plane().instance().clone()))
    }

    /// For once a second. An error means that the instance cannot go on.
    pub fn tick(&mut self) -> Result<()> {
        self.thread.check()?;
        // A journal that could not be written is tried again.
        self.thread.shared().wake();
        self.resolve_gateways();
        Ok(())
    }

    /// A packet for a gateway cannot be left to Linux, which would route it elsewhere. So nothing
    /// else would have the gateway resolved.
    fn resolve_gateways(&self) {
        let gateways = self.thread.turn().settings.gateways();
        for gateway in gateways {
            if let Err(error) = self.lookup.resolve(gateway) {
                debug!("cannot resolve the gateway {gateway}: {error}");
            }
        }
    }

    /// What is amiss between the settings and the host, but may yet be put right.
    pub fn warnings(&self, links: &Links) -> Vec<String> {
        let settings = &self.thread.turn().settings;
        let mut warnings = Vec::new();
        let way = |address| self.lookup.way_to(address).unwrap_or(Way::None);
        for network in &settings.networks {
            let wanted = network.interface.as_deref();
            let wanted = wanted.and_then(|name| links.named(name).ok());
            for &gateway in &network.gateways {
                match (way(gateway), wanted) {
                    (Way::Neighbour(ifindex), Some(link)) if ifindex != link.ifindex => {
                        warnings.push(format!(
                            "the gateway {gateway} is not on the link of {}, and the uplink of \
                             its network leaves by another interface",
                            link.name
                        ));
                    }
                    (Way::Neighbour(_), _) => {}
                    _ => warnings.push(format!(
                        "the gateway {gateway} is no neighbour of this host; give its network's \
                         interface an address in its subnet"
                    )),
                }
            }
        }
        let foreign = settings.local.iter().filter(|&&it| way(it) != Way::Local);
        warnings.extend(foreign.map(|address| {
            format!(
                "`local` lists {address}, which is not an address of this host; \
                 add it with `ip address add {address} dev lo`"
            )
        }));
        warnings
    }

    /// The first half of a reload, which changes nothing.
    pub fn prepare(
        &self,
        dataplane: &Dataplane,
        config: &Config,
        links: &Links,
    ) -> Result<Option<Reload>> {
        let Some(settings) = config.upf.clone() else {
            return Ok(None);
        };
        let sides = Sides::find(&settings, &config.interfaces, links);
        let for_plane = settings::for_plane(&settings, &sides);
        Ok(Some(Reload {
            plane: (self.thread.turn().node.plane()).prepare(dataplane, &for_plane)?,
            shared: self.thread.shared(),
            sides,
            settings,
        }))
    }

    pub fn status(&self) -> UpfStatus {
        let state = self.thread.turn();
        let mut status = UpfStatus::of(&state.node);
        status.count("not_sent", state.sockets.outlet.failures);
        status
    }

    /// Up to `limit` sessions, from the place that an earlier page gave or from 0.
    pub fn sessions(&self, pick: Pick, from: usize, limit: usize) -> Page {
        listing::page(&mut self.thread.turn().node, pick, from, limit)
    }
}

/// New settings that are not at work yet.
pub(crate) struct Reload {
    plane: plane::Prepared,
    sides: Sides,
    shared: Arc<Shared>,
    settings: config::Upf,
}

impl Reload {
    /// For the new chains.
    pub fn instance(&self) -> Instance {
        self.plane.instance().clone()
    }

    /// Puts the settings to work if `swap` does so for the chains, and else changes nothing. No
    /// PFCP request comes in between. It may return a warning.
    pub fn commit(self, swap: impl FnOnce() -> Result<()>) -> Result<Option<String>> {
        let State {
            node,
            sockets,
            settings,
            keeper,
        } = &mut *self.shared.turn();
        let statics_changed = settings.sessions != self.settings.sessions;
        if statics_changed {
            statics::check(node, settings.static_sessions(), &self.settings)?;
        }
        sockets.outlet.serve(&self.settings)?;
        if let Err(error) = swap() {
            sockets.outlet.serve(settings)?;
            return Err(error);
        }
        let old = std::mem::replace(settings, self.settings);
        node.plane_mut().commit(self.plane);
        node.reconfigure(settings::for_node(settings, &self.sides))?;
        self.shared.wake();
        if !statics_changed {
            return Ok(None);
        }
        statics::remove(node, &old.sessions, &settings.sessions);
        keeper.iter_mut().for_each(|keeper| keeper.note(node));
        let added = statics::add(node, &settings.sessions);
        keeper.iter_mut().for_each(|keeper| keeper.note(node));
        Ok(added.err().map(|cause| format!("{cause:#}")))
    }
}

fn followers(config: &Config, functions: &Functions) -> Vec<Vec<Instance>> {
    let after_upf = |chain: &[String]| {
        let place = chain.iter().position(|name| name == UPF);
        place.map_or(Vec::new(), |at| functions.chain(&chain[at + 1..]))
    };
    let interfaces = config.interfaces.iter();
    interfaces.map(|it| after_upf(&it.chain)).collect()
}
