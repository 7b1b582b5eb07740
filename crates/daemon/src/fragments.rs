//! Holds the fragments that come before their first, which has the ports: RFC 4787, REQ-14.
//!
//! The engines hand each over before any function has seen it. Once the first has passed, or has
//! been waited for in vain, a thread does with it what a worker would. All of this is bounded and
//! apart from the engines, so a flood of fragments costs only other early ones.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, poll};
use tracing::debug;
use twinpath_datapath::early::{EarlyFragments, SLOTS};
use twinpath_datapath::kernel::Reinjector;
use twinpath_datapath::user::{Buffer, Chain, CpuSlot};
use twinpath_datapath::{Dataplane, Punt, Verdict, now_ns, seconds};
use twinpath_host::{PacketSocket, Tap};

const PATIENCE: Duration = Duration::from_secs(2);
/// Between two looks for the first fragments.
const PAUSE: Duration = Duration::from_millis(1);
/// For this long after the process has died, the engines hand over what nobody takes.
const LEASE_SECONDS: u32 = 2;
const RENEWAL_MS: u16 = 500;
const HEADROOM: usize = 256;

pub(crate) struct Inlet {
    /// Its early fragments are to be held. If not, some may be left from when they were.
    pub holds: bool,
    pub chain: Chain,
    pub ifindex: u32,
    /// It runs generic XDP.
    pub generic: bool,
}

/// By the ports' numbers.
pub(crate) type Inlets = BTreeMap<u16, Inlet>;

/// The thread, which ends when this is dropped.
pub(crate) struct Holder {
    inlets: Arc<Mutex<Inlets>>,
    doorbell: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl Holder {
    /// Nothing else may be using the CPU slot of `worker`. No port's fragments are held yet.
    pub fn start(dataplane: &Dataplane, ring: EarlyFragments, worker: usize) -> Result<Self> {
        Tap::check()?;
        let inlets = Arc::<Mutex<Inlets>>::default();
        let thread = Thread {
            ring,
            inlets: inlets.clone(),
            held: VecDeque::new(),
            outlet: Outlet {
                cpu_slot: CpuSlot::new(dataplane, worker),
                socket: PacketSocket::open()?,
                taps: BTreeMap::new(),
                trailer: [&[0], &dataplane.reinject_mark()[..]].concat(),
            },
        };
        let (doorbell, rung) = UnixStream::pair()?;
        let builder = thread::Builder::new().name("fragments".into());
        Ok(Self {
            thread: Some(builder.spawn(move || thread.run(rung))?),
            inlets,
            doorbell,
        })
    }

    /// The old chains have run for the last time when this returns.
    pub fn set(&self, inlets: Inlets) {
        *self.inlets.lock().expect("the thread runs") = inlets;
        let _ = (&self.doorbell).write(&[0]);
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let _ = self.doorbell.shutdown(std::net::Shutdown::Both);
        self.thread.take().map(JoinHandle::join);
    }
}

struct Thread {
    ring: EarlyFragments,
    inlets: Arc<Mutex<Inlets>>,
    /// Each with its deadline, from the oldest.
    held: VecDeque<(Punt, Instant)>,
    outlet: Outlet,
}

impl Thread {
    fn run(mut self, mut doorbell: UnixStream) {
        loop {
            let busy = self.serve(false);
            if busy {
                thread::sleep(PAUSE);
            }
            let fds = [doorbell.as_fd(), self.ring.as_fd()];
            let mut fds = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let polled = poll(&mut fds, if busy { 0 } else { RENEWAL_MS });
            let was_rung = polled.is_ok() && fds[0].any() == Some(true);
            if was_rung && matches!(doorbell.read(&mut [0; 64]), Ok(0)) {
                self.serve(true);
                return;
            }
        }
    }

    /// Lets go of those whose first has passed, and of those that are too old or too many. True if
    /// there were any to look at.
    fn serve(&mut self, is_last: bool) -> bool {
        let inlets = self.inlets.lock().expect("nothing panics with it");
        let (now, second) = (Instant::now(), seconds(now_ns()));
        let end = if is_last { 0 } else { second + LEASE_SECONDS };
        for (&port, inlet) in inlets.iter() {
            self.ring.lease(port, if inlet.holds { end } else { 0 });
        }
        (self.outlet.taps).retain(|ifindex, _| inlets.values().any(|it| it.ifindex == *ifindex));
        let new = std::iter::from_fn(|| self.ring.pop()).take(SLOTS as usize);
        self.held.extend(new.map(|it| (it, now + PATIENCE)));
        let mut left = self.held.len();
        let busy = left > 0;
        self.held.retain(|(fragment, deadline)| {
            let is_due = is_last || left > SLOTS as usize || *deadline <= now;
            left -= 1;
            if !is_due && !self.ring.first_has_passed(fragment, second) {
                return true;
            }
            let inlet = inlets.get(&fragment.port);
            if let Some(Err(error)) = inlet.map(|it| self.outlet.release(it, &fragment.packet)) {
                debug!("cannot send a fragment that was held: {error:#}");
            }
            false
        });
        busy
    }
}

struct Outlet {
    cpu_slot: CpuSlot,
    socket: PacketSocket,
    /// By the index of a port, from when a fragment has needed one.
    taps: BTreeMap<u32, (Tap, Reinjector)>,
    /// What a frame must end with to pass generic XDP untouched.
    trailer: Vec<u8>,
}

impl Outlet {
    fn release(&mut self, inlet: &Inlet, frame: &[u8]) -> Result<()> {
        let mut memory = [&[0; HEADROOM], frame].concat();
        let buffer = Buffer {
            frame: HEADROOM..memory.len(),
            memory: &mut memory,
            missing: 0,
            now_ns: now_ns(),
        };
        let outcome = self.cpu_slot.run(&inlet.chain, [buffer]).next();
        let outcome = outcome.expect("one for each buffer");
        let frame = &memory[outcome.frame];
        match outcome.verdict {
            Verdict::Drop => Ok(()),
            Verdict::Bounce => Ok(self.socket.send(inlet.ifindex, frame)?),
            Verdict::Redirect => Ok(self.socket.send(outcome.out_ifindex, frame)?),
            Verdict::Linux => self.reinject(inlet, frame),
        }
    }

    fn reinject(&mut self, inlet: &Inlet, frame: &[u8]) -> Result<()> {
        let (tap, _) = match self.taps.entry(inlet.ifindex) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let tap = Tap::new()?;
                let reinjector = Reinjector::attach(tap.ifindex(), inlet.ifindex)?;
                place.insert((tap, reinjector))
            }
        };
        let written = tap.write(frame, if inlet.generic { &self.trailer } else { &[] });
        // Somebody may have deleted the device, or set it down.
        Ok(written.inspect_err(|_| drop(self.taps.remove(&inlet.ifindex)))?)
    }
}
