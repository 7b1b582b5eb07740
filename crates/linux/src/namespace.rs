//! Tells network namespaces apart, and finds one again.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::{fmt, io, thread};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};

use crate::sockopt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
/// Names a network namespace, in a form that can be stored.
pub struct NamespaceId {
    /// No other has it before the next boot.
    cookie: u64,
    /// By this it can be found, but a later namespace may have the same.
    inode: u64,
}

impl fmt::Display for NamespaceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.cookie, self.inode)
    }
}

impl NamespaceId {
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split(' ').map(|word| word.parse().ok());
        let (cookie, inode) = (numbers.next()??, numbers.next()??);
        Some(Self { cookie, inode })
    }

    /// What tells this thread's from all others until the next boot.
    pub fn current_cookie() -> io::Result<u64> {
        let (socket, mut cookie) = (UnixDatagram::unbound()?, [0; 8]);
        // SAFETY: the value is a number.
        unsafe { sockopt::get(socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE, &mut cookie) }?;
        Ok(u64::from_ne_bytes(cookie))
    }

    pub fn current() -> Result<Self> {
        let cookie =
            Self::current_cookie().context("cannot tell which network namespace this is")?;
        let inode = fs::metadata("/proc/thread-self/ns/net").map_or(0, |it| it.ino());
        Ok(Self { cookie, inode })
    }

    /// Does `work` inside it. `None` if it has neither a name nor a process that this one can see,
    /// or if this one may not enter it.
    pub fn visit<T: Send>(self, work: impl FnOnce() -> T + Send) -> Option<T> {
        if Self::current().ok() == Some(self) {
            return Some(work());
        }
        let is_it = |path: &PathBuf| fs::metadata(path).is_ok_and(|it| it.ino() == self.inode);
        let file = File::open(in_sight().find(is_it)?).ok()?;
        inside(&file, || (Self::current().ok()? == self).then(work))?
    }
}

/// A path for each namespace that has a name, and for that of each process.
pub(crate) fn in_sight() -> impl Iterator<Item = PathBuf> {
    let list = |folder| fs::read_dir(folder).into_iter().flatten().flatten();
    let named = list("/run/netns").map(|it| it.path());
    named.chain(list("/proc").map(|it| it.path().join("ns/net")))
}

/// Does `work` on a thread in `namespace`. `None` without CAP_SYS_ADMIN.
pub(crate) fn inside<T: Send>(namespace: &File, work: impl FnOnce() -> T + Send) -> Option<T> {
    let enter = || {
        setns(namespace, CloneFlags::CLONE_NEWNET)
            .ok()
            .map(|()| work())
    };
    let outcome = thread::scope(|scope| scope.spawn(enter).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
