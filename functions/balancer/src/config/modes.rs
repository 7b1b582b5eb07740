//! A service's `mode`, and the addresses and ports that the modes send from.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use twinpath_core::config::address::interfaces;
use twinpath_core::config::choice::Choices;
use twinpath_core::config::walk::{Item, Table, Walker};
use twinpath_rules::diagnostic::quote;

use super::address;
use crate::service::{Mode, Service};

const MAX_SOURCES: usize = 64;
const LOWEST_PORT: u16 = 1024;

const MODES: Choices<Mode> = Choices {
    what: "a mode of balancing",
    words: &[
        ("dnat", Mode::Dnat),
        ("snat", Mode::Snat),
        ("dsr", Mode::Dsr),
    ],
    unavailable: &[],
};

pub(super) fn mode(walker: &mut Walker, table: &Table) -> Option<Mode> {
    match table.get("mode") {
        None => Some(Mode::Dnat),
        given => walker.choice(given, &MODES),
    }
}

pub(super) fn ports(walker: &mut Walker, item: Item) -> Option<RangeInclusive<u16>> {
    let text = walker.string(item)?;
    let port = |text: &str| text.trim().parse().ok().filter(|&port| port >= LOWEST_PORT);
    let ends = text.split_once('-');
    let range = ends.and_then(|(first, last)| Some(port(first)?..=port(last)?));
    let range = range.filter(|range| !range.is_empty());
    if range.is_none() {
        let message = format!("{} is not a range of ports from 1024 to 65535", quote(text));
        let help = "write the first and the last, as in `\"61000-65535\"`";
        walker.error(item.span(), message, help);
    }
    range
}

/// What direct return asks of a backend.
pub(super) fn check_direct(
    walker: &mut Walker,
    item: Item,
    service: SocketAddr,
    backend: SocketAddr,
) {
    let (ip, port) = (backend.ip(), service.port());
    if backend.port() != port {
        let message = format!(
            "direct return cannot change the port from {port} to {}: the backend gets the \
             client's packet as it is",
            backend.port()
        );
        let help = format!("write `{ip}`, and have the backend listen on {service}");
        walker.error(item.span(), message, help);
    } else if ip == service.ip() {
        let help = "name an address that only this backend has";
        walker.error(
            item.span(),
            "a tunnel cannot end at the service's address",
            help,
        );
    } else if matches!(ip, IpAddr::V6(ip) if ip.to_bits() << 32 == 0) {
        let message = format!("{ip} is the address of a network");
        walker.error(item.span(), message, "name the backend's own");
    }
}

fn version(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

fn example(address: IpAddr) -> &'static str {
    match address {
        IpAddr::V4(_) => "198.51.100.1",
        IpAddr::V6(_) => "2001:db8:2::1",
    }
}

/// The addresses, and the interfaces that stand for theirs.
pub(super) fn sources(
    walker: &mut Walker,
    table: &Table,
    service: &Service,
    earlier: &[Service],
) -> (Vec<IpAddr>, Vec<String>) {
    let (given, mut sources) = (table.get("source"), Vec::new());
    if service.mode == Mode::Dnat {
        if let Some(item) = given {
            let help = "add `mode = \"snat\"` to translate the source, or `mode = \"dsr\"`";
            walker.error(
                item.key_span(),
                "in the mode `dnat`, backends see the client's address",
                help,
            );
        }
        return Default::default();
    }
    let items = walker.one_or_list(given);
    let (names, items) = match service.mode {
        Mode::Snat => interfaces(walker, items),
        _ => (Vec::new(), items),
    };
    for (count, &item) in (1..).zip(&items) {
        if !walker.within(item, count, MAX_SOURCES, "sources of a service") {
            break;
        }
        let Some(source) = host(walker, item) else {
            continue;
        };
        match fault(source, &sources, service, earlier) {
            Some((message, help)) => walker.error(item.span(), message, help),
            None => sources.push(source),
        }
    }
    let mut reached = service.backends.iter().map(|backend| backend.address.ip());
    let unreached = reached.find(|&ip| sources.iter().all(|&it| version(it) != version(ip)));
    if let Some(ip) = unreached.filter(|_| sources.len() == items.len() && names.is_empty()) {
        let at = given.or(table.get("mode")).expect("it is not the default");
        walker.error(
            at.span(),
            format!(
                "this mode needs an {} `source`, for the backend {ip}",
                version(ip)
            ),
            format!(
                "name an address of this host, or one that is routed to it, as in `source = {:?}`",
                example(ip)
            ),
        );
    }
    (sources, names)
}

fn host(walker: &mut Walker, item: Item) -> Option<IpAddr> {
    let text = walker.string(item)?.trim();
    if text.parse::<SocketAddr>().is_ok() || text.contains('/') {
        let message = format!("{} is more than an address", quote(text));
        let help = "list plain addresses; the balancer's `source_ports` sets the ports";
        walker.error(item.span(), message, help);
        return None;
    }
    if text.trim_matches(['[', ']']).parse::<IpAddr>().is_err() {
        let message = format!("{} is not an address", quote(text));
        let help = "write `192.0.2.1` or `2001:db8::1`; host names are not looked up";
        walker.error(item.span(), message, help);
        return None;
    }
    address(walker, item, Some(LOWEST_PORT)).map(|address| address.ip())
}

/// What is wrong with one more source of `service`, and what would work.
fn fault(
    source: IpAddr,
    others: &[IpAddr],
    service: &Service,
    earlier: &[Service],
) -> Option<(String, &'static str)> {
    let is_direct = service.mode == Mode::Dsr;
    let tunnels = earlier.iter().filter(|it| it.mode == Mode::Dsr);
    let mut tunnels = tunnels.flat_map(|it| &it.sources).chain(others);
    let rival = tunnels.find(|&&it| it != source && version(it) == version(source));
    let mut backends = service.backends.iter();
    if others.contains(&source) {
        Some((format!("the source {source} appears twice"), "remove one"))
    } else if backends.any(|backend| backend.address.ip() == source) {
        let help = "name an address of this host, or one that is routed to it";
        Some((format!("the source {source} is a backend's address"), help))
    } else if !is_direct && version(source) != version(service.address.ip()) {
        let message = format!("the source {source} and its service differ in IP version");
        Some((message, "use a source of the service's IP version"))
    } else if is_direct && source == service.address.ip() {
        let message = format!("backends have {source} themselves, and drop what comes from it");
        Some((message, "name another address of this host"))
    } else {
        let rival = rival.filter(|_| is_direct)?;
        let message = format!("this balancer's tunnels come from {rival} already");
        Some((
            message,
            "they have one source for each IP version: use that one",
        ))
    }
}
