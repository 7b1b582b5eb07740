//! The ssh connection over which a command was given.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use twinpath_linux::process::inherited;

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
        inherited("SSH_CONNECTION").find_map(|value| Self::parse(value.to_str()?))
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
