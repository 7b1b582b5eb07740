//! The host's sockets and multicast groups, as /proc/net lists them.
//!
//! A server can have millions of sockets, and the procfs crate reads a whole table into memory. So
//! these are read a line at a time.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result};

pub const ESTABLISHED: u8 = 1;
/// `TCP_CLOSE`, which is the state of a UDP socket without a peer.
pub const UNCONNECTED: u8 = 7;
pub const LISTENING: u8 = 10;

/// IPv4 addresses that are mapped into IPv6 come as IPv4. A raw socket's port is its protocol.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Socket {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub state: u8,
}

/// The sockets of a table such as `tcp`, `udp6` or `raw`. TCP's listeners come first.
pub fn list(table: &str) -> Result<impl Iterator<Item = Result<Socket>> + use<>> {
    Ok(lines(table)?.filter_map(|line| line.map(|line| socket(&line)).transpose()))
}

/// The index of each link with each multicast group that it has joined.
pub fn multicast_groups() -> Vec<(u32, IpAddr)> {
    let lines = |table| lines(table).into_iter().flatten().map_while(Result::ok);
    let (mut groups, mut link) = (Vec::new(), None);
    // A link's line is followed by one for each of its groups, indented.
    for line in lines("igmp") {
        let first = line.split_whitespace().next().unwrap_or_default();
        match line.starts_with('\t') {
            true => groups.extend(link.zip(address(first))),
            false => link = first.parse().ok(),
        }
    }
    groups.extend(lines("igmp6").filter_map(|line| {
        let mut fields = line.split_whitespace();
        let link = fields.next()?.parse().ok()?;
        let group = u128::from_str_radix(fields.nth(1)?, 16).ok()?;
        Some((link, Ipv6Addr::from_bits(group).into()))
    }));
    groups
}

/// On a kernel without IPv6, its tables are empty.
fn lines(table: &str) -> Result<impl Iterator<Item = Result<String>> + use<>> {
    let path = format!("/proc/thread-self/net/{table}");
    let file = match File::open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && table.ends_with('6') => None,
        file => Some(file.with_context(|| format!("cannot read {path}"))?),
    };
    let lines = file.into_iter().flat_map(|it| BufReader::new(it).lines());
    Ok(lines.map(move |line| line.with_context(|| format!("cannot read {path}"))))
}

/// /proc shows an address as words of 32 bits, each in the machine's byte order.
fn address(hex: &str) -> Option<IpAddr> {
    let mut bytes = [0; 16];
    for (at, word) in (0..hex.len()).step_by(8).zip(bytes.chunks_exact_mut(4)) {
        let value = u32::from_str_radix(hex.get(at..at + 8)?, 16).ok()?;
        word.copy_from_slice(&value.to_ne_bytes());
    }
    match hex.len() {
        8 => Some(IpAddr::from(*bytes.first_chunk::<4>()?)),
        32 => Some(IpAddr::from(bytes).to_canonical()),
        _ => None,
    }
}

fn socket(line: &str) -> Option<Socket> {
    let mut fields = line.split_whitespace().skip(1);
    let mut end = || {
        let (ip, port) = fields.next()?.split_once(':')?;
        Some((address(ip)?, u16::from_str_radix(port, 16).ok()?).into())
    };
    Some(Socket {
        local: end()?,
        remote: end()?,
        state: u8::from_str_radix(fields.next()?, 16).ok()?,
    })
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};

    use super::*;

    #[test]
    fn sockets_and_groups_are_listed() -> Result<()> {
        twinpath_lab::require_root!();
        twinpath_lab::Namespace::new()?.run(|| {
            let _listener = TcpListener::bind("[::]:179")?;
            let client = TcpStream::connect("127.0.0.2:179")?;
            let (near, far) = (client.local_addr()?, client.peer_addr()?);
            let all = |table| -> Result<Vec<_>> {
                let ends = |it: Socket| (it.local, it.remote, it.state);
                list(table)?.map(|it| it.map(ends)).collect()
            };
            assert_eq!(all("tcp")?, [(near, far, ESTABLISHED)]);
            let listener = ("[::]:179".parse()?, "[::]:0".parse()?, LISTENING);
            assert_eq!(all("tcp6")?, [listener, (far, near, ESTABLISHED)]);

            let (member, group) = (UdpSocket::bind("0.0.0.0:0")?, Ipv4Addr::new(224, 0, 0, 18));
            member.join_multicast_v4(&group, &Ipv4Addr::LOCALHOST)?;
            let groups = multicast_groups();
            for group in [group.into(), "ff02::1".parse()?] {
                assert!(groups.contains(&(1, group)), "{groups:?}");
            }
            Ok(())
        })
    }
}
