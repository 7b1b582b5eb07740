//! Tells the kernel engine that a process keeps the mirror up to date.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use twinpath_datapath::lease::Lease;
use twinpath_datapath::now_ns;

const BEAT: Duration = Duration::from_millis(250);
/// How long after the last beat the kernel engine begins to ask Linux.
const TERM: Duration = Duration::from_secs(1);

/// A thread of its own, which no reload holds up. Dropping it ends the lease at once.
pub(super) struct Heartbeat(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Heartbeat {
    pub fn start(lease: Lease) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let beat = move || {
            let goes_on = |rest| stopped.recv_timeout(rest) == Err(RecvTimeoutError::Timeout);
            loop {
                let end = now_ns() + TERM.as_nanos() as u64;
                lease.end_at(end);
                // A process that was stopped first needs time to catch up.
                if !goes_on(BEAT) || (now_ns() >= end && !goes_on(TERM)) {
                    return lease.end_at(end.min(now_ns()));
                }
            }
        };
        let thread = thread::Builder::new().name("heartbeat".into()).spawn(beat);
        let thread = thread.context("cannot start the heartbeat")?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            // It has nothing to panic at.
            let _ = thread.join();
        }
    }
}
