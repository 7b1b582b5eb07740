//! An interface's folder in sysfs, and the interrupts of its queues.
//!
//! A sysfs shows the network namespace of whoever mounted it. After `nsenter` or `unshare`, `/sys`
//! lacks our interfaces, or has others of the same names, which must not be touched.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::ifaddrs::getifaddrs;

use crate::Mount;

/// A sysfs that shows the calling thread's network namespace.
pub struct Sysfs {
    root: PathBuf,
    _mount: Option<Mount>,
}

impl Sysfs {
    /// `/sys` if that will do, so that a read-only one is respected. Else a mount of its own,
    /// which is in no folder and ends with this value.
    pub fn open() -> io::Result<Self> {
        let shared = Self {
            root: "/sys".into(),
            _mount: None,
        };
        match Self::mount() {
            // Mounts for one namespace share their device number.
            Ok(own) if own.device()? == shared.device()? => Ok(shared),
            Ok(own) => Ok(own),
            Err(_) if shared.shows_our_interfaces()? => Ok(shared),
            Err(_) => Err(io::Error::other(
                "/sys shows another network namespace, and mounting a sysfs needs CAP_SYS_ADMIN",
            )),
        }
    }

    fn mount() -> io::Result<Self> {
        let mount = Mount::new("sysfs", &[])?;
        Ok(Self {
            root: mount.path(),
            _mount: Some(mount),
        })
    }

    fn device(&self) -> io::Result<u64> {
        Ok(fs::metadata(&self.root)?.dev())
    }

    /// Whether it has exactly the interfaces of this namespace, by name, index and address.
    fn shows_our_interfaces(&self) -> io::Result<bool> {
        let mut count = 0;
        for ours in getifaddrs()? {
            let Some(link) = ours.address.as_ref().and_then(|any| any.as_link_addr()) else {
                continue;
            };
            let folder = self.interface(&ours.interface_name);
            let reads = |file, value| read(&folder.join(file)).is_ok_and(|text| text == value);
            if !reads("ifindex", link.ifindex().to_string())
                || (link.halen() == 6 && !reads("address", link.to_string()))
            {
                return Ok(false);
            }
            count += 1;
        }
        let theirs = fs::read_dir(self.root.join("class/net"))?.flatten();
        Ok(theirs.filter(|entry| entry.path().is_dir()).count() == count)
    }

    pub fn interface(&self, name: &str) -> PathBuf {
        self.root.join("class/net").join(name)
    }
}

/// A file's text, without the end of the line.
pub fn read(path: &Path) -> io::Result<String> {
    Ok(fs::read_to_string(path)?.trim().to_owned())
}

/// The interrupt of each receive queue of `interface` that has one of its own, as `(queue, irq)`.
pub fn queue_interrupts(interface: &str) -> io::Result<Vec<(u32, u32)>> {
    let sysfs = Sysfs::open()?;
    let device = sysfs.interface(interface).join("device");
    // A virtio device is a child of the PCI function that has the interrupts.
    let folders = ["msi_irqs", "../msi_irqs"].map(|folder| device.join(folder));
    let Some(irqs) = folders.iter().find_map(|folder| fs::read_dir(folder).ok()) else {
        return Ok(Vec::new());
    };
    let irqs = irqs.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let mut found: Vec<(u32, u32)> = irqs
        .filter_map(|irq: u32| {
            let action = read(&sysfs.root.join(format!("kernel/irq/{irq}/actions"))).ok()?;
            Some((queue_of(&action)?, irq))
        })
        .collect();
    found.sort_unstable();
    // The ports of one PCI function have queues of the same numbers, which cannot be told apart.
    if found.windows(2).any(|pair| pair[0].0 == pair[1].0) {
        found.clear();
    }
    Ok(found)
}

/// The receive queue that a driver means by an interrupt's name.
fn queue_of(action: &str) -> Option<u32> {
    let name = action.split('@').next()?.to_ascii_lowercase();
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let receives = ["rx-", "rx", "-input.", "_comp"];
    (receives.iter().any(|end| stem.ends_with(end)))
        .then(|| name[stem.len()..].parse().ok())
        .flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interrupts_are_known_by_their_names() {
        for (action, queue) in [
            ("i40e-ens1f0-TxRx-12", Some(12)),
            ("eth0-rx-1", Some(1)),
            ("eth0-Tx-Rx-3", Some(3)),
            ("mlx5_comp7@pci:0000:3b:00.0", Some(7)),
            ("virtio2-input.0", Some(0)),
            ("virtio2-output.0", None),
            ("eth0-tx-1", None),
            ("mlx5_async0@pci:0000:3b:00.0", None),
            ("i40e-0000:3b:00.0:misc", None),
            ("eth0", None),
        ] {
            assert_eq!(queue_of(action), queue, "{action}");
        }
    }

    #[test]
    fn another_namespace_s_sysfs_is_not_taken_for_ours() -> anyhow::Result<()> {
        twinpath_lab::require_root!();
        let (ours, theirs) = (
            twinpath_lab::Namespace::new()?,
            twinpath_lab::Namespace::new()?,
        );
        twinpath_lab::Veth::new().connect(&ours, "eth0", &theirs, "eth0")?;
        let sysfs = ours.run(Sysfs::open)?;
        assert!(ours.run(|| sysfs.shows_our_interfaces())?);
        assert!(!theirs.run(|| sysfs.shows_our_interfaces())?);
        Ok(())
    }
}
