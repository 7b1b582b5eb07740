//! A balancer's section: services and their backends.

mod health;
pub mod lint;
mod modes;
mod shared;

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use twinpath_core::config::MAX_IDLE_SECONDS;
use twinpath_core::config::choice::Choices;
use twinpath_core::config::walk::{Item, Table, Walker};
use twinpath_core::kind::Parse;
use twinpath_rules::diagnostic::quote;

use crate::service::{Affinity, Backend, Mode, Protocol, Service};
use crate::tables::Timeouts;

/// The most services, over all balancers.
pub const MAX_SERVICES: usize = 16_384;
/// The most backends of one service.
pub const MAX_SERVICE_BACKENDS: usize = 1024;
/// The most backends, over all services.
pub const MAX_BACKENDS: usize = 65_535;
/// Each takes 8 bytes.
const MAX_CAPPED_SESSIONS: u32 = 64_000_000;
const MAX_WEIGHT: u32 = 1000;

const PROTOCOLS: Choices<Protocol> = Choices {
    what: "a protocol that can be balanced",
    words: &[("tcp", Protocol::Tcp), ("udp", Protocol::Udp)],
    unavailable: &[],
};

const AFFINITIES: Choices<Affinity> = Choices {
    what: "an affinity",
    words: &[("none", Affinity::None), ("client", Affinity::Client)],
    unavailable: &[],
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// No pair of address and protocol appears twice.
    pub services: Vec<Service>,
    /// How long an established TCP connection may be silent.
    pub tcp_idle_seconds: u32,
    /// How long a UDP flow may be silent.
    pub udp_idle_seconds: u32,
    /// For source translation, if the file chooses them.
    pub source_ports: Option<std::ops::RangeInclusive<u16>>,
}

/// Counts over all balancers of the file.
struct Totals {
    services: usize,
    backends: usize,
    capped_sessions: u32,
}

pub fn read(walker: &mut Walker, &Parse { table, earlier, .. }: &Parse) -> Settings {
    let earlier = earlier.of::<Settings>().flat_map(|(_, it)| &it.services);
    let totals = &mut Totals {
        services: earlier.clone().count(),
        backends: earlier.clone().map(|it| it.backends.len()).sum(),
        capped_sessions: earlier.filter_map(|it| it.max_sessions).sum(),
    };
    let keys = [
        "service",
        "tcp_idle_seconds",
        "udp_idle_seconds",
        "source_ports",
    ];
    walker.check_keys(table, &keys);
    let mut seconds = |key| walker.integer(table.get(key)?, 1..=MAX_IDLE_SECONDS);
    let tcp_idle_seconds = seconds("tcp_idle_seconds").unwrap_or(Timeouts::default().tcp);
    let udp_idle_seconds = seconds("udp_idle_seconds").unwrap_or(Timeouts::default().udp);

    let (mut services, mut seen) = (Vec::new(), HashSet::new());
    for item in walker.list(table.get("service")) {
        totals.services += 1;
        if !walker.within(item, totals.services, MAX_SERVICES, "services") {
            break;
        }
        services.extend(service(walker, item, (&services, &mut seen), totals));
    }
    Settings {
        services,
        tcp_idle_seconds,
        udp_idle_seconds,
        source_ports: (table.get("source_ports")).and_then(|item| modes::ports(walker, item)),
    }
}

fn service(
    walker: &mut Walker,
    item: Item,
    (earlier, seen): (&[Service], &mut HashSet<(SocketAddr, Protocol)>),
    totals: &mut Totals,
) -> Option<Service> {
    let keys = [
        "address",
        "protocol",
        "backends",
        "mode",
        "source",
        "affinity",
        "health",
        "shared",
        "max_sessions",
    ];
    let table = walker.table(item, &keys)?;
    let protocol = match table.get("protocol") {
        None => Some(Protocol::Tcp),
        given => walker.choice(given, &PROTOCOLS),
    };
    let address_item = walker.required(&table, "address", "203.0.113.10:80")?;
    let address = address(walker, address_item, None)?;
    let mode = modes::mode(walker, &table)?;
    let backends = backends(walker, &table, (address, mode), totals);
    let affinity = walker.choice(table.get("affinity"), &AFFINITIES);
    let protocol = protocol?;
    let health = (table.get("health")).and_then(|item| health::read(walker, item, protocol));

    if !seen.insert((address, protocol)) {
        walker.error(
            address_item.span(),
            format!("the {protocol} service {address} appears twice"),
            "list all its backends in one service",
        );
    } else if !backends.iter().any(Backend::is_willing) {
        walker.warn(
            address_item.span(),
            format!("{address} has no backends that take new flows, and will drop them"),
            "list one in `backends`, with a weight of 1 or more and without `drain`",
        );
    }
    let mut service = Service {
        mode,
        affinity: affinity.unwrap_or(Affinity::None),
        health: health.map(Arc::new),
        max_sessions: (table.get("max_sessions")).and_then(|item| cap(walker, item, totals)),
        ..Service::new(address, protocol, backends)
    };
    (service.sources, service.source_interfaces) =
        modes::sources(walker, &table, &service, earlier);
    service.shared = shared::read(walker, (&table, address_item), &service, earlier);
    Some(service)
}

fn cap(walker: &mut Walker, item: Item, totals: &mut Totals) -> Option<u32> {
    let cap = walker.integer(item, 1..=16_000_000)?;
    if totals.capped_sessions + cap > MAX_CAPPED_SESSIONS {
        let message = format!("the services' caps add up to more than {MAX_CAPPED_SESSIONS}");
        let help = "remove the large ones: no service can fill a table even without a cap";
        walker.error(item.span(), message, help);
        return None;
    }
    totals.capped_sessions += cap;
    Some(cap)
}

fn backends(
    walker: &mut Walker,
    table: &Table,
    (service, mode): (SocketAddr, Mode),
    totals: &mut Totals,
) -> Vec<Backend> {
    let mut backends: Vec<Backend> = Vec::new();
    for (count, item) in (1..).zip(walker.list(table.get("backends"))) {
        totals.backends += 1;
        if !walker.within(item, totals.backends, MAX_BACKENDS, "backends in all")
            || !walker.within(item, count, MAX_SERVICE_BACKENDS, "backends in a service")
        {
            break;
        }
        let Some(backend @ Backend { address, .. }) = backend(walker, item, service.port()) else {
            continue;
        };
        if mode == Mode::Dsr {
            modes::check_direct(walker, item, service, address);
        }
        if mode != Mode::Dsr && address.is_ipv4() != service.is_ipv4() {
            walker.error(
                item.span(),
                format!("the backend {address} and its service {service} differ in IP version"),
                "use backends of the service's IP version, and one service for each version",
            );
        } else if backends.iter().any(|other| other.address == address) {
            walker.error(
                item.span(),
                format!("the backend {address} appears twice"),
                format!("for a larger share, write `{{ address = \"{address}\", weight = 2 }}`"),
            );
        }
        backends.push(backend);
    }
    backends
}

fn backend(walker: &mut Walker, item: Item, service_port: u16) -> Option<Backend> {
    let (address_item, table) = if item.is_table() {
        let table = walker.table(item, &["address", "weight", "drain"])?;
        let address = walker.required(&table, "address", "198.51.100.2:8080")?;
        (address, table)
    } else {
        (item, Table::default())
    };
    let weight = (table.get("weight")).and_then(|item| walker.integer(item, 0..=MAX_WEIGHT));
    let drain = table.get("drain").and_then(|item| walker.boolean(item));
    let address = address(walker, address_item, Some(service_port))?;
    // No error, as the other backends work, and such files have always loaded.
    if address.ip().is_loopback() {
        walker.warn(
            address_item.span(),
            format!(
                "Linux lets no packet from another machine reach {}",
                address.ip()
            ),
            "have the backend listen on another of the host's addresses, or on all, and name that",
        );
    }
    Some(Backend {
        address,
        weight: weight.unwrap_or(1) as u16,
        drain: drain.unwrap_or(false),
    })
}

pub(super) fn address(
    walker: &mut Walker,
    item: Item,
    default_port: Option<u16>,
) -> Option<SocketAddr> {
    let text = walker.string(item)?;
    parse_address(text.trim(), default_port)
        .map_err(|(fault, help)| {
            walker.error(item.span(), format!("{} {fault}", quote(text)), help)
        })
        .ok()
}

/// The error says what is wrong with the text, and what would work.
fn parse_address(
    text: &str,
    default_port: Option<u16>,
) -> Result<SocketAddr, (&'static str, String)> {
    let unbracketed = text
        .strip_prefix('[')
        .and_then(|text| text.strip_suffix(']'));
    let address = match (unbracketed.unwrap_or(text).parse::<IpAddr>(), default_port) {
        (Ok(ip), Some(port)) => SocketAddr::new(ip, port),
        (Ok(ip), None) => {
            let example = SocketAddr::new(ip, 80);
            return Err(("has no port", format!("add one, as in `{example}`")));
        }
        (Err(_), _) => text.parse().map_err(|_| {
            let help = "write `192.0.2.1:80` or `[2001:db8::1]:80`, with no leading zeros and \
                        a port from 1 to 65535; host names are not looked up";
            ("is not an address and port", help.to_owned())
        })?,
    };

    let ip = address.ip();
    let is_broadcast = matches!(ip, IpAddr::V4(ip) if ip.is_broadcast());
    if address.port() == 0 {
        Err(("has port 0", "use a port from 1 to 65535".to_owned()))
    } else if ip.is_unspecified() || ip.is_multicast() || is_broadcast {
        let help = "use the unicast address that packets are to be sent to";
        Err(("is not the address of one host", help.to_owned()))
    } else if ip != ip.to_canonical() {
        let plain = SocketAddr::new(ip.to_canonical(), address.port());
        Err(("is an IPv4-mapped address", format!("write `{plain}`")))
    } else if text.contains('%') {
        let help = "leave it out: Linux's routes choose the interface";
        Err(("has a zone", help.to_owned()))
    } else {
        Ok(address)
    }
}
