//! Our own requests: where they go (4.2.2, 4.3.2), their pace, and their retransmission (6.4).
//!
//! A usage report is never given up. Its bytes are in no other, and the SMF may have had it, so it
//! is sent again unchanged until it is answered.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use twinpath_pfcp::ie::ReportType;
use twinpath_pfcp::{Builder, Cause, Message, MessageType, PORT};

use super::peer::PeerId;
use super::stored::Changed;
use super::stored::codec::{Stored, get, stored};
use super::{Node, Request, Seid, Unfit, UserPlane};

const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_SENDS: u8 = 4;

struct Pending {
    peer: PeerId,
    /// `None` for a heartbeat.
    session: Option<Seid>,
    bytes: Vec<u8>,
    /// The session's [`smf_address`](super::store::Session::smf_address), which it may outlive.
    smf_address: Option<IpAddr>,
    /// Orders requests by age, as sequence numbers wrap.
    serial: u64,
    sends: u8,
    /// When its answer is overdue. `None` while it is held for its turn.
    due: Option<Instant>,
}

stored! {
    Pending { peer, session, bytes; smf_address: None, serial: 0, sends: 0, due: None }
}

impl Pending {
    fn has_usage(&self) -> bool {
        let kind = || {
            let (message, _) = Message::parse(&self.bytes).ok()?;
            message.ies().ok()?.get::<ReportType>().ok()?
        };
        kind().is_some_and(|kind| kind.has(ReportType::USAR))
    }
}

#[derive(Default)]
pub(super) struct Requests {
    /// The last that was used, and the last that is in a record.
    pub sequence: u32,
    pub recorded: u32,
    /// Those of the requests that have come or gone.
    pub changed: Changed<u32>,
    pending: HashMap<u32, Pending>,
    /// The serial and the sequence number of each report.
    by_session: BTreeSet<(Seid, u64, u32)>,
    serial: u64,
    /// Sequence numbers, answered or not. All wait equally long, so this is in order.
    timeouts: VecDeque<(Instant, u32)>,
}

impl Requests {
    /// An SMF may still hold its answers to the process before us, which numbered from elsewhere.
    pub fn new(sequence: u32) -> Self {
        Self {
            sequence,
            ..Self::default()
        }
    }

    /// Begins the message for the next call of [`Node::request`] or [`Node::hold_request`].
    pub fn start(&mut self, kind: MessageType, seid: Option<u64>) -> Builder {
        Builder::new(kind, seid, self.next_sequence())
    }

    fn next_sequence(&mut self) -> u32 {
        loop {
            self.sequence = self.sequence.wrapping_add(1) & 0xff_ffff;
            if !self.pending.contains_key(&self.sequence) {
                return self.sequence;
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timeouts.front().map(|&(at, _)| at)
    }

    /// Those of the requests that await an answer.
    pub fn sequences(&self) -> impl Iterator<Item = u32> {
        self.pending.keys().copied()
    }

    /// A heartbeat is not worth repeating, and is written as if it were answered.
    pub fn put(&self, sequence: u32, out: &mut Vec<u8>) {
        let report = self
            .pending
            .get(&sequence)
            .filter(|it| it.session.is_some());
        (sequence, report.is_some()).put(out);
        report.inspect(|report| report.put(out));
    }

    pub fn replay(&mut self, input: &mut &[u8]) -> Option<()> {
        match get(input)? {
            (sequence, Some(report)) => self.pending.insert(sequence, report),
            (sequence, None) => self.pending.remove(&sequence),
        };
        Some(())
    }
}

impl<P: UserPlane> Node<P> {
    /// Sends a request at once, and gives its sequence number.
    pub(super) fn request(&mut self, peer: PeerId, session: Option<Seid>, message: Builder) -> u32 {
        let smf_address = session.and_then(|seid| self.smf_address(seid));
        let sequence = self.hold_request(peer, session, smf_address, message);
        self.transmit(sequence);
        sequence
    }

    /// Has a request sent when its peer's window is open, and gives its sequence number.
    pub(super) fn hold_request(
        &mut self,
        peer: PeerId,
        session: Option<Seid>,
        smf_address: Option<IpAddr>,
        message: Builder,
    ) -> u32 {
        let pending = Pending {
            peer,
            session,
            bytes: message.finish(),
            smf_address,
            serial: 0,
            sends: 0,
            due: None,
        };
        self.add_request(self.requests.sequence, pending);
        self.requests.sequence
    }

    fn add_request(&mut self, sequence: u32, mut pending: Pending) {
        let requests = &mut self.requests;
        requests.serial += 1;
        (pending.serial, pending.due) = (requests.serial, None);
        let held = &mut self.peers[pending.peer].held;
        held.insert((pending.serial, sequence));
        let key = pending.session.map(|seid| (seid, pending.serial, sequence));
        requests.by_session.extend(key);
        requests.changed.note(sequence);
        requests.pending.insert(sequence, pending);
    }

    fn remove_request(&mut self, sequence: u32) -> Option<Pending> {
        let pending = self.requests.pending.remove(&sequence)?;
        self.requests.changed.note(sequence);
        let peer = &mut self.peers[pending.peer];
        match pending.due {
            Some(_) => peer.in_flight -= usize::from(pending.session.is_some()),
            None => _ = peer.held.remove(&(pending.serial, sequence)),
        }
        if let Some(seid) = pending.session {
            (self.requests.by_session).remove(&(seid, pending.serial, sequence));
        }
        Some(pending)
    }

    pub(super) fn cancel_requests(&mut self, peer: PeerId) {
        let own = (self.requests.pending.iter()).filter(|(_, it)| it.peer == peer);
        for sequence in Vec::from_iter(own.map(|(&sequence, _)| sequence)) {
            self.remove_request(sequence);
        }
    }

    /// Holds those that an earlier process has left unanswered, oldest first.
    pub(super) fn inherit_reports(&mut self) -> Result<(), Unfit> {
        let (last, mut reports) = (
            self.requests.sequence,
            Vec::from_iter(self.requests.pending.drain()),
        );
        reports.sort_by_key(|(sequence, _)| sequence.wrapping_sub(last + 1) & 0xff_ffff);
        for (sequence, mut report) in reports {
            self.peers.get_mut(report.peer).ok_or(Unfit::Damaged)?;
            report.smf_address = report.session.and_then(|seid| self.smf_address(seid));
            self.add_request(sequence, report);
        }
        Ok(())
    }

    /// For before a deletion is answered. After that the SMF has no session to add the usage to.
    pub(super) fn repeat_usage(&mut self, seid: Seid) {
        let own = (self.requests.by_session).range((seid, 0, 0)..=(seid, u64::MAX, 0));
        for sequence in Vec::from_iter(own.map(|&(.., sequence)| sequence)) {
            if self.requests.pending[&sequence].has_usage() {
                self.transmit(sequence);
            }
        }
    }

    fn smf_address(&self, seid: Seid) -> Option<IpAddr> {
        self.store.get(seid)?.smf_address.as_deref().copied()
    }

    /// Where the specification has a request go, unless that is known to be another node.
    fn proper_destination(&self, pending: &Pending) -> SocketAddr {
        let source = self.peers[pending.peer].address;
        let mut proper = source;
        proper.set_ip(pending.smf_address.unwrap_or(source.ip()));
        proper.set_port(PORT);
        let is_another = proper != source
            && (self.settings.n4.contains(&proper.ip())
                || self.peers.find(|it| it.address == proper).is_some());
        if is_another { source } else { proper }
    }

    /// Starts the wait for an answer.
    fn await_answer(&mut self, sequence: u32) -> Option<&mut Pending> {
        let pending = self.requests.pending.get_mut(&sequence)?;
        let due = self.clock.now + TIMEOUT;
        if pending.due.replace(due).is_none() {
            let peer = &mut self.peers[pending.peer];
            peer.held.remove(&(pending.serial, sequence));
            peer.in_flight += usize::from(pending.session.is_some());
        }
        self.requests.timeouts.push_back((due, sequence));
        Some(pending)
    }

    /// An SMF behind a NAT, or on another port, is only where its association came from. So the
    /// sends take turns, and begin with where it last answered.
    pub(super) fn transmit(&mut self, sequence: u32) {
        let Some(pending) = self.await_answer(sequence) else {
            return;
        };
        pending.sends += 1;
        let pending = &self.requests.pending[&sequence];
        let peer = &self.peers[pending.peer];
        let to = match (pending.sends % 2 == 1) == peer.answers_at_source {
            true => peer.address,
            false => self.proper_destination(pending),
        };
        self.send(to, peer.local, pending.bytes.clone());
    }

    /// Deals with the oldest timeout, and says whether it was due.
    pub(super) fn retransmit(&mut self) -> bool {
        let oldest = self.requests.timeouts.front();
        let Some(&(at, sequence)) = oldest.filter(|(at, _)| *at <= self.clock.now) else {
            return false;
        };
        self.requests.timeouts.pop_front();
        let pending = self.requests.pending.get_mut(&sequence);
        let Some(pending) = pending.filter(|it| it.due == Some(at)) else {
            return true;
        };
        if pending.sends < MAX_SENDS {
            self.counters.retransmissions += 1;
            self.transmit(sequence);
            return true;
        }
        self.counters.unanswered += 1;
        let peer = &mut self.peers[pending.peer];
        peer.fell_silent(self.clock.now - TIMEOUT * MAX_SENDS.into());
        if pending.has_usage() {
            (pending.sends, pending.due) = (0, None);
            peer.in_flight -= 1;
            peer.held.insert((pending.serial, sequence));
        } else if let Some(seid) = self.remove_request(sequence).and_then(|it| it.session) {
            self.notice_unanswered(seid, sequence);
        }
        true
    }

    pub(super) fn answered(&mut self, response: &Request) {
        if self.take_answer(response).is_none() {
            self.counters.unexpected += 1;
        }
    }

    fn take_answer(&mut self, &Request { from, message, .. }: &Request) -> Option<()> {
        let (pending, ies) = (
            self.requests.pending.get(&message.sequence)?,
            message.ies().ok()?,
        );
        let (id, proper) = (pending.peer, self.proper_destination(pending));
        let is_report = message.kind == MessageType::SESSION_REPORT_RESPONSE;
        let peer = &mut self.peers[id];
        if pending.session.is_some() != is_report || !(peer.is_at(from) || from == proper) {
            return None;
        }
        // Another node may have that socket. It shows by its stamp, or by knowing no such session.
        let cause = ies.require().ok();
        let is_doubtful = match is_report {
            true => cause != Some(Cause::ACCEPTED) && pending.sends == 1,
            false => ies.require() != Ok(peer.recovery),
        };
        if from != peer.address && is_doubtful {
            return None;
        }
        peer.hear(self.clock.now);
        if proper != peer.address {
            peer.answers_at_source = from == peer.address;
        }
        let pending = self.remove_request(message.sequence)?;
        match pending.session {
            Some(_) if cause == Some(Cause::CONGESTION) && pending.has_usage() => {
                self.try_later(pending);
            }
            Some(seid) => self.report_answered(seid, message.sequence, ies),
            None => self.compare_recovery(id, ies),
        }
        Some(())
    }

    /// For a report that the SMF has not read. Under its old number it would get the old answer.
    /// It keeps its place in the window meanwhile.
    fn try_later(&mut self, mut report: Pending) {
        let sequence = self.requests.next_sequence();
        twinpath_pfcp::renumber(&mut report.bytes, sequence);
        report.sends = 0;
        self.add_request(sequence, report);
        self.await_answer(sequence);
    }
}
