//! The device under test: its ports, its cores, and the contender that has its turn.

use anyhow::{Context, Result, ensure};
use procfs::FromRead;
use procfs::net::InterfaceDeviceStatus;
use serde::{Deserialize, Serialize};
use twinpath_lab::{Link, Mac, Namespace};

use super::contender::{Running, Setup, Site, skip};
use super::testbed::{Layout, Ports, Spread};
use super::tuning::{Tuning, driver_of, flow_table};
use crate::harness::cpu::{self, Meter, Times};
use crate::harness::interrupt::Interrupt;

/// What the tester can ask of a device, here or on another machine. Dropping it ends the turn.
pub(super) trait Device {
    fn start(&mut self, turn: &Turn, interrupt: &Interrupt) -> Result<Started>;
    fn times(&mut self) -> Result<Times>;
    /// See [`Running::handled`].
    fn handled(&mut self) -> Result<u64>;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Turn {
    pub setup: Setup,
    pub layout: Layout,
    /// The tester's ports.
    pub peers: Vec<Mac>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Started {
    pub macs: Vec<Mac>,
    pub mode: String,
    pub notes: Vec<String>,
}

/// A device on this machine.
pub(super) struct Local {
    ports: Ports,
    /// Whether the ports' namespace is ours, and goes with the turn.
    private: bool,
    beside_generator: bool,
    active: Option<Active>,
}

/// The fields are dropped in this order.
struct Active {
    running: Box<dyn Running>,
    tuning: Tuning,
    meter: Meter,
    ports: Vec<Link>,
    _loan: Option<Loan>,
}

/// Ports that were moved to a namespace of their own. Dropping it brings them home.
pub(super) struct Loan {
    pub moved: Vec<Link>,
    home: Namespace,
}

impl Local {
    pub fn private(ports: Ports) -> Self {
        Self {
            private: true,
            ..Self::borrowed(ports, true)
        }
    }

    pub fn borrowed(ports: Ports, beside_generator: bool) -> Self {
        Self {
            ports,
            private: false,
            beside_generator,
            active: None,
        }
    }

    pub fn stop(&mut self) {
        self.active = None;
    }

    fn active(&mut self) -> Result<&mut Active> {
        self.active.as_mut().context("no contender runs")
    }

    /// The workers' CPUs and the driver's. The generator's is the last to be taken.
    fn cores(&self, layout: &Layout, notes: &mut Vec<String>) -> Result<[Vec<usize>; 2]> {
        let mut cpus = cpu::available()?;
        cpus.rotate_left(1);
        let needed = layout.cores * (1 + usize::from(layout.driver_apart));
        if needed > cpus.len() {
            let found = cpus.len();
            return Err(skip(format!("it needs {needed} CPUs, and has {found}")));
        }
        if needed == cpus.len() && self.beside_generator {
            notes.push("shares a core with the generator, whose time counts as its own".into());
        }
        let (workers, driver) = (..layout.cores, needed - layout.cores..needed);
        Ok([cpus[workers].to_vec(), cpus[driver].to_vec()])
    }
}

impl Device for Local {
    fn start(&mut self, turn: &Turn, interrupt: &Interrupt) -> Result<Started> {
        self.stop();
        let Turn { setup, layout, .. } = turn;
        ensure!(
            (1..=2).contains(&layout.cables)
                && turn.peers.len() == layout.cables
                && (1..=1024).contains(&layout.cores)
                && layout.moderation_us <= 10_000,
            "the layout is out of range: {layout:?}"
        );
        let mut notes = Vec::new();
        let [workers, driver] = self.cores(layout, &mut notes)?;
        let flow_table = match layout.spread {
            Spread::Rss => None,
            Spread::Rps => Some(0),
            Spread::Rfs => Some(flow_table()?),
        };
        let mut ports = self.ports.first(layout.cables)?;
        let loan = (setup.needs_namespace() && !self.private).then(|| Loan::new(&ports));
        let loan = loan.transpose()?;
        if let Some(loan) = &loan {
            ports.clone_from(&loan.moved);
        }

        let mut tuning = Tuning::default();
        let nics = || ports.iter().filter(|port| driver_of(port) != "veth");
        for port in &ports {
            port.wait_for_carrier()?;
            tuning.thread_veth(port, &driver, layout.moderation_us)?;
        }
        for port in nics().filter(|_| layout.busy_poll) {
            tuning.defer_interrupts(port, 200)?;
        }
        let running = setup.start(&Site {
            ports: &ports,
            peers: &turn.peers,
            spare: self.ports.spare.as_deref(),
            cpus: &workers,
            layout,
            interrupt,
        })?;
        // Attaching a program resets many NICs, and gives them new interrupts.
        for (at, port) in nics().enumerate() {
            let mut cpus = driver.clone();
            cpus.rotate_left(at % driver.len());
            port.wait_for_carrier()?;
            if !setup.steers() {
                tuning.pin_interrupts(port, &cpus)?;
            }
        }
        if let Some(size) = flow_table {
            (ports.iter()).try_for_each(|port| tuning.spread(port, &driver, size))?;
        }

        notes.append(&mut tuning.notes);
        notes.extend(running.notes());
        let started = Started {
            macs: (running.macs()).unwrap_or_else(|| ports.iter().map(Link::mac).collect()),
            mode: running.mode(),
            notes,
        };
        let mut cpus = [workers, driver].concat();
        cpus.sort_unstable();
        cpus.dedup();
        self.active = Some(Active {
            running,
            tuning,
            meter: Meter::new(cpus),
            ports,
            _loan: loan,
        });
        Ok(started)
    }

    fn times(&mut self) -> Result<Times> {
        let active = self.active()?;
        active.meter.read(active.tuning.driver_ns())
    }

    fn handled(&mut self) -> Result<u64> {
        let active = self.active()?;
        match active.running.handled()? {
            Some(count) => Ok(count),
            None => active.ports.iter().map(received).sum(),
        }
    }
}

/// The packets that a port's driver has taken in.
fn received(port: &Link) -> Result<u64> {
    let read = || InterfaceDeviceStatus::from_file("/proc/thread-self/net/dev");
    let InterfaceDeviceStatus(devices) = port.namespace().run(read)?;
    let packets = devices.get(port.name()).map(|it| it.recv_packets);
    packets.with_context(|| format!("{} is gone", port.name()))
}

impl Loan {
    pub fn new(ports: &[Link]) -> Result<Self> {
        for port in ports {
            if !port.is_spare()? {
                return Err(skip(format!(
                    "it moves {} to a namespace, which would lose its addresses or what is on it",
                    port.name()
                )));
            }
        }
        let away = Namespace::without_ipv6()?;
        let mut loan = Self {
            moved: Vec::new(),
            home: ports[0].namespace().clone(),
        };
        for port in ports {
            loan.moved.push(port.move_to(&away)?);
        }
        Ok(loan)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        for port in &self.moved {
            let _ = port.move_to(&self.home).map(|it| it.wait_for_carrier());
        }
    }
}
