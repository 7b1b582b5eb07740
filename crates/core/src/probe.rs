//! The packet that is asked about.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use etherparse::{IpHeaders, IpNumber, PacketBuilder, PacketBuilderStep};
use serde::{Deserialize, Serialize};
use twinpath_datapath::Flow;
use twinpath_host::Mac;

use crate::claims::GTPU_PORT;

const TTL: u8 = 64;
const SENDER: Mac = [2, 0, 0, 0, 0, 1];

/// A 5-tuple. An ICMP echo has its identifier in the destination's port. Other ports that the
/// protocol lacks are 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tuple {
    /// The IP protocol number.
    pub protocol: u8,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

impl From<Flow> for Tuple {
    fn from(flow: Flow) -> Self {
        Self {
            protocol: flow.protocol,
            source: flow.src,
            destination: flow.dst,
        }
    }
}

/// A packet, and where it arrives.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Probe {
    /// Inside the tunnel, if there is one.
    pub packet: Tuple,
    /// The first by default.
    #[serde(default)]
    pub interface: Option<String>,
    /// It does not begin its flow: a TCP ACK for a SYN, or an echo reply for a request.
    #[serde(default)]
    pub reply: bool,
    /// It comes to the UPF in the tunnel of this TEID.
    #[serde(default)]
    pub teid: Option<u32>,
    /// And in this QoS flow.
    #[serde(default)]
    pub qfi: Option<u8>,
}

impl Probe {
    /// Its frame for `mac`, and that frame's outermost 5-tuple. `n3` is the UPF's address.
    pub fn frame(&self, mac: Mac, n3: Option<IpAddr>) -> Result<(Vec<u8>, Tuple)> {
        let frame = build(self.packet, self.reply, mac, &[])?;
        let Some(teid) = self.teid else {
            return Ok((frame, self.packet));
        };
        let n3 = n3.context("there is no UPF for a tunnel to end at\nhelp: leave out `--teid`")?;
        // Addresses for documentation, as no rule of a session looks at the sender.
        let base_station: IpAddr = match n3 {
            IpAddr::V4(_) => Ipv4Addr::new(192, 0, 2, 254).into(),
            IpAddr::V6(_) => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0xfe).into(),
        };
        let outer = Tuple {
            protocol: IpNumber::UDP.0,
            source: (base_station, GTPU_PORT).into(),
            destination: (n3, GTPU_PORT).into(),
        };
        let payload = g_pdu(teid, self.qfi, &frame[etherparse::Ethernet2Header::LEN..]);
        Ok((build(outer, false, mac, &payload)?, outer))
    }
}

/// TS 29.281 5.1, with the uplink container of TS 38.415 5.5.2.2.
fn g_pdu(teid: u32, qfi: Option<u8>, packet: &[u8]) -> Vec<u8> {
    let (flags, container) = match qfi {
        Some(qfi) => (0x34, vec![0, 0, 0, 0x85, 1, 0x10, qfi & 0x3f, 0]),
        None => (0x30, Vec::new()),
    };
    let length = ((container.len() + packet.len()) as u16).to_be_bytes();
    [
        &[flags, 0xff],
        &length[..],
        &teid.to_be_bytes(),
        &container,
        packet,
    ]
    .concat()
}

fn addressed(tuple: Tuple, mac: Mac) -> Result<PacketBuilderStep<IpHeaders>> {
    let link = PacketBuilder::ethernet2(SENDER, mac);
    Ok(match (tuple.source.ip(), tuple.destination.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), TTL),
        (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), TTL),
        (from, to) => bail!("{from} and {to} are of different IP versions"),
    })
}

fn build(tuple: Tuple, reply: bool, mac: Mac, payload: &[u8]) -> Result<Vec<u8>> {
    const WINDOW: u16 = 64_000;
    let ip = addressed(tuple, mac)?;
    let (from, to) = (tuple.source.port(), tuple.destination.port());
    let protocol = IpNumber(tuple.protocol);
    let mut frame = Vec::new();
    let out = &mut frame;
    match (protocol, tuple.source.is_ipv4(), reply) {
        (IpNumber::TCP, _, false) => ip.tcp(from, to, 1, WINDOW).syn().write(out, payload),
        (IpNumber::TCP, _, true) => ip.tcp(from, to, 1, WINDOW).ack(1).write(out, payload),
        (IpNumber::UDP, ..) => ip.udp(from, to).write(out, payload),
        (IpNumber::ICMP, true, false) => ip.icmpv4_echo_request(to, 1).write(out, payload),
        (IpNumber::ICMP, true, true) => ip.icmpv4_echo_reply(to, 1).write(out, payload),
        (IpNumber::IPV6_ICMP, false, false) => ip.icmpv6_echo_request(to, 1).write(out, payload),
        (IpNumber::IPV6_ICMP, false, true) => ip.icmpv6_echo_reply(to, 1).write(out, payload),
        _ => {
            ensure!(
                !protocol.is_ipv6_ext_header_value()
                    || protocol == IpNumber::ENCAPSULATING_SECURITY_PAYLOAD,
                "protocol {} is an extension header\nhelp: name the protocol behind it",
                protocol.0
            );
            ensure!(
                protocol == IpNumber::SCTP || (from, to) == (0, 0),
                "protocol {} has no ports\nhelp: give the addresses alone",
                protocol.0
            );
            let header = [from, to, 0, 0, 0, 0, 0, 0].map(u16::to_be_bytes);
            ip.write(out, protocol, header.as_flattened())
        }
    }?;
    Ok(frame)
}
