//! Puts a port's driver on the cores that a layout gives it, and undoes that afterwards.
//!
//! A veth receives in a softirq on the sender's CPU, so the generator would pay for the device's
//! work. Its NAPI is therefore made a thread, which is pinned. Like a softirq that thread runs
//! ahead of every program on its core, and like a NIC's interrupt it is moderated: waking it for
//! each packet would cost more than the packet.

use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::sched::sched_setaffinity;
use nix::unistd::Pid;
use twinpath_lab::{Link, Offload};
use twinpath_xsk::Interface;

use super::cpu::cpu_set;

/// Changes to ports. Dropping it undoes them.
#[derive(Default)]
pub(super) struct Tuning {
    /// Files and what they held, oldest first.
    written: Vec<(PathBuf, String)>,
    without_gro: Vec<Link>,
    /// The paths in `written` lead through these.
    mounts: Vec<OwnedFd>,
    threads: Vec<i32>,
    pub notes: Vec<String>,
}

pub(super) fn driver_of(port: &Link) -> String {
    let interface = port.namespace().run(|| Interface::by_name(port.name()));
    let driver = interface.as_ref().ok().and_then(Interface::driver);
    driver.unwrap_or("an unknown driver").to_owned()
}

impl Tuning {
    /// If `port` is a veth, has each of its queues received on the next of `cpus`.
    pub fn thread_veth(&mut self, port: &Link, cpus: &[usize], moderation_us: u32) -> Result<()> {
        if driver_of(port) != "veth" {
            return Ok(());
        }
        // With GRO, the NAPI and its thread outlast any XDP program.
        if !port.offload(Offload::Gro)? {
            port.set_offload(Offload::Gro, true)?;
            self.without_gro.push(port.clone());
        }
        let folder = self.folder(port)?;
        let others = napi_threads(port);
        self.write(folder.join("threaded"), "1")?;
        let mut threads = napi_threads(port);
        threads.retain(|thread| !others.contains(thread));
        if threads.is_empty() {
            self.notes.push(
                "the veth's threads could not be pinned: a container does not see them".into(),
            );
        }
        for thread in threads {
            let cpu = cpus[self.threads.len() % cpus.len()];
            sched_setaffinity(Pid::from_raw(thread), &cpu_set(&[cpu])?)
                .context("cannot pin a veth's thread")?;
            let lowest = libc::sched_param { sched_priority: 1 };
            // SAFETY: the kernel reads one `sched_param`.
            if unsafe { libc::sched_setscheduler(thread, libc::SCHED_FIFO, &lowest) } != 0 {
                let cause = Errno::last().desc();
                self.notes
                    .push(format!("the veth's threads have no priority: {cause}"));
            }
            self.threads.push(thread);
        }
        self.defer_interrupts(port, moderation_us)
    }

    /// Has the driver look for more packets after `microseconds`, twice, before it sleeps.
    pub fn defer_interrupts(&mut self, port: &Link, microseconds: u32) -> Result<()> {
        if microseconds == 0 {
            return Ok(());
        }
        let folder = self.folder(port)?;
        let timeout_ns = u64::from(microseconds) * 1000;
        self.write(folder.join("gro_flush_timeout"), &timeout_ns.to_string())?;
        self.write(folder.join("napi_defer_hard_irqs"), "2")
    }

    /// Spreads a NIC's interrupts over `cpus`.
    pub fn pin_interrupts(&mut self, port: &Link, cpus: &[usize]) -> Result<()> {
        let folder = self.folder(port)?;
        // A virtio device's interrupts are those of its PCI parent.
        let lists = ["device/msi_irqs", "device/../msi_irqs"];
        let list = lists
            .iter()
            .find_map(|at| fs::read_dir(folder.join(at)).ok());
        let mut interrupts = list.map(numbers).unwrap_or_default();
        interrupts.sort_unstable();
        let mut pinned = false;
        for (interrupt, cpu) in interrupts.iter().zip(cpus.iter().cycle()) {
            let path = format!("/proc/irq/{interrupt}/smp_affinity_list");
            pinned |= self.write(path.into(), &cpu.to_string()).is_ok();
        }
        if !pinned {
            self.notes.push(format!(
                "the interrupts of {} could not be pinned, so CPU time may lack the driver's",
                port.name()
            ));
        }
        Ok(())
    }

    /// The CPU time of the veths' threads so far.
    pub fn driver_ns(&self) -> u64 {
        let runtime = |thread| {
            let text = fs::read_to_string(format!("/proc/{thread}/schedstat")).ok()?;
            text.split(' ').next()?.parse::<u64>().ok()
        };
        self.threads.iter().filter_map(runtime).sum()
    }

    fn write(&mut self, path: PathBuf, value: &str) -> Result<()> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let old = fs::read_to_string(&path)
            .and_then(|old| fs::write(&path, value).map(|()| old))
            .with_context(|| format!("cannot set a port's {name} to {value}"))?;
        self.written.push((path, old));
        Ok(())
    }

    /// The port's folder in a sysfs of its own namespace.
    fn folder(&mut self, port: &Link) -> Result<PathBuf> {
        let mount = port.namespace().run(sysfs).context("cannot open a sysfs")?;
        let root = format!("/proc/self/fd/{}", mount.as_raw_fd());
        self.mounts.push(mount);
        Ok(Path::new(&root).join("class/net").join(port.name()))
    }
}

impl Drop for Tuning {
    fn drop(&mut self) {
        for (path, old) in self.written.iter().rev() {
            let _ = fs::write(path, old);
        }
        for port in &self.without_gro {
            let _ = port.set_offload(Offload::Gro, false);
        }
    }
}

/// A mount that is attached nowhere, and goes with its descriptor.
fn sysfs() -> nix::Result<OwnedFd> {
    const CLOEXEC: u32 = 1;
    const FSCONFIG_CMD_CREATE: u32 = 6;
    // SAFETY: the only pointer is to a C string, and each descriptor is new when it is taken.
    unsafe {
        let own = |fd| Errno::result(fd).map(|fd| OwnedFd::from_raw_fd(fd as i32));
        let context = own(libc::syscall(libc::SYS_fsopen, c"sysfs".as_ptr(), CLOEXEC))?;
        let (fd, none) = (context.as_raw_fd(), 0usize);
        let created = libc::syscall(libc::SYS_fsconfig, fd, FSCONFIG_CMD_CREATE, none, none, 0);
        Errno::result(created)?;
        own(libc::syscall(libc::SYS_fsmount, fd, CLOEXEC, 0))
    }
}

fn numbers(folder: fs::ReadDir) -> Vec<i32> {
    let names = folder.flatten().map(|entry| entry.file_name());
    names
        .filter_map(|name| name.to_str()?.parse().ok())
        .collect()
}

/// The threads of all ports of this name, in the order of their queues.
fn napi_threads(port: &Link) -> Vec<i32> {
    let prefix = format!("napi/{}-", port.name());
    let mut ids = fs::read_dir("/proc").map(numbers).unwrap_or_default();
    ids.retain(|id| {
        fs::read_to_string(format!("/proc/{id}/comm")).is_ok_and(|name| name.starts_with(&prefix))
    });
    ids.sort_unstable();
    ids
}
