//! The connections in netfilter's conntrack table.

use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::{NLA_F_NESTED, NLM_F_CREATE};
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::netlink::{Attrs, Netlink, attribute, destination, octets};
use crate::sysctl;

const IPCTNL_MSG_CT_NEW: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8;
const IPCTNL_MSG_CT_GET: u16 = IPCTNL_MSG_CT_NEW | 1;

const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_TIMEOUT: u16 = 7;
const CTA_ZONE: u16 = 18;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
/// The destination has the next number.
const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V6_SRC: u16 = 3;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_STATE: u16 = 1;
/// Of the original direction, and of the reply.
const CTA_PROTOINFO_TCP_FLAGS: [u16; 2] = [4, 5];

const IPS_SEEN_REPLY: u32 = 1 << 1;
const IPS_CONFIRMED: u32 = 1 << 3;
const TCP_CONNTRACK_SYN_SENT: u8 = 1;
const TCP_CONNTRACK_SYN_RECV: u8 = 2;
const TCP_CONNTRACK_ESTABLISHED: u8 = 3;
const TCP_CONNTRACK_FIN_WAIT: u8 = 4;
const TCP_CONNTRACK_LAST_ACK: u8 = 6;
const TCP_CONNTRACK_TIME_WAIT: u8 = 7;
const IP_CT_TCP_FLAG_BE_LIBERAL: u8 = 0x08;
const IP_CT_TCP_FLAG_MAXACK_SET: u8 = 0x20;

/// The entries of all protocols. None on a host that does without conntrack's modules, which a
/// request would load.
pub fn count() -> usize {
    setting("count")
}

fn setting(name: &str) -> usize {
    sysctl::read(&format!("net/netfilter/nf_conntrack_{name}")).map_or(0, |it| it as usize)
}

fn nest(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED, &attributes.concat())
}

/// TCP's part of an entry whose sequence numbers are left to the two ends, even those of a RST.
fn liberal(state: Option<u8>) -> Vec<u8> {
    let mask = IP_CT_TCP_FLAG_BE_LIBERAL | IP_CT_TCP_FLAG_MAXACK_SET;
    let flags = CTA_PROTOINFO_TCP_FLAGS.map(|it| attribute(it, &[IP_CT_TCP_FLAG_BE_LIBERAL, mask]));
    let state = state.map(|it| attribute(CTA_PROTOINFO_TCP_STATE, &[it]));
    let tcp = [flags.concat(), state.unwrap_or_default()];
    nest(CTA_PROTOINFO, &[nest(CTA_PROTOINFO_TCP, &tcp)])
}

/// The entry of a TCP connection.
pub struct TcpEntry {
    /// Who sends in the original direction, and who replies.
    pub ends: [IpAddr; 2],
    /// Its segments are `invalid` unless they follow on those that conntrack has seen.
    pub is_strict: bool,
    /// Conntrack has seen both ends, and no FIN or RST.
    pub is_open: bool,
    /// The start of a message about it.
    name: Vec<u8>,
    state: u8,
}

impl TcpEntry {
    fn parse(payload: &[u8]) -> Option<Self> {
        let (header, attrs) = payload.split_first_chunk::<4>()?;
        let attrs = Attrs(attrs);
        let tcp = attrs.nested(CTA_PROTOINFO).nested(CTA_PROTOINFO_TCP);
        let state = *tcp.get(CTA_PROTOINFO_TCP_STATE)?.first()?;
        let flags = *tcp.get(CTA_PROTOINFO_TCP_FLAGS[0])?.first()?;
        let sender = |tuple| {
            let addresses = attrs.nested(tuple).nested(CTA_TUPLE_IP);
            addresses.ip(CTA_IP_V4_SRC).or(addresses.ip(CTA_IP_V6_SRC))
        };
        let tuple = attribute(CTA_TUPLE_ORIG | NLA_F_NESTED, attrs.get(CTA_TUPLE_ORIG)?);
        let zone = attrs.get(CTA_ZONE).map(|zone| attribute(CTA_ZONE, zone));
        Some(Self {
            ends: [sender(CTA_TUPLE_ORIG)?, sender(CTA_TUPLE_REPLY)?],
            is_strict: flags & IP_CT_TCP_FLAG_BE_LIBERAL == 0,
            is_open: u32::from_be(attrs.u32(CTA_STATUS)?) & IPS_SEEN_REPLY != 0
                && state < TCP_CONNTRACK_FIN_WAIT,
            name: [header.to_vec(), tuple, zone.unwrap_or_default()].concat(),
            state,
        })
    }

    pub fn all() -> io::Result<Vec<Self>> {
        let mut all = Vec::new();
        if count() > 0 {
            let add = |payload: &[u8]| all.extend(Self::parse(payload));
            Netlink::of(NETLINK_NETFILTER)?.dump(IPCTNL_MSG_CT_GET, &[0; 4], add)?;
        }
        Ok(all)
    }
}

/// Has conntrack go on with connections of which it misses segments.
pub fn loosen<'a>(entries: impl Iterator<Item = &'a TcpEntry>) -> io::Result<()> {
    let netlink = Netlink::of(NETLINK_NETFILTER)?;
    for entry in entries {
        let state = match entry.state {
            // No ACK is valid until a SYN-ACK has been seen.
            TCP_CONNTRACK_SYN_SENT => Some(TCP_CONNTRACK_SYN_RECV),
            // Until the last ACK has been seen, a new SYN counts as established.
            TCP_CONNTRACK_FIN_WAIT..=TCP_CONNTRACK_LAST_ACK => Some(TCP_CONNTRACK_TIME_WAIT),
            _ => None,
        };
        let change = [entry.name.clone(), liberal(state)].concat();
        match netlink.request(IPCTNL_MSG_CT_NEW, 0, &change) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// A TCP or UDP connection that has had a reply.
pub struct Established {
    pub protocol: u8,
    /// The client, and the server.
    pub ends: [SocketAddr; 2],
    /// How long it may stay idle.
    pub seconds: u32,
}

impl Established {
    fn tuple(&self, kind: u16, from: SocketAddr, to: SocketAddr) -> Vec<u8> {
        let source = match from {
            SocketAddr::V4(_) => CTA_IP_V4_SRC,
            SocketAddr::V6(_) => CTA_IP_V6_SRC,
        };
        let addresses = [
            attribute(source, &octets(from.ip())),
            attribute(source + 1, &octets(to.ip())),
        ];
        let ports = [
            attribute(CTA_PROTO_NUM, &[self.protocol]),
            attribute(CTA_PROTO_SRC_PORT, &from.port().to_be_bytes()),
            attribute(CTA_PROTO_DST_PORT, &to.port().to_be_bytes()),
        ];
        let parts = [
            nest(CTA_TUPLE_IP, &addresses),
            nest(CTA_TUPLE_PROTO, &ports),
        ];
        nest(kind, &parts)
    }

    fn message(&self) -> Vec<u8> {
        let [client, server] = self.ends;
        let is_tcp = i32::from(self.protocol) == libc::IPPROTO_TCP;
        let tcp = is_tcp.then(|| liberal(Some(TCP_CONNTRACK_ESTABLISHED)));
        let parts = [
            vec![destination(client.ip()).0.into(), 0, 0, 0],
            self.tuple(CTA_TUPLE_ORIG, client, server),
            self.tuple(CTA_TUPLE_REPLY, server, client),
            attribute(CTA_TIMEOUT, &self.seconds.to_be_bytes()),
            attribute(CTA_STATUS, &(IPS_CONFIRMED | IPS_SEEN_REPLY).to_be_bytes()),
            tcp.unwrap_or_default(),
        ];
        parts.concat()
    }
}

/// Makes entries for as many as fit. They are not assured until their next packet, so they give way
/// in a full table.
pub fn insert(connections: impl Iterator<Item = Established>) -> io::Result<()> {
    let netlink = Netlink::of(NETLINK_NETFILTER)?;
    for connection in connections.take(setting("max").saturating_sub(count())) {
        match netlink.request(IPCTNL_MSG_CT_NEW, NLM_F_CREATE, &connection.message()) {
            // It has an assured one, or a packet has just made one.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EEXIST)) => {}
            inserted => drop(inserted?),
        }
    }
    Ok(())
}
