//! Holds the fragments that come in before their first, which has the ports: RFC 4787, REQ-14.
//!
//! NAT hands over a copy of each. Once the first has passed, a thread runs the copy through NAT and
//! the functions after it, and has Linux route it. Where the host has rules, it arrives at its port
//! for that, as they must see it and conntrack waits for it. All of this is bounded and apart from the
//! engines, so a flood of fragments costs only other early ones.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Domain, Protocol, Socket, Type};
use tracing::debug;
use twinpath_datapath::kernel::Reinjector;
use twinpath_datapath::user::{Buffer, Chain, Lane};
use twinpath_datapath::{Dataplane, PortOptions, Punt, Punts, Table, Verdict};
use twinpath_datapath::{egress, now_ns, seconds};
use twinpath_rules::nat::{EARLY_FRAGMENTS, first_has_passed};

use crate::config::{Interface, UPF};
use crate::functions::{Functions, Kind};
use crate::host::{Mac, Tap};

const PATIENCE: Duration = Duration::from_secs(2);
/// Between two looks for the first fragments.
const PAUSE: Duration = Duration::from_millis(1);
const HEADROOM: usize = 256;
const ETHERNET: [u8; 14] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x08, 0x00];

/// The thread, which ends when this is dropped.
pub(crate) struct EarlyFragments {
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
    /// As it was started with.
    pub filtered: Vec<Option<FilteredPort>>,
}

/// A port whose packets Linux forwards, by the host's rules.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FilteredPort {
    pub ifindex: u32,
    pub mac: Mac,
    /// It runs generic XDP.
    pub generic: bool,
}

/// What one NAT hands over.
struct Source {
    punts: Arc<Mutex<Punts>>,
    /// By port: that NAT, and what follows it. The UPF has its turn when Linux routes the fragment.
    chains: Vec<Option<Chain>>,
}

struct Holder {
    sources: Vec<Source>,
    firsts: Table,
    lane: Lane,
    socket: Socket,
    /// By port.
    filtered: Vec<Option<FilteredPort>>,
    /// Likewise, from when a fragment has needed one.
    taps: BTreeMap<u16, (Tap, Reinjector)>,
    /// What a frame must end with to pass generic XDP untouched.
    trailer: Vec<u8>,
    /// Each with its source and its deadline, from the oldest.
    held: VecDeque<(usize, Punt, Instant)>,
}

fn raw_socket() -> io::Result<Socket> {
    let raw = Some(Protocol::from(libc::IPPROTO_RAW));
    let socket = Socket::new(Domain::IPV4, Type::RAW.nonblocking(), raw)?;
    // Or netfilter would wait for the other fragments, which it never sees.
    let (fd, on): (_, libc::c_int) = (socket.as_raw_fd(), 1);
    let (value, size) = ((&raw const on).cast(), size_of_val(&on) as u32);
    // SAFETY: the kernel reads `size` bytes at `value`, which is `on`.
    let result = unsafe { libc::setsockopt(fd, libc::IPPROTO_IP, libc::IP_NODEFRAG, value, size) };
    nix::Error::result(result)?;
    Ok(socket)
}

impl EarlyFragments {
    /// `None` without a NAT. Nothing else may be using the lane of `worker`.
    pub fn start(
        dataplane: &Dataplane,
        functions: &Functions,
        interfaces: &[Interface],
        worker: usize,
        filtered: Vec<Option<FilteredPort>>,
    ) -> Result<Option<Self>> {
        let mut sources = Vec::new();
        for (name, function) in functions.iter() {
            let Kind::Nat(nat) = &function.kind else {
                continue;
            };
            let egress = egress::offline(dataplane)?;
            let chains = (0..).zip(interfaces).map(|(index, interface)| {
                let rest = interface.chain.iter().skip_while(|it| *it != name);
                let rest = Vec::from_iter(rest.take_while(|it| *it != UPF).cloned());
                let port = PortOptions {
                    index,
                    ..PortOptions::default()
                };
                let chain = || Chain::new(dataplane, port, &functions.chain(&rest), &egress);
                (!rest.is_empty()).then(chain).transpose()
            });
            sources.push(Source {
                punts: nat.tables().early_fragments.clone(),
                chains: chains.collect::<Result<_, _>>()?,
            });
        }
        if sources.is_empty() {
            return Ok(None);
        }
        let holder = Holder {
            sources,
            firsts: dataplane.first_fragments().clone(),
            lane: Lane::apart(dataplane, worker)?,
            socket: raw_socket().context("cannot open a raw socket, which takes CAP_NET_RAW")?,
            filtered: filtered.clone(),
            taps: BTreeMap::new(),
            trailer: [&[0], &dataplane.reinject_mark()[..]].concat(),
            held: VecDeque::new(),
        };
        let (stop, stopped) = UnixStream::pair()?;
        let thread = thread::Builder::new().name("nat-fragments".into());
        let thread = Some(thread.spawn(move || holder.run(&stopped))?);
        Ok(Some(Self {
            stop,
            thread,
            filtered,
        }))
    }
}

impl Drop for EarlyFragments {
    fn drop(&mut self) {
        let _ = self.stop.shutdown(std::net::Shutdown::Both);
        self.thread.take().map(JoinHandle::join);
    }
}

impl Holder {
    fn run(mut self, stopped: &UnixStream) {
        let rings = Vec::from_iter(self.sources.iter().map(|it| it.punts.clone()));
        let rings = rings.iter().map(|ring| ring.lock().expect("one reader"));
        let mut rings = Vec::from_iter(rings);
        loop {
            let deadline = Instant::now() + PATIENCE;
            let mut busy = false;
            for (source, ring) in rings.iter_mut().enumerate() {
                let punts = std::iter::from_fn(|| ring.pop()).take(EARLY_FRAGMENTS as usize);
                for punt in punts {
                    self.held.push_back((source, punt, deadline));
                    busy = true;
                }
            }
            self.release();
            let timeout = match busy || !self.held.is_empty() {
                true => {
                    thread::sleep(PAUSE);
                    PollTimeout::ZERO
                }
                false => PollTimeout::NONE,
            };
            let fds = [stopped.as_fd()].into_iter();
            let fds = fds.chain(rings.iter().map(|ring| ring.as_fd()));
            let mut fds = Vec::from_iter(fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
            if poll(&mut fds, timeout).is_ok() && fds[0].any() == Some(true) {
                return;
            }
        }
    }

    /// Sends those whose first has passed, and forgets those that are too old or too many.
    fn release(&mut self) {
        let (now, second) = (Instant::now(), seconds(now_ns()));
        for (source, punt, deadline) in std::mem::take(&mut self.held) {
            if first_has_passed(&self.firsts, &punt.packet, second) {
                self.send(source, &punt);
            } else if deadline > now {
                self.held.push_back((source, punt, deadline));
            }
        }
        let excess = self.held.len().saturating_sub(EARLY_FRAGMENTS as usize);
        self.held.drain(..excess);
    }

    fn send(&mut self, source: usize, punt: &Punt) {
        let Some(Some(chain)) = self.sources[source].chains.get(usize::from(punt.port)) else {
            return;
        };
        let mut memory = [&[0; HEADROOM][..], &ETHERNET, &punt.packet].concat();
        let buffer = Buffer {
            frame: HEADROOM..memory.len(),
            memory: &mut memory,
            missing: 0,
            now_ns: now_ns(),
        };
        // One that is untouched is the host's own, and Linux has had the original.
        let outcome = self.lane.run(chain, [buffer]).next();
        let Some(outcome) = outcome.filter(|it| it.verdict == Verdict::Bounce) else {
            return;
        };
        let packet = &memory[outcome.frame][ETHERNET.len()..];
        let Some(&[a, b, c, d]) = packet.get(16..20) else {
            return;
        };
        let to = SocketAddrV4::new(Ipv4Addr::new(a, b, c, d), 0);
        let sent = match self.filtered.get(usize::from(punt.port)) {
            Some(&Some(port)) => self.let_arrive(punt.port, port, packet),
            _ => (self.socket.send_to(packet, &to.into()).map(drop)).map_err(Into::into),
        };
        if let Err(error) = sent {
            debug!("cannot send a fragment that NAT has held: {error:#}");
        }
    }

    fn let_arrive(&mut self, number: u16, port: FilteredPort, packet: &[u8]) -> Result<()> {
        let (tap, _) = match self.taps.entry(number) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let tap = Tap::new()?;
                let reinjector = Reinjector::attach(tap.ifindex(), port.ifindex)?;
                place.insert((tap, reinjector))
            }
        };
        let frame = [&port.mac, &ETHERNET[port.mac.len()..], packet].concat();
        let written = tap.write(&frame, if port.generic { &self.trailer } else { &[] });
        // Somebody may have deleted the device, or set it down.
        Ok(written.inspect_err(|_| drop(self.taps.remove(&number)))?)
    }
}
