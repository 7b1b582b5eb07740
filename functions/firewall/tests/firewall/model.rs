//! Packets as values, and the firewall as a scan of its rules.

use std::net::IpAddr;

use twinpath_rules::rule::{Endpoint, Protocol, Rule};
use twinpath_testkit::packet::{Fragment, Ip};

pub const ICMPV4: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;
pub const SCTP: u8 = 132;

/// What is known of the transport header.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Header {
    Ports(u16, u16),
    Icmp(u8),
    /// Another protocol, or a later fragment whose first was not seen.
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    pub header: Header,
}

pub fn icmp_for(address: IpAddr) -> u8 {
    if address.is_ipv4() { ICMPV4 } else { ICMPV6 }
}

pub fn first_match(rules: &[Rule], packet: &Packet) -> Option<usize> {
    rules.iter().position(|rule| matches(rule, packet))
}

fn matches(rule: &Rule, packet: &Packet) -> bool {
    let (source_port, destination_port) = match packet.header {
        Header::Ports(source, destination) => (Some(source), Some(destination)),
        _ => (None, None),
    };
    let protocol = match rule.protocol {
        Protocol::Any => packet.protocol,
        Protocol::Icmp => icmp_for(packet.source),
        Protocol::Number(number) => number,
    };
    protocol == packet.protocol
        && end_matches(&rule.from, packet.source, source_port)
        && end_matches(&rule.to, packet.destination, destination_port)
        && rule
            .icmp_type
            .is_none_or(|wanted| packet.header == Header::Icmp(wanted))
}

fn end_matches(end: &Endpoint, address: IpAddr, port: Option<u16>) -> bool {
    end.ports
        .is_none_or(|ports| port.is_some_and(|port| (ports.first..=ports.last).contains(&port)))
        && end.net.is_none_or(|net| net.contains(&address))
}

impl Packet {
    /// An Ethernet frame with `tags` VLAN tags. The transport header's checksum is left zero.
    pub fn frame(&self, tags: usize) -> Vec<u8> {
        let readable = [TCP, UDP, SCTP, icmp_for(self.source)].contains(&self.protocol);
        let later_fragment = readable && self.header == Header::Unknown;
        // An offset of 64 bytes, under an id that no first fragment has.
        self.frame_of(tags, later_fragment.then_some((0xffff, 64, false)))
    }

    /// `fragment` is the id, the offset in bytes, and whether more follow.
    pub fn frame_of(&self, tags: usize, fragment: Option<(u16, u16, bool)>) -> Vec<u8> {
        let mut payload = [0; 24];
        match self.header {
            Header::Ports(source, destination) => {
                payload[..2].copy_from_slice(&source.to_be_bytes());
                payload[2..4].copy_from_slice(&destination.to_be_bytes());
                // UDP's length, and TCP's data offset.
                (payload[5], payload[12]) = (24, 0x50);
            }
            Header::Icmp(icmp_type) => {
                payload[..8].copy_from_slice(&[icmp_type, 0, 0, 0, 1, 2, 3, 4])
            }
            Header::Unknown => {}
        }

        let fragment = fragment.map(|(id, offset, more)| Fragment {
            id,
            offset: offset.into(),
            more,
        });
        let ip = Ip {
            tags,
            dont_fragment: false,
            fragment,
            ..Ip::new(self.source, self.destination, self.protocol, payload.into())
        };
        ip.frame()
    }
}
