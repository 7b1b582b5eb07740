//! Packets as values. Headers and checksums are etherparse's.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    Icmpv4Header, Icmpv4Type, Icmpv6Header, Icmpv6Type, IpFragOffset, Ipv4Header, Ipv6Header,
    TcpHeader, UdpHeader,
};
use twinpath_datapath::Flow;

/// Of a frame, unless a test changes them: the destination, then the source.
pub const MACS: [[u8; 6]; 2] = [[2, 0xaa, 0xbb, 0xcc, 0xdd, 0], [2, 0, 0, 0, 0, 1]];

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const HOP_BY_HOP: u8 = 0;
pub const ROUTING: u8 = 43;
pub const FRAGMENT: u8 = 44;
pub const AH: u8 = 51;
pub const DESTINATION_OPTIONS: u8 = 60;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const PSH: u8 = 8;
pub const ACK: u8 = 0x10;

/// The sequence number that follows the SYN of a [`segment`].
pub const NEXT: u32 = 0x0102_0304;

/// Where the IP header is in a frame without tags.
pub const L3: usize = 14;

/// An IP packet, and the frame that it travels in.
#[derive(Clone, Debug)]
pub struct Ip {
    /// The destination, then the source.
    pub macs: [[u8; 6]; 2],
    pub tags: usize,
    pub src: IpAddr,
    pub dst: IpAddr,
    pub ttl: u8,
    pub traffic_class: u8,
    pub dont_fragment: bool,
    /// IPv4: words of options. IPv6: the extension headers, by their numbers.
    pub extras: Vec<u8>,
    pub fragment: Option<Fragment>,
    pub protocol: u8,
    pub payload: Vec<u8>,
}

#[derive(Clone, Copy, Debug)]
pub struct Fragment {
    pub id: u16,
    pub offset: usize,
    pub more: bool,
}

/// The ICMP errors that both IP versions have.
#[derive(Clone, Copy, Debug)]
pub enum Problem {
    Unreachable,
    TimeExceeded,
    TooBig(u32),
}

pub fn flow(protocol: u8, src: impl Into<SocketAddr>, dst: impl Into<SocketAddr>) -> Flow {
    let (src, dst) = (src.into(), dst.into());
    Flow { protocol, src, dst }
}

/// A packet of `flow`. UDP ignores the flags. Both ends of TCP begin at one number, and stay there.
pub fn segment(flow: Flow, flags: u8, data: &[u8]) -> Ip {
    let sequence = NEXT - u32::from(flags & SYN != 0);
    numbered(flow, flags, [sequence, NEXT], data)
}

/// A [`segment`] with these numbers of the sequence and of the acknowledgement.
pub fn numbered(flow: Flow, flags: u8, [sequence, ack]: [u32; 2], data: &[u8]) -> Ip {
    let ack = if flags & ACK != 0 { ack } else { 0 };
    match flow.protocol {
        TCP => tcp(flow, tcp_header(flow, flags, [sequence, ack]), data),
        _ => udp(flow.src, flow.dst, data),
    }
}

/// For a test to change, and then give to [`tcp`].
pub fn tcp_header(flow: Flow, flags: u8, [sequence, ack]: [u32; 2]) -> TcpHeader {
    TcpHeader {
        fin: flags & FIN != 0,
        syn: flags & SYN != 0,
        rst: flags & RST != 0,
        psh: flags & PSH != 0,
        ack: flags & ACK != 0,
        acknowledgment_number: ack,
        ..TcpHeader::new(flow.src.port(), flow.dst.port(), sequence, 8192)
    }
}

/// The bytes of a TCP or UDP header with its checksum, and of the data.
macro_rules! summed {
    ($header:ident, $src:expr, $dst:expr, $data:expr) => {{
        let checksum = match ($src, $dst) {
            (IpAddr::V4(a), IpAddr::V4(b)) => {
                $header.calc_checksum_ipv4_raw(a.octets(), b.octets(), $data)
            }
            (a, b) => $header.calc_checksum_ipv6_raw(octets(a), octets(b), $data),
        };
        $header.checksum = checksum.unwrap();
        [&$header.to_bytes()[..], $data].concat()
    }};
}

pub fn tcp(flow: Flow, mut header: TcpHeader, data: &[u8]) -> Ip {
    let (src, dst) = (flow.src.ip(), flow.dst.ip());
    Ip::new(src, dst, TCP, summed!(header, src, dst, data))
}

/// The first packet of `flow`, with these bytes of TCP options.
pub fn syn_with_options(flow: Flow, options: &[u8]) -> Ip {
    let mut header = tcp_header(flow, SYN, [NEXT - 1, 0]);
    header.set_options_raw(options).unwrap();
    tcp(flow, header, &[])
}

pub fn udp(src: impl Into<SocketAddr>, dst: impl Into<SocketAddr>, data: &[u8]) -> Ip {
    let Flow { src, dst, .. } = flow(UDP, src, dst);
    let mut header = UdpHeader {
        source_port: src.port(),
        destination_port: dst.port(),
        length: 8 + data.len() as u16,
        checksum: 0,
    };
    let (src, dst) = (src.ip(), dst.ip());
    Ip::new(src, dst, UDP, summed!(header, src, dst, data))
}

/// A packet from the middle of `flow`, of an odd length.
pub fn data(flow: Flow) -> Ip {
    segment(flow, ACK, PAYLOAD)
}

pub const PAYLOAD: &[u8] = b"some payload!";

/// The RST of an end that has sent [`PAYLOAD`].
pub fn reset_after_data(flow: Flow) -> Ip {
    numbered(flow, RST, [NEXT + PAYLOAD.len() as u32, 0], b"")
}

/// A packet of `flow` that is `length` long, from its IP header on.
pub fn of_length(flow: Flow, length: usize) -> Ip {
    let room = length - segment(flow, ACK, &[]).packet().len();
    let filling: Vec<u8> = (0..room).map(|at| (at % 251) as u8).collect();
    segment(flow, ACK, &filling)
}

pub fn icmp(src: IpAddr, dst: IpAddr, [type_u8, code_u8]: [u8; 2], value: u32, body: &[u8]) -> Ip {
    let bytes5to8 = value.to_be_bytes();
    if src.is_ipv4() {
        let kind = Icmpv4Type::Unknown {
            type_u8,
            code_u8,
            bytes5to8,
        };
        let header = Icmpv4Header::with_checksum(kind, body).to_bytes();
        Ip::new(src, dst, 1, [&header[..], body].concat())
    } else {
        let kind = Icmpv6Type::Unknown {
            type_u8,
            code_u8,
            bytes5to8,
        };
        let header = Icmpv6Header::with_checksum(kind, octets(src), octets(dst), body);
        Ip::new(
            src,
            dst,
            58,
            [&header.unwrap().to_bytes()[..], body].concat(),
        )
    }
}

pub fn ping(src: IpAddr, dst: IpAddr) -> Ip {
    icmp(
        src,
        dst,
        [if src.is_ipv4() { 8 } else { 128 }, 0],
        1,
        b"ping",
    )
}

/// An error from `sender` that quotes up to `length` bytes of `about`.
pub fn error(problem: Problem, sender: IpAddr, about: &Ip, length: usize) -> Ip {
    let ([ipv4, ipv6], value) = match problem {
        Problem::Unreachable => ([[3, 3], [1, 4]], 0),
        Problem::TimeExceeded => ([[11, 0], [3, 0]], 0),
        Problem::TooBig(mtu) => ([[3, 4], [2, 0]], mtu),
    };
    let mut quote = about.packet();
    quote.truncate(length);
    let kind = if sender.is_ipv4() { ipv4 } else { ipv6 };
    icmp(sender, about.src, kind, value, &quote)
}

fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V6(address) => address.octets(),
        IpAddr::V4(_) => panic!("a packet has one IP version"),
    }
}

impl Ip {
    pub fn new(src: IpAddr, dst: IpAddr, protocol: u8, payload: Vec<u8>) -> Self {
        Self {
            macs: MACS,
            tags: 0,
            src,
            dst,
            ttl: 64,
            traffic_class: 0,
            dont_fragment: true,
            extras: Vec::new(),
            fragment: None,
            protocol,
            payload,
        }
    }

    pub fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut changed = self.clone();
        change(&mut changed);
        changed
    }

    /// With this in the place of its TCP or UDP checksum.
    pub fn with_checksum(&self, checksum: u16) -> Self {
        let at = if self.protocol == TCP { 16 } else { 6 };
        self.with(|ip| ip.payload[at..][..2].copy_from_slice(&checksum.to_be_bytes()))
    }

    /// In pieces of `size` bytes.
    pub fn fragments(&self, id: u16, size: usize) -> Vec<Self> {
        let piece = |(nth, bytes): (usize, &[u8])| {
            let offset = nth * size;
            let more = offset + size < self.payload.len();
            Self {
                dont_fragment: false,
                fragment: Some(Fragment { id, offset, more }),
                payload: bytes.to_vec(),
                ..self.clone()
            }
        };
        self.payload.chunks(size).enumerate().map(piece).collect()
    }

    /// The length of all that is in front of the payload, from the IP header on.
    pub fn header_length(&self) -> usize {
        self.packet().len() - self.payload.len()
    }

    /// From the IP header on.
    pub fn packet(&self) -> Vec<u8> {
        match (self.src, self.dst) {
            (IpAddr::V4(src), IpAddr::V4(dst)) => self.ipv4(src.octets(), dst.octets()),
            _ => self.ipv6(),
        }
    }

    fn ipv4(&self, source: [u8; 4], destination: [u8; 4]) -> Vec<u8> {
        let no_operations = vec![1; 4 * self.extras.len()];
        let mut header = Ipv4Header {
            dscp: (self.traffic_class >> 2).try_into().unwrap(),
            ecn: (self.traffic_class & 3).try_into().unwrap(),
            total_len: (20 + no_operations.len() + self.payload.len()) as u16,
            dont_fragment: self.dont_fragment,
            time_to_live: self.ttl,
            protocol: self.protocol.into(),
            source,
            destination,
            options: no_operations[..].try_into().unwrap(),
            ..Default::default()
        };
        if let Some(Fragment { id, offset, more }) = self.fragment {
            header.identification = id;
            header.fragment_offset = IpFragOffset::try_new((offset / 8) as u16).unwrap();
            header.more_fragments = more;
        }
        header.header_checksum = header.calc_header_checksum();
        [&header.to_bytes()[..], &self.payload].concat()
    }

    fn ipv6(&self) -> Vec<u8> {
        let (mut next, mut rest) = (self.protocol, self.payload.clone());
        let mut prepend = |number: u8, mut header: Vec<u8>| {
            header[0] = std::mem::replace(&mut next, number);
            rest.splice(..0, header);
        };
        if let Some(Fragment { id, offset, more }) = self.fragment {
            let fields = [0, offset as u16 | u16::from(more), 0, id];
            prepend(FRAGMENT, fields.map(u16::to_be_bytes).concat());
        }
        for &number in self.extras.iter().rev() {
            let (length_field, size) = match number {
                FRAGMENT => (0, 8),
                AH => (4, 24),
                _ => (1, 16),
            };
            let mut header = vec![0; size];
            header[1] = length_field;
            prepend(number, header);
        }
        let header = Ipv6Header {
            traffic_class: self.traffic_class,
            payload_length: rest.len() as u16,
            next_header: next.into(),
            hop_limit: self.ttl,
            source: octets(self.src),
            destination: octets(self.dst),
            ..Default::default()
        };
        [&header.to_bytes()[..], &rest].concat()
    }

    pub fn frame(&self) -> Vec<u8> {
        framed(self.macs, self.tags, &self.packet())
    }
}

/// An IP packet in a frame with so many VLAN tags.
pub fn framed(macs: [[u8; 6]; 2], tags: usize, packet: &[u8]) -> Vec<u8> {
    let mut frame = macs.concat();
    for left in (0..tags).rev() {
        let kind: u16 = if left == 0 { 0x8100 } else { 0x88a8 };
        frame.extend(kind.to_be_bytes());
        frame.extend([0, 10 + left as u8]);
    }
    let kind: u16 = if packet[0] >> 4 == 4 { 0x0800 } else { 0x86dd };
    frame.extend(kind.to_be_bytes());
    frame.extend(packet);
    frame
}

/// Changes an IPv4 header, and mends its checksum.
pub fn edit(packet: &[u8], change: impl FnOnce(&mut Ipv4Header)) -> Vec<u8> {
    let (mut header, rest) = Ipv4Header::from_slice(packet).unwrap();
    change(&mut header);
    header.header_checksum = header.calc_header_checksum();
    [&header.to_bytes()[..], rest].concat()
}

/// A frame that is not IP.
pub fn arp() -> Vec<u8> {
    [MACS.as_flattened(), &[0x08, 0x06], &[7; 46]].concat()
}
