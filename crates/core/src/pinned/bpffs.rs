//! Whether an instance's folder takes pins, and for how long.

use std::path::Path;

use nix::unistd::{AccessFlags, eaccess};
use twinpath_linux::bpffs;

use super::folder::Folder;

pub const CURE: &str = "mount a bpffs outside any `ip netns exec` or container, as with \
     `mount -t bpf bpf /run/bpf`, let this user write it, and name it as `pin_dir`";

/// What would become of an instance's pins. Each but the first has its reason.
pub enum Outlook {
    Lasting,
    /// They would go with the mount namespace.
    Mortal(String),
    Impossible(String),
}

/// For the instance `name`, whose folder need not exist. It changes nothing.
pub fn outlook(pin_dir: &Path, name: &str) -> Outlook {
    let folder = Folder::of(pin_dir, name);
    let mut ancestors = folder.path().ancestors();
    let nearest = ancestors.find(|it| it.exists()).unwrap_or(Path::new("."));
    let pin_dir = pin_dir.display();
    if !bpffs::has(nearest) {
        return Outlook::Impossible(format!("{pin_dir} is not a bpffs"));
    }
    if let Err(cause) = eaccess(nearest, AccessFlags::W_OK | AccessFlags::X_OK) {
        let (path, cause) = (nearest.display(), cause.desc());
        return Outlook::Impossible(format!("cannot write {path}: {cause}"));
    }
    if bpffs::outlasts_this_namespace(nearest) {
        return Outlook::Lasting;
    }
    Outlook::Mortal(format!(
        "the bpffs of {pin_dir} is mounted only in this process's mount namespace, \
         so the pins, and forwarding, will end with that"
    ))
}
