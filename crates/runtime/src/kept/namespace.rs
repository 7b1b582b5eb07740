//! Tells network namespaces apart, and finds one again.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::{fmt, thread};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Namespace {
    /// No other has it before the next boot.
    cookie: u64,
    /// By this it can be found, but a later namespace may have the same.
    inode: u64,
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.cookie, self.inode)
    }
}

impl Namespace {
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split(' ').map(|word| word.parse().ok());
        let (cookie, inode) = (numbers.next()??, numbers.next()??);
        Some(Self { cookie, inode })
    }

    /// This thread's.
    pub fn current() -> Result<Self> {
        let (socket, mut cookie) = (UnixDatagram::unbound()?, 0u64);
        let (fd, value) = (socket.as_raw_fd(), (&raw mut cookie).cast());
        let (level, option, mut size) = (libc::SOL_SOCKET, libc::SO_NETNS_COOKIE, 8);
        // SAFETY: the kernel writes `size` bytes at most, to `cookie`.
        Errno::result(unsafe { libc::getsockopt(fd, level, option, value, &mut size) })
            .context("cannot tell which network namespace this is")?;
        let inode = fs::metadata("/proc/thread-self/ns/net").map_or(0, |it| it.ino());
        Ok(Self { cookie, inode })
    }

    /// Does `work` inside it. `None` if it has neither a name nor a process that this one can see,
    /// or if this one may not enter it.
    pub fn visit<T: Send>(self, work: impl FnOnce() -> T + Send) -> Option<T> {
        if Self::current().ok() == Some(self) {
            return Some(work());
        }
        let list = |folder| fs::read_dir(folder).into_iter().flatten().flatten();
        let named = list("/run/netns").map(|it| it.path());
        let mut paths = named.chain(list("/proc").map(|it| it.path().join("ns/net")));
        let path = paths.find(|path| fs::metadata(path).is_ok_and(|it| it.ino() == self.inode))?;
        let inside = || {
            setns(File::open(path).ok()?, CloneFlags::CLONE_NEWNET).ok()?;
            (Self::current().ok()? == self).then(work)
        };
        let outcome = thread::scope(|scope| scope.spawn(inside).join());
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
