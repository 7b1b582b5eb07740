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
mod start;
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
use twinpath_core::manager::Managers;
use twinpath_core::status::Counts;
use twinpath_datapath::{Dataplane, user};
use twinpath_host::Settings;
use twinpath_host::filters::HostFilters;
use twinpath_host::store::Store;
use twinpath_host::undo_log::UndoLog;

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
use crate::guard::Guard;
use crate::ports::Port;
use crate::pressure::PressureWatch;
use crate::routing::{Routing, Surroundings};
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
    reloads: reload::Reloads,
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
    background: background::Background,
    /// There while requests are taken.
    server: Weak<Server>,
}

impl Instance {
    /// Only a reload that has been overtaken can be left with an older copy.
    fn dataplane_mut(&mut self) -> &mut Dataplane {
        Arc::make_mut(&mut self.dataplane)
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

    /// Gives the kernel engine a new egress stage. Keep the result for as long as the user engine
    /// has the old one.
    fn load_routes(&mut self, functions: &Functions) -> Result<impl Sized + use<>> {
        let slow_path = self.managers.iter().find_map(|it| it.slow_path());
        let tun = slow_path.map(|it| it.ifindex);
        let around = Surroundings {
            ports: &self.ports,
            functions,
            filters: &self.host_filters,
            config: &self.config,
            tun,
            unhooked: self.postrouting.refused(),
        };
        let plan = self.routing.plan(&self.dataplane, around);
        let stage = (self.in_background(|| plan.load())).context("cannot follow the routes")?;
        let ignores = self.config.dataplane.host_filters == HostFilterMode::Ignore;
        Ok((self.routing).adopt(&self.dataplane, stage, &self.ports, tun.filter(|_| ignores)))
    }

    /// Puts those routes to work in both engines.
    fn rebuild_routes(&mut self) -> Result<()> {
        // What the new routes defer must find its hook.
        let hooked = self.follow_outbound();
        self.conntrack_fixup.widen_to(&self.fast_path());
        let _old_stage = self.load_routes(&self.functions.clone())?;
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
