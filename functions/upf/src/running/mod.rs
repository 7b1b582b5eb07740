//! The user plane function in an instance: its sockets, its thread, and what it reports.
//!
//! The PFCP node and the slow path have no I/O and no locks of their own. One thread feeds both,
//! and the control thread takes a turn between two of its rounds.

mod aside;
mod listing;
mod manager;
mod offline;
mod routes;
mod settings;
mod sides;
mod sockets;
mod statics;
mod stored;
mod thread;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use tracing::{debug, info, warn};
use twinpath_core::config::Config;
use twinpath_core::function::Functions;
use twinpath_core::host::Host;
use twinpath_core::manager::Start;
use twinpath_datapath::{Dataplane, FunctionInstance};
use twinpath_host::{Links, Lookup, Way, pool_error};

pub use self::listing::{FarRule, ListedSession, Page, PdrRule, Pick, QerRule, Traffic};
pub(crate) use self::offline::Offline;
use self::sides::Sides;
use self::sockets::Sockets;
pub(crate) use self::stored::forget;
use self::thread::{Shared, State, Thread};
use crate::config::{self, UPF};
use crate::n4::Seid;
use crate::plane::{self, Plane};
use crate::status::UpfStatus;

type Node = crate::n4::Node<Plane>;

/// Makes the tables and the node, with the static sessions in them.
fn node(
    dataplane: &Dataplane,
    settings: &config::Upf,
    sides: &Sides,
    cpu_slot: Option<usize>,
    now: Instant,
) -> Result<Node> {
    let plane = Plane::new(dataplane, &settings::for_plane(settings, sides), cpu_slot)?;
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

/// Puts new sides to work. True if the chains need the new instance.
fn refit(dataplane: &Dataplane, node: &mut Node, upf: &config::Upf, sides: &Sides) -> Result<bool> {
    if node.settings().host != sides.addresses {
        node.reconfigure(settings::for_node(upf, sides))?;
    }
    let (plane, wanted) = (node.plane_mut(), settings::for_plane(upf, sides));
    plane.set_host(&sides.addresses);
    let differs = *plane.settings() != wanted;
    if differs {
        plane.commit(plane.prepare(dataplane, &wanted)?);
    }
    Ok(differs)
}

fn strays(node: &Node) -> Vec<IpNet> {
    node.plane().strays().keys().copied().collect()
}

fn follow_aside(switch: &aside::Switch, old: &Sides, new: &Sides) {
    switch.follow(&new.exposure, new.aside.is_some());
    match (&new.aside, old.aside != new.aside) {
        (Some(aside::Reason::Ipsec(policy)), true) => warn!(
            "the IPsec policy `{policy}` may cover the UPF's packets, so all of them go through \
             Linux and one thread, which is much slower; for the fast path, narrow the policy so \
             that it covers neither `n3` nor `ue_pools`"
        ),
        (Some(aside::Reason::Filters), true) => {
            info!("the UPF's packets go through Linux and one thread, for the host's filters")
        }
        (None, true) => info!("the UPF's packets take the fast path again"),
        (_, false) => {}
    }
}

fn lacking(&(key, address): &(&str, IpAddr)) -> String {
    format!("`{key}`: {address} is not an address of this host")
}

fn waiting(missing: &(&str, IpAddr)) -> String {
    format!(
        "{}, and the UPF takes nothing there until it is; if it is mistyped, name one that \
         `ip address` shows, and behind a NAT put the outer N3 address in `n3_advertise`",
        lacking(missing)
    )
}

/// A running UPF. Dropping it ends its thread, and takes its device and routes away.
pub(crate) struct Upf {
    thread: Thread,
    switch: Arc<aside::Switch>,
    lookup: Lookup,
    /// From a change's `prepare` to its `swap`.
    next: Option<Reload>,
}

impl Upf {
    /// Starts the UPF, if the configuration has one, as far as packets need it. Its thread begins
    /// once this process's programs have them.
    pub fn start(
        &Start {
            dataplane,
            store,
            config,
            host,
            cpu_slot,
        }: &Start,
    ) -> Result<Option<Self>> {
        let Some(settings) = config::of(config).cloned() else {
            return routes::clear_inherited(&config.name).map(|()| None);
        };
        let mut sockets = Sockets::open(&config.name, &settings)?;
        let mut sides = Sides::find(&settings, config, host, Vec::new());
        // This finds a pool that is taken, before any session is restored.
        let pools = Vec::from_iter(settings.pools());
        (sockets.outlet.routes.tun.set_routes(&pools, &[])).map_err(pool_error)?;
        let (mut node, keeper) = if dataplane.pins().is_some() && !settings.n4.is_empty() {
            let start = stored::Start {
                dataplane,
                store,
                settings: &settings,
                sides: &sides,
                cpu_slot,
            };
            start.node().map(|(node, keeper)| (node, Some(keeper)))?
        } else {
            let now = Instant::now();
            (
                node(dataplane, &settings, &sides, Some(cpu_slot), now)?,
                None,
            )
        };
        sides = Sides::find(&settings, config, host, strays(&node));
        refit(dataplane, &mut node, &settings, &sides)?;
        (sockets.outlet).serve(&settings, &sides.sources, node.plane().strays())?;
        sockets.outlet.routes.set_forwarding(sides.forwards);
        node.plane_mut().take_changed_strays();
        let switch = aside::Switch::start(node.plane().aside(), host.filters);
        follow_aside(&switch, &Sides::default(), &sides);
        Ok(Some(Self {
            switch,
            thread: Thread::new(State {
                node,
                sockets,
                settings,
                sides,
                keeper,
                refused: Default::default(),
            })?,
            lookup: Lookup::new()?,
            next: None,
        }))
    }

    /// Follows a start or a reload. Tells the slow path what comes after `upf` in each chain.
    fn follow(&self, dataplane: &Dataplane, config: &Config, all: &Functions) -> Result<()> {
        self.resolve_gateways();
        let followers = followers(config, all);
        let node = &mut self.thread.turn().node;
        Ok(node.plane_mut().set_followers(dataplane, &followers)?)
    }

    /// Follows the host's changes. Gives a new instance if the chains need one.
    fn follow_devices(
        &self,
        dataplane: &Dataplane,
        config: &Config,
        host: &Host,
    ) -> Result<Option<FunctionInstance>> {
        self.mend(Some((host.links, host.routes)))?;
        // The thread need not wait for a walk of the routes.
        let (settings, strays) = {
            let state = self.thread.turn();
            (state.settings.clone(), strays(&state.node))
        };
        let sides = Sides::find(&settings, config, host, strays);
        let state = &mut *self.thread.turn();
        let (node, outlet) = (&mut state.node, &mut state.sockets.outlet);
        outlet.known.clear();
        outlet.routes.set_forwarding(sides.forwards);
        let renewed = refit(dataplane, node, &settings, &sides)?;
        if outlet.routes.sources != sides.sources {
            // Mending tries again.
            if let Err(cause) = outlet.serve(&settings, &sides.sources, node.plane().strays()) {
                outlet.routes.fail(&cause);
            }
        }
        follow_aside(&self.switch, &state.sides, &sides);
        let (was, is) = (&state.sides.missing, &sides.missing);
        (is.iter().filter(|it| !was.contains(it))).for_each(|it| warn!("{}", waiting(it)));
        for (key, address) in was.iter().filter(|it| !is.contains(it)) {
            info!("`{key}`: the host has {address} now");
        }
        state.sides = sides;
        Ok(renewed.then(|| node.plane().instance().clone()))
    }

    fn mend(&self, host: Option<(&Links, &twinpath_host::Routes)>) -> Result<()> {
        let mut state = self.thread.turn();
        let routes = &mut state.sockets.outlet.routes;
        let ifindex = routes.tun.ifindex();
        routes.mend(host);
        if routes.tun.ifindex() != ifindex {
            self.thread.shared().watch_tun(&state)?;
        }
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
    fn warnings(&self, links: &Links) -> Vec<String> {
        let State {
            settings, sides, ..
        } = &*self.thread.turn();
        let mut warnings: Vec<_> = sides.missing.iter().map(waiting).collect();
        if let Some(address) = settings.n4.iter().find(|it| !it.is_loopback()) {
            if settings.pfcp_peers.is_empty() && sides.missing.is_empty() && !sides.takes_pfcp() {
                warnings.push(format!(
                    "{address} is reached only from data networks, so PFCP is taken from this host \
                     alone; list any other SMF in `pfcp_peers`"
                ));
            }
        }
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
    fn reload(
        &self,
        dataplane: &Dataplane,
        settings: config::Upf,
        config: &Config,
        host: &Host,
    ) -> Result<Reload> {
        let strays = strays(&self.thread.turn().node);
        let sides = Sides::find(&settings, config, host, strays);
        let for_plane = settings::for_plane(&settings, &sides);
        Ok(Reload {
            plane: (self.thread.turn().node.plane()).prepare(dataplane, &for_plane)?,
            shared: self.thread.shared(),
            switch: self.switch.clone(),
            sides,
            settings,
        })
    }

    fn status(&self) -> UpfStatus {
        let state = self.thread.turn();
        let mut status = UpfStatus::of(&state.node);
        status.count("pfcp.wrong_interface", state.refused.datagrams);
        status.count("not_sent", state.sockets.outlet.failures);
        status
    }

    /// Up to `limit` sessions, from the place that an earlier page gave or from 0.
    pub fn sessions(&self, pick: Pick, from: usize, limit: usize) -> Page {
        listing::page(&mut self.thread.turn().node, pick, from, limit)
    }

    /// Ends a session of an SMF's, and gives a page with it as it was.
    pub fn delete_session(&self, pick: Pick) -> Result<Page> {
        ensure!(
            !matches!(pick, Pick::All),
            "name one session, by `ue`, `teid` or `seid`"
        );
        let State { node, keeper, .. } = &mut *self.thread.turn();
        let mut page = listing::page(node, pick, 0, 1);
        let session = page.sessions.first();
        let session = session
            .context("the UPF has no such session\nhelp: `twinpath upf sessions` lists them")?;
        ensure!(
            node.remove(Seid(session.seid), Instant::now()),
            "session {} is static\nhelp: take it out of the configuration, and reload",
            session.seid
        );
        info!("session {} is deleted by command", session.seid);
        keeper.iter_mut().for_each(|keeper| keeper.note(node));
        self.thread.shared().wake();
        page.total = node.session_count();
        Ok(page)
    }
}

/// New settings that are not at work yet.
struct Reload {
    plane: plane::Prepared,
    sides: Sides,
    shared: Arc<Shared>,
    switch: Arc<aside::Switch>,
    settings: config::Upf,
}

impl Reload {
    /// Puts the settings to work if `swap` does so for the chains, and else changes nothing. No
    /// PFCP request comes in between. It may return a warning.
    pub fn commit(self, swap: impl FnOnce() -> Result<()>) -> Result<Option<String>> {
        let State {
            node,
            sockets,
            settings,
            sides,
            keeper,
            ..
        } = &mut *self.shared.turn();
        let statics_changed = settings.sessions != self.settings.sessions;
        if statics_changed {
            statics::check(node, settings.static_sessions(), &self.settings)?;
        }
        node.reconfigure(settings::for_node(&self.settings, &self.sides))?;
        let (outlet, strays) = (&mut sockets.outlet, node.plane().strays());
        let served = outlet.serve(&self.settings, &self.sides.sources, strays);
        if let Err(error) = served.and_then(|()| swap()) {
            if let Err(cause) = outlet.serve(settings, &sides.sources, strays) {
                outlet.routes.fail(&cause);
            }
            node.reconfigure(settings::for_node(settings, sides))?;
            return Err(error);
        }
        let old = std::mem::replace(settings, self.settings);
        node.plane_mut().commit(self.plane);
        follow_aside(&self.switch, sides, &self.sides);
        *sides = self.sides;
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

fn followers(config: &Config, functions: &Functions) -> Vec<Vec<FunctionInstance>> {
    let after_upf = |chain: &[String]| {
        let place = chain.iter().position(|name| name == UPF);
        place.map_or(Vec::new(), |at| functions.chain(&chain[at + 1..]))
    };
    let interfaces = config.interfaces.iter();
    interfaces.map(|it| after_upf(&it.chain)).collect()
}
