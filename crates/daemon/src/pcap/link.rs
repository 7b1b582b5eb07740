//! Puts an Ethernet header in the place of another link layer's.

use super::Error;

// Locally administered, for the addresses that a capture does not have.
const HOST_MAC: [u8; 6] = [0x02, 0, 0, 0, 0, 0x01];
const PEER_MAC: [u8; 6] = [0x02, 0, 0, 0, 0, 0x02];

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
/// IEEE 802's first local experimental EtherType, for payloads that have none.
const NOT_IP: u16 = 0x88b5;
/// A lower value in the field is a length.
const MIN_ETHERTYPE: u16 = 0x0600;

#[derive(Clone, Copy)]
pub(super) enum Link {
    Ethernet,
    Cooked,
    CookedV2,
    Loopback,
    RawIp,
    RawIpv4,
    RawIpv6,
}

impl Link {
    /// From a `LINKTYPE_` number.
    pub fn from_number(number: u16) -> Result<Self, Error> {
        Ok(match number {
            1 => Self::Ethernet,
            113 => Self::Cooked,
            276 => Self::CookedV2,
            0 | 108 => Self::Loopback,
            // 12 and 14 are `DLT_RAW` on various systems, and have leaked into files.
            12 | 14 | 101 => Self::RawIp,
            228 => Self::RawIpv4,
            229 => Self::RawIpv6,
            _ => return Err(Error::LinkType(number)),
        })
    }

    pub fn header_len(self) -> usize {
        match self {
            Self::Ethernet => 14,
            Self::Cooked => 16,
            Self::CookedV2 => 20,
            Self::Loopback => 4,
            Self::RawIp | Self::RawIpv4 | Self::RawIpv6 => 0,
        }
    }

    /// Appends `data` to `frame` as Ethernet. Of half a foreign header, nothing can be made.
    pub fn append_as_ethernet(self, data: &[u8], frame: &mut Vec<u8>) {
        let (header, payload) = match (self, data.split_at_checked(self.header_len())) {
            (Self::Ethernet, _) => return frame.extend_from_slice(data),
            (_, None) => return,
            (_, Some(parts)) => parts,
        };
        let (to, from, ethertype) = match self {
            Self::Cooked => cooked(header[1], header[5], &header[6..], &header[14..]),
            Self::CookedV2 => cooked(header[10], header[11], &header[12..], header),
            _ => (HOST_MAC, &PEER_MAC[..], self.ip_version(header, payload)),
        };
        for part in [&to[..], from, &ethertype.to_be_bytes(), payload] {
            frame.extend_from_slice(part);
        }
    }

    /// As an EtherType. Raw IP of neither version goes on as IPv4, to be counted as malformed.
    fn ip_version(self, header: &[u8], payload: &[u8]) -> u16 {
        match (self, payload) {
            (Self::Loopback, _) => loopback(header),
            (Self::RawIpv6, _) | (Self::RawIp, [0x60..=0x6f, ..]) => IPV6,
            _ => IPV4,
        }
    }
}

/// The destination, the source and the EtherType. Only the sender's address was recorded.
fn cooked<'a>(
    packet_type: u8,
    address_len: u8,
    address: &'a [u8],
    protocol: &[u8],
) -> ([u8; 6], &'a [u8], u16) {
    let to = match packet_type {
        libc::PACKET_BROADCAST | libc::PACKET_MULTICAST => [0xff; 6],
        _ => HOST_MAC,
    };
    let from = match address_len {
        6 => &address[..6],
        _ => &PEER_MAC,
    };
    match u16::from_be_bytes([protocol[0], protocol[1]]) {
        ..MIN_ETHERTYPE => (to, from, NOT_IP),
        ethertype => (to, from, ethertype),
    }
}

/// The address family is in the byte order of the machine that captured, which may not be the
/// file's. `AF_INET6` differs between Linux, Windows, the BSDs and macOS.
fn loopback(family: &[u8]) -> u16 {
    match family {
        [family, 0, 0, 0] | [0, 0, 0, family] => match family {
            2 => IPV4,
            10 | 23 | 24 | 28 | 30 => IPV6,
            _ => NOT_IP,
        },
        _ => NOT_IP,
    }
}
