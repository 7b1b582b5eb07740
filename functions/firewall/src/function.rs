//! A firewall in a chain: its compiled rules, and where they were written.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use anyhow::{Result, anyhow};
use twinpath_core::claims::{AllowSet, Claims};
use twinpath_core::config::{Errors, Interface};
use twinpath_core::function::{
    self, Build, Filter, Function, Functions, Offloaded, RuleRef, Section, counted,
};
use twinpath_core::sessions::Sessions;
use twinpath_core::status::Resource;
use twinpath_datapath::{Dataplane, FunctionInstance, PinnedState, Table, Timeouts};
use twinpath_rules::rule::Rule;
use twinpath_rules::set::Origins;

use crate::tables::added::Added;
use crate::tables::{self, Firewall, HotRules, Small, Tracking};
use crate::{ADDED, NAME, Settings};

/// What the next process knows the table of connections by.
const PINNED_AS: &str = "connections";

pub struct Loaded {
    pub rules: Arc<Firewall>,
    pub origins: Origins,
    /// Of the rules, which are too many to keep for comparing.
    digest: u64,
}

/// The table that the firewalls share, if one has `allow established`.
pub fn connections(functions: &Functions) -> Option<&Table> {
    (functions.of::<Loaded>()).find_map(|(_, it)| Some(&it.rules.tracking()?.connections))
}

/// No firewall tracks connections until one has `allow established`.
fn tracking(build: &Build) -> Result<Option<Tracking>> {
    let (sections, name) = (build.sections, build.name);
    let firewalls = sections.of::<Settings>().map(|(_, it)| it);
    if !firewalls.clone().any(|it| it.rules.established().is_some()) {
        return Ok(None);
    }
    let connections = match connections(build.built).or(connections(build.old)) {
        Some(table) => table.clone(),
        None => (build.dataplane).restore_sessions(PINNED_AS, build.max_sessions)?,
    };
    let default = Timeouts::default();
    let timeouts = Timeouts {
        tcp: (firewalls.clone().find_map(|it| it.tcp_idle_seconds)).unwrap_or(default.tcp),
        udp: (firewalls.clone().find_map(|it| it.udp_idle_seconds)).unwrap_or(default.udp),
    };
    // Of firewalls in a row, only the last knows that the chain allows a flow.
    let ends_a_row = |interface: &Interface| {
        let mut rest = interface.chain.iter().skip_while(|other| *other != name);
        let is_other = |next: &String| sections.get::<Settings>(next).is_none();
        rest.next().is_some() && rest.next().is_none_or(is_other)
    };
    let opens = build.interfaces.iter().any(ends_a_row);
    Ok(Some(Tracking {
        connections,
        opens,
        timeouts,
    }))
}

/// It keeps the added rules of the one before, and if its own rules are the same, their hits.
fn build(settings: &Settings, build: &Build) -> Result<Loaded> {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    let (default, set, tracking) = (settings.default, &settings.rules, tracking(build)?);
    let tracks = tracking.as_ref().map(|it| (it.opens, it.timeouts));
    let digest = HASHER.hash_one((default, tracks, &set.rules));
    let rules = match build.previous::<Loaded>() {
        Some(old) if old.digest == digest => old.rules.clone(),
        old => {
            let added = match old {
                Some(old) => old.rules.added().clone(),
                None => Added::new(build.dataplane)?,
            };
            let compiled =
                tables::compile_behind(build.dataplane, default, &set.rules, tracking, &added);
            Arc::new(compiled.map_err(|error| match error {
                tables::Error::DoesNotFit { index, limit } => {
                    anyhow!(Errors::from(set.error(
                        index,
                        &limit.to_string(),
                        limit.help()
                    )))
                }
                other => anyhow!(other),
            })?)
        }
    };
    Ok(Loaded {
        rules,
        origins: set.origins.clone(),
        digest,
    })
}

impl Loaded {
    /// Names the file's rule at `index`, or without one an added rule.
    pub fn name_rule(&self, index: Option<usize>, rule: &Rule) -> RuleRef {
        let origin = |index| self.origins.get(index).map(|it| it.to_string());
        RuleRef {
            number: index.map_or(0, |index| index + 1),
            rule: rule.to_string(),
            origin: index.map_or(ADDED.into(), |index| origin(index).unwrap_or_default()),
        }
    }
}

impl Function for Loaded {
    fn instance(&self) -> &FunctionInstance {
        self.rules.instance()
    }

    fn has_outbound(&self) -> bool {
        self.rules.allows_established()
    }

    fn pin(&self, _: &str, pinned: &mut PinnedState) {
        if let Some(tracking) = self.rules.tracking() {
            pinned.put_table(PINNED_AS, &tracking.connections);
        }
    }

    fn sessions(&self) -> Option<&dyn Sessions> {
        self.rules.tracking().map(|it| it as _)
    }

    fn filter(&self) -> Option<Arc<dyn Filter>> {
        Some(self.rules.clone())
    }

    fn clear_hits_in(&self, copy: &FunctionInstance) {
        self.rules.clear_hits_in(copy);
    }

    fn hit_in(&self, copy: &FunctionInstance) -> Option<RuleRef> {
        match self.rules.added().hit_in(copy) {
            Some(added) => Some(self.name_rule(None, &added.rule)),
            None => (self.rules.hit_in(copy)).map(|hit| self.name_rule(Some(hit.index), &hit.rule)),
        }
    }
}

impl Sessions for Tracking {
    fn table(&self) -> &Table {
        &self.connections
    }

    fn shared_as(&self) -> Option<&'static str> {
        Some(NAME)
    }

    fn resources(&self) -> &'static [(Resource, &'static [&'static str])] {
        &[(Resource::Table, &["table_full", "connections_not_tracked"])]
    }
}

impl Filter for Firewall {
    fn searched_bytes(&self) -> usize {
        self.searched_bytes()
    }

    fn hot_rules(self: Arc<Self>) -> Box<dyn function::HotRules> {
        Box::new(HotRules::new(self))
    }
}

impl function::HotRules for HotRules {
    fn look(&mut self) -> bool {
        self.look()
    }

    fn offload(&mut self, dataplane: &Dataplane) -> Result<Box<dyn Offloaded>> {
        Ok(Box::new(self.offload(dataplane)?))
    }

    fn offloaded(&self) -> usize {
        self.offloaded()
    }
}

impl Offloaded for Small {
    fn instance(&self) -> &FunctionInstance {
        self.instance()
    }

    fn drop_rules(&self) -> usize {
        self.drop_rules()
    }

    fn credit(&mut self) {
        self.credit();
    }
}

impl Section for Settings {
    fn claims(&self) -> Claims {
        Claims::Filter(AllowSet::of(self.default, &self.rules.rules))
    }

    fn build(&self, build: &Build) -> Result<Box<dyn Function>> {
        Ok(Box::new(self::build(self, build)?))
    }

    fn describe(&self) -> Option<String> {
        Some(counted(self.rules.rules.len(), "rule"))
    }
}
