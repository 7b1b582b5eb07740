//! Keys that take an address or a prefix, or a list of them.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::IpAddr;
use std::ops::Range;

use ipnet::IpNet;
use nix::net::if_::if_nametoindex;
use twinpath_rules::diagnostic::{quote, suggest};

use crate::config::walk::{Item, Walker};
use crate::config::{Config, MAX_INTERFACES};

/// What is wrong with a text, and what would work.
type Fault = (&'static str, String);

pub fn values<T>(found: Vec<(Item, T)>) -> Vec<T> {
    found.into_iter().map(|(_, value)| value).collect()
}

pub fn host(walker: &mut Walker, item: Item) -> Option<IpAddr> {
    parsed(walker, item, parse_host)
}

pub fn hosts<'a>(w: &mut Walker, list: Option<Item<'a>>, most: usize) -> Vec<(Item<'a>, IpAddr)> {
    let items = w.one_or_list(list);
    distinct(w, items, most, parse_host)
}

pub fn prefixes<'a>(w: &mut Walker, list: Option<Item<'a>>, most: usize) -> Vec<(Item<'a>, IpNet)> {
    let items = w.one_or_list(list);
    prefixes_among(w, items, most)
}

/// As [`prefixes`], of the items of a list that the caller has picked.
pub fn prefixes_among<'a>(
    w: &mut Walker,
    items: Vec<Item<'a>>,
    most: usize,
) -> Vec<(Item<'a>, IpNet)> {
    distinct(w, items, most, parse_prefix)
}

/// Whether a text is meant as an interface's name, rather than as an address or a host's name.
pub fn is_interface(text: &str) -> bool {
    let forbidden = |c: char| matches!(c, '/' | ':') || c.is_whitespace() || c.is_control();
    let (stem, vlan) = text.split_once('.').unwrap_or((text, ""));
    text.len() < libc::IFNAMSIZ
        && !text.contains(forbidden)
        && stem.contains(char::is_alphabetic)
        && !vlan.contains(char::is_alphabetic)
}

/// Takes the names of interfaces out of a list that may have addresses too.
pub fn interfaces<'a>(walker: &mut Walker, items: Vec<Item<'a>>) -> (Vec<String>, Vec<Item<'a>>) {
    let (mut names, mut others) = (Vec::new(), Vec::new());
    for item in items {
        if !walker.within(item, names.len(), MAX_INTERFACES, "interfaces") {
            break;
        }
        match walker.string(item).map(str::trim) {
            Some(name) if names.iter().any(|it| it == name) => {
                let message = format!("{} is listed twice", quote(name));
                walker.error(item.span(), message, "remove one");
            }
            Some(name) if is_interface(name) => names.push(name.to_owned()),
            Some(_) => others.push(item),
            None => {}
        }
    }
    (names, others)
}

/// At most an IPv4 and an IPv6 address.
pub fn one_per_version(walker: &mut Walker, list: Option<Item>) -> Vec<IpAddr> {
    let found = hosts(walker, list, 2);
    if let [(_, first), (item, second)] = found[..] {
        if first.is_ipv4() == second.is_ipv4() {
            let message = format!("{first} and {second} are of the same IP version");
            let help = format!("{} takes one address of each version", quote(item.key));
            walker.error(item.span(), message, help);
        }
    }
    values(found)
}

fn parsed<T>(walker: &mut Walker, item: Item, parse: fn(&str) -> Result<T, Fault>) -> Option<T> {
    let text = walker.string(item)?;
    parse(text.trim())
        .map_err(|(fault, help)| {
            walker.error(item.span(), format!("{} {fault}", quote(text)), help)
        })
        .ok()
}

fn distinct<'a, T: PartialEq + Display>(
    walker: &mut Walker,
    items: Vec<Item<'a>>,
    most: usize,
    parse: fn(&str) -> Result<T, Fault>,
) -> Vec<(Item<'a>, T)> {
    let mut found: Vec<(Item, T)> = Vec::new();
    for (count, item) in (1..).zip(items) {
        if !walker.within(item, count, most, &format!("in {}", quote(item.key))) {
            break;
        }
        match parsed(walker, item, parse) {
            Some(value) if found.iter().any(|(_, earlier)| *earlier == value) => {
                walker.error(
                    item.span(),
                    format!("{value} is listed twice"),
                    "remove one",
                );
            }
            value => found.extend(value.map(|value| (item, value))),
        }
    }
    found
}

fn parse_host(text: &str) -> Result<IpAddr, Fault> {
    let address: IpAddr = text.parse().map_err(|_| {
        let help = "write `192.0.2.1` or `2001:db8::1`, with no port, length or leading zeros; \
                    host names are not looked up";
        ("is not an address", help.to_owned())
    })?;
    let is_broadcast = matches!(address, IpAddr::V4(v4) if v4.is_broadcast());
    if address.is_unspecified() || address.is_multicast() || is_broadcast {
        let help = "name the unicast address that packets are sent to";
        Err(("is not the address of one host", help.to_owned()))
    } else if address != address.to_canonical() {
        let help = format!("write `{}`", address.to_canonical());
        Err(("is an IPv4-mapped address", help))
    } else if matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()) {
        Err(("is link-local", "use a routable address".to_owned()))
    } else {
        Ok(address)
    }
}

fn parse_prefix(text: &str) -> Result<IpNet, Fault> {
    // `IpNet` alone would take leading zeros.
    let (address, length) = text.split_once('/').unzip();
    let prefix = address
        .unwrap_or(text)
        .parse()
        .ok()
        .and_then(|address| match length {
            Some(length) => IpNet::new(address, length.parse().ok()?).ok(),
            None => Some(IpNet::from(address)),
        });
    let prefix = prefix.ok_or_else(|| {
        let help = "write `198.18.0.0/16` or `2001:db8:100::/48`, with no leading zeros";
        ("is not a prefix", help.to_owned())
    })?;
    match prefix.trunc() {
        network if network == prefix => Ok(prefix),
        network => Err(("has bits set past its length", format!("write `{network}`"))),
    }
}

/// Warns of names that stand for addresses, and that neither the file nor this host has.
pub fn lint_interfaces(
    walker: &mut Walker,
    span: Range<usize>,
    named: BTreeSet<&String>,
    config: &Config,
) {
    let known: Vec<_> = config.interfaces.iter().map(|it| &*it.name).collect();
    for name in named {
        if !known.contains(&&**name) && if_nametoindex(&**name).is_err() {
            let message = format!(
                "{} is no address, no `[[interface]]` and no interface of this host now; \
                 flows that need its address are dropped until it has one",
                quote(name)
            );
            walker.warn(span.clone(), message, suggest(name, &known));
        }
    }
}
