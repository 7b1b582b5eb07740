//! The ports that Linux uses, and its list of those that it is not to choose.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV4};
use std::ops::RangeInclusive;
use std::{fs, io};

use anyhow::{Context, Result};
use tracing::info;
use twinpath_linux::sockets::{self, LISTENING, Socket, UNCONNECTED};
use twinpath_rules::rule::{TCP, UDP};

pub const RESERVED: &str = "net/ipv4/ip_local_reserved_ports";
const EPHEMERAL: &str = "net/ipv4/ip_local_port_range";

pub type Ports = BTreeSet<u16>;

/// As few ranges as hold exactly `ports`.
pub fn ranges(ports: &Ports) -> Vec<RangeInclusive<u16>> {
    let mut ranges: Vec<RangeInclusive<u16>> = Vec::new();
    for &port in ports {
        match ranges.last_mut() {
            Some(last) if *last.end() + 1 == port => *last = *last.start()..=port,
            _ => ranges.push(port..=port),
        }
    }
    ranges
}

/// In the form of [`RESERVED`].
pub fn list(ports: &Ports) -> String {
    let parts = ranges(ports).into_iter().map(|it| match it.into_inner() {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    });
    Vec::from_iter(parts).join(",")
}

/// The ranges in a sysctl, whose first and last ports have `between` between them.
fn read(key: &str, between: char) -> Result<Vec<RangeInclusive<u16>>> {
    let parse = || {
        let text = fs::read_to_string(format!("/proc/sys/{key}"))?;
        let parts = text.trim().split_terminator(',').map(|part| {
            let (first, last) = part.split_once(between).unwrap_or((part, part));
            anyhow::Ok(first.parse()?..=last.parse()?)
        });
        parts.collect::<Result<_>>()
    };
    parse().with_context(|| format!("cannot read /proc/sys/{key}"))
}

/// Those that Linux chooses from, unless they are reserved.
pub fn ephemeral() -> Result<Vec<RangeInclusive<u16>>> {
    read(EPHEMERAL, '\t')
}

pub fn reserved() -> Result<Vec<RangeInclusive<u16>>> {
    read(RESERVED, '-')
}

pub fn set_reserved(ports: &Ports) -> io::Result<()> {
    fs::write(crate::sysctl::writable(RESERVED), list(ports) + "\n")
}

/// The ports of UDP sockets and TCP listeners, and with `connections` of all TCP sockets, of which
/// there may be millions.
pub fn bound(connections: bool) -> Result<Ports> {
    let mut ports = Ports::new();
    visit(connections, |_, it| _ = ports.insert(it.local.port()))?;
    Ok(ports)
}

/// The protocol and address of each server that may take IPv4. /proc does not tell whether one on
/// `::` does.
pub fn listeners() -> Result<BTreeSet<(u8, SocketAddrV4)>> {
    let mut listeners = BTreeSet::new();
    visit(false, |protocol, Socket { local, state, .. }| {
        let ip = match local.ip() {
            IpAddr::V4(ip) => ip,
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv4Addr::UNSPECIFIED,
            IpAddr::V6(_) => return,
        };
        if matches!(state, LISTENING | UNCONNECTED) {
            listeners.insert((protocol, SocketAddrV4::new(ip, local.port())));
        }
    })?;
    Ok(listeners)
}

/// Calls `each` with the sockets of [`bound`], and their protocol.
fn visit(connections: bool, mut each: impl FnMut(u8, Socket)) -> Result<()> {
    for (protocol, table) in [(TCP, "tcp"), (TCP, "tcp6"), (UDP, "udp"), (UDP, "udp6")] {
        for socket in sockets::list(table)? {
            let socket = socket?;
            // Listeners come first.
            if protocol == TCP && socket.state != LISTENING && !connections {
                break;
            }
            each(protocol, socket);
        }
    }
    Ok(())
}

pub fn flat(ranges: &[RangeInclusive<u16>]) -> Ports {
    ranges.iter().cloned().flatten().collect()
}

pub fn ends(ports: &Ports) -> Vec<(u16, u16)> {
    let ranges = ranges(ports).into_iter();
    ranges.map(RangeInclusive::into_inner).collect()
}

pub fn between(ends: &[(u16, u16)]) -> Ports {
    ends.iter()
        .flat_map(|&(first, last)| first..=last)
        .collect()
}

/// Takes ranges, by their first and last ports, out of the reserved ports.
pub fn give_back(added: &[(u16, u16)]) -> Result<()> {
    let reserved = flat(&reserved()?);
    let theirs = &reserved - &between(added);
    if theirs != reserved {
        set_reserved(&theirs).with_context(|| format!("cannot restore {RESERVED}"))?;
        let (old, new) = (list(&reserved), list(&theirs));
        info!("restored {RESERVED} from `{old}` to `{new}`");
    }
    Ok(())
}
