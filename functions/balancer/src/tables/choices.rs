//! Which backend each slot of a service's table stands for, as backends come and go.

use std::collections::HashMap;
use std::net::SocketAddr;

use crate::maglev;
use crate::service::{Affinity, Backend, Service};

/// What is known of a backend beyond its configuration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BackendState {
    /// It fails its health check.
    pub down: bool,
    /// It was told to take no new flows.
    pub drained: bool,
}

fn is_willing((backend, state): (&Backend, &BackendState)) -> bool {
    backend.is_willing() && !state.drained
}

/// Whether some backends could take new flows, and all of those are down.
pub(super) fn all_down(service: &Service, states: &[BackendState]) -> bool {
    let both = service.backends.iter().zip(states);
    let mut willing = both.filter(|&pair| is_willing(pair)).peekable();
    willing.peek().is_some() && willing.all(|(_, state)| state.down)
}

/// For each backend, whether it keeps the flows that it has. If all are down, they all do: the
/// fault is then as likely in the check, and there is nothing to lose.
pub(super) fn keepers(service: &Service, states: &[BackendState]) -> Vec<bool> {
    let all_down = all_down(service, states);
    states.iter().map(|it| all_down || !it.down).collect()
}

/// All that a service's table is made of.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Recipe {
    backends: Vec<Backend>,
    /// For each backend, whether it takes new flows, and its row.
    takes: Vec<bool>,
    rows: Vec<u16>,
    affinity: Affinity,
}

impl Recipe {
    pub fn new(service: &Service, states: &[BackendState], rows: &[u16]) -> Self {
        let willing = service.backends.iter().zip(states).map(is_willing);
        let both = willing.zip(keepers(service, states));
        let takes = both.map(|(willing, keeps)| willing && keeps && !service.lacks_source());
        Self {
            backends: service.backends.clone(),
            takes: takes.collect(),
            rows: rows.to_vec(),
            affinity: service.affinity,
        }
    }

    pub fn rows(&self) -> impl Iterator<Item = usize> {
        self.rows.iter().map(|&row| row.into())
    }

    /// The row and the address of each backend that takes new flows.
    pub fn takers(&self) -> impl Iterator<Item = (usize, SocketAddr)> {
        let all = self.rows().zip(&self.backends).zip(&self.takes);
        all.filter_map(|((row, backend), takes)| takes.then_some((row, backend.address)))
    }

    /// The row of each slot. A backend that takes no flows lends its slots to the others, who keep
    /// all of their own. If none takes any, all slots have the first row, which is closed.
    pub fn table(&self) -> Vec<u16> {
        if !self.takes.contains(&true) {
            return vec![0; maglev::TABLE_SIZE];
        }
        let mut backends = self.identities();
        let mut table = maglev::table(&backends);
        let lends = |(backend, takes): (&Backend, &bool)| backend.weight > 0 && !takes;
        if backends.iter().zip(&self.takes).any(lends) {
            for (backend, &takes) in backends.iter_mut().zip(&self.takes) {
                backend.weight *= u16::from(takes);
            }
            for (slot, heir) in table.iter_mut().zip(maglev::table(&backends)) {
                if !self.takes[usize::from(*slot)] {
                    *slot = heir;
                }
            }
        }
        (table.into_iter().map(|slot| self.rows[usize::from(slot)])).collect()
    }

    /// With affinity, ports only number the backends of one host, so that services on the same
    /// hosts have the same table.
    fn identities(&self) -> Vec<Backend> {
        let mut backends = self.backends.clone();
        if self.affinity == Affinity::Client {
            let mut sorted: Vec<_> = backends.iter_mut().collect();
            sorted.sort_unstable_by_key(|backend| backend.address);
            let mut seen = HashMap::new();
            for backend in sorted {
                let count = seen.entry(backend.address.ip()).or_insert(0);
                backend.address.set_port(*count);
                *count += 1;
            }
        }
        backends
    }
}
