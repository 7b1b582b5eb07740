//! IP datagrams, to and from frames.

use std::net::{IpAddr, SocketAddr};

use etherparse::checksum::Sum16BitWords;
use etherparse::defrag::IpDefragPool;
use etherparse::{IpNumber, NetSlice, SlicedPacket};
use twinpath_lab::Mac;
use twinpath_testkit::packet::{self, Fragment, Ip};
pub use twinpath_testkit::packet::{ACK, FIN, RST, SYN};

const FRAGMENT_BYTES: usize = 1000;

#[derive(Clone)]
pub struct Datagram {
    pub from: IpAddr,
    pub to: IpAddr,
    pub ttl: u8,
    pub protocol: IpNumber,
    /// From the transport header on.
    pub body: Vec<u8>,
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(v4) => v4.octets().into(),
        IpAddr::V6(v6) => v6.octets().into(),
    }
}

impl From<Ip> for Datagram {
    fn from(ip: Ip) -> Self {
        Self {
            from: ip.src,
            to: ip.dst,
            ttl: ip.ttl,
            protocol: ip.protocol.into(),
            body: ip.payload,
        }
    }
}

impl Datagram {
    pub fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Self {
        packet::udp(from, to, payload).into()
    }

    /// `numbers` are of the sequence and of the acknowledgement.
    pub fn tcp(
        from: SocketAddr,
        to: SocketAddr,
        numbers: [u32; 2],
        flags: u8,
        data: &[u8],
    ) -> Self {
        let flow = packet::flow(packet::TCP, from, to);
        let mut header = packet::tcp_header(flow, flags, numbers);
        header.window_size = u16::MAX;
        packet::tcp(flow, header, data).into()
    }

    pub fn echo(from: IpAddr, to: IpAddr, id: u16, reply: bool, payload: &[u8]) -> Self {
        let kind = [[8, 128], [0, 129]][usize::from(reply)][usize::from(from.is_ipv6())];
        packet::icmp(from, to, [kind, 0], u32::from(id) << 16, payload).into()
    }

    /// The "port unreachable" with which its receiver would answer.
    pub fn refusal(&self) -> Self {
        let about = &self.packets(0)[0];
        packet::error(packet::Problem::Unreachable, self.to, about, usize::MAX).into()
    }

    fn checksum_at(&self) -> usize {
        match self.protocol {
            IpNumber::TCP => 16,
            IpNumber::UDP => 6,
            _ => 2,
        }
    }

    /// Zero if the checksum is right.
    fn sum(&self) -> u16 {
        let mut pseudo = [octets(self.from), octets(self.to), vec![0, self.protocol.0]].concat();
        pseudo.extend((self.body.len() as u16).to_be_bytes());
        if self.protocol == IpNumber::ICMP {
            pseudo.clear();
        }
        let sum = Sum16BitWords::new().add_slice(&pseudo);
        sum.add_slice(&self.body).ones_complement()
    }

    pub fn word(&self, at: usize) -> u16 {
        u16::from_be_bytes([self.body[at], self.body[at + 1]])
    }

    fn is_icmp(&self) -> bool {
        matches!(self.protocol, IpNumber::ICMP | IpNumber::IPV6_ICMP)
    }

    /// Its source and destination. An echo's identifier stands for both ports.
    pub fn ends(&self) -> (SocketAddr, SocketAddr) {
        let [from, to] = if self.is_icmp() { [4, 4] } else { [0, 2] };
        (
            (self.from, self.word(from)).into(),
            (self.to, self.word(to)).into(),
        )
    }

    /// What it quotes, if it is an ICMP error.
    pub fn quoted(&self) -> Option<Self> {
        let (protocol, address_at, header) = match (self.protocol, self.body[0]) {
            (IpNumber::ICMP, 3 | 11) => (9, 12, 20),
            (IpNumber::IPV6_ICMP, ..128) => (6, 8, 40),
            _ => return None,
        };
        let (header, body) = self.body[8..].split_at(header);
        let (from, to) = header[address_at..].split_at((header.len() - address_at) / 2);
        let address = |bytes: &[u8]| match <[u8; 4]>::try_from(bytes) {
            Ok(v4) => IpAddr::from(v4),
            Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).unwrap()),
        };
        Some(Self {
            from: address(from),
            to: address(to),
            ttl: 0,
            protocol: header[protocol].into(),
            body: body.to_vec(),
        })
    }

    /// All that two correct forwarders must agree on. They may choose other ports for the
    /// addresses of `pool`, and quote more or less in an error of their own.
    pub fn describe(&self, pool: &[IpAddr]) -> String {
        let ends = |it: &Self| {
            let (from, to) = it.ends();
            let chosen = |end: SocketAddr| {
                pool.contains(&end.ip())
                    || it.is_icmp() && (pool.contains(&it.from) || pool.contains(&it.to))
            };
            let [from, to] = [from, to].map(|end| match chosen(end) {
                true => format!("{}:*", end.ip()),
                false => end.to_string(),
            });
            format!("protocol {} {from} > {to}", it.protocol.0)
        };
        let sum = if self.sum() == 0 { "" } else { " BAD CHECKSUM" };
        if let Some(quoted) = self.quoted() {
            let (kind, to) = (&self.body[..2], self.to);
            return format!("error {kind:?} to {to} about {}{sum}", ends(&quoted));
        }
        let mut rest = self.body.clone();
        let ports = if self.is_icmp() { 4..6 } else { 0..4 };
        rest[ports].fill(0);
        rest[self.checksum_at()..][..2].fill(0);
        let digest = Sum16BitWords::new().add_slice(&rest).ones_complement();
        let (ttl, length, start) = (self.ttl, rest.len(), &rest[..rest.len().min(14)]);
        format!(
            "{} ttl {ttl}, {length} bytes {start:02x?} {digest:04x}{sum}",
            ends(self)
        )
    }

    /// One, or fragments with this `id` if it is large.
    fn packets(&self, id: u16) -> Vec<Ip> {
        let (offset, more) = (0, false);
        let whole = Ip {
            ttl: self.ttl,
            dont_fragment: false,
            fragment: (self.from.is_ipv4()).then_some(Fragment { id, offset, more }),
            ..Ip::new(self.from, self.to, self.protocol.0, self.body.clone())
        };
        match self.body.len() > FRAGMENT_BYTES {
            true => whole.fragments(id, FRAGMENT_BYTES),
            false => vec![whole],
        }
    }

    /// `macs` are the destination, then the source.
    pub fn frames(&self, macs: [Mac; 2], id: u16) -> Vec<Vec<u8>> {
        let frame = |ip| Ip { macs, ..ip }.frame();
        self.packets(id).into_iter().map(frame).collect()
    }
}

/// Puts datagrams together from the frames of one link.
#[derive(Default)]
pub struct Reassembler(IpDefragPool);

impl Reassembler {
    /// The datagram that `frame` completes, if any, and whether the frame is a fragment.
    pub fn add(&mut self, frame: &[u8]) -> (Option<Datagram>, bool) {
        let sliced = SlicedPacket::from_ethernet(frame).expect("a malformed frame came out");
        let (from, to, ttl) = match &sliced.net {
            Some(NetSlice::Ipv4(ip)) => {
                let ip = ip.header();
                assert_eq!(ip.header_checksum(), ip.to_header().calc_header_checksum());
                (
                    ip.source_addr().into(),
                    ip.destination_addr().into(),
                    ip.ttl(),
                )
            }
            Some(NetSlice::Ipv6(ip)) => {
                let ip = ip.header();
                (
                    ip.source_addr().into(),
                    ip.destination_addr().into(),
                    ip.hop_limit(),
                )
            }
            _ => return (None, false),
        };
        let payload = sliced.ip_payload().unwrap();
        let body = match payload.fragmented {
            true => (self.0.process_sliced_packet(&sliced, (), ()).unwrap()).map(|it| it.payload),
            false => Some(payload.payload.to_vec()),
        };
        let datagram = |body| Datagram {
            from,
            to,
            ttl,
            protocol: payload.ip_number,
            body,
        };
        (body.map(datagram), payload.fragmented)
    }
}
