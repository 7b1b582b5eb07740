//! The UPF's end of N4, Sxa and Sxb, with no I/O. Clause numbers are those of TS 29.244.
//!
//! Give a [`Node`] each datagram and each [`Event`], and call [`Node::tick`] when its
//! [`Node::deadline`] comes. After any of these, send what [`Node::outgoing`] yields from the
//! socket on port 8805.

mod cache;
mod counters;
mod draft;
mod edit;
mod flows;
mod meter;
mod notice;
mod peer;
mod pfd;
mod plane;
mod report;
mod request;
mod session;
mod settings;
mod store;
mod stored;

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant, SystemTime};

pub use twinpath_pfcp::ie::Addresses;
use twinpath_pfcp::ie::{self, RecoveryTimeStamp};
use twinpath_pfcp::{Builder, Cause, Error, HeaderError, Message, MessageType as Kind};

pub use counters::Counters;
pub use peer::PeerInfo;
pub use plane::{Buffered, Count, Event, Marks, NoResources, Seid, Usage, UserPlane, Watch};
pub use session::{SessionInfo, StaticError};
pub use settings::{Network, Settings};
pub use stored::{Claim, Lasting, SnapshotCursor, Unfit, VERSION};

/// For replies to hosts without an association.
const STRANGER_RATE: Rate = Rate {
    interval: Duration::from_millis(10),
    burst: 100,
};
/// For warnings of refused requests.
const WARNING_RATE: Rate = Rate {
    interval: Duration::from_secs(10),
    burst: 10,
};
/// Timers of each kind that one tick serves, so that requests need not wait for a million.
const TIMERS_PER_TICK: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Datagram {
    pub to: SocketAddr,
    /// The local address to send it from.
    pub from: IpAddr,
    pub bytes: Vec<u8>,
}

/// An application in the [`Settings`] that no session could hold.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("application {0:?} is too large: {why}", why = flows::TOO_MANY)]
pub struct ApplicationTooLarge(pub String);

struct Request<'a> {
    from: SocketAddr,
    local: IpAddr,
    message: Message<'a>,
}

struct Clock {
    start: Instant,
    /// `start` as a time stamp.
    epoch: u32,
    now: Instant,
}

impl Clock {
    fn advance(&mut self, now: Instant) {
        self.now = self.now.max(now);
    }

    fn second(&self) -> meter::Second {
        (self.now - self.start).as_secs() as meter::Second
    }
}

/// One in each interval, after a burst.
struct Rate {
    interval: Duration,
    burst: u32,
}

impl Rate {
    /// `paid` is when all that it has allowed will be paid for.
    fn allows(&self, paid: &mut Instant, now: Instant) -> bool {
        let next = now.max(*paid) + self.interval;
        let allowed = next - now <= self.interval * self.burst;
        if allowed {
            *paid = next;
        }
        allowed
    }
}

/// A UPF as SMFs see it.
pub struct Node<P> {
    settings: Settings,
    plane: P,
    recovery: RecoveryTimeStamp,
    applications: flows::Applications,
    clock: Clock,
    peers: peer::Peers,
    /// Since the last record.
    peers_changed: bool,
    store: store::Store,
    cache: cache::Cache,
    requests: request::Requests,
    notices: notice::Notices,
    /// For [`STRANGER_RATE`] and [`WARNING_RATE`].
    strangers_paid: Instant,
    warnings_paid: Instant,
    /// Since the last warning.
    unlogged_refusals: u64,
    outgoing: Vec<Datagram>,
    counters: Counters,
}

type Handler<P> = fn(&mut Node<P>, &Request, &mut Builder) -> Result<(), Error>;

fn applications(settings: &Settings) -> Result<flows::Applications, ApplicationTooLarge> {
    let all = settings.applications.iter().map(|(id, flows)| {
        let filters = flows::expand(flows).ok_or_else(|| ApplicationTooLarge(id.clone()))?;
        Ok((id.as_bytes().into(), filters))
    });
    all.collect()
}

impl<P: UserPlane> Node<P> {
    /// `wall` is the time of day at `now`, for the times in usage reports.
    pub fn new(
        settings: Settings,
        plane: P,
        now: Instant,
        wall: SystemTime,
    ) -> Result<Self, ApplicationTooLarge> {
        Ok(Self {
            applications: applications(&settings)?,
            recovery: RecoveryTimeStamp(ie::time_stamp(settings.recovery)),
            settings,
            plane,
            clock: Clock {
                start: now,
                epoch: ie::time_stamp(wall),
                now,
            },
            peers: Default::default(),
            peers_changed: false,
            store: Default::default(),
            cache: Default::default(),
            requests: request::Requests::new(RandomState::new().hash_one(()) as u32),
            notices: Default::default(),
            strangers_paid: now,
            warnings_paid: now,
            unlogged_refusals: 0,
            outgoing: Vec::new(),
            counters: Counters::default(),
        })
    }

    /// Takes new settings, in which each network has kept its place and its pools' addresses.
    ///
    /// Sessions and the recovery time stamp stay. A session meets a changed application when it
    /// is next modified.
    pub fn reconfigure(&mut self, mut settings: Settings) -> Result<(), ApplicationTooLarge> {
        self.applications = applications(&settings)?;
        if settings.networks != self.settings.networks {
            self.store.index_addresses(&settings);
        }
        settings.recovery = self.settings.recovery;
        self.settings = settings;
        Ok(())
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn plane(&self) -> &P {
        &self.plane
    }

    /// The data path. Its sessions and watches are the node's to change.
    pub fn plane_mut(&mut self) -> &mut P {
        &mut self.plane
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// Takes the datagrams that are to be sent, in order.
    pub fn outgoing(&mut self) -> impl Iterator<Item = Datagram> {
        self.outgoing.drain(..)
    }

    /// When `tick` is next due. Every call that takes a time can change it.
    pub fn deadline(&self) -> Option<Instant> {
        let usage = self.store.earliest();
        let usage = usage.map(|(second, _)| self.clock.start + Duration::from_secs(second.into()));
        let heartbeat = self.peers.next_heartbeat(self.settings.heartbeat);
        [usage, heartbeat, self.requests.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Does a bounded share of what is due. If more is, the deadline stays in the past.
    pub fn tick(&mut self, now: Instant) {
        self.clock.advance(now);
        self.cache.trim(now);
        for _ in 0..TIMERS_PER_TICK {
            let due = self
                .store
                .earliest()
                .filter(|&(at, _)| at <= self.clock.second());
            if let Some((_, seid)) = due {
                self.review_usage(seid, false);
            }
            if !self.retransmit() && due.is_none() {
                break;
            }
        }
        self.send_heartbeats();
        self.work_off_backlogs();
    }

    /// Takes a datagram that `from` sent to our address `local`.
    pub fn receive(&mut self, from: SocketAddr, local: IpAddr, mut datagram: &[u8], now: Instant) {
        self.clock.advance(now);
        if !self.settings.allows(from.ip()) {
            self.counters.forbidden += 1;
            return;
        }
        loop {
            match Message::parse(datagram) {
                Ok((message, rest)) => {
                    self.dispatch(&Request {
                        from,
                        local,
                        message,
                    });
                    self.peers.heard(from, self.clock.now);
                    datagram = rest;
                }
                Err(error) => break self.malformed(from, local, error),
            }
            if datagram.is_empty() {
                break;
            }
        }
        self.work_off_backlogs();
    }

    fn work_off_backlogs(&mut self) {
        for peer in self.peers.with_backlog() {
            self.work_off_backlog(peer);
        }
    }

    fn malformed(&mut self, from: SocketAddr, local: IpAddr, error: HeaderError) {
        self.counters.malformed += 1;
        // Two nodes that answered each other's answers would never stop.
        match error {
            HeaderError::Version { kind, sequence } if kind != Kind::VERSION_NOT_SUPPORTED => {
                let reply = Builder::new(Kind::VERSION_NOT_SUPPORTED, None, sequence);
                self.reply_sparingly(from, local, reply.finish());
            }
            _ => {}
        }
    }

    fn dispatch(&mut self, request: &Request) {
        counters::count(&mut self.counters.received, request.message.kind.0);
        let handler: Handler<P> = match request.message.kind {
            Kind::HEARTBEAT_REQUEST => return self.heartbeat(request),
            Kind::HEARTBEAT_RESPONSE | Kind::SESSION_REPORT_RESPONSE => {
                return self.answered(request);
            }
            Kind::ASSOCIATION_SETUP_REQUEST => Self::set_up,
            Kind::ASSOCIATION_UPDATE_REQUEST => Self::update,
            Kind::ASSOCIATION_RELEASE_REQUEST => Self::release,
            Kind::PFD_MANAGEMENT_REQUEST => Self::manage_pfds,
            Kind::SESSION_ESTABLISHMENT_REQUEST => Self::establish,
            Kind::SESSION_MODIFICATION_REQUEST => Self::modify,
            Kind::SESSION_DELETION_REQUEST => Self::delete,
            Kind::SESSION_SET_DELETION_REQUEST => |_, _, _| {
                Err(Error::new(
                    Cause::NOT_SUPPORTED,
                    "sessions are not kept in sets",
                ))
            },
            _ => return self.counters.unexpected += 1,
        };
        self.serve(request, handler);
    }

    /// A handler writes to the response only once it is sure to succeed.
    fn serve(&mut self, request: &Request, handler: Handler<P>) {
        let &Request {
            from,
            local,
            message,
        } = request;
        let key = self.cache.key(from, message.bytes);
        if let Some(response) = self.cache.get(key, self.clock.now).map(<[u8]>::to_vec) {
            self.counters.duplicates += 1;
            return self.send(from, local, response);
        }
        let mut reply = self.start_response(request);
        let outcome = handler(self, request, &mut reply);
        if let Err(error) = &outcome {
            self.note_refusal(request, error);
            reply.refusal(error);
        }
        let response = reply.finish();
        if outcome.is_err() && !self.peers.knows(from) {
            return self.reply_sparingly(from, local, response);
        }
        // The same request should succeed once the association is there.
        if !outcome.is_err_and(|error| error.cause == Cause::NO_ASSOCIATION) {
            self.cache.insert(key, &response, self.clock.now);
        }
        self.send(from, local, response);
    }

    fn note_refusal(&mut self, &Request { from, message, .. }: &Request, error: &Error) {
        let seid = message.seid.filter(|&seid| seid != 0);
        let session = seid.map_or(String::new(), |seid| format!(" for session {seid}"));
        let refusal = format!("{} from {from}{session}: {error}", message.kind);
        if WARNING_RATE.allows(&mut self.warnings_paid, self.clock.now) {
            match std::mem::take(&mut self.unlogged_refusals) {
                0 => tracing::warn!("refused a PFCP {refusal}"),
                more => tracing::warn!("refused a PFCP {refusal} (and {more} more before it)"),
            }
        } else {
            self.unlogged_refusals += 1;
            tracing::debug!("refused a PFCP {refusal}");
        }
        counters::count(&mut self.counters.refused, error.cause.0);
        self.counters.last_refusal = Some(refusal);
    }

    /// The part of a response that is the same whatever the cause.
    fn start_response(&self, request: &Request) -> Builder {
        let Message { kind, sequence, .. } = request.message;
        let stated = || Some(request.message.ies().ok()?.get::<ie::FSeid>().ok()??.seid);
        let known = || Some(self.addressed(request).ok()?.2.smf_seid);
        let seid = match kind {
            Kind::SESSION_ESTABLISHMENT_REQUEST => stated(),
            Kind::SESSION_MODIFICATION_REQUEST => known().map(|known| stated().unwrap_or(known)),
            _ => known(),
        };
        let seid = kind.is_for_session().then_some(seid.unwrap_or(0));
        let mut reply = Builder::new(kind.response(), seid, sequence);
        if !matches!(
            kind,
            Kind::SESSION_MODIFICATION_REQUEST | Kind::SESSION_DELETION_REQUEST
        ) {
            reply.put(ie::NodeId::Address(self.settings.identity(request.local)));
        }
        if kind == Kind::ASSOCIATION_SETUP_REQUEST {
            reply.put(self.recovery);
        }
        reply
    }

    fn reply(&mut self, to: SocketAddr, from: IpAddr, bytes: Vec<u8>) {
        if self.peers.knows(to) {
            self.send(to, from, bytes);
        } else {
            self.reply_sparingly(to, from, bytes);
        }
    }

    /// The source of a stranger's datagram may be forged, to aim our replies at a third party.
    fn reply_sparingly(&mut self, to: SocketAddr, from: IpAddr, bytes: Vec<u8>) {
        if STRANGER_RATE.allows(&mut self.strangers_paid, self.clock.now) {
            self.send(to, from, bytes);
        } else {
            self.counters.rate_limited += 1;
        }
    }

    fn send(&mut self, to: SocketAddr, from: IpAddr, bytes: Vec<u8>) {
        counters::count(&mut self.counters.sent, bytes[1]);
        self.outgoing.push(Datagram { to, from, bytes });
    }
}
