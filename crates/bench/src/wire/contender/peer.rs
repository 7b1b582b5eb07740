//! Another program as a contender.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;
use twinpath_lab::{Process, Signal, scaled};

use super::{Site, installed};
use crate::harness::interrupt::Interrupt;

const PATIENCE: Duration = Duration::from_secs(30);
const LOG: &str = "log";

/// A running program whose output is kept. Dropping it asks it to end, and then makes it.
pub struct Peer {
    process: Process,
    /// How much of the output has been searched.
    read: usize,
    folder: TempDir,
}

impl Peer {
    /// Starts `program` on the site.
    pub fn spawn(site: &Site, program: &Path, args: &[impl AsRef<OsStr>]) -> Result<Self> {
        let folder = TempDir::with_prefix("twinpath-bench-")?;
        let log = File::create(folder.path().join(LOG))?;
        let mut command = site.command(installed("stdbuf", "coreutils")?)?;
        command
            .arg("-oL")
            .arg(program)
            .args(args)
            .env("RUNTIME_DIRECTORY", folder.path())
            // libxdp's dispatcher costs a call for each packet, and leaves pins.
            .env("LIBXDP_SKIP_DISPATCHER", "1")
            .stdin(Stdio::piped())
            .stdout(log.try_clone()?)
            .stderr(log);
        Ok(Self {
            process: Process::spawn(&mut command)?,
            read: 0,
            folder,
        })
    }

    /// Writes a line to its input.
    pub fn say(&mut self, line: &str) -> Result<()> {
        let input = self.process.stdin.as_mut().context("it has no input")?;
        writeln!(input, "{line}").context("it has ended")
    }

    /// Waits for the next line that holds `text`, and gives what follows that in the line.
    pub fn expect(&mut self, text: &str, interrupt: Option<&Interrupt>) -> Result<String> {
        let deadline = Instant::now() + scaled(PATIENCE);
        loop {
            let ended = self.process.try_wait()?;
            let log = fs::read(self.folder.path().join(LOG))?;
            let lines = log[self.read..].split_inclusive(|&byte| byte == b'\n');
            for line in lines.filter(|line| line.ends_with(b"\n")) {
                self.read += line.len();
                if let Some((_, rest)) = String::from_utf8_lossy(line).split_once(text) {
                    return Ok(rest.trim().to_owned());
                }
            }
            if ended.is_some() || Instant::now() > deadline {
                let log = String::from_utf8_lossy(&log);
                let mut last: Vec<_> = log.lines().map(str::trim).rev().take(4).collect();
                last.reverse();
                let what = ended.map_or("does not answer", |_| "has ended");
                bail!("it {what}, after these lines:\n  {}", last.join("\n  "));
            }
            interrupt.map(Interrupt::check).transpose()?;
            thread::sleep(Duration::from_millis(2));
        }
    }

    /// Ends it without asking.
    pub fn kill(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }

    /// Fails if it has ended.
    pub fn check(&mut self) -> Result<()> {
        match self.process.try_wait()? {
            Some(status) => bail!("it has ended ({status})"),
            None => Ok(()),
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // Only a program that ends by itself takes its XDP program off the port.
        if self.process.signal(Signal::SIGINT).is_ok() {
            let _ = self.process.wait_timeout(PATIENCE);
        }
    }
}
