//! The VRRP and BGP that run on the host, as its sockets tell.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use twinpath_linux::sockets::{self, ESTABLISHED, Socket};

/// RFC 9568 5.1.
pub(crate) const VRRP: u8 = 112;
const VRRP_IPV4: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 18);
const VRRP_IPV6: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0x12);
pub(crate) const BGP_PORT: u16 = 179;

/// A table that Linux lacks is empty.
fn read(tables: [&'static str; 2]) -> impl Iterator<Item = Socket> {
    let tables = tables.into_iter().flat_map(sockets::list);
    tables.flat_map(|table| table.map_while(Result::ok))
}

/// The local and the remote end of each.
pub(crate) fn bgp_sessions() -> impl Iterator<Item = (SocketAddr, SocketAddr)> {
    let connected = read(["tcp", "tcp6"]).filter(|it| it.state == ESTABLISHED);
    let ends = connected.map(|it| (it.local, it.remote));
    ends.filter(|(local, remote)| [local.port(), remote.port()].contains(&BGP_PORT))
}

/// The index of each link that has joined VRRP's group, with that group.
pub(crate) fn vrrp_groups() -> Vec<(u32, IpAddr)> {
    let mut groups = sockets::multicast_groups();
    groups.retain(|&(_, group)| group == VRRP_IPV4 || group == VRRP_IPV6);
    groups
}

/// The addresses that VRRP's sockets are bound to.
pub(crate) fn vrrp_addresses() -> impl Iterator<Item = IpAddr> {
    let ends = read(["raw", "raw6"]).map(|it| it.local);
    ends.filter(|it| it.port() == u16::from(VRRP))
        .map(|it| it.ip())
}
