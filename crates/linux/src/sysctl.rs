//! Per-interface sysctls.

use std::path::PathBuf;
use std::{env, fs, io};

use anyhow::{Context, Result};

use crate::{Family, Link};

/// How much Linux keeps for a neighbour while it resolves its address.
pub const UNRESOLVED_BYTES: &str = "unres_qlen_bytes";

/// Whether Linux forwards packets of `family` that arrive on `link`.
pub fn forwarding(link: &Link, family: Family) -> Result<bool> {
    match family {
        Family::V4 => Ok(get(family, &link.name, "forwarding")? != 0),
        // An interface's own `forwarding` only makes it act as a router in
        // neighbour discovery. Older kernels lack `force_forwarding`, and one
        // without IPv6 lacks both.
        Family::V6 => {
            let is_set = |interface, name| match read(&key(family, interface, name)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
                _ => get(family, interface, name).map(|value| value != 0),
            };
            Ok(is_set("all", "forwarding")? || is_set(&link.name, "force_forwarding")?)
        }
    }
}

/// The reverse-path filter in force on `link`: 0 for none, 1 for strict, 2 for loose.
pub fn rp_filter(link: &Link) -> Result<i32> {
    Ok(get(Family::V4, "all", "rp_filter")?.max(get(Family::V4, &link.name, "rp_filter")?))
}

/// The value of `net.FAMILY.conf.INTERFACE.NAME`, or of [`UNRESOLVED_BYTES`]. The interface may be "all".
pub fn get(family: Family, interface: &str, name: &str) -> Result<i32> {
    let key = key(family, interface, name);
    read(&key).with_context(|| format!("cannot read /proc/sys/{}", key.escape_debug()))
}

/// Written with slashes, a form that sysctl(8) takes too, and in which the dot
/// of `eth0.7` is no separator.
pub fn key(family: Family, interface: &str, name: &str) -> String {
    let family = match family {
        Family::V4 => "ipv4",
        Family::V6 => "ipv6",
    };
    let group = if name == UNRESOLVED_BYTES {
        "neigh"
    } else {
        "conf"
    };
    format!("net/{family}/{group}/{interface}/{name}")
}

pub fn read(key: &str) -> io::Result<i32> {
    fs::read_to_string(format!("/proc/sys/{key}"))?
        .trim()
        .parse()
        .map_err(io::Error::other)
}

pub fn write(key: &str, value: i32) -> io::Result<()> {
    fs::write(writable(key), value.to_string())
}

/// Where to write `key`. A container's /proc/sys is read-only, and its runtime mounts nothing
/// over it, so a writable one must be elsewhere.
pub fn writable(key: &str) -> PathBuf {
    let folder = env::var_os("TWINPATH_SYSCTL_DIR").filter(|folder| !folder.is_empty());
    PathBuf::from(folder.unwrap_or("/proc/sys".into())).join(key)
}
