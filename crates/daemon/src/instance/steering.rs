//! Has the NIC tell a port's classes of traffic apart while the port is in `split`.

use anyhow::{Result, anyhow, ensure};
use tracing::{info, warn};
use twinpath_core::config::{self, Placement, Steering as Asked};
use twinpath_datapath::FlowSampler;
use twinpath_datapath::kernel::Selector;
use twinpath_host::cpus;

use super::Instance;
use crate::ports::Port;
use crate::steering::{self, Load, Steering};
use crate::watch;

/// Of one port. Dropping it restores the NIC.
#[derive(Default)]
pub(super) struct Steer {
    nic: Option<Steering>,
    /// `pass_through_queue`, as `nic` was started with it.
    given: Option<u32>,
    /// Why the NIC cannot steer. Only a reload has it tried again.
    obstacle: Option<String>,
    /// Its ntuple-filters was off when last asked.
    may_reset: bool,
    sampler: Option<FlowSampler>,
    /// Why it cannot steer single flows, likewise.
    flow_obstacle: Option<String>,
    /// The watchdog's count, a second ago.
    takeovers: u64,
}

impl Steer {
    fn stop(&mut self) {
        (self.sampler, self.nic) = (None, None);
    }

    fn give_up(&mut self, port: &Port, error: &anyhow::Error) {
        self.stop();
        if self.given.is_some() {
            return self.give_up_flows(port, error);
        }
        let name = &port.name;
        warn!("{name}: the NIC cannot steer, so XDP splits the traffic: {error:#}");
        self.obstacle = Some(format!("{error:#}"));
    }

    fn give_up_flows(&mut self, port: &Port, error: &anyhow::Error) {
        self.sampler = None;
        warn!("{}: single flows are not steered: {error:#}", port.name);
        self.flow_obstacle = format!("{error:#}").lines().next().map(str::to_owned);
    }

    fn run(&mut self, port: &Port, cores: u32, flows: bool) -> Result<()> {
        let nic = match &mut self.nic {
            Some(nic) => nic,
            none => none.insert(Steering::start(
                port.ifindex,
                &port.classes,
                cores,
                self.given,
            )?),
        };
        nic.set_classes(&port.classes)?;
        if !flows && self.sampler.take().is_some() {
            nic.clear_flows();
        }
        if flows && self.sampler.is_none() && self.flow_obstacle.is_none() {
            match FlowSampler::attach(port.ifindex) {
                Ok(sampler) => {
                    info!("{}: local flows follow their applications' CPUs", port.name);
                    self.sampler = Some(sampler);
                }
                Err(error) => self.give_up_flows(port, &error.into()),
            }
        }
        Ok(())
    }

    /// How many local flows have a rule of their own.
    pub fn flow_count(&self) -> usize {
        self.nic.as_ref().map_or(0, Steering::flow_count)
    }
}

/// Refuses a `pass_through_queue` that its port lacks.
pub(super) fn check_queues(ports: &[Port], interfaces: &[config::Interface]) -> Result<()> {
    let all = ports.iter().zip(interfaces);
    for (Port { name, queues, .. }, interface) in all.filter(|(port, _)| !port.is_gone()) {
        let first = interface.pass_through_queue.map_or(0, u32::from);
        ensure!(
            first < *queues,
            "`pass_through_queue` of {name} is {first}, and its last queue is {}\n\
             help: lower it, or add queues with `ethtool -L`",
            queues - 1
        );
    }
    Ok(())
}

impl Instance {
    fn steering_of(&self, port: &Port) -> (&Steer, &config::Interface) {
        let at = usize::from(port.options.index);
        (&self.steer[at], &self.config.interfaces[at])
    }

    /// Asks each NIC whether it can steer, and forgets what it has refused.
    pub(super) fn probe_steering(&mut self) {
        for (port, steer) in self.ports.iter().zip(&mut self.steer) {
            let found = match port.options.stacked {
                _ if port.is_gone() => Err(anyhow!("it is not there")),
                true => Err(anyhow!("its ports carry a bond or VLANs")),
                false => steering::probe(port.ifindex),
            };
            if steer.nic.is_none() {
                steer.may_reset = matches!(found, Ok(false));
            }
            steer.obstacle = found.err().map(|error| format!("{error:#}"));
            steer.flow_obstacle = None;
            let asked = self.config.interfaces[usize::from(port.options.index)].steering;
            if let (Asked::Flows, Some(why)) = (asked, &steer.obstacle) {
                warn!("{}: `steering = \"flows\"` has no effect: {why}", port.name);
            }
        }
    }

    /// Whether `split` would have the classes on queues of their own. Turning ntuple-filters on
    /// resets some NICs, which `auto` does not risk.
    pub(super) fn can_steer(&self, port: &Port) -> bool {
        let (steer, interface) = self.steering_of(port);
        let risky = steer.may_reset && port.placement == Placement::Auto;
        interface.pass_through_queue.is_some()
            || (interface.steering != Asked::Off && steer.obstacle.is_none() && !risky)
    }

    /// Sets up the NICs of the ports that are meant to be in `split`, and restores the others.
    pub(super) fn follow_steering(&mut self) {
        for (at, port) in self.ports.iter().enumerate() {
            let interface = &self.config.interfaces[at];
            let given = interface.pass_through_queue.map(u32::from);
            let flows = interface.steering == Asked::Flows;
            let wanted = self.resolve(port, port.placement) == Placement::Split
                && port.classes.forwards
                && !port.is_gone()
                && match given {
                    Some(_) => flows && self.steer[at].flow_obstacle.is_none(),
                    None => self.can_steer(port),
                };
            let cores = self.layout.cores(port.options.index);
            let steer = &mut self.steer[at];
            if std::mem::replace(&mut steer.given, given) != given {
                steer.stop();
            }
            if !wanted {
                steer.stop();
            } else if let Err(error) = steer.run(port, cores, flows) {
                steer.give_up(port, &error);
            }
        }
    }

    /// For once a second.
    pub(super) fn tend_steering(&mut self) {
        for (at, port) in self.ports.iter().enumerate() {
            let packets = self.user_pps(port);
            let steer = &mut self.steer[at];
            let (takeovers, _) = watch::takeovers(&port.maps, port.queues);
            let overflowed = std::mem::replace(&mut steer.takeovers, takeovers) != takeovers;
            let Some(nic) = &mut steer.nic else { continue };
            let first = nic.first_queue();
            if let Err(error) = nic.follow_load(Load {
                packets,
                overflowed,
            }) {
                steer.give_up(port, &error);
            // The interrupts have yet to follow a change of the queues.
            } else if let Some(sampler) = steer
                .sampler
                .as_ref()
                .filter(|_| nic.first_queue() == first)
            {
                let queue_on = |cpu| {
                    self.waiting[at]
                        .queue_on(cpu)
                        .filter(|&queue| queue < first)
                };
                let samples = sampler.take();
                let samples = samples.filter_map(|(flow, cpu)| Some((flow, queue_on(cpu)?)));
                if let Err(error) = nic.follow_flows(samples) {
                    steer.give_up_flows(port, &error);
                }
            }
        }
    }

    /// How XDP tells the port's pass-through traffic in `split`.
    pub(super) fn split_selector(&self, port: &Port) -> Selector {
        let (steer, interface) = self.steering_of(port);
        let ours = steer.nic.as_ref().map(|nic| nic.first_queue() as u16);
        (interface.pass_through_queue.or(ours)).map_or(Selector::PassThrough, Selector::FromQueue)
    }

    /// That, in words.
    pub(super) fn split_meaning(&self, port: &Port) -> String {
        let (steer, interface) = self.steering_of(port);
        let Selector::FromQueue(first) = self.split_selector(port) else {
            let why = match (interface.steering, &steer.obstacle) {
                (Asked::Off, _) => "steering is off".into(),
                (_, None) => "the NIC's ntuple-filters is off".into(),
                (_, Some(obstacle)) => format!("the NIC cannot steer ({obstacle})"),
            };
            return format!("{why}, so XDP tells local traffic by its destination");
        };
        let queues = match port.queues - 1 {
            last if last == u32::from(first) => format!("queue {first}"),
            last => format!("queues {first} to {last}"),
        };
        let split = match interface.pass_through_queue {
            Some(_) => format!("the configuration gives pass-through traffic {queues}"),
            None => format!("the NIC steers pass-through traffic to {queues}"),
        };
        match &steer.flow_obstacle {
            Some(obstacle) => format!("{split}, and single flows are not steered ({obstacle})"),
            None => split,
        }
    }

    /// By queue, the CPU for its interrupt while twinpath steers.
    pub(super) fn steered_cpus(&self, port: &Port) -> Option<Vec<Option<usize>>> {
        let steer = self.steer.get(usize::from(port.options.index))?;
        let first = steer.nic.as_ref()?.first_queue();
        let worker = |queue| self.layout.cpu_of(port.options.index, queue);
        let workers: Vec<_> = (0..port.queues).map(worker).collect();
        let allowed = cpus::allowed().unwrap_or_default();
        Some(steering::interrupt_cpus(&workers, first, &allowed))
    }
}
