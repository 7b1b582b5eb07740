//! The writers' means of waking the reader of a ring.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use crate::Array;

/// What the engines ring: an eventfd for a worker, and a BPF ring buffer for XDP.
pub(crate) struct Doorbell {
    pub eventfd: nix::sys::eventfd::EventFd,
    pub ring_buffer: Option<OwnedFd>,
}

impl Doorbell {
    pub fn ring_buffer(&self) -> Option<BorrowedFd<'_>> {
        self.ring_buffer.as_ref().map(AsFd::as_fd)
    }
}

/// What a stage needs to write into a ring.
pub(crate) struct Writer {
    pub doorbell: Arc<Doorbell>,
    pub arrays: Vec<(String, Array)>,
}

impl Writer {
    /// `name` is what the C calls the doorbell.
    pub fn maps(&self, name: &'static str) -> impl Iterator<Item = (&str, BorrowedFd<'_>)> {
        let arrays = (self.arrays.iter()).map(|(name, array)| (name.as_str(), array.fd()));
        arrays.chain(self.doorbell.ring_buffer().map(|fd| (name, fd)))
    }
}
