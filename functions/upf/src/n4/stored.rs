//! A node's state as records, from which a later process makes the same node.
//!
//! A record is the node's last sequence number, and entries. An entry replaces all that is known of
//! one thing, so a snapshot may be taken bit by bit between the records of changes. Usage is
//! in no record: it stays in the data path's counters, and a meter says how much is reported.

pub(super) mod codec;
mod v1;

use std::net::IpAddr;
use std::time::Instant;

use self::codec::{Stored, get};
use super::store::Session;
use super::{Node, Seid, UserPlane, cache};
use crate::rules::Rules;

/// Of the records that this release writes. It reads those of version 1 too.
pub const VERSION: u32 = 2;

/// Every SMF.
const PEERS: u8 = 1;
/// A [`SLOT`] of version 1.
const SLOT_V1: u8 = 2;
/// A response in the cache.
const RESPONSE: u8 = 3;
/// The responses to one sender have left the cache.
const FORGET: u8 = 4;
/// A session report that awaits its answer, or no longer does.
const REPORT: u8 = 5;
/// A slot with its generation, and its session if it has one.
const SLOT: u8 = 6;

/// Slots or responses in one record of a snapshot.
const STEP: usize = 256;

/// A data path whose tables can outlive the process.
pub trait Lasting: UserPlane {
    /// Where a session's counters and buckets are.
    fn places(&self, seid: Seid) -> Vec<u32>;

    /// In tables that an earlier process has left, makes these the only sessions, with these
    /// rules. Their packets pass and are counted throughout.
    fn reclaim(&mut self, sessions: &[Claim], smfs: &[IpAddr]) -> Result<(), Unfit>;
}

/// A session that a data path is to find again.
pub struct Claim<'a> {
    pub seid: Seid,
    /// As last answered for. The tables may have later ones.
    pub rules: &'a Rules,
    /// As [`Lasting::places`] gave them with those rules.
    pub places: &'a [u32],
}

/// Why records do not make a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    /// One cannot be read, or they contradict each other.
    #[error("the journal is damaged")]
    Damaged,
    /// They describe other tables.
    #[error("the journal does not match the tables")]
    Mismatch,
}

/// How far the writing of a node's whole state has got.
#[derive(Default)]
pub struct SnapshotCursor(Stage);

#[derive(Default)]
enum Stage {
    #[default]
    Peers,
    /// Those that expire after the first time, up to the second.
    Responses(Instant, Instant),
    Slots(usize),
    Done,
}

/// The things that have changed since the last record. Until it is started it notes none.
pub(super) struct Changed<T>(Option<Vec<T>>);

impl<T> Default for Changed<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: PartialEq> Changed<T> {
    pub fn note(&mut self, thing: T) {
        if let Some(things) = self.0.as_mut().filter(|it| it.last() != Some(&thing)) {
            things.push(thing);
        }
    }

    fn start(&mut self) {
        self.0 = Some(Vec::new());
    }

    fn take(&mut self) -> Vec<T> {
        self.0.as_mut().map(std::mem::take).unwrap_or_default()
    }
}

/// A slot's generation, and its session with that one's places.
type Slot = (u32, Option<(Box<Session>, Vec<u32>)>);

impl<P: Lasting> Node<P> {
    /// Has a new node take up where `records` end; without any, from nothing. From then on it
    /// has [`changes`](Self::changes).
    ///
    /// It must have been made with the times and the recovery time stamp of the node that wrote
    /// them, and `secret` must be that one's too. After an error, drop it with its data path.
    pub fn resume(
        &mut self,
        secret: [u64; 2],
        records: impl IntoIterator<Item = impl AsRef<[u8]>>,
        now: Instant,
    ) -> Result<(), Unfit> {
        self.clock.advance(now);
        self.cache.secret = secret;
        let (mut slots, mut any) = (Vec::new(), false);
        for record in records {
            let read = self.replay(&mut record.as_ref(), &mut slots);
            read.ok_or(Unfit::Damaged)?;
            any = true;
        }
        if any {
            self.restore(slots)?;
        }
        self.store.changed.start();
        self.cache.changed.start();
        self.requests.changed.start();
        self.requests.recorded = self.requests.sequence;
        self.work_off_backlogs();
        Ok(())
    }

    fn replay(&mut self, input: &mut &[u8], slots: &mut Vec<Slot>) -> Option<()> {
        self.requests.sequence = get(input)?;
        while let Some(kind) = u8::get(input) {
            match kind {
                PEERS => self.peers.replay(input, self.clock.now)?,
                SLOT | SLOT_V1 => {
                    let slot = u32::get(input).filter(|&it| it < self.settings.max_sessions)?;
                    slots.resize_with(slots.len().max(slot as usize + 1), Slot::default);
                    slots[slot as usize] = match kind {
                        SLOT => get(input)?,
                        _ => {
                            let (generation, old): (_, Option<(v1::Old<Session>, _)>) = get(input)?;
                            (generation, old.map(|(it, places)| (Box::new(it.0), places)))
                        }
                    };
                }
                RESPONSE => self.cache.replay(input, &self.clock)?,
                FORGET => self.cache.forget_sender(get(input)?),
                REPORT => self.requests.replay(input)?,
                _ => return None,
            }
        }
        Some(())
    }

    fn restore(&mut self, slots: Vec<Slot>) -> Result<(), Unfit> {
        self.cache.sort();
        let mut all_places = Vec::new();
        for (generation, content) in slots {
            let (session, places) = content.unzip();
            if let Some(peer) = session.as_ref().and_then(|session| session.peer) {
                self.peers.get_mut(peer).ok_or(Unfit::Damaged)?.sessions += 1;
            }
            self.store.append(generation, session, &self.settings);
            all_places.extend(places);
        }
        self.inherit_reports()?;
        let claims = self.store.iter().zip(&all_places);
        let claims = claims.map(|((seid, session), places)| Claim {
            seid,
            rules: &session.rules,
            places,
        });
        let claims: Vec<_> = claims.collect();
        let smfs: Vec<_> = self.peers().map(|peer| peer.address.ip()).collect();
        self.plane.reclaim(&claims, &smfs)?;
        // Whatever has fallen due meanwhile joins the backlogs.
        let seids: Vec<_> = claims.iter().map(|claim| claim.seid).collect();
        for seid in seids {
            self.review_usage(seid, false);
        }
        Ok(())
    }

    /// Appends a record of what has changed since the last, if anything has. Store it before
    /// sending what is [`outgoing`](Self::outgoing).
    pub fn changes(&mut self, out: &mut Vec<u8>) -> bool {
        let start = out.len();
        self.requests.sequence.put(out);
        let bare = out.len();
        if std::mem::take(&mut self.peers_changed) {
            self.put_peers(out);
        }
        let mut slots = self.store.changed.take();
        slots.sort_unstable();
        slots.dedup();
        for slot in slots {
            self.put_slot(slot as usize, out);
        }
        for change in self.cache.changed.take() {
            match change {
                cache::Change::Insert(entry) => self.put_response(&entry, out),
                cache::Change::Forget(sender) => (FORGET, sender).put(out),
            }
        }
        for sequence in self.requests.changed.take() {
            self.put_report(sequence, out);
        }
        let recorded = std::mem::replace(&mut self.requests.recorded, self.requests.sequence);
        if out.len() == bare && recorded == self.requests.sequence {
            out.truncate(start);
        }
        out.len() > start
    }

    /// Appends the next record of a snapshot, or returns false after the last. With the changes
    /// since its first, in their order, they replace all earlier records.
    pub fn snapshot(&self, SnapshotCursor(stage): &mut SnapshotCursor, out: &mut Vec<u8>) -> bool {
        if matches!(stage, Stage::Done) {
            return false;
        }
        self.requests.sequence.put(out);
        *stage = match *stage {
            Stage::Peers => {
                self.put_peers(out);
                for sequence in self.requests.sequences() {
                    self.put_report(sequence, out);
                }
                Stage::Responses(self.clock.now, self.clock.now + cache::LIFETIME)
            }
            Stage::Responses(after, until) => {
                let mut next = Stage::Slots(0);
                for entry in self.cache.expiring(after, until, STEP) {
                    self.put_response(entry, out);
                    next = Stage::Responses(entry.expires, until);
                }
                next
            }
            Stage::Slots(first) if first < self.store.slot_count() => {
                for slot in (first..self.store.slot_count()).take(STEP) {
                    self.put_slot(slot, out);
                }
                Stage::Slots(first + STEP)
            }
            _ => Stage::Done,
        };
        true
    }

    fn put_peers(&self, out: &mut Vec<u8>) {
        PEERS.put(out);
        self.peers.put(out);
    }

    fn put_slot(&self, slot: usize, out: &mut Vec<u8>) {
        let seid = self.store.seid(slot as u32);
        let session = self.store.get(seid);
        ((SLOT, slot), (seid.0 >> 32, session.is_some())).put(out);
        if let Some(session) = session {
            session.put(out);
            self.plane.places(seid).put(out);
        }
    }

    fn put_response(&self, entry: &cache::Entry, out: &mut Vec<u8>) {
        if let Some(response) = self.cache.response(entry) {
            RESPONSE.put(out);
            entry.put(response, &self.clock, out);
        }
    }

    fn put_report(&self, sequence: u32, out: &mut Vec<u8>) {
        REPORT.put(out);
        self.requests.put(sequence, out);
    }
}
