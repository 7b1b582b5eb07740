//! The ports that Linux uses, and its list of those that it is not to choose.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4};
use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use twinpath_rules::rule::{TCP, UDP};

pub(super) const RESERVED: &str = "net/ipv4/ip_local_reserved_ports";
const EPHEMERAL: &str = "net/ipv4/ip_local_port_range";
/// `TCP_LISTEN`, as /proc shows it.
const LISTENING: &str = "0A";
/// `TCP_CLOSE`, which is the state of a UDP socket without a peer.
const UNCONNECTED: &str = "07";

pub(crate) type Ports = BTreeSet<u16>;

/// As few ranges as hold exactly `ports`.
pub(crate) fn ranges(ports: &Ports) -> Vec<RangeInclusive<u16>> {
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
pub(super) fn list(ports: &Ports) -> String {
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
pub(crate) fn ephemeral() -> Result<Vec<RangeInclusive<u16>>> {
    read(EPHEMERAL, '\t')
}

pub(super) fn reserved() -> Result<Vec<RangeInclusive<u16>>> {
    read(RESERVED, '-')
}

pub(super) fn set_reserved(ports: &Ports) -> io::Result<()> {
    fs::write(crate::host::sysctl::writable(RESERVED), list(ports) + "\n")
}

/// The ports of UDP sockets and TCP listeners, and with `connections` of all TCP sockets, of which
/// there may be millions.
pub(crate) fn bound(connections: bool) -> Result<Ports> {
    let mut ports = Ports::new();
    sockets(connections, |_, _, port, _| _ = ports.insert(port))?;
    Ok(ports)
}

/// The protocol and address of each server that may take IPv4. /proc does not tell whether one on
/// `::` does.
pub(super) fn listeners() -> Result<BTreeSet<(u8, SocketAddrV4)>> {
    let mut listeners = BTreeSet::new();
    sockets(false, |protocol, address, port, state| {
        if let (Some(ip), LISTENING | UNCONNECTED) = (ipv4(address), state) {
            listeners.insert((protocol, SocketAddrV4::new(ip, port)));
        }
    })?;
    Ok(listeners)
}

/// /proc shows an address as words of 32 bits, each in the machine's byte order.
fn ipv4(hex: &str) -> Option<Ipv4Addr> {
    let word = |at: usize| u32::from_str_radix(hex.get(at..at + 8)?, 16).ok();
    let words = (0..hex.len()).step_by(8).map_while(word);
    let bytes: Vec<u8> = words.flat_map(u32::to_ne_bytes).collect();
    match <[u8; 16]>::try_from(&bytes[..]).map(Ipv6Addr::from) {
        Ok(Ipv6Addr::UNSPECIFIED) => Some(Ipv4Addr::UNSPECIFIED),
        Ok(v6) => v6.to_ipv4_mapped(),
        Err(_) => <[u8; 4]>::try_from(bytes).ok().map(Ipv4Addr::from),
    }
}

/// Visits the sockets of [`bound`], with their protocol, address, port and state.
fn sockets(connections: bool, mut visit: impl FnMut(u8, &str, u16, &str)) -> Result<()> {
    for (protocol, table) in [(TCP, "tcp"), (TCP, "tcp6"), (UDP, "udp"), (UDP, "udp6")] {
        let path = format!("/proc/thread-self/net/{table}");
        let file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && table.ends_with('6') => {
                continue;
            }
            file => file.with_context(|| format!("cannot read {path}"))?,
        };
        for line in BufReader::new(file).lines().skip(1) {
            let line = line.with_context(|| format!("cannot read {path}"))?;
            let mut fields = line.split_whitespace();
            let (local, state) = (fields.nth(1), fields.nth(1));
            // Listeners come first.
            if protocol == TCP && state != Some(LISTENING) && !connections {
                break;
            }
            if let Some(((address, port), state)) =
                local.and_then(|it| it.split_once(':')).zip(state)
            {
                if let Ok(port) = u16::from_str_radix(port, 16) {
                    visit(protocol, address, port, state);
                }
            }
        }
    }
    Ok(())
}
