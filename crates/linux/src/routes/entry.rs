//! The routes that Linux holds for one prefix, and its choice among them.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_EXCL, NLM_F_REPLACE, parse_i32};
use netlink_packet_route::route::{RouteFlags, RouteHeader, RouteType};

use super::Target;
use crate::Family;
use crate::netlink::{Attrs, ip_family};
use crate::nexthops::{Nexthops, RTA_NH_ID, is_live};

const RTA_PREF: u16 = 20;
/// The unit of `rta_expires`: one tick of USER_HZ.
const TICK: Duration = Duration::from_millis(10);

/// Destinations that Linux does not forward by its unicast routes, though a
/// default route covers them.
pub(super) const NEVER_FORWARDED: [IpNet; 8] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 32),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 0)), 8),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(224, 0, 0, 0)), 4),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::BROADCAST), 32),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 128),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::LOCALHOST), 128),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xff00, 0, 0, 0, 0, 0, 0, 0)), 8),
];

/// The tables of the default rules, in the order in which Linux tries them.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Table {
    #[default]
    Local,
    Main,
    Default,
}

/// A route as Linux holds it, without its prefix.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Entry {
    table: Table,
    metric: u32,
    /// RFC 4191 2.1: -1, 0 or 1.
    preference: i8,
    /// Whether it applies only to some TOS values or sources.
    selective: bool,
    /// None if Linux passes over it, as dead or expired.
    pub target: Option<Target>,
    /// Its nexthop object.
    pub object: Option<u32>,
    /// Of its hops, dead ones too.
    pub devices: Vec<u32>,
}

impl Entry {
    /// For each of [`NEVER_FORWARDED`]. It yields only to an address of the host.
    pub fn never_forwarded() -> Self {
        Self {
            metric: u32::MAX,
            target: Some(Target::Linux),
            ..Self::default()
        }
    }

    fn rank(&self) -> (Table, u32) {
        (self.table, self.metric)
    }
}

/// A route message, of a dump or a notification.
pub(crate) struct Notice {
    pub prefix: IpNet,
    /// The time until the route expires, which Linux announces only when it collects the garbage.
    pub expires: Option<Duration>,
    pub(super) entry: Entry,
    is_removal: bool,
    /// Those of its netlink header.
    flags: u16,
}

impl Notice {
    /// None if the route has no part in forwarding.
    pub fn parse(kind: u16, flags: u16, payload: &[u8], nexthops: &Nexthops) -> Option<Self> {
        let header = RouteHeader::parse(payload).ok()?;
        let attrs = Attrs::after(&header, payload);
        let (prefix, table) = locate(&header, attrs)?;
        // The third word of `struct rta_cacheinfo`; negative once it has expired.
        let ticks = attrs
            .get(libc::RTA_CACHEINFO)
            .and_then(|info| parse_i32(info.get(8..12)?).ok())
            .filter(|&ticks| ticks != 0);
        let mut devices = Vec::from_iter(attrs.u32(libc::RTA_OIF));
        let target = match header.kind {
            _ if ticks.is_some_and(i32::is_negative) => None,
            RouteType::Local | RouteType::Broadcast | RouteType::Anycast => {
                is_live(header.flags.bits() as u8).then_some(Target::Local)
            }
            RouteType::Unicast => match nexthops.of_route(&header, attrs, &mut devices) {
                Some(hops) if hops.is_empty() => None,
                Some(hops) => Some(Target::Via(hops)),
                None => Some(Target::Linux),
            },
            _ => Some(Target::Linux),
        };
        if target != Some(Target::Local) && NEVER_FORWARDED.iter().any(|it| it.contains(&prefix)) {
            return None;
        }
        let entry = Entry {
            table,
            metric: attrs.u32(libc::RTA_PRIORITY).unwrap_or(0),
            preference: match attrs.get(RTA_PREF) {
                Some([1]) => 1,
                Some([3]) => -1,
                _ => 0,
            },
            selective: header.tos != 0 || header.source_prefix_length != 0,
            target,
            object: attrs.u32(RTA_NH_ID),
            devices,
        };
        Some(Self {
            prefix,
            // Early by a rounding error, the next dump would show no expiry at all.
            expires: ticks.and_then(|it| Some(TICK * (u32::try_from(it).ok()? + 3))),
            entry,
            is_removal: kind == libc::RTM_DELROUTE,
            flags,
        })
    }
}

fn locate(header: &RouteHeader, attrs: Attrs) -> Option<(IpNet, Table)> {
    let family = ip_family(header.address_family)?;
    // Tables past 255 show here as RT_TABLE_COMPAT.
    let table = match (header.table, family) {
        _ if header.flags.contains(RouteFlags::Cloned) => return None,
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

/// All routes for one prefix.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Rivals {
    /// By table and metric.
    pub entries: Vec<Arc<Entry>>,
    /// Only a dump can tell what Linux has. Until then, Linux gets the prefix's packets.
    pub is_doubtful: bool,
}

impl Rivals {
    pub fn of(mut entries: Vec<Arc<Entry>>) -> Self {
        // Stable, because among equals Linux takes the first that it dumps.
        entries.sort_by_key(|it| it.rank());
        Self {
            entries,
            is_doubtful: false,
        }
    }

    /// As a notification leaves them. It does not say where a route stands among others of the
    /// same metric, nor which hops of an IPv6 route remain.
    pub fn after(&self, notice: &Notice) -> Self {
        let entry = &notice.entry;
        let (same, mut kept): (Vec<_>, Vec<_>) =
            (self.entries.iter().cloned()).partition(|it| it.rank() == entry.rank());
        let is_plain = match &same[..] {
            _ if entry.selective || same.iter().any(|it| it.selective) => false,
            [] => true,
            [only] if notice.is_removal => **only == *entry,
            [_] => notice.flags & (NLM_F_EXCL | NLM_F_REPLACE) != 0,
            _ => false,
        };
        if !is_plain {
            kept.extend(same);
        }
        if !notice.is_removal && !kept.iter().any(|it| **it == *entry) {
            kept.push(entry.clone().into());
        }
        Self {
            is_doubtful: self.is_doubtful || !is_plain,
            ..Self::of(kept)
        }
    }

    /// Linux's choice, and the table that it is in.
    pub fn chosen(&self) -> Option<(Table, &Target)> {
        let mut tables = self.entries.chunk_by(|a, b| a.table == b.table);
        if !self.is_doubtful {
            return tables.find_map(|same| Some((same[0].table, choose(same)?)));
        }
        // What may be an address of the host must stay closed to subscribers.
        let mut local = (self.entries.iter()).filter(|it| it.target == Some(Target::Local));
        Some(match local.next() {
            Some(local) => (local.table, &Target::Local),
            None => (
                tables.next().map_or(Table::Main, |it| it[0].table),
                &Target::Linux,
            ),
        })
    }
}

/// Linux's choice among one table's routes for one prefix, sorted by metric.
fn choose(entries: &[Arc<Entry>]) -> Option<&Target> {
    let live = || entries.iter().filter(|entry| entry.target.is_some());
    if live().any(|entry| entry.selective) {
        return Some(&Target::Linux);
    }
    // IPv6 (find_rr_leaf) compares preferences among the routes of the lowest
    // metric, and if those are all dead, among all the rest at once.
    let rank = |it: &&Arc<Entry>| (it.metric != entries[0].metric, Reverse(it.preference));
    let best = live().min_by_key(rank)?;
    // It also stops at a blackhole object among those, wherever that stands.
    let mut compared = live().filter(|it| rank(it).0 == rank(&best).0);
    let object = compared.find(|it| it.object.is_some() && it.target == Some(Target::Linux));
    object.unwrap_or(best).target.as_ref()
}
