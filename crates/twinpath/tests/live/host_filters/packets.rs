//! IP datagrams, to and from frames.

use std::net::{IpAddr, SocketAddr};

use etherparse::checksum::Sum16BitWords;
use etherparse::defrag::IpDefragPool;
use etherparse::{
    IpFragOffset, IpNumber, Ipv4Header, Ipv6FragmentHeader, Ipv6Header, NetSlice, SlicedPacket,
};
use twinpath_lab::Mac;

const FRAGMENT_BYTES: usize = 1000;
pub const SYN: u8 = 0x02;
pub const ACK: u8 = 0x10;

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

impl Datagram {
    /// `body` has zeros for its checksum.
    fn new(from: IpAddr, to: IpAddr, protocol: IpNumber, body: Vec<u8>) -> Self {
        let mut it = Self {
            from,
            to,
            ttl: 64,
            protocol,
            body,
        };
        let (at, sum) = (it.checksum_at(), it.sum());
        it.body[at..at + 2].copy_from_slice(&sum.to_ne_bytes());
        it
    }

    fn with_ports(from: SocketAddr, to: SocketAddr, protocol: IpNumber, rest: &[&[u8]]) -> Self {
        let ports = [from.port(), to.port()].map(u16::to_be_bytes);
        let body = [ports.concat(), rest.concat()].concat();
        Self::new(from.ip(), to.ip(), protocol, body)
    }

    pub fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Self {
        let length = (payload.len() as u16 + 8).to_be_bytes();
        Self::with_ports(from, to, IpNumber::UDP, &[&length, &[0; 2], payload])
    }

    /// `numbers` are of the sequence and of the acknowledgement.
    pub fn tcp(
        from: SocketAddr,
        to: SocketAddr,
        numbers: [u32; 2],
        flags: u8,
        data: &[u8],
    ) -> Self {
        let numbers = numbers.map(u32::to_be_bytes).concat();
        let rest = [0x50, flags, 0xff, 0xff, 0, 0, 0, 0];
        Self::with_ports(from, to, IpNumber::TCP, &[&numbers, &rest, data])
    }

    /// `kinds` are the type and code for IPv4, and those for IPv6.
    fn icmp(from: IpAddr, to: IpAddr, kinds: [[u8; 2]; 2], rest: &[&[u8]]) -> Self {
        let family = usize::from(from.is_ipv6());
        let body = [&kinds[family][..], &[0; 2], &rest.concat()].concat();
        Self::new(
            from,
            to,
            [IpNumber::ICMP, IpNumber::IPV6_ICMP][family],
            body,
        )
    }

    pub fn echo(from: IpAddr, to: IpAddr, id: u16, reply: bool, payload: &[u8]) -> Self {
        let kinds = [[[8, 0], [128, 0]], [[0, 0], [129, 0]]][usize::from(reply)];
        Self::icmp(from, to, kinds, &[&id.to_be_bytes(), &[0; 2], payload])
    }

    /// The "port unreachable" with which its receiver would answer.
    pub fn refusal(&self) -> Self {
        let quoted = &self.packets(0)[0];
        Self::icmp(self.to, self.from, [[3, 3], [1, 4]], &[&[0; 4], quoted])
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
    fn packets(&self, id: u16) -> Vec<Vec<u8>> {
        let count = self.body.len().div_ceil(FRAGMENT_BYTES);
        let packet = |(at, part): (usize, &[u8])| {
            let offset = IpFragOffset::try_new((at * FRAGMENT_BYTES / 8) as u16).unwrap();
            let (more, length) = (at + 1 < count, part.len() as u16);
            let header = match (self.from, self.to) {
                (IpAddr::V4(from), IpAddr::V4(to)) => {
                    let (from, to) = (from.octets(), to.octets());
                    let mut ip =
                        Ipv4Header::new(length, self.ttl, self.protocol, from, to).unwrap();
                    (ip.identification, ip.dont_fragment) = (id, false);
                    (ip.fragment_offset, ip.more_fragments) = (offset, more);
                    ip.header_checksum = ip.calc_header_checksum();
                    ip.to_bytes().to_vec()
                }
                (from, to) => {
                    let fragment = Ipv6FragmentHeader::new(self.protocol, offset, more, id.into());
                    let (next_header, extension) = match count {
                        1 => (self.protocol, Vec::new()),
                        _ => (
                            IpNumber::IPV6_FRAGMENTATION_HEADER,
                            fragment.to_bytes().into(),
                        ),
                    };
                    let ip = Ipv6Header {
                        payload_length: length + extension.len() as u16,
                        next_header,
                        hop_limit: self.ttl,
                        source: octets(from).try_into().unwrap(),
                        destination: octets(to).try_into().unwrap(),
                        ..Default::default()
                    };
                    [&ip.to_bytes()[..], &extension].concat()
                }
            };
            [&header, part].concat()
        };
        let parts = self.body.chunks(FRAGMENT_BYTES);
        parts.enumerate().map(packet).collect()
    }

    pub fn frames(&self, [to, from]: [Mac; 2], id: u16) -> Vec<Vec<u8>> {
        let kind: u16 = if self.from.is_ipv4() { 0x0800 } else { 0x86dd };
        let frame = |packet: Vec<u8>| [&to[..], &from, &kind.to_be_bytes(), &packet].concat();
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
