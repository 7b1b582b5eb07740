//! The firewalls in a running instance, and the requests that change their rules.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracing::debug;
use twinpath_core::control::{Ssh, labelled, reply};
use twinpath_core::function::Functions;
use twinpath_core::manager::{Manager, Running};
use twinpath_core::request::{self, Daemon};
use twinpath_host::store::Store;
use twinpath_rules::rule::Action;

use crate::added::{self, Cursor, Rules};
use crate::lockout::Lockout;

pub struct Firewalls {
    rules: Rules,
    lockout: Lockout,
}

impl Firewalls {
    pub fn load(store: &Store) -> Self {
        Self {
            rules: Rules::load(store),
            lockout: Lockout::default(),
        }
    }
}

impl Manager for Firewalls {
    fn arm(&mut self, _: &Running, next: &Functions) -> Result<()> {
        self.rules.follow(next);
        Ok(())
    }

    fn committed(&mut self, _: &Running) {
        self.lockout.forget();
    }

    fn settle(&mut self, now: &Running, _: bool) -> Vec<String> {
        self.rules.warnings(now.functions)
    }

    fn lockouts(&mut self, now: &Running, caller: Option<Ssh>) -> Vec<String> {
        self.lockout.by_all(now, caller)
    }

    fn tick(&mut self, _: &Running) -> Result<bool> {
        self.lockout.forget();
        self.rules.tick();
        Ok(false)
    }
}

#[expect(
    clippy::enum_variant_names,
    reason = "they are the names in the protocol"
)]
#[derive(Debug, Serialize, Deserialize, strum::VariantNames)]
#[serde(tag = "command", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Request {
    AddRules {
        function: Option<String>,
        rules: Vec<String>,
        seconds: Option<u64>,
        ssh: Option<Ssh>,
    },
    RemoveRules {
        function: Option<String>,
        #[serde(default)]
        rules: Vec<String>,
        #[serde(default)]
        all: bool,
        ssh: Option<Ssh>,
    },
    ListRules {
        function: Option<String>,
        from: Option<Cursor>,
        limit: usize,
    },
}

impl request::Request for Request {
    fn may_overtake(&self) -> bool {
        true
    }

    fn answer(self: Box<Self>, daemon: &mut dyn Daemon) -> Result<Value> {
        let (managers, now, wait_for_packets) = daemon.running_with_wait();
        let Firewalls {
            rules: added,
            lockout,
        } = managers.get().context("it has not started")?;
        match *self {
            Self::AddRules {
                function,
                rules,
                seconds,
                ssh,
            } => {
                let rules = added::parse(&rules)?;
                let function = added.choose(now.functions, function.as_deref(), false)?;
                let mut changed = added.add(function, &rules, seconds, wait_for_packets)?;
                debug!("rules added to {}: {}", changed.function, changed.changed);
                let locked_out = lockout.by_added(&now, &changed.function, &rules, ssh);
                changed.warnings = labelled([changed.warnings, locked_out].concat());
                reply("changed", changed)
            }
            Self::RemoveRules {
                function,
                rules,
                all,
                ssh,
            } => {
                let rules = added::parse(&rules)?;
                let function = added.choose(now.functions, function.as_deref(), true)?;
                // The end of a ban shuts nobody out, and must stay cheap.
                let may_close = all || rules.iter().any(|it| it.action == Action::Allow);
                let mut changed = added.remove(function, rules, all);
                if may_close && changed.changed > 0 {
                    changed.warnings.extend(lockout.by_all(&now, ssh));
                }
                changed.warnings = labelled(changed.warnings);
                reply("changed", changed)
            }
            Self::ListRules {
                function,
                from,
                limit,
            } => {
                let function = function.as_deref();
                if function.is_some() {
                    added.choose(now.functions, function, true)?;
                }
                reply(
                    "rules",
                    added.page(function, &from.unwrap_or_default(), limit),
                )
            }
        }
    }
}
