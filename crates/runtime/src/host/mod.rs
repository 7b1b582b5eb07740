//! Twinpath's view of Linux: its interfaces, routes and neighbours, the
//! settings that twinpath changes, and what this process may do.
//!
//! Everything here acts on the network namespace of the calling thread.
//! /sys/class/net shows that of whoever mounted it, so only `sysfs` goes there.

pub mod cpus;
pub mod ethtool;
mod links;
mod lookup;
mod mirror;
mod neighbours;
pub(crate) mod netlink;
mod nexthops;
mod own_routes;
mod peer;
mod policy;
mod privileges;
mod routes;
mod settings;
mod stacking;
pub mod sysctl;
mod sysfs;
mod tap;
#[cfg(test)]
mod tests;
mod tun;

use std::net::IpAddr;

pub use links::{Link, LinkKind, Links, Macvlan, veth_peer};
pub use lookup::{Lookup, Way};
pub use mirror::Mirror;
pub use neighbours::{Neighbour, NeighbourKey};
pub use nexthops::NextHop;
pub use own_routes::{Mark, OwnRoute, everywhere};
pub use peer::peer_has;
pub use privileges::{Capability, privileges};
pub use routes::{Route, Target};
pub use settings::{Change, Settings};
pub use stacking::{Stack, Stacking};
pub use sysfs::queue_interrupts;
pub use tap::{Tap, TapFault};
pub use tun::Tun;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// As `ip link` writes it.
pub fn mac_text(mac: Mac) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

/// A version of IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl Family {
    /// The family that `address` belongs to.
    pub fn of(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(_) => Self::V4,
            IpAddr::V6(_) => Self::V6,
        }
    }
}

/// `text` as one word of a command that an operator can paste.
pub fn shell_word(text: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "/._-=+".contains(c);
    if text.chars().all(plain) {
        text.to_owned()
    } else if text.contains(|c: char| c.is_control() || c == '\'') {
        format!("$'{}'", text.as_bytes().escape_ascii())
    } else {
        format!("'{text}'")
    }
}
