//! The configuration file, as validated plain values. `docs/configuration.md` describes the keys.
//!
//! The TOML tree is walked by hand instead of through serde, so that one pass finds several
//! errors, and each knows its place and its cure.

pub mod address;
pub mod choice;
pub mod files;
mod functions;
mod inputs;
#[cfg(test)]
mod lists;
mod metrics;
mod restart;
mod settings;
mod shrunk;
mod sources;
pub mod walk;
mod watcher;

use std::path::{Path, PathBuf};

use twinpath_rules::diagnostic::Report;
pub use twinpath_rules::diagnostic::{Diagnostic, Errors};

pub use self::choice::{
    Attach, HostFilterMode, OnStop, Placement, PolicyRules, Sockets, Steering, UnknownChoice, Wait,
};
pub use self::functions::{is_built_in, section_of};
pub use self::inputs::Inputs;
pub use self::metrics::Metrics;
pub use self::settings::check_name;
pub use self::sources::{Sources, load_without_lists};
use self::walk::Walker;
pub use self::watcher::Watcher;
use crate::function::{Sections, kinds};

/// The most interfaces of one instance.
pub const MAX_INTERFACES: usize = 256;
/// The most functions in one chain.
pub const MAX_CHAIN_LEN: usize = 8;
/// The longest that a session may be silent.
pub const MAX_IDLE_SECONDS: u32 = 1_000_000;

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
    kinds().for_each(|kind| kind.review(&mut walker, &config));
    inputs::check_unchanged()?;
    let warnings = report.finish()?;
    config.sources = sources::finish()?;
    Ok(Loaded { config, warnings })
}

#[derive(Debug)]
pub struct Loaded {
    pub config: Config,
    /// What the user should be shown all the same.
    pub warnings: Vec<Diagnostic>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// It passed [`check_name`], and is safe as a file name.
    pub name: String,
    pub dataplane: Dataplane,
    /// At least one, in the order of the file.
    pub interfaces: Vec<Interface>,
    /// By name, exactly the function instances that some chain names.
    pub functions: Sections,
    /// There if `[metrics]` has `listen`.
    pub metrics: Option<Metrics>,
    pub sources: Sources,
}

impl Config {
    /// A copy that has only the sections which are [built again](crate::function::Section::is_rebuilt).
    pub fn rebuilt(&self) -> Self {
        Self {
            name: self.name.clone(),
            dataplane: self.dataplane.clone(),
            interfaces: self.interfaces.clone(),
            functions: self.functions.rebuilt(),
            metrics: self.metrics,
            sources: self.sources.clone(),
        }
    }

    pub fn lint(&self) -> Vec<Diagnostic> {
        kinds().flat_map(|kind| kind.lint(self)).collect()
    }
}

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
    pub placement: Placement,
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
    pub fn has(&self, function: &str) -> bool {
        self.chain.iter().any(|name| name == function)
    }
}
