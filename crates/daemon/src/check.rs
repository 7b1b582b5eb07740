//! `twinpath check`, beyond what reading the configuration finds.

use anyhow::Result;
use twinpath_core::config::Config;
use twinpath_datapath::{Dataplane, Engine};

/// Compiles the functions of `config`, to find what is beyond a limit, and describes each in a
/// line. It needs no privilege.
pub fn check(mut config: Config) -> Result<Vec<String>> {
    let sections = config.functions.iter();
    let lines = sections.filter_map(|(name, it)| Some(format!("{name}: {}", it.describe()?)));
    let lines = lines.collect();
    config.functions.retain(|_, it| it.is_built_by_check());
    config.compile_offline(&Dataplane::offline(Engine::User)?)?;
    Ok(lines)
}
