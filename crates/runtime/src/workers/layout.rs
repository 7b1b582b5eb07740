//! Which CPU serves which queue, and how large the frames are.

use anyhow::{Context, Result};
use twinpath_datapath::rust::handover_room;
use twinpath_xsk::{Interface, UmemOptions};

use crate::config::{self, Wait};
use crate::host::{Link, cpus};

/// An Ethernet header and two VLAN tags.
const LINK_HEADER: u32 = 22;
const LARGEST_FRAME: u32 = 4096;

/// The CPUs are fixed for the life of an instance, and the frames can grow.
pub(crate) struct Layout {
    /// The CPU of each worker. One that gets no queue is never started.
    pub cpus: Vec<usize>,
    pub(super) ports: Vec<PortLayout>,
    pub(super) umem: UmemOptions,
}

#[derive(Clone)]
pub(super) struct PortLayout {
    workers: Vec<usize>,
    pub wait: twinpath_xsk::Wait,
}

impl PortLayout {
    /// Queues of one number share a worker, so that forwarding between them stays on one core.
    pub fn worker_of(&self, queue: u32) -> usize {
        self.workers[queue as usize % self.workers.len()]
    }
}

impl Layout {
    pub fn new(interfaces: &[config::Interface], links: &[Link]) -> Result<Self> {
        let mut layout = Self {
            cpus: Vec::new(),
            ports: Vec::new(),
            umem: UmemOptions::new(),
        };
        for (settings, link) in interfaces.iter().zip(links) {
            let interface = Interface::by_name(&link.name)?;
            layout.suit(&interface);
            let cpus = match settings.cpus.as_slice() {
                [] => near(&interface)?,
                chosen => usable(chosen).with_context(|| format!("in `cpus` of {}", link.name))?,
            };
            let workers = cpus.into_iter().map(|cpu| layout.worker_on(cpu)).collect();
            let wait = match settings.wait {
                Wait::Auto | Wait::Poll => twinpath_xsk::Wait::Poll,
                Wait::Spin => twinpath_xsk::Wait::Spin,
                Wait::BusyPoll => twinpath_xsk::Wait::BusyPoll,
            };
            layout.ports.push(PortLayout { workers, wait });
        }
        Ok(layout)
    }

    fn suit(&mut self, interface: &Interface) {
        self.umem = self.umem.suit(interface);
        if interface.mtu() + handover_room() > self.umem.max_mtu() {
            self.umem = self.umem.frame_size(LARGEST_FRAME);
        }
    }

    /// Has the frames hold the interface's MTU. False, and nothing changes, if none can.
    pub fn grow_for(&mut self, interface: &Interface) -> bool {
        let fits = interface.mtu() <= self.umem.frame_size(LARGEST_FRAME).max_mtu();
        if fits {
            self.suit(interface);
        }
        fits
    }

    /// Gives a trunk the workers of an interface above it.
    pub fn share(&mut self, interface: u16, trunk: u16) {
        let (plan, at) = (
            self.ports[usize::from(interface)].clone(),
            usize::from(trunk),
        );
        self.ports
            .resize(self.ports.len().max(at + 1), plan.clone());
        self.ports[at] = plan;
    }

    fn worker_on(&mut self, cpu: usize) -> usize {
        self.cpus
            .iter()
            .position(|&known| known == cpu)
            .unwrap_or_else(|| {
                self.cpus.push(cpu);
                self.cpus.len() - 1
            })
    }

    /// The CPU of a queue's worker.
    pub fn cpu_of(&self, port: u16, queue: u32) -> usize {
        self.cpus[self.ports[usize::from(port)].worker_of(queue)]
    }

    /// How many CPUs the port's workers may have.
    pub fn cores(&self, port: u16) -> u32 {
        self.ports[usize::from(port)].workers.len() as u32
    }

    /// The longest frame that a socket takes.
    pub fn frame_max(&self) -> u32 {
        self.umem.max_mtu() + LINK_HEADER
    }
}

/// The CPUs of the NIC's node that this process may use, the host's busiest, CPU 0, last.
fn near(interface: &Interface) -> Result<Vec<usize>> {
    let allowed = cpus::allowed()?;
    let mut near = interface
        .numa_node()
        .and_then(|node| cpus::of_node(node).ok())
        .unwrap_or_default();
    near.retain(|cpu| allowed.contains(cpu));
    if near.is_empty() {
        near = allowed;
    }
    near.sort_by_key(|&cpu| cpu == 0);
    Ok(near)
}

/// Tries each, as an isolated CPU can be had although the process does not start on it.
fn usable(chosen: &[usize]) -> Result<Vec<usize>> {
    let trial = || chosen.iter().try_for_each(|&cpu| cpus::pin(cpu));
    std::thread::scope(|scope| scope.spawn(trial).join().expect("pinning does not panic"))?;
    Ok(chosen.to_vec())
}
