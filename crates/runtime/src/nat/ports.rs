//! The ports that Linux uses, and its list of those that it is not to choose.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::ops::RangeInclusive;

use anyhow::{Context, Result};

pub(super) const RESERVED: &str = "net/ipv4/ip_local_reserved_ports";
const EPHEMERAL: &str = "net/ipv4/ip_local_port_range";
/// `TCP_LISTEN`, as /proc shows it.
const LISTENING: &str = "0A";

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
    fs::write(format!("/proc/sys/{RESERVED}"), list(ports) + "\n")
}

/// The ports of UDP sockets and TCP listeners, and with `connections` of all TCP sockets, of which
/// there may be millions.
pub(crate) fn bound(connections: bool) -> Result<Ports> {
    let mut ports = Ports::new();
    for table in ["tcp", "tcp6", "udp", "udp6"] {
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
            if table.starts_with("tcp") && state != Some(LISTENING) && !connections {
                break;
            }
            let port = local.and_then(|local| local.split_once(':'));
            ports.extend(port.and_then(|(_, port)| u16::from_str_radix(port, 16).ok()));
        }
    }
    Ok(ports)
}
