//! Runs slow work on a thread of its own, while the control thread serves what cannot wait.

use std::os::fd::AsFd;
use std::panic::resume_unwind;
use std::thread;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::Instance;
use crate::control::{Call, Request};

/// As the main thread has, on which a start compiles.
const STACK_BYTES: usize = 8 << 20;

/// Whether it may be answered meanwhile. A report must not tell of a change that packets
/// do not meet yet.
fn may_overtake(call: &Call, is_unsettled: bool) -> bool {
    match call {
        Call::Snapshot | Call::Own(Request::Explain(_)) => !is_unsettled,
        Call::Functions => true,
        Call::Own(_) => false,
        Call::Function(request) => request.may_overtake(),
    }
}

impl Instance {
    /// Gives the result of `work`. Meanwhile the running functions get health results, bans and
    /// queries, so call it only while those are the ones that have the packets.
    pub(super) fn in_background<T: Send>(
        &mut self,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        let Some(server) = self.server.upgrade() else {
            return work();
        };
        let is_unsettled = self.following.is_unsettled;
        // It is closed when the work ends, even by a panic.
        let (ended, working) = nix::unistd::pipe2(nix::fcntl::OFlag::O_CLOEXEC)?;
        thread::scope(|scope| {
            let builder = thread::Builder::new().name("prepare".into());
            let thread = builder.stack_size(STACK_BYTES).spawn_scoped(scope, || {
                let _working = working;
                work()
            });
            let thread = thread.context("cannot start a thread")?;
            loop {
                self.managers
                    .iter_mut()
                    .for_each(|it| it.wake(&self.functions));
                server.serve(
                    |it| may_overtake(it, is_unsettled),
                    |request| self.answer(request),
                );
                let fds = [ended.as_fd(), server.fd()].into_iter();
                let fds = fds.chain(self.managers.iter().filter_map(|it| it.fd()));
                let mut fds = Vec::from_iter(fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
                if poll(&mut fds, PollTimeout::NONE).is_ok() && fds[0].any() == Some(true) {
                    return thread.join().unwrap_or_else(|panic| resume_unwind(panic));
                }
            }
        })
    }
}
