//! The sending half of a socket: the Tx and completion rings.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, ptr};

use libc::xdp_desc;

use crate::ring::{Consumer, Producer};
use crate::{Error, Frame, Mode, Result, Socket, Umem, Wait, sys};

/// The most packets that the kernel sends in one call in copy mode, unless it is told more.
const COPY_BATCH: usize = 32;
/// The option that tells it, since Linux 6.17.
const XDP_MAX_TX_SKB_BUDGET: libc::c_int = 9;
/// A device that drops a packet while it holds this many is full, and would drop the next too.
const BACKLOG: usize = 128;
/// How long it is then left alone. In copy mode, that backlog lasts it longer.
const RESPITE: Duration = Duration::from_micros(50);

/// The sending half of a socket. Frames go in by [`send`](Self::send), leave on
/// [`flush`](Self::flush), and come back by [`complete`](Self::complete).
#[derive(Debug)]
pub struct Sender {
    tx: Producer<xdp_desc>,
    completion: Consumer<u64>,
    /// At most the size of the rings, so that a full completion ring never stops the kernel.
    in_flight: usize,
    copy_batch: usize,
    full_since: Option<Instant>,
    /// Empty frames bypass the kernel, which would refuse them and might never give them back.
    skipped: Vec<Frame>,
    umem: Umem,
    socket: Arc<Socket>,
}

impl Sender {
    pub(crate) fn new(
        socket: Arc<Socket>,
        umem: Umem,
        tx: Producer<xdp_desc>,
        completion: Consumer<u64>,
    ) -> Self {
        let skipped = Vec::with_capacity(tx.size());
        let (fd, whole_ring) = (socket.as_fd(), tx.size());
        let copy_batch =
            sys::set_option(fd, libc::SOL_XDP, XDP_MAX_TX_SKB_BUDGET, whole_ring as u32)
                .map_or(COPY_BATCH, |()| whole_ring);
        Self {
            tx,
            completion,
            in_flight: 0,
            copy_batch,
            full_since: None,
            skipped,
            umem,
            socket,
        }
    }

    /// The socket, for its descriptor, mode and statistics.
    #[inline]
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Queues as many frames as fit, from the front of `frames`, and returns the count. The rest
    /// stay, in order. It makes no system call: [`flush`](Self::flush) afterwards.
    ///
    /// An empty frame is taken and completed, but not sent.
    ///
    /// # Panics
    /// If a frame is of another UMEM.
    #[inline]
    pub fn send(&mut self, frames: &mut Vec<Frame>) -> usize {
        let count = self
            .tx
            .room(frames.len().min(self.tx.size() - self.in_flight));
        let descs = frames[..count].iter().filter_map(|frame| {
            let addr = self.umem.address(frame) + u64::from(frame.offset);
            (!frame.is_empty()).then_some(xdp_desc {
                addr,
                len: frame.len.into(),
                options: 0,
            })
        });
        let empty = count - self.tx.push(descs);
        let taken = frames.drain(..count);
        if empty > 0 {
            self.skipped.extend(taken.filter(Frame::is_empty));
            self.socket.tx_empty_frames.fetch_add(empty as u64, Relaxed);
        }
        self.in_flight += count;
        count
    }

    /// Has the kernel send what is queued, with a system call only if one is needed.
    ///
    /// It does not wait for a busy device. Call it again while [`queued`](Self::queued) is above
    /// zero, or those packets may stay where they are.
    ///
    /// # Errors
    /// [`Error::Down`], [`Error::Removed`]. The frames stay queued.
    #[inline]
    pub fn flush(&mut self) -> Result<()> {
        match self.socket.mode {
            _ if self.in_flight == 0 => Ok(()),
            Mode::Copy => self.flush_copy(),
            Mode::ZeroCopy => self.flush_zero_copy(),
        }
    }

    /// Appends to `free` every frame that the kernel is done with, and returns the count. They
    /// are empty, and in no certain order. A packet that the driver dropped completes too.
    #[inline]
    pub fn complete(&mut self, free: &mut Vec<Frame>) -> usize {
        // SAFETY: the kernel gives back each chunk of the Tx ring once, and will not write to it.
        let blank = |address| unsafe { self.umem.blank(address) };
        let count = self.completion.pop(free, self.in_flight, blank) + self.skipped.len();
        free.append(&mut self.skipped);
        self.in_flight -= count;
        count
    }

    /// How many frames were taken by `send`, and not yet returned by `complete`.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// How many of the frames in flight the kernel may not have picked up yet.
    #[inline]
    pub fn queued(&self) -> usize {
        self.tx.queued()
    }

    /// `EAGAIN` means "call again" after a whole batch, and "later" from a busy device. Older
    /// kernels show no progress until the ring is empty, so the two cannot be told apart: allow
    /// as many calls as the queue needs at best.
    fn flush_copy(&mut self) -> Result<()> {
        self.full_since = self.full_since.filter(|since| since.elapsed() < RESPITE);
        if self.full_since.is_some() {
            return Ok(());
        }
        let mut left = self.queued();
        while left > 0 {
            let Err(cause) = self.kick() else { break };
            left = match cause.raw_os_error() {
                Some(libc::EAGAIN) => left.saturating_sub(self.copy_batch),
                // The driver dropped one packet, and the kernel stopped there.
                Some(libc::EBUSY) => {
                    self.socket.tx_dropped.fetch_add(1, Relaxed);
                    if self.held_by_device() >= BACKLOG {
                        self.full_since = Some(Instant::now());
                        break;
                    }
                    left - 1
                }
                _ => return self.socket.wakeup_failed(cause),
            };
        }
        Ok(())
    }

    fn held_by_device(&self) -> usize {
        let elsewhere = self.queued() + self.completion.pending() + self.skipped.len();
        self.in_flight.saturating_sub(elsewhere)
    }

    fn flush_zero_copy(&mut self) -> Result<()> {
        let busy_polls = self.socket.wait() == Wait::BusyPoll;
        if busy_polls || !self.socket.need_wakeup || self.tx.needs_wakeup() {
            self.kick()
                .or_else(|cause| self.socket.wakeup_failed(cause))?;
        }
        if busy_polls && self.queued() > 0 {
            // Under busy polling `send` runs the Rx queue's NAPI and wakes nothing. A driver that
            // sends from another, as virtio-net does, is woken only by `poll`.
            let mut fds = [sys::pollfd(self.socket.as_fd(), libc::POLLOUT)];
            sys::poll(&mut fds, Some(Duration::ZERO)).map_err(Error::system("wake the driver"))?;
        }
        Ok(())
    }

    fn kick(&self) -> io::Result<()> {
        let fd = self.socket.as_raw_fd();
        // SAFETY: there is no buffer to read.
        sys::check(unsafe { libc::send(fd, ptr::null(), 0, libc::MSG_DONTWAIT) }).map(drop)
    }
}
