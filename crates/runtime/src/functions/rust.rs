//! Instances of the functions in Rust that the program has registered.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use twinpath_datapath::Dataplane;
use twinpath_datapath::rust::{Stage, catch};

use super::{Function, Functions, Kind};
use crate::config::rust::{self, Configured};
use crate::status::{Details, tally};

pub(crate) struct Rust {
    configured: Arc<dyn Configured>,
    stage: Arc<Stage>,
}

pub(super) fn compile(
    dataplane: &Dataplane,
    name: &str,
    rust::Function {
        configured,
        counters,
    }: rust::Function,
    old: Option<&Kind>,
) -> Result<Function> {
    let old = match old {
        Some(Kind::Rust(old)) => Some(old),
        _ => None,
    };
    if let Some(old) = old {
        catch(|| configured.inherit(old.configured.as_any()))
            .map_err(|panic| anyhow!("`{name}` {panic}"))?;
    }
    let (prototype, old) = (configured.clone().prototype(), old.map(|old| &*old.stage));
    let stage = Stage::new(dataplane, name, prototype, &counters, old)?;
    Ok(Function {
        instance: stage.instance(dataplane)?,
        kind: Kind::Rust(Rust { configured, stage }),
    })
}

impl Rust {
    /// The function's own: each name, whether it is a reason for drops, and its value.
    pub fn counters(&self) -> impl Iterator<Item = (&str, bool, u64)> {
        let tallies = self.stage.tallies();
        tallies.map(|it| (it.name.as_str(), it.drops, it.value()))
    }

    /// Adds those counters.
    pub fn count(&self, name: &str, details: &mut Details) {
        for (counter, drops, value) in self.counters() {
            let counts = match drops {
                true => &mut details.drops,
                false => &mut details.events,
            };
            tally(counts, name, counter, value);
        }
    }
}

impl Functions {
    /// Whether some chain needs the workers, in any placement.
    pub fn any_in_rust(&self) -> bool {
        self.iter().any(|(_, function)| function.instance.is_rust())
    }

    /// Why a part of a validated chain cannot move, if that is so.
    pub fn why_immovable(&self, chain: &[String]) -> Option<String> {
        let name = chain.iter().find(|it| self.get(it).instance.is_rust())?;
        Some(format!(
            "`{name}` is written in Rust, so the chain runs in the workers from there on"
        ))
    }
}
