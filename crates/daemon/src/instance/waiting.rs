//! Turns busy polling on and off, and puts each queue's interrupt where its packets are handled.

use anyhow::{Context, Result};
use tracing::{info, warn};
use twinpath_core::config::Wait;
use twinpath_datapath::kernel::{Dispatch, Selector};
use twinpath_host::{self as host, Link, Settings};
use twinpath_xsk::Wait::{BusyPoll, Poll};

use super::Instance;
use crate::ports::Port;

/// With these an interrupt stays masked while the worker polls at least every 200 µs.
const DEFERRAL: [(&str, u32); 2] = [("napi_defer_hard_irqs", 2), ("gro_flush_timeout", 200_000)];
/// `auto` busy-polls from this rate, at which a sleeping worker would hardly sleep.
const BUSY_PPS: u64 = 200_000;
/// It stops once the rate has been below this one for [`CALM_SECONDS`].
const CALM_PPS: u64 = BUSY_PPS / 4;
const CALM_SECONDS: u32 = 5;

/// For how many more calm seconds `auto` busy-polls, after a second at `pps`.
fn hold_down_after(hold_down: u32, pps: u64) -> u32 {
    match pps >= if hold_down > 0 { CALM_PPS } else { BUSY_PPS } {
        true => CALM_SECONDS,
        false => hold_down.saturating_sub(1),
    }
}

/// Of one port. Dropping it restores the host's settings.
#[derive(Default)]
pub(super) struct Waiting {
    hold_down: u32,
    /// The first queue that is busy-polled.
    busy_from: Option<u32>,
    /// As the log last said.
    inert: bool,
    deferral: Settings,
    /// By queue, the CPU that its interrupt was given.
    cpus: Vec<Option<usize>>,
    interrupts: Settings,
}

impl Waiting {
    /// The first queue whose interrupt twinpath has given to `cpu`.
    pub fn queue_on(&self, cpu: usize) -> Option<u32> {
        let queue = self.cpus.iter().position(|&its| its == Some(cpu))?;
        Some(queue as u32)
    }

    fn defer_interrupts(&mut self, link: &Link) -> Result<()> {
        let mut settings = DEFERRAL.into_iter();
        settings.try_for_each(|(name, value)| self.deferral.attribute(link, name, value))
    }

    fn move_interrupts(&mut self, link: &Link) -> Result<()> {
        let interrupts = host::queue_interrupts(&link.name).context("cannot list them")?;
        if interrupts.is_empty() {
            let name = &link.name;
            info!("{name}: its driver names no interrupt for a queue, so none is moved");
        }
        for (queue, irq) in interrupts {
            if let Some(&Some(cpu)) = self.cpus.get(queue as usize) {
                self.interrupts.affinity(link, irq, cpu)?;
            }
        }
        Ok(())
    }
}

impl Instance {
    fn wait_asked(&self, port: &Port) -> Wait {
        let above = self.lowers.above(port).next();
        let interfaces = &self.config.interfaces;
        (interfaces.get(above.unwrap_or(port.options.index.into())))
            .map_or(Wait::Auto, |it| it.wait)
    }

    fn has_napi_id(&self, port: &Port) -> bool {
        let mut workers = self.workers.iter();
        workers.any(|workers| workers.has_napi_id(port.options.index))
    }

    /// Whether the port's workers are to busy-poll, and can only spin.
    pub(super) fn is_inert(&self, port: &Port) -> bool {
        let waiting = &self.waiting[usize::from(port.options.index)];
        (waiting.busy_from.is_some() && !self.has_napi_id(port))
            || self.lowers.beneath(port).any(|lower| self.is_inert(lower))
    }

    /// How the port's workers wait now, if it has any.
    pub(super) fn wait_of(&self, port: &Port) -> Option<Wait> {
        if port.options.stacked {
            return self.wait_of(self.lowers.beneath(port).next()?);
        }
        self.workers.as_ref().filter(|_| !port.is_gone())?;
        let busy = self.waiting[usize::from(port.options.index)].busy_from;
        Some(match self.wait_asked(port) {
            Wait::Auto if busy.is_some() => Wait::BusyPoll,
            Wait::Auto => Wait::Poll,
            fixed => fixed,
        })
    }

    fn busy_from(&self, port: &Port, hold_down: u32) -> Option<u32> {
        let mut workers = self.workers.iter();
        let has_sockets = workers.any(|it| it.has_sockets(port.options.index));
        self.wait_of(port).filter(|_| has_sockets)?;
        match (self.wait_asked(port), port.dispatch) {
            (Wait::BusyPoll, _) => Some(0),
            (Wait::Auto, _) if hold_down == 0 => None,
            (Wait::Auto, Dispatch::User { select, .. }) => match select {
                Selector::FromQueue(first) => Some(first.into()),
                _ => Some(0),
            },
            (Wait::Auto, Dispatch::AfterFirst) => Some(0),
            _ => None,
        }
    }

    /// By queue, the CPU that should take its interrupt, if that is for twinpath to say.
    fn interrupt_cpus(&self, port: &Port, busy_from: Option<u32>) -> Vec<Option<usize>> {
        let worker = |queue| self.layout.cpu_of(port.options.index, queue);
        match (self.steered_cpus(port), busy_from) {
            (Some(cpus), None | Some(1..)) => cpus,
            (_, Some(first)) => (0..port.queues)
                .map(|queue| (queue >= first).then(|| worker(queue)))
                .collect(),
            (None, None) => Vec::new(),
        }
    }

    /// Follows the sockets and the dispatch. What cannot be set costs only time, and is logged.
    pub(super) fn follow_waiting(&mut self) {
        for port in self.ports.iter().chain(&self.lowers.ports) {
            let at = usize::from(port.options.index);
            let busy_from = self.busy_from(port, self.waiting[at].hold_down);
            let cpus = self.interrupt_cpus(port, busy_from);
            let (asked, name) = (self.wait_asked(port), &port.name);
            let Some(link) = self.routing.links().get(port.ifindex) else {
                continue;
            };
            let waiting = &mut self.waiting[at];
            if std::mem::replace(&mut waiting.busy_from, busy_from) != busy_from {
                if busy_from.is_none() {
                    waiting.deferral = Settings::default();
                } else if let Err(error) = waiting.defer_interrupts(link) {
                    warn!("{name}: busy polling will not keep interrupts off: {error:#}");
                }
                if let Some(workers) = self.workers.as_ref().filter(|_| asked == Wait::Auto) {
                    let busy = |queue| busy_from.is_some_and(|first| queue >= first);
                    let wait = |queue| if busy(queue) { BusyPoll } else { Poll };
                    match (workers.set_wait(port.options.index, wait), busy_from) {
                        (Err(error), _) => warn!("{name}: {error:#}"),
                        (Ok(()), Some(_)) => info!("{name}: under this load its workers busy-poll"),
                        (Ok(()), None) => info!("{name}: its workers wait in `poll` again"),
                    }
                }
            }
            if waiting.cpus != cpus {
                if cpus.is_empty() || cpus.contains(&None) {
                    waiting.interrupts = Settings::default();
                }
                waiting.cpus = cpus;
                if waiting.cpus.iter().any(Option::is_some) {
                    if let Err(error) = waiting.move_interrupts(link) {
                        warn!("{name}: its interrupts stay where they are: {error:#}");
                    }
                }
            }
        }
    }

    /// For once a second. Some kernels give a socket its NAPI id with the first packet.
    pub(super) fn tend_waiting(&mut self) {
        for port in self.ports.iter().chain(&self.lowers.ports) {
            let at = usize::from(port.options.index);
            let hold_down = hold_down_after(self.waiting[at].hold_down, self.user_pps(port));
            let pays = hold_down > 0 && port.zero_copy == Some(true) && self.has_napi_id(port);
            self.waiting[at].hold_down = if pays { hold_down } else { 0 };

            let (name, inert) = (&port.name, port.has_program() && self.is_inert(port));
            let waiting = &mut self.waiting[at];
            match (std::mem::replace(&mut waiting.inert, inert), inert) {
                (false, true) => warn!(
                    "{name}: busy polling is inert, and the workers only spin, while the driver \
                     gives its sockets no NAPI id"
                ),
                (true, false) if waiting.busy_from.is_some() => {
                    info!("{name}: its sockets have a NAPI id now, so busy polling works");
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_busy_polls_under_load_and_through_a_lull() {
        let rates = [
            199_000, 200_000, 50_000, 0, 0, 0, 0, 60_000, 0, 0, 0, 0, 0, 199_000,
        ];
        let busy = rates.iter().scan(0, |hold_down, &pps| {
            *hold_down = hold_down_after(*hold_down, pps);
            Some(if *hold_down > 0 { 'B' } else { '-' })
        });
        assert_eq!(busy.collect::<String>(), "-BBBBBBBBBBB--");
    }
}
