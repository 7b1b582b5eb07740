//! Waiting for packets on several sockets at once.

use std::hint;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use crate::{Error, Receiver, Result, Wait, sys};

/// How often a thread that does not sleep spends a system call on the extra descriptor.
const EVENT_INTERVAL: Duration = Duration::from_micros(200);

/// Why a wait ended. Neither is set after a timeout, or a signal that interrupted a sleep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ready {
    /// A receiver has packets.
    pub packets: bool,
    /// The extra descriptor is readable.
    pub event: bool,
}

/// One thread's state for waiting. It allocates only when given more sockets than ever before.
#[derive(Debug)]
pub struct Waiter {
    fds: Vec<libc::pollfd>,
    event_due: Instant,
}

impl Default for Waiter {
    fn default() -> Self {
        Self {
            fds: Vec::with_capacity(16),
            event_due: Instant::now(),
        }
    }
}

impl Waiter {
    /// Makes a waiter.
    pub fn new() -> Self {
        Self::default()
    }

    /// Waits until one of `receivers` has packets, `event` is readable, or `timeout` has passed.
    /// It sleeps if all have [`Wait::Poll`], and spins otherwise.
    ///
    /// `event` is typically an eventfd, and is not read. While packets are pending or the thread
    /// spins, it is looked at every 200 µs. An interface that is down or gone is merely silent.
    ///
    /// # Errors
    /// [`Error::System`] if `poll` fails.
    pub fn wait<'a>(
        &mut self,
        receivers: impl IntoIterator<Item = &'a Receiver, IntoIter: Clone>,
        event: Option<BorrowedFd>,
        timeout: Option<Duration>,
    ) -> Result<Ready> {
        let receivers = receivers.into_iter();
        if receivers.clone().all(|rx| rx.socket().wait() == Wait::Poll) {
            return self.sleep(receivers, event, timeout);
        }
        let mut start = None;
        loop {
            let mut packets = false;
            for rx in receivers.clone() {
                if rx.needs_wake() {
                    // One dead interface must not end the wait for the others.
                    let _ = rx.wake();
                }
                packets |= rx.pending() > 0;
            }
            let now = Instant::now();
            let start = *start.get_or_insert(now);
            let event = self.glance(event, now)?;
            if packets || event || timeout.is_some_and(|timeout| now - start >= timeout) {
                return Ok(Ready { packets, event });
            }
            hint::spin_loop();
        }
    }

    /// As [`wait`](Self::wait), but it sleeps however the sockets were bound: for a thread that
    /// spins under load and rests when idle.
    ///
    /// # Errors
    /// [`Error::System`] if `poll` fails.
    pub fn sleep<'a>(
        &mut self,
        receivers: impl IntoIterator<Item = &'a Receiver, IntoIter: Clone>,
        event: Option<BorrowedFd>,
        timeout: Option<Duration>,
    ) -> Result<Ready> {
        let receivers = receivers.into_iter();
        let packets = || receivers.clone().any(|rx| rx.pending() > 0);
        if packets() {
            return Ok(Ready {
                packets: true,
                event: self.glance(event, Instant::now())?,
            });
        }
        let fds = event.into_iter().map(|fd| sys::pollfd(fd, libc::POLLIN));
        let sockets = receivers
            .clone()
            .map(|rx| sys::pollfd(rx.socket().as_fd(), libc::POLLIN));
        self.fds.clear();
        self.fds.extend(fds.chain(sockets));
        sys::poll(&mut self.fds, timeout).map_err(Error::system("wait for packets"))?;
        Ok(Ready {
            packets: packets(),
            event: event.is_some() && self.fds[0].revents != 0,
        })
    }

    /// Whether `event` is readable, if it is time to look.
    fn glance(&mut self, event: Option<BorrowedFd>, now: Instant) -> Result<bool> {
        let Some(fd) = event.filter(|_| now >= self.event_due) else {
            return Ok(false);
        };
        self.event_due = now + EVENT_INTERVAL;
        let mut fds = [sys::pollfd(fd, libc::POLLIN)];
        sys::poll(&mut fds, Some(Duration::ZERO)).map_err(Error::system("look for an event"))?;
        Ok(fds[0].revents != 0)
    }
}
