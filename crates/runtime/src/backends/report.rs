//! A balancer's part of the status.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use twinpath_rules::balancer::{Balancer, Member};
use twinpath_rules::rule::Protocol;

use super::{Backends, Targets, members, target};
use crate::functions::Functions;

/// One balancer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BalancerStatus {
    /// Live ones.
    pub sessions: u64,
    /// The room for them.
    pub max_sessions: usize,
    /// Sessions that a full table gave up before they were established.
    pub evicted: u64,
    /// Every backend of every service, and those that drain.
    pub backends: Vec<BackendStatus>,
}

/// One backend of one service.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackendStatus {
    /// The service's address.
    pub service: SocketAddr,
    /// `tcp` or `udp`.
    pub protocol: String,
    /// The backend's.
    pub address: SocketAddr,
    /// Its live sessions.
    pub sessions: u64,
    /// The file or a command keeps new ones from it.
    pub draining: bool,
    /// It is draining, and has no session left.
    pub drained: bool,
    /// `up`, `down`, or `unknown` until its first probe ends. Absent without a health check.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<String>,
    /// Why the last probe that failed did, even if later ones have passed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_failure: Option<String>,
}

impl BalancerStatus {
    pub(crate) fn of(balancer: &Balancer, now: u32) -> Self {
        let load = balancer.load(now);
        let sessions = load.values().sum();
        let mut members: BTreeMap<_, _> = load.into_iter().map(|(m, n)| (m, (n, true))).collect();
        for service in balancer.services() {
            for backend in &service.backends {
                members.entry(service.member(backend)).or_default().1 = !backend.is_willing();
            }
        }
        let status = |((protocol, service, address), (sessions, draining))| BackendStatus {
            service,
            protocol: Protocol::Number(protocol).to_string(),
            address,
            sessions,
            draining,
            drained: draining && sessions == 0,
            health: None,
            last_failure: None,
        };
        let table = balancer.sessions();
        Self {
            sessions,
            max_sessions: table.capacity(),
            evicted: table.evicted(),
            backends: members.into_iter().map(status).collect(),
        }
    }
}

/// A copy of what probes and commands have said of the backends.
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
    /// Adds what only a running instance knows.
    pub fn annotate(
        &self,
        functions: &Functions,
        balancers: &mut BTreeMap<String, BalancerStatus>,
    ) {
        let configured: HashMap<_, _> = members(functions)
            .map(|(s, b)| ((s.protocol.to_string(), s.address, b.address), (s, b)))
            .collect();
        for status in balancers.values_mut().flat_map(|it| &mut it.backends) {
            let key = (status.protocol.clone(), status.service, status.address);
            let Some((service, backend)) = configured.get(&key) else {
                continue;
            };
            status.draining |= self.drained.contains(&service.member(backend));
            status.drained = status.draining && status.sessions == 0;
            if let Some(health) = target(service, backend).and_then(|it| self.health.get(&it)) {
                let word = match (health.checked, health.up) {
                    (false, _) => "unknown",
                    (true, true) => "up",
                    (true, false) => "down",
                };
                status.health = Some(word.into());
                status.last_failure = health.last_failure.clone();
            }
        }
    }
}
