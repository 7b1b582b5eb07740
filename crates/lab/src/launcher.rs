//! Starts `twinpath run`, for tests, demos and benchmarks.

use std::fmt::Display;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use crate::{Process, scaled};

const CONFIG: &str = "twinpath.toml";
const LOG: &str = "log";
const TO_REFUSE: Duration = Duration::from_secs(20);

/// An instance's configuration and its log, in a folder that goes with this value.
pub struct ConfigFile {
    /// The instance's, from the next [`write`](Self::write) on.
    pub name: String,
    folder: TempDir,
}

impl ConfigFile {
    /// For a test: under a name that no other instance has, and for any user to read.
    pub fn new(config: &impl Display) -> Result<Self> {
        let folder = TempDir::new()?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        Self::named(format!("test-{:016x}", fastrand::u64(..)), folder, config)
    }

    /// `config` has no `name` of its own.
    pub fn named(name: String, folder: TempDir, config: &impl Display) -> Result<Self> {
        let file = Self { name, folder };
        file.write(config).map(|()| file)
    }

    /// Replaces the configuration, which a running instance reads at its next reload.
    pub fn write(&self, config: &impl Display) -> Result<()> {
        let path = self.beside(CONFIG);
        fs::write(&path, format!("name = {:?}\n{config}", self.name))
            .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o644)))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// The path of a file in its folder.
    pub fn beside(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Has `program` run it, with a new log. See [`Process::wait_for_start`].
    pub fn launch(&self, program: Command, flags: &[&str]) -> Result<Process> {
        self.spawn(program, flags, LOG)
    }

    /// What the last [`launch`](Self::launch) has logged so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.beside(LOG)).unwrap_or_default()).into_owned()
    }

    /// Runs it with `program`, which is expected to refuse. The log stays as it is.
    pub fn refused_by(&self, program: Command) -> Result<Output> {
        let mut process = self.spawn(program, &[], "refusal")?;
        Ok(Output {
            status: process.wait_timeout(TO_REFUSE)?,
            stdout: Vec::new(),
            stderr: fs::read(self.beside("refusal"))?,
        })
    }

    fn spawn(&self, mut program: Command, flags: &[&str], log: &str) -> Result<Process> {
        program.arg("run").args(flags);
        program.arg("-c").arg(self.beside(CONFIG));
        Process::spawn(program.stderr(File::create(self.beside(log))?))
    }
}

impl Process {
    /// Waits until `ask` gets an answer from this instance, and calls `pause` between the tries.
    pub fn wait_for_start<T>(
        &mut self,
        timeout: Duration,
        ask: impl Fn() -> Result<T>,
        pause: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let deadline = Instant::now() + scaled(timeout);
        loop {
            if let Some(status) = self.try_wait()? {
                bail!("the instance did not start ({status})");
            }
            // Read the clock first, so that a thread that was held up gets one more try.
            match (Instant::now() > deadline, ask()) {
                (_, Ok(_)) => return Ok(()),
                (true, Err(error)) => {
                    return Err(error.context("the instance did not start in time"));
                }
                (false, Err(_)) => pause()?,
            }
        }
    }
}
