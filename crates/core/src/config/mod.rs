//! A configuration, and what a kind of function reads its section with. `docs/configuration.md`
//! describes the keys, and [`loading`](crate::loading) reads a whole file.
//!
//! The TOML tree is walked by hand instead of through serde, so that one pass finds several
//! errors, and each knows its place and its cure.

pub mod address;
pub mod files;
pub(crate) mod inputs;
pub(crate) mod metrics;
mod shrunk;
pub(crate) mod sources;
pub mod walk;
mod watcher;

use anyhow::Result;
use twinpath_datapath as datapath;
use twinpath_rules::diagnostic::quote;
pub use twinpath_rules::diagnostic::{Diagnostic, Errors};

pub use self::inputs::Inputs;
pub use self::metrics::Metrics;
pub use self::sources::Sources;
pub use self::watcher::Watcher;
use crate::function::{Build, Functions, Sections};
pub use crate::settings::*;

const MAX_NAME_LEN: usize = 32;
/// The most interfaces of one instance.
pub const MAX_INTERFACES: usize = 256;
/// The most functions in one chain.
pub const MAX_CHAIN_LEN: usize = 8;
/// The longest that a session may be silent.
pub const MAX_IDLE_SECONDS: u32 = 1_000_000;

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

    /// Builds the sections that are not `built` yet. `old` is left working.
    pub fn compile(
        &self,
        dataplane: &datapath::Dataplane,
        old: &Functions,
        mut built: Functions,
    ) -> Result<Functions> {
        for (name, section) in self.functions.iter() {
            if built.find(name).is_none() {
                let function = section.build(&Build {
                    name,
                    dataplane,
                    max_sessions: self.dataplane.max_sessions,
                    interfaces: &self.interfaces,
                    sections: &self.functions,
                    old,
                    built: &built,
                })?;
                built.insert(name, function, section.claims(), old);
            }
        }
        Ok(built)
    }

    /// Builds all sections, with no instance running.
    pub fn compile_offline(&self, dataplane: &datapath::Dataplane) -> Result<Functions> {
        self.compile(dataplane, &Functions::default(), Functions::default())
    }
}

/// Whether `name` can name an instance or a function. Such a name is safe as a file name.
pub fn check_name(name: &str) -> Result<(), Diagnostic> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    let fits = (1..=MAX_NAME_LEN).contains(&name.len());
    if fits && name.chars().all(allowed) && !name.starts_with(['.', '-']) {
        return Ok(());
    }
    Err(Diagnostic::error(
        format!("{} cannot be a name", quote(name)),
        format!(
            "use 1 to {MAX_NAME_LEN} ASCII letters, digits, `_`, `-` and `.`, \
             and begin with neither `-` nor `.`"
        ),
    ))
}
