//! All that uses the instance meanwhile, each in a thread.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use etherparse::PacketBuilder;
use nix::errno::Errno;

use super::MAX_SESSIONS;
use super::subscribers::Subscribers;
use crate::fixture::*;

/// The table's size in SYNs each second, though they would keep their places for 30.
const FLOOD_STEP: Duration = Duration::from_millis(5);
const SYNS_A_STEP: u64 = MAX_SESSIONS / 200;
const CONNECTIONS: usize = 200;

/// Does one thing over and over.
pub trait Actor: Send + 'static {
    /// Between the beginnings of two steps.
    const PACE: Duration;
    fn step(&mut self) -> Result<()>;
    /// Checks what is left to check, and tells what it did.
    fn finish(self, steps: u64) -> Result<String>;
}

#[derive(Default)]
pub struct Load {
    stop: Arc<AtomicBool>,
    syns: Arc<AtomicU64>,
    threads: Vec<(&'static str, JoinHandle<Result<String>>)>,
}

impl Load {
    pub fn start(net: &Network) -> Result<Self> {
        let mut load = Self::default();
        load.add("established", Established::open(net)?);
        load.add("new", Newcomers(net.client.clone(), Duration::ZERO));
        load.add("PFCP", Subscribers::associate(net)?);
        let flood = Flood {
            port: net.client_link.port()?,
            macs: [net.client_link.mac(), net.in0.mac()],
            service: SERVICES[0].parse()?,
            blocked: net.udp(&format!("203.0.113.10:{BLOCKED_PORT}"))?,
            sent: load.syns.clone(),
        };
        load.add("blocked", flood);
        Ok(load)
    }

    pub fn add<A: Actor>(&mut self, name: &'static str, mut actor: A) {
        let stop = self.stop.clone();
        let thread = thread::spawn(move || {
            let mut steps = 0;
            while !stop.load(Relaxed) {
                let began = Instant::now();
                actor.step().with_context(|| format!("in step {steps}"))?;
                steps += 1;
                thread::sleep(A::PACE.saturating_sub(began.elapsed()));
            }
            ensure!(steps > 0, "it never ran");
            actor.finish(steps)
        });
        self.threads.push((name, thread));
    }

    pub fn syns(&self) -> u64 {
        self.syns.load(Relaxed)
    }

    pub fn has_failed(&self) -> bool {
        self.threads.iter().any(|(_, thread)| thread.is_finished())
    }

    /// What each did, by its name.
    pub fn finish(mut self) -> Result<Vec<(&'static str, String)>> {
        self.stop.store(true, Relaxed);
        let ends = self.threads.drain(..).map(|(name, thread)| {
            let said = thread.join().expect("an actor panicked");
            Ok((name, said.with_context(|| format!("{name:?} failed"))?))
        });
        ends.collect()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
    }
}

/// Connections from before the flood, each with its backend. Half are silent until the end.
struct Established(Vec<(Tcp, u8)>);

impl Established {
    fn open(net: &Network) -> Result<Self> {
        let open = |service: &&str| {
            let mut tcp = net.tcp(service)?;
            tcp.backend().map(|backend| (tcp, backend))
        };
        let all = SERVICES.iter().cycle().take(CONNECTIONS).map(open);
        all.collect::<Result<_>>().map(Self)
    }

    fn check(&mut self, at: usize) -> Result<()> {
        let (tcp, backend) = &mut self.0[at];
        ensure!(tcp.exchange(8000, 8000)? == *backend, "a connection moved");
        Ok(())
    }
}

impl Actor for Established {
    const PACE: Duration = Duration::from_millis(5);

    fn step(&mut self) -> Result<()> {
        self.check(fastrand::usize(..CONNECTIONS / 2))
    }

    fn finish(mut self, steps: u64) -> Result<String> {
        (0..CONNECTIONS).try_for_each(|at| self.check(at))?;
        Ok(format!(
            "all {CONNECTIONS} connections lived, through {steps} exchanges; half were idle"
        ))
    }
}

/// Short connections, and the longest that one took.
struct Newcomers(twinpath_lab::Namespace, Duration);

impl Actor for Newcomers {
    const PACE: Duration = Duration::from_millis(10);

    fn step(&mut self) -> Result<()> {
        let began = Instant::now();
        Tcp::connect(&self.0, SERVICES[fastrand::usize(..2)])?.exchange(300, 3000)?;
        self.1 = self.1.max(began.elapsed());
        Ok(())
    }

    fn finish(self, steps: u64) -> Result<String> {
        let slowest = self.1.as_millis();
        Ok(format!(
            "all {steps} connections succeeded, the slowest in {slowest} ms"
        ))
    }
}

/// False if the cable is full, which counts that.
pub fn try_send(port: &twinpath_lab::PacketPort, frame: &[u8]) -> Result<bool> {
    let errno = |error: &anyhow::Error| error.downcast_ref::<std::io::Error>()?.raw_os_error();
    match port.send(frame) {
        Err(error) if errno(&error) == Some(Errno::ENOBUFS as i32) => Ok(false),
        sent => sent.map(|()| true),
    }
}

/// SYNs from all over 100.64.0.0/10, and among them datagrams for the firewall to drop.
struct Flood {
    port: twinpath_lab::PacketPort,
    macs: [twinpath_lab::Mac; 2],
    service: SocketAddrV4,
    blocked: Udp,
    sent: Arc<AtomicU64>,
}

impl Actor for Flood {
    const PACE: Duration = FLOOD_STEP;

    fn step(&mut self) -> Result<()> {
        for _ in 0..SYNS_A_STEP {
            let source = Ipv4Addr::from_bits(0x6440_0000 | fastrand::u32(..1 << 22));
            let mut frame = Vec::new();
            PacketBuilder::ethernet2(self.macs[0], self.macs[1])
                .ipv4(source.octets(), self.service.ip().octets(), 64)
                .tcp(
                    fastrand::u16(1024..),
                    self.service.port(),
                    fastrand::u32(..),
                    1024,
                )
                .syn()
                .write(&mut frame, &[])?;
            if !try_send(&self.port, &frame)? {
                break;
            }
            self.sent.fetch_add(1, Relaxed);
        }
        self.blocked.send(b"blocked")
    }

    fn finish(self, steps: u64) -> Result<String> {
        Ok(format!(
            "{steps} datagrams were sent for the firewall to drop"
        ))
    }
}
