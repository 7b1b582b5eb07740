//! The ssh connection over which a command was given.

use std::fs;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

/// More than any chain of shells, and an end to one that changes while it is read.
const MAX_ANCESTORS: usize = 64;

/// An ssh connection to this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ssh {
    /// The far end.
    pub client: SocketAddr,
    /// This one.
    pub server: SocketAddr,
}

impl Ssh {
    /// That of this process. sudo clears the environment, so it asks the ancestors too.
    pub fn of_caller() -> Option<Self> {
        let ancestors = std::iter::successors(Some("self".to_owned()), |pid| {
            let status = fs::read(format!("/proc/{pid}/status")).ok()?;
            let status = String::from_utf8_lossy(&status);
            let parent = status.lines().find_map(|it| it.strip_prefix("PPid:"))?;
            Some(parent.trim().to_owned())
        });
        ancestors.take(MAX_ANCESTORS).find_map(|pid| {
            let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
            let mut variables = environment.split(|&byte| byte == 0);
            let value = variables.find_map(|it| it.strip_prefix(b"SSH_CONNECTION="))?;
            Self::parse(std::str::from_utf8(value).ok()?)
        })
    }

    fn parse(value: &str) -> Option<Self> {
        let mut words = value.split(' ');
        let mut end = || {
            let without_zone = words.next()?.split('%').next()?;
            let address = without_zone.parse::<IpAddr>().ok()?.to_canonical();
            Some(SocketAddr::new(address, words.next()?.parse().ok()?))
        };
        let (client, server) = (end()?, end()?);
        Some(Self { client, server })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zones_and_mapped_addresses_are_understood() {
        let ends = |value| Ssh::parse(value).map(|it| format!("{} {}", it.client, it.server));
        let zoned = ends("fe80::2%eth0 5 fe80::1%eth0 22");
        assert_eq!(zoned.as_deref(), Some("[fe80::2]:5 [fe80::1]:22"));
        let mapped = ends("::ffff:192.0.2.2 5 ::ffff:192.0.2.1 22");
        assert_eq!(mapped.as_deref(), Some("192.0.2.2:5 192.0.2.1:22"));
        assert_eq!(ends("UNKNOWN 65535 UNKNOWN 65535"), None);
    }
}
