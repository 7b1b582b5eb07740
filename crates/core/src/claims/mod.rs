//! What a function does with packets, as far as the daemon and other functions must know it.
//!
//! The daemon chooses hooks, guards and placements by these, and functions check by them that they
//! fit together. So neither needs to know a function by name.

mod allow_set;

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::{IpNet, Ipv4Net};
use twinpath_host::Family;
use twinpath_host::filters::{Direction, IpsecPolicy};
use twinpath_rules::rule::{TCP, UDP};

pub use self::allow_set::{AllowSet, Packets};

/// Where tunnels end.
pub const GTPU_PORT: u16 = 2152;

#[derive(Clone)]
pub enum Claims {
    /// It goes by no addresses or ports, and sends nothing by the routes.
    Nothing,
    /// It only lets packets pass, or drops them.
    Filter(AllowSet),
    /// It forwards by the routes.
    Routes,
    /// It sends the flows for these to their backends.
    Services(Vec<Service>),
    /// It hides inside hosts behind this.
    Pool(Pool),
    /// It wraps and unwraps subscribers' packets.
    Tunnels(Tunnels),
    /// It may do anything. If it `rewrites`, it may have any source translated at TC egress.
    Unknown { rewrites: bool },
}

/// How packets get to a backend, and replies back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The destination is translated.
    Dnat,
    /// So is the source, which brings replies back whatever the backend's routes.
    Snat,
    /// Packets are wrapped in IP, and replies go straight to the client.
    Dsr,
}

#[derive(Clone)]
pub struct Service {
    pub address: SocketAddr,
    pub protocol: u8,
    pub mode: Mode,
    pub backends: Vec<SocketAddr>,
    /// Where the host connects for health probes.
    pub probed: Vec<SocketAddr>,
    /// What the backends see packets come from, unless the mode is [`Mode::Dnat`].
    pub sources: Vec<IpAddr>,
    /// Those whose addresses are added to `sources`.
    pub source_interfaces: Vec<String>,
    pub source_ports: RangeInclusive<u16>,
    /// It must be told the host's own addresses.
    pub spares_host: bool,
}

#[derive(Clone)]
pub struct Pool {
    pub inside: Vec<Ipv4Net>,
    /// The destinations that see inside addresses.
    pub except: Vec<Ipv4Net>,
    pub addresses: Vec<Ipv4Addr>,
    /// Those whose addresses are added to `addresses`.
    pub interfaces: Vec<String>,
    /// Empty if that is not known.
    pub outside_interfaces: Vec<String>,
    /// Those that it takes on an address which the host has too.
    pub shared_ports: Vec<RangeInclusive<u16>>,
    /// The protocol and outside end of each.
    pub forwards: Vec<(u8, SocketAddr)>,
}

#[derive(Clone)]
pub struct Tunnels {
    /// The host's addresses at which they end.
    pub ends: Vec<IpAddr>,
    /// Where their signalling arrives, over UDP.
    pub signalling: Vec<SocketAddr>,
    pub subscribers: Vec<IpNet>,
    /// Those that it sends to whatever the routes say.
    pub gateways: Vec<IpAddr>,
    /// Those that are said to face a data network.
    pub network_interfaces: Vec<String>,
}

impl Tunnels {
    /// Whether any tunnel or subscriber uses `family`.
    pub fn speak(&self, family: Family) -> bool {
        let subscribers = self.subscribers.iter().map(IpNet::addr);
        (subscribers.chain(self.ends.iter().copied())).any(|it| Family::of(it) == family)
    }
}

/// Whether `policy` selects any of the tunnels that end at `ends`.
pub fn covers_tunnels(policy: &IpsecPolicy, ends: &[IpAddr]) -> bool {
    let takes = |(value, mask): (u16, u16)| (value ^ GTPU_PORT) & mask == 0;
    let (ours, ports) = match policy.direction {
        Direction::In => (policy.destination, takes(policy.destination_port)),
        Direction::Out => (
            policy.source,
            takes(policy.source_port) && takes(policy.destination_port),
        ),
        Direction::Forward => return false,
    };
    ports && matches!(policy.protocol, 0 | UDP) && ends.iter().any(|it| ours.contains(it))
}

impl Claims {
    pub fn is_filter(&self) -> bool {
        matches!(self, Self::Filter(_))
    }

    pub fn is_unknown(&self) -> bool {
        matches!(self, Self::Unknown { .. })
    }

    /// Whether it may send packets by the routes.
    pub fn may_forward(&self) -> bool {
        !matches!(self, Self::Nothing | Self::Filter(_))
    }

    /// Whether it may rewrite addresses.
    pub fn may_translate(&self) -> bool {
        matches!(
            self,
            Self::Services(_) | Self::Pool(_) | Self::Unknown { .. }
        )
    }

    /// Whether a fragment's fate may depend on the ports in the first one.
    pub fn may_read_ports(&self) -> bool {
        self.is_filter() || self.may_translate()
    }

    /// Whether it makes packets longer.
    pub fn wraps(&self) -> bool {
        self.tunnels().is_some() || self.services().iter().any(|it| it.mode == Mode::Dsr)
    }

    /// Endless, unless it is a filter.
    pub fn allow_set(&self) -> &AllowSet {
        match self {
            Self::Filter(allowed) => allowed,
            _ => AllowSet::ANYTHING,
        }
    }

    pub fn services(&self) -> &[Service] {
        match self {
            Self::Services(services) => services,
            _ => &[],
        }
    }

    pub fn pool(&self) -> Option<&Pool> {
        match self {
            Self::Pool(pool) => Some(pool),
            _ => None,
        }
    }

    pub fn tunnels(&self) -> Option<&Tunnels> {
        match self {
            Self::Tunnels(tunnels) => Some(tunnels),
            _ => None,
        }
    }

    /// The addresses of the backends of those services that have this `mode`.
    pub fn backends(&self, mode: Mode) -> BTreeSet<IpAddr> {
        let services = self.services().iter().filter(|it| it.mode == mode);
        (services.flat_map(|it| &it.backends).map(SocketAddr::ip)).collect()
    }

    /// The addresses that it gives to packets as their source.
    pub fn sources(&self) -> impl Iterator<Item = IpAddr> {
        let pool = self.pool().into_iter().flat_map(|it| &it.addresses);
        let services = self.services().iter().flat_map(|it| &it.sources);
        pool.map(|&it| it.into()).chain(services.copied())
    }

    /// The interfaces that it names in the place of such an address.
    pub fn source_interfaces(&self) -> impl Iterator<Item = &String> {
        let services = self.services().iter().flat_map(|it| &it.source_interfaces);
        (self.pool().into_iter().flat_map(|it| &it.interfaces)).chain(services)
    }

    /// Whether it must be built again when the host's addresses change.
    pub fn follows_addresses(&self) -> bool {
        self.source_interfaces().next().is_some() || self.services().iter().any(|it| it.spares_host)
    }

    /// Whether it drops new flows, as it has no source to give them.
    pub fn lacks_source(&self) -> bool {
        let lacks = |it: &Service| it.mode == Mode::Snat && it.sources.is_empty();
        self.pool().is_some_and(|it| it.addresses.is_empty()) || self.services().iter().any(lacks)
    }

    /// Beside those of its services: the addresses, protocols and ports at which it takes packets
    /// and sends them on.
    pub fn ports(&self) -> Vec<(IpAddr, u8, RangeInclusive<u16>)> {
        let mut all = Vec::new();
        for service in self.services().iter().filter(|it| it.mode == Mode::Snat) {
            let sources = service.sources.iter();
            all.extend(sources.map(|&it| (it, service.protocol, service.source_ports.clone())));
        }
        if let Some(pool) = self.pool() {
            for (ports, protocol) in pool
                .shared_ports
                .iter()
                .flat_map(|it| [(it, TCP), (it, UDP)])
            {
                all.extend(self.sources().map(|it| (it, protocol, ports.clone())));
            }
            let forwards = pool.forwards.iter();
            all.extend(forwards.map(|&(protocol, it)| (it.ip(), protocol, it.port()..=it.port())));
        }
        let ends = self.tunnels().into_iter().flat_map(|it| &it.ends);
        all.extend(ends.map(|&it| (it, UDP, GTPU_PORT..=GTPU_PORT)));
        all
    }
}
