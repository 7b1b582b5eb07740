//! How a worker spends the time between packets.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use twinpath_xsk::{Ready, Receiver, Result, Wait, Waiter};

/// Under `wait = "auto"`, a worker that busy-polls goes to sleep after this long without a packet.
const LULL: Duration = Duration::from_micros(200);

pub(super) struct Rest {
    waiter: Waiter,
    /// None of its sockets was bound to spin or busy-poll for good.
    sleeps: bool,
}

impl Rest {
    /// For sockets that are as they were bound.
    pub fn new<'a>(mut receivers: impl Iterator<Item = &'a Receiver>) -> Self {
        Self {
            waiter: Waiter::new(),
            sleeps: receivers.all(polls),
        }
    }

    /// As [`Waiter::wait`].
    pub fn wait<'a>(
        &mut self,
        receivers: impl Iterator<Item = &'a Receiver> + Clone,
        event: Option<BorrowedFd>,
        timeout: Option<Duration>,
    ) -> Result<Ready> {
        if !self.sleeps || timeout.is_some() {
            return self.waiter.wait(receivers, event, timeout);
        }
        if !receivers.clone().all(polls) {
            let ready = self.waiter.wait(receivers.clone(), event, Some(LULL))?;
            if ready.packets || ready.event {
                return Ok(ready);
            }
        }
        self.waiter.sleep(receivers, event, None)
    }
}

fn polls(receiver: &Receiver) -> bool {
    receiver.socket().wait() == Wait::Poll
}
