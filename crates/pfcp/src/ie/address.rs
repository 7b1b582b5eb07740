//! IEs that name nodes, sessions, tunnels, subscribers and networks.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::{Fault, Ie, Reader, flag};
use crate::IeType;

/// An address of either family, or one of each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Addresses {
    pub ipv4: Option<Ipv4Addr>,
    pub ipv6: Option<Ipv6Addr>,
}

impl Addresses {
    /// IPv4 first.
    pub fn iter(self) -> impl Iterator<Item = IpAddr> {
        let ipv4 = self.ipv4.map(IpAddr::V4);
        ipv4.into_iter().chain(self.ipv6.map(IpAddr::V6))
    }

    // The IEs do not agree on which bit announces which family.
    fn decode(value: &mut Reader, ipv4_flag: u8, ipv6_flag: u8) -> Result<Self, Fault> {
        Ok(Self {
            ipv4: value.flagged(ipv4_flag, Reader::ipv4)?,
            ipv6: value.flagged(ipv6_flag, Reader::ipv6)?,
        })
    }

    fn flags(&self, ipv4_bit: u8, ipv6_bit: u8) -> u8 {
        flag(&self.ipv4, ipv4_bit) | flag(&self.ipv6, ipv6_bit)
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend(self.ipv4.iter().flat_map(Ipv4Addr::octets));
        out.extend(self.ipv6.iter().flat_map(Ipv6Addr::octets));
    }

    fn required(self) -> Result<Self, Fault> {
        let any = self.iter().next();
        any.map(|_| self)
            .ok_or(Fault::Incorrect("it has no address"))
    }
}

impl From<IpAddr> for Addresses {
    fn from(address: IpAddr) -> Self {
        let (ipv4, ipv6) = match address {
            IpAddr::V4(address) => (Some(address), None),
            IpAddr::V6(address) => (None, Some(address)),
        };
        Self { ipv4, ipv6 }
    }
}

/// The name of a PFCP node (8.2.38).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodeId {
    Address(IpAddr),
    /// A domain name, as it was sent.
    Name(Box<[u8]>),
}

impl Ie<'_> for NodeId {
    const TYPE: IeType = IeType::NODE_ID;

    fn decode(value: &mut Reader) -> Result<Self, Fault> {
        match value.u8()? & 0x0f {
            0 => Ok(Self::Address(value.ipv4()?.into())),
            1 => Ok(Self::Address(value.ipv6()?.into())),
            2 => match value.rest() {
                [] => Err(Fault::Short),
                name if name.len() > 255 => Err(Fault::Incorrect("the name is too long")),
                name => Ok(Self::Name(name.into())),
            },
            _ => Err(Fault::Incorrect("it is neither an address nor a name")),
        }
    }

    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Address(address) => {
                out.push(address.is_ipv6().into());
                Addresses::from(*address).encode(out);
            }
            Self::Name(name) => {
                out.push(2);
                out.extend(name);
            }
        }
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name(name) => dotted(name).escape_ascii().fmt(f),
        }
    }
}

/// Joins DNS labels with dots. Anything else is taken to be text already.
fn dotted(name: &[u8]) -> Vec<u8> {
    let mut labels = Vec::new();
    let mut rest = name;
    while !matches!(rest, [] | [0]) {
        match rest[1..].split_at_checked(rest[0].into()) {
            Some((label, after)) if (1..64).contains(&label.len()) => {
                labels.push(label);
                rest = after;
            }
            _ => return name.to_vec(),
        }
    }
    labels.join(&b'.')
}

/// The name of a data network, as DNS labels or as plain text (8.2.4).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NetworkInstance<'a>(pub &'a [u8]);

impl NetworkInstance<'_> {
    /// Whether this is `name` in either encoding, whatever the case.
    pub fn is(&self, name: &str) -> bool {
        let name = name.as_bytes();
        self.0.eq_ignore_ascii_case(name) || dotted(self.0).eq_ignore_ascii_case(name)
    }
}

impl<'a> Ie<'a> for NetworkInstance<'a> {
    const TYPE: IeType = IeType::NETWORK_INSTANCE;

    fn decode(value: &mut Reader<'a>) -> Result<Self, Fault> {
        Ok(Self(value.rest()))
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend(self.0);
    }
}

/// The sender's name for a session (8.2.37).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FSeid {
    /// For the header of messages to the sender.
    pub seid: u64,
    /// The sender's.
    pub addresses: Addresses,
}

impl Ie<'_> for FSeid {
    const TYPE: IeType = IeType::F_SEID;

    fn decode(value: &mut Reader) -> Result<Self, Fault> {
        let flags = value.u8()?;
        Ok(Self {
            seid: value.u64()?,
            addresses: Addresses::decode(value, flags & 2, flags & 1)?.required()?,
        })
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.push(self.addresses.flags(2, 1));
        out.extend(self.seid.to_be_bytes());
        self.addresses.encode(out);
    }
}

/// The receiving end of a tunnel (8.2.3).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FTeid {
    /// Chosen by the sender.
    Given {
        /// The tunnel.
        teid: u32,
        /// Where it ends.
        addresses: Addresses,
    },
    /// For the UPF to choose.
    Choose {
        /// An IPv4 address is wanted.
        ipv4: bool,
        /// An IPv6 address is wanted.
        ipv6: bool,
        /// PDRs with the same id get the same F-TEID.
        id: Option<u8>,
    },
}

impl Ie<'_> for FTeid {
    const TYPE: IeType = IeType::F_TEID;

    fn decode(value: &mut Reader) -> Result<Self, Fault> {
        let flags = value.u8()?;
        Ok(if flags & 4 == 0 {
            Self::Given {
                teid: value.u32()?,
                addresses: Addresses::decode(value, flags & 1, flags & 2)?,
            }
        } else {
            Self::Choose {
                ipv4: flags & 1 != 0,
                ipv6: flags & 2 != 0,
                id: value.flagged(flags & 8, Reader::u8)?,
            }
        })
    }

    fn encode(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Given { teid, addresses } => {
                out.push(addresses.flags(1, 2));
                out.extend(teid.to_be_bytes());
                addresses.encode(out);
            }
            Self::Choose { ipv4, ipv6, id } => {
                out.push(u8::from(ipv4) | (u8::from(ipv6) << 1) | 4 | flag(&id, 8));
                out.extend(id);
            }
        }
    }
}

/// A subscriber's addresses (8.2.62).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UeIpAddress {
    /// Those that are given.
    pub addresses: Addresses,
    /// They are the packet's destination, not its source.
    pub destination: bool,
    /// The UPF is to choose an address. It is written as a request for IPv4.
    pub choose: bool,
    /// The length of the IPv6 prefix, where one is stated or delegated. The default is 64.
    pub prefix_length: Option<u8>,
}

impl Ie<'_> for UeIpAddress {
    const TYPE: IeType = IeType::UE_IP_ADDRESS;

    fn decode(value: &mut Reader) -> Result<Self, Fault> {
        let flags = value.u8()?;
        // Some senders set V4 beside CHV4, and V6 beside CHV6, with no address to follow.
        let ipv4 = if flags & 0x10 == 0 { flags & 2 } else { 0 };
        let ipv6 = if flags & 0x20 == 0 { flags & 1 } else { 0 };
        let addresses = Addresses::decode(value, ipv4, ipv6)?;
        let delegated = value.flagged(flags & 0x08, Reader::u8)?;
        let stated = value.flagged(flags & 0x40, Reader::u8)?;
        Ok(Self {
            addresses,
            destination: flags & 4 != 0,
            choose: flags & 0x30 != 0,
            prefix_length: stated.or(delegated.map(|bits| 64u8.saturating_sub(bits))),
        })
    }

    fn encode(&self, out: &mut Vec<u8>) {
        let flags = (u8::from(self.destination) << 2) | (u8::from(self.choose) << 4);
        out.push(flags | self.addresses.flags(2, 1) | flag(&self.prefix_length, 0x40));
        self.addresses.encode(out);
        out.extend(self.prefix_length);
    }
}

/// The headers that a FAR adds (8.2.56).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OuterHeaderCreation {
    /// GTP-U, UDP and IP.
    GtpU {
        /// The peer's.
        teid: u32,
        /// The peer's. Given both, the UPF picks.
        addresses: Addresses,
    },
    /// Another kind, of which only the description is read.
    Other(u16),
}

impl Ie<'_> for OuterHeaderCreation {
    const TYPE: IeType = IeType::OUTER_HEADER_CREATION;

    fn decode(value: &mut Reader) -> Result<Self, Fault> {
        let description @ [flags, _] = value.array()?;
        if flags & 3 == 0 {
            return Ok(Self::Other(u16::from_be_bytes(description)));
        }
        Ok(Self::GtpU {
            teid: value.u32()?,
            addresses: Addresses::decode(value, flags & 1, flags & 2)?,
        })
    }

    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::GtpU { teid, addresses } => {
                out.extend([addresses.flags(1, 2), 0]);
                out.extend(teid.to_be_bytes());
                addresses.encode(out);
            }
            Self::Other(description) => out.extend(description.to_be_bytes()),
        }
    }
}
