//! What each notification does to the copy.

use std::collections::{HashMap, HashSet};
use std::io;

use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::AddressHeader;
use tracing::warn;

use super::News;
use crate::neighbours::Neighbours;
use crate::netlink::{Attrs, Subscription};
use crate::nexthops::{Nexthops, RTM_DELNEXTHOP, RTM_NEWNEXTHOP};
use crate::routes::{Notice, Rib};
use crate::{Link, Links, links, policy};

const GROUPS: [u32; 11] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_NEXTHOP,
    // For ignore_routes_with_linkdown.
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_NETCONF,
];
const NETCONFA_IFINDEX: u16 = 1;
const NETCONFA_IGNORE_ROUTES_WITH_LINKDOWN: u16 = 6;
const NETCONFA_IFINDEX_ALL: u32 = u32::MAX;

/// What only a dump can take in.
#[derive(Clone, Default)]
pub(super) struct Heard {
    /// Links, addresses, rules or nexthop objects have changed.
    pub devices: bool,
    /// So have the addresses of a device that routes use, which may kill or revive a next hop.
    pub hops: bool,
    /// Routes may have changed unannounced.
    pub silence: bool,
    /// The links that were deleted, or left the namespace.
    pub removed: HashSet<u32>,
}

impl Heard {
    pub fn anything() -> Self {
        Self {
            devices: true,
            hops: true,
            silence: true,
            removed: HashSet::new(),
        }
    }

    pub fn add(&mut self, more: Self) {
        self.devices |= more.devices;
        self.hops |= more.hops;
        self.silence |= more.silence;
        self.removed.extend(more.removed);
    }
}

/// What of a link bears on its routes.
type LinkState = ([bool; 3], u32);

fn state(link: &Link) -> LinkState {
    ([link.up, link.carrier, link.running], link.mtu)
}

pub(super) struct Replica {
    pub events: Subscription,
    pub links: Links,
    /// By link, as last announced. `links` may be ahead of the notifications, or behind.
    states: HashMap<u32, LinkState>,
    pub policy: Vec<String>,
    pub nexthops: Nexthops,
    pub rib: Rib,
    pub neighbours: Neighbours,
    pub heard: Heard,
    pub neighbours_lost: bool,
    /// Notifications were lost since things were last quiet.
    pub overflowed: bool,
    /// Routes have changed since the caller last asked.
    pub has_new_routes: bool,
}

impl Replica {
    /// An empty one, which hears all changes from now on.
    pub fn subscribe() -> io::Result<Self> {
        Ok(Self {
            events: Subscription::open(&GROUPS)?,
            links: Links::default(),
            states: HashMap::new(),
            policy: Vec::new(),
            nexthops: Nexthops::default(),
            rib: Rib::default(),
            neighbours: Neighbours::default(),
            heard: Heard::anything(),
            neighbours_lost: true,
            overflowed: false,
            has_new_routes: false,
        })
    }

    /// Takes in the waiting notifications. Adds those of routes to `notices`, and gives the rest.
    pub fn listen(&mut self, notices: &mut Vec<Notice>) -> io::Result<Heard> {
        let (mut heard, rib, nexthops) = (Heard::default(), &mut self.rib, &mut self.nexthops);
        let lost = self.events.drain_with_flags(|kind, flags, payload| {
            let is_used = |ifindex| rib.uses_device(ifindex) || nexthops.use_device(ifindex);
            heard.silence |= match kind {
                libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => {
                    return self.neighbours.apply(kind, payload);
                }
                // A request to a resolver in user space.
                libc::RTM_GETNEIGH => return,
                libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
                    let notice = Notice::parse(kind, flags, payload, nexthops);
                    return notices.extend(notice.inspect(|it| rib.hear(it)));
                }
                RTM_NEWNEXTHOP | RTM_DELNEXTHOP => match nexthops.apply(kind, payload) {
                    Some(id) if rib.uses_object(id) || nexthops.is_member(id) => true,
                    _ => return,
                },
                libc::RTM_NEWLINK => links::parse_link(payload).is_some_and(|new| {
                    let old = self.states.insert(new.ifindex, state(&new));
                    old != Some(state(&new)) && is_used(new.ifindex)
                }),
                libc::RTM_DELLINK => {
                    let removed = links::removed(payload).inspect(|it| _ = self.states.remove(it));
                    heard.removed.extend(removed);
                    removed.is_some_and(is_used)
                }
                libc::RTM_NEWADDR | libc::RTM_DELADDR => {
                    let header = AddressHeader::parse(payload).unwrap_or_default();
                    heard.hops |= is_used(header.index);
                    // Any IPv4 route may have it as its preferred source.
                    kind == libc::RTM_DELADDR && header.family == AddressFamily::Inet
                }
                libc::RTM_NEWRULE | libc::RTM_DELRULE => !policy::is_own_rule(payload),
                libc::RTM_NEWNETCONF => {
                    let attrs = Attrs(payload.get(4..).unwrap_or_default());
                    let ifindex = attrs.u32(NETCONFA_IFINDEX);
                    attrs.get(NETCONFA_IGNORE_ROUTES_WITH_LINKDOWN).is_some()
                        && ifindex.is_some_and(|it| it == NETCONFA_IFINDEX_ALL || is_used(it))
                }
                _ => false,
            };
            heard.devices = true;
        });
        if !matches!(lost, Ok(false)) {
            heard.add(Heard::anything());
            self.neighbours_lost = true;
            self.states.clear();
        }
        self.heard.add(heard.clone());
        if lost? && !std::mem::replace(&mut self.overflowed, true) {
            warn!("netlink overflowed, so the links, routes and neighbours are read afresh");
        }
        Ok(heard)
    }

    /// For right before the routes are dumped.
    pub fn assume_states(&mut self, links: &Links) {
        for link in links.iter() {
            self.states.entry(link.ifindex).or_insert(state(link));
        }
    }

    pub fn tell(&mut self, listener: &mut impl FnMut(News)) {
        let changed = std::mem::take(&mut self.rib.changed);
        self.has_new_routes |= !changed.is_empty();
        listener(News {
            routes: &self.rib.routes,
            changed: &changed,
            is_behind: self.heard.silence,
            has_policy: !self.policy.is_empty(),
        });
    }
}
