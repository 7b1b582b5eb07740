//! Which file systems take pins, and for how long.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::stat::{major, minor};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use nix::unistd::{AccessFlags, eaccess};

use super::folder::Folder;

pub(crate) const CURE: &str = "mount a bpffs outside any `ip netns exec` or container, as with \
     `mount -t bpf bpf /run/bpf`, let this user write it, and name it as `pin_dir`";

/// What would become of an instance's pins. Each but the first has its reason.
pub(crate) enum Outlook {
    Lasting,
    /// They would go with the mount namespace.
    Mortal(String),
    Impossible(String),
}

/// A bpffs in a `mountinfo` file.
#[derive(Debug, PartialEq)]
struct Mount {
    device: String,
    point: PathBuf,
    /// It came here from another mount namespace.
    propagated: bool,
}

/// The kernel writes blanks and backslashes in octal.
fn unescape(word: &str) -> PathBuf {
    let mut parts = word.split('\\');
    let mut bytes = parts.next().unwrap_or("").as_bytes().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.extend(u8::from_str_radix(digits, 8));
        bytes.extend(rest.as_bytes());
    }
    OsString::from_vec(bytes).into()
}

fn parse(mountinfo: &str) -> Vec<Mount> {
    let mount = |line: &str| {
        let (fields, source) = line.split_once(" - ")?;
        let fields: Vec<_> = fields.split(' ').collect();
        let [_, _, device, _, point, _, ref tags @ ..] = fields[..] else {
            return None;
        };
        source.starts_with("bpf ").then(|| Mount {
            device: device.into(),
            point: unescape(point),
            propagated: tags.iter().any(|tag| tag.starts_with("master:")),
        })
    };
    mountinfo.lines().filter_map(mount).collect()
}

fn mounts_of(process: &str) -> Option<Vec<Mount>> {
    let bytes = fs::read(format!("/proc/{process}/mountinfo")).ok()?;
    Some(parse(&String::from_utf8_lossy(&bytes)))
}

/// Where this process sees one.
pub(super) fn mount_points() -> impl Iterator<Item = PathBuf> {
    mounts_of("self").into_iter().flatten().map(|it| it.point)
}

/// Whether `path` exists, on one.
pub(super) fn has(path: &Path) -> bool {
    statfs(path).is_ok_and(|it| it.filesystem_type() == BPF_FS_MAGIC)
}

/// For the instance `name`, whose folder need not exist. It changes nothing.
pub(crate) fn outlook(pin_dir: &Path, name: &str) -> Outlook {
    let folder = Folder::of(pin_dir, name);
    let mut ancestors = folder.path().ancestors();
    let nearest = ancestors.find(|it| it.exists()).unwrap_or(Path::new("."));
    let pin_dir = pin_dir.display();
    if !has(nearest) {
        return Outlook::Impossible(format!("{pin_dir} is not a bpffs"));
    }
    if let Err(cause) = eaccess(nearest, AccessFlags::W_OK | AccessFlags::X_OK) {
        let (path, cause) = (nearest.display(), cause.desc());
        return Outlook::Impossible(format!("cannot write {path}: {cause}"));
    }
    let device = fs::metadata(nearest).map_or(0, |it| it.dev());
    let device = format!("{}:{}", major(device), minor(device));
    let ours = mounts_of("self").unwrap_or_default();
    // Who cannot see the first process cannot tell.
    if ours.iter().any(|it| it.device == device && it.propagated)
        || mounts_of("1").is_none_or(|all| all.iter().any(|it| it.device == device))
    {
        return Outlook::Lasting;
    }
    Outlook::Mortal(format!(
        "the bpffs of {pin_dir} is mounted only in this process's mount namespace, \
         so the pins, and forwarding, will end with that"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bpffs_is_listed_and_its_path_is_unescaped() {
        let mountinfo = "27 32 0:25 / /sys rw shared:7 - sysfs bpf rw\n\
                         40 27 0:31 / /run/a\\040b\\134 rw shared:9 master:2 - bpf none rw\n";
        let mount = Mount {
            device: "0:31".into(),
            point: "/run/a b\\".into(),
            propagated: true,
        };
        assert_eq!(parse(mountinfo), [mount]);
    }
}
