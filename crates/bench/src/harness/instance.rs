//! `twinpath run`, as a child process in a namespace.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};
use tempfile::TempDir;
use twinpath_core::control::Client;
use twinpath_lab::{ConfigFile, Namespace, Process, Signal};

use super::PATIENCE;
use super::interrupt::{Closed, Interrupt, Interrupted};

/// Millions of rules take their time.
const TO_START: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Where root's instances have their socket and their lock.
const CONTROL_FOLDER: &str = "/run/twinpath";

/// A running instance. Dropping it stops it, and removes its files.
pub struct Instance {
    pub name: String,
    pub control: Client,
    process: Process,
    file: ConfigFile,
}

impl Instance {
    /// Runs `config`, which has no `name`, and calls `work` once packets are handled. An error that
    /// may be the instance's comes with its log.
    pub fn with<T>(
        namespace: &Namespace,
        config: &str,
        interrupt: &Interrupt,
        work: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let command = namespace.command(super::program()?);
        let mut instance = Self::start(command, "demo", Self::folder("demo")?, config, interrupt)?;
        work(&instance)
            .and_then(|result| instance.stop().map(|()| result))
            .map_err(|error| instance.explain(error))
    }

    /// A place for an instance's files. `purpose` is a word for its name.
    pub fn folder(purpose: &str) -> Result<TempDir> {
        tempfile::Builder::new()
            .prefix(&format!("twinpath-{purpose}-"))
            .permissions(Permissions::from_mode(0o700))
            .tempdir()
            .map_err(|e| anyhow!("{e}\nhelp: set TMPDIR to a folder that can be written"))
            .context("cannot make a temporary folder")
    }

    /// Has `command`, which is `twinpath`, run `config` in `folder`. It returns once packets are
    /// handled.
    pub fn start(
        command: Command,
        purpose: &str,
        folder: TempDir,
        config: &str,
        interrupt: &Interrupt,
    ) -> Result<Self> {
        let mut instance = Self::spawn(command, purpose, folder, config)?;
        let pause = || interrupt.sleep_until(Instant::now() + POLL_INTERVAL);
        match (instance.process).wait_for_start(TO_START, || instance.control.counters(), pause) {
            Ok(()) => Ok(instance),
            Err(error) => Err(instance.explain(error)),
        }
    }

    fn spawn(mut command: Command, purpose: &str, folder: TempDir, config: &str) -> Result<Self> {
        // The process id alone could be that of a demo in another container.
        let name = format!("{purpose}-{}-{:04x}", process::id(), fastrand::u16(..));
        // Neither is the machine's, so an instance that is killed leaves nothing there.
        let folders = "dataplane = { state_dir = \"state\", pin_dir = \"pins\",";
        let config = config.replace("dataplane = {", folders);
        let file = ConfigFile::named(name.clone(), folder, &config)?;

        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            // A terminal signals its whole group, and the demo alone decides when this stops.
            .process_group(0);
        Ok(Self {
            control: Client::new(&name),
            name,
            process: file.launch(command, &[])?,
            file,
        })
    }

    /// Asks it to end, and waits for that.
    pub fn stop(&mut self) -> Result<()> {
        if self.process.try_wait()?.is_none() {
            self.process.signal(Signal::SIGTERM)?;
        }
        let status = self.process.wait_timeout(PATIENCE);
        let status = status.context("the instance did not stop")?;
        ensure!(status.success(), "the instance failed ({status})");
        Ok(())
    }

    /// Stops it, and adds its log to an error that may be its fault.
    pub fn explain(&mut self, error: Error) -> Error {
        if error.is::<Interrupted>() || error.is::<Closed>() {
            return error;
        }
        let ending = match self.stop() {
            Ok(()) => String::new(),
            Err(failure) => format!("{failure:#}"),
        };
        let log = self.file.log();
        anyhow!("{error:#}\n\nThe instance's log:\n{log}{ending}")
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // All else that it has set up goes with the namespace, so it may as well end at once.
        let _ = self.process.kill();
        let _ = self.process.wait();
        for kind in ["sock", "lock"] {
            let file = format!("{}.{kind}", self.name);
            let _ = fs::remove_file(Path::new(CONTROL_FOLDER).join(file));
        }
    }
}
