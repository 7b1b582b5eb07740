//! Keeps a copy of Linux's links, routes and neighbours up to date.
//!
//! Routes and neighbours follow their notifications. Any other notification prompts a new dump of
//! the devices, and of the routes if it may concern them. For Linux's account of its routes has
//! gaps: IPv4 routes go unannounced with their link, address or nexthop object, and next hops die
//! and revive unannounced.

mod events;

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ipnet::IpNet;
use netlink_packet_route::route::RouteHeader;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use self::events::{Heard, Replica};
use crate::netlink::{Netlink, encode};
use crate::nexthops::Nexthops;
use crate::routes::{Dumped, Notice};
use crate::{Links, Mac, Neighbour, NeighbourKey, Routes, neighbours, policy};

/// After a dump, the next waits this many times as long as it took, so that
/// a link that flaps cannot take the whole thread.
const REST_FACTOR: u32 = 3;
/// Fewer routes are dumped in a moment, and so always with the devices.
pub const MANY_ROUTES: usize = 10_000;
/// Linux announces some removals before it makes them, and dumps routes without
/// a lock. So a dump that may have missed something is repeated after this long.
const SETTLE: Duration = Duration::from_millis(100);
const RETRY_AFTER_ERROR: Duration = Duration::from_secs(1);
const MAX_FIRST_DUMPS: usize = 50;
/// A dump takes in notifications after each so many routes.
const ROUTES_BETWEEN_LOOKS: usize = 2048;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// Whether the links (with their addresses) or the policy differ.
    pub devices: bool,
    pub routes: bool,
    /// The neighbours whose MAC appeared, changed or went (None).
    pub neighbours: Vec<(NeighbourKey, Option<Mac>)>,
}

/// What a listener hears as soon as it is known, also amid a dump.
#[derive(Clone, Copy)]
pub struct News<'a> {
    pub routes: &'a Routes,
    /// Outside these prefixes, the routes are as the listener last heard.
    pub changed: &'a [IpNet],
    /// Linux may have changed routes unannounced, and the dump that will tell has yet to end.
    pub is_behind: bool,
    pub has_policy: bool,
}

/// The mirror at one time. The methods of [`Mirror`] describe its parts.
pub struct Snapshot {
    pub links: Links,
    pub routes: Routes,
    /// Those of `routes`.
    pub gateways: BTreeSet<NeighbourKey>,
    pub policy: Vec<String>,
}

/// A copy of the forwarding state of the namespace in which it was made.
///
/// Call [`update`](Self::update) whenever its descriptor is readable.
pub struct Mirror {
    netlink: Netlink,
    copy: Replica,
    timer: TimerFd,
    /// Readable when the subscription or `timer` is.
    ready: Epoll,
    /// No dump of the devices, and none of the routes, begins before these.
    devices_rest_until: Instant,
    routes_rest_until: Instant,
    /// When to dump the routes though nothing is heard.
    recheck_at: Option<Instant>,
}

impl Mirror {
    /// Subscribes to changes, then reads the present state. Needs no privilege.
    pub fn new() -> Result<Self> {
        Self::open().context("cannot read the interfaces and routes over netlink")
    }

    fn open() -> io::Result<Self> {
        let mut mirror = Self {
            netlink: Netlink::open()?,
            copy: Replica::subscribe()?,
            timer: TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?,
            ready: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            devices_rest_until: Instant::now(),
            routes_rest_until: Instant::now(),
            recheck_at: None,
        };
        for fd in [mirror.events(), mirror.timer.as_fd()] {
            mirror
                .ready
                .add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        for _ in 0..MAX_FIRST_DUMPS {
            if mirror.dump_and_rest(&mut |_| ())?.is_some() {
                mirror.take_changes(false);
                mirror.set_timer()?;
                return Ok(mirror);
            }
            std::thread::sleep(
                mirror
                    .routes_rest_until
                    .saturating_duration_since(Instant::now()),
            );
        }
        Err(io::Error::other("they never stopped changing; try again"))
    }

    /// Takes in what has changed. It never waits for an event, but may spend
    /// the time of one dump. Work that it puts off, or that failed, makes the
    /// descriptor readable again later, and no change goes unreported.
    pub fn update(&mut self) -> Result<Changes> {
        self.update_with(true, |_| ())
    }

    /// Likewise. Unless it `may_dump`, it is quick, and may leave [a dump due](Self::is_dump_due).
    pub fn update_with(&mut self, may_dump: bool, mut tell: impl FnMut(News)) -> Result<Changes> {
        let devices = self.catch_up(may_dump, &mut tell);
        let devices = self.set_timer().and(devices);
        let devices = devices.context("cannot follow the routes over netlink")?;
        Ok(self.take_changes(devices))
    }

    /// Unlike the mirror's own descriptor, this is not readable for a dump that is due.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.copy.events.as_fd()
    }

    pub fn is_dump_due(&self) -> bool {
        self.next_dump().is_some_and(|due| due <= Instant::now())
    }

    pub fn is_quick_to_dump(&self) -> bool {
        self.routes().count() < MANY_ROUTES
    }

    /// Whether the next dump may find more changed than routes.
    pub fn has_heard_of_devices(&self) -> bool {
        self.copy.heard.devices
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            links: self.copy.links.clone(),
            routes: self.routes().clone(),
            gateways: self.copy.rib.gateways(),
            policy: self.copy.policy.clone(),
        }
    }

    pub fn links(&self) -> &Links {
        &self.copy.links
    }

    /// As under the default rules.
    pub fn routes(&self) -> &Routes {
        &self.copy.rib.routes
    }

    /// A sentence for each policy rule and VRF that [`routes`](Self::routes)
    /// takes no account of. Empty on a plain host.
    pub fn policy(&self) -> &[String] {
        &self.copy.policy
    }

    /// The neighbours that have a usable MAC.
    pub fn neighbours(&self) -> &HashMap<NeighbourKey, Neighbour> {
        &self.copy.neighbours.usable
    }

    /// Asks Linux to confirm a neighbour, or to resolve it if it is unknown.
    /// Traffic that bypasses the stack keeps no entry alive. Entries that are
    /// permanent or that a control plane owns are left alone.
    pub fn refresh(&self, ifindex: u32, address: IpAddr) -> Result<()> {
        neighbours::refresh(&self.netlink, ifindex, address)
            .with_context(|| format!("cannot ask Linux to confirm the neighbour {address}"))
    }

    fn take_changes(&mut self, devices: bool) -> Changes {
        Changes {
            devices,
            routes: std::mem::take(&mut self.copy.has_new_routes),
            neighbours: self.copy.neighbours.take_changes(),
        }
    }

    /// Whether the devices have changed.
    fn catch_up(&mut self, may_dump: bool, tell: &mut impl FnMut(News)) -> io::Result<bool> {
        let mut notices = Vec::new();
        let listened = self.copy.listen(&mut notices);
        self.recheck_within(notices.iter().filter_map(|it| it.expires).min());
        self.copy.tell(tell);
        listened?;
        Ok(may_dump && self.is_dump_due() && self.dump_and_rest(tell)? == Some(true))
    }

    fn recheck_within(&mut self, wait: Option<Duration>) {
        let due = wait.map(|wait| Instant::now() + wait);
        self.recheck_at = self.recheck_at.into_iter().chain(due).min();
    }

    fn next_dump(&self) -> Option<Instant> {
        let devices = self.copy.heard.devices.then_some(self.devices_rest_until);
        devices.into_iter().chain(self.next_dump_of_routes()).min()
    }

    fn next_dump_of_routes(&self) -> Option<Instant> {
        let Heard { hops, silence, .. } = self.copy.heard;
        match hops || silence || self.copy.rib.has_doubts() {
            true => Some(self.routes_rest_until),
            false => self.recheck_at.map(|at| at.max(self.routes_rest_until)),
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

    /// Whether the devices have changed; None if the dump was interrupted and is still due.
    fn dump_and_rest(&mut self, tell: &mut impl FnMut(News)) -> io::Result<Option<bool>> {
        let (began, is_quick) = (Instant::now(), self.is_quick_to_dump());
        let with_routes = is_quick || self.next_dump_of_routes().is_some_and(|it| it <= began);
        let outcome = self.dump(with_routes, tell);
        let failed = (outcome.as_ref()).is_err_and(|it| it.kind() != io::ErrorKind::Interrupted);
        let rest = began.elapsed() * REST_FACTOR + RETRY_AFTER_ERROR * failed.into();
        if with_routes || failed {
            self.routes_rest_until = Instant::now() + rest;
        }
        if !with_routes || self.is_quick_to_dump() || failed {
            self.devices_rest_until = Instant::now() + rest;
        }
        let outcome = match outcome {
            Ok(changed) => Ok(Some(changed)),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(None),
            Err(error) => {
                self.copy.heard.add(Heard::anything());
                Err(error)
            }
        };
        self.copy.tell(tell);
        outcome
    }

    fn dump(&mut self, with_routes: bool, tell: &mut impl FnMut(News)) -> io::Result<bool> {
        let copy = &mut self.copy;
        let mut links = Links::dump(&self.netlink)?;
        links.count_returns(&copy.links, &copy.heard.removed);
        let policy = policy::dump(&self.netlink, &links)?;
        // Linux makes the entries of a NOARP link without a word.
        if copy.neighbours_lost || links != copy.links {
            copy.neighbours.dump(&self.netlink)?;
            copy.neighbours_lost = false;
        }
        self.copy.heard = match with_routes {
            true => {
                copy.assume_states(&links);
                self.dump_routes(tell)?
            }
            false => Heard {
                hops: copy.heard.hops,
                silence: copy.heard.silence,
                ..Heard::default()
            },
        };
        let changed = (&links, &policy) != (&self.copy.links, &self.copy.policy);
        (self.copy.links, self.copy.policy) = (links, policy);
        Ok(changed)
    }

    /// Gives what it has heard meanwhile.
    fn dump_routes(&mut self, tell: &mut impl FnMut(News)) -> io::Result<Heard> {
        let copy = &mut self.copy;
        let (before, is_first) = (copy.heard.clone(), copy.rib.routes.count() == 0);
        copy.nexthops = Nexthops::dump(&self.netlink)?;
        let (mut dumped, mut count, mut waits) = (Dumped::default(), 0, Vec::new());
        let (mut meanwhile, mut notices) = (Heard::default(), Vec::new());
        let request = encode(&RouteHeader::default());
        self.netlink.dump(libc::RTM_GETROUTE, &request, |payload| {
            if let Some(route) = Notice::parse(libc::RTM_NEWROUTE, 0, payload, &copy.nexthops) {
                waits.extend(route.expires);
                dumped.push(route);
            }
            count += 1;
            if count % ROUTES_BETWEEN_LOOKS == 0 {
                meanwhile.add((copy.listen(&mut notices)).unwrap_or_else(|_| Heard::anything()));
                copy.tell(tell);
            }
        })?;
        meanwhile.add(copy.listen(&mut notices)?);
        let may_lack_some = copy.rib.merge(dumped, &notices, before.silence);

        copy.overflowed &= before.silence || meanwhile.silence;
        waits.extend(notices.iter().filter_map(|it| it.expires));
        waits.extend(
            (may_lack_some || ((before.hops || before.silence) && !is_first)).then_some(SETTLE),
        );
        self.recheck_at = None;
        self.recheck_within(waits.into_iter().min());
        Ok(meanwhile)
    }
}

impl AsFd for Mirror {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.0.as_fd()
    }
}
