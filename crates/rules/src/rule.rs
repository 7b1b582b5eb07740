//! A firewall rule as a value.

use ipnet::IpNet;

/// What becomes of a packet that a rule matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// It goes on along the chain.
    Allow,
    /// It is dropped.
    Drop,
}

/// The protocol that a rule names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    /// Every protocol. With ports: TCP, UDP and SCTP.
    Any,
    /// Protocol 1 over IPv4, and 58 over IPv6.
    Icmp,
    /// One protocol number, over either IP version.
    Number(u8),
}

/// An inclusive range of ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ports {
    /// The lowest port.
    pub first: u16,
    /// The highest port.
    pub last: u16,
}

/// The `from` or `to` half of a rule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Endpoint {
    /// Without host bits. `None` is any address of either IP version.
    pub net: Option<IpNet>,
    /// `Some` matches only packets whose ports are known, even for `0-65535`.
    pub ports: Option<Ports>,
}

/// One rule. Where both endpoints have an address, they are of one IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    /// The verdict.
    pub action: Action,
    /// The protocol.
    pub protocol: Protocol,
    /// The source.
    pub from: Endpoint,
    /// The destination.
    pub to: Endpoint,
    /// Only with an ICMP protocol, and never with ports.
    pub icmp_type: Option<u8>,
}
