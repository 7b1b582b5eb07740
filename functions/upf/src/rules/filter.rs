//! Packet filters, in the terms of the packet that they are compared with.

use ipnet::IpNet;
use serde::Serialize;

/// Conditions on the inner packet, all of which must hold. The default matches every packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Filter {
    /// The upper-layer protocol.
    pub protocol: Option<u8>,
    pub source: Endpoint,
    pub destination: Endpoint,
    /// The type of service or traffic class.
    pub tos: Option<Tos>,
    /// The security parameter index of ESP or AH.
    pub spi: Option<u32>,
    /// The flow label, which only IPv6 packets have.
    pub flow_label: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Endpoint {
    /// Has no host bits, and matches its own family alone. `None` matches both families. It also
    /// stands for `assigned`: a packet's subscriber is settled before its filters are tried.
    pub prefix: Option<IpNet>,
    /// If given, a packet without ports does not match.
    pub ports: Option<Ports>,
}

/// A range of ports that includes both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Ports {
    pub first: u16,
    pub last: u16,
}

/// Matches if `octet & mask == value`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Tos {
    /// Has no bits outside the mask.
    pub value: u8,
    /// The bits that are compared.
    pub mask: u8,
}
