//! Signals as events that a thread asks for, so that no code runs in a handler.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// Signals that wait to be taken. The descriptor is readable while there is one.
pub struct Signals(SignalFd);

impl Signals {
    /// Call it before starting any thread: only later ones inherit the blocked signals, and an
    /// earlier one would let them end the process.
    pub fn catch(signals: &[Signal]) -> io::Result<Self> {
        let signals = SigSet::from_iter(signals.iter().copied());
        signals.thread_block()?;
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        Ok(Self(SignalFd::with_flags(&signals, flags)?))
    }

    /// Never waits.
    pub fn take(&self) -> io::Result<Option<Signal>> {
        let signal = self.0.read_signal()?;
        Ok(signal.and_then(|it| Signal::try_from(it.ssi_signo as i32).ok()))
    }

    /// The next signal, or `None` once `deadline` has passed.
    pub fn wait(&self, deadline: Option<Instant>) -> io::Result<Option<Signal>> {
        loop {
            let signal = self.take()?;
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
            if signal.is_some() || left.is_some_and(|it| it.is_zero()) {
                return Ok(signal);
            }
            let mut fds = [PollFd::new(self.as_fd(), PollFlags::POLLIN)];
            match ppoll(&mut fds, left.map(Into::into), None) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

/// Runs `spawn`, whose threads then take no signal. It is for those that start before [`Signals`].
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> io::Result<T> {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let spawned = spawn();
    before.thread_set_mask()?;
    Ok(spawned)
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_signal_waits_to_be_taken_once() -> io::Result<()> {
        let signals = Signals::catch(&[Signal::SIGUSR1])?;
        // It goes to this thread alone.
        nix::sys::signal::raise(Signal::SIGUSR1)?;
        assert_eq!(signals.wait(None)?, Some(Signal::SIGUSR1));
        let deadline = Instant::now() + Duration::from_millis(5);
        assert_eq!(signals.wait(Some(deadline))?, None);
        assert!(Instant::now() >= deadline);
        Ok(())
    }
}
