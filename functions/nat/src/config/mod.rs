//! A NAT's section. `docs/nat.md` says what its keys are for.

mod firewalls;
mod neighbours;
mod services;

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::ops::RangeInclusive;

use ipnet::{IpNet, Ipv4Net};
use twinpath_core::config::address::{interfaces, is_interface, prefixes, prefixes_among};
use twinpath_core::config::choice::Choices;
use twinpath_core::config::walk::{Item, Table, Walker};
use twinpath_core::config::{MAX_IDLE_SECONDS, MAX_INTERFACES};
use twinpath_rules::diagnostic::quote;
use twinpath_rules::rule::{TCP, UDP};

pub(super) use self::neighbours::check;
use crate::tables::{Forward, Settings, Timeouts};

const MAX_PREFIXES: usize = 1024;
const MAX_ADDRESSES: usize = 4096;
const MAX_FORWARDS: usize = 4096;

const KEYS: &[&str] = &[
    "inside",
    "addresses",
    "except",
    "ports",
    "max_ports_per_host",
    "filtering",
    "outside_interfaces",
    "tcp_idle_seconds",
    "tcp_transitory_seconds",
    "udp_idle_seconds",
    "icmp_idle_seconds",
    "forward",
];

const FILTERING: Choices<bool> = Choices {
    what: "a way of filtering",
    words: &[
        ("endpoint-independent", false),
        ("address-and-port-dependent", true),
    ],
    unavailable: &[],
};

const PROTOCOLS: Choices<u8> = Choices {
    what: "a protocol that can be forwarded",
    words: &[("tcp", TCP), ("udp", UDP)],
    unavailable: &[],
};

pub(super) fn read(walker: &mut Walker, table: &Table) -> Settings {
    walker.check_keys(table, KEYS);
    let inside = required_list(walker, table, "inside", "198.18.0.0/16");
    let inside = prefixes(walker, inside, MAX_PREFIXES);
    let inside = nets(walker, inside);
    let mut settings = Settings::new(inside.iter().map(|(_, net)| *net).collect(), Vec::new());
    let pool = required_list(walker, table, "addresses", "198.51.100.1");
    let pool = walker.one_or_list(pool);
    let (names, pool) = interfaces(walker, pool);
    settings.interfaces = names;
    settings.addresses = addresses(walker, pool, &settings.inside);
    let except = prefixes(walker, table.get("except"), MAX_PREFIXES);
    let except = nets(walker, except);
    settings.except = except.into_iter().map(|(_, net)| net).collect();
    let is_all = |net: &Ipv4Net| net.prefix_len() == 0;
    if let Some(item) = table.get("except") {
        if Ipv4Net::aggregate(&settings.except).iter().any(is_all) {
            let message =
                "`except` covers every destination, so no flow to the outside is translated";
            let help = "list only the destinations that are to see inside addresses";
            walker.warn(item.span(), message, help);
        }
    }
    settings.ports = table.get("ports").and_then(|item| ports(walker, item));
    let cap = table.get("max_ports_per_host");
    let cap = cap.and_then(|item| walker.integer(item, 1..=u16::MAX.into()));
    settings.max_ports_per_host = cap.map(|cap| cap as u16);
    settings.filters = walker.choice(table.get("filtering"), &FILTERING) == Some(true);
    settings.timeouts = timeouts(walker, table);
    let outside = walker.one_or_list(table.get("outside_interfaces"));
    let outside = outside.into_iter().take(MAX_INTERFACES);
    settings.outside_interfaces = outside
        .filter_map(|item| Some(walker.string(item)?.to_owned()))
        .collect();
    for (interface, forward) in forwards(walker, table.get("forward"), &settings) {
        match interface {
            Some(interface) => settings.interface_forwards.push((interface, forward)),
            None => settings.forwards.push(forward),
        }
    }
    settings
}

fn required_list<'a>(w: &mut Walker, table: &Table<'a>, key: &str, like: &str) -> Option<Item<'a>> {
    let item = w.required(table, key, [like])?;
    if item.is_empty_list() {
        let help = format!("name at least one, as in `{key} = [\"{like}\"]`");
        w.error(item.span(), format!("`{key}` is empty"), help);
    }
    Some(item)
}

fn nets<'a>(walker: &mut Walker, prefixes: Vec<(Item<'a>, IpNet)>) -> Vec<(Item<'a>, Ipv4Net)> {
    let mut nets = Vec::new();
    for (item, net) in prefixes {
        match net {
            IpNet::V4(net) => nets.push((item, net)),
            IpNet::V6(net) => walker.error(
                item.span(),
                format!("{net} is IPv6, and NAT is for IPv4 only"),
                "remove it: IPv6 passes NAT untouched",
            ),
        }
    }
    nets
}

fn overlap(a: &Ipv4Net, b: &Ipv4Net) -> bool {
    a.contains(b) || b.contains(a)
}

/// A prefix stands for all of its addresses.
fn addresses(walker: &mut Walker, items: Vec<Item>, inside: &[Ipv4Net]) -> Vec<Ipv4Addr> {
    let prefixes = prefixes_among(walker, items, MAX_ADDRESSES);
    let nets = nets(walker, prefixes);
    let mut addresses = Vec::new();
    for (at, (item, net)) in nets.iter().enumerate() {
        let (first, last) = (net.network().to_bits(), net.broadcast().to_bits());
        let [top, ..] = net.network().octets();
        let mut refuse = |fault: String, help| {
            let shown = match net.prefix_len() {
                32 => net.addr().to_string(),
                _ => net.to_string(),
            };
            walker.error(item.span(), format!("{shown} {fault}"), help);
        };
        if (last - first) as usize >= MAX_ADDRESSES - addresses.len() {
            let fault = format!("takes the pool beyond the limit of {MAX_ADDRESSES} addresses");
            refuse(fault, "use a longer prefix, or fewer of them");
        } else if matches!(top, 0 | 127 | 224..) {
            let help = "use an address that the outside routes to this host";
            refuse("cannot be the source of a packet".into(), help);
        } else if let Some((_, other)) = nets[..at].iter().find(|(_, it)| overlap(it, net)) {
            let help = "list each address of the pool once";
            refuse(format!("overlaps {other}, which is in the pool too"), help);
        } else if let Some(other) = inside.iter().find(|it| overlap(it, net)) {
            let help = "the pool is what the outside sees; narrow `inside`, or use other addresses";
            refuse(format!("overlaps {other}, which is inside"), help);
        } else {
            addresses.extend((first..=last).map(Ipv4Addr::from_bits));
        }
    }
    // Hosts are paired by this order, which a file that is rearranged must not change.
    addresses.sort();
    addresses
}

fn ports(walker: &mut Walker, item: Item) -> Option<RangeInclusive<u16>> {
    let text = walker.string(item)?;
    let port = |text: &str| text.trim().parse().ok().filter(|&port| port >= 1024);
    let range = text.split_once('-');
    let range = range.and_then(|(first, last)| Some(port(first)?..=port(last)?));
    let range = range.filter(|range| !range.is_empty());
    if range.is_none() {
        walker.error(
            item.span(),
            format!("{} is not a range of ports that NAT can take", quote(text)),
            "write the first and the last, from 1024 to 65535: `ports = \"20000-29999\"`",
        );
    }
    range
}

fn timeouts(walker: &mut Walker, table: &Table) -> Timeouts {
    let mut seconds = |key, default, least, rule| {
        let Some(item) = table.get(key) else {
            return default;
        };
        let seconds = walker.integer(item, 1..=MAX_IDLE_SECONDS);
        if seconds.is_some_and(|seconds| seconds < least) {
            walker.warn(
                item.span(),
                format!("applications may count on the {least} seconds of {rule}"),
                "with less, silent flows are cut off early",
            );
        }
        seconds.unwrap_or(default)
    };
    let usual = Timeouts::default();
    Timeouts {
        tcp: seconds("tcp_idle_seconds", usual.tcp, 7440, "RFC 5382"),
        // RFC 7857 2.1 lifts the floor.
        tcp_transitory: seconds("tcp_transitory_seconds", usual.tcp_transitory, 1, ""),
        udp: seconds("udp_idle_seconds", usual.udp, 120, "RFC 4787"),
        icmp: seconds("icmp_idle_seconds", usual.icmp, 60, "RFC 5508"),
    }
}

/// Each with the interface that stands for its outside address, if one does.
fn forwards(
    walker: &mut Walker,
    list: Option<Item>,
    settings: &Settings,
) -> Vec<(Option<String>, Forward)> {
    let (mut forwards, mut ends) = (Vec::new(), HashSet::new());
    for (count, item) in (1..).zip(walker.list(list)) {
        if !walker.within(item, count, MAX_FORWARDS, "forwards") {
            break;
        }
        forwards.extend(forward(walker, item, settings, &mut ends));
    }
    forwards
}

/// `ends` are those of the earlier forwards.
fn forward(
    walker: &mut Walker,
    item: Item,
    settings: &Settings,
    ends: &mut HashSet<(u8, String)>,
) -> Option<(Option<String>, Forward)> {
    let table = walker.table(item, &["address", "protocol", "to"])?;
    let protocol = match table.get("protocol") {
        None => Some(TCP),
        given => walker.choice(given, &PROTOCOLS),
    };
    let from = walker.required(&table, "address", "198.51.100.1:80");
    let (from, to) = (from?, walker.required(&table, "to", "198.18.0.5:8080")?);
    let named = walker.string(from)?.trim().split_once(':');
    let named = named.filter(|(name, _)| is_interface(name));
    let named =
        named.and_then(|(name, port)| Some((name, port.parse().ok().filter(|&it| it != 0)?)));
    let (host, outside) = match named {
        Some((name, port)) => (
            name.to_owned(),
            SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port),
        ),
        None => endpoint(walker, from, None).map(|it| (it.ip().to_string(), it))?,
    };
    let shown = format!("{}:{}", host.escape_debug(), outside.port());
    let (inside, protocol) = (endpoint(walker, to, Some(outside.port()))?, protocol?);

    let has_pool = !settings.addresses.is_empty() || !settings.interfaces.is_empty();
    if has_pool
        && !settings.addresses.contains(outside.ip())
        && !settings.interfaces.contains(&host)
    {
        let message = format!("{} is not in the pool", host.escape_debug());
        walker.error(from.span(), message, "use one of `addresses`, or add it");
    } else if !settings.is_inside(*inside.ip()) && !settings.inside.is_empty() {
        let message = format!(
            "{} is not inside, so its replies would not be translated",
            inside.ip()
        );
        walker.error(to.span(), message, "add it to `inside`");
    } else if !ends.insert((protocol, shown.clone())) {
        let help = "remove one; a `[[balancer.service]]` spreads a port over several hosts";
        walker.error(from.span(), format!("{shown} is forwarded twice"), help);
    } else if !ends.insert((protocol, inside.to_string())) {
        let message =
            format!("two forwards lead to {inside}, whose replies can have only one source");
        walker.error(to.span(), message, "have it listen on a port for each");
    }
    let forward = Forward {
        protocol,
        outside,
        inside,
    };
    Some((named.map(|_| host), forward))
}

fn endpoint(walker: &mut Walker, item: Item, default_port: Option<u16>) -> Option<SocketAddrV4> {
    let text = walker.string(item)?;
    let bare = || Some(SocketAddrV4::new(text.trim().parse().ok()?, default_port?));
    let endpoint = text.trim().parse().ok().or_else(bare);
    let endpoint = endpoint.filter(|endpoint| endpoint.port() != 0);
    if endpoint.is_none() {
        walker.error(
            item.span(),
            format!("{} is not an IPv4 address and port", quote(text)),
            "write `192.0.2.1:80`, with a port from 1 to 65535; host names are not looked up",
        );
    }
    endpoint
}

fn in_pool(settings: &Settings, address: IpAddr) -> bool {
    matches!(address, IpAddr::V4(v4) if settings.addresses.binary_search(&v4).is_ok())
}
