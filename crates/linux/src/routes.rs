//! Linux's local, main and default tables, flattened into one on which a plain
//! longest-prefix match gives the answer that Linux gives a forwarded packet.

use std::cmp::Reverse;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use ipnet::IpNet;
use netlink_packet_core::parse_i32;
use netlink_packet_route::route::{RouteHeader, RouteType};

use crate::Family;
use crate::netlink::{Attrs, Netlink, encode, ip_family};
use crate::nexthops::{NextHop, Nexthops, is_live};

const RTA_PREF: u16 = 20;
/// The unit of `rta_expires`: one tick of USER_HZ.
const TICK: Duration = Duration::from_millis(10);

/// Destinations that Linux does not forward by its unicast routes, though a
/// default route covers them.
const NEVER_FORWARDED: [IpNet; 8] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 32),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 0)), 8),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(224, 0, 0, 0)), 4),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::BROADCAST), 32),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 128),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::LOCALHOST), 128),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xff00, 0, 0, 0, 0, 0, 0, 0)), 8),
];

/// What becomes of packets for a prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// The destinations, with no host bits set.
    pub prefix: IpNet,
    pub target: Target,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// To this host: a local, broadcast or anycast address.
    Local,
    /// Only Linux can tell or do it: rejecting routes, multicast, link-local
    /// addresses, tunnels, and routes that depend on the TOS or the source.
    Linux,
    /// Out by one of these, of which there is at least one.
    Via(Vec<NextHop>),
}

impl Target {
    pub fn hops(&self) -> &[NextHop] {
        match self {
            Self::Via(hops) => hops,
            _ => &[],
        }
    }
}

/// The tables of the default rules, in the order in which Linux tries them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Table {
    Local,
    Main,
    Default,
}

/// A route as Linux holds it.
struct Entry {
    prefix: IpNet,
    table: Table,
    metric: u32,
    /// RFC 4191 2.1: -1, 0 or 1.
    preference: i8,
    /// Whether it applies only to some TOS values or sources.
    selective: bool,
    /// Ticks until it expires; negative once it has.
    expires: Option<i32>,
    /// None if Linux passes over it, as dead or expired.
    target: Option<Target>,
}

/// The flattened table, sorted by prefix, and the time until the first route
/// expires. Linux announces an expiry only when it collects the garbage.
pub(crate) fn dump(netlink: &Netlink) -> io::Result<(Vec<Route>, Option<Duration>)> {
    let nexthops = Nexthops::dump(netlink)?;
    let mut entries = Vec::new();
    netlink.dump(
        libc::RTM_GETROUTE,
        &encode(&RouteHeader::default()),
        |payload| {
            entries.extend(parse(payload, &nexthops));
        },
    )?;
    let ticks = entries
        .iter()
        .filter_map(|entry| u32::try_from(entry.expires?).ok())
        .min();
    let mut routes = flatten(entries);
    leave_special_destinations(&mut routes);
    // Early by a rounding error, the next dump would show no expiry at all.
    Ok((routes, ticks.map(|ticks| TICK * (ticks + 3))))
}

/// The prefix of a route message, if its table is one that forwarding uses.
pub(crate) fn prefix_of(payload: &[u8]) -> Option<IpNet> {
    let header = RouteHeader::parse(payload).ok()?;
    locate(&header, Attrs::after(&header, payload)).map(|(prefix, _)| prefix)
}

fn locate(header: &RouteHeader, attrs: Attrs) -> Option<(IpNet, Table)> {
    let family = ip_family(header.address_family)?;
    // Tables past 255 show here as RT_TABLE_COMPAT.
    let table = match (header.table, family) {
        (libc::RT_TABLE_LOCAL, _) => Table::Local,
        (libc::RT_TABLE_MAIN, _) => Table::Main,
        (libc::RT_TABLE_DEFAULT, Family::V4) => Table::Default,
        _ => return None,
    };
    let address = attrs.ip(libc::RTA_DST).unwrap_or(match family {
        Family::V4 => Ipv4Addr::UNSPECIFIED.into(),
        Family::V6 => Ipv6Addr::UNSPECIFIED.into(),
    });
    let prefix = IpNet::new(address, header.destination_prefix_length).ok()?;
    Some((prefix.trunc(), table))
}

fn parse(payload: &[u8], nexthops: &Nexthops) -> Option<Entry> {
    let header = RouteHeader::parse(payload).ok()?;
    let attrs = Attrs::after(&header, payload);
    let (prefix, table) = locate(&header, attrs)?;
    // The third word of `struct rta_cacheinfo`.
    let expires = attrs
        .get(libc::RTA_CACHEINFO)
        .and_then(|info| parse_i32(info.get(8..12)?).ok())
        .filter(|&ticks| ticks != 0);
    let target = match header.kind {
        _ if expires.is_some_and(i32::is_negative) => None,
        RouteType::Local | RouteType::Broadcast | RouteType::Anycast => {
            is_live(header.flags.bits() as u8).then_some(Target::Local)
        }
        RouteType::Unicast => match nexthops.of_route(&header, attrs) {
            Some(hops) if hops.is_empty() => None,
            Some(hops) => Some(Target::Via(hops)),
            None => Some(Target::Linux),
        },
        _ => Some(Target::Linux),
    };
    Some(Entry {
        prefix,
        table,
        metric: attrs.u32(libc::RTA_PRIORITY).unwrap_or(0),
        preference: match attrs.get(RTA_PREF) {
            Some([1]) => 1,
            Some([3]) => -1,
            _ => 0,
        },
        selective: header.tos != 0 || header.source_prefix_length != 0,
        expires,
        target,
    })
}

fn flatten(mut entries: Vec<Entry>) -> Vec<Route> {
    // Stable, because among equals Linux takes the first that it dumps. A
    // prefix sorts right before those that it contains.
    entries.sort_by_key(|entry| (entry.prefix, entry.table, entry.metric));
    let mut routes = Vec::new();
    let mut enclosing: Vec<(IpNet, Table)> = Vec::new();
    for rivals in entries.chunk_by(|a, b| a.prefix == b.prefix) {
        let prefix = rivals[0].prefix;
        let mut tables = rivals.chunk_by(|a, b| a.table == b.table);
        let Some((table, target)) = tables.find_map(|same| Some((same[0].table, choose(same)?)))
        else {
            continue;
        };
        while enclosing
            .last()
            .is_some_and(|(outer, _)| !outer.contains(&prefix))
        {
            enclosing.pop();
        }
        match (enclosing.last(), table, prefix) {
            // IPv4 keeps these two tables in one trie, where the longer prefix
            // wins, until the rules are first touched. From then on the local
            // table wins, and nothing shows which is the case.
            (Some((_, Table::Local)), Table::Main, IpNet::V4(_)) => {
                routes.push(Route {
                    prefix,
                    target: Target::Linux,
                });
            }
            // A match in an earlier table ends the search, however short it is.
            (Some(&(_, outer)), ..) if outer < table => {}
            _ => {
                enclosing.push((prefix, table));
                routes.push(Route { prefix, target });
            }
        }
    }
    routes
}

/// Linux's choice among one table's routes for one prefix, sorted by metric.
fn choose(entries: &[Entry]) -> Option<Target> {
    let live = || entries.iter().filter(|entry| entry.target.is_some());
    if live().any(|entry| entry.selective) {
        return Some(Target::Linux);
    }
    // IPv6 (find_rr_leaf) compares preferences among the routes of the lowest
    // metric, and if those are all dead, among all the rest at once.
    let rank = |entry: &&Entry| (entry.metric != entries[0].metric, Reverse(entry.preference));
    live().min_by_key(rank)?.target.clone()
}

fn leave_special_destinations(routes: &mut Vec<Route>) {
    routes.retain(|route| {
        route.target == Target::Local
            || !NEVER_FORWARDED
                .iter()
                .any(|net| net.contains(&route.prefix))
    });
    for prefix in NEVER_FORWARDED {
        if let Err(at) = routes.binary_search_by_key(&prefix, |route| route.prefix) {
            routes.insert(
                at,
                Route {
                    prefix,
                    target: Target::Linux,
                },
            );
        }
    }
}
