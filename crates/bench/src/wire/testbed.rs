//! Where the cables are.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Result, ensure};
use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};
use twinpath_lab::{Link, Namespace, Veth};

use super::contender::skip;
use super::device::{Device, Local};
use super::experiment::Contender;
use super::remote::Server;
use super::tuning::driver_of;
use crate::harness::cpu;
use crate::results::Machine;

/// What a contender is given. For a fair comparison, all of a point have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// 1 or 2.
    pub cables: usize,
    /// The queues of each veth that is made. A NIC keeps those that it has.
    pub queues: u32,
    /// The device's cores. The queues of all ports are dealt out to them in turn.
    pub cores: usize,
    /// Whether the driver gets as many cores again, and leaves the others to the workers.
    pub driver_apart: bool,
    /// How long a veth gathers packets between two polls, as a NIC does between interrupts.
    pub moderation_us: u32,
    /// Whether a NIC's interrupts are deferred, as preferred busy polling needs.
    pub busy_poll: bool,
    /// Which core Linux handles a flow on.
    pub spread: Spread,
}

/// The ways in which Linux spreads what it receives over cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Spread {
    /// A flow stays on the core of its queue.
    Rss,
    /// It moves to the core that its hash picks.
    Rps,
    /// It moves to the core of its application.
    Rfs,
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            cables: 1,
            queues: 1,
            cores: 1,
            driver_apart: false,
            moderation_us: 50,
            busy_poll: false,
            spread: Spread::Rss,
        }
    }
}

/// Interfaces that the user has named.
#[derive(Clone, Debug)]
pub struct Ports {
    pub(super) links: Vec<Link>,
    pub(super) spare: Option<String>,
}

impl Ports {
    /// Finds them. Unless `forced`, one that carries a default route is refused.
    pub fn named(names: &[String], forced: bool) -> Result<Self> {
        ensure!((1..=2).contains(&names.len()), "name one port or two");
        ensure!(names.first() != names.get(1), "a port is named twice");
        let namespace = Namespace::of_this_thread()?;
        let find = |name: &String| {
            twinpath_xsk::Interface::by_name(name)?;
            let port = namespace.link(name)?;
            let name = name.escape_debug();
            ensure!(
                forced || !port.carries_default_route()?,
                "{name} carries the default route, and a benchmark would cut this machine off\n\
                 help: name a spare port, or give --force"
            );
            ensure!(port.mac() != [0; 6], "{name} is no Ethernet port");
            let mut own = getifaddrs()?.filter(|it| it.interface_name == port.name());
            ensure!(
                own.any(|it| it.flags.contains(InterfaceFlags::IFF_UP)),
                "{name} is down\nhelp: run `ip link set {name} up`"
            );
            Ok(port)
        };
        names.iter().map(find).collect::<Result<_>>().map(Self::new)
    }

    fn new(links: Vec<Link>) -> Self {
        Self { links, spare: None }
    }

    /// Adds the device with this PCI address, for DPDK's own driver.
    pub fn with_spare(self, spare: Option<String>, forced: bool) -> Result<Self> {
        let Some(address) = &spare else {
            return Ok(self);
        };
        let folder = Path::new("/sys/bus/pci/devices").join(address);
        ensure!(
            address.contains(':') && !address.contains('/') && folder.is_dir(),
            "there is no PCI device {address:?}\nhelp: write it as `lspci -D` does"
        );
        // DPDK shares some devices with Linux, and then takes their traffic.
        for port in fs::read_dir(folder.join("net")).into_iter().flatten() {
            Self::named(&[port?.file_name().to_string_lossy().into()], forced)?;
        }
        Ok(Self { spare, ..self })
    }

    /// The one that has this address.
    pub(super) fn owner_of(&self, address: IpAddr) -> Result<Option<&Link>> {
        let mut all = getifaddrs()?;
        Ok(all.find_map(|it| {
            let own = it.address?;
            let v4 = own.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
            let own = v4.or(own.as_sockaddr_in6().map(|v6| v6.ip().into()))?;
            let mut links = self.links.iter();
            links.find(|port| own == address && port.name() == it.interface_name)
        }))
    }

    pub(super) fn machine(&self) -> Result<Machine> {
        let names = self.links.iter().map(|port| port.name().to_owned());
        machine(driver_of(&self.links[0]), names.collect())
    }

    pub(super) fn first(&self, count: usize) -> Result<Vec<Link>> {
        let ports = self.links.get(..count);
        Ok(ports.ok_or_else(|| skip("it needs two cables"))?.to_vec())
    }
}

/// The tester's ports and the device's, with cables between them.
pub enum Testbed {
    /// Veths between two namespaces, all made anew for each turn.
    Veths,
    /// Ports of this machine. The first of each are cabled together, and so are the second.
    Cabled {
        /// The generator's.
        tester: Ports,
        /// The contenders'.
        device: Ports,
    },
    /// Ports of this machine, cabled to those of one that runs `bench serve`.
    Remote {
        /// The generator's.
        tester: Ports,
        /// The other machine.
        server: Server,
    },
}

impl Testbed {
    /// The machine under test, and the generator's if that is another.
    pub(super) fn machines(&self) -> Result<(Machine, Option<Machine>)> {
        match self {
            Self::Veths => Ok((machine("veth".into(), Vec::new())?, None)),
            Self::Cabled { tester, device } => {
                let shared = |port: &Link| tester.links.iter().any(|it| it.index() == port.index());
                ensure!(
                    !device.links.iter().any(shared),
                    "a port cannot be both the generator's and under test"
                );
                Ok((device.machine()?, None))
            }
            Self::Remote { tester, server } => {
                Ok((server.machine.clone(), Some(tester.machine()?)))
            }
        }
    }

    /// The tester's ports, and the device.
    pub(super) fn open(&self, contender: &Contender) -> Result<(Vec<Link>, Box<dyn Device>)> {
        let layout = &contender.layout;
        let ends = |tester: &Ports| match contender.setup.uses_spare() {
            true => Ok(tester.links[tester.links.len() - 1..].to_vec()),
            false => tester.first(layout.cables),
        };
        match self {
            Self::Veths => {
                let (near, far) = (Namespace::without_ipv6()?, Namespace::without_ipv6()?);
                // A veth's threads are found by its name, among those of all namespaces.
                let id = fastrand::u32(..1 << 24);
                let cable = |at| {
                    let names = ["t", "d"].map(|end| format!("{end}{at}{id:06x}"));
                    let veth = Veth::new().queues(layout.queues);
                    veth.connect(&near, &names[0], &far, &names[1])
                };
                let cables: Result<Vec<_>> = (0..layout.cables).map(cable).collect();
                let (tester, device) = cables?.into_iter().unzip();
                Ok((tester, Box::new(Local::private(Ports::new(device)))))
            }
            Self::Cabled { tester, device } => Ok((
                ends(tester)?,
                Box::new(Local::borrowed(device.clone(), true)),
            )),
            Self::Remote { tester, server } => Ok((ends(tester)?, server.device())),
        }
    }
}

pub(super) fn require_root() -> Result<()> {
    ensure!(
        geteuid().is_root(),
        "the benchmark needs root, to make network namespaces and to load XDP programs\n\
         help: run it with sudo; it touches no interface that you do not name"
    );
    Ok(())
}

fn machine(driver: String, ports: Vec<String>) -> Result<Machine> {
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    Ok(Machine {
        cpu: crate::results::cpu_model()?,
        cpus: cpu::available()?.len(),
        kernel: kernel.trim().into(),
        driver,
        ports,
    })
}
