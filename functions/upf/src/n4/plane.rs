//! What PFCP needs of a data path, and hears from it.

use std::fmt;

use serde::Serialize;

use crate::rules::{Rules, Tunnel};

/// Our name for a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Seid(pub u64);

impl Seid {
    /// A number below the limit on sessions that no other live session has, to index arrays by.
    /// A later session may get the same slot, but not the same SEID.
    pub fn slot(self) -> usize {
        (self.0 as u32).wrapping_sub(1) as usize
    }
}

impl fmt::Display for Seid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A data path. It answers with [`Event`]s.
pub trait UserPlane {
    /// Adds a session or replaces its rules, whole or not at all.
    ///
    /// Counters, watches and buckets carry over by URR and QER id. A new URR starts from zero,
    /// unwatched. Buffered packets whose FAR now forwards leave in order, ahead of newer ones.
    fn install(&mut self, seid: Seid, rules: &Rules, buffered: Buffered)
    -> Result<(), NoResources>;

    /// Ends a session, and discards what it has buffered.
    fn remove(&mut self, seid: Seid);

    /// All that a URR has counted since it was first installed.
    ///
    /// A URR that `install` or `remove` took away has stopped counting, and stays readable until
    /// `settle`, so that its last report is exact.
    fn usage(&mut self, seid: Seid, urr: u32) -> Usage;

    /// What QERs have dropped of the packets of a URR with [`before_qos`](crate::rules::Urr).
    /// [`usage`](Self::usage) does not have that. It is readable for as long.
    fn dropped(&mut self, seid: Seid, urr: u32) -> Usage;

    /// Replaces the watch on a URR.
    fn watch(&mut self, seid: Seid, urr: u32, watch: Watch);

    /// Follows each `remove` and each `install` that succeeded, before the next of either: what
    /// they took away will not be read again.
    fn settle(&mut self, seid: Seid);

    /// Sends an end marker into a tunnel that `install` has just led the traffic away from.
    /// With a QFI, it has a downlink container.
    fn end_marker(&mut self, tunnel: Tunnel, qfi: Option<u8>);
}

/// The data path has no room for the rules, and has changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the data path's tables are full")]
pub struct NoResources;

/// What becomes of a session's buffered packets when its rules change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffered {
    /// They meet the new rules.
    Keep,
    /// They are dropped first.
    Discard,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Count {
    /// Of the inner IP packets.
    pub bytes: u64,
    pub packets: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Usage {
    /// Through PDRs whose source is the access side.
    pub uplink: Count,
    /// Through the other PDRs.
    pub downlink: Count,
}

impl Usage {
    pub fn plus(self, other: Self) -> Self {
        let sum = |one: Count, other: Count| Count {
            bytes: one.bytes.saturating_add(other.bytes),
            packets: one.packets.saturating_add(other.packets),
        };
        Self {
            uplink: sum(self.uplink, other.uplink),
            downlink: sum(self.downlink, other.downlink),
        }
    }
}

/// Byte counts to compare with a [`Usage`]. One that is `u64::MAX` is never reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marks {
    /// For the sum of both directions.
    pub total: u64,
    pub uplink: u64,
    pub downlink: u64,
}

impl Marks {
    /// No mark at all.
    pub const NEVER: Self = Self {
        total: u64::MAX,
        uplink: u64::MAX,
        downlink: u64::MAX,
    };

    /// Whether any count is at its mark or beyond.
    pub fn reached(&self, usage: &Usage) -> bool {
        let (uplink, downlink) = (usage.uplink.bytes, usage.downlink.bytes);
        uplink >= self.uplink
            || downlink >= self.downlink
            || uplink.saturating_add(downlink) >= self.total
    }
}

/// When a URR needs attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watch {
    /// Once these are reached, even if they already are, the data path raises [`Event::Usage`]
    /// no later than at the URR's next packet. Once for each call of `watch` is enough.
    pub report: Marks,
    /// While these are reached, the packets of every PDR that names the URR are dropped, and no
    /// URR counts them. A total of 0 stops traffic outright.
    pub stop: Marks,
}

impl Watch {
    /// How a URR starts.
    pub const NONE: Self = Self {
        report: Marks::NEVER,
        stop: Marks::NEVER,
    };
}

/// News from the data path. An event that is late, repeated or needless does no harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A FAR with `notify` buffered a packet. Due for each flow's first after each `install`, and
    /// every few seconds while more come.
    DownlinkData {
        seid: Seid,
        /// The id of the PDR that matched.
        pdr: u16,
        /// The packet's QoS flow.
        qfi: Option<u8>,
    },
    /// A URR of the session reached [`Watch::report`].
    Usage(Seid),
    /// A GTP-U peer says that it does not know this tunnel.
    ErrorIndication(Tunnel),
}
