//! What one process's plane leaves to the next.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use bytemuck::Pod;
use twinpath_datapath::{Array, Dataplane, Error, Result};

use super::{Plane, Settings};
use crate::n4::{Claim, Lasting, Seid, Unfit};

/// The arrays of a [`PinnedTables`], as the C names them.
pub const PINNED_ARRAYS: [&str; 11] = [
    "upf_index",
    "upf_rules",
    "upf_rule_rests",
    "upf_usage_rests",
    "upf_drops",
    "upf_filters",
    "upf_sessions",
    "upf_buckets",
    "upf_usages",
    "tp_punt_ring",
    "tp_punt_slots",
];

/// The sessions' tables, and the packets that are on their way to the slow path.
#[derive(Clone)]
pub struct PinnedTables {
    /// By the names in [`PINNED_ARRAYS`].
    pub arrays: BTreeMap<&'static str, Array>,
    /// Of the index's hash.
    pub seed: [u64; 2],
}

/// Where a plane's arrays come from: all from a predecessor, or none.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub dataplane: &'a Dataplane,
    pub pinned: Option<&'a PinnedTables>,
}

impl Source<'_> {
    /// For an array that the predecessor's release may not have had.
    pub fn array_or_new<T: Pod>(self, name: &str, len: usize) -> Result<Array> {
        let pinned = self.pinned.filter(|it| it.arrays.contains_key(name));
        Self { pinned, ..self }.array::<T>(name, len)
    }

    pub fn array<T: Pod>(self, name: &str, len: usize) -> Result<Array> {
        let Some(pinned) = self.pinned else {
            return Ok(self.dataplane.array::<T>(len)?.share());
        };
        let fits = |it: &&Array| (it.count(), it.bytes()) == (len, len * size_of::<T>());
        let found = pinned.arrays.get(name).filter(fits).cloned();
        found.ok_or_else(|| Error::System {
            what: format!("adopt the array {name}"),
            cause: io::Error::other("it is missing, or of another size"),
        })
    }
}

impl Plane {
    /// As [`Self::new`], on the tables of a plane whose process has ended, and which had the same
    /// `n3` and `max_sessions`. Change no session before [`Lasting::reclaim`].
    pub fn adopt(
        dataplane: &Dataplane,
        settings: &Settings,
        slow_worker: usize,
        pinned: &PinnedTables,
    ) -> Result<Self> {
        let pinned = Some(pinned);
        Self::of(Source { dataplane, pinned }, settings, Some(slow_worker))
    }

    /// What [`Self::adopt`] needs.
    pub fn pinned(&self) -> PinnedTables {
        let arrays = self.tables.arrays().into_iter().chain(self.punts.arrays());
        PinnedTables {
            arrays: arrays.collect(),
            seed: self.tables.index.seed,
        }
    }
}

impl Lasting for Plane {
    fn places(&self, seid: Seid) -> Vec<u32> {
        self.tables.places(seid)
    }

    fn reclaim(&mut self, sessions: &[Claim], smfs: &[IpAddr]) -> std::result::Result<(), Unfit> {
        self.set_smfs(smfs.iter().copied());
        self.tables.reclaim(&self.settings, sessions)
    }
}
