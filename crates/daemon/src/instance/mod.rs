//! A running instance: its start, its changes and its end.

mod addresses;
mod apply;
mod arrivals;
mod auto;
mod background;
mod capture;
mod chains;
mod confirm;
mod event_loop;
mod explain;
mod follow;
mod fragments;
mod guard;
mod host_filters;
mod host_setup;
mod interfaces;
mod lowers;
mod managers;
mod outbound;
mod pinned;
mod placement;
mod postrouting;
mod prefilters;
mod reload;
mod report;
mod requests;
mod snapshot;
mod sockets;
mod steering;
mod tags;
mod waiting;

use std::path::PathBuf;
use std::rc::Weak;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use twinpath_core::addresses::Resolved;
use twinpath_core::config::{Config, HostFilterMode};
use twinpath_core::function::Functions;
use twinpath_core::host::Host;
use twinpath_core::manager::{Managers, Running};
use twinpath_core::status::Counts;
use twinpath_datapath::early::EarlyFragments;
use twinpath_datapath::lower::MAX_LOWERS;
use twinpath_datapath::{Dataplane, PortOptions, user};
use twinpath_host::filters::HostFilters;
use twinpath_host::store::Store;
use twinpath_host::undo_log::UndoLog;
use twinpath_host::{self as host, Capability, Mirror, Settings};

pub use self::event_loop::run;
use self::lowers::LowerDevices;
use self::prefilters::Prefilters;
use self::report::Rates;
use self::steering::Steer;
use self::waiting::Waiting;
use crate::auto::Auto;
use crate::confirmed_commit::ConfirmedCommit;
use crate::conntrack_fixup::ConntrackFixup;
use crate::control::Server;
use crate::fragments::Holder;
use crate::guard::Guard;
use crate::ports::{self, Port};
use crate::pressure::PressureWatch;
use crate::routing::{Routing, Surroundings};
use crate::stacks::{self, AttachPoint};
use crate::workers::{Layout, Workers};

/// Dropping it leaves the host as it was found, unless its programs are to stay. The fields go in
/// the order in which that is safe.
struct Instance {
    /// By port, as is `waiting`, which has the lower devices too.
    steer: Vec<Steer>,
    waiting: Vec<Waiting>,
    workers: Option<Workers>,
    fragments: fragments::Fragments,
    /// One for each port.
    hooks: Vec<outbound::Hook>,
    postrouting: postrouting::Postrouting,
    lowers: LowerDevices,
    tags: tags::Tags,
    /// One for each interface, and for each place that one has left vacant.
    ports: Vec<Port>,
    guard: Guard,
    capture: Option<capture::Capture>,
    prefilters: Prefilters,
    auto: Auto,
    managers: Managers,
    settings: Settings,
    routing: Routing,
    host_filters: HostFilters,
    logged_filters: host_filters::Logged,
    conntrack_fixup: ConntrackFixup,
    functions: Functions,
    /// What they were told of the host's addresses.
    addresses: Resolved,
    /// Shared only with work in the background.
    dataplane: Arc<Dataplane>,
    layout: Layout,
    store: Store,
    undo_log: UndoLog,
    confirmed_commit: ConfirmedCommit,
    reloads_failed: u64,
    /// As last loaded, with only its rebuilt sections, and with the interfaces in the order of `ports`.
    config: Config,
    path: PathBuf,
    started: Instant,
    /// Since when open sockets have not been needed.
    sockets_idle: Option<Instant>,
    /// Why `auto` could not open sockets.
    probe_failure: Option<String>,
    /// By sockets that have closed.
    lost: Counts,
    rates: Rates,
    pressure: PressureWatch,
    life: pinned::Life,
    following: follow::Following,
    behind: apply::Behind,
    /// There while requests are taken.
    server: Weak<Server>,
}

impl Instance {
    /// Returns once packets are handled in the placements that `config` asks for.
    fn start(whole: Config, path: PathBuf, confirm: Option<u32>) -> Result<Self> {
        let config = whole.rebuilt();
        let store = Store::new(&config.dataplane.state_dir, &config.name);
        let undo_log = UndoLog::open(&store);
        let mirror = Mirror::new()?;
        let links = ports::resolve(mirror.links(), &config.interfaces)?;
        host::privileges()?.require(&[
            Capability::NetAdmin,
            Capability::Bpf,
            Capability::Perfmon,
        ])?;
        let confirmed_commit = ConfirmedCommit::load(&store, &config, confirm);
        let found: Vec<_> = links.iter().map(Option::as_ref).collect();
        let attach_points = stacks::plan(mirror.links(), &config.interfaces, &found);
        let beneath = |(link, attach_point): (&Option<_>, _)| match link {
            Some(link) => stacks::devices(mirror.links(), link, attach_point),
            None => Vec::new(),
        };
        let devices: Vec<_> = links.iter().zip(&attach_points).map(beneath).collect();
        let firsts: Vec<_> = devices.iter().map(|all| all.first()).collect();
        let layout = Layout::new(&config.interfaces, &firsts)?;
        // The CPU slots after the workers' are for the managers, and the last for early fragments.
        let cpu_slots = layout.cpu_slots + managers::cpu_slots(&config) + 1;
        let mut dataplane = Dataplane::new(interfaces::room(links.len()), cpu_slots)?;
        twinpath_core::pinned::pin(&mut dataplane, &config)?;
        let early = EarlyFragments::new(&mut dataplane)?;
        let fragments = Holder::start(&dataplane, early, cpu_slots - 1).map_err(Some);
        let dataplane = dataplane
            .with_headroom_on(&ports::needing_headroom(&devices.concat()))?
            .with_lowers(attach_points.contains(&AttachPoint::Beneath))?;
        let host_filters = HostFilters::start(&config.dataplane.pin_dir)?;
        let dump = mirror.last_dump();
        let host = Host {
            links: &dump.links,
            routes: &dump.routes,
            gateways: &dump.gateways,
            filters: &host_filters,
            ports: Vec::new(),
        };
        let none = Functions::default();
        let before = Running {
            dataplane: &dataplane,
            config: &config,
            functions: &none,
            host,
        };
        let mut managers = managers::start(&before, &store, layout.cpu_slots)?;
        let (next, addresses) = managers::prepare(&mut managers, &before, whole)?;
        next.warnings
            .iter()
            .for_each(|warning| tracing::warn!("{warning}"));
        let functions = next.config.compile(&dataplane, &none, next.built)?;
        drop(next.config);
        (managers.iter_mut()).try_for_each(|it| it.arm(&before, &functions))?;
        pinned::pin_tables(&dataplane, &functions)?;
        let now = Running {
            functions: &functions,
            ..before
        };
        (managers.iter_mut()).try_for_each(|it| it.reconcile(&now))?;
        let ifindexes = found.iter().flatten().map(|link| link.ifindex).collect();
        let routing = Routing::new(&dataplane, mirror, ifindexes, config.dataplane.policy_rules)?;

        let (mut ports, mut refusals) = (Vec::new(), Vec::new());
        for (index, (link, interface)) in (0..).zip(links.iter().zip(&config.interfaces)) {
            let options = PortOptions {
                index,
                socket_frame_max: layout.frame_max(),
                stacked: attach_points[usize::from(index)] == AttachPoint::Beneath,
                veth: stacks::may_have_veths(&devices[usize::from(index)]),
                ..Default::default()
            };
            let chain = functions.chain(&interface.chain);
            let (name, egress) = (&interface.name, &routing.kernel);
            let attached = link.as_ref().and_then(|link| {
                let attached = Port::attach(&dataplane, egress, link, options, &chain);
                let refused = |error| refusals.push((usize::from(index), link, error));
                attached.map_err(refused).ok()
            });
            let absent = || Port::absent(&dataplane, egress, name, options, &chain);
            ports.push(attached.map_or_else(absent, Ok)?);
        }
        let numbers = dataplane.port_count() + MAX_LOWERS;
        let placements: Vec<_> = config.interfaces.iter().map(|i| i.placement).collect();
        let mut instance = Self {
            steer: ports.iter().map(|_| Steer::default()).collect(),
            waiting: (0..numbers).map(|_| Waiting::default()).collect(),
            workers: None,
            fragments,
            rates: Rates::new(dataplane.port_count()),
            pressure: PressureWatch::new(&dataplane, &functions),
            hooks: outbound::Hook::cleared(&dataplane, &ports)?,
            postrouting: Default::default(),
            lowers: LowerDevices::new(&links, &attach_points),
            tags: Default::default(),
            ports,
            guard: Guard::new(&config.name),
            capture: None,
            prefilters: Prefilters::default(),
            auto: Auto::new(&functions),
            managers,
            settings: Settings::default(),
            routing,
            host_filters,
            logged_filters: Default::default(),
            conntrack_fixup: ConntrackFixup::start(dataplane.host_conntrack())?,
            addresses,
            functions,
            dataplane: dataplane.into(),
            layout,
            store,
            undo_log,
            confirmed_commit,
            reloads_failed: config.sources.substituted.into(),
            config,
            path,
            started: Instant::now(),
            sockets_idle: None,
            probe_failure: None,
            lost: Counts::new(),
            life: pinned::Life::default(),
            following: Default::default(),
            behind: Default::default(),
            server: Weak::new(),
        };
        for (at, link, error) in refusals {
            instance.refuse(at, link, error);
        }
        instance.follow_lowers()?;
        instance.check_start()?;
        instance.follow_tags();
        // The rest of the start does all that new devices call for.
        instance.following.due = Default::default();
        steering::check_queues(&instance.ports, &instance.config.interfaces)?;
        instance.rebuild_routes()?;
        for warning in instance.set_up_host() {
            tracing::warn!("{warning}");
        }
        instance.follow_host_filters();
        instance.probe_steering();
        instance.prepare_placements(&placements)?;
        instance.take_over()?;
        instance.check_tags();
        instance.following.started = true;
        instance.follow_guard();
        for warning in instance.missing_chains() {
            tracing::warn!("{warning}");
        }
        (instance.managers.iter_mut()).try_for_each(|it| it.serve())?;
        instance.place(&placements)?;
        instance.each_manager(|it, now| it.committed(now));
        instance.undo_log.keep(false);
        instance.settle_start();
        host::process::release_memory();
        Ok(instance)
    }

    fn dataplane_mut(&mut self) -> &mut Dataplane {
        Arc::get_mut(&mut self.dataplane).expect("no plan outlives its change")
    }

    /// The user engine's chain for each port.
    fn user_chains(&self, config: &Config, functions: &Functions) -> Result<Arc<[user::Chain]>> {
        let chains = self
            .ports
            .iter()
            .zip(&config.interfaces)
            .map(|(port, interface)| {
                let chain = functions.chain(&interface.chain);
                let build = |chain| {
                    user::Chain::new(&self.dataplane, port.options, chain, &self.routing.instance)
                        .map(|chain| chain.tapped(self.tap_of(port.options.index.into())))
                };
                match port.skips_first {
                    true => build(&chain[1..]).map(user::Chain::after_xdp),
                    false => build(&chain),
                }
            });
        Ok(chains.collect::<Result<_, _>>()?)
    }

    /// Puts the routes that the mirror now has to work in both engines.
    fn rebuild_routes(&mut self) -> Result<()> {
        // What the new routes defer must find its hook.
        let hooked = self.follow_outbound();
        self.conntrack_fixup.widen(&self.fast_path());
        let slow_path = self.managers.iter().find_map(|it| it.slow_path());
        let tun = slow_path.map(|it| it.ifindex);
        let around = Surroundings {
            ports: &self.ports,
            tunnels: self.functions.tunnels(),
            filters: &self.host_filters,
            config: &self.config,
            tun,
            unhooked: self.postrouting.refused(),
        };
        let plan = self.routing.plan(&self.dataplane, around);
        let stage = (self.in_background(|| plan.load())).context("cannot follow the routes")?;
        let ignores = self.config.dataplane.host_filters == HostFilterMode::Ignore;
        let _old_stage =
            (self.routing).adopt(&self.dataplane, stage, &self.ports, tun.filter(|_| ignores));
        self.classify();
        if let Some(workers) = &self.workers {
            workers.set_chains(self.user_chains(&self.config, &self.functions)?);
        }
        self.managers.iter_mut().for_each(|it| it.follow_egress());
        self.fix_up_conntrack();
        self.follow_fragments()?;
        hooked
    }
}
