//! What can be started on the ports under test.

mod bare;
mod host;
mod instance;
mod linux;
pub mod peer;
mod testpmd;
mod tool;
mod upf_sockets;
mod xdp_bench;
mod xdp_filter;
mod xsk;

use std::env;
use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use twinpath_core::config::Placement;
use twinpath_datapath::bench::wire::Attached;
use twinpath_datapath::kernel::{QUEUE_FRAMES, XdpMode};
use twinpath_lab::{Link, Mac, Namespace};

pub use self::host::Application;
pub(super) use self::host::MEMCACHED;
pub use self::instance::Mode;
pub use self::testpmd::Dpdk;
pub use self::upf_sockets::Behind;
pub use self::xsk::{Sockets, Waiting};
use super::testbed::Layout;
use super::{Directions, Steering, Workload};
use crate::harness::cpu::cpu_set;
pub use crate::harness::cpu::pin;
use crate::harness::interrupt::Interrupt;
pub use crate::harness::skip;

/// A contender, as data that another machine can be sent and can trust.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Setup {
    /// The shortest XDP program that does the task.
    BareXdp(Task),
    /// One thread on `twinpath-xsk`.
    Xsk(Task, Waiting, Sockets),
    /// `dpdk-testpmd` on one core.
    Testpmd(Task, Dpdk, Sockets),
    /// `xdp-bench`.
    XdpBench(Task),
    /// An application, on Linux alone or behind `twinpath run`.
    Host(Application, Option<(Mode, Steering)>),
    /// `twinpath run`.
    Twinpath(Workload, Mode),
    /// `xdp-filter`.
    XdpFilter(Workload),
    /// Linux's forwarding, with nftables for all but [`Workload::Router`].
    Linux(Workload),
    /// Likewise, with a balancer's sessions in a flowtable.
    Flowtable(Workload),
    /// The UPF's function on a UDP socket and a tun device.
    UpfSockets(Directions, Behind),
}

/// The least that can be done with packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    Rxdrop,
    /// Send, unasked.
    Txpush,
    /// Swap the Ethernet addresses, and send back.
    L2fwd,
}

impl Setup {
    /// Returns once it handles packets. The calling thread is in the ports' namespace meanwhile.
    pub(super) fn start(&self, site: &Site) -> Result<Box<dyn Running>> {
        site.namespace().run(|| match self {
            Self::BareXdp(task) => bare::start(*task, site),
            Self::Xsk(task, wait, sockets) => xsk::start(*task, (*wait).into(), sockets, site),
            Self::Testpmd(task, dpdk, sockets) => testpmd::start(*task, *dpdk, sockets, site),
            Self::XdpBench(task) => xdp_bench::start(*task, site),
            Self::Host(application, front) => host::start(*application, *front, site),
            Self::Twinpath(workload, mode) => instance::start(workload, *mode, site),
            Self::XdpFilter(workload) => xdp_filter::start(workload, site),
            Self::Linux(workload) => linux::start(workload, false, site),
            Self::Flowtable(workload) => linux::start(workload, true, site),
            Self::UpfSockets(directions, behind) => upf_sockets::start(*directions, *behind, site),
        })
    }

    /// Whether it changes the network stack. Its ports are then in a namespace that goes with the
    /// turn; the others may find them in the machine's own.
    pub fn needs_namespace(&self) -> bool {
        match self {
            Self::BareXdp(_) | Self::Xsk(..) | Self::Testpmd(..) | Self::XdpBench(_) => false,
            Self::Twinpath(..) | Self::Host(..) => true,
            Self::XdpFilter(_) | Self::Linux(_) | Self::Flowtable(_) | Self::UpfSockets(..) => true,
        }
    }

    /// The packets that can wait in a socket's ring, if it receives by one.
    pub(super) fn ring(&self) -> Option<u32> {
        match self {
            _ if self.sends() => None,
            Self::Xsk(.., sockets) | Self::Testpmd(.., sockets) => Some(sockets.ring),
            Self::Twinpath(_, mode) | Self::Host(_, Some((mode, _))) => {
                (mode.placement() != Placement::Kernel).then_some(QUEUE_FRAMES)
            }
            _ => None,
        }
    }

    /// Whether it makes traffic of its own, which is then what is counted.
    pub(super) fn sends(&self) -> bool {
        matches!(
            self,
            Self::Xsk(Task::Txpush, ..) | Self::Testpmd(Task::Txpush, ..)
        )
    }

    /// Whether the tester talks to it through Linux, and so needs a namespace too.
    pub(super) fn has_clients(&self) -> bool {
        matches!(self, Self::Host(Application::Memcached, _))
    }

    /// Whether it has the NIC steer, and so places the interrupts itself.
    pub(super) fn steers(&self) -> bool {
        matches!(self, Self::Host(_, Some((_, steering))) if *steering != Steering::Off)
    }

    /// Whether it runs on [`Site::spare`], and not on the ports.
    pub(super) fn uses_spare(&self) -> bool {
        matches!(self, Self::Testpmd(_, Dpdk::Native, _))
    }
}

/// A contender at work. Dropping it stops it.
pub trait Running {
    /// How it runs, such as `native XDP`.
    fn mode(&self) -> String;

    /// The packets that it has done its work on so far, for traffic of which none comes back.
    /// `None` stands for all that the ports' driver has taken in, which is right for whatever runs
    /// to completion in the kernel. It is asked before each trial, and fails if the contender has.
    fn handled(&mut self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// The Ethernet addresses that it is reached at, if those are not the ports' own.
    fn macs(&self) -> Option<Vec<Mac>> {
        None
    }

    /// What a reader of its figures must know.
    fn notes(&self) -> Vec<String> {
        Vec::new()
    }
}

pub struct Site<'a> {
    /// The ports under test, which are up. Their driver has been put on its cores.
    pub ports: &'a [Link],
    /// For each, the Ethernet address at the other end of its cable. Nothing there answers ARP.
    pub peers: &'a [Mac],
    /// The PCI address of a device for DPDK's own driver, if the user has one.
    pub spare: Option<&'a str>,
    /// Where its threads and processes belong.
    pub cpus: &'a [usize],
    pub layout: &'a Layout,
    /// For waiting in a way that Ctrl-C ends.
    pub interrupt: &'a Interrupt,
}

impl Site<'_> {
    /// The ports' namespace.
    pub fn namespace(&self) -> &Namespace {
        self.ports[0].namespace()
    }

    /// A command that runs in that namespace and on the contender's CPUs, and that the terminal's
    /// Ctrl-C does not reach.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = self.namespace().command(program);
        twinpath_linux::process::start_on(&mut command, cpu_set(self.cpus)?);
        command.stdin(Stdio::null()).process_group(0);
        Ok(command)
    }
}

/// Finds a peer's program, or skips it with the name of its Debian package.
pub fn installed(program: &str, package: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut places = env::split_paths(&path).map(|folder| folder.join(program));
    let found = places.find(|place| place.is_file());
    found.ok_or_else(|| {
        skip(format!(
            "{program} is not installed; Debian has it in {package}"
        ))
    })
}

/// Attaches `program` in the driver if that can be done. Also gives the mode, in words.
pub fn attach(program: &impl AsFd, port: &Link) -> Result<(Attached, &'static str)> {
    let attach = |mode| {
        let attach = || Attached::new(program, port.index(), mode);
        port.namespace().run(attach)
    };
    (attach(XdpMode::Native).map(|link| (link, "native XDP")))
        .or_else(|_| attach(XdpMode::Generic).map(|link| (link, "generic XDP")))
        .with_context(|| format!("{} may have an XDP program already", port.name()))
}
