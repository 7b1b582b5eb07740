//! A file system that a test can fill.

use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::process;

use anyhow::{Context, Result};
use twinpath_linux::Mount;

const BALLAST: &str = "ballast";

/// A tmpfs of 1 MiB. It is mounted nowhere, so it goes with this process.
pub struct SmallDisk(Mount);

impl SmallDisk {
    pub fn new() -> Result<Self> {
        let mount = Mount::new("tmpfs", &[("size", "1m")]);
        mount.map(Self).context("cannot make a tmpfs")
    }

    /// Its root, for any process of root.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_fd().as_raw_fd()).into()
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
