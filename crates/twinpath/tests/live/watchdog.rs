//! The kernel engine takes the queue of a worker that has stopped.

use std::collections::BTreeSet;
use std::net::UdpSocket;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, ensure};
use nix::sys::ptrace;
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use twinpath_lab::{Signal, require_root};

use crate::fixture::*;

/// Numbered datagrams from the client through the router.
struct Stream {
    from: Udp,
    to: UdpSocket,
    sent: u32,
    arrived: BTreeSet<u32>,
}

impl Stream {
    fn new(net: &Network) -> Result<Self> {
        const TO: &str = "198.51.100.2:7";
        let to = net.servers.run(|| UdpSocket::bind(TO))?;
        setsockopt(&to, sockopt::RcvBufForce, &(32 << 20))?;
        to.set_nonblocking(true)?;
        Ok(Self {
            from: net.udp(TO)?,
            to,
            sent: 0,
            arrived: BTreeSet::new(),
        })
    }

    fn send(&mut self) -> Result<()> {
        self.sent += 1;
        self.from.send(&self.sent.to_be_bytes())
    }

    fn has(&mut self, number: u32) -> bool {
        let mut bytes = [0; 4];
        while self.to.recv(&mut bytes).is_ok() {
            assert!(self.arrived.insert(u32::from_be_bytes(bytes)), "twice");
        }
        self.arrived.contains(&number)
    }

    /// Waits for the last one sent, and gives how many before it are missing.
    fn held_up(&mut self) -> Result<usize> {
        eventually("the last datagram arrives", || Ok(self.has(self.sent)))?;
        Ok(self.sent as usize - self.arrived.len())
    }

    fn completes(&mut self) -> Result<()> {
        eventually("all arrive", || Ok(self.held_up()? == 0))
    }
}

fn start(placement: &'static str) -> Result<(Network, Instance, Stream)> {
    let net = Network::new()?;
    let twinpath = Instance::start(
        &net.host,
        &Config::chain(placement, &["firewall", "router"]),
    )?;
    net.warm()?;
    let mut stream = Stream::new(&net)?;
    twinpath.carries("user", || stream.send().and_then(|()| stream.completes()))?;
    Ok((net, twinpath, stream))
}

fn threads(twinpath: &Instance) -> Result<Vec<(Pid, String)>> {
    let folder = fs::read_dir(format!("/proc/{}/task", twinpath.process.id()))?;
    let each = folder.flatten().filter_map(|task| {
        let id = Pid::from_raw(task.file_name().to_str()?.parse().ok()?);
        Some((id, fs::read_to_string(task.path().join("stat")).ok()?))
    });
    Ok(each.collect())
}

fn pause(twinpath: &mut Instance) -> Result<()> {
    twinpath.process.signal(Signal::SIGSTOP)?;
    eventually("every thread has stopped", || {
        Ok(threads(twinpath)?
            .iter()
            .all(|(_, stat)| stat.contains(") T ")))
    })
}

/// A slow machine only spaces the datagrams further, so that fewer of them wait.
#[test]
fn a_stopped_process_holds_up_50_ms_of_packets_at_most() -> Result<()> {
    require_root!();
    for placement in ["user", "hybrid", "split"] {
        let (net, mut twinpath, mut stream) = start(placement)?;
        pause(&mut twinpath)?;
        for _ in 0..30 {
            stream.send()?;
            thread::sleep(Duration::from_millis(5));
        }
        let held_up = stream.held_up()?;
        assert!((1..=10).contains(&held_up), "{placement}: {held_up}");
        net.tcp(BACKENDS[0][0])?.exchange(20_000, 20_000)?;
        ping(&net.client, HOST[0])?;

        twinpath.process.signal(Signal::SIGCONT)?;
        stream.completes()?;
        twinpath.wait_for_log("in0: the workers have their queues back")?;
        assert!(twinpath.count("in0.taken_over")? >= 20);
        twinpath.carries("user", || stream.send().and_then(|()| stream.completes()))?;
    }
    Ok(())
}

#[test]
fn a_burst_is_taken_over_before_the_ring_is_full() -> Result<()> {
    require_root!();
    let (_net, mut twinpath, mut stream) = start("user")?;
    pause(&mut twinpath)?;
    for _ in 0..5000 {
        stream.send()?;
    }
    ensure!(
        stream.held_up()? <= 1024,
        "the ring was more than half full"
    );
    twinpath.process.signal(Signal::SIGCONT)?;
    stream.completes()?;
    assert_eq!(twinpath.status()?.details.lost, Default::default());
    Ok(())
}

#[test]
fn a_worker_without_its_cpu_is_reported_and_not_waited_for() -> Result<()> {
    require_root!();
    let (_net, twinpath, mut stream) = start("user")?;
    let mut all = threads(&twinpath)?.into_iter();
    let (worker, _) = (all.find(|(_, stat)| stat.contains("(worker-"))).context("no worker")?;
    ptrace::seize(worker, ptrace::Options::empty())?;
    ptrace::interrupt(worker)?;
    waitpid(worker, Some(WaitPidFlag::__WALL))?;
    let stalled = (|| {
        eventually("status tells", || {
            stream.send()?;
            Ok(twinpath.status()?.placed.reason.contains("XDP has queue 0"))
        })?;
        // Its ring has packets that met no firewall, so it must not be told to skip that.
        let said = twinpath.place("hybrid")?;
        ensure!(
            said.contains("active kernel: in0: a worker does not answer"),
            "{said}"
        );
        stream.send()?;
        stream.held_up()
    })();
    ptrace::detach(worker, None)?;
    assert!(stalled? > 0);
    stream.completes()?;
    eventually("the move ends", || {
        Ok(twinpath.status()?.placed.active == "hybrid")
    })?;
    twinpath.carries("user", || stream.send().and_then(|()| stream.completes()))
}
