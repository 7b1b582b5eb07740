//! The user engine's threads and sockets.

mod layout;
mod pool;
mod rest;
mod to_linux;
mod worker;

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::eventfd::{EfdFlags, EventFd};
use tracing::{info, warn};
use twinpath_core::status::{Counts, Frames, tally};
use twinpath_datapath::Dataplane;
use twinpath_datapath::kernel::{MAX_QUEUES, QUEUE_FRAMES};
use twinpath_datapath::user::{Chain, CpuSlot};
use twinpath_host::{self as host, Capability};
use twinpath_xsk::{Interface, Mode, Sender, SocketOptions, Statistics, Umem, Wait};

pub(crate) use self::layout::Layout;
use self::pool::Pool;
use self::to_linux::ToLinux;
use self::worker::{Queue, Worker};
use crate::ports::Port;

/// Entries of each Rx and fill ring.
const RX_RING: u32 = QUEUE_FRAMES;
const TX_RING: u32 = 1024;
/// How long a worker may take to answer before the control code goes on without it.
const PATIENCE: Duration = Duration::from_secs(2);

/// A lock's holder changes nothing in steps, so a panic there leaves nothing half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The ways out of the user engine at one port.
#[derive(Default)]
struct Outlet {
    /// One a queue. A worker with no queue here borrows another's, so each has a lock, which is
    /// taken once a batch. There are none if the device had gone or was down when the sockets opened.
    senders: Vec<Mutex<Sender>>,
    /// How many of them can send: a device may have fewer Tx queues than Rx queues.
    tx_queues: usize,
    /// To Linux. A port without sockets has none.
    tap: Option<ToLinux>,
    /// Ends each re-injected frame; empty unless XDP would see the frame again.
    trailer: Vec<u8>,
    zero_copy: bool,
    tx_ring_full: AtomicU64,
    reinject_failed: AtomicU64,
    /// The port's own, which outlives the sockets.
    no_such_tx_queue: Arc<AtomicU64>,
}

struct Shared {
    umem: Umem,
    frames: usize,
    pool: Pool,
    /// By port. The numbers between the interfaces and the lower devices have empty ones.
    outlets: Vec<Outlet>,
    /// By port.
    chains: Mutex<Arc<[Chain]>>,
    /// Rises when the workers are to look at `chains` and `stop`, and answer.
    request: AtomicU64,
    stop: AtomicBool,
}

/// How the control code and one worker signal each other.
struct Line {
    cpu: usize,
    wake: EventFd,
    /// The last request since which it has emptied its rings.
    answered: AtomicU64,
    /// The frames in its stock and with its receivers, as of its last round.
    free: AtomicUsize,
    receiving: AtomicUsize,
}

/// Open sockets on every queue of every port, and their threads. Dropping it closes them.
pub(crate) struct Workers {
    shared: Arc<Shared>,
    threads: Vec<(Arc<Line>, JoinHandle<()>)>,
}

impl Workers {
    /// No packet comes to them until a port is placed in the user engine.
    pub fn start(
        dataplane: &Dataplane,
        layout: &Layout,
        ports: &[&Port],
        chains: Arc<[Chain]>,
    ) -> Result<Self> {
        host::privileges()?.require(&[Capability::NetRaw])?;
        let present = |port: &Port| port.takes_sockets().then(|| Interface::by_name(&port.name));
        let interfaces = ports.iter().map(|port| present(port).transpose());
        let interfaces = interfaces.collect::<Result<Vec<_>, _>>()?;
        let queues = |interface: &Interface| interface.rx_queues().min(MAX_QUEUES);
        let sockets: u32 = interfaces.iter().flatten().map(queues).sum();
        // With no device there are no sockets and no threads, and XDP keeps every packet.
        let frames = sockets.max(1) * (RX_RING + TX_RING)
            + sockets.min(layout.cpus.len() as u32) * pool::MOST_KEPT as u32;
        let (umem, mut free) = layout.umem.create(frames)?;

        let mut outlets = Vec::new();
        let mut work: Vec<Vec<Queue>> = layout.cpus.iter().map(|_| Vec::new()).collect();
        for (port, interface) in ports.iter().zip(&interfaces) {
            let plan = &layout.ports[&port.options.index];
            let options = SocketOptions::new()
                .mode(port.options.generic.then_some(Mode::Copy))
                .wait(plan.wait)
                .rx_ring(RX_RING)
                .fill_ring(RX_RING)
                .tx_ring(TX_RING);
            let mut senders = Vec::new();
            if let Some(interface) = interface {
                for queue in 0..queues(interface) {
                    let (receiver, sender) = options.bind(&umem, interface, queue, &mut free)?;
                    work[plan.worker_of(queue)].push(Queue {
                        port: port.options.index,
                        progress: port.maps.set_socket(queue, receiver.socket().as_fd())?,
                        receiver,
                    });
                    senders.push(sender);
                }
            }
            outlets.resize_with(port.options.index.into(), Outlet::default);
            outlets.push(Outlet::new(dataplane, port, senders)?);
        }

        let shared = Arc::new(Shared {
            umem,
            frames: frames as usize,
            pool: Pool::new(free, frames as usize),
            outlets,
            chains: Mutex::new(chains),
            request: AtomicU64::new(1),
            stop: AtomicBool::new(false),
        });
        let mut workers = Self {
            shared,
            threads: Vec::new(),
        };
        for (number, (queues, &cpu)) in work.into_iter().zip(&layout.cpus).enumerate() {
            if !queues.is_empty() {
                workers.spawn(CpuSlot::new(dataplane, number), number, cpu, queues)?;
            }
        }
        for port in ports.iter().filter(|port| port.takes_sockets()) {
            let mode = workers.mode(port.options.index);
            info!("{}: sockets open in {mode} mode", port.name);
        }
        workers.settle();
        Ok(workers)
    }

    fn spawn(
        &mut self,
        cpu_slot: CpuSlot,
        number: usize,
        cpu: usize,
        queues: Vec<Queue>,
    ) -> Result<()> {
        let wake = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        let line = Arc::new(Line {
            cpu,
            wake,
            answered: AtomicU64::new(0),
            free: AtomicUsize::new(0),
            receiving: AtomicUsize::new(0),
        });
        let (shared, its_line) = (self.shared.clone(), line.clone());
        let thread = thread::Builder::new()
            .name(format!("worker-{cpu}"))
            .spawn(move || {
                if let Err(error) = host::cpus::pin(cpu) {
                    warn!("a worker runs unpinned: {error:#}");
                }
                Worker::new(&shared, cpu_slot, number, queues).run(&its_line);
            });
        self.threads
            .push((line, thread.context("cannot start a worker")?));
        Ok(())
    }

    /// Has every worker look at its rings.
    pub fn wake(&self) {
        for (line, _) in &self.threads {
            // It fails only when the count is about to overflow, and so already wakes the worker.
            let _ = line.wake.write(1);
        }
    }

    fn ask(&self) {
        self.shared.request.fetch_add(1, Ordering::AcqRel);
        self.wake();
    }

    /// False while a worker that [`Self::settle`] gave up on has not caught up.
    pub fn is_settled(&self) -> bool {
        let request = self.shared.request.load(Ordering::Relaxed);
        let mut lines = self.threads.iter();
        lines.all(|(line, _)| line.answered.load(Ordering::Acquire) == request)
    }

    /// Returns once every worker has handled the packets that waited for it.
    pub fn settle(&self) {
        let start = Instant::now();
        self.ask();
        while !self.is_settled() {
            if start.elapsed() > PATIENCE {
                return warn!("a worker has not run for {PATIENCE:?}: is its CPU taken?");
            }
            thread::sleep(Duration::from_micros(200));
        }
    }

    /// Returns once no worker runs the chains before these.
    pub fn set_chains(&self, chains: Arc<[Chain]>) {
        // Held until then, so that a worker is not the one to unmap their tables.
        let _old = std::mem::replace(&mut *lock(&self.shared.chains), chains);
        self.settle();
    }

    /// Each worker's CPU, and the seconds that it has run.
    pub fn cpu_seconds(&self) -> Vec<(usize, f64)> {
        let each = self.threads.iter().filter_map(|(line, thread)| {
            Some((line.cpu, host::process::cpu_time(thread)?.as_secs_f64()))
        });
        each.collect()
    }

    /// Mends the devices through which packets go to Linux.
    pub fn mend_taps(&self, ports: &[&Port]) {
        for port in ports.iter().filter(|port| port.has_program()) {
            let outlet = self.outlet(port.options.index);
            if let Some(tap) = outlet.and_then(|it| it.tap.as_ref()) {
                tap.mend(port);
            }
        }
    }

    /// `None` for a port that is newer than the sockets.
    fn outlet(&self, port: u16) -> Option<&Outlet> {
        self.shared.outlets.get(usize::from(port))
    }

    fn senders(&self, port: u16) -> &[Mutex<Sender>] {
        self.outlet(port).map_or(&[], |it| &it.senders)
    }

    pub fn has_sockets(&self, port: u16) -> bool {
        !self.senders(port).is_empty()
    }

    pub fn frames(&self) -> Frames {
        let with_workers = |count: fn(&Line) -> &AtomicUsize| {
            let lines = self.threads.iter();
            lines
                .map(|(line, _)| count(line).load(Ordering::Relaxed))
                .sum::<usize>()
        };
        let senders = self.shared.outlets.iter().flat_map(|it| &it.senders);
        Frames {
            total: self.shared.frames,
            free: self.shared.pool.count() + with_workers(|line| &line.free),
            receiving: with_workers(|line| &line.receiving),
            sending: senders.map(|sender| lock(sender).in_flight()).sum(),
        }
    }

    pub fn mode(&self, port: u16) -> Mode {
        match self.outlet(port).is_some_and(|it| it.zero_copy) {
            true => Mode::ZeroCopy,
            false => Mode::Copy,
        }
    }

    /// Whether busy polling would drive some queue of the port.
    pub fn has_napi_id(&self, port: u16) -> bool {
        let mut senders = self.senders(port).iter();
        senders.any(|sender| lock(sender).socket().napi_id().is_some())
    }

    /// Changes how each queue of the port is waited for.
    pub fn set_wait(&self, port: u16, wait: impl Fn(u32) -> Wait) -> Result<()> {
        for (queue, sender) in (0..).zip(self.senders(port)) {
            lock(sender).socket().set_wait(wait(queue))?;
        }
        Ok(())
    }

    /// Of the port's sockets, each with its queue.
    pub fn statistics(&self, port: u16) -> impl Iterator<Item = (u32, Statistics)> {
        let senders = (0..).zip(self.senders(port));
        senders.filter_map(|(queue, it)| Some((queue, lock(it).socket().statistics().ok()?)))
    }

    /// Adds the packets that were lost on their way to a worker or from one.
    pub fn count_losses(&self, ports: &[&Port], lost: &mut Counts) {
        for Port { name, options, .. } in ports {
            let Some(outlet) = self.outlet(options.index) else {
                continue;
            };
            tally(
                lost,
                name,
                "tx_ring_full",
                outlet.tx_ring_full.load(Ordering::Relaxed),
            );
            tally(
                lost,
                name,
                "reinject_failed",
                outlet.reinject_failed.load(Ordering::Relaxed),
            );
            for sender in &outlet.senders {
                let Ok(socket) = lock(sender).socket().statistics() else {
                    continue;
                };
                tally(lost, name, "rx_ring_full", socket.rx_ring_full);
                tally(lost, name, "rx_no_buffer", socket.rx_dropped);
                tally(
                    lost,
                    name,
                    "tx_dropped",
                    socket.tx_dropped + socket.tx_invalid,
                );
            }
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Relaxed);
        self.ask();
        for (_, thread) in self.threads.drain(..) {
            // A worker's panic has been printed, and its sockets close all the same.
            let _ = thread.join();
        }
    }
}

impl Outlet {
    fn new(dataplane: &Dataplane, port: &Port, senders: Vec<Sender>) -> Result<Self> {
        let copies = senders.is_empty()
            || senders
                .iter()
                .any(|sender| sender.socket().mode() == Mode::Copy);
        Ok(Self {
            tap: (port.takes_sockets().then(|| ToLinux::new(port))).transpose()?,
            trailer: match port.options.generic {
                // When generic XDP cuts the mark off, Linux 6.1 sets the buffer's tail a link header
                // too far. That breaks neighbour discovery, and corrupts what TCP appends there. A
                // byte of padding has IP trim the packet once more, which puts the tail right.
                true => [&[0], &dataplane.reinject_mark()[..]].concat(),
                false => Vec::new(),
            },
            zero_copy: !copies,
            tx_queues: (senders.first()).map_or(0, |it| {
                senders
                    .len()
                    .min(it.socket().interface().tx_queues() as usize)
            }),
            senders: senders.into_iter().map(Mutex::new).collect(),
            tx_ring_full: AtomicU64::new(0),
            reinject_failed: AtomicU64::new(0),
            no_such_tx_queue: port.no_such_tx_queue.clone(),
        })
    }
}
