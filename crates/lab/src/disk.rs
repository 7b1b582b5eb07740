//! A file system that a test can fill.

use std::ffi::CStr;
use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::PathBuf;
use std::{process, ptr};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;

const FSOPEN_CLOEXEC: u32 = 1;
const FSMOUNT_CLOEXEC: u32 = 1;
const FSCONFIG_SET_STRING: u32 = 1;
const FSCONFIG_CMD_CREATE: u32 = 6;
const BALLAST: &str = "ballast";

/// A tmpfs of 1 MiB. It is mounted nowhere, so it goes with this process.
pub struct SmallDisk(OwnedFd);

impl SmallDisk {
    /// An empty one.
    pub fn new() -> Result<Self> {
        // SAFETY: the name is a C string.
        let made = unsafe { libc::syscall(libc::SYS_fsopen, c"tmpfs".as_ptr(), FSOPEN_CLOEXEC) };
        let context = descriptor(made).context("cannot make a tmpfs")?;
        let fd = context.as_raw_fd();
        let configure = |command: u32, words: [Option<&CStr>; 2]| {
            let [key, value] = words.map(|word| word.map_or(ptr::null(), CStr::as_ptr));
            // SAFETY: each pointer is null or a C string.
            Errno::result(unsafe { libc::syscall(libc::SYS_fsconfig, fd, command, key, value, 0) })
        };
        configure(FSCONFIG_SET_STRING, [Some(c"size"), Some(c"1m")])?;
        configure(FSCONFIG_CMD_CREATE, [None, None])?;
        // SAFETY: it takes no pointer.
        let mounted = unsafe { libc::syscall(libc::SYS_fsmount, fd, FSMOUNT_CLOEXEC, 0) };
        Ok(Self(descriptor(mounted)?))
    }

    /// Its root, for any process of root.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd()).into()
    }

    /// Takes up every free block.
    pub fn fill(&self) -> Result<()> {
        let path = self.path().join(BALLAST);
        let mut ballast = OpenOptions::new().append(true).create(true).open(path)?;
        loop {
            match ballast.write_all(&[0; 4096]) {
                Err(full) if full.kind() == ErrorKind::StorageFull => return Ok(()),
                outcome => outcome?,
            }
        }
    }

    /// Gives back what [`fill`](Self::fill) took.
    pub fn make_room(&self) -> Result<()> {
        Ok(fs::remove_file(self.path().join(BALLAST))?)
    }
}

fn descriptor(returned: libc::c_long) -> io::Result<OwnedFd> {
    let fd = Errno::result(returned)?;
    // SAFETY: a system call has just opened it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}
