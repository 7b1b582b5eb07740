//! What commands change in a running instance: added rules, backends, and configurations that wait
//! to be confirmed. `docs/commands.md` lists the commands.
//!
//! The field names of the public types are those of their JSON, and are kept.

pub(crate) mod backends;
mod caller;
pub(crate) mod confirmed_commit;
mod input;
pub(crate) mod last_good;
pub(crate) mod lockout;
pub(crate) mod routers;
pub(crate) mod rules;

use std::collections::BTreeMap;

use twinpath_rules::service::Service;

use self::backends::Edits;
pub use self::backends::{ListedBackend, Origin, Services};
pub use self::caller::Ssh;
use self::confirmed_commit::ConfirmedCommit;
pub use self::confirmed_commit::{MAX_CONFIRM_SECONDS, Then, Unconfirmed};
pub use self::input::read_rules;
use self::lockout::Vital;
use self::rules::Rules;
pub use self::rules::{Changed, Cursor, ListedRule, MAX_LIFETIME_SECONDS, RulesPage};
use crate::config::{Config, Function};
use crate::functions::Functions;
use crate::store::Store;

/// What `status`, `top` and `explain` give as the origin of an added rule. Its number is 0.
pub(crate) const ADDED: &str = "`rule add`";

/// The sections of a configuration that are compiled anew whenever it is put to work again. Other
/// functions are kept as they were compiled, so that nobody holds on to millions of rules.
#[derive(Clone)]
pub(crate) struct RecompiledSections(pub BTreeMap<String, Function>);

impl RecompiledSections {
    pub fn of(config: &Config) -> Self {
        let again = config.functions.iter().filter(|(_, it)| {
            matches!(it, Function::Balancer(_) | Function::Nat(_) | Function::Upf)
        });
        Self(again.map(|(name, it)| (name.clone(), it.clone())).collect())
    }

    /// As the file has them, each with its balancer.
    fn services(&self) -> impl Iterator<Item = (&String, &Service)> + Clone {
        self.0.iter().flat_map(|(name, function)| {
            let services = match function {
                Function::Balancer(balancer) => &balancer.services[..],
                _ => &[],
            };
            services.iter().map(move |service| (name, service))
        })
    }
}

pub(crate) struct Changes {
    pub rules: Rules,
    pub backends: Edits,
    pub confirmed_commit: ConfirmedCommit,
    /// Of the configuration that runs.
    pub sections: RecompiledSections,
    pub reloads_failed: u64,
    /// The gateways and backends, as of the last second.
    pub vitals: Option<Vec<Vital>>,
}

impl Changes {
    /// Reads what earlier processes have stored, and changes the backends of `config` by it.
    pub fn load(store: &Store, config: &mut Config, confirm: Option<u32>) -> Self {
        let changes = Self {
            rules: Rules::load(store),
            backends: Edits::load(store),
            confirmed_commit: ConfirmedCommit::load(store, config, confirm),
            sections: RecompiledSections::of(config),
            reloads_failed: config.sources.substituted.into(),
            vitals: None,
        };
        for warning in changes.backends.apply(config) {
            tracing::warn!("{warning}");
        }
        changes
    }

    /// For `functions` that are about to see packets.
    pub fn prepare(&mut self, functions: &Functions) {
        self.rules.follow(functions);
        self.arm(true);
    }

    /// For once they do.
    pub fn commit(&mut self, sections: RecompiledSections) {
        (self.sections, self.vitals) = (sections, None);
    }

    /// As [`ConfirmedCommit::arm`].
    pub fn arm(&self, busy: bool) {
        self.confirmed_commit.arm(busy);
    }

    /// For the end of the start, of a reload and of a confirmed commit. Gives warnings.
    pub fn settle(&mut self, functions: &Functions) -> Vec<String> {
        self.arm(false);
        let mut warnings = self.rules.warnings(functions);
        warnings.extend(self.backends.reminder(&self.sections));
        // A rollback may need what this configuration has no use for.
        if self.confirmed_commit.status().is_none() {
            warnings.extend(self.backends.prune(&self.sections));
        }
        warnings
    }

    /// For once a second.
    pub fn tick(&mut self) {
        self.vitals = None;
        self.rules.tick();
    }
}
