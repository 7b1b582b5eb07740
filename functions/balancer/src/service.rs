//! A load-balanced service as a value.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
pub use twinpath_core::claims::Mode;
use twinpath_rules::rule::{TCP, UDP};

use crate::health::Check;

/// A backend of a service: the protocol, the service's address and the backend's.
pub type Member = (u8, SocketAddr, SocketAddr);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub fn number(self) -> u8 {
        match self {
            Self::Tcp => TCP,
            Self::Udp => UDP,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        twinpath_rules::rule::Protocol::Number(self.number()).fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Backend {
    /// Of the service's IP version, unless packets are wrapped.
    pub address: SocketAddr,
    /// Its share of new flows, relative to the other backends. With 0 it takes none.
    pub weight: u16,
    /// It takes no new flows, whatever its weight.
    pub drain: bool,
}

impl Backend {
    /// One of the weight 1.
    pub fn new(address: SocketAddr) -> Self {
        Self {
            address,
            weight: 1,
            drain: false,
        }
    }

    /// Whether its configuration lets it take new flows.
    pub fn is_willing(&self) -> bool {
        self.weight > 0 && !self.drain
    }
}

/// What a backend is chosen by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Affinity {
    /// The whole flow.
    None,
    /// The client's address.
    Client,
}

/// Other nodes balance a service too, so its backends' replies are translated even without a session.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Shared {
    /// The host's own addresses. Replies to them are not.
    pub host: Vec<IpAddr>,
}

/// An address that clients connect to, and the servers that answer for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    /// What clients connect to.
    pub address: SocketAddr,
    pub protocol: Protocol,
    /// No address appears twice. May be empty.
    pub backends: Vec<Backend>,
    pub mode: Mode,
    /// What backends see packets come from; some of each of their IP versions, unless the mode is
    /// [`Mode::Dnat`].
    pub sources: Vec<IpAddr>,
    /// The interfaces whose addresses the runtime adds to those, in the mode [`Mode::Snat`].
    pub source_interfaces: Vec<String>,
    pub affinity: Affinity,
    pub health: Option<Arc<Check>>,
    /// Only in the mode [`Mode::Dnat`].
    pub shared: Option<Shared>,
    /// The most sessions that it may have.
    pub max_sessions: Option<u32>,
}

impl Service {
    pub fn new(address: SocketAddr, protocol: Protocol, backends: Vec<Backend>) -> Self {
        Self {
            address,
            protocol,
            backends,
            mode: Mode::Dnat,
            sources: Vec::new(),
            source_interfaces: Vec::new(),
            affinity: Affinity::None,
            health: None,
            shared: None,
            max_sessions: None,
        }
    }

    /// Whether it has no source to translate to, and so takes no new flows.
    pub fn lacks_source(&self) -> bool {
        self.mode == Mode::Snat && self.sources.is_empty()
    }

    /// Names one of its backends among those of all services.
    pub fn member(&self, backend: &Backend) -> Member {
        (self.protocol.number(), self.address, backend.address)
    }
}
