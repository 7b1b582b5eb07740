//! The three tasks on `twinpath-xsk`, written as any of its users would.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use etherparse::PacketBuilder;
use nix::poll::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};
use twinpath_xsk::{
    Frame, Hook, Interface, Mode, Receiver, Redirect, Sender, SocketOptions, Umem, UmemOptions,
    Wait, Waiter,
};

use super::{Running, Site, Task, pin, skip};

/// How soon an idle worker sees that it should stop.
const PATIENCE: Duration = Duration::from_millis(20);

/// How sockets are set up and served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sockets {
    /// The most packets that are handled at once.
    pub batch: u16,
    /// The size of each ring.
    pub ring: u32,
    /// Batches leave by this many queues in turn.
    pub tx_queues: u32,
    /// `XDP_USE_NEED_WAKEUP`.
    pub need_wakeup: bool,
    /// Whether packet memory is on huge pages, if there are any.
    pub huge_pages: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Waiting {
    /// Sleep in `poll`.
    Poll,
    /// Watch the ring.
    Spin,
    /// Run the driver from the worker's system calls.
    BusyPoll,
}

impl From<Waiting> for Wait {
    fn from(waiting: Waiting) -> Self {
        match waiting {
            Waiting::Poll => Self::Poll,
            Waiting::Spin => Self::Spin,
            Waiting::BusyPoll => Self::BusyPoll,
        }
    }
}

impl Sockets {
    pub(in crate::wire) fn check(&self) -> Result<()> {
        let Self { batch, ring, .. } = *self;
        ensure!((1..=512).contains(&batch), "a batch has 1 to 512 packets");
        ensure!(
            ring.is_power_of_two() && (64..=32_768).contains(&ring),
            "a ring's size is a power of two from 64 to 32768, and not {ring}"
        );
        ensure!(
            u32::from(batch) <= ring,
            "a batch of {batch} does not fit a ring of {ring}"
        );
        ensure!((1..=16).contains(&self.tx_queues), "use 1 to 16 Tx queues");
        Ok(())
    }
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    handled: AtomicU64,
}

struct Xsk {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<Result<()>>>,
    mode: String,
    notes: Vec<String>,
    _redirect: Redirect,
}

struct Worker {
    umem: Umem,
    receivers: Vec<Receiver>,
    senders: Vec<Sender>,
    free: Vec<Frame>,
    batch: usize,
    shared: Arc<Shared>,
}

pub fn start(task: Task, wait: Wait, sockets: &Sockets, site: &Site) -> Result<Box<dyn Running>> {
    sockets.check()?;
    let port = &site.ports[0];
    let interface = Interface::by_name(port.name())?;
    let (queues, ring) = (interface.rx_queues(), sockets.ring);
    if sockets.tx_queues > queues {
        return Err(skip(format!("{interface} has only {queues} queues")));
    }
    let memory = UmemOptions::new().huge_pages(sockets.huge_pages);
    let frames = (queues + sockets.tx_queues) * ring;
    let (umem, mut free) = memory.suit(&interface).create(frames)?;
    let redirect = Redirect::attach(&interface, None)?;
    let options = SocketOptions::new()
        .mode((redirect.hook() == Hook::Generic).then_some(Mode::Copy))
        .wait(wait)
        .need_wakeup(sockets.need_wakeup)
        .busy_poll_budget(sockets.batch)
        .rx_ring(ring)
        .fill_ring(ring)
        .tx_ring(ring);
    let bound = (0..queues).map(|queue| options.bind(&umem, &interface, queue, &mut free));
    let (receivers, mut senders): (Vec<_>, Vec<_>) = bound.collect::<Result<_, _>>()?;
    senders.truncate(sockets.tx_queues as usize);
    receivers.iter().try_for_each(|rx| redirect.insert(rx))?;

    let mode = format!("AF_XDP {}, {}", senders[0].socket().mode(), umem.pages());
    let is_inert = wait == Wait::BusyPoll && interface.driver() == Some("veth");
    let notes = is_inert.then(|| "a veth cannot be busy-polled, so this only spins".to_owned());
    let mut packet = Vec::new();
    PacketBuilder::ethernet2(port.mac(), site.peers[0])
        .ipv4([198, 18, 0, 1], [198, 18, 0, 2], 64)
        .udp(9, 9)
        .write(&mut packet, &[0; 18])?;
    let shared = Arc::<Shared>::default();
    let mut worker = Worker {
        umem,
        receivers,
        senders,
        free,
        batch: sockets.batch.into(),
        shared: shared.clone(),
    };
    let cpu = site.cpus[0];
    let thread = thread::spawn(move || {
        pin(&[cpu])?;
        match task {
            Task::Txpush => worker.push(&packet),
            _ => worker.receive(task == Task::L2fwd),
        }
    });
    Ok(Box::new(Xsk {
        shared,
        thread: Some(thread),
        mode,
        notes: notes.into_iter().collect(),
        _redirect: redirect,
    }))
}

impl Worker {
    fn receive(&mut self, forwards: bool) -> Result<()> {
        let mut waiter = Waiter::new();
        let mut batch = Vec::with_capacity(self.batch);
        let (mut handled, mut turn) = (0, 0);
        while !self.shared.stop.load(Relaxed) {
            let is_sending = self.senders.iter().any(|tx| tx.queued() > 0);
            let patience = if is_sending { Duration::ZERO } else { PATIENCE };
            waiter.wait(&self.receivers, None, Some(patience))?;
            for rx in &mut self.receivers {
                handled += rx.recv(&mut batch, self.batch) as u64;
                if forwards && !batch.is_empty() {
                    for frame in &mut batch {
                        if let Some(macs) = self.umem.packet_mut(frame).get_mut(..12) {
                            let (destination, source) = macs.split_at_mut(6);
                            destination.swap_with_slice(source);
                        }
                    }
                    turn = (turn + 1) % self.senders.len();
                    self.senders[turn].send(&mut batch);
                }
                self.free.append(&mut batch);
            }
            for tx in &mut self.senders {
                tx.flush()?;
                tx.complete(&mut self.free);
            }
            for rx in &mut self.receivers {
                rx.fill(&mut self.free);
            }
            self.shared.handled.store(handled, Relaxed);
        }
        Ok(())
    }

    fn push(&mut self, packet: &[u8]) -> Result<()> {
        let mut batch = Vec::with_capacity(self.batch);
        while !self.shared.stop.load(Relaxed) {
            for tx in &mut self.senders {
                tx.complete(&mut self.free);
                let wanted = self.batch - batch.len();
                for mut frame in self.free.drain(self.free.len().saturating_sub(wanted)..) {
                    self.umem.write(&mut frame, packet)?;
                    batch.push(frame);
                }
                let is_full = tx.send(&mut batch) == 0;
                tx.flush()?;
                if is_full && tx.socket().wait() == Wait::Poll {
                    let room = PollFd::new(tx.socket().as_fd(), PollFlags::POLLOUT);
                    poll(&mut [room], 1u8)?;
                }
            }
        }
        Ok(())
    }
}

impl Running for Xsk {
    fn mode(&self) -> String {
        self.mode.clone()
    }

    fn handled(&mut self) -> Result<Option<u64>> {
        if let Some(thread) = self.thread.take_if(|thread| thread.is_finished()) {
            thread
                .join()
                .map_err(|_| anyhow!("the worker panicked"))??;
        }
        Ok(Some(self.shared.handled.load(Relaxed)))
    }

    fn notes(&self) -> Vec<String> {
        self.notes.clone()
    }
}

impl Drop for Xsk {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}
