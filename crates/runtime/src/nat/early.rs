//! Holds the fragments that come in before their first, which has the ports: RFC 4787, REQ-14.
//!
//! NAT hands over a copy of each. Once the first has passed, a thread runs the copy through NAT and
//! the functions after it, and has Linux route it. All of this is bounded and apart from the
//! engines, so a flood of fragments costs only other early ones.

use std::collections::VecDeque;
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
use twinpath_datapath::user::{Buffer, Chain, Lane};
use twinpath_datapath::{Dataplane, PortOptions, Punt, Punts, Table, Verdict};
use twinpath_datapath::{egress, now_ns, seconds};
use twinpath_rules::nat::{EARLY_FRAGMENTS, first_has_passed};

use crate::config::{Interface, UPF};
use crate::functions::{Functions, Kind};

const PATIENCE: Duration = Duration::from_secs(2);
/// Between two looks for the first fragments.
const PAUSE: Duration = Duration::from_millis(1);
const HEADROOM: usize = 256;
const ETHERNET: [u8; 14] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x08, 0x00];

/// The thread, which ends when this is dropped.
pub(crate) struct EarlyFragments {
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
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
            held: VecDeque::new(),
        };
        let (stop, stopped) = UnixStream::pair()?;
        let thread = thread::Builder::new().name("nat-fragments".into());
        let thread = Some(thread.spawn(move || holder.run(&stopped))?);
        Ok(Some(Self { stop, thread }))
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
        if let Err(error) = self.socket.send_to(packet, &to.into()) {
            debug!("cannot send a fragment that NAT has held: {error}");
        }
    }
}
