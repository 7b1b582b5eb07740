//! A load-balanced service as a value.

use std::fmt;
use std::net::SocketAddr;

use crate::rule::{TCP, UDP};

/// The transport protocol of a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
}

impl Protocol {
    /// Its number in the IP header.
    pub fn number(self) -> u8 {
        match self {
            Self::Tcp => TCP,
            Self::Udp => UDP,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        crate::rule::Protocol::Number(self.number()).fmt(f)
    }
}

/// A server behind a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Backend {
    /// Of the service's IP version.
    pub address: SocketAddr,
    /// Its share of new flows, relative to the other backends. With 0 it takes none.
    pub weight: u16,
}

/// An address that clients connect to, and the servers that answer for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    /// What clients connect to.
    pub address: SocketAddr,
    /// TCP or UDP.
    pub protocol: Protocol,
    /// No address appears twice. May be empty.
    pub backends: Vec<Backend>,
}
