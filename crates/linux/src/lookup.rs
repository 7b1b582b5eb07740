//! Asks Linux where it would send to one address. Unlike the mirror, it is never behind.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_route::route::{RouteHeader, RouteType};

use crate::neighbours;
use crate::netlink::{Attrs, Netlink, destination, encode};

/// How an address is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// The host itself takes it, alone or among others.
    Local,
    /// It is on the link of this interface.
    Neighbour(u32),
    /// Through a router on the link of this interface.
    Far(u32),
    /// Not at all.
    None,
}

pub struct Lookup(Netlink);

impl Lookup {
    pub fn new() -> io::Result<Self> {
        Netlink::open().map(Self)
    }

    /// Where the host's own packet for `address` would go.
    pub fn way_to(&self, address: IpAddr) -> io::Result<Way> {
        let (address_family, destination) = destination(address);
        let header = RouteHeader {
            address_family,
            destination_prefix_length: IpNet::from(address).prefix_len(),
            ..RouteHeader::default()
        };
        let request = [encode(&header), destination].concat();
        let reply = match self.0.request(libc::RTM_GETROUTE, 0, &request) {
            Ok(reply) => reply,
            // No route, then routes of the types `unreachable`, `prohibit` and `blackhole`.
            Err(error) => match error.raw_os_error() {
                Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EACCES | libc::EINVAL) => {
                    return Ok(Way::None);
                }
                _ => return Err(error),
            },
        };
        let header = RouteHeader::parse(&reply).map_err(io::Error::other)?;
        let attrs = Attrs::after(&header, &reply);
        let router = attrs.get(libc::RTA_GATEWAY).or(attrs.get(libc::RTA_VIA));
        Ok(match (header.kind, router, attrs.u32(libc::RTA_OIF)) {
            (RouteType::Unicast, None, Some(ifindex)) => Way::Neighbour(ifindex),
            (RouteType::Unicast, _, ifindex) => Way::Far(ifindex.unwrap_or(0)),
            _ => Way::Local,
        })
    }

    /// Has Linux resolve or confirm `address`, if it is a neighbour.
    pub fn resolve(&self, address: IpAddr) -> io::Result<()> {
        match self.way_to(address)? {
            Way::Neighbour(ifindex) => neighbours::refresh(&self.0, ifindex, address),
            _ => Ok(()),
        }
    }
}
