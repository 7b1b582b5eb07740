//! The VRRP and BGP that run on the host, as its sockets tell.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// RFC 9568 5.1.
pub(crate) const VRRP: u8 = 112;
const VRRP_IPV4: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 18);
const VRRP_IPV6: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0x12);
pub(crate) const BGP_PORT: u16 = 179;
const ESTABLISHED: &str = "01";

/// A table that Linux lacks is empty.
fn lines(table: &str) -> impl Iterator<Item = String> + use<> {
    let file = File::open(format!("/proc/thread-self/net/{table}"));
    (file.into_iter()).flat_map(|it| BufReader::new(it).lines().map_while(Result::ok))
}

/// /proc shows an address as words of 32 bits, each in the machine's byte order.
pub(crate) fn address(hex: &str) -> Option<IpAddr> {
    let word = |at: usize| u32::from_str_radix(hex.get(at..at + 8)?, 16).ok();
    let words = (0..hex.len()).step_by(8).map_while(word);
    let bytes: Vec<u8> = words.flat_map(u32::to_ne_bytes).collect();
    let ipv6 = <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from);
    let either = ipv6.or_else(|_| <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from));
    either.ok().map(|it| it.to_canonical())
}

/// The local end, the remote one, and whether they are connected.
fn socket(line: &str) -> Option<(SocketAddr, SocketAddr, bool)> {
    let mut fields = line.split_whitespace().skip(1);
    let mut end = || {
        let (ip, port) = fields.next()?.split_once(':')?;
        Some((address(ip)?, u16::from_str_radix(port, 16).ok()?).into())
    };
    Some((end()?, end()?, fields.next()? == ESTABLISHED))
}

/// The local and the remote end of each.
pub(crate) fn bgp_sessions() -> impl Iterator<Item = (SocketAddr, SocketAddr)> {
    let sockets = lines("tcp").chain(lines("tcp6"));
    let sockets = sockets.filter_map(|line| socket(&line));
    sockets.filter_map(|(local, remote, connected)| {
        (connected && [local.port(), remote.port()].contains(&BGP_PORT)).then_some((local, remote))
    })
}

/// The index of each link that has joined VRRP's group, with that group.
pub(crate) fn vrrp_groups() -> Vec<(u32, IpAddr)> {
    let (mut groups, mut link) = (Vec::new(), None);
    // A link's line is followed by one for each of its groups, indented.
    for line in lines("igmp") {
        let first = line.split_whitespace().next().unwrap_or_default();
        if !line.starts_with('\t') {
            link = first.parse().ok();
        } else if address(first) == Some(VRRP_IPV4.into()) {
            groups.extend(link.map(|link| (link, VRRP_IPV4.into())));
        }
    }
    groups.extend(lines("igmp6").filter_map(|line| {
        let mut fields = line.split_whitespace();
        let link = fields.next()?.parse().ok()?;
        let group = u128::from_str_radix(fields.nth(1)?, 16).ok()?;
        (group == VRRP_IPV6.to_bits()).then_some((link, VRRP_IPV6.into()))
    }));
    groups
}

/// The addresses that VRRP's sockets are bound to. A raw socket's port is its protocol.
pub(crate) fn vrrp_addresses() -> impl Iterator<Item = IpAddr> {
    let sockets = lines("raw").chain(lines("raw6"));
    let ends = sockets.filter_map(|line| Some(socket(&line)?.0));
    ends.filter(|it| it.port() == u16::from(VRRP))
        .map(|it| it.ip())
}
