//! Turns Ctrl-C and its kin into an error, so that destructors clean up.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use twinpath_linux::{Signal, Signals};

/// The signals that ask a demo to end.
pub struct Interrupt(Signals);

impl Interrupt {
    /// Call it before starting any thread: only later ones inherit the blocked signals.
    pub fn catch() -> Result<Self> {
        let signals = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP];
        Ok(Self(Signals::catch(&signals)?))
    }

    /// Fails if there has been a signal.
    pub fn check(&self) -> Result<()> {
        ensure!(self.0.take()?.is_none(), Interrupted);
        Ok(())
    }

    /// Sleeps until `deadline`. It fails as soon as there is a signal, an earlier one too.
    pub fn sleep_until(&self, deadline: Instant) -> Result<()> {
        let signal = (self.0.wait(Some(deadline))).context("cannot wait for signals")?;
        ensure!(signal.is_none(), Interrupted);
        Ok(())
    }
}

/// The user's wish, and no fault of the instance.
#[derive(Debug, thiserror::Error)]
#[error("interrupted; nothing is left behind")]
pub struct Interrupted;

/// Nobody reads the output any more.
#[derive(Debug, thiserror::Error)]
#[error("cannot write to standard output")]
pub struct Closed;
