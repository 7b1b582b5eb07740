//! Static sessions, singly or as ranges.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Range;

use twinpath_core::config::walk::{Item, Table, Walker};

use super::{MAX_SESSIONS, Upf, address, networks};
use crate::rules::{NetworkIndex, StaticSession, Subscriber, Tunnel};

const KEYS: &[&str] = &[
    "ue",
    "teid",
    "peer",
    "peer_teid",
    "count",
    "qfi",
    "uplink_kbps",
    "downlink_kbps",
];

/// Sessions whose addresses (for IPv6, whose /64s) and TEIDs count up from the first's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionRange {
    /// The first.
    pub first: StaticSession,
    /// At least 1. No address or TEID overflows.
    pub count: u32,
}

impl SessionRange {
    /// The session `n` places after the first, if the range has it.
    pub fn get(&self, n: u32) -> Option<StaticSession> {
        let mut session = Some(self.first).filter(|_| n < self.count)?;
        let Subscriber { ipv4, ipv6 } = session.subscriber;
        session.subscriber = Subscriber {
            ipv4: ipv4.map(|first| Ipv4Addr::from_bits(first.to_bits() + n)),
            ipv6: ipv6.map(|first| Ipv6Addr::from_bits(first.to_bits() + (u128::from(n) << 64))),
        };
        session.local_teid += n;
        session.remote.teid += n;
        Some(session)
    }

    /// All of them.
    pub fn iter(&self) -> impl Iterator<Item = StaticSession> {
        (0..).map_while(|n| self.get(n))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Space {
    Teid,
    Ipv4,
    Ipv6,
}

impl Space {
    /// The number that counts up in a range.
    fn of(address: IpAddr) -> (Self, u64) {
        match address {
            IpAddr::V4(v4) => (Self::Ipv4, v4.to_bits().into()),
            IpAddr::V6(v6) => (Self::Ipv6, (v6.to_bits() >> 64) as u64),
        }
    }

    fn show(self, number: u64) -> String {
        match self {
            Self::Teid => format!("TEID {number}"),
            Self::Ipv4 => Ipv4Addr::from_bits(number as u32).to_string(),
            Self::Ipv6 => format!("{}/64", Ipv6Addr::from_bits(u128::from(number) << 64)),
        }
    }
}

/// A run of numbers that one section takes.
struct Claim {
    first: (Space, u64),
    count: u32,
    span: Range<usize>,
}

pub(super) fn read(walker: &mut Walker, list: Option<Item>, upf: &Upf) -> Vec<SessionRange> {
    let (mut ranges, mut claims, mut total) = (Vec::new(), Vec::new(), 0);
    for item in walker.list(list) {
        let Some(table) = walker.table(item, KEYS) else {
            continue;
        };
        let Some(range) = range(walker, &table, upf, &mut claims) else {
            continue;
        };
        total += range.count;
        if total > upf.max_sessions {
            let most = upf.max_sessions;
            let message = format!("this makes {total} sessions, and `max_sessions` is {most}");
            let help = format!("raise `max_sessions` in `[upf]`, to at most {MAX_SESSIONS}");
            walker.error(table.get("count").unwrap_or(item).span(), message, help);
            break;
        }
        ranges.push(range);
    }
    check_collisions(walker, claims);
    ranges.sort_by_key(|range| range.first.local_teid);
    ranges
}

fn range(
    walker: &mut Walker,
    table: &Table,
    upf: &Upf,
    claims: &mut Vec<Claim>,
) -> Option<SessionRange> {
    let mut number = |key, range| walker.integer(table.get(key)?, range);
    let count = number("count", 1..=MAX_SESSIONS).unwrap_or(1);
    let qfi = number("qfi", 1..=63).map(|qfi| qfi as u8);
    let uplink_kbps = number("uplink_kbps", 1..=u32::MAX).unwrap_or(0).into();
    let downlink_kbps = number("downlink_kbps", 1..=u32::MAX).unwrap_or(0).into();
    let teids = 1..=u32::MAX - (count - 1);
    let peer_teid = number("peer_teid", teids.clone());

    let subscriber = subscriber(walker, table, count, upf, claims);
    let peer = peer(walker, table, upf);
    let item = walker.required(table, "teid", 1)?;
    let local_teid = walker.integer(item, teids)?;
    claims.push(Claim {
        first: (Space::Teid, local_teid.into()),
        count,
        span: item.span(),
    });
    let (subscriber, network) = subscriber?;
    let first = StaticSession {
        subscriber,
        network,
        local_teid,
        remote: Tunnel {
            address: peer?,
            teid: peer_teid.unwrap_or(local_teid),
        },
        qfi,
        uplink_kbps,
        downlink_kbps,
    };
    Some(SessionRange { first, count })
}

fn peer(walker: &mut Walker, table: &Table, upf: &Upf) -> Option<IpAddr> {
    let item = walker.required(table, "peer", "192.0.2.2")?;
    let peer = address::host(walker, item)?;
    if !upf.n3.is_empty() && upf.n3.iter().all(|n3| n3.is_ipv4() != peer.is_ipv4()) {
        let message = format!("`n3` has no address of the IP version of {peer}");
        walker.error(item.span(), message, "add one: `n3` takes a list");
    }
    Some(peer)
}

fn subscriber(
    walker: &mut Walker,
    table: &Table,
    count: u32,
    upf: &Upf,
    claims: &mut Vec<Claim>,
) -> Option<(Subscriber, NetworkIndex)> {
    let item = walker.required(table, "ue", "198.18.0.1")?;
    let fail = |walker: &mut Walker, message: String, help: &str| {
        walker.error(item.span(), message, help);
        None
    };
    if item.is_empty_list() {
        return fail(
            walker,
            "`ue` is empty".into(),
            "name the subscriber's address",
        );
    }
    let (mut subscriber, mut network) = (Subscriber::default(), None);
    for address in address::one_per_version(walker, Some(item)) {
        let Some((index, pool)) = networks::holding(&upf.networks, address) else {
            let help = "add its prefix to `ue_pools`, or use an address from there";
            return fail(walker, format!("{address} is in no pool"), help);
        };
        let first @ (space, number) = Space::of(address);
        let room = u128::from(Space::of(pool.broadcast()).1 - number) + 1;
        if room < count.into() {
            let message =
                format!("the pool {pool} has room for {room} from {address} on, not {count}");
            return fail(walker, message, "lower `count`, or widen the pool");
        }
        let taken = |&local: &&IpAddr| {
            let (other_space, other) = Space::of(*local);
            other_space == space && other.wrapping_sub(number) < count.into()
        };
        if let Some(local) = upf.local.iter().find(taken) {
            let message = format!("this takes in {local}, which `local` lists as the host's");
            return fail(walker, message, "begin past that address");
        }
        if *network.get_or_insert(index) != index {
            let message = "these addresses are of different networks".into();
            return fail(walker, message, "take both from one network's `ue_pools`");
        }
        match address {
            IpAddr::V4(v4) => subscriber.ipv4 = Some(v4),
            IpAddr::V6(v6) => subscriber.ipv6 = Some(v6),
        }
        let span = item.span();
        claims.push(Claim { first, count, span });
    }
    Some((subscriber, network?))
}

/// If any two runs overlap, then so do two that are neighbours by their first numbers.
fn check_collisions(walker: &mut Walker, mut claims: Vec<Claim>) {
    claims.sort_by_key(|claim| claim.first);
    for pair in claims.windows(2) {
        let ((space, low), (next_space, high)) = (pair[0].first, pair[1].first);
        if space != next_space || high - low >= pair[0].count.into() || walker.report.is_full() {
            continue;
        }
        let mut spans = [&pair[0].span, &pair[1].span];
        spans.sort_by_key(|span| span.start);
        let line = walker.document.text()[..spans[0].start]
            .matches('\n')
            .count()
            + 1;
        let message = format!("the session on line {line} has {} too", space.show(high));
        let help = "give each session its own; a range takes `count` in a row";
        walker.error(spans[1].clone(), message, help);
    }
}
