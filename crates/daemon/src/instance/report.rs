//! Gathers an instance's status.

use std::sync::LazyLock;
use std::sync::atomic::Ordering;
use std::time::Instant;

use twinpath_core::status::{
    EngineStatus, Engines, InterfaceStatus, Placed, Status, Verdicts, tally,
};
use twinpath_datapath::kernel::{Dispatch, Selector};
use twinpath_datapath::{Dataplane, Engine};
use twinpath_xsk::Mode;

use super::Instance;
use crate::ports::Port;
use crate::watch;
use crate::workers::Workers;

const ENGINES: [Engine; 2] = [Engine::Kernel, Engine::User];
/// Multiplies the load that waiting and steering follow. It is for tests on emulated NICs, and only
/// a debug build reads it.
static LOAD_SCALE: LazyLock<u64> = LazyLock::new(|| {
    let scale = std::env::var("TWINPATH_LOAD_SCALE").ok();
    scale.and_then(|scale| scale.parse().ok()).unwrap_or(1)
});

/// For each port and engine: its packets at the last sample, and its rate up to then.
pub(super) struct Rates {
    sampled: Instant,
    ports: Vec<[(u64, u64); 2]>,
}

impl Rates {
    pub fn new(ports: usize) -> Self {
        Self {
            sampled: Instant::now(),
            ports: vec![Default::default(); ports],
        }
    }

    pub fn sample(&mut self, dataplane: &Dataplane) {
        let elapsed = std::mem::replace(&mut self.sampled, Instant::now())
            .elapsed()
            .as_secs_f64();
        for (port, engines) in (0..).zip(&mut self.ports) {
            for (engine, (before, rate)) in ENGINES.into_iter().zip(engines) {
                let packets = Verdicts::of(dataplane, port, engine).packets;
                *rate = ((packets - *before) as f64 / elapsed).round() as u64;
                *before = packets;
            }
        }
    }
}

/// The value that all interfaces have, if they agree.
fn common(interfaces: &[InterfaceStatus], field: impl Fn(&Placed) -> &String) -> Option<String> {
    let first = field(&interfaces[0].placed);
    interfaces
        .iter()
        .all(|interface| field(&interface.placed) == first)
        .then(|| first.clone())
}

impl Instance {
    /// Without the functions' parts, which a [`Snapshot`](crate::snapshot::Snapshot) adds.
    pub(super) fn status(&self) -> Status {
        let interfaces: Vec<_> = (self.interfaces())
            .map(|(port, it)| self.interface_status(port, &it.name, &it.chain))
            .collect();
        let mut engines = Engines::default();
        for interface in &interfaces {
            engines.kernel += interface.engines.kernel;
            engines.user += interface.engines.user;
        }
        let each_reason = || {
            let reasons = interfaces
                .iter()
                .map(|i| format!("{}: {}", i.name, i.placed.reason));
            reasons.collect::<Vec<_>>().join("; ")
        };
        let placed = Placed {
            placement: common(&interfaces, |p| &p.placement).unwrap_or("mixed".into()),
            active: common(&interfaces, |p| &p.active).unwrap_or("mixed".into()),
            reason: common(&interfaces, |p| &p.reason).unwrap_or_else(each_reason),
        };
        let egress = Some(&self.routing.instance);
        let mut details = crate::snapshot::counted(&self.dataplane, &self.functions, egress);
        for port in self.all_ports() {
            let (count, packets) = watch::takeovers(&port.maps, port.queues);
            tally(&mut details.events, &port.name, "takeovers", count);
            tally(&mut details.events, &port.name, "taken_over", packets);
            let unmet = port.no_such_tx_queue.load(Ordering::Relaxed);
            tally(&mut details.events, &port.name, "no_such_tx_queue", unmet);
        }
        for port in &self.ports {
            let preparsed = (self.dataplane.totals(port.options.index, Engine::User)).preparsed;
            tally(&mut details.events, &port.name, "preparsed", preparsed);
        }
        for (lower, count) in self.hidden_tag_drops() {
            tally(&mut details.drops, &lower.name, "hidden_tag", count);
        }
        details.lost = self.lost.clone();
        details.frames = self.workers.as_ref().map(|workers| workers.frames());
        if let Some(workers) = &self.workers {
            workers.count_losses(&self.all_ports(), &mut details.lost);
        }
        Status {
            name: self.config.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_seconds: self.started.elapsed().as_secs(),
            placed,
            engines,
            interfaces,
            host_filters: self.list_host_filters(),
            pinned: self.pinned(),
            unsaved: self.store.faults(),
            unguarded: self.guard.failure().map(str::to_owned),
            no_address: self.address_faults().collect(),
            pressure: self.pressure.status(),
            settling: self.following.is_unsettled,
            reloads_failed: self.reloads.failed,
            unconfirmed: self.confirmed_commit.status(),
            details,
        }
    }

    /// The packets that the port's workers handled in the last second.
    pub(super) fn user_pps(&self, port: &Port) -> u64 {
        let of = |at: usize| self.rates.ports.get(at).map_or(0, |[_kernel, user]| user.1);
        // A lower device has its share of each interface's.
        let share = |at: usize| of(at) / self.lowers.beneath(&self.ports[at]).count() as u64;
        let rate = of(port.options.index.into()) + self.lowers.above(port).map(share).sum::<u64>();
        match cfg!(debug_assertions) {
            true => rate.saturating_mul(*LOAD_SCALE),
            false => rate,
        }
    }

    fn interface_status(&self, port: &Port, name: &str, chain: &[String]) -> InterfaceStatus {
        let index = port.options.index;
        let [kernel, user] = [0, 1].map(|at| EngineStatus {
            verdicts: Verdicts::of(&self.dataplane, index, ENGINES[at]),
            packets_per_second: self.rates.ports[usize::from(index)][at].1,
        });
        let has_sockets = |workers: &&Workers| {
            let mut devices = [port].into_iter().chain(self.lowers.beneath(port));
            !port.is_gone() && devices.any(|it| workers.has_sockets(it.options.index))
        };
        InterfaceStatus {
            name: name.into(),
            chain: chain.to_vec(),
            placed: self.placed(port),
            xdp: match port.options.generic {
                _ if port.is_gone() => "gone",
                true => "generic",
                false => "native",
            }
            .into(),
            sockets: self
                .workers
                .as_ref()
                .filter(has_sockets)
                .map_or("closed".into(), |w| match port.zero_copy {
                    Some(true) if port.options.stacked => Mode::ZeroCopy.to_string(),
                    _ => w.mode(index).to_string(),
                }),
            ports: self.ports_beneath(port),
            no_chain: self.no_chain(port),
            not_beneath: self.lowers.reasons[usize::from(index)].clone(),
            wait: self.wait_of(port).map(|wait| wait.to_string()),
            busy_poll_inert: self.is_inert(port),
            queues: port.queues,
            can_steer: self.can_steer(port),
            pass_through_queue: match port.dispatch {
                Dispatch::User {
                    select: Selector::FromQueue(first),
                    ..
                } => Some(first.into()),
                _ => None,
            },
            steered_flows: self.steer[usize::from(index)].flow_count(),
            engines: Engines { kernel, user },
        }
    }
}
