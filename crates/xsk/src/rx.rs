//! The receiving half of a socket: the fill and Rx rings.

use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::Arc;

use libc::xdp_desc;

use crate::ring::{Consumer, Producer};
use crate::{Frame, Mode, Result, Socket, Umem, Wait, sys};

/// The receiving half of a socket. Frames go in by [`fill`](Self::fill), and come out with
/// packets by [`recv`](Self::recv).
#[derive(Debug)]
pub struct Receiver {
    rx: Consumer<xdp_desc>,
    fill: Producer<u64>,
    held: usize,
    umem: Umem,
    socket: Arc<Socket>,
}

impl Receiver {
    pub(crate) fn new(
        socket: Arc<Socket>,
        umem: Umem,
        rx: Consumer<xdp_desc>,
        fill: Producer<u64>,
    ) -> Self {
        Self {
            held: fill.pushed() as usize,
            rx,
            fill,
            umem,
            socket,
        }
    }

    /// The socket, for its descriptor, mode and statistics.
    #[inline]
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Appends up to `max` received frames to `frames`, oldest first, and returns the count.
    /// It does not wait, and makes no system call.
    #[inline]
    pub fn recv(&mut self, frames: &mut Vec<Frame>, max: usize) -> usize {
        // SAFETY: the kernel gives back each chunk of the fill ring once, and is done with it.
        let count = self.rx.pop(frames, max, |desc| unsafe {
            self.umem.frame(desc.addr, desc.len)
        });
        self.held -= count;
        count
    }

    /// Gives the kernel as many frames as fit, from the back of `free`, and returns the count.
    /// It wakes the driver if that was waiting for them.
    ///
    /// Without frames the socket drops packets. Under zero-copy the whole queue does, even what
    /// is meant for Linux.
    ///
    /// # Panics
    /// If a frame is of another UMEM.
    #[inline]
    pub fn fill(&mut self, free: &mut Vec<Frame>) -> usize {
        let kept = offer(&mut self.fill, &self.umem, free);
        let count = free.len() - kept;
        free.truncate(kept);
        self.held += count;
        if count > 0 && self.driver_sleeps() {
            // The frames are in the ring either way, and the flag stays up for the next try.
            let _ = self.wake();
        }
        count
    }

    /// How many received packets wait.
    #[inline]
    pub fn pending(&self) -> usize {
        self.rx.pending()
    }

    /// How many frames were filled and not yet received.
    #[inline]
    pub fn held(&self) -> usize {
        self.held
    }

    /// Has the driver look for packets: on this thread under [`Wait::BusyPoll`]. A
    /// [`Waiter`](crate::Waiter) does so when needed. It is also the way to learn whether a
    /// silent interface is still there.
    ///
    /// # Errors
    /// [`Error::Down`](crate::Error::Down), [`Error::Removed`](crate::Error::Removed).
    pub fn wake(&self) -> Result<()> {
        let fd = self.socket.as_raw_fd();
        // SAFETY: there is no buffer to write to.
        match sys::check(unsafe { libc::recv(fd, null_mut(), 0, libc::MSG_DONTWAIT) }) {
            Ok(_) => Ok(()),
            Err(cause) => self.socket.wakeup_failed(cause),
        }
    }

    /// Whether packets arrive only after a [`Self::wake`].
    #[inline]
    pub(crate) fn needs_wake(&self) -> bool {
        self.socket.wait() == Wait::BusyPoll || self.driver_sleeps()
    }

    #[inline]
    fn driver_sleeps(&self) -> bool {
        self.socket.mode == Mode::ZeroCopy && self.fill.needs_wakeup()
    }
}

/// Puts the last frames of `free`, which are the likeliest to be cached, into the fill ring.
/// Returns how many come before them; the caller must give up the rest.
#[inline]
pub(crate) fn offer(fill: &mut Producer<u64>, umem: &Umem, free: &[Frame]) -> usize {
    let kept = free.len() - fill.room(free.len());
    fill.push(free[kept..].iter().map(|frame| umem.address(frame)));
    kept
}
