//! The UPF's thread. It sleeps until a datagram, a punted packet or a timer is due.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use etherparse::{IpNumber, IpSlice, icmpv4, icmpv6};
use ipnet::IpNet;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use tracing::warn;
use twinpath_datapath::now_ns;

use super::Node;
use super::sides::Sides;
use super::sockets::{MAX_DATAGRAM_BYTES, Sockets};
use super::stored::Keeper;
use crate::config;
use crate::rules::NetworkIndex;

/// Taken from one source before the others have their turn.
const BATCH: usize = 64;
/// The TUN device's token. The others' are their places among the sources.
const TUN: u64 = u64::MAX;
/// Between two warnings of PFCP from a data network.
const WARNING_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct State {
    pub node: Node,
    pub sockets: Sockets,
    pub settings: config::Upf,
    pub sides: Sides,
    /// There if a successor could restore the node.
    pub keeper: Option<Keeper>,
    pub refused: Refused,
}

/// PFCP from where no SMF is expected.
#[derive(Default)]
pub(super) struct Refused {
    pub datagrams: u64,
    warned: Option<Instant>,
}

pub(super) struct Shared {
    state: Mutex<State>,
    /// Held while waiting for `state`. A mutex alone is not fair: under load the thread would take
    /// it again before a waiter has woken.
    next_in_line: Mutex<()>,
    doorbell: EventFd,
    epoll: Epoll,
    stopping: AtomicBool,
}

impl Shared {
    pub fn turn(&self) -> MutexGuard<'_, State> {
        let _place = self.next_in_line.lock();
        self.state.lock().expect("the UPF's thread has panicked")
    }

    /// Has the thread read the TUN device of `state`, which is new.
    pub fn watch_tun(&self, state: &State) -> Result<()> {
        let event = EpollEvent::new(EpollFlags::EPOLLIN, TUN);
        Ok(self.epoll.add(&state.sockets.outlet.routes.tun, event)?)
    }

    /// Has the thread do a round, and look at its timers again.
    pub fn wake(&self) {
        // It fails only when it has been rung already.
        let _ = self.doorbell.write(1);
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
    /// Every round ends with the punted packets.
    Punts,
    Doorbell,
}

impl Thread {
    /// One that has yet to [`start`](Self::start).
    pub fn new(state: State) -> Result<Self> {
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            next_in_line: Mutex::new(()),
            doorbell: EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?,
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            stopping: AtomicBool::new(false),
        });
        shared.watch_tun(&shared.turn())?;
        let handle = None;
        Ok(Self { shared, handle })
    }

    /// Unless it runs already.
    pub fn start(&mut self) -> Result<()> {
        if self.handle.is_some() {
            return Ok(());
        }
        let (state, doorbell) = (self.shared.turn(), &self.shared.doorbell);
        let mut sources = Vec::new();
        for (source, fd) in state
            .sources()
            .chain([(Source::Doorbell, doorbell.as_fd())])
        {
            self.shared.epoll.add(
                fd,
                EpollEvent::new(EpollFlags::EPOLLIN, sources.len() as u64),
            )?;
            sources.push(source);
        }
        let theirs = self.shared.clone();
        let thread = thread::Builder::new().name("upf".into());
        self.handle = Some(thread.spawn(move || serve(&theirs, &sources))?);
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

fn serve(shared: &Shared, sources: &[Source]) -> Result<()> {
    let epoll = &shared.epoll;
    let mut events = vec![EpollEvent::empty(); sources.len() + 1];
    let mut buffer = vec![0; BATCH * MAX_DATAGRAM_BYTES];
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
            match sources.get(event.data() as usize) {
                Some(&Source::N4(at)) => state.take_pfcp(at, &mut buffer),
                Some(&Source::N3(at)) => state.take_gtpu(at, &mut buffer),
                Some(Source::Punts) => {}
                Some(Source::Doorbell) => drop(shared.doorbell.read()),
                None => state.take_plain(epoll, &mut buffer),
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
        n4.chain(n3).chain(punts)
    }

    fn take_pfcp(&mut self, at: usize, buffer: &mut [u8]) {
        let (bound, now) = (&self.sockets.n4[at], Instant::now());
        for (arrival, payload) in bound.receive(buffer) {
            let source = arrival.from.ip();
            if !self.sides.admits(arrival.ifindex, source)
                && self.sockets.outlet.is_own(source) != Some(true)
            {
                self.refused.note(source, now);
                continue;
            }
            self.node.receive(arrival.from, bound.address, payload, now);
            (self.keeper.iter_mut()).for_each(|keeper| keeper.note(&mut self.node));
        }
        super::guard_smfs(&mut self.node);
    }

    fn take_gtpu(&mut self, at: usize, buffer: &mut [u8]) {
        let (plane, outlet) = (self.node.plane_mut(), &mut self.sockets.outlet);
        let local = outlet.n3[at].address;
        for (arrival, payload) in outlet.n3[at].receive(buffer) {
            let port = self.sides.arrivals.get(&arrival.ifindex).copied();
            let port = port.filter(|&it| self.sides.ports[usize::from(it)].n3);
            plane.receive(now_ns(), (local, port), arrival.from, payload, outlet);
        }
    }

    fn take_plain(&mut self, epoll: &Epoll, buffer: &mut [u8]) {
        for _ in 0..BATCH {
            let tun = &self.sockets.outlet.routes.tun;
            let length = match tun.read(&mut buffer[..MAX_DATAGRAM_BYTES]) {
                Ok(length) => length,
                // Until it is mended, a deleted device would keep the thread awake.
                Err(error) if error.raw_os_error() == Some(libc::EBADFD) => {
                    let _ = epoll.delete(tun);
                    return;
                }
                Err(_) => return,
            };
            let packet = &buffer[..length];
            if let Some([source, destination]) = ends_unless_redirect(packet) {
                // One subscriber reaches another only within their network.
                let network = self.settings.network_of_subscriber(source);
                let network = (network.or_else(|| self.network_of_stray(source)))
                    .or_else(|| self.network_of_stray(destination));
                let outlet = &mut self.sockets.outlet;
                (self.node.plane_mut()).receive_plain(now_ns(), network, packet, outlet);
            }
        }
    }

    fn network_of_stray(&self, address: IpAddr) -> Option<NetworkIndex> {
        let prefix = IpNet::new_assert(address, if address.is_ipv4() { 32 } else { 64 });
        self.node.plane().strays().get(&prefix.trunc()).copied()
    }

    /// Before an SMF hears of its session.
    fn route_strays(&mut self) {
        let routes = &mut self.sockets.outlet.routes;
        for prefix in self.node.plane_mut().take_changed_strays() {
            let network = self.node.plane().strays().get(&prefix).copied();
            if let Err(cause) = routes.follow_stray(prefix, network) {
                routes.fail(&cause);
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
        self.route_strays();
        let node = &mut self.node;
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

impl Refused {
    fn note(&mut self, source: IpAddr, now: Instant) {
        self.datagrams += 1;
        if self.warned.is_none_or(|last| now >= last + WARNING_PAUSE) {
            self.warned = Some(now);
            warn!(
                "PFCP from {source} is refused, as it may come from a data network; if that is an \
                 SMF, list it in `pfcp_peers`, and route it by the interface that it speaks from"
            );
        }
    }
}

/// Linux sends a redirect when it forwards a subscriber's packet out of the interface that the
/// tunnel came in by. A subscriber has no other first hop to choose.
fn ends_unless_redirect(packet: &[u8]) -> Option<[IpAddr; 2]> {
    let ip = IpSlice::from_slice(packet).ok()?;
    let payload = ip.payload();
    let kind = payload.payload.first().filter(|_| !payload.fragmented);
    match (payload.ip_number, kind) {
        (IpNumber::ICMP, Some(&icmpv4::TYPE_REDIRECT)) => None,
        (IpNumber::IPV6_ICMP, Some(&icmpv6::TYPE_REDIRECT_MESSAGE)) => None,
        _ => Some([ip.source_addr(), ip.destination_addr()]),
    }
}
