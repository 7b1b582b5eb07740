//! The configuration file, as validated plain values. `docs/configuration.md` describes the keys.
//!
//! The TOML tree is walked by hand instead of through serde, so that one pass finds several
//! errors, and each knows its place and its cure.

mod allow_set;
mod balancer;
mod choice;
mod established;
mod files;
mod functions;
mod health;
mod inputs;
mod lint;
mod metrics;
mod modes;
mod nat;
mod plugin;
mod restart;
pub mod rust;
mod settings;
mod shrunk;
mod sources;
mod upf;
mod walk;
mod watcher;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use twinpath_rules::diagnostic::Report;
pub use twinpath_rules::diagnostic::{Diagnostic, Errors};
use twinpath_rules::rule::Action;
use twinpath_rules::service::Service;
use twinpath_rules::set::RuleSet;

pub(crate) use self::allow_set::{AllowSet, Packets};
pub use self::choice::{
    Attach, HostFilterMode, MacswapAction, OnStop, Placement, PolicyRules, Sockets, Steering,
    UnknownChoice, Wait,
};
pub use self::functions::is_built_in;
pub(crate) use self::inputs::Inputs;
pub use self::metrics::Metrics;
pub use self::settings::check_name;
pub(crate) use self::sources::{Sources, load_without_lists};
pub use self::upf::{Network, SessionRange, Upf};
use self::walk::Walker;
pub use self::watcher::Watcher;

/// What chains call the user plane function.
pub const UPF: &str = "upf";
/// The most interfaces of one instance.
pub const MAX_INTERFACES: usize = 256;
/// The most functions in one chain.
pub const MAX_CHAIN_LEN: usize = 8;
/// The most services, over all balancers.
pub const MAX_SERVICES: usize = 1024;
/// The most backends of one service.
pub const MAX_SERVICE_BACKENDS: usize = 1024;
/// The most backends, over all services.
pub const MAX_BACKENDS: usize = 65_535;

/// Reads and validates the file at `path`, and the rule files that it includes.
///
/// It needs no privileges, and does not look at the host's interfaces or CPUs.
pub fn load(path: impl AsRef<Path>) -> Result<Loaded, Errors> {
    sources::begin(path.as_ref());
    let document = files::read_document(path.as_ref())?;
    let root = walk::parse(&document)?;
    let mut report = Report::default();
    let mut walker = Walker::new(&document, &mut report);
    let mut config = settings::config(&mut walker, &root);
    established::check(&mut walker, &config);
    inputs::check_unchanged()?;
    let warnings = report.finish()?;
    config.sources = sources::finish()?;
    Ok(Loaded { config, warnings })
}

/// A configuration without errors.
#[derive(Debug)]
pub struct Loaded {
    /// What the file says.
    pub config: Config,
    /// What the user should be shown all the same.
    pub warnings: Vec<Diagnostic>,
}

/// One instance of twinpath.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// It passed [`check_name`], and is safe as a file name.
    pub name: String,
    /// `[dataplane]`.
    pub dataplane: Dataplane,
    /// At least one, in the order of the file.
    pub interfaces: Vec<Interface>,
    /// By name, exactly the function instances that some chain names.
    pub functions: BTreeMap<String, Function>,
    /// There if some chain names `upf`.
    pub upf: Option<Upf>,
    /// There if `[metrics]` has `listen`.
    pub metrics: Option<Metrics>,
    pub(crate) sources: Sources,
}

/// Settings of the whole instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dataplane {
    /// Of the interfaces that do not set their own.
    pub placement: Placement,
    /// Of the interfaces that do not set their own.
    pub wait: Wait,
    /// Of the interfaces that do not set their own.
    pub cpus: Vec<usize>,
    /// Whether sockets are kept under the kernel placement.
    pub sockets: Sockets,
    /// How many connections are tracked.
    pub max_sessions: u32,
    /// Whether forwarding outlives a stop.
    pub on_stop: OnStop,
    /// A bpffs.
    pub pin_dir: PathBuf,
    /// Has a folder for each instance's files.
    pub state_dir: PathBuf,
    /// Who routes on a host with policy rules or VRFs.
    pub policy_rules: PolicyRules,
    /// Who forwards what would meet the host's netfilter rules, qdiscs or tc filters.
    pub host_filters: HostFilterMode,
}

impl Default for Dataplane {
    fn default() -> Self {
        Self {
            placement: Placement::Auto,
            wait: Wait::Auto,
            cpus: Vec::new(),
            sockets: Sockets::Auto,
            max_sessions: 1_000_000,
            on_stop: OnStop::Detach,
            pin_dir: PathBuf::from("/sys/fs/bpf"),
            state_dir: PathBuf::from("/var/lib/twinpath"),
            policy_rules: PolicyRules::Linux,
            host_filters: HostFilterMode::Linux,
        }
    }
}

/// An interface, with what it inherits from [`Dataplane`] filled in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// Linux's name for it.
    pub name: String,
    /// Keys of [`Config::functions`], in the order in which a packet meets them.
    pub chain: Vec<String>,
    /// Where the chain runs.
    pub placement: Placement,
    /// How its workers wait.
    pub wait: Wait,
    /// The CPUs for its workers. Empty means those near the NIC.
    pub cpus: Vec<usize>,
    /// What its NIC is made to steer under `split`.
    pub steering: Steering,
    /// The first queue of pass-through traffic, if the operator does the steering.
    pub pass_through_queue: Option<u16>,
    /// Where its chain is attached, if it is a bond or a VLAN device.
    pub attach: Attach,
}

impl Interface {
    /// Whether its chain has the UPF.
    pub fn has_upf(&self) -> bool {
        self.chain.iter().any(|name| name == UPF)
    }
}

/// An instance of a function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Function {
    /// Allows or drops by rules.
    Firewall(Firewall),
    /// Spreads connections over backends.
    Balancer(Balancer),
    /// Hides inside hosts behind a pool of addresses.
    Nat(twinpath_rules::nat::Settings),
    /// Forwards by Linux's routes.
    Router,
    /// Swaps the Ethernet addresses.
    Macswap(Macswap),
    /// The user plane function. There is one, and its settings are [`Config::upf`].
    Upf,
    /// Of a type that the program has registered.
    Rust(rust::Function),
    /// A plugin, read from its file.
    Plugin(twinpath_datapath::plugin::Setup),
    /// Spends CPU time and cache misses, and changes nothing.
    Synthetic(twinpath_datapath::Demand),
}

/// The settings of a firewall.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Firewall {
    /// For a packet that no rule matches.
    pub default: Action,
    /// With every `include` expanded.
    pub rules: RuleSet,
    /// How long an established TCP connection may be silent. It holds for all firewalls.
    pub tcp_idle_seconds: Option<u32>,
    /// The same for a flow of another protocol that has had a reply.
    pub udp_idle_seconds: Option<u32>,
}

/// The settings of a load balancer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Balancer {
    /// No pair of address and protocol appears twice.
    pub services: Vec<Service>,
    /// How long an established TCP connection may be silent.
    pub tcp_idle_seconds: u32,
    /// How long a UDP flow may be silent.
    pub udp_idle_seconds: u32,
    /// For source translation, if the file chooses them.
    pub source_ports: Option<std::ops::RangeInclusive<u16>>,
}

/// The settings of a `macswap`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Macswap {
    /// What becomes of the frame afterwards.
    pub action: MacswapAction,
}
