//! Child processes that cannot outlive their test.

use std::ops::{Deref, DerefMut};
use std::process::{Child, Command, ExitStatus};
use std::sync::mpsc;
use std::time::Duration;
use std::{mem, thread};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use twinpath_linux::process::die_with_thread;

use crate::wait_until;

/// A running child, killed when this is dropped or when this process dies.
///
/// It dereferences to [`Child`], for its id and its pipes.
#[derive(Debug)]
pub struct Process {
    child: Child,
    /// Keeps the thread that forked the child waiting.
    _parent: mpsc::Sender<()>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        die_with_thread(command);
        // The kernel signals the child when the forking *thread* ends, and ours may end before
        // the guard does. So the command is lent to a thread that lasts as long as the guard.
        let mut lent = mem::replace(command, Command::new(""));
        let (started, outcome) = mpsc::channel();
        let (parent, dropped) = mpsc::channel::<()>();
        thread::spawn(move || {
            let child = lent.spawn();
            let _ = started.send((lent, child));
            let _ = dropped.recv();
        });
        let child;
        (*command, child) = outcome.recv()?;
        Ok(Self {
            child: child.with_context(|| format!("cannot start {:?}", command.get_program()))?,
            _parent: parent,
        })
    }

    /// Sends a signal. It is an error if the child has exited.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once the child is reaped its id may be somebody else's.
        let status = self.child.try_wait()?;
        ensure!(status.is_none(), "the process has ended: {status:?}");
        Ok(kill(Pid::from_raw(self.child.id().try_into()?), signal)?)
    }

    /// Waits for the child to exit. It is an error if it still runs after `timeout`.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<ExitStatus> {
        let ended = wait_until(timeout, || !matches!(self.child.try_wait(), Ok(None)));
        ensure!(ended, "the process still runs after {timeout:?}");
        Ok(self.child.wait()?)
    }
}

impl Deref for Process {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.child
    }
}

impl DerefMut for Process {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.child
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
