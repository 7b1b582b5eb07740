//! The packets that wait for their FAR to change.

use std::collections::{HashMap, VecDeque};

use super::runner::SlowRequest;
use crate::n4::{Count, Seid};

/// What a packet is charged beyond its bytes, so that small ones too stay within the bound.
const OVERHEAD: usize = 64;

pub(super) struct Waiting {
    pub request: SlowRequest,
    pub since_ns: u64,
}

#[derive(Default)]
pub(super) struct Buffers {
    sessions: HashMap<Seid, VecDeque<Waiting>>,
    pub total: Count,
}

fn count<'a>(packets: impl Iterator<Item = &'a Waiting>) -> Count {
    packets.fold(Count::default(), |sum, waiting| Count {
        bytes: sum.bytes + waiting.request.packet.len() as u64,
        packets: sum.packets + 1,
    })
}

impl Buffers {
    pub fn len(&self, seid: Seid) -> usize {
        self.sessions.get(&seid).map_or(0, VecDeque::len)
    }

    pub fn count(&self, seid: Seid) -> Count {
        count(self.sessions.get(&seid).into_iter().flatten())
    }

    /// False if that would take more than `limit` bytes in all.
    pub fn push(&mut self, seid: Seid, waiting: Waiting, limit: usize) -> bool {
        let bytes = self.total.bytes + waiting.request.packet.len() as u64;
        let packets = self.total.packets + 1;
        if bytes + packets * OVERHEAD as u64 > limit as u64 {
            return false;
        }
        self.total = Count { bytes, packets };
        self.sessions.entry(seid).or_default().push_back(waiting);
        true
    }

    fn deduct(&mut self, gone: Count) {
        self.total.bytes -= gone.bytes;
        self.total.packets -= gone.packets;
    }

    /// All of a session's, oldest first.
    pub fn take(&mut self, seid: Seid) -> VecDeque<Waiting> {
        let packets = self.sessions.remove(&seid).unwrap_or_default();
        self.deduct(count(packets.iter()));
        packets
    }

    /// Drops those from before `since_ns`. Gives their number, and calls back for their sessions.
    pub fn expire(&mut self, since_ns: u64, mut shrunk: impl FnMut(Seid)) -> u64 {
        let mut gone = Count::default();
        self.sessions.retain(|&seid, packets| {
            let old = count(
                packets
                    .iter()
                    .take_while(|waiting| waiting.since_ns < since_ns),
            );
            if old.packets > 0 {
                packets.drain(..old.packets as usize);
                gone.bytes += old.bytes;
                gone.packets += old.packets;
                shrunk(seid);
            }
            !packets.is_empty()
        });
        self.deduct(gone);
        gone.packets
    }
}
