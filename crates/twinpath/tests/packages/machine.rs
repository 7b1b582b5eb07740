//! A throwaway machine with a real systemd, made of namespaces. `machine.sh` boots it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use twinpath_core::status::Status;
use twinpath_lab::{Namespace, Process, require_program, require_root, skip};

use crate::fixture::{eventually, succeed};

/// The defaults, which a test's configuration replaces unless it names them.
pub const USUAL_FOLDERS: &str = "state_dir = '/var/lib/twinpath'\npin_dir = '/sys/fs/bpf'\n";

/// Runs its further arguments in the cgroup that the first names.
const IN_CGROUP: &str = r#"echo 0 >"$0/cgroup.procs" && exec "$@""#;

/// The fields go in order: the end of its process 1 ends all that runs in it.
pub struct Machine {
    unshare: Process,
    cgroup: Cgroup,
    folder: TempDir,
}

impl Machine {
    /// Boots it with the interfaces of `network`. None if the test must be skipped.
    pub fn boot(network: &Namespace) -> Result<Option<Self>> {
        require_root!();
        require_program!("systemctl");
        let Some(cgroup) = Cgroup::new()? else {
            skip!("needs a mounted cgroup2");
        };
        let folder = TempDir::new()?;
        let mut command = network.command("sh");
        (command.args(["-c", IN_CGROUP]).arg(&cgroup.0))
            .args("unshare --mount --pid --cgroup --ipc --uts --kill-child".split(' '))
            .arg(checkout("crates/twinpath/tests/packages/machine.sh"))
            .arg(folder.path());
        let mut machine = Self {
            unshare: Process::spawn(&mut command)?,
            cgroup,
            folder,
        };
        eventually("systemd runs", || {
            let ended = machine.unshare.try_wait()?;
            ensure!(ended.is_none(), "the machine did not boot: {ended:?}");
            // Any earlier, a command would meet the real root.
            let name = fs::read_to_string(format!("/proc/{}/comm", machine.init()));
            Ok(name.is_ok_and(|name| name == "systemd\n")
                && machine.run("systemctl is-active basic.target").is_ok())
        })?;
        Ok(Some(machine))
    }

    /// The id of its process 1, as seen from outside, or nothing.
    fn init(&self) -> String {
        let id = self.unshare.id();
        let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children"));
        children.unwrap_or_default().trim().to_owned()
    }

    /// How one of its absolute paths is reached from outside.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.init()).into()
    }

    /// Copies a file or a folder into it.
    pub fn put(&self, from: impl AsRef<Path>, to: &str) -> Result<()> {
        let mut copy = Command::new("cp");
        succeed(copy.arg("-r").arg(from.as_ref()).arg(self.path(to))).map(drop)
    }

    fn command(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        (command.args(["-c", IN_CGROUP]))
            .arg(self.cgroup.0.join("init.scope"))
            .args(["nsenter", "--all", "--target", &self.init()])
            .args(["bash", "-euo", "pipefail", "-c", script])
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command
    }

    /// Runs a script of bash as its root. That must succeed; gives its output.
    pub fn run(&self, script: &str) -> Result<String> {
        let output = self.attempt(script)?;
        let [out, err] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        ensure!(output.status.success(), "{script}\nfailed:\n{out}{err}");
        Ok(out.trim_end().to_owned())
    }

    pub fn attempt(&self, script: &str) -> Result<Output> {
        Ok(self.command(script).output()?)
    }

    /// That of its instance `name`.
    pub fn status(&self, name: &str) -> Result<Status> {
        let json = self.run(&format!("twinpath status --json --name {name}"))?;
        Ok(serde_json::from_str(&json)?)
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let journal = self.run("journalctl --output short-precise --lines 150");
        let journal = journal.unwrap_or_default();
        println!(
            "the journal of {}:\n{journal}",
            self.folder.path().display()
        );
    }
}

/// A new cgroup under this process's, with no controller.
struct Cgroup(PathBuf);

impl Cgroup {
    fn new() -> Result<Option<Self>> {
        let mounts = fs::read_to_string("/proc/self/mounts")?;
        let mut mounts = mounts.lines().map(|it| it.split(' ').collect::<Vec<_>>());
        let Some(mount) = mounts.find(|fields| fields[2] == "cgroup2") else {
            return Ok(None);
        };
        let own = fs::read_to_string("/proc/self/cgroup")?;
        let own = own.lines().find_map(|line| line.strip_prefix("0::"));
        let (own, unique) = (own.context("in no cgroup2")?, fastrand::u64(..));
        let path = format!("{}{own}/twinpath-test-{unique:016x}", mount[1]);
        fs::create_dir(&path).with_context(|| format!("cannot make {path}"))?;
        Ok(Some(Self(path.into())))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        fn remove(cgroup: &Path) -> bool {
            for child in fs::read_dir(cgroup).into_iter().flatten().flatten() {
                if child.path().is_dir() {
                    remove(&child.path());
                }
            }
            fs::remove_dir(cgroup).is_ok()
        }
        let _ = eventually("the cgroup is empty", || Ok(remove(&self.0)));
    }
}

/// A path in the checkout.
pub fn checkout(path: &str) -> PathBuf {
    (Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")).join(path)
}
