//! Reads a configuration file, each section by its kind of function.

mod functions;
#[cfg(test)]
pub(crate) mod lists;
mod restart;
mod top_level;

use std::path::Path;

use twinpath_rules::diagnostic::Report;

pub use self::functions::{is_built_in, section_of};
use crate::config::walk::{self, Walker};
use crate::config::{Config, Diagnostic, Errors, Sources, files, inputs, sources};
use crate::kind::kinds;

/// Reads and validates the file at `path`, and the rule files that it includes.
///
/// It needs no privileges, and does not look at the host's interfaces or CPUs.
pub fn load(path: impl AsRef<Path>) -> Result<Loaded, Errors> {
    sources::begin(path.as_ref());
    let document = files::read_document(path.as_ref())?;
    let root = walk::parse(&document)?;
    let mut report = Report::default();
    let mut walker = Walker::new(&document, &mut report);
    let mut config = top_level::config(&mut walker, &root);
    kinds().for_each(|kind| kind.review(&mut walker, &config));
    inputs::check_unchanged()?;
    let warnings = report.finish()?;
    config.sources = sources::finish()?;
    Ok(Loaded { config, warnings })
}

/// The configuration at `root` with no rules from other files, if that is valid.
pub fn load_without_lists(root: &Path) -> Option<Config> {
    Some(sources::without_lists(|| load(root)).ok()?.config)
}

/// Loads the root of `copies`, which stand in for their files.
pub fn load_copies(copies: Sources) -> anyhow::Result<Config> {
    let loaded = copies.standing_in(|root| load(root));
    Ok(loaded.map_err(anyhow::Error::msg)?.config)
}

/// Warnings for `check` alone.
pub fn lint(config: &Config) -> Vec<Diagnostic> {
    kinds().flat_map(|kind| kind.lint(config)).collect()
}

#[derive(Debug)]
pub struct Loaded {
    pub config: Config,
    /// What the user should be shown all the same.
    pub warnings: Vec<Diagnostic>,
}
