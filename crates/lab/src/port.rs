//! Whole Ethernet frames, in and out of an interface.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use twinpath_linux::LinkSocket;

use crate::{Link, scaled};

/// Holds tens of thousands of frames, so a test can send first and read later.
const RECEIVE_BUFFER_BYTES: usize = 64 << 20;

/// A packet socket on one interface. It can be used from any namespace.
///
/// It receives a copy of every frame that reaches Linux there, whatever its destination, and
/// none that leaves.
#[derive(Debug)]
pub struct PacketPort(LinkSocket);

impl Link {
    pub fn port(&self) -> Result<PacketPort> {
        self.namespace()
            .run(|| LinkSocket::open(self.index(), false, RECEIVE_BUFFER_BYTES).map(PacketPort))
            .with_context(|| format!("cannot open a packet socket on {}", self.name()))
    }
}

impl PacketPort {
    /// Sends a frame as it is. It must hold an Ethernet header, and fit the MTU.
    ///
    /// A veth's ring holds 256 frames; when it is full the error is `ENOBUFS`.
    pub fn send(&self, frame: &[u8]) -> Result<()> {
        self.0
            .send(frame)
            .with_context(|| format!("cannot send a frame of {} bytes", frame.len()))
    }

    /// The next frame, or `None` if none comes within `timeout`.
    pub fn recv(&self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.recv_matching(timeout, |_| true)
    }

    /// The next frame that is `wanted`, or `None` if none comes within `timeout`. Frames before it
    /// are discarded.
    pub fn recv_matching(
        &self,
        timeout: Duration,
        mut wanted: impl FnMut(&[u8]) -> bool,
    ) -> Result<Option<Vec<u8>>> {
        let deadline = Instant::now() + scaled(timeout);
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            match self.0.recv() {
                Ok(frame) if wanted(&frame) => return Ok(Some(frame)),
                Ok(_) | Err(Errno::EAGAIN) if left.is_zero() => return Ok(None),
                // ENETDOWN is reported once, for an interface that may be up again by now.
                Ok(_) | Err(Errno::ENETDOWN) => {}
                Err(Errno::EAGAIN) => {
                    let mut fds = [PollFd::new(self.as_fd(), PollFlags::POLLIN)];
                    match ppoll(&mut fds, Some(left.into()), None) {
                        Ok(_) | Err(Errno::EINTR) => {}
                        Err(error) => return Err(error).context("cannot wait for a frame"),
                    }
                }
                Err(error) => return Err(error).context("cannot receive a frame"),
            }
        }
    }
}

impl AsFd for PacketPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
