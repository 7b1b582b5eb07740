//! Which CPU serves which queue, and how large the frames are.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use twinpath_core::config::{self, Wait};
use twinpath_datapath::rust::handover_room;
use twinpath_host::{Link, cpus};
use twinpath_xsk::{Interface, UmemOptions};

/// An Ethernet header and two VLAN tags.
const LINK_HEADER: u32 = 22;
const LARGEST_FRAME: u32 = 4096;
/// For interfaces that a reload adds, and that want other CPUs. Each takes room in every table
/// that counts by CPU slot.
const SPARE_WORKERS: usize = 8;

/// A worker keeps its CPU for the life of an instance, and the frames can grow.
pub(crate) struct Layout {
    /// The CPU of each worker. One that gets no queue is never started.
    pub cpus: Vec<usize>,
    /// How many workers there can ever be.
    pub cpu_slots: usize,
    pub(super) ports: BTreeMap<u16, PortLayout>,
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
    /// `devices` is by interface: the first that is to have its sockets, if that exists.
    pub fn new(interfaces: &[config::Interface], devices: &[Option<Link>]) -> Result<Self> {
        let mut layout = Self {
            cpus: Vec::new(),
            cpu_slots: usize::MAX,
            ports: BTreeMap::new(),
            umem: UmemOptions::new(),
        };
        for (port, (settings, device)) in (0..).zip(interfaces.iter().zip(devices)) {
            let device = device.as_ref();
            layout.plan(port, settings, device)?;
            if let Some(Ok(interface)) = device.map(|it| Interface::by_name(&it.name)) {
                layout.suit(&interface);
            }
        }
        let (taken, all) = (layout.cpus.len(), libbpf_rs::num_possible_cpus()?);
        layout.cpu_slots = (taken + SPARE_WORKERS).min(all).max(taken);
        Ok(layout)
    }

    /// Gives a port its workers, for the next time that sockets open.
    pub fn plan(
        &mut self,
        port: u16,
        settings: &config::Interface,
        device: Option<&Link>,
    ) -> Result<()> {
        let name = &settings.name;
        let cpus = match settings.cpus.as_slice() {
            [] => near(device)?,
            chosen => usable(chosen).with_context(|| format!("in `cpus` of {name}"))?,
        };
        let new = cpus.iter().filter(|cpu| !self.cpus.contains(cpu)).count();
        let spare = self.cpu_slots - self.cpus.len();
        ensure!(
            settings.cpus.is_empty() || new <= spare,
            "the `cpus` of {name} need {new} more workers, and the instance has room for {spare}\n\
             help: restart it"
        );
        let mut workers: Vec<_> = cpus.iter().filter_map(|&it| self.worker_on(it)).collect();
        if workers.is_empty() {
            workers.extend(0..self.cpus.len());
        }
        let wait = match settings.wait {
            Wait::Auto | Wait::Poll => twinpath_xsk::Wait::Poll,
            Wait::Spin => twinpath_xsk::Wait::Spin,
            Wait::BusyPoll => twinpath_xsk::Wait::BusyPoll,
        };
        self.ports.insert(port, PortLayout { workers, wait });
        Ok(())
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

    /// Gives a lower device the workers of an interface above it.
    pub fn share(&mut self, interface: u16, lower: u16) {
        self.ports.insert(lower, self.ports[&interface].clone());
    }

    /// `None` if there is none, and no room for one.
    fn worker_on(&mut self, cpu: usize) -> Option<usize> {
        if !self.cpus.contains(&cpu) && self.cpus.len() < self.cpu_slots {
            self.cpus.push(cpu);
        }
        self.cpus.iter().position(|&known| known == cpu)
    }

    /// The CPU of a queue's worker.
    pub fn cpu_of(&self, port: u16, queue: u32) -> usize {
        self.cpus[self.ports[&port].worker_of(queue)]
    }

    /// How many CPUs the port's workers may have.
    pub fn cores(&self, port: u16) -> u32 {
        self.ports[&port].workers.len() as u32
    }

    /// The longest frame that a socket takes.
    pub fn frame_max(&self) -> u32 {
        self.umem.max_mtu() + LINK_HEADER
    }
}

/// The CPUs of the NIC's node that this process may use, the host's busiest, CPU 0, last.
fn near(device: Option<&Link>) -> Result<Vec<usize>> {
    let allowed = cpus::allowed()?;
    let mut near = device
        .and_then(|link| Interface::by_name(&link.name).ok()?.numa_node())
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
