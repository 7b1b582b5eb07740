//! Reads each source again when Linux announces a change, or by the clock if it announces none.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE, NETLINK_XFRM};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::EventFd;

use super::facts::{Facts, Filter};
use super::ipsec::{self, Database};
use super::legacy::{self, IP6TABLES, IPTABLES};
use super::netconf::Settings;
use super::nftables::{self, Nftables};
use super::tcx::Tcx;
use super::{Kind, ipvs, tc};
use crate::Links;
use crate::netlink::{Netlink, Subscription};
use crate::process::own_cpu_time;

/// How often a source that announces nothing is read, or one that could not be read.
const POLL: Duration = Duration::from_millis(250);
/// A source rests for so many times the CPU time that its reading took: after a notification, and
/// before the clock prompts the next.
const REST_FACTOR: u32 = 3;
const POLL_FACTOR: u32 = 50;
/// How often a dump is tried while changes interrupt it.
const ATTEMPTS: usize = 5;

const ROUTE_GROUPS: [u32; 4] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_TC,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_NETCONF,
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    /// With their sysctls.
    Links,
    Nftables,
    Iptables,
    Ip6tables,
    Ebtables,
    Ipvs,
    Tc,
    Tcx,
    Ipsec,
}

impl Source {
    /// Those that need the links come after them.
    const ALL: [Self; 9] = [
        Self::Links,
        Self::Nftables,
        Self::Iptables,
        Self::Ip6tables,
        Self::Ebtables,
        Self::Ipvs,
        Self::Tc,
        Self::Tcx,
        Self::Ipsec,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Links => "the interfaces",
            Self::Nftables => "netfilter's nftables",
            Self::Iptables => "netfilter's iptables-legacy",
            Self::Ip6tables => "netfilter's ip6tables-legacy",
            Self::Ebtables => "netfilter's ebtables-legacy",
            Self::Ipvs => "netfilter's IPVS",
            Self::Tc => "the qdiscs and tc filters",
            Self::Tcx => "the TCX programs",
            Self::Ipsec => "the IPsec policies",
        }
    }

    /// The netlink protocol that announces its changes.
    fn protocol(self) -> Option<isize> {
        match self {
            Self::Links | Self::Tc => Some(NETLINK_ROUTE),
            Self::Nftables => Some(NETLINK_NETFILTER),
            Self::Ipsec => Some(NETLINK_XFRM),
            _ => None,
        }
    }
}

/// What is known of one source.
struct State {
    filters: Vec<Filter>,
    /// A notification calls for a reading, which begins no earlier than `rest_until`.
    stale: bool,
    rest_until: Instant,
    poll_at: Option<Instant>,
}

impl State {
    fn due(&self) -> Option<Instant> {
        self.stale.then_some(self.rest_until).or(self.poll_at)
    }
}

pub(super) struct Reader {
    /// By netlink protocol. The sources of one that could not be opened are polled.
    subscriptions: BTreeMap<isize, Subscription>,
    /// By source.
    states: [State; Source::ALL.len()],
    links: Links,
    settings: BTreeMap<u32, Settings>,
    nftables: Nftables,
    tcx: Tcx,
    ipsec: Database,
}

impl Reader {
    pub fn new(pin_dir: &Path) -> Self {
        let groups = [
            (NETLINK_ROUTE, &ROUTE_GROUPS[..]),
            (NETLINK_NETFILTER, &[nftables::GROUP]),
            (NETLINK_XFRM, &ipsec::GROUPS),
        ];
        let subscribe =
            |(protocol, groups)| Some((protocol, Subscription::of(protocol, groups).ok()?));
        let mut reader = Self {
            subscriptions: groups.into_iter().filter_map(subscribe).collect(),
            states: Source::ALL.map(|_| State {
                filters: Vec::new(),
                stale: true,
                rest_until: Instant::now(),
                poll_at: None,
            }),
            links: Links::default(),
            settings: BTreeMap::new(),
            nftables: Nftables::default(),
            tcx: Tcx::new(pin_dir),
            ipsec: Database::default(),
        };
        reader.catch_up();
        reader
    }

    pub fn facts(&self) -> Facts {
        let filters = self.states.iter().flat_map(|state| &state.filters);
        let may_mark = filters.clone().any(|filter| filter.kind != Kind::Qdisc);
        let (filters, policies) = (filters.cloned().collect(), self.ipsec.policies(may_mark));
        Facts::new(&self.links, filters, &self.settings, policies)
    }

    pub fn listen(&mut self) {
        let (states, nftables) = (&mut self.states, &mut self.nftables);
        self.subscriptions.retain(|&protocol, subscription| {
            let lost = subscription.drain(|kind, payload| {
                let source = match (protocol, kind) {
                    (NETLINK_NETFILTER, _) if nftables.hear(kind, payload) => Source::Nftables,
                    (NETLINK_NETFILTER, _) | (NETLINK_XFRM, ipsec::XFRM_MSG_EXPIRE) => return,
                    (NETLINK_XFRM, _) => Source::Ipsec,
                    (_, libc::RTM_NEWLINK | libc::RTM_DELLINK) => Source::Links,
                    (_, libc::RTM_NEWNETCONF | libc::RTM_DELNETCONF) => Source::Links,
                    _ => Source::Tc,
                };
                states[source as usize].stale = true;
            });
            if !matches!(lost, Ok(false)) {
                for source in Source::ALL {
                    states[source as usize].stale |= source.protocol() == Some(protocol);
                }
                nftables.forget();
            }
            lost.is_ok()
        });
    }

    /// Reads the sources that are due. False if the facts are as they were.
    pub fn catch_up(&mut self) -> bool {
        let mut changed = false;
        for source in Source::ALL {
            let due = self.states[source as usize].due();
            if due.is_some_and(|due| due <= Instant::now()) {
                changed |= self.refresh(source);
            }
        }
        changed
    }

    fn refresh(&mut self, source: Source) -> bool {
        let began = own_cpu_time();
        if source == Source::Nftables && !self.states[source as usize].stale {
            self.nftables.forget();
        }
        let interrupted = |read: &io::Result<_>| {
            (read.as_ref()).is_err_and(|error| error.kind() == io::ErrorKind::Interrupted)
        };
        let mut attempts = std::iter::repeat_with(|| self.read(source)).take(ATTEMPTS);
        let read = (attempts.find(|read| !interrupted(read)))
            .unwrap_or_else(|| Err(io::Error::other("every reading met a change")));
        let announced = (source.protocol()).is_some_and(|it| self.subscriptions.contains_key(&it));
        let polled = read.is_err()
            || !announced
            || source == Source::Nftables && self.nftables.has_owned_chains();
        let filters = read.unwrap_or_else(|error| {
            let why = format!("cannot read {}: {error}", source.name());
            if source == Source::Ipsec {
                self.ipsec = Database::closed(&why);
            }
            vec![Filter::everywhere(Kind::Unreadable, why, None)]
        });
        let (took, now) = (own_cpu_time().saturating_sub(began), Instant::now());
        let state = &mut self.states[source as usize];
        let changed = filters != state.filters || matches!(source, Source::Links | Source::Ipsec);
        *state = State {
            filters,
            stale: false,
            rest_until: now + took * REST_FACTOR,
            poll_at: polled.then(|| now + POLL.max(took * POLL_FACTOR)),
        };
        changed
    }

    fn read(&mut self, source: Source) -> io::Result<Vec<Filter>> {
        match source {
            Source::Links => self.read_links(),
            Source::Nftables => self.nftables.read(),
            Source::Iptables => IPTABLES.read(),
            Source::Ip6tables => IP6TABLES.read(),
            Source::Ebtables => Ok(legacy::ebtables()),
            Source::Ipvs => ipvs::read(),
            Source::Tc => tc::read(&self.links),
            Source::Tcx => self.tcx.read(&self.links),
            Source::Ipsec => {
                self.ipsec = Database::read()?;
                Ok(Vec::new())
            }
        }
    }

    fn read_links(&mut self) -> io::Result<Vec<Filter>> {
        self.links = Links::dump(&Netlink::open()?)?;
        // A link gets its default qdisc unannounced, and may come with programs. No answer may be
        // given for it before those are known, so they do not rest.
        let mut dependants = vec![Source::Tc, Source::Tcx];
        if self.nftables.names_devices() {
            self.nftables.forget();
            dependants.push(Source::Nftables);
        }
        for source in dependants {
            let state = &mut self.states[source as usize];
            (state.stale, state.rest_until) = (true, Instant::now());
        }
        // A link has none while it goes or is renamed, which is announced, or if it cannot have IP.
        let settings = |link| Settings::read(link).unwrap_or(Settings::CLOSED);
        let links = self.links.iter();
        self.settings = links.map(|it| (it.ifindex, settings(it))).collect();
        Ok(Vec::new())
    }

    /// Returns when there may be work. False if `stop` is readable.
    pub fn wait(&self, stop: &EventFd) -> bool {
        let fds = self.subscriptions.values().map(AsFd::as_fd);
        let fds = std::iter::once(stop.as_fd()).chain(fds);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let due = self.states.iter().filter_map(State::due).min();
        let rest = due.map_or(POLL, |due| due.saturating_duration_since(Instant::now()));
        let rest = PollTimeout::try_from(rest + Duration::from_millis(1));
        // A failure only cuts the wait short.
        let _ = poll(&mut fds, rest.unwrap_or(PollTimeout::MAX));
        fds[0].any() != Some(true)
    }
}
