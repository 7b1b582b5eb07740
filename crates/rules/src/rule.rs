//! A firewall rule as a value.

use std::fmt;

use ipnet::IpNet;

pub const ICMPV4: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;
pub const SCTP: u8 = 132;

/// The protocols that the rule language knows by name.
pub(crate) const PROTOCOL_NAMES: [(&str, Protocol); 7] = [
    ("tcp", Protocol::Number(TCP)),
    ("udp", Protocol::Number(UDP)),
    ("icmp", Protocol::Icmp),
    ("icmpv4", Protocol::Number(ICMPV4)),
    ("icmpv6", Protocol::Number(ICMPV6)),
    ("sctp", Protocol::Number(SCTP)),
    ("any", Protocol::Any),
];

/// What becomes of a packet that a rule matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Action {
    /// It goes on along the chain.
    Allow,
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
    pub first: u16,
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
    pub action: Action,
    pub protocol: Protocol,
    pub from: Endpoint,
    pub to: Endpoint,
    /// Only with an ICMP protocol, and never with ports.
    pub icmp_type: Option<u8>,
    /// It is `allow established`, and names nothing else.
    pub established: bool,
}

impl Rule {
    /// Whether it names nothing but its action.
    pub fn matches_all(&self) -> bool {
        self.protocol == Protocol::Any
            && [self.from, self.to] == [Endpoint::default(); 2]
            && !self.established
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = PROTOCOL_NAMES.iter().find(|(_, named)| named == self);
        match (named, self) {
            (Some((name, _)), _) => f.pad(name),
            (None, Self::Number(number)) => number.fmt(f),
            (None, _) => unreachable!("only a number can lack a name"),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.net {
            None => write!(f, "any")?,
            Some(net) if net.prefix_len() == net.max_prefix_len() => write!(f, "{}", net.addr())?,
            Some(net) => write!(f, "{net}")?,
        }
        match self.ports {
            None => Ok(()),
            Some(Ports { first, last }) if first == last => write!(f, " port {first}"),
            Some(Ports { first, last }) => write!(f, " port {first}-{last}"),
        }
    }
}

/// The rule in the rule language; it parses back to the same value.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.action)?;
        if self.established {
            return write!(f, " established");
        }
        match (self.protocol, self.from.net.or(self.to.net)) {
            (Protocol::Any, _) => {}
            // By name, these pairs are refused as a slip.
            (Protocol::Number(number @ ICMPV4), Some(IpNet::V6(_)))
            | (Protocol::Number(number @ ICMPV6), Some(IpNet::V4(_))) => write!(f, " {number}")?,
            (protocol, _) => write!(f, " {protocol}")?,
        }
        for (keyword, endpoint) in [("from", self.from), ("to", self.to)] {
            if endpoint != Endpoint::default() {
                write!(f, " {keyword} {endpoint}")?;
            }
        }
        match self.icmp_type {
            Some(icmp_type) => write!(f, " type {icmp_type}"),
            None => Ok(()),
        }
    }
}
