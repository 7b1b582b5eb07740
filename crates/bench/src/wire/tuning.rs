//! Puts a port's driver on the cores that a layout gives it, and undoes that afterwards.
//!
//! A veth receives in a softirq on the sender's CPU, so the generator would pay for the device's
//! work. Its NAPI is therefore made a thread, which is pinned. Like a softirq that thread runs
//! ahead of every program on its core, and like a NIC's interrupt it is moderated: waking it for
//! each packet would cost more than the packet.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::sched::sched_setaffinity;
use nix::unistd::Pid;
use twinpath_lab::{Link, Offload};
use twinpath_linux::{Mount, process};
use twinpath_xsk::Interface;

use super::contender::skip;
use crate::harness::cpu::cpu_set;

/// Changes to ports. Dropping it undoes them.
#[derive(Default)]
pub(super) struct Tuning {
    /// Files and what they held, oldest first.
    written: Vec<(PathBuf, String)>,
    /// Offloads, and whether they were on.
    switched: Vec<(Link, Offload, bool)>,
    /// The paths in `written` lead through these.
    mounts: Vec<Mount>,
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
        self.switch(port, Offload::Gro, true)?;
        // With this on, what the veth sends bypasses the NAPI of a peer that has no XDP program.
        self.switch(port, Offload::TxChecksum, false)?;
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
            if let Err(cause) = process::make_realtime(thread) {
                let cause = cause.desc();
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

    /// Has Linux hand each flow of `port` to one of `cpus` (RPS), or with a `flow_table` of that
    /// size, to the one that last read from its socket (RFS).
    pub fn spread(&mut self, port: &Link, cpus: &[usize], flow_table: u32) -> Result<()> {
        let queues = fs::read_dir(self.folder(port)?.join("queues"))?.flatten();
        let queues = queues.filter(|it| it.file_name().to_string_lossy().starts_with("rx-"));
        let queues: Vec<_> = queues.map(|it| it.path()).collect();
        let flows = flow_table.div_ceil(queues.len().max(1) as u32);
        for queue in queues {
            self.write(queue.join("rps_cpus"), &mask(cpus))?;
            self.write(queue.join("rps_flow_cnt"), &flows.to_string())?;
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

    fn switch(&mut self, port: &Link, offload: Offload, on: bool) -> Result<()> {
        if port.offload(offload)? != on {
            port.set_offload(offload, on)?;
            self.switched.push((port.clone(), offload, !on));
        }
        Ok(())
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
        let mount = port.namespace().run(|| Mount::new("sysfs", &[]));
        let mount = mount.context("cannot open a sysfs")?;
        let folder = mount.path().join("class/net").join(port.name());
        self.mounts.push(mount);
        Ok(folder)
    }
}

impl Drop for Tuning {
    fn drop(&mut self) {
        for (path, old) in self.written.iter().rev() {
            let _ = fs::write(path, old);
        }
        for (port, offload, was_on) in &self.switched {
            let _ = port.set_offload(*offload, *was_on);
        }
    }
}

/// The size of RFS's table of sockets. It belongs to the whole machine, so it is never set here.
pub(super) fn flow_table() -> Result<u32> {
    let text = fs::read_to_string("/proc/sys/net/core/rps_sock_flow_entries")
        .map_err(|_| skip("RFS's table cannot be seen from this network namespace"))?;
    match text.trim().parse()? {
        0 => Err(skip(
            "RFS needs `sysctl net.core.rps_sock_flow_entries=32768`",
        )),
        size => Ok(size),
    }
}

/// As sysfs takes a set of CPUs.
fn mask(cpus: &[usize]) -> String {
    let mut words = vec![0u32; cpus.iter().max().map_or(0, |last| last / 32) + 1];
    for cpu in cpus {
        words[cpu / 32] |= 1 << (cpu % 32);
    }
    let words: Vec<_> = words.iter().rev().map(|it| format!("{it:x}")).collect();
    words.join(",")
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

#[cfg(test)]
mod tests {
    use twinpath_lab::{Namespace, Veth, require_root};

    use super::*;

    #[test]
    fn a_mask_has_a_word_for_each_32_cpus() {
        assert_eq!(mask(&[1, 2]), "6");
        assert_eq!(mask(&[0, 31, 68]), "10,0,80000001");
    }

    #[test]
    fn flows_are_spread_on_every_queue_until_the_tuning_goes() -> Result<()> {
        require_root!();
        let namespace = Namespace::new()?;
        let (port, _) = (Veth::new().queues(2)).connect(&namespace, "a", &namespace, "b")?;
        let mut onlooker = Tuning::default();
        let queues = onlooker.folder(&port)?.join("queues");
        let settings = || {
            ["rx-0/rps_cpus", "rx-1/rps_cpus", "rx-1/rps_flow_cnt"].map(|file| {
                let text = fs::read_to_string(queues.join(file)).unwrap();
                text.trim().trim_start_matches(['0', ',']).to_owned()
            })
        };
        let before = settings();
        let mut tuning = Tuning::default();
        tuning.spread(&port, &[0], 1024)?;
        assert_eq!(settings(), ["1", "1", "512"]);
        drop(tuning);
        assert_eq!(settings(), before);
        Ok(())
    }
}
