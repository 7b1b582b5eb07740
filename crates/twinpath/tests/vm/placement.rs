//! Chains move, and workers stop, while the NICs' own rings carry traffic.
//!
//! An instance is dear to start on an emulated CPU, so each test puts one through all of it.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::ensure;
use twinpath_lab::{Signal, require_nics, scaled};

use crate::fixture::*;

/// Their backend is on the host. That of [`SERVICES`] is beyond it.
const LOCAL_SERVICES: [&str; 2] = ["203.0.113.11:80", "[2001:db8::11]:80"];
/// From `user`, these take each ordered pair of placements once.
const MOVES: [&str; 12] = [
    "kernel", "hybrid", "split", "kernel", "split", "hybrid", "kernel", "user", "hybrid", "user",
    "split", "user",
];
/// A socket's fill ring and a NIC's ring together hold 2304.
const MORE_THAN_THE_RINGS: u64 = 2600;

#[test]
fn workers_that_sleep() -> Result<()> {
    require_nics!();
    lose_nothing("poll")
}

#[test]
fn workers_that_spin() -> Result<()> {
    require_nics!();
    lose_nothing("spin")
}

#[test]
fn workers_that_busy_poll() -> Result<()> {
    require_nics!();
    lose_nothing("busy-poll")
}

fn lose_nothing(wait: &str) -> Result<()> {
    let net = Network::new()?;
    let _local_servers = move_a_backend_to_the_host(&net)?;
    let mut config = Config::balancer("user").backends(&[0]);
    config.dataplane = format!("wait = {wait:?}\nsockets = \"open\"\n");
    for (address, backends) in LOCAL_SERVICES.iter().zip(BACKENDS) {
        config.tables += &service(address, &[backends[1]]);
    }
    let mut twinpath = Instance::start(&net.host, &config)?;
    for port in twinpath.status()?.interfaces {
        assert_ne!(port.sockets, "closed");
    }
    for backends in BACKENDS {
        net.udp(backends[0])?.echo(16)?;
    }

    through_every_move(&net, &twinpath, usize::from(wait == "poll"))?;
    while_the_process_is_stopped(&net, &mut twinpath)?;
    on_every_queue(&net, &twinpath)?;
    let mut details = twinpath.status()?.details;
    details
        .drops
        .retain(|name, _| !name.starts_with("firewall."));
    assert_eq!((details.drops, details.lost), Default::default());
    Ok(())
}

fn move_a_backend_to_the_host(net: &Network) -> Result<Servers> {
    let loopback = net.host.link("lo")?;
    for (prefix, (length, alone)) in BACK.iter().zip([(24, 32), (64, 128)]) {
        (net.server_link).delete_address(&format!("{prefix}3/{length}"))?;
        loopback.add_address(&format!("{prefix}3/{alone}"))?;
    }
    // The servers also bind the other backend's addresses.
    net.host.set_sysctl("net.ipv4.ip_nonlocal_bind", "1")?;
    net.host.set_sysctl("net.ipv6.ip_nonlocal_bind", "1")?;
    Servers::start(&net.host)
}

/// The packets that the kernel engine and the user engine have forwarded.
fn forwarded(twinpath: &Instance) -> Result<[u64; 2]> {
    let engines = twinpath.status()?.engines;
    Ok([engines.kernel, engines.user].map(|engine| engine.verdicts.forwarded))
}

/// Traffic passes through in one IP version, and is local in the other.
fn through_every_move(net: &Network, twinpath: &Instance, family: usize) -> Result<()> {
    let services = [SERVICES[family], LOCAL_SERVICES[1 - family]];
    let traffic = Steady::start(&net.client, &services)?;
    let mut moves = MOVES.iter();
    let moved = moves.try_for_each(|&placement| {
        let said = twinpath.place(placement)?;
        ensure!(said.contains(&format!("active {placement}")), "{said}");
        let before = forwarded(twinpath)?;
        // The kernel engine may work in any placement, for a worker that was kept waiting.
        let due = [
            matches!(placement, "kernel" | "split"),
            placement != "kernel",
        ];
        eventually(&format!("`{placement}` carries traffic"), || {
            traffic.advance()?;
            let now = forwarded(twinpath)?;
            ensure!(due[1] || now[1] == before[1], "workers ran under `kernel`");
            Ok((0..2).all(|engine| !due[engine] || now[engine] > before[engine]))
        })?;
        if placement == "hybrid" {
            let dropped = || anyhow::Ok(twinpath.status()?.engines.kernel.verdicts.dropped);
            let due = dropped()? + 5;
            net.send_blocked(5)?;
            eventually("XDP has dropped", || Ok(dropped()? == due))?;
        }
        Ok(())
    });
    traffic.finish().and(moved)
}

/// What is in the rings when the workers stop waits there, and all else goes through XDP.
fn while_the_process_is_stopped(net: &Network, twinpath: &mut Instance) -> Result<()> {
    let mut flow = Numbered::new(net.udp(SERVICES[0])?)?;
    let before = forwarded(twinpath)?;
    twinpath.process.signal(Signal::SIGSTOP)?;
    let carried = eventually(
        "the kernel engine has carried more than the rings hold",
        || {
            (0..10).try_for_each(|_| flow.burst())?;
            Ok(flow.answered() > MORE_THAN_THE_RINGS)
        },
    )
    .and_then(|()| ping(&net.client, HOST[0]));
    twinpath.process.signal(Signal::SIGCONT)?;
    carried?;

    eventually("what waited has come too", || flow.collect())?;
    let after = forwarded(twinpath)?;
    ensure!(after[0] - before[0] > 2 * MORE_THAN_THE_RINGS, "{after:?}");
    ensure!(twinpath.count("in0.takeovers")? > 0, "no takeover counted");
    eventually("the workers have both ways back", || {
        let before = forwarded(twinpath)?;
        flow.burst()?;
        eventually("a burst has returned", || flow.collect())?;
        Ok(forwarded(twinpath)? == [before[0], before[1] + 2 * Numbered::BURST])
    })
}

/// RSS spreads these flows, so a queue without a working socket would leave its share to XDP.
fn on_every_queue(net: &Network, twinpath: &Instance) -> Result<()> {
    for _ in 0..16 {
        let udp = net.udp(SERVICES[0])?;
        eventually("the workers carry a flow", || {
            let before = forwarded(twinpath)?;
            udp.echo(1400)?;
            Ok(forwarded(twinpath)? == [before[0], before[1] + 2])
        })?;
    }
    Ok(())
}

/// Datagrams whose echoes may be late, but may not be lost or repeated.
struct Numbered {
    udp: Udp,
    sent: u64,
    due: BTreeSet<u64>,
}

impl Numbered {
    const BURST: u64 = 32;

    fn new(udp: Udp) -> Result<Self> {
        udp.echo(16)?;
        (udp.0).set_read_timeout(Some(scaled(Duration::from_millis(20))))?;
        Ok(Self {
            udp,
            sent: 0,
            due: BTreeSet::new(),
        })
    }

    fn answered(&self) -> u64 {
        self.sent - self.due.len() as u64
    }

    /// Sends some more, and waits for the last of them, or for silence.
    fn burst(&mut self) -> Result<()> {
        for number in self.sent..self.sent + Self::BURST {
            self.udp.send(&number.to_be_bytes())?;
            self.due.insert(number);
        }
        self.sent += Self::BURST;
        while self.due.contains(&(self.sent - 1)) && self.receive()? {}
        Ok(())
    }

    /// Takes in the echoes that come. True if none is missing.
    fn collect(&mut self) -> Result<bool> {
        while !self.due.is_empty() && self.receive()? {}
        Ok(self.due.is_empty())
    }

    fn receive(&mut self) -> Result<bool> {
        let mut reply = [0; 9];
        if self.udp.0.recv(&mut reply).is_err() {
            return Ok(false);
        }
        let [number @ .., _] = reply;
        let number = u64::from_be_bytes(number);
        ensure!(self.due.remove(&number), "{number} came twice");
        Ok(true)
    }
}
