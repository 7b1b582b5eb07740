//! A TUN device, and routes that lead to it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::link::LinkHeader;
use netlink_packet_route::route::{RouteHeader, RouteProtocol, RouteScope, RouteType};

use crate::links::link_name;
use crate::netlink::{Netlink, attribute, destination, encode};
use crate::tap::{bring_up, create};

const MTU: u32 = 1500;
/// In packets. Linux's 500 last a busy link less than a time slice.
const QUEUE_LENGTH: u32 = 8192;
/// That of the route that comes with an IPv6 address. For IPv4 it is 0.
const IPV6_METRIC: u32 = 256;

/// Linux has refused a route to a [`Tun`].
#[derive(Debug, thiserror::Error)]
#[error("cannot add a route for {prefix}: {cause}")]
pub struct RouteError {
    pub prefix: IpNet,
    pub cause: io::Error,
}

/// A device that carries IP packets between Linux and this process. It has no address, and goes
/// with this value or with the process, as do its routes.
#[derive(Debug)]
pub struct Tun {
    file: File,
    stem: &'static str,
    ifindex: u32,
    routes: Vec<IpNet>,
    /// The prefixes that have a second route, with its preferred source.
    sourced: Vec<(IpNet, IpAddr)>,
}

impl Tun {
    /// Makes the device, named `stem` and the first free number, and brings it up.
    pub fn new(stem: &'static str) -> Result<Self> {
        let (tun, name) = Self::down(stem)?;
        (tun.bring_up()).with_context(|| format!("cannot bring {name} up"))?;
        Ok(tun)
    }

    /// Only makes it. Also gives its name.
    pub fn down(stem: &'static str) -> Result<(Self, String)> {
        let (file, name, ifindex) = create(stem, libc::IFF_TUN)?;
        let tun = Self {
            file,
            stem,
            ifindex,
            routes: Vec::new(),
            sourced: Vec::new(),
        };
        Ok((tun, name))
    }

    /// Linux removes the routes of a device that goes down: see [`Self::mend_routes`].
    pub fn bring_up(&self) -> io::Result<()> {
        let header = LinkHeader {
            index: self.ifindex,
            ..LinkHeader::default()
        };
        let length = attribute(libc::IFLA_TXQLEN, &QUEUE_LENGTH.to_ne_bytes());
        // That is refused in a user namespace, and the device works without.
        let _ = Netlink::open()?.request(libc::RTM_SETLINK, 0, &[encode(&header), length].concat());
        bring_up(self.ifindex, MTU)
    }

    /// Its present name; `None` if it has been deleted, or moved to another namespace.
    pub fn name(&self) -> io::Result<Option<String>> {
        link_name(self.ifindex)
    }

    /// Makes another device in the place of one that has gone, with another descriptor and index.
    pub fn renew(&mut self) -> Result<()> {
        let mut new = Self::new(self.stem)?;
        new.routes = std::mem::take(&mut self.routes);
        *self = new;
        Ok(())
    }

    /// Puts back those routes of [`Self::set_routes`] that are missing, without their sources.
    /// True if there were any.
    pub fn mend_routes(&self) -> Result<bool> {
        let mut mended = false;
        for &prefix in &self.routes {
            mended |= self.add_route(prefix)?;
        }
        Ok(mended)
    }

    /// Has one more prefix lead to it, unless the host has a route for that. True if it is new.
    pub fn add_route(&self, prefix: IpNet) -> Result<bool> {
        let added =
            Netlink::open().and_then(|it| it.add(libc::RTM_NEWROUTE, &self.route(prefix, None)));
        Ok(added.map_err(|cause| RouteError { prefix, cause })?)
    }

    /// Undoes [`Self::add_route`].
    pub fn remove_route(&self, prefix: IpNet) -> io::Result<()> {
        // It fails only if somebody else has removed the route.
        let _ = Netlink::open()?.request(libc::RTM_DELROUTE, 0, &self.route(prefix, None));
        Ok(())
    }

    pub fn ifindex(&self) -> u32 {
        self.ifindex
    }

    /// Has exactly these prefixes lead to it, or changes nothing. What the host sends there is by
    /// default from the first of `sources` that it has.
    pub fn set_routes(&mut self, prefixes: &[IpNet], sources: &[IpAddr]) -> Result<()> {
        let netlink = Netlink::open()?;
        let new: Vec<_> = (prefixes.iter().filter(|it| !self.routes.contains(it))).collect();
        let remove = |prefix: &IpNet| {
            // It fails only if somebody else has removed the route.
            let _ = netlink.request(libc::RTM_DELROUTE, 0, &self.route(*prefix, None));
        };
        for (done, &&prefix) in new.iter().enumerate() {
            let flags = NLM_F_CREATE | NLM_F_EXCL;
            if let Err(cause) =
                netlink.request(libc::RTM_NEWROUTE, flags, &self.route(prefix, None))
            {
                new[..done].iter().copied().for_each(remove);
                return Err(RouteError { prefix, cause }.into());
            }
        }
        // Linux deletes a route with its source address, so the source is on a second route, which
        // goes before the first.
        for &(prefix, source) in &self.sourced {
            let _ = netlink.request(libc::RTM_DELROUTE, 0, &self.route(prefix, Some(source)));
        }
        let add_sourced = |&prefix: &IpNet| {
            let mut sources = sources.iter().copied();
            let source = sources.find(|&source| {
                let route = self.route(prefix, Some(source));
                source.is_ipv4() == prefix.addr().is_ipv4()
                    && (netlink.request(libc::RTM_NEWROUTE, NLM_F_CREATE, &route)).is_ok()
            });
            Some((prefix, source?))
        };
        let sourced = prefixes.iter().filter_map(add_sourced).collect();
        let stale = self.routes.iter().filter(|it| !prefixes.contains(it));
        stale.for_each(remove);
        (self.routes, self.sourced) = (prefixes.to_vec(), sourced);
        Ok(())
    }

    fn route(&self, prefix: IpNet, source: Option<IpAddr>) -> Vec<u8> {
        let (address_family, destination) = destination(prefix.addr());
        let header = RouteHeader {
            address_family,
            destination_prefix_length: prefix.prefix_len(),
            table: RouteHeader::RT_TABLE_MAIN,
            protocol: RouteProtocol::Static,
            scope: RouteScope::Link,
            kind: RouteType::Unicast,
            ..RouteHeader::default()
        };
        let metric = if prefix.addr().is_ipv6() {
            IPV6_METRIC - u32::from(source.is_some())
        } else {
            0
        };
        let device = attribute(libc::RTA_OIF, &self.ifindex.to_ne_bytes());
        let metric = attribute(libc::RTA_PRIORITY, &metric.to_ne_bytes());
        let source = match source {
            Some(IpAddr::V4(ip)) => attribute(libc::RTA_PREFSRC, &ip.octets()),
            Some(IpAddr::V6(ip)) => attribute(libc::RTA_PREFSRC, &ip.octets()),
            None => Vec::new(),
        };
        [encode(&header), destination, device, metric, source].concat()
    }

    /// Takes a packet that Linux has sent. Never waits.
    pub fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        (&self.file).read(buffer)
    }

    /// Has Linux receive a packet. Never waits.
    pub fn write(&self, packet: &[u8]) -> io::Result<()> {
        (&self.file).write(packet).map(drop)
    }
}

impl AsFd for Tun {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
