//! The file systems in which BPF objects are pinned.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::stat::{major, minor};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use procfs::process::{MountInfo, MountOptFields};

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
        let info = MountInfo::from_line(line).ok()?;
        let is_master = |tag: &MountOptFields| matches!(tag, MountOptFields::Master(_));
        (info.fs_type == "bpf").then(|| Mount {
            device: info.majmin,
            point: unescape(&info.mount_point.to_string_lossy()),
            propagated: info.opt_fields.iter().any(is_master),
        })
    };
    mountinfo.lines().filter_map(mount).collect()
}

fn mounts_of(process: &str) -> Option<Vec<Mount>> {
    let bytes = fs::read(format!("/proc/{process}/mountinfo")).ok()?;
    Some(parse(&String::from_utf8_lossy(&bytes)))
}

/// Where this process sees one.
pub fn mount_points() -> impl Iterator<Item = PathBuf> {
    mounts_of("self").into_iter().flatten().map(|it| it.point)
}

/// Whether `path` exists, on one.
pub fn has(path: &Path) -> bool {
    statfs(path).is_ok_and(|it| it.filesystem_type() == BPF_FS_MAGIC)
}

/// Whether the bpffs of `path` is mounted outside this process's mount namespace too.
pub fn outlasts_this_namespace(path: &Path) -> bool {
    let device = fs::metadata(path).map_or(0, |it| it.dev());
    let device = format!("{}:{}", major(device), minor(device));
    let ours = mounts_of("self").unwrap_or_default();
    // Who cannot see the first process cannot tell.
    ours.iter().any(|it| it.device == device && it.propagated)
        || mounts_of("1").is_none_or(|all| all.iter().any(|it| it.device == device))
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
