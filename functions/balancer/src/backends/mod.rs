//! What becomes of the balancers' backends between reloads: health checks, and draining by command.

mod checker;
mod fallback;
mod health;
mod pinned;
mod probe;
mod states;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::str::FromStr;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};
use twinpath_core::function::Functions;
use twinpath_core::manager::Running;
use twinpath_datapath::{now_ns, seconds};

use self::checker::{Checker, Targets};
use self::fallback::Fallback;
use self::health::{Health, Target};
pub(crate) use self::states::BackendStates;
use crate::edits::Edits;
use crate::function::balancers;
use crate::service::{Backend, Service};
use crate::tables::{BackendState, Balancer, Member};

/// Names backends in a command: all on one host, or those with one port too.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Which {
    ip: IpAddr,
    port: Option<u16>,
}

impl Which {
    /// The backend that it names, if that has `port` unless it says otherwise.
    pub(crate) fn or_port(self, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip, self.port.unwrap_or(port))
    }

    /// Whether it names `backend`.
    pub fn names(self, backend: SocketAddr) -> bool {
        backend.ip() == self.ip && self.port.is_none_or(|port| port == backend.port())
    }
}

impl FromStr for Which {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bare = text.strip_prefix('[').and_then(|t| t.strip_suffix(']'));
        let host = bare.unwrap_or(text).parse().map(|ip| (ip, None));
        let (ip, port) = host
            .or_else(|_| text.parse().map(|a: SocketAddr| (a.ip(), Some(a.port()))))
            .map_err(|_| "write 198.51.100.2, 198.51.100.2:8080 or [2001:db8::2]:8080")?;
        Ok(Self { ip, port })
    }
}

impl fmt::Display for Which {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => SocketAddr::new(self.ip, port).fmt(f),
            None => self.ip.fmt(f),
        }
    }
}

/// The state of every backend of an instance.
pub(crate) struct Backends {
    checker: Checker,
    health: Targets,
    drained: HashSet<Member>,
    /// Those that a command has removed, and that the running balancers still have.
    removed: HashSet<Member>,
    /// A packet may have chosen a backend just before it fell, and opened its session after.
    sweep_again: bool,
    /// Those that are about to have the packets.
    next: Option<Functions>,
    pub fallback: Fallback,
}

fn members(functions: &Functions) -> impl Iterator<Item = (&Service, &Backend)> {
    let services = balancers(functions).flat_map(|it| it.services());
    services.flat_map(|service| service.backends.iter().map(move |it| (service, it)))
}

fn target(service: &Service, backend: &Backend) -> Option<Target> {
    let check = service.health.clone()?;
    let address = check.address(backend.address);
    Some(Target { address, check })
}

fn shares_tables(balancer: &Balancer, running: &Functions) -> bool {
    balancers(running).any(|it| it.instance().is_same(balancer.instance()))
}

fn move_flows(functions: &Functions) -> usize {
    let now = seconds(now_ns());
    balancers(functions).map(|it| it.move_flows(now)).sum()
}

impl Backends {
    pub fn start() -> Result<Self> {
        Ok(Self {
            checker: Checker::start()?,
            health: Targets::new(),
            drained: HashSet::new(),
            removed: HashSet::new(),
            sweep_again: false,
            next: None,
            fallback: Fallback::default(),
        })
    }

    /// Gives `new` the states that `old` has, before it sees packets. A backend that joins a
    /// running service waits for its first probe; any other is presumed to be up.
    pub fn prepare(&mut self, old: &Functions, new: &Functions) {
        self.forget_all_but(old);
        let running = balancers(old).flat_map(|it| it.services());
        let running = running.filter(|it| !it.backends.is_empty());
        let running = HashMap::<_, _>::from_iter(running.map(|it| ((it.protocol, it.address), it)));
        for (service, backend) in members(new) {
            let wanted = target(service, backend).filter(|it| !self.health.contains_key(it));
            let Some(wanted) = wanted else { continue };
            let presumed = |up| Health {
                up,
                ..Health::default()
            };
            let running = running.get(&(service.protocol, service.address));
            let earlier = running.and_then(|service| {
                let same = service
                    .backends
                    .iter()
                    .find(|it| it.address == backend.address)?;
                Some(
                    self.health(service, same)
                        .cloned()
                        .unwrap_or_else(|| presumed(true)),
                )
            });
            let health = earlier.unwrap_or_else(|| presumed(running.is_none()));
            self.health.insert(wanted, health);
        }
        self.steer(balancers(new).filter(|it| !shares_tables(it, old)));
        self.next = Some(new.clone());
    }

    /// For when the chains have been swapped, or could not be. The balancers that have no chain of
    /// their own to be swapped in change now.
    pub fn swapped(&mut self, has_succeeded: bool) {
        if let Some(next) = self.next.take().filter(|_| has_succeeded) {
            self.steer(balancers(&next));
        }
    }

    /// Probes the backends of `functions`, which now has all packets, and no others.
    pub fn commit(&mut self, functions: &Functions) {
        self.forget_all_but(functions);
        self.checker.watch(self.health.clone());
    }

    fn forget_all_but(&mut self, functions: &Functions) {
        let targets: HashSet<_> = members(functions).flat_map(|(s, b)| target(s, b)).collect();
        self.health.retain(|target, _| targets.contains(target));
        let members = members(functions).map(|(s, b)| s.member(b));
        self.drained = members.filter(|it| self.drained.contains(it)).collect();
    }

    fn health(&self, service: &Service, backend: &Backend) -> Option<&Health> {
        self.health.get(&target(service, backend)?)
    }

    /// Gives whether some flows may have to move.
    fn steer<'a>(&self, balancers: impl Iterator<Item = &'a Balancer>) -> bool {
        let state = |service: &Service, backend: &Backend| BackendState {
            down: self.health(service, backend).is_some_and(|it| !it.up)
                || self.removed.contains(&service.member(backend)),
            drained: [&self.drained, &self.removed]
                .iter()
                .any(|it| it.contains(&service.member(backend))),
        };
        let mut must_move = false;
        for balancer in balancers {
            let change = balancer.steer(state);
            must_move |= change.must_move;
            for Service {
                protocol, address, ..
            } in change.all_down
            {
                warn!("{protocol} {address} has no backend that is up, and uses them all");
            }
        }
        must_move
    }

    /// Readable when [`Self::follow`] has work.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.checker.fd()
    }

    /// Puts what the probes have found to work.
    pub fn follow(&mut self, functions: &Functions) {
        let mut changes = Vec::new();
        for (target, health) in self.checker.reports() {
            let Some(known) = self.health.get_mut(&target) else {
                continue;
            };
            if health.up != known.up || !(health.up || known.checked) {
                changes.push((target.address, health.clone()));
            }
            *known = health;
        }
        if !changes.is_empty() {
            self.apply(functions);
        }
        for (address, health) in changes {
            match health.last_failure.filter(|_| !health.up) {
                Some(reason) => warn!("the backend {address} is down: {reason}"),
                None => info!("the backend {address} is up"),
            }
        }
    }

    fn apply(&mut self, functions: &Functions) {
        let must_move = self.steer(balancers(functions));
        self.fallback.steer(functions);
        if must_move {
            move_flows(functions);
            self.sweep_again = true;
        }
    }

    pub fn tick(&mut self, functions: &Functions) {
        if std::mem::take(&mut self.sweep_again) {
            move_flows(functions);
        }
    }

    /// Treats the backends that `edits` leave out as drained and down, until those are applied.
    pub fn hold_back(&mut self, now: &Running, edits: &Edits) {
        let listed = edits.members(&now.config.functions);
        let running = members(now.functions).map(|(service, it)| service.member(it));
        self.removed = running.filter(|it| !listed.contains(it)).collect();
        self.apply(now.functions);
    }

    pub fn holds_some_back(&self) -> bool {
        !self.removed.is_empty()
    }

    /// Has backends take no new flows, or take them again. Gives warnings.
    pub fn drain(&mut self, functions: &Functions, which: Which, on: bool) -> Result<Vec<String>> {
        let named = members(functions).filter(|(_, backend)| which.names(backend.address));
        let named: Vec<_> = named.collect();
        ensure!(
            !named.is_empty(),
            "no service has the backend {which}\nhelp: `twinpath status` lists them"
        );
        for (service, backend) in &named {
            match on {
                true => self.drained.insert(service.member(backend)),
                false => self.drained.remove(&service.member(backend)),
            };
        }
        self.apply(functions);
        info!("{which} {}", if on { "drains" } else { "no longer drains" });

        let warning = |(service, backend): (&Service, &Backend)| {
            let name = format!("{} {}", service.protocol, service.address);
            let is_out = |it| self.drained.contains(&service.member(it)) || !it.is_willing();
            if on && service.backends.iter().all(is_out) {
                Some(format!("{name} has no backend left, and drops new flows"))
            } else if !on && !backend.is_willing() {
                Some(format!("the file keeps {which} out of {name}"))
            } else {
                None
            }
        };
        let warnings = named.into_iter().filter_map(warning);
        Ok(warnings.map(|text| format!("warning: {text}")).collect())
    }
}
