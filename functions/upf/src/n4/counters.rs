//! What a node has seen and done.

use std::collections::BTreeMap;

use serde::Serialize;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counters {
    /// Messages with a sound header, by the number of their type.
    pub received: BTreeMap<u8, u64>,
    /// Messages sent, repeats included, by the number of their type.
    pub sent: BTreeMap<u8, u64>,
    /// Requests refused, by the number of the cause.
    pub refused: BTreeMap<u8, u64>,
    /// The latest of them, in words.
    pub last_refusal: Option<String>,
    /// Datagrams from addresses that may not speak PFCP.
    pub forbidden: u64,
    /// Datagrams with a bad header or of another version.
    pub malformed: u64,
    /// Messages of a type that a UPF does not take, and responses to nothing.
    pub unexpected: u64,
    /// Requests that were answered from the cache.
    pub duplicates: u64,
    /// Replies to strangers that were held back.
    pub rate_limited: u64,
    /// Requests of ours that were sent again.
    pub retransmissions: u64,
    /// Times that a request of ours went unanswered after four sends.
    pub unanswered: u64,
    /// Session reports that the SMF refused.
    pub reports_refused: u64,
    /// Last usage reports that were not sent, mostly as their SEID had gone to another session.
    pub reports_withheld: u64,
    /// Sessions that ended because their SMF gave their address or TEID to another.
    pub sessions_replaced: u64,
    /// Times that an SMF was seen to have restarted.
    pub peer_restarts: u64,
}

pub(super) fn count(totals: &mut BTreeMap<u8, u64>, number: u8) {
    *totals.entry(number).or_default() += 1;
}
