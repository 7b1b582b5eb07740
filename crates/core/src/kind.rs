//! A type of function, and the program's list of them.

use std::io::Write;
use std::sync::OnceLock;

use anyhow::Result;
use twinpath_datapath::{Dataplane, FunctionInstance};
use twinpath_host::store::Store;
use twinpath_rules::diagnostic::Diagnostic;
use twinpath_rules::rule::Rule;

use crate::config::walk::{Item, Table, Walker};
use crate::config::{Config, Interface};
use crate::function::{Functions, Section, Sections};
use crate::manager::{Manager, Start};
use crate::request::Requests;
use crate::stats::{Interval, Stats};
use crate::status::{Fill, Parts};

static KINDS: OnceLock<Vec<&'static dyn Kind>> = OnceLock::new();

/// Gives the process its kinds. False the second time.
pub fn register(kinds: Vec<&'static dyn Kind>) -> bool {
    KINDS.set(kinds).is_ok()
}

pub fn kinds() -> impl Iterator<Item = &'static dyn Kind> + Clone {
    KINDS.get().expect("`main` registers them").iter().copied()
}

/// Has every kind report. Gives the tables.
pub fn gather(mut stats: Stats, functions: &Functions) -> Vec<Fill> {
    kinds().for_each(|kind| kind.stats(functions, &mut stats));
    stats.tables
}

/// How a configuration asks for a function of some kind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Naming {
    /// By its `type`, or by the kind's name in a chain. A section of that name has its settings.
    Implicit,
    /// Likewise, and it cannot do without that section, which needs at least these keys.
    NeedsSection(&'static str),
    /// By its `type` alone.
    Typed,
    /// Likewise, and that comes before any other meaning of the section.
    Registered,
    /// By a `[function.NAME]` with this key.
    ByKey(&'static str),
}

/// A function's section, and what it may depend on.
pub struct Parse<'a> {
    /// The function's name in chains.
    pub name: &'a str,
    /// `None` if the file has no section for it.
    pub item: Option<Item<'a>>,
    /// Without `type`.
    pub table: &'a Table<'a>,
    pub interfaces: &'a [Interface],
    /// The sections that have been read before it.
    pub earlier: &'a Sections,
}

/// What a change of the configuration has done to a kind's tables.
#[derive(Default)]
pub struct Remarks {
    pub log: Vec<String>,
    pub warnings: Vec<String>,
}

/// Ends an interval of `top`. It adds up to so many of the busiest things to the report.
pub type Meter = Box<dyn FnOnce(&Functions, &mut Stats, Interval, usize)>;

#[allow(unused_variables)]
pub trait Kind: Sync {
    fn name(&self) -> &str;

    fn naming(&self) -> Naming {
        Naming::Implicit
    }

    /// Reads a section. It reports every error that it finds, and then the result is discarded.
    fn parse(&self, walker: &mut Walker, section: &Parse) -> Option<Box<dyn Section>>;

    /// Checks its sections against the rest of the file, and fills in the defaults that follow.
    fn fit(&self, walker: &mut Walker, root: &Table, config: &mut Config) {}

    /// Warns of what looks wrong, once every kind has been fitted.
    fn review(&self, walker: &mut Walker, config: &Config) {}

    /// Warnings for `check` alone. A running instance has the routes, and warns only of what is so.
    fn lint(&self, config: &Config) -> Vec<Diagnostic> {
        Vec::new()
    }

    /// The keys that a reload cannot change. `old` has only [the rebuilt sections](Config::rebuilt).
    fn needs_restart(&self, old: &Config, new: &Config) -> Vec<&'static str> {
        Vec::new()
    }

    /// Whether its manager runs packets through chains, and so needs [a CPU slot](Start::cpu_slot).
    fn needs_cpu_slot(&self, config: &Config) -> bool {
        false
    }

    /// For the start of every instance, as a reload may bring the first function of this kind.
    fn start(&self, start: &Start) -> Result<Option<Box<dyn Manager>>> {
        Ok(None)
    }

    /// Tidies its tables at the second `now`, when no packet meets an earlier configuration.
    fn replaced(&self, functions: &Functions, now: u32, remarks: &mut Remarks) {}

    /// Removes the files that mean nothing once an instance has detached.
    fn forget(&self, store: &Store) {}

    /// Its part of `status`, `replay` and the metrics. Any thread may call this.
    fn stats(&self, functions: &Functions, stats: &mut Stats) {}

    /// Prints what [`Self::stats`] has reported, for people.
    fn show_status(&self, parts: &Parts, out: &mut dyn Write) -> Result<()> {
        Ok(())
    }

    /// Begins an interval of `top`.
    fn meter(&self, functions: &Functions) -> Option<Meter> {
        None
    }

    /// A table of what its [`Meter`] has reported.
    fn show_activity(&self, parts: &Parts) -> Option<String> {
        None
    }

    /// For `capture`: an instance that has only this rule, if the kind matches packets by rules.
    fn matcher(&self, dataplane: &Dataplane, rule: Rule) -> Option<Result<FunctionInstance>> {
        None
    }

    fn requests(&self) -> Option<Requests> {
        None
    }

    /// Its subcommands of `twinpath`.
    fn commands(&self) -> Vec<clap::Command> {
        Vec::new()
    }

    /// Runs the one of them that has this name.
    fn run(&self, command: &str, args: &clap::ArgMatches, out: &mut dyn Write) -> Result<()> {
        anyhow::bail!("`{}` has no command `{command}`", self.name())
    }
}
