//! Starts an instance: makes one that has no interfaces and no functions, and takes it through the
//! steps of [`super::apply`].

use std::path::PathBuf;
use std::rc::Weak;
use std::time::Instant;

use anyhow::Result;
use tracing::warn;
use twinpath_core::config::Config;
use twinpath_core::function::Functions;
use twinpath_core::host::Host;
use twinpath_core::manager::Start;
use twinpath_datapath::Dataplane;
use twinpath_datapath::early::EarlyFragments;
use twinpath_datapath::lower::MAX_LOWERS;
use twinpath_host::filters::HostFilters;
use twinpath_host::store::Store;
use twinpath_host::undo_log::UndoLog;
use twinpath_host::{self as host, Capability, Mirror};

use super::apply::{Built, Kept};
use super::report::Rates;
use super::{Instance, interfaces, managers};
use crate::auto::Auto;
use crate::confirmed_commit::ConfirmedCommit;
use crate::conntrack_fixup::ConntrackFixup;
use crate::fragments::Holder;
use crate::guard::Guard;
use crate::pressure::PressureWatch;
use crate::routing::Routing;
use crate::workers::Layout;
use crate::{ports, stacks};

impl Instance {
    /// Returns once packets are handled in the placements that `whole` asks for.
    pub(super) fn start(whole: Config, path: PathBuf, confirm: Option<u32>) -> Result<Self> {
        let mut instance = Self::empty(whole.rebuilt(), path, confirm)?;
        // Attaching resets some NICs, so a configuration that does not compile fails first.
        let built = instance.build(whole, Kept::default())?;
        instance.stage_start(&built)?;
        let prepared = instance.prepare(built)?;
        let warnings = instance.take_over(prepared)?;

        instance.check_tags();
        instance.following.started = true;
        instance.follow_guard();
        instance.pressure = PressureWatch::new(&instance.dataplane, &instance.functions);
        let done = "adopted: this process's programs have the packets now";
        let own = instance.reconcile_commit(instance.life.adopted.then_some(done));
        let warnings = [own, warnings, instance.missing_chains()].concat();
        warnings.iter().for_each(|warning| warn!("{warning}"));
        instance.undo_log.keep(false);
        instance.settle_start();
        host::process::release_memory();
        Ok(instance)
    }

    /// One with room for `config`, and with any predecessor's tables.
    fn empty(mut config: Config, path: PathBuf, confirm: Option<u32>) -> Result<Self> {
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
        let found = Vec::from_iter(links.iter().map(Option::as_ref));
        let attach_points = stacks::plan(mirror.links(), &config.interfaces, &found);
        let first = |(link, attach_point): (&Option<_>, _)| {
            Some(stacks::devices(mirror.links(), link.as_ref()?, attach_point).swap_remove(0))
        };
        let firsts = Vec::from_iter(links.iter().zip(&attach_points).map(first));
        let layout = Layout::new(&config.interfaces, &firsts)?;
        // The CPU slots after the workers' are for the managers, and the last for early fragments.
        let cpu_slots = layout.cpu_slots + managers::cpu_slots(&config) + 1;
        let mut dataplane = Dataplane::new(interfaces::room(links.len()), cpu_slots)?;
        twinpath_core::pinned::pin(&mut dataplane, &config)?;
        let early = EarlyFragments::new(&mut dataplane)?;
        let fragments = Holder::start(&dataplane, early, cpu_slots - 1).map_err(Some);
        let host_filters = HostFilters::start(&config.dataplane.pin_dir)?;
        let now = mirror.snapshot();
        let managers = managers::start(Start {
            dataplane: &dataplane,
            store: &store,
            config: &config,
            host: &Host {
                links: &now.links,
                routes: &now.routes,
                gateways: &now.gateways,
                filters: &host_filters,
                ports: Vec::new(),
            },
            cpu_slot: layout.cpu_slots,
        })?;
        config.interfaces.clear();
        let numbers = dataplane.port_count() + MAX_LOWERS;
        Ok(Self {
            steer: Vec::new(),
            waiting: (0..numbers).map(|_| Default::default()).collect(),
            workers: None,
            fragments,
            rates: Rates::new(dataplane.port_count()),
            pressure: Default::default(),
            hooks: Vec::new(),
            postrouting: Default::default(),
            lowers: Default::default(),
            tags: Default::default(),
            ports: Vec::new(),
            guard: Guard::new(&config.name),
            capture: None,
            prefilters: Default::default(),
            auto: Auto::new(),
            managers,
            settings: Default::default(),
            routing: Routing::new(&dataplane, mirror, config.dataplane.policy_rules)?,
            host_filters,
            logged_filters: Default::default(),
            conntrack_fixup: ConntrackFixup::start(dataplane.host_conntrack())?,
            addresses: Default::default(),
            functions: Functions::default(),
            dataplane: dataplane.into(),
            layout,
            store,
            undo_log,
            confirmed_commit,
            reloads: super::reload::Reloads::new(config.sources.substituted.into()),
            config,
            path,
            started: Instant::now(),
            sockets_idle: None,
            probe_failure: None,
            lost: Default::default(),
            life: Default::default(),
            following: Default::default(),
            behind: Default::default(),
            background: Default::default(),
            server: Weak::new(),
        })
    }

    /// Gives each device an empty chain, as a reload does with one that it adds, and loads the
    /// routes. A device that has a predecessor's chain keeps that.
    fn stage_start(&mut self, built: &Built) -> Result<()> {
        self.pin_state_with(&built.config, &built.functions)?;
        for (at, interface) in built.config.interfaces.iter().enumerate() {
            self.occupy(at, interface)?;
        }
        self.look_for_devices();
        if !self.dataplane.is_adopting() {
            self.clear_stale_hooks()?;
        }
        self.follow_lowers()?;
        self.check_start()?;
        self.follow_tags();
        self.load_routes(&built.functions)?;
        self.managers.iter_mut().for_each(|it| it.follow_egress());
        // The rest of the start does all that new devices call for.
        self.following.due = Default::default();
        self.following.is_unsettled = false;
        Ok(())
    }
}
