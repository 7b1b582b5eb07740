//! The checks that concern no one interface.

use std::fs;
use std::path::Path;

use anyhow::Result;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::unistd::{AccessFlags, access};
use socket2::{Socket, Type};
use twinpath_core::pinned::{self, Outlook};
use twinpath_host::{self as host, Capability, Kernel};

use super::Level::{Note, Problem, Unknown, Warning};
use super::{Finding, Seen, named, ok};

fn read(path: &str) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

pub(super) fn examine(kernel: &Kernel, policy: &[String], pin_dir: &Path) -> Result<Vec<Finding>> {
    let privileges = host::privileges()?;
    let needs = |level: super::Level, needed: &[Capability], what: &str| {
        let refusal = privileges.require(needed).err()?.to_string();
        let (lack, cure) = refusal.split_once("\nhelp: ")?;
        Some(level.with(format!("{lack}, which {what} needs"), cure))
    };
    let to_run = [Capability::NetAdmin, Capability::Bpf, Capability::Perfmon];
    let lacking = needs(Warning, &to_run, "`run`")
        .or_else(|| needs(Warning, &[Capability::NetRaw], "the user engine"));
    let held = || ok("enough for both engines");
    let locked = locked_memory(privileges.has(Capability::IpcLock))?;
    let free = read("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
    let transparent = read("/sys/kernel/mm/transparent_hugepage/enabled");
    Ok(named([
        ("kernel", version(kernel)),
        ("privileges", lacking.unwrap_or_else(held)),
        ("af_xdp", af_xdp()),
        ("tun", tun()),
        ("locked_memory", locked),
        ("huge_pages", huge_pages(free, transparent)),
        ("policy_routing", policy_routing(policy)),
        ("pin_dir", pins(pin_dir)),
    ]))
}

fn version(kernel: &Kernel) -> Seen {
    let found = format!("Linux {}", kernel.0);
    match kernel.is_at_least([6, 1]) {
        true => ok(found),
        false => Problem.with(found + " is too old", "boot Linux 6.1 or later"),
    }
}

/// A socket that is never bound touches no interface.
fn af_xdp() -> Seen {
    match Socket::new(libc::AF_XDP.into(), Type::RAW, None) {
        Ok(_) => ok("sockets can be made"),
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => Warning.with(
            "there are no AF_XDP sockets, so only the kernel engine can run",
            "use a kernel with CONFIG_XDP_SOCKETS; in a container or service, allow that address family",
        ),
        Err(error) => Unknown.with(
            format!("cannot try a socket: {error}"),
            "run this with sudo",
        ),
    }
}

fn tun() -> Seen {
    match access("/dev/net/tun", AccessFlags::R_OK | AccessFlags::W_OK) {
        Ok(()) => ok("/dev/net/tun is accessible"),
        Err(error) => Warning.with(
            format!(
                "the user engine and the UPF need /dev/net/tun: {}",
                error.desc()
            ),
            "run `modprobe tun`, and give this user or container access to the device",
        ),
    }
}

fn locked_memory(exempt: bool) -> Result<Seen> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    Ok(match exempt || limit == RLIM_INFINITY {
        true => ok("not limited"),
        false => Note.with(
            format!(
                "limited to {} KiB, and the user engine locks 6 or 12 MiB a queue",
                limit >> 10
            ),
            "grant CAP_IPC_LOCK, or raise `ulimit -l`",
        ),
    })
}

fn huge_pages(free: Option<String>, transparent: Option<String>) -> Seen {
    let cure = "reserve 6 for each queue, as with `sysctl -w vm.nr_hugepages=64`";
    match (free.as_deref(), transparent) {
        (Some(free), _) if free != "0" => ok(format!("{free} of 2 MiB are free")),
        (_, Some(mode)) if !mode.contains("[never]") => {
            ok("none is reserved, so frames get transparent ones")
        }
        (None, None) => Unknown.with(
            "/sys shows no huge pages",
            "mount /sys, or use a kernel that has them",
        ),
        _ => Note.with("there are none, which slows the user engine", cure),
    }
}

fn pins(pin_dir: &Path) -> Seen {
    match pinned::outlook(pin_dir, "default") {
        Outlook::Lasting => ok(format!(
            "{} keeps programs past their process",
            pin_dir.display()
        )),
        Outlook::Mortal(why) => Warning.with(why, pinned::CURE),
        Outlook::Impossible(why) => Note.with(
            format!("forwarding would end with the process: {why}"),
            pinned::CURE,
        ),
    }
}

fn policy_routing(policy: &[String]) -> Seen {
    if policy.is_empty() {
        return ok("no rules or VRFs");
    }
    Warning.with(
        format!(
            "Linux would route what twinpath forwards, which is slower: {}",
            policy.join("; ")
        ),
        "if they do not concern that traffic, set `policy_rules = \"ignore\"`",
    )
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;

    #[test]
    fn versions_compare_by_number() {
        for (release, level) in [
            ("5.15.0-91-generic", Problem),
            ("6.0.19", Problem),
            ("6.1.0-18-amd64", Level::Ok),
            ("6.12-rc1", Level::Ok),
            ("10.0", Level::Ok),
        ] {
            assert_eq!(version(&Kernel(release.into())).0, level, "{release}");
        }
    }

    #[test]
    fn either_kind_of_huge_page_will_do() {
        let level = |free: &str, mode: &str| huge_pages(Some(free.into()), Some(mode.into())).0;
        assert_eq!(level("8", "always madvise [never]"), Level::Ok);
        assert_eq!(level("0", "always [madvise] never"), Level::Ok);
        assert_eq!(level("0", "always madvise [never]"), Note);
        assert_eq!(huge_pages(None, None).0, Unknown);
    }
}
