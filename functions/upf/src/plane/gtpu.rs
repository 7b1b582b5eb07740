//! GTP-U's signalling messages (TS 29.281 7), and the IP header of a tunnel.

use std::net::{IpAddr, SocketAddr};

use crate::rules::Tunnel;

pub(super) const PORT: u16 = twinpath_datapath::layout::UPF_GTPU_PORT as u16;

const VERSION: u8 = 0x30;
const HAS_EXTENSION: u8 = 0x04;
const HAS_SEQUENCE: u8 = 0x02;
const HAS_OPTIONS: u8 = 0x07;

const ECHO_REQUEST: u8 = 1;
const ECHO_RESPONSE: u8 = 2;
const ERROR_INDICATION: u8 = 26;
const SUPPORTED_EXTENSIONS: u8 = 31;
const END_MARKER: u8 = 254;
const G_PDU: u8 = 255;

const IE_RECOVERY: u8 = 14;
const IE_TEID: u8 = 16;
const IE_PEER_ADDRESS: u8 = 133;
const IE_EXTENSION_TYPES: u8 = 141;

/// The PDCP numbers, the UDP port and the PDU session container.
const KNOWN_EXTENSIONS: [u8; 5] = [0x03, 0x40, 0x82, CONTAINER, 0xc0];

const CONTAINER: u8 = 0x85;

const UDP: u8 = 17;

/// What an end marker needs of a PDU session container (TS 38.415 5.5.2).
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Container {
    pub uplink: bool,
    pub qfi: u8,
}

pub(super) enum Message {
    EchoRequest {
        sequence: u16,
    },
    EchoResponse,
    ErrorIndication(Tunnel),
    EndMarker {
        teid: u32,
        container: Option<Container>,
    },
    /// The C reads the rest.
    Pdu,
    /// Sound, and of no use to us.
    Other,
}

/// `None` if it is malformed.
pub(super) fn parse(datagram: &[u8]) -> Option<Message> {
    let (&[flags, kind, l0, l1, teid @ ..], rest) = datagram.split_first_chunk::<8>()?;
    if flags & 0xf0 != VERSION {
        return None;
    }
    if kind == G_PDU {
        return Some(Message::Pdu);
    }
    let mut body = rest.get(..u16::from_be_bytes([l0, l1]).into())?;
    let (mut sequence, mut container) = (0, None);
    if flags & HAS_OPTIONS != 0 {
        let (&[s0, s1, _, first], rest) = body.split_first_chunk()?;
        (sequence, body) = (u16::from_be_bytes([s0, s1]), rest);
        let mut next = if flags & HAS_EXTENSION != 0 { first } else { 0 };
        while next != 0 {
            let (extension, rest) = body.split_at_checked(usize::from(*body.first()?) * 4)?;
            if let (CONTAINER, &[_, kind, qfi, ..]) = (next, extension) {
                let (uplink, qfi) = (kind >> 4 == 1, qfi & 0x3f);
                container = Some(Container { uplink, qfi });
            }
            (next, body) = (*extension.last()?, rest);
        }
    }
    Some(match kind {
        ECHO_REQUEST => Message::EchoRequest { sequence },
        ECHO_RESPONSE => Message::EchoResponse,
        ERROR_INDICATION => Message::ErrorIndication(unknown_tunnel(body)?),
        END_MARKER => Message::EndMarker {
            teid: u32::from_be_bytes(teid),
            container,
        },
        _ => Message::Other,
    })
}

fn unknown_tunnel(mut body: &[u8]) -> Option<Tunnel> {
    let (mut teid, mut address) = (None, None);
    while teid.is_none() || address.is_none() {
        let (&kind, rest) = body.split_first()?;
        // Below 128, only the type tells the length.
        let (length, rest) = match kind {
            IE_RECOVERY => (1, rest),
            IE_TEID => (4, rest),
            ..128 => return None,
            _ => rest
                .split_first_chunk()
                .map(|(l, rest)| (u16::from_be_bytes(*l), rest))?,
        };
        let (value, rest) = rest.split_at_checked(length.into())?;
        match kind {
            IE_TEID => teid = Some(u32::from_be_bytes(value.try_into().ok()?)),
            IE_PEER_ADDRESS => address = Some(address_from(value)?),
            _ => {}
        }
        body = rest;
    }
    Some(Tunnel {
        address: address?,
        teid: teid?,
    })
}

fn address_from(octets: &[u8]) -> Option<IpAddr> {
    let ipv4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    ipv4.or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from))
        .ok()
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// A message about the path, which has a sequence number and no TEID.
fn signal(kind: u8, sequence: u16, body: &[u8]) -> Vec<u8> {
    let ([l0, l1], [s0, s1]) = (
        (4 + body.len() as u16).to_be_bytes(),
        sequence.to_be_bytes(),
    );
    let header = [
        VERSION | HAS_SEQUENCE,
        kind,
        l0,
        l1,
        0,
        0,
        0,
        0,
        s0,
        s1,
        0,
        0,
    ];
    [&header, body].concat()
}

pub(super) fn echo_request(sequence: u16) -> Vec<u8> {
    signal(ECHO_REQUEST, sequence, &[])
}

pub(super) fn echo_response(sequence: u16) -> Vec<u8> {
    signal(ECHO_RESPONSE, sequence, &[IE_RECOVERY, 0])
}

pub(super) fn error_indication(teid: u32, ours: IpAddr) -> Vec<u8> {
    let ours = octets(ours);
    let address = [IE_PEER_ADDRESS, 0, ours.len() as u8];
    let body = [&[IE_TEID][..], &teid.to_be_bytes(), &address, &ours].concat();
    signal(ERROR_INDICATION, 0, &body)
}

pub(super) fn supported_extensions() -> Vec<u8> {
    let list = [IE_EXTENSION_TYPES, KNOWN_EXTENSIONS.len() as u8];
    signal(
        SUPPORTED_EXTENSIONS,
        0,
        &[&list[..], &KNOWN_EXTENSIONS].concat(),
    )
}

pub(super) fn end_marker(teid: u32, container: Option<Container>) -> Vec<u8> {
    let Some(Container { uplink, qfi }) = container else {
        return [[VERSION, END_MARKER, 0, 0], teid.to_be_bytes()].concat();
    };
    let header = [VERSION | HAS_EXTENSION, END_MARKER, 0, 8];
    let extension = [1, u8::from(uplink) << 4, qfi, 0];
    [header, teid.to_be_bytes(), [0, 0, 0, CONTAINER], extension].concat()
}

/// Of an IP header.
pub(super) struct Outer {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub tos: u8,
    /// Without options or extension headers.
    pub length: usize,
}

impl Outer {
    pub fn of(packet: &[u8]) -> Option<Self> {
        let &[first, second] = packet.first_chunk()?;
        let (tos, addresses) = match first >> 4 {
            4 => (second, 12..20),
            _ => ((first << 4) | (second >> 4), 8..40),
        };
        let (source, destination) = packet.get(addresses.clone())?.split_at(addresses.len() / 2);
        Some(Self {
            source: address_from(source)?,
            destination: address_from(destination)?,
            tos,
            length: addresses.end,
        })
    }
}

/// The IP packet that a datagram came in, but for its UDP checksum. `None` if there can be none.
pub(super) fn packet(local: IpAddr, peer: SocketAddr, payload: &[u8]) -> Option<Vec<u8>> {
    let length = u16::try_from(8 + payload.len()).ok()?;
    let mut packet = match (peer.ip(), local) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            let [l0, l1] = length.checked_add(20)?.to_be_bytes();
            let fixed = [0x45, 0, l0, l1, 0, 0, 0, 0, 64, UDP, 0, 0];
            let mut header = [&fixed[..], &source.octets(), &destination.octets()].concat();
            let pairs = header
                .chunks(2)
                .map(|p| u32::from(p[0]) * 256 + u32::from(p[1]));
            let checksum = 0xffff - pairs.sum::<u32>() % 0xffff;
            header[10..12].copy_from_slice(&(checksum as u16).to_be_bytes());
            header
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            let [l0, l1] = length.to_be_bytes();
            let fixed = [0x60, 0, 0, 0, l0, l1, UDP, 64];
            [&fixed[..], &source.octets(), &destination.octets()].concat()
        }
        _ => return None,
    };
    packet.extend(
        [peer.port(), PORT, length, 0]
            .map(u16::to_be_bytes)
            .as_flattened(),
    );
    packet.extend(payload);
    Some(packet)
}
