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

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;
    use std::{fs, thread};

    use twinpath_lab::{Namespace, Veth, require_root, wait_until};
    use twinpath_xsk::{Interface, SocketOptions, UmemOptions};

    use super::*;

    #[test]
    fn a_worker_that_was_told_to_busy_poll_still_sleeps_when_idle() -> anyhow::Result<()> {
        require_root!();
        let namespace = Namespace::new()?;
        Veth::new().connect(&namespace, "a", &namespace, "b")?;
        let (umem, mut free) = UmemOptions::new().create(64)?;
        let (receiver, _) = namespace
            .run(|| SocketOptions::new().bind(&umem, &Interface::by_name("a")?, 0, &mut free))?;
        let mut rest = Rest::new([&receiver].into_iter());
        receiver.socket().set_wait(Wait::BusyPoll)?;
        assert_eq!(receiver.socket().wait(), Wait::BusyPoll);

        let (mut doorbell, event) = UnixStream::pair()?;
        let stat = fs::canonicalize("/proc/thread-self/stat")?;
        let watcher = thread::spawn(move || {
            let sleeps = || fs::read_to_string(&stat).is_ok_and(|stat| stat.contains(") S "));
            let slept = wait_until(Duration::from_secs(10), sleeps);
            doorbell.write_all(&[1]).map(|()| slept)
        });
        assert!(
            rest.wait([&receiver].into_iter(), Some(event.as_fd()), None)?
                .event
        );
        assert!(watcher.join().unwrap()?);
        Ok(())
    }
}
