//! Which backend each slot of a service's table stands for, as backends come and go.

use std::collections::HashMap;

use twinpath_datapath::layout;

use crate::maglev;
use crate::service::{Affinity, Backend, Service};

/// The room of one service's table, which is a whole number of words.
pub(super) const SLOTS: usize = maglev::TABLE_SIZE.next_multiple_of(4);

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

/// For each backend, whether it takes new flows.
pub(super) fn takers(service: &Service, states: &[BackendState]) -> Vec<bool> {
    let willing = service.backends.iter().zip(states).map(is_willing);
    let both = willing.zip(keepers(service, states));
    both.map(|(willing, keeps)| willing && keeps && !service.lacks_source())
        .collect()
}

/// A backend that takes no flows lends its slots to the others, who keep all of their own.
/// It has [`SLOTS`] choices.
pub(super) fn table(service: &Service, takers: &[bool]) -> Vec<u16> {
    const NOBODY: u16 = layout::BALANCER_NOBODY as u16;
    if !takers.contains(&true) {
        return vec![NOBODY; SLOTS];
    }
    let mut backends = identities(service);
    let mut table = maglev::table(&backends);
    let lends = |(backend, takes): (&Backend, &bool)| backend.weight > 0 && !takes;
    if backends.iter().zip(takers).any(lends) {
        for (backend, &takes) in backends.iter_mut().zip(takers) {
            backend.weight *= u16::from(takes);
        }
        for (slot, heir) in table.iter_mut().zip(maglev::table(&backends)) {
            if !takers[usize::from(*slot)] {
                *slot = heir;
            }
        }
    }
    table.resize(SLOTS, NOBODY);
    table
}

/// With affinity, ports only number the backends of one host, so that services on the same hosts
/// have the same table.
fn identities(service: &Service) -> Vec<Backend> {
    let mut backends = service.backends.clone();
    if service.affinity == Affinity::Client {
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
