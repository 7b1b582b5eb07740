//! The TCP connections in netfilter's conntrack table.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::NLA_F_NESTED;
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::netlink::{Attrs, Netlink, attribute};
use crate::sysctl;

const IPCTNL_MSG_CT_NEW: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8;
const IPCTNL_MSG_CT_GET: u16 = IPCTNL_MSG_CT_NEW | 1;

const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_PROTOINFO: u16 = 4;
const CTA_ZONE: u16 = 18;
const CTA_TUPLE_IP: u16 = 1;
const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V6_SRC: u16 = 3;
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_STATE: u16 = 1;
/// Of the original direction, and of the reply.
const CTA_PROTOINFO_TCP_FLAGS: [u16; 2] = [4, 5];

const TCP_CONNTRACK_SYN_SENT: u8 = 1;
const TCP_CONNTRACK_SYN_RECV: u8 = 2;
const IP_CT_TCP_FLAG_BE_LIBERAL: u8 = 0x08;

/// A connection whose segments are `invalid` unless they follow on those that conntrack has seen.
pub struct Strict {
    /// Who sends in the original direction, and who replies.
    pub ends: [IpAddr; 2],
    /// The start of a message about it.
    name: Vec<u8>,
    is_unanswered: bool,
}

impl Strict {
    fn parse(payload: &[u8]) -> Option<Self> {
        let (header, attrs) = payload.split_first_chunk::<4>()?;
        let attrs = Attrs(attrs);
        let tcp = attrs.nested(CTA_PROTOINFO).nested(CTA_PROTOINFO_TCP);
        let state = *tcp.get(CTA_PROTOINFO_TCP_STATE)?.first()?;
        let is_unanswered = state == TCP_CONNTRACK_SYN_SENT;
        let flags = *tcp.get(CTA_PROTOINFO_TCP_FLAGS[0])?.first()?;
        if flags & IP_CT_TCP_FLAG_BE_LIBERAL != 0 && !is_unanswered {
            return None;
        }
        let sender = |tuple| {
            let addresses = attrs.nested(tuple).nested(CTA_TUPLE_IP);
            addresses.ip(CTA_IP_V4_SRC).or(addresses.ip(CTA_IP_V6_SRC))
        };
        let tuple = attribute(CTA_TUPLE_ORIG | NLA_F_NESTED, attrs.get(CTA_TUPLE_ORIG)?);
        let zone = attrs.get(CTA_ZONE).map(|zone| attribute(CTA_ZONE, zone));
        Some(Self {
            ends: [sender(CTA_TUPLE_ORIG)?, sender(CTA_TUPLE_REPLY)?],
            name: [header.to_vec(), tuple, zone.unwrap_or_default()].concat(),
            is_unanswered,
        })
    }

    pub fn all() -> io::Result<Vec<Self>> {
        let mut all = Vec::new();
        // A request would load conntrack's modules on a host that does without them.
        if sysctl::read("net/netfilter/nf_conntrack_count").is_ok_and(|count| count > 0) {
            let add = |payload: &[u8]| all.extend(Self::parse(payload));
            Netlink::of(NETLINK_NETFILTER)?.dump(IPCTNL_MSG_CT_GET, &[0; 4], add)?;
        }
        Ok(all)
    }
}

/// Has conntrack treat these like connections that it has picked up in mid-stream: it keeps their
/// direction and state, and leaves their sequence numbers to the two ends.
pub fn loosen(connections: impl Iterator<Item = Strict>) -> io::Result<()> {
    let netlink = Netlink::of(NETLINK_NETFILTER)?;
    for connection in connections {
        // Each has the flags, and then their mask.
        let flags =
            CTA_PROTOINFO_TCP_FLAGS.map(|it| attribute(it, &[IP_CT_TCP_FLAG_BE_LIBERAL; 2]));
        let mut tcp = flags.concat();
        // No ACK is valid until a SYN-ACK has been seen.
        if connection.is_unanswered {
            tcp.extend(attribute(
                CTA_PROTOINFO_TCP_STATE,
                &[TCP_CONNTRACK_SYN_RECV],
            ));
        }
        let tcp = attribute(CTA_PROTOINFO_TCP | NLA_F_NESTED, &tcp);
        let change = [
            connection.name,
            attribute(CTA_PROTOINFO | NLA_F_NESTED, &tcp),
        ];
        match netlink.request(IPCTNL_MSG_CT_NEW, 0, &change.concat()) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
