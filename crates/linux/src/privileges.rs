//! The capabilities that twinpath needs, and how to come by them.

use std::os::unix::fs::MetadataExt;
use std::{env, fmt, fs};

use anyhow::{Context, Result, bail};

use crate::shell_word;

const CAP_SYS_ADMIN: u32 = 21;
/// The inode number that Linux reserves for the initial user namespace.
const USER_NS_INIT_INO: u64 = 0xEFFF_FFFD;

/// A capability that twinpath uses, with Linux's number for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Capability {
    /// For attaching programs, the TAP device, neighbours and settings.
    NetAdmin = 12,
    /// For AF_XDP sockets.
    NetRaw = 13,
    /// For packet buffers beyond RLIMIT_MEMLOCK.
    IpcLock = 14,
    /// For the verifier to allow what a fast program does.
    Perfmon = 38,
    /// For loading programs and making maps.
    Bpf = 39,
}

impl Capability {
    pub const ALL: [Self; 5] = [
        Self::NetAdmin,
        Self::Bpf,
        Self::Perfmon,
        Self::NetRaw,
        Self::IpcLock,
    ];
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NetAdmin => "CAP_NET_ADMIN",
            Self::NetRaw => "CAP_NET_RAW",
            Self::IpcLock => "CAP_IPC_LOCK",
            Self::Perfmon => "CAP_PERFMON",
            Self::Bpf => "CAP_BPF",
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Privileges {
    effective: u64,
    in_user_namespace: bool,
}

pub fn privileges() -> Result<Privileges> {
    const STATUS: &str = "/proc/thread-self/status";
    let status =
        fs::read(STATUS).with_context(|| format!("cannot read {STATUS}; is /proc mounted?"))?;
    let effective = String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok())
        .with_context(|| format!("{STATUS} shows no capabilities"))?;
    let in_user_namespace =
        fs::metadata("/proc/self/ns/user").is_ok_and(|ns| ns.ino() != USER_NS_INIT_INO);
    Ok(Privileges {
        effective,
        in_user_namespace,
    })
}

impl Privileges {
    /// Whether Linux would grant what `capability` guards.
    pub fn has(&self, capability: Capability) -> bool {
        let bit = |number: u32| self.effective >> number & 1 != 0;
        let held = bit(capability as u32);
        // The last three are checked against the initial user namespace.
        match capability {
            Capability::NetAdmin | Capability::NetRaw => held,
            _ if self.in_user_namespace => false,
            Capability::IpcLock => held,
            Capability::Bpf | Capability::Perfmon => held || bit(CAP_SYS_ADMIN),
        }
    }

    /// Those of [`Capability::ALL`] that the thread lacks.
    pub fn missing(&self) -> Vec<Capability> {
        Capability::ALL
            .into_iter()
            .filter(|&capability| !self.has(capability))
            .collect()
    }

    /// Fails, with the cure, if any of `needed` is missing.
    pub fn require(&self, needed: &[Capability]) -> Result<()> {
        let missing = self
            .missing()
            .into_iter()
            .filter(|capability| needed.contains(capability));
        let missing: Vec<_> = missing.map(|capability| capability.to_string()).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let cure = if self.in_user_namespace {
            "run it as the host's own root: capabilities in a user namespace, \
             such as a rootless container's, do not count for BPF"
                .to_owned()
        } else if nix::unistd::geteuid().is_root() {
            format!(
                "it is root with reduced capabilities; give its container or service {}",
                missing.join(", ")
            )
        } else {
            // setcap replaces the file's whole set, so name them all.
            let all = Capability::ALL.map(|capability| capability.to_string().to_lowercase());
            let program = env::current_exe().unwrap_or_else(|_| "twinpath".into());
            format!(
                "run it with sudo, or grant them once with `sudo setcap {}+ep {}`",
                all.join(","),
                shell_word(&program.to_string_lossy())
            )
        };
        bail!("this process lacks {}\nhelp: {cure}", missing.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::Capability::*;
    use super::*;

    #[test]
    fn sys_admin_stands_for_bpf_and_perfmon() {
        let admin = Privileges {
            effective: 1 << CAP_SYS_ADMIN,
            in_user_namespace: false,
        };
        assert_eq!(admin.missing(), [NetAdmin, NetRaw, IpcLock]);
        admin.require(&[Bpf, Perfmon]).unwrap();
    }

    #[test]
    fn root_of_a_user_namespace_cannot_load_bpf() {
        let rootless = Privileges {
            effective: u64::MAX,
            in_user_namespace: true,
        };
        assert_eq!(rootless.missing(), [Bpf, Perfmon, IpcLock]);
        assert!(
            rootless
                .require(&[Bpf])
                .unwrap_err()
                .to_string()
                .contains("user namespace")
        );
    }
}
