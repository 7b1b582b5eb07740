//! What probes and commands have said of the backends, for the thread that reports it.

use std::collections::HashSet;

use super::{Backends, Targets, target};
use crate::service::{Backend, Service};
use crate::tables::Member;

pub(crate) struct BackendStates {
    health: Targets,
    drained: HashSet<Member>,
}

impl Backends {
    pub fn backend_states(&self) -> BackendStates {
        BackendStates {
            health: self.health.clone(),
            drained: self.drained.clone(),
        }
    }
}

impl BackendStates {
    pub fn is_drained(&self, member: &Member) -> bool {
        self.drained.contains(member)
    }

    /// `up`, `down` or `unknown`, and why the last probe that failed did. `None` without a check.
    pub fn health(&self, service: &Service, backend: &Backend) -> Option<(&str, Option<String>)> {
        let health = self.health.get(&target(service, backend)?)?;
        let word = match (health.checked, health.up) {
            (false, _) => "unknown",
            (true, true) => "up",
            (true, false) => "down",
        };
        Some((word, health.last_failure.clone()))
    }
}
