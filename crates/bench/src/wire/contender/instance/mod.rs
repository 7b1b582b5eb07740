//! `twinpath run`, as its users start it.
//!
//! An instance keeps traffic flowing by whatever means it has: Linux forwards what the fast path
//! cannot, and XDP stands in for a worker that falls behind. A figure must not profit by either, so
//! its status is read around every trial.

mod config;

use anyhow::{Result, ensure};
pub use twinpath_cli::bench::Mode;
use twinpath_core::config::{Placement, Wait};
use twinpath_core::status::{InterfaceStatus, Status};

use super::{Running, Site, skip};
use crate::harness::instance::Instance;
use crate::wire::tuning::driver_of;
use crate::wire::{Fate, Steering, Workload, network};

/// A real link has some traffic of its own, such as LLDP.
const STRAY_FRAMES: u64 = 100;

struct Twinpath {
    instance: Instance,
    mode: Mode,
    /// Whether some of its traffic is meant for Linux.
    has_local_traffic: bool,
    description: String,
}

pub fn start(workload: &Workload, mode: Mode, site: &Site) -> Result<Box<dyn Running>> {
    workload.check()?;
    if mode.wait() == Wait::BusyPoll && site.ports.iter().any(|it| driver_of(it) == "veth") {
        return Err(skip("a veth cannot be busy-polled"));
    }
    network::route(site)?;
    let folder = Instance::folder("bench")?;
    config::write_rules(workload, folder.path())?;
    let (command, config) = (
        site.command(crate::harness::program()?)?,
        config::text(workload, mode, site),
    );
    let instance = Instance::start(command, "bench", folder, &config, site.interrupt)?;
    let status = instance.control.counters()?;
    let twinpath = Twinpath {
        instance,
        mode,
        has_local_traffic: workload.streams().iter().any(|it| it.fate == Fate::Local),
        description: describe(&status.interfaces[0]),
    };
    twinpath.judge(&status)?;
    if let Workload::Local(Steering::Queues | Steering::Flows) = workload {
        let reason = &status.interfaces[0].placed.reason;
        if !reason.contains("the NIC steers") || reason.contains("not steered") {
            return Err(skip(reason.split_once("; ").map_or(&reason[..], |it| it.1)));
        }
    }
    Ok(Box::new(twinpath))
}

fn describe(port: &InterfaceStatus) -> String {
    let (active, xdp, sockets) = (&port.placed.active, &port.xdp, &port.sockets);
    match &port.wait {
        Some(wait) => format!("{active}, {xdp} XDP, {sockets}, {wait}"),
        None => format!("{active}, {xdp} XDP"),
    }
}

impl Twinpath {
    /// The packets so far that took the mode's own path. It fails if the instance is in another
    /// mode, or leaves its work to Linux.
    fn judge(&self, status: &Status) -> Result<u64> {
        for port in &status.interfaces {
            check_mode(self.mode, port)?;
        }
        let events = |wanted: fn(&str) -> bool| -> u64 {
            let events = status.details.events.iter();
            let events = events.filter(|(name, _)| name.rsplit('.').next().is_some_and(wanted));
            events.map(|(_, count)| count).sum()
        };
        let (kernel, user) = (status.engines.kernel.verdicts, status.engines.user.verdicts);
        let all = kernel.packets + user.packets;
        let mut slow = events(|name| name.starts_with("slow_"));
        if !self.has_local_traffic {
            slow = slow.max(kernel.passed + user.passed);
        }
        ensure!(
            slow <= STRAY_FRAMES + all / 1000,
            "{slow} of {all} packets went to Linux, and not by the fast path"
        );
        Ok(match self.mode.placement() {
            Placement::Kernel => kernel.packets,
            Placement::User => user.packets,
            _ => all.saturating_sub(events(|name| name == "taken_over")),
        })
    }
}

fn check_mode(mode: Mode, port: &InterfaceStatus) -> Result<()> {
    let packets = port.engines.kernel.verdicts.packets + port.engines.user.verdicts.packets;
    // Older kernels tell only with the first packet.
    if port.busy_poll_inert && packets > 0 {
        return Err(skip("the driver cannot be busy-polled"));
    }
    let waits_as_asked = match (mode, &port.wait) {
        (Mode::Xdp, wait) => wait.is_none(),
        (_, Some(wait)) => mode.wait() == Wait::Auto || *wait == mode.wait().to_string(),
        (_, None) => false,
    };
    ensure!(
        port.placed.active == mode.placement().to_string() && waits_as_asked,
        "it runs as `{}`, which is not {}: {}",
        describe(port),
        mode.word(),
        port.placed.reason
    );
    Ok(())
}

impl Running for Twinpath {
    fn mode(&self) -> String {
        self.description.clone()
    }

    fn handled(&mut self) -> Result<Option<u64>> {
        let status = self.instance.control.counters();
        let status = status.map_err(|error| self.instance.explain(error))?;
        self.judge(&status).map(Some)
    }
}

impl Drop for Twinpath {
    fn drop(&mut self) {
        // Only an instance that ends by itself undoes what it has changed on a NIC.
        let _ = self.instance.stop();
    }
}
