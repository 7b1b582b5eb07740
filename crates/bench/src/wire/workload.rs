//! The jobs that contenders are given. Rules and traffic come from the same streams, so that every
//! contender has the same rules, and every rule is hit.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use twinpath_basic::Demand;

use super::network::DEVICE;
use super::{Directions, Fate, Stream};

/// The balancer's service, which is UDP. Its address is routed to the device, and not its own.
pub(crate) const SERVICE: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(203, 0, 113, 10), 53);
/// Its backends, of equal weight.
pub(crate) const BACKENDS: [SocketAddrV4; 4] = [backend(1), backend(2), backend(3), backend(4)];

/// Where local UDP goes.
pub(crate) const DISCARD: SocketAddrV4 = SocketAddrV4::new(DEVICE[0], 9);

/// What is dropped comes from 10.0.0.0/8.
const BLOCKED: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(10, 0, 0, 0), 1024);
const BLOCKED_ADDRESSES: u32 = 1 << 24;

const fn backend(host: u8) -> SocketAddrV4 {
    SocketAddrV4::new(Ipv4Addr::new(198, 19, 0, host), 5353)
}

/// A job for the device under test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Workload {
    /// Swap the Ethernet addresses, and drop.
    Drop,
    /// Swap them, and send back.
    Macswap,
    /// Work the UDP checksum out so many times, and do as [`Self::Macswap`].
    Cpu(u32),
    /// Touch a random line in an array of so many KiB, and do as [`Self::Macswap`].
    Memory(u32),
    /// Forward by the routes.
    Router,
    /// Drop so many flows, each by a rule for its 5-tuple.
    Firewall(u32),
    /// Drop what comes from so many addresses.
    Blocklist(u32),
    /// Spread so many sessions over backends, by translating their destination.
    Balancer(u32),
    /// Be the UPF of static sessions.
    Upf(Directions),
    /// A balancer with 10,000 sessions, on a host that has traffic of its own.
    Local(Steering),
    /// A firewall, and behind it a balancer.
    Flood {
        /// As with [`Self::Firewall`].
        rules: u32,
        /// As with [`Self::Balancer`].
        sessions: u32,
    },
}

/// What the NIC does for the placement `split`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Steering {
    /// Nothing: XDP tells local traffic from the rest.
    Off,
    /// It gives each of the two its own queues.
    Queues,
    /// It also takes each local flow to its application's core.
    Flows,
}

impl Steering {
    /// The CPUs for local traffic, and those for workers.
    pub(crate) fn divide(self, cpus: &[usize]) -> (&[usize], &[usize]) {
        match self {
            Self::Queues if cpus.len() > 1 => cpus.split_at(cpus.len() / 2),
            Self::Flows if cpus.len() > 1 => (cpus, &cpus[cpus.len() - 1..]),
            _ => (cpus, cpus),
        }
    }
}

impl Workload {
    /// Fails if a number is out of range.
    pub(crate) fn check(&self) -> Result<()> {
        let within = |count: u32, most: u32, what: &str| {
            ensure!(
                (1..=most).contains(&count),
                "there can be 1 to {most} {what}, and not {count}"
            );
            Ok(())
        };
        match *self {
            Self::Drop | Self::Macswap | Self::Router => Ok(()),
            Self::Cpu(checksums) => within(checksums, Demand::MAX.checksums, "checksums"),
            Self::Memory(kib) => within(kib, Demand::MAX.memory_kib, "KiB"),
            Self::Upf(_) | Self::Local(_) => Ok(()),
            Self::Firewall(rules) => within(rules, 8_000_000, "rules"),
            Self::Blocklist(sources) => within(sources, 4_000_000, "blocked sources"),
            Self::Balancer(sessions) => within(sessions, 8_000_000, "sessions"),
            Self::Flood { rules, sessions } => {
                Self::Firewall(rules).check()?;
                Self::Balancer(sessions).check()
            }
        }
    }

    /// The flows that rules must drop. Their sources are far apart, as no table should get to
    /// merge them.
    pub(crate) fn blocked(&self) -> Option<Stream> {
        let (Self::Firewall(flows) | Self::Blocklist(flows) | Self::Flood { rules: flows, .. }) =
            *self
        else {
            return None;
        };
        let gap = BLOCKED_ADDRESSES / flows.max(1);
        Some(Stream {
            flows,
            source: BLOCKED,
            addresses: flows,
            // An odd step varies the lowest bits too.
            step: gap.saturating_sub(1) | 1,
            ..Stream::new(Fate::Drop)
        })
    }

    /// The clients of [`SERVICE`].
    pub(crate) fn balanced(&self) -> Option<Stream> {
        let sessions = match *self {
            Self::Balancer(sessions) | Self::Flood { sessions, .. } => sessions,
            Self::Local(_) => 10_000,
            _ => return None,
        };
        Some(Stream {
            flows: sessions,
            destination: SERVICE,
            ..Stream::new(Fate::Pass)
        })
    }

    /// All its traffic, in equal shares.
    pub(crate) fn streams(&self) -> Vec<Stream> {
        match self {
            Self::Upf(directions) => directions.streams(),
            Self::Local(_) => {
                let local = Stream {
                    destination: DISCARD,
                    ..Stream::new(Fate::Local)
                };
                self.balanced().into_iter().chain([local]).collect()
            }
            Self::Drop => vec![Stream::new(Fate::Drop)],
            Self::Macswap | Self::Cpu(_) | Self::Memory(_) | Self::Router => {
                vec![Stream::new(Fate::Pass)]
            }
            Self::Firewall(_) | Self::Blocklist(_) | Self::Balancer(_) | Self::Flood { .. } => {
                self.blocked().into_iter().chain(self.balanced()).collect()
            }
        }
    }
}
