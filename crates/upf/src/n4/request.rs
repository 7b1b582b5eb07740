//! Our own requests, and their retransmission (6.4).

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use twinpath_pfcp::{Builder, MessageType};

use super::kept::Changed;
use super::kept::codec::{Stored, get, stored};
use super::peer::PeerId;
use super::{Node, Request, Seid, UserPlane};

const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_SENDS: u8 = 4;
/// With more than this unanswered, a request is sent once and not kept.
const MAX_PENDING: usize = 1 << 16;

struct Pending {
    peer: PeerId,
    /// `None` for a heartbeat.
    session: Option<Seid>,
    bytes: Vec<u8>,
    sends: u8,
}

stored! {
    Pending { peer, session, bytes; sends: 0 }
}

#[derive(Default)]
pub(super) struct Requests {
    /// The last that was used, and the last that is in a record.
    pub sequence: u32,
    pub recorded: u32,
    /// Those of the requests that have come or gone.
    pub changed: Changed<u32>,
    pending: HashMap<u32, Pending>,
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

    /// Begins the message for the next call of [`Node::request`].
    pub fn start(&mut self, kind: MessageType, seid: Option<u64>) -> Builder {
        self.sequence = self.sequence.wrapping_add(1) & 0xff_ffff;
        Builder::new(kind, seid, self.sequence)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timeouts.front().map(|&(at, _)| at)
    }

    pub fn cancel(&mut self, peer: PeerId) {
        self.pending.retain(|&sequence, pending| {
            if pending.peer == peer {
                self.changed.note(sequence);
            }
            pending.peer != peer
        });
    }

    /// Those of the requests that await an answer.
    pub fn sequences(&self) -> impl Iterator<Item = u32> {
        self.pending.keys().copied()
    }

    /// The peer of each.
    pub fn awaited(&self) -> impl Iterator<Item = PeerId> {
        self.pending.values().map(|pending| pending.peer)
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
    pub(super) fn request(&mut self, peer: PeerId, session: Option<Seid>, message: Builder) {
        self.peers[peer].outstanding += 1;
        self.requests.changed.note(self.requests.sequence);
        let bytes = message.finish();
        self.transmit(
            self.requests.sequence,
            Pending {
                peer,
                session,
                bytes,
                sends: 0,
            },
        );
    }

    /// Sends those that an earlier process has left unanswered, oldest first.
    pub(super) fn repeat_reports(&mut self) {
        let (last, mut reports) = (
            self.requests.sequence,
            Vec::from_iter(self.requests.pending.drain()),
        );
        reports.sort_by_key(|(sequence, _)| sequence.wrapping_sub(last + 1) & 0xff_ffff);
        for (sequence, report) in reports {
            self.transmit(sequence, report);
        }
    }

    fn transmit(&mut self, sequence: u32, mut pending: Pending) {
        let peer = &mut self.peers[pending.peer];
        let (to, from, bytes) = (peer.address, peer.local, pending.bytes.clone());
        pending.sends += 1;
        if self.requests.pending.len() < MAX_PENDING {
            self.requests.pending.insert(sequence, pending);
            self.requests
                .timeouts
                .push_back((self.clock.now + TIMEOUT, sequence));
        } else {
            peer.outstanding -= 1;
        }
        self.send(to, from, bytes);
    }

    /// Deals with the oldest timeout, and says whether it was due.
    pub(super) fn retransmit(&mut self) -> bool {
        let oldest = self.requests.timeouts.front();
        let Some(&(_, sequence)) = oldest.filter(|(at, _)| *at <= self.clock.now) else {
            return false;
        };
        self.requests.timeouts.pop_front();
        match self.requests.pending.remove(&sequence) {
            Some(pending) if pending.sends < MAX_SENDS => {
                self.counters.retransmissions += 1;
                self.transmit(sequence, pending);
            }
            Some(pending) => {
                self.counters.unanswered += 1;
                self.requests.changed.note(sequence);
                self.peers[pending.peer].outstanding -= 1;
                self.peers[pending.peer].fell_silent(self.clock.now - TIMEOUT * MAX_SENDS.into());
            }
            None => {}
        }
        true
    }

    pub(super) fn answered(&mut self, response: &Request) {
        let sequence = response.message.sequence;
        let is_report = response.message.kind == MessageType::SESSION_REPORT_RESPONSE;
        let pending = self.requests.pending.get(&sequence).filter(|pending| {
            self.peers[pending.peer].is_at(response.from) && pending.session.is_some() == is_report
        });
        let (Some(&Pending { peer, session, .. }), Ok(ies)) = (pending, response.message.ies())
        else {
            self.counters.unexpected += 1;
            return;
        };
        self.requests.pending.remove(&sequence);
        self.requests.changed.note(sequence);
        self.peers[peer].outstanding -= 1;
        match session {
            Some(seid) => self.report_answered(seid, ies),
            None => self.compare_recovery(peer, ies),
        }
    }
}
