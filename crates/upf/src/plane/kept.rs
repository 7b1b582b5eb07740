//! What one process's plane leaves to the next.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use bytemuck::Pod;
use twinpath_datapath::{Array, Dataplane, Error, Result};

use super::{Plane, Settings};
use crate::n4::{Claim, Lasting, Seid, Unfit};

/// The arrays of a [`Kept`], as the C names them.
pub const KEPT_ARRAYS: [&str; 10] = [
    "upf_index",
    "upf_rules",
    "upf_rule_rests",
    "upf_usage_rests",
    "upf_filters",
    "upf_sessions",
    "upf_buckets",
    "upf_usages",
    "tp_punt_ring",
    "tp_punt_slots",
];

/// The sessions' tables, and the packets that are on their way to the slow path.
#[derive(Clone)]
pub struct Kept {
    /// By the names in [`KEPT_ARRAYS`].
    pub arrays: BTreeMap<&'static str, Array>,
    /// Of the index's hash.
    pub seed: [u64; 2],
}

/// Where a plane's arrays come from: all from a predecessor, or none.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub dataplane: &'a Dataplane,
    pub kept: Option<&'a Kept>,
}

impl Source<'_> {
    pub fn array<T: Pod>(self, name: &str, len: usize) -> Result<Array> {
        let Some(kept) = self.kept else {
            return Ok(self.dataplane.array::<T>(len)?.share());
        };
        let fits = |it: &&Array| (it.count(), it.bytes()) == (len, len * size_of::<T>());
        let found = kept.arrays.get(name).filter(fits).cloned();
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
        kept: &Kept,
    ) -> Result<Self> {
        let kept = Some(kept);
        Self::of(Source { dataplane, kept }, settings, Some(slow_worker))
    }

    /// What [`Self::adopt`] needs.
    pub fn kept(&self) -> Kept {
        let arrays = self.tables.arrays().into_iter().chain(self.punts.arrays());
        Kept {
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
