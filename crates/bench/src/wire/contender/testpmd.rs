//! DPDK's testpmd, set up as the guide to its AF_XDP driver advises.

use std::fs;

use anyhow::{Context, Result};
use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use serde::{Deserialize, Serialize};
use twinpath_xsk::Interface;

use super::peer::Peer;
use super::{Running, Site, Sockets, Task, installed, skip};

/// The size of the rings of DPDK's AF_XDP driver, whatever it is told.
const XSK_RING: u32 = 2048;

/// How DPDK reaches the port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Dpdk {
    /// Over AF_XDP, watching the rings.
    Spin,
    /// Over AF_XDP, with preferred busy polling.
    BusyPoll,
    /// With its own driver, on [`Site::spare`].
    Native,
}

struct Testpmd {
    peer: Peer,
    mode: String,
    notes: Vec<String>,
}

pub fn start(task: Task, dpdk: Dpdk, sockets: &Sockets, site: &Site) -> Result<Box<dyn Running>> {
    sockets.check()?;
    let Sockets { batch, ring, .. } = *sockets;
    let program = installed("dpdk-testpmd", "dpdk-dev")?;
    let name = site.ports[0].name();
    let mut notes = Vec::new();
    let (driver, queues, device) = if dpdk == Dpdk::Native {
        let spare = site.spare.ok_or_else(|| skip("it needs --dpdk-device"))?;
        ("its own driver", 1, format!("-a {spare}"))
    } else {
        if name.contains([',', '=', '[', ']']) {
            return Err(skip("DPDK cannot be told this port's name"));
        }
        if ring != XSK_RING || !sockets.need_wakeup {
            notes.push(format!("always has need_wakeup, and rings of {XSK_RING}"));
        }
        let queues = Interface::by_name(name)?.rx_queues();
        let budget = if dpdk == Dpdk::BusyPoll { batch } else { 0 };
        let device = format!("iface={name},queue_count={queues},busy_budget={budget}");
        let device = format!("--no-pci --vdev net_af_xdp0,{device}");
        ("af_xdp", queues, device)
    };

    let buffers = 4 * queues * ring.max(XSK_RING);
    let megabytes = 64 + buffers / 256;
    let (pages, memory) = match sockets.huge_pages && huge_megabytes() >= megabytes {
        true => ("huge pages", "--in-memory"),
        false => ("normal pages", "--no-huge --no-shconf"),
    };
    let forwarding = match task {
        Task::Rxdrop => "rxonly",
        Task::Txpush => "txonly",
        Task::L2fwd => "macswap",
    };
    let cpu = site.cpus[0];
    let peer = site.peers[0].map(|octet| format!("{octet:02x}")).join(":");
    // The first lcore only waits for commands. The kernel allows no space in a port's name.
    let args = format!(
        "--lcores 0@{cpu},1@{cpu} {memory} -m {megabytes} --no-telemetry {device} -- \
         --interactive --auto-start --forward-mode={forwarding} --port-topology=loop \
         --burst={batch} --rxq={queues} --txq={queues} --rxd={ring} --txd={ring} \
         --total-num-mbufs={buffers} --mbcache=512 --txpkts=60 --eth-peer=0,{peer}"
    );
    let was_promiscuous = getifaddrs()?
        .any(|it| it.interface_name == name && it.flags.contains(InterfaceFlags::IFF_PROMISC));
    let mut peer = Peer::spawn(site, &program, &args.split(' ').collect::<Vec<_>>())?;
    let started = peer.expect("packet forwarding - ports=", Some(site.interrupt))?;
    if started.starts_with('0') {
        let package = "for AF_XDP, Debian has it in librte-net-af-xdp";
        return Err(skip(format!("DPDK has no driver for the port; {package}")));
    }
    // It has made the port promiscuous, and would leave it so.
    if dpdk != Dpdk::Native && !was_promiscuous {
        peer.say("set promisc all off")?;
    }
    let mut testpmd = Testpmd {
        peer,
        mode: format!("{driver}, {pages}"),
        notes,
    };
    testpmd.handled()?;
    Ok(Box::new(testpmd))
}

fn huge_megabytes() -> u32 {
    let free = |megabytes: u32| {
        let size = megabytes << 10;
        let path = format!("/sys/kernel/mm/hugepages/hugepages-{size}kB/free_hugepages");
        Some(megabytes * fs::read_to_string(path).ok()?.trim().parse::<u32>().ok()?)
    };
    [2, 1024].into_iter().filter_map(free).sum()
}

impl Running for Testpmd {
    fn mode(&self) -> String {
        self.mode.clone()
    }

    fn handled(&mut self) -> Result<Option<u64>> {
        self.peer.say("show port stats 0")?;
        let line = self.peer.expect("RX-packets:", None)?;
        let count = line.split(' ').next().and_then(|count| count.parse().ok());
        count.context("cannot understand its statistics").map(Some)
    }

    fn notes(&self) -> Vec<String> {
        self.notes.clone()
    }
}
