//! The UPF's thread. It sleeps until a datagram, a punted packet or a timer is due.

use std::iter;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use etherparse::{IpNumber, IpSlice, icmpv4, icmpv6};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use twinpath_datapath::now_ns;

use super::Node;
use super::kept::Keeper;
use super::sockets::Sockets;
use crate::config;

/// Taken from one source before the others have their turn.
const BATCH: usize = 64;
const MAX_DATAGRAM_BYTES: usize = 1 << 16;

pub(super) struct State {
    pub node: Node,
    pub sockets: Sockets,
    pub settings: config::Upf,
    /// There if a successor could restore the node.
    pub keeper: Option<Keeper>,
}

pub(super) struct Shared {
    state: Mutex<State>,
    /// Held while waiting for `state`. A mutex alone is not fair: under load the thread would take
    /// it again before a waiter has woken.
    next_in_line: Mutex<()>,
    bell: EventFd,
    stopping: AtomicBool,
}

impl Shared {
    pub fn turn(&self) -> MutexGuard<'_, State> {
        let _place = self.next_in_line.lock();
        self.state.lock().expect("the UPF's thread has panicked")
    }

    /// Has the thread do a round, and look at its timers again.
    pub fn wake(&self) {
        // It fails only when it has been rung already.
        let _ = self.bell.write(1);
    }
}

pub(super) struct Thread {
    shared: Arc<Shared>,
    handle: Option<JoinHandle<Result<()>>>,
}

#[derive(Clone, Copy)]
enum Source {
    N4(usize),
    N3(usize),
    Tun,
    /// Every round ends with the punted packets.
    Punts,
    Bell,
}

impl Thread {
    /// One that has yet to [`start`](Self::start).
    pub fn new(state: State) -> Result<Self> {
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            next_in_line: Mutex::new(()),
            bell: EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?,
            stopping: AtomicBool::new(false),
        });
        let handle = None;
        Ok(Self { shared, handle })
    }

    pub fn start(&mut self) -> Result<()> {
        let (state, bell) = (self.shared.turn(), &self.shared.bell);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let mut sources = Vec::new();
        for (source, fd) in state.sources().chain([(Source::Bell, bell.as_fd())]) {
            epoll.add(
                fd,
                EpollEvent::new(EpollFlags::EPOLLIN, sources.len() as u64),
            )?;
            sources.push(source);
        }
        let theirs = self.shared.clone();
        let thread = thread::Builder::new().name("upf".into());
        self.handle = Some(thread.spawn(move || serve(&theirs, &epoll, &sources))?);
        Ok(())
    }

    pub fn turn(&self) -> MutexGuard<'_, State> {
        self.shared.turn()
    }

    pub fn shared(&self) -> Arc<Shared> {
        self.shared.clone()
    }

    /// Fails if the thread has ended.
    pub fn check(&mut self) -> Result<()> {
        match self
            .handle
            .take_if(|it| it.is_finished())
            .map(JoinHandle::join)
        {
            None => Ok(()),
            Some(Ok(outcome)) => outcome.context("the UPF cannot go on"),
            Some(Err(_)) => bail!("the UPF's thread has panicked"),
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::Release);
        self.shared.wake();
        self.handle.take().map(JoinHandle::join);
    }
}

fn serve(shared: &Shared, epoll: &Epoll, sources: &[Source]) -> Result<()> {
    let mut events = vec![EpollEvent::empty(); sources.len()];
    let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
    let mut rest = Some(Duration::ZERO);
    while !shared.stopping.load(Ordering::Acquire) {
        let ms =
            rest.map(|rest| u16::try_from(rest.as_micros().div_ceil(1000)).unwrap_or(u16::MAX));
        let ready = match epoll.wait(&mut events, EpollTimeout::from(ms)) {
            Err(Errno::EINTR) => 0,
            ready => ready.context("cannot wait for packets")?,
        };
        let mut state = shared.turn();
        for event in &events[..ready] {
            match sources[event.data() as usize] {
                Source::N4(at) => state.take_pfcp(at, &mut buffer),
                Source::N3(at) => state.take_gtpu(at, &mut buffer),
                // Level-triggered, a dead device would keep the thread awake for ever.
                Source::Tun if event.events().contains(EpollFlags::EPOLLERR) => {
                    bail!("its TUN device has been deleted")
                }
                Source::Tun => state.take_plain(&mut buffer),
                Source::Punts => {}
                Source::Bell => drop(shared.bell.read()),
            }
        }
        rest = state.finish_round();
    }
    Ok(())
}

impl State {
    fn sources(&self) -> impl Iterator<Item = (Source, BorrowedFd<'_>)> {
        let Sockets { n4, outlet } = &self.sockets;
        let n4 = (0..)
            .zip(n4)
            .map(|(at, it)| (Source::N4(at), it.socket.as_fd()));
        let n3 = (0..)
            .zip(&outlet.n3)
            .map(|(at, it)| (Source::N3(at), it.socket.as_fd()));
        let punts = self.node.plane().doorbell().map(|fd| (Source::Punts, fd));
        let tun = iter::once((Source::Tun, outlet.tun.as_fd()));
        n4.chain(n3).chain(tun).chain(punts)
    }

    fn take_pfcp(&mut self, at: usize, buffer: &mut [u8]) {
        let (bound, now) = (&self.sockets.n4[at], Instant::now());
        for _ in 0..BATCH {
            let Ok((length, from)) = bound.socket.recv_from(buffer) else {
                break;
            };
            self.node
                .receive(from, bound.address, &buffer[..length], now);
            (self.keeper.iter_mut()).for_each(|keeper| keeper.note(&mut self.node));
        }
        super::guard_smfs(&mut self.node);
    }

    fn take_gtpu(&mut self, at: usize, buffer: &mut [u8]) {
        let (plane, outlet) = (self.node.plane_mut(), &mut self.sockets.outlet);
        let local = outlet.n3[at].address;
        for _ in 0..BATCH {
            let Ok((length, from)) = outlet.n3[at].socket.recv_from(buffer) else {
                break;
            };
            plane.receive(now_ns(), local, from, &buffer[..length], outlet);
        }
    }

    fn take_plain(&mut self, buffer: &mut [u8]) {
        let (plane, outlet) = (self.node.plane_mut(), &mut self.sockets.outlet);
        for _ in 0..BATCH {
            let Ok(length) = outlet.tun.read(buffer) else {
                break;
            };
            let packet = &buffer[..length];
            if let Some(source) = source_unless_redirect(packet) {
                // One subscriber reaches another only within their network.
                let network = self.settings.network_of_subscriber(source);
                plane.receive_plain(now_ns(), network, packet, outlet);
            }
        }
    }

    /// Does what the round has made due, and returns how long the thread may sleep.
    fn finish_round(&mut self) -> Option<Duration> {
        let (node, now) = (&mut self.node, Instant::now());
        if node.deadline().is_some_and(|due| due <= now) {
            node.tick(now);
        }
        let mut rest = node.plane_mut().poll(now_ns(), &mut self.sockets.outlet);
        while let Some(event) = node.plane_mut().next_event() {
            node.event(event, now);
            // The node may have given the data path more to do.
            rest = Some(Duration::ZERO);
        }
        self.keeper.iter_mut().for_each(|keeper| keeper.note(node));
        for datagram in node.outgoing() {
            self.sockets.send_pfcp(&datagram);
        }
        if self.keeper.as_mut().is_some_and(|it| it.compact(node)) {
            rest = Some(Duration::ZERO);
        }
        let timer = node
            .deadline()
            .map(|due| due.saturating_duration_since(now));
        rest.into_iter().chain(timer).min()
    }
}

/// Linux sends a redirect when it forwards a subscriber's packet out of the interface that the
/// tunnel came in by. A subscriber has no other first hop to choose.
fn source_unless_redirect(packet: &[u8]) -> Option<IpAddr> {
    let ip = IpSlice::from_slice(packet).ok()?;
    let payload = ip.payload();
    let kind = payload.payload.first().filter(|_| !payload.fragmented);
    match (payload.ip_number, kind) {
        (IpNumber::ICMP, Some(&icmpv4::TYPE_REDIRECT)) => None,
        (IpNumber::IPV6_ICMP, Some(&icmpv6::TYPE_REDIRECT_MESSAGE)) => None,
        _ => Some(ip.source_addr()),
    }
}
