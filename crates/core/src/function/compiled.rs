//! The functions of a configuration, compiled.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use twinpath_datapath::{Dataplane, FunctionInstance, Packet, PinnedState};

use super::AsAny;
use crate::claims::{Claims, Tunnels};
use crate::sessions::Sessions;

#[allow(unused_variables)]
pub trait Function: AsAny + Send + Sync {
    /// Its packet code, with the settings and tables.
    fn instance(&self) -> &FunctionInstance;

    /// Whether its `outbound` step has work.
    fn has_outbound(&self) -> bool {
        self.instance().has_outbound()
    }

    /// Adds the tables that the next process is to find. Its `build` takes them back.
    fn pin(&self, name: &str, pinned: &mut PinnedState) {}

    /// The connections that it tracks.
    fn sessions(&self) -> Option<&dyn Sessions> {
        None
    }

    /// Ends the flows that it has given one of these sources, which the host has lost.
    fn end_sources(&self, gone: &[IpAddr], now: u32) {}

    /// Its rules, if XDP can drop by them in front of the workers.
    fn filter(&self) -> Option<Arc<dyn Filter>> {
        None
    }

    /// What it counts outside its instance: each name, whether it is a reason for drops, and the value.
    fn counters(&self) -> Vec<(&str, bool, u64)> {
        Vec::new()
    }

    /// For `explain`, before the packet runs through a `copy` of its instance.
    fn clear_hits_in(&self, copy: &FunctionInstance) {}

    /// And after that: the rule that has decided the packet.
    fn hit_in(&self, copy: &FunctionInstance) -> Option<RuleRef> {
        None
    }

    /// For `replay`: whether the packet is signalling, which changes what becomes of later ones.
    fn listens_to(&self, packet: &Packet) -> bool {
        false
    }

    /// Takes such a packet, which the chain has passed.
    fn hear(&self, packet: &Packet) {}
}

/// For a function that is nothing more.
impl Function for FunctionInstance {
    fn instance(&self) -> &FunctionInstance {
        self
    }
}

/// A rule, as reports name it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleRef {
    /// Its place among the rules, from 1; 0 for one that a command has added.
    pub number: usize,
    pub rule: String,
    /// Where it was written, as `file:line`.
    pub origin: String,
}

/// A set of rules. It is the same object for as long as reloads leave the rules alone.
pub trait Filter: Send + Sync {
    /// The memory that a search may touch.
    fn searched_bytes(&self) -> usize;
    fn hot_rules(self: Arc<Self>) -> Box<dyn HotRules>;
}

/// Follows which drop rules of a [`Filter`] are busy.
pub trait HotRules {
    /// Takes in the hits since the last look. True if other rules should be offloaded now.
    fn look(&mut self) -> bool;
    /// Compiles the hottest.
    fn offload(&mut self, dataplane: &Dataplane) -> Result<Box<dyn Offloaded>>;
    /// How many of those are still warm.
    fn offloaded(&self) -> usize;
}

/// A small filter, which drops only what the large one would.
pub trait Offloaded {
    fn instance(&self) -> &FunctionInstance;
    fn drop_rules(&self) -> usize;
    /// Adds its new hits to those of the large one.
    fn credit(&mut self);
}

pub struct Compiled {
    /// The function's own, with the counters of the one that it has replaced.
    pub instance: FunctionInstance,
    pub claims: Claims,
    pub function: Box<dyn Function>,
}

impl Compiled {
    pub fn downcast<T: Function>(&self) -> Option<&T> {
        (*self.function).as_any().downcast_ref()
    }
}

/// By name. A clone has the same functions.
#[derive(Clone, Default)]
pub struct Functions(BTreeMap<String, Arc<Compiled>>);

impl fmt::Debug for Functions {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl Functions {
    /// Adds a function, which counts on from the one of that name in `old`.
    pub fn insert(&mut self, name: &str, function: Box<dyn Function>, claims: Claims, old: &Self) {
        let mut instance = function.instance().clone();
        if let Some(old) = old.find(name) {
            instance = instance.succeeding(&old.instance);
        }
        self.0.insert(
            name.into(),
            Arc::new(Compiled {
                instance,
                claims,
                function,
            }),
        );
    }

    /// These, and those of `others` whose names these lack.
    pub fn or(&self, others: &Self) -> Self {
        Self((others.0.clone().into_iter().chain(self.0.clone())).collect())
    }

    pub fn without(mut self, names: &[String]) -> Self {
        self.0.retain(|name, _| !names.contains(name));
        self
    }

    /// Whether the programs that were loaded for these functions would do for those of `other`.
    pub fn run_as(&self, other: &Self, names: &[String]) -> bool {
        let is_same = |name| {
            Some(
                self.find(name)?
                    .instance
                    .is_same(&other.find(name)?.instance),
            )
        };
        names
            .iter()
            .all(|name| is_same(name.as_str()) == Some(true))
    }

    /// The instances of a validated chain.
    pub fn chain(&self, names: &[String]) -> Vec<FunctionInstance> {
        (names.iter().map(|name| self.get(name).instance.clone())).collect()
    }

    /// One that a validated chain names.
    pub fn get(&self, name: &str) -> &Compiled {
        &self.0[name]
    }

    pub fn find(&self, name: &str) -> Option<&Compiled> {
        self.0.get(name).map(|it| &**it)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Compiled)> + Clone {
        self.0.iter().map(|(name, function)| (name, &**function))
    }

    pub fn of<T: Function>(&self) -> impl Iterator<Item = (&String, &T)> + Clone {
        (self.iter()).filter_map(|(name, it)| Some((name, it.downcast()?)))
    }

    pub fn claims(&self) -> impl Iterator<Item = &Claims> + Clone {
        self.0.values().map(|it| &it.claims)
    }

    /// At most one function has any.
    pub fn tunnels(&self) -> Option<&Tunnels> {
        self.claims().find_map(Claims::tunnels)
    }

    /// Those that track connections, each with the name of its table.
    pub fn sessions(&self) -> impl Iterator<Item = (&str, &Compiled, &dyn Sessions)> {
        self.iter().filter_map(|(name, it)| {
            let sessions = it.function.sessions()?;
            Some((sessions.shared_as().unwrap_or(name), it, sessions))
        })
    }

    pub fn pin_into(&self, pinned: &mut PinnedState) {
        (self.iter()).for_each(|(name, it)| it.function.pin(name, pinned));
    }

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
