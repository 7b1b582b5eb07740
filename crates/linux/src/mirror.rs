//! Keeps a copy of Linux's links, routes and neighbours up to date.
//!
//! Neighbours follow their notifications. For everything else a notification
//! only prompts a new dump, because Linux's account of its routes has gaps:
//! IPv4 routes go unannounced with their link, address or nexthop object, next
//! hops die and revive unannounced, and a notification does not say where a
//! route stands among others of the same metric.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::iter::successors;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ipnet::IpNet;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use tracing::warn;

use crate::neighbours::{self, Neighbours};
use crate::netlink::{Netlink, Subscription};
use crate::{Links, Mac, Neighbour, NeighbourKey, Route, links, policy, routes};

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

/// After a dump, the next waits this many times as long as it took, so that
/// a routing daemon's churn cannot take the whole thread.
const REST_FACTOR: u32 = 3;
/// Linux announces some removals before it makes them, and dumps routes without
/// a lock. So a dump that notifications prompted is repeated after this long.
const SETTLE: Duration = Duration::from_millis(100);
const RETRY_AFTER_ERROR: Duration = Duration::from_secs(1);
const MAX_FIRST_DUMPS: usize = 50;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// Whether the links (with their addresses), the routes or the policy differ.
    pub routing: bool,
    /// The neighbours whose MAC appeared, changed or went (None).
    pub neighbours: Vec<(NeighbourKey, Option<Mac>)>,
}

/// What one dump has found. The methods of [`Mirror`] describe its parts.
#[derive(Default, PartialEq)]
pub struct Dump {
    pub links: Links,
    pub routes: Vec<Route>,
    /// Those of `routes`.
    pub gateways: BTreeSet<NeighbourKey>,
    pub policy: Vec<String>,
}

/// The notifications that no dump has taken in yet.
#[derive(Default)]
struct Heard {
    /// The prefixes of routes that were announced.
    prefixes: HashSet<IpNet>,
    /// Whether something happened that can change any route.
    anything: bool,
    /// The links that were deleted, or left the namespace.
    removed: HashSet<u32>,
}

impl Heard {
    fn is_empty(&self) -> bool {
        !self.anything && self.prefixes.is_empty()
    }

    /// Whether what was heard could have taken `prefix` out of the flattened table.
    fn explains_loss_of(&self, prefix: IpNet) -> bool {
        self.anything
            || successors(Some(prefix), IpNet::supernet).any(|net| self.prefixes.contains(&net))
    }
}

/// A copy of the forwarding state of the namespace in which it was made.
///
/// Call [`update`](Self::update) whenever its descriptor is readable.
pub struct Mirror {
    netlink: Netlink,
    events: Subscription,
    timer: TimerFd,
    /// Readable when `events` or `timer` is.
    ready: Epoll,

    heard: Heard,
    neighbours_lost: bool,
    /// Notifications were lost since things were last quiet.
    overflowed: bool,
    /// No dump begins before this.
    rest_until: Instant,
    /// When to dump though nothing is heard.
    recheck_at: Option<Instant>,

    last: Arc<Dump>,
    neighbours: Neighbours,
}

impl Mirror {
    /// Subscribes to changes, then reads the present state. Needs no privilege.
    pub fn new() -> Result<Self> {
        Self::open().context("cannot read the interfaces and routes over netlink")
    }

    fn open() -> io::Result<Self> {
        let mut mirror = Self {
            netlink: Netlink::open()?,
            events: Subscription::open(&GROUPS)?,
            timer: TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?,
            ready: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            heard: Heard {
                anything: true,
                ..Heard::default()
            },
            neighbours_lost: true,
            overflowed: false,
            rest_until: Instant::now(),
            recheck_at: None,
            last: Arc::default(),
            neighbours: Neighbours::default(),
        };
        for fd in [mirror.events.as_fd(), mirror.timer.as_fd()] {
            mirror
                .ready
                .add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        for _ in 0..MAX_FIRST_DUMPS {
            if mirror.dump_and_rest()?.is_some() {
                mirror.neighbours.take_changes();
                mirror.set_timer()?;
                return Ok(mirror);
            }
            std::thread::sleep(mirror.rest_until.saturating_duration_since(Instant::now()));
        }
        Err(io::Error::other("they never stopped changing; try again"))
    }

    /// Takes in what has changed. It never waits for an event, but may spend
    /// the time of one dump. Work that it puts off, or that failed, makes the
    /// descriptor readable again later, and no change goes unreported.
    pub fn update(&mut self) -> Result<Changes> {
        self.update_with(true)
    }

    /// Likewise. Unless it `may_dump`, it is quick, and may leave [a dump due](Self::is_dump_due).
    pub fn update_with(&mut self, may_dump: bool) -> Result<Changes> {
        let routing = self.catch_up(may_dump);
        let timer = self.set_timer();
        let routing = timer
            .and(routing)
            .context("cannot follow the routes over netlink")?;
        Ok(Changes {
            routing,
            neighbours: self.neighbours.take_changes(),
        })
    }

    pub fn is_dump_due(&self) -> bool {
        self.next_dump().is_some_and(|due| due <= Instant::now())
    }

    /// Whether the next dump may find more changed than routes.
    pub fn has_heard_of_devices(&self) -> bool {
        self.heard.anything
    }

    pub fn last_dump(&self) -> &Arc<Dump> {
        &self.last
    }

    pub fn links(&self) -> &Links {
        &self.last.links
    }

    /// One route a prefix, sorted, such that the longest match is Linux's
    /// answer under the default rules. Where none matches, Linux has no route.
    pub fn routes(&self) -> &[Route] {
        &self.last.routes
    }

    /// A sentence for each policy rule and VRF that [`routes`](Self::routes)
    /// takes no account of. Empty on a plain host.
    pub fn policy(&self) -> &[String] {
        &self.last.policy
    }

    /// The neighbours that have a usable MAC.
    pub fn neighbours(&self) -> &HashMap<NeighbourKey, Neighbour> {
        &self.neighbours.usable
    }

    /// Asks Linux to confirm a neighbour, or to resolve it if it is unknown.
    /// Traffic that bypasses the stack keeps no entry alive. Entries that are
    /// permanent or that a control plane owns are left alone.
    pub fn refresh(&self, ifindex: u32, address: IpAddr) -> Result<()> {
        neighbours::refresh(&self.netlink, ifindex, address)
            .with_context(|| format!("cannot ask Linux to confirm the neighbour {address}"))
    }

    fn catch_up(&mut self, may_dump: bool) -> io::Result<bool> {
        let earlier = self.listen()?;
        self.heard.anything |= earlier.anything;
        self.heard.prefixes.extend(earlier.prefixes);
        self.heard.removed.extend(earlier.removed);
        if may_dump && self.is_dump_due() {
            return Ok(self.dump_and_rest()? == Some(true));
        }
        Ok(false)
    }

    fn listen(&mut self) -> io::Result<Heard> {
        let mut heard = Heard::default();
        let lost = self.events.drain(|kind, payload| match kind {
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => self.neighbours.apply(kind, payload),
            // A request to a resolver in user space.
            libc::RTM_GETNEIGH => {}
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
                heard.prefixes.extend(routes::prefix_of(payload))
            }
            libc::RTM_DELLINK => {
                heard.anything = true;
                heard.removed.extend(links::removed(payload));
            }
            _ => heard.anything = true,
        });
        let lost = lost.inspect_err(|_| self.heard.anything = true)?;
        heard.anything |= lost;
        self.neighbours_lost |= lost;
        if lost && !std::mem::replace(&mut self.overflowed, true) {
            warn!("netlink overflowed, so the links, routes and neighbours are read afresh");
        }
        Ok(heard)
    }

    fn next_dump(&self) -> Option<Instant> {
        if self.heard.is_empty() {
            self.recheck_at.map(|at| at.max(self.rest_until))
        } else {
            Some(self.rest_until)
        }
    }

    /// Setting the timer also clears an expiry.
    fn set_timer(&self) -> io::Result<()> {
        let Some(due) = self.next_dump() else {
            return Ok(self.timer.unset()?);
        };
        // Zero would disarm it.
        let wait = due
            .saturating_duration_since(Instant::now())
            .max(Duration::from_nanos(1));
        Ok(self
            .timer
            .set(Expiration::OneShot(wait.into()), TimerSetTimeFlags::empty())?)
    }

    /// Whether routing changed; None if the dump was interrupted and is still due.
    fn dump_and_rest(&mut self) -> io::Result<Option<bool>> {
        let began = Instant::now();
        let outcome = self.dump();
        self.rest_until = Instant::now() + began.elapsed() * REST_FACTOR;
        match outcome {
            Ok(changed) => Ok(Some(changed)),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(None),
            Err(error) => {
                self.rest_until += RETRY_AFTER_ERROR;
                Err(error)
            }
        }
    }

    fn dump(&mut self) -> io::Result<bool> {
        let mut links = Links::dump(&self.netlink)?;
        links.count_returns(&self.last.links, &self.heard.removed);
        let policy = policy::dump(&self.netlink, &links)?;
        let (mut routes, expiry) = routes::dump(&self.netlink)?;
        // Linux makes the entries of a NOARP link without a word.
        if self.neighbours_lost || links != self.last.links {
            self.neighbours.dump(&self.netlink)?;
            self.neighbours_lost = false;
        }
        let meanwhile = self.listen()?;
        let before = std::mem::replace(&mut self.heard, meanwhile);

        let quiet = before.is_empty() && self.heard.is_empty();
        self.overflowed &= !quiet;
        if !quiet {
            keep_skipped(&self.last.routes, &mut routes, [&before, &self.heard]);
        }
        let wait = expiry.into_iter().chain((!quiet).then_some(SETTLE)).min();
        self.recheck_at = wait.map(|wait| Instant::now() + wait);

        let hops = routes.iter().flat_map(|it| it.target.hops());
        let mut gateways = BTreeSet::new();
        // Unlike `collect`, this does not sort a million of them.
        gateways.extend(hops.filter_map(|hop| Some((hop.ifindex, hop.gateway?))));
        let dump = Dump {
            links,
            routes,
            gateways,
            policy,
        };
        let changed = dump != *self.last;
        if changed {
            self.last = dump.into();
        }
        Ok(changed)
    }
}

impl AsFd for Mirror {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.0.as_fd()
    }
}

/// When its table changes, an IPv6 dump finds its place again by counting from
/// the start (fib6_dump_table). A removal thus makes it skip other routes, and
/// it does not set NLM_F_DUMP_INTR. Carries over those that vanished for no reason.
fn keep_skipped(old: &[Route], new: &mut Vec<Route>, heard: [&Heard; 2]) {
    let skipped: Vec<_> = old
        .iter()
        .filter(|route| matches!(route.prefix, IpNet::V6(_)))
        .filter(|route| {
            new.binary_search_by_key(&route.prefix, |route| route.prefix)
                .is_err()
        })
        .filter(|route| {
            !heard
                .iter()
                .any(|heard| heard.explains_loss_of(route.prefix))
        })
        .cloned()
        .collect();
    new.extend(skipped);
    new.sort_by_key(|route| route.prefix);
}
