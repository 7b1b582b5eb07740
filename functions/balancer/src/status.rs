//! The balancers' part of `status`, `replay` and the metrics. The JSON has these field names.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::io::Write;
use std::net::SocketAddr;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use twinpath_cli::table::{Table, grouped};
use twinpath_core::function::Functions;
use twinpath_core::stats::Stats;
use twinpath_core::status::{Part, Parts};
use twinpath_rules::rule::Protocol;

use crate::backends::BackendStates;
use crate::tables::{Balancer, Member};

twinpath_core::metrics! {
    SERVICE_BACKENDS = "service_backends" [function, service, protocol, state]
        "The backends of a service, by their state.";
    BACKEND_UP = "backend_up" [function, service, protocol, backend]
        "1 if the backend's health check passes, 0 if it fails.";
    BACKEND_DRAINING = "backend_draining" [function, service, protocol, backend]
        "1 if the backend is kept from new sessions.";
    BACKEND_SESSIONS = "backend_sessions" [function, service, protocol, backend]
        "The backend's live sessions.";
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BalancerStatus {
    /// Live ones.
    pub sessions: u64,
    pub max_sessions: usize,
    /// Sessions that a full table gave up before they were established.
    pub evicted: u64,
    /// Every backend of every service, and those that drain.
    pub backends: Vec<BackendStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackendStatus {
    pub service: SocketAddr,
    /// `tcp` or `udp`.
    pub protocol: String,
    pub address: SocketAddr,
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

impl Part for BalancerStatus {
    const KEY: &str = "balancers";
}

impl BalancerStatus {
    /// With its backends in the order of the members that it also gives.
    pub(crate) fn of(
        name: &str,
        balancer: &Balancer,
        stats: &mut Stats,
    ) -> Option<(Self, Vec<Member>)> {
        let mut load = BTreeMap::from_iter(stats.walk(name, |now| balancer.load(now))?);
        let mut configured = HashMap::new();
        for service in balancer.services() {
            for backend in &service.backends {
                load.entry(service.member(backend)).or_default();
                configured.insert(service.member(backend), (service, backend));
            }
        }
        let states = stats.live::<BackendStates>();
        let status = |(member @ &(protocol, service, address), &sessions): (&Member, &u64)| {
            let configured = configured.get(member);
            let draining = configured.is_none_or(|(_, backend)| !backend.is_willing())
                || states.is_some_and(|it| it.is_drained(member));
            let health = configured.and_then(|(service, backend)| states?.health(service, backend));
            let (health, last_failure) = health.unzip();
            BackendStatus {
                service,
                protocol: Protocol::Number(protocol).to_string(),
                address,
                sessions,
                draining,
                drained: draining && sessions == 0,
                health: health.map(str::to_owned),
                last_failure: last_failure.flatten(),
            }
        };
        let table = balancer.sessions();
        let status = Self {
            sessions: load.values().sum(),
            max_sessions: table.capacity(),
            evicted: table.evicted(),
            backends: load.iter().map(status).collect(),
        };
        Some((status, load.into_keys().collect()))
    }
}

pub(crate) fn report(functions: &Functions, stats: &mut Stats) {
    let mut all = BTreeMap::new();
    for (name, balancer) in functions.of() {
        if let Some((it, _)) = BalancerStatus::of(name, balancer, stats) {
            stats.table(
                name,
                "sessions",
                it.sessions,
                it.max_sessions,
                Some(it.evicted),
            );
            metrics(stats, name, &it);
            all.insert(name.clone(), it);
        }
    }
    stats.part(&all);
}

fn metrics(stats: &mut Stats, name: &str, balancer: &BalancerStatus) {
    for it in &balancer.backends {
        let health = it.health.as_deref();
        let labels: [&dyn Display; 4] = [&name, &it.service, &it.protocol, &it.address];
        stats.metric(&BACKEND_SESSIONS, labels, it.sessions);
        stats.metric(&BACKEND_DRAINING, labels, it.draining);
        if let Some(health @ ("up" | "down")) = health {
            stats.metric(&BACKEND_UP, labels, health == "up");
        }
        let its = match it.draining {
            true => "draining",
            false => health.unwrap_or("up"),
        };
        for state in ["up", "down", "unknown", "draining"] {
            let labels: [&dyn Display; 4] = [&name, &it.service, &it.protocol, &state];
            stats.metric(&SERVICE_BACKENDS, labels, state == its);
        }
    }
}

pub(crate) fn show(parts: &Parts, out: &mut dyn Write) -> Result<()> {
    for (name, balancer) in parts.each::<BalancerStatus>()? {
        let [sessions, most, evicted] = [
            balancer.sessions,
            balancer.max_sessions as u64,
            balancer.evicted,
        ]
        .map(grouped);
        writeln!(
            out,
            "\n{name}: sessions {sessions} of {most}, evicted {evicted}"
        )?;
        let mut table = Table::new(["service", "backend", ">sessions", ""]);
        for backend in &balancer.backends {
            let service = format!("{} {}", backend.protocol, backend.service);
            let state = state(backend);
            table.row([
                &service,
                &backend.address,
                &grouped(backend.sessions),
                &state,
            ]);
        }
        if !balancer.backends.is_empty() {
            write!(out, "{table}")?;
        }
    }
    Ok(())
}

/// As `status` shows it.
pub(crate) fn state(backend: &BackendStatus) -> String {
    let health = backend
        .health
        .as_deref()
        .map(|health| match (health, &backend.last_failure) {
            (_, None) => health.to_owned(),
            ("down", Some(reason)) => format!("down: {reason}"),
            (_, Some(reason)) => format!("{health} (last failure: {reason})"),
        });
    let drain = (backend.draining).then_some(if backend.drained {
        "drained"
    } else {
        "draining"
    });
    let parts: Vec<_> = drain.into_iter().chain(health.as_deref()).collect();
    parts.join(", ")
}
