//! Anonymous network namespaces, and ways into them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use twinpath_linux::process::{die_with_thread, start_in};

/// A new namespace copies these from the machine. Tests must not depend on them.
const IPV4_SETTINGS: [(&str, &str); 2] = [("forwarding", "0"), ("rp_filter", "0")];
/// Addresses work at once, and no timer sends frames in the middle of a test.
const IPV6_SETTINGS: [(&str, &str); 2] = [("accept_dad", "0"), ("router_solicitations", "0")];

/// A network namespace. Clones refer to the same one.
///
/// It goes, with its interfaces, when the last handle, socket, thread and process in it has gone.
/// Only the network is private: `/sys/class/net` still shows the namespace that mounted it, and
/// `/proc/net` that of the main thread (read `/proc/thread-self/net`).
#[derive(Clone, Debug)]
pub struct Namespace(Arc<OwnedFd>);

impl Namespace {
    /// Makes a namespace with `lo` up. Forwarding, reverse path filtering, duplicate address
    /// detection and router solicitations are off.
    pub fn new() -> Result<Self> {
        let home = Self::current()?;
        unshare(CloneFlags::CLONE_NEWNET)
            .context("cannot make a network namespace: that takes root, with CAP_SYS_ADMIN")?;
        let namespace = Self::current();
        home.enter();
        let namespace = namespace?;

        namespace.set_on_all_links("ipv4", &IPV4_SETTINGS)?;
        namespace.set_on_all_links("ipv6", &IPV6_SETTINGS)?;
        namespace.link("lo")?.set_up()?;
        Ok(namespace)
    }

    /// Like [`new`](Self::new), with IPv6 off. Its interfaces send nothing unasked, not even
    /// multicast listener reports, so frames can be counted exactly.
    pub fn without_ipv6() -> Result<Self> {
        let namespace = Self::new()?;
        namespace.set_on_all_links("ipv6", &[("disable_ipv6", "1")])?;
        Ok(namespace)
    }

    /// Calls `work` on this thread, inside the namespace. Sockets that it opens and threads that
    /// it starts stay inside.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Return(Namespace);
        impl Drop for Return {
            fn drop(&mut self) {
                self.0.enter();
            }
        }

        let _home = Return(Self::current().expect("a thread can open its own namespace"));
        self.enter();
        work()
    }

    /// Starts a thread inside the namespace.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> JoinHandle<T> {
        self.run(|| thread::spawn(work))
    }

    /// Calls `work` inside the namespace, on a thread that sees /proc/sys as a container does.
    pub fn with_read_only_sysctls<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let thread = self.spawn(|| {
            let none = None::<&str>;
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
            mount(Some("/proc/sys"), "/proc/sys", none, MsFlags::MS_BIND, none)?;
            let flags = MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY;
            mount(none, "/proc/sys", none, flags, none)?;
            Ok(work())
        });
        (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// A command that starts inside the namespace, and is killed when the thread that started it
    /// ends. To leave it running in the background, use [`Process`](crate::Process).
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        start_in(&mut command, self.0.clone());
        die_with_thread(&mut command);
        command
    }

    /// Reads a setting such as `net.ipv4.ip_forward`. If an interface's name holds a dot,
    /// separate the parts with slashes.
    pub fn sysctl(&self, key: &str) -> Result<String> {
        let path = sysctl_path(key)?;
        let value = self
            .run(|| fs::read_to_string(path))
            .with_context(|| format!("cannot read {key}"))?;
        Ok(value.trim_end().to_owned())
    }

    /// Changes a setting under `net`. The others belong to the whole machine, and are refused.
    pub fn set_sysctl(&self, key: &str, value: &str) -> Result<()> {
        let path = sysctl_path(key)?;
        self.run(|| fs::write(path, value))
            .with_context(|| format!("cannot set {key} to {value}"))
    }

    pub fn enable_forwarding(&self) -> Result<()> {
        self.set_on_all_links("ipv4", &[("forwarding", "1")])?;
        self.set_on_all_links("ipv6", &[("forwarding", "1")])
    }

    fn set_on_all_links(&self, family: &str, settings: &[(&str, &str)]) -> Result<()> {
        // The kernel may have been booted without IPv6.
        if !self.run(|| Path::new("/proc/sys/net").join(family).exists()) {
            return Ok(());
        }
        for (name, value) in settings {
            for links in ["all", "default", "lo"] {
                self.set_sysctl(&format!("net.{family}.conf.{links}.{name}"), value)?;
            }
        }
        Ok(())
    }

    pub(crate) fn current() -> Result<Self> {
        let file = File::open("/proc/thread-self/ns/net").context("is /proc mounted?")?;
        Ok(Self(Arc::new(file.into())))
    }

    /// Carrying on in the wrong namespace could touch the machine's own interfaces: panic instead.
    fn enter(&self) {
        setns(self, CloneFlags::CLONE_NEWNET).expect("cannot enter a network namespace");
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn sysctl_path(key: &str) -> Result<PathBuf> {
    let relative = if key.contains('/') {
        key.to_owned()
    } else {
        key.replace('.', "/")
    };
    anyhow::ensure!(
        relative.starts_with("net/") && !relative.contains(".."),
        "{key:?} is no setting of a network namespace: those begin with `net.`"
    );
    Ok(Path::new("/proc/sys").join(relative))
}
