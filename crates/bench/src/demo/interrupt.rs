//! Turns Ctrl-C and its kin into an error, so that destructors clean up.

use std::os::fd::AsFd;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// The signals that ask a demo to end.
pub struct Interrupt(SignalFd);

impl Interrupt {
    /// Call it before starting any thread: only later ones inherit the blocked signals.
    pub fn catch() -> Result<Self> {
        let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
        signals.thread_block()?;
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        Ok(Self(SignalFd::with_flags(&signals, flags)?))
    }

    /// Fails if there has been a signal.
    pub fn check(&self) -> Result<()> {
        if self.0.read_signal()?.is_some() {
            bail!(Interrupted);
        }
        Ok(())
    }

    /// Sleeps until `deadline`. It fails as soon as there is a signal, an earlier one too.
    pub fn sleep_until(&self, deadline: Instant) -> Result<()> {
        loop {
            self.check()?;
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return Ok(());
            };
            let mut fds = [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)];
            match ppoll(&mut fds, Some(left.into()), None) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error).context("cannot wait for signals"),
            }
        }
    }
}

/// The user's wish, and no fault of the instance.
#[derive(Debug, thiserror::Error)]
#[error("interrupted; nothing is left behind")]
pub struct Interrupted;
