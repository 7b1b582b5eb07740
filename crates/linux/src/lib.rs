//! Safe access to the parts of Linux that twinpath uses. It knows nothing of the network functions
//! or the data path, and it holds the `unsafe` system calls so that the crates above have none.
//!
//! ```no_run
//! use twinpath_linux::{Family, Mirror, sysctl};
//!
//! let mut mirror = Mirror::new()?;
//! let forwards = sysctl::forwarding(mirror.links().named("eth0")?, Family::V4)?;
//! // Later, whenever poll(2) finds the mirror's descriptor readable:
//! if mirror.update()?.routes {
//!     println!("{} routes", mirror.routes().count());
//! }
//! # anyhow::Ok(())
//! ```
//!
//! | to | use |
//! |---|---|
//! | follow interfaces, routes and neighbours | [`Mirror`], which holds [`Links`] and [`Routes`] |
//! | ask Linux one question, or change something | [`Lookup`], or else [`netlink`], [`tc`] and [`conntrack`] |
//! | read or change an interface's settings | [`ethtool`], [`sysctl`], [`sysfs`] |
//! | give packets to Linux, or take them from it | [`Tap`], [`Tun`], [`PacketSocket`], [`LinkSocket`] |
//! | see who else uses the network | [`sockets`], [`bpf`], [`sockopt`] |
//! | learn about the machine | [`Kernel`], [`privileges()`], [`cpus`], [`perf`], [`bpffs`], [`NamespaceId`] |
//! | start, stop and watch processes | [`Signals`], [`process`], [`Mount`] |
//!
//! # Which network namespace
//! A namespace belongs to a thread. Every call acts on that of the calling thread, and a value that
//! holds a socket stays with the namespace in which it was made. That is why files are read under
//! /proc/thread-self/net, and not /proc/net. /sys/class/net shows the namespace of whoever mounted
//! it, so go there only through [`sysfs::Sysfs`].
//!
//! # Who waits
//! Nothing here leaves a thread running. [`Mirror`], [`netlink::Subscription`], [`Signals`] and
//! [`Tun`] have a descriptor for the caller's own event loop. Other calls wait for the kernel's
//! answer, which for a dump of a large table takes a while.
//!
//! # Who undoes a change
//! Devices and mounts go with their value, and with a process that is killed. Settings and routes
//! stay, so the caller records the original before it changes one.

#![allow(unsafe_code)]

pub mod bpf;
pub mod bpffs;
pub mod conntrack;
pub mod cpus;
pub mod ethtool;
mod links;
mod lookup;
mod mirror;
mod mount;
mod namespace;
mod neighbours;
pub mod netlink;
mod nexthops;
mod packet_socket;
mod peer;
pub mod perf;
mod policy;
mod privileges;
pub mod process;
mod release;
mod routes;
mod signals;
pub mod sockets;
pub mod sockopt;
pub mod sysctl;
pub mod sysfs;
mod tap;
pub mod tc;
#[cfg(test)]
mod tests;
mod tun;

use std::net::IpAddr;

pub use links::stacking::{Stack, Stacking, Tag};
pub use links::{Link, LinkKind, Links, Macvlan, link_name, veth_peer};
pub use lookup::{Lookup, Way};
pub use mirror::{Changes, MANY_ROUTES, Mirror, News, Snapshot};
pub use mount::Mount;
pub use namespace::NamespaceId;
pub use neighbours::{Neighbour, NeighbourKey};
pub use nexthops::NextHop;
pub use nix::sys::signal::Signal;
pub use packet_socket::{LinkSocket, PacketSocket};
pub use peer::peer_has;
pub use policy::OWN_TABLES;
pub use privileges::{Capability, privileges};
pub use release::Kernel;
pub use routes::{Route, Routes, Target};
pub use signals::{Signals, without_signals};
pub use sysfs::queue_interrupts;
pub use tap::{Tap, TapFault};
pub use tun::{RouteError, Tun};

pub type Mac = [u8; 6];

/// As `ip link` writes it.
pub fn mac_text(mac: Mac) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    V4,
    V6,
}

impl Family {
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
