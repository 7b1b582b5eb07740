//! A running instance: its start, its changes and its end.

mod arrivals;
mod auto;
mod capture;
mod changes;
mod confirm;
mod event_loop;
mod explain;
mod follow;
mod guard;
mod host_filters;
mod host_setup;
mod interfaces;
mod kept;
mod lockout;
mod nat;
mod outbound;
mod placement;
mod postrouting;
mod probes;
mod reload;
mod report;
mod sieves;
mod sockets;
mod steering;
mod survey;
mod tags;
mod trunks;
mod upf;
mod waiting;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use twinpath_datapath::trunk::MAX_TRUNKS;
use twinpath_datapath::{Dataplane, PortOptions, user};

pub use self::event_loop::run;
use self::report::Rates;
use self::sieves::Sieves;
use self::steering::Steer;
use self::trunks::Trunks;
use self::waiting::Waiting;
use crate::auto::Auto;
use crate::backends::{Backends, sources};
use crate::changes::Changes;
use crate::config::Config;
use crate::functions::Functions;
use crate::guard::Guard;
use crate::host::{self, Capability, Mirror, Settings};
use crate::host_filters::HostFilters;
use crate::nat::{EarlyFragments, Sharing};
use crate::notes::Notes;
use crate::ports::{self, Port};
use crate::routing::{Routing, Surroundings};
use crate::stacks::{self, Footing};
use crate::status::Counts;
use crate::store::Store;
use crate::upf::Upf;
use crate::workers::{Layout, Workers};

/// Dropping it leaves the host as it was found, unless its programs are to stay. The fields go in
/// the order in which that is safe.
struct Instance {
    /// By port, as is `waiting`, which has the trunks too.
    steer: Vec<Steer>,
    waiting: Vec<Waiting>,
    workers: Option<Workers>,
    /// One for each port.
    hooks: Vec<outbound::Hook>,
    postrouting: postrouting::Postrouting,
    trunks: Trunks,
    tags: tags::Tags,
    /// One for each interface, and for each place that one has left vacant.
    ports: Vec<Port>,
    guard: Guard,
    capture: Option<capture::Capture>,
    sieves: Sieves,
    auto: Auto,
    upf: Option<Upf>,
    settings: Settings,
    sharing: Sharing,
    early_fragments: Option<EarlyFragments>,
    routing: Routing,
    host_filters: HostFilters,
    logged_filters: host_filters::Logged,
    functions: Functions,
    backends: Backends,
    dataplane: Dataplane,
    layout: Layout,
    store: Store,
    notes: Notes,
    changes: Changes,
    /// As last loaded, less its functions, with the interfaces in the order of `ports`.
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
    life: kept::Life,
    following: follow::Following,
}

impl Instance {
    /// Returns once packets are handled in the placements that `config` asks for.
    fn start(mut config: Config, path: PathBuf, confirm: Option<u32>) -> Result<Self> {
        let store = Store::new(&config.dataplane.state_dir, &config.name);
        let notes = Notes::open(&store);
        let mirror = Mirror::new()?;
        let links = ports::resolve(mirror.links(), &config.interfaces)?;
        host::privileges()?.require(&[
            Capability::NetAdmin,
            Capability::Bpf,
            Capability::Perfmon,
        ])?;
        let mut changes = Changes::load(&store, &mut config, confirm);
        sources::settle_ports(&mut config, mirror.links())?;
        let found: Vec<_> = links.iter().map(Option::as_ref).collect();
        let footings = stacks::plan(mirror.links(), &config.interfaces, &found);
        let beneath = |(link, footing): (&Option<_>, _)| match link {
            Some(link) => stacks::devices(mirror.links(), link, footing),
            None => Vec::new(),
        };
        let devices: Vec<_> = links.iter().zip(&footings).map(beneath).collect();
        let firsts: Vec<_> = devices.iter().map(|all| all.first()).collect();
        let layout = Layout::new(&config.interfaces, &firsts)?;
        // The lane after the workers' is for the UPF's thread, and the last for NAT's.
        let upf_lane = layout.lanes;
        let lanes = upf_lane + usize::from(config.upf.is_some()) + 1;
        let mut dataplane = Dataplane::new(interfaces::room(links.len()), lanes)?;
        crate::kept::pin(&mut dataplane, &config)?;
        let dataplane = dataplane
            .with_headroom_on(&ports::needing_headroom(&devices.concat()))?
            .with_trunks(footings.contains(&Footing::Beneath))?;
        let host_filters = HostFilters::start(&config.dataplane.pin_dir)?;
        let host = crate::upf::Host::at_start(&mirror, &host_filters);
        let upf = Upf::start(&dataplane, &store, &config, &host, upf_lane)?;
        let in_chains = upf.as_ref().map(Upf::instance);
        let functions =
            Functions::compile(&dataplane, &mut config, in_chains, &Functions::default())?;
        changes.prepare(&functions);
        kept::pin_tables(&dataplane, &functions)?;
        if let Some(upf) = &upf {
            upf.follow(&dataplane, &config, &functions)?;
        }
        let ifindexes = found.iter().flatten().map(|link| link.ifindex).collect();
        let routing = Routing::new(&dataplane, mirror, ifindexes, config.dataplane.policy_rules)?;
        let mut sharing = Sharing::inherited();
        sharing.start(&functions, routing.links(), routing.routes())?;

        let (mut ports, mut refusals) = (Vec::new(), Vec::new());
        for (index, (link, interface)) in (0..).zip(links.iter().zip(&config.interfaces)) {
            let options = PortOptions {
                index,
                socket_frame_max: layout.frame_max(),
                stacked: footings[usize::from(index)] == Footing::Beneath,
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
        let numbers = dataplane.port_count() + MAX_TRUNKS;
        let placements: Vec<_> = config.interfaces.iter().map(|i| i.placement).collect();
        let mut instance = Self {
            steer: ports.iter().map(|_| Steer::default()).collect(),
            waiting: (0..numbers).map(|_| Waiting::default()).collect(),
            workers: None,
            rates: Rates::new(dataplane.port_count()),
            hooks: outbound::Hook::cleared(&dataplane, &ports)?,
            postrouting: Default::default(),
            trunks: Trunks::new(&links, &footings),
            tags: Default::default(),
            ports,
            guard: Guard::new(&config.name),
            capture: None,
            sieves: Sieves::default(),
            auto: Auto::new(&functions),
            upf,
            settings: Settings::default(),
            sharing,
            early_fragments: None,
            routing,
            host_filters,
            logged_filters: Default::default(),
            backends: Backends::start(&functions)?,
            functions,
            dataplane,
            layout,
            store,
            notes,
            changes,
            config,
            path,
            started: Instant::now(),
            sockets_idle: None,
            probe_failure: None,
            lost: Counts::new(),
            life: kept::Life::default(),
            following: Default::default(),
        };
        for (at, link, error) in refusals {
            instance.refuse(at, link, error);
        }
        instance.follow_trunks()?;
        instance.check_start()?;
        instance.follow_tags();
        // The rest of the start does all that new devices call for.
        instance.following.due = Default::default();
        steering::check_queues(&instance.ports, &instance.config.interfaces)?;
        instance.rebuild_routes()?;
        instance.hold_early_fragments();
        for warning in instance.set_up_host() {
            tracing::warn!("{warning}");
        }
        instance.log_host_filters();
        instance.probe_steering();
        instance.prepare_placements(&placements)?;
        instance.take_over()?;
        instance.check_tags();
        instance.following.started = true;
        instance.follow_guard();
        for warning in instance.missing_chains() {
            tracing::warn!("{warning}");
        }
        instance.upf.as_mut().map(Upf::serve).transpose()?;
        instance.place(&placements)?;
        instance.backends.commit(&instance.functions);
        instance.notes.keep(false);
        instance.settle_start();
        release_memory();
        Ok(instance)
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
        let gateways: Vec<_> = self
            .config
            .upf
            .iter()
            .flat_map(|upf| upf.gateways())
            .collect();
        // What the new routes defer must find its hook.
        let hooked = self.follow_outbound();
        let around = Surroundings {
            ports: &self.ports,
            gateways: &gateways,
            filters: &self.host_filters,
            mode: self.config.dataplane.host_filters,
            tun: self.upf.as_ref().and_then(Upf::tun_ifindex),
            unhooked: self.postrouting.refused(),
        };
        self.routing
            .rebuild(&self.dataplane, around)
            .context("cannot follow the routes")?;
        self.classify();
        if let Some(workers) = &self.workers {
            workers.set_chains(self.user_chains(&self.config, &self.functions)?);
        }
        self.follow_early_fragments();
        hooked
    }
}

/// Compiling millions of rules leaves the allocator with much that it would otherwise keep.
fn release_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}
