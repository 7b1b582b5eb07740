//! Runs slow work on a thread of its own, while the control thread serves what cannot wait.

use std::os::fd::AsFd;
use std::panic::resume_unwind;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, poll};
use tracing::{error, warn};
use twinpath_core::request;

use super::Instance;
use crate::control::{Call, Request};

/// As the main thread has, on which a start compiles.
const STACK_BYTES: usize = 8 << 20;

/// How long a request waits for a change that is half done, and one that can be deferred for any
/// other. A debug build may run under emulation, where all takes a hundred times as long.
const SETTLING: Duration = Duration::from_millis(if cfg!(debug_assertions) { 5000 } else { 50 });
/// How often such requests are looked at, in milliseconds.
const LOOK_AGAIN: u8 = 10;

/// Whether it may be answered meanwhile. Of such answers, only a reload's works in the background.
fn may_overtake(call: &Call, is_overdue: bool, is_unsettled: bool, may_reload: bool) -> bool {
    match call {
        Call::Own(Request::Reload { .. }) => may_reload,
        Call::Own(_) | Call::Snapshot => is_overdue || !is_unsettled,
        Call::Functions => true,
        Call::Function(request) => request.may_overtake() || (is_overdue && request.may_defer()),
    }
}

#[derive(Default)]
pub(super) struct Background {
    pub is_busy: bool,
    pub deferred: Vec<Box<dyn request::Request>>,
    /// A `confirm` has left the rest of its work.
    pub has_confirmed: bool,
}

impl Instance {
    /// Does what requests have left for when nothing runs in the background.
    pub(super) fn answer_deferred(&mut self) {
        if std::mem::take(&mut self.background.has_confirmed) {
            self.follow_confirm().iter().for_each(|it| warn!("{it}"));
        }
        while let Some(request) = self.background.deferred.pop() {
            if let Err(cause) = request.answer(self) {
                error!("a change that had to wait has failed: {cause:#}");
            }
        }
    }

    /// Gives the result of `work`. Meanwhile the running functions get routes, health results and
    /// requests, so call it only while those are the ones that have the packets. It fails if the
    /// work is for a reload, and another has overtaken that.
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
        let was_busy = std::mem::replace(&mut self.background.is_busy, true);
        let may_reload = self.reloads.may_be_overtaken();
        let result = thread::scope(|scope| {
            let builder = thread::Builder::new().name("prepare".into());
            let thread = builder.stack_size(STACK_BYTES).spawn_scoped(scope, || {
                let _working = working;
                work()
            });
            let thread = thread.context("cannot start a thread")?;
            // After an error Linux routes, and the main loop tries again.
            let mut listens = true;
            loop {
                listens = listens && self.routing.listen_meanwhile().is_ok();
                self.managers
                    .iter_mut()
                    .for_each(|it| it.wake(&self.functions));
                server.serve(
                    |it, waited| may_overtake(it, waited >= SETTLING, is_unsettled, may_reload),
                    |request| self.answer(request),
                );
                let fds = [ended.as_fd(), server.fd()].into_iter();
                let fds = fds.chain(self.routing.events().filter(|_| listens));
                let fds = fds.chain(self.managers.iter().filter_map(|it| it.fd()));
                let mut fds = Vec::from_iter(fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
                if poll(&mut fds, LOOK_AGAIN).is_ok() && fds[0].any() == Some(true) {
                    return thread.join().unwrap_or_else(|panic| resume_unwind(panic));
                }
            }
        });
        self.background.is_busy = was_busy;
        ensure!(
            !self.reloads.is_overtaken(),
            "a later reload has overtaken this one"
        );
        result
    }
}
