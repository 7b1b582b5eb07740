//! The packets of these tests' network. It reads them with another parser than the data path's.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use etherparse::{IpFragOffset, NetSlice, SlicedPacket, TransportSlice};
pub use twinpath_testkit::gtpu::*;
use twinpath_testkit::packet;
pub use twinpath_testkit::packet::edit;

pub const fn v4(a: u8, b: u8, c: u8, d: u8) -> IpAddr {
    IpAddr::V4(Ipv4Addr::new(a, b, c, d))
}

const fn v6(net: u16, host: u16) -> IpAddr {
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, net, 0, 0, 0, host))
}

pub const N3: IpAddr = v4(192, 0, 2, 1);
pub const N4: IpAddr = v4(192, 0, 2, 2);
pub const SMF: IpAddr = v4(192, 0, 2, 3);
pub const GNB: IpAddr = v4(192, 0, 2, 10);
pub const OTHER_GNB: IpAddr = v4(192, 0, 2, 11);
pub const UE: IpAddr = v4(198, 18, 0, 1);
pub const SERVER: IpAddr = v4(203, 0, 113, 5);
pub const N3_V6: IpAddr = v6(1, 1);
pub const GNB_V6: IpAddr = v6(1, 10);
pub const UE_V6: IpAddr = v6(0x100, 7);
pub const SERVER_V6: IpAddr = v6(2, 5);

/// Ours, and the base station's.
pub const TEID: u32 = 0x1001;
pub const GNB_TEID: u32 = 0x2002;
pub const QFI: u8 = 9;

pub const OUR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// An IP packet.
pub fn udp(src: (IpAddr, u16), dst: (IpAddr, u16), payload: &[u8]) -> Vec<u8> {
    packet::udp(src, dst, payload).packet()
}

/// A SYN with these bytes of TCP options.
pub fn syn(src: IpAddr, dst: IpAddr, options: &[u8]) -> Vec<u8> {
    let flow = packet::flow(packet::TCP, (src, 4000), (dst, 443));
    packet::syn_with_options(flow, options).packet()
}

/// An IP packet of `length` bytes, which has `number` in its payload.
pub fn numbered(src: IpAddr, dst: IpAddr, length: usize, number: u32) -> Vec<u8> {
    let mut payload = number.to_be_bytes().to_vec();
    payload.resize(length - if src.is_ipv4() { 28 } else { 48 }, 0xa5);
    udp((src, 4000), (dst, 5000), &payload)
}

pub fn number_of(packet: &[u8]) -> u32 {
    let at = if packet[0] >> 4 == 4 { 28 } else { 48 };
    u32::from_be_bytes(packet[at..at + 4].try_into().unwrap())
}

pub fn data(src: IpAddr, dst: IpAddr) -> Vec<u8> {
    numbered(src, dst, 101, 0)
}

/// An IPv4 packet in two parts.
pub fn fragments(packet: &[u8], id: u16) -> [Vec<u8>; 2] {
    let (header, payload) = packet.split_at(20);
    [(0, &payload[..32]), (4, &payload[32..])].map(|(offset, part)| {
        edit(&[header, part].concat(), |ip| {
            (ip.identification, ip.total_len) = (id, 20 + part.len() as u16);
            (ip.dont_fragment, ip.more_fragments) = (false, offset == 0);
            ip.fragment_offset = IpFragOffset::try_new(offset).unwrap();
        })
    })
}

pub fn frame(packet: &[u8]) -> Vec<u8> {
    packet::framed([OUR_MAC, [2, 0, 0, 0, 0, 2]], 0, packet)
}

pub trait FromPeer {
    /// In a frame for our N3 address of the peer's family.
    fn from(&self, peer: IpAddr) -> Vec<u8>;
}

impl FromPeer for Gtpu {
    fn from(&self, peer: IpAddr) -> Vec<u8> {
        datagram(peer, &self.bytes())
    }
}

pub fn datagram(peer: IpAddr, payload: &[u8]) -> Vec<u8> {
    let ours = if peer.is_ipv4() { N3 } else { N3_V6 };
    frame(&udp((peer, 2152), (ours, 2152), payload))
}

/// The usual frame from the base station.
pub fn uplink(packet: &[u8]) -> Vec<u8> {
    Gtpu::pdu(TEID, &[uplink_container(QFI)], packet).from(GNB)
}

/// A GTP-U message on its way to a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tunnelled {
    pub local: IpAddr,
    pub peer: SocketAddr,
    pub tos: u8,
    pub gtpu: Gtpu,
}

impl Tunnelled {
    pub fn to(peer: IpAddr, gtpu: Gtpu) -> Self {
        Self {
            local: if peer.is_ipv4() { N3 } else { N3_V6 },
            peer: SocketAddr::new(peer, 2152),
            tos: 0,
            gtpu,
        }
    }

    /// Checks the lengths and checksums of a frame.
    pub fn parse(frame: &[u8]) -> Self {
        let sliced = SlicedPacket::from_ethernet(frame).unwrap();
        let Some(TransportSlice::Udp(udp)) = sliced.transport else {
            panic!("not UDP: {frame:02x?}");
        };
        let (local, peer, tos, length): (IpAddr, IpAddr, _, _) = match sliced.net.unwrap() {
            NetSlice::Ipv4(ip) => {
                let ip = ip.header().to_header();
                assert_eq!(ip.header_checksum, ip.calc_header_checksum());
                assert_eq!((udp.checksum(), ip.dont_fragment), (0, false));
                let tos = (ip.dscp.value() << 2) | ip.ecn.value();
                (ip.source.into(), ip.destination.into(), tos, ip.total_len)
            }
            NetSlice::Ipv6(ip) => {
                let ip = ip.header().to_header();
                let checksum = udp.to_header().calc_checksum_ipv6(&ip, udp.payload());
                assert_eq!(udp.checksum(), checksum.unwrap());
                (
                    ip.source.into(),
                    ip.destination.into(),
                    ip.traffic_class,
                    40 + ip.payload_length,
                )
            }
            NetSlice::Arp(_) => unreachable!("it has UDP"),
        };
        assert_eq!(
            (frame.len(), udp.source_port()),
            (14 + usize::from(length), 2152)
        );
        Self {
            local,
            peer: SocketAddr::new(peer, udp.destination_port()),
            tos,
            gtpu: Gtpu::parse(udp.payload()),
        }
    }
}

/// The usual packet to the base station.
pub fn downlink(packet: &[u8]) -> Tunnelled {
    Tunnelled::to(GNB, Gtpu::pdu(GNB_TEID, &[downlink_container(QFI)], packet))
}
