//! PFCP from one process to the next.
//!
//! The tables, with all usage, are pinned. What only the node knows is in a journal, written before
//! any datagram leaves. A pinned word counts its records: writing that cannot fail, so a successor
//! can always tell whether the journal is whole.

use std::net::IpAddr;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};
use twinpath_datapath::{Array, Dataplane, PinnedState, now_ns};
use twinpath_host::store::{Format, Journal, Records, Store};

use super::{Node, Sides, settings, statics};
use crate::config;
use crate::n4::{self, SnapshotCursor};
use crate::plane::{PINNED_ARRAYS, PinnedTables, Plane};

/// A record is [`Origin::token`] and the count of changes, in 8 bytes each, and the node's record.
const JOURNAL: Format = Format {
    file: "pfcp-sessions",
    version: n4::VERSION,
};
const HEAD: usize = 16;
const ORIGIN: &str = "upf/origin";
const CHANGES: &str = "upf/changes";
/// A larger buffer is given back after use.
const USUAL_BYTES: usize = 1 << 20;

/// What all processes that are one UPF to an SMF have in common.
#[derive(Clone, Serialize, Deserialize)]
struct Origin {
    /// Of the journal.
    version: u32,
    /// Tells its records from those of any other.
    token: u64,
    recovery: SystemTime,
    /// The first start, by the time of day and by the packets' clock.
    started: SystemTime,
    started_ns: u64,
    secret: [u64; 2],
    seed: [u64; 2],
    frame: Frame,
}

/// The settings that sessions and tables depend on.
#[derive(Clone, Serialize, Deserialize)]
struct Frame {
    n3: Vec<IpAddr>,
    n4: Vec<IpAddr>,
    max_sessions: u32,
    networks: Vec<String>,
}

impl Frame {
    fn of(upf: &config::Upf) -> Self {
        Self {
            n3: upf.n3.clone(),
            n4: upf.n4.clone(),
            max_sessions: upf.max_sessions,
            networks: upf.networks.iter().map(|it| it.name.clone()).collect(),
        }
    }

    fn admit(&self, new: &Self) -> Result<()> {
        ensure!(self.n3 == new.n3, "`n3` has changed");
        ensure!(self.n4 == new.n4, "`n4` has changed");
        ensure!(
            self.max_sessions == new.max_sessions,
            "`max_sessions` has changed"
        );
        ensure!(
            new.networks.starts_with(&self.networks),
            "a network has been removed, renamed or moved"
        );
        Ok(())
    }
}

/// Writes the journal.
pub(super) struct Keeper {
    origin: Origin,
    journal: Journal,
    /// One word: the records of changes that there have been, written or not.
    changes: Array,
    /// The file may still be that of a predecessor whose sessions are not restored.
    is_new: bool,
    /// The file may still be of an earlier version, and so take no record.
    is_outdated: bool,
    snapshot: SnapshotCursor,
    record: Vec<u8>,
}

/// Removes the journal of an instance whose sessions have ended.
pub(crate) fn forget(store: &Store) {
    store.journal(JOURNAL, None).clear();
}

/// What a node is made from.
pub(super) struct Start<'a> {
    pub dataplane: &'a Dataplane,
    pub store: &'a Store,
    pub settings: &'a config::Upf,
    pub sides: &'a Sides,
    pub cpu_slot: usize,
}

impl Start<'_> {
    /// The predecessor's node if all of it can be restored, and else a new one.
    pub fn node(&self) -> Result<(Node, Keeper)> {
        let Some(origin) = self.dataplane.restored().note::<Origin>(ORIGIN) else {
            return self.anew(SystemTime::now());
        };
        ensure!(
            origin.version <= JOURNAL.version,
            "the PFCP sessions have format version {}, and this twinpath restores up to {}\n\
             help: run the release that left them; or `twinpath detach` ends them",
            origin.version,
            JOURNAL.version
        );
        match self.restore(&origin) {
            Ok(Some((mut node, mut keeper))) => {
                let statics = node.sessions().filter(|it| it.smf.is_none()).count();
                statics::check(&node, statics, self.settings)?;
                statics::retain(&mut node, &self.settings.sessions);
                keeper.note(&mut node);
                let added = statics::add(&mut node, &self.settings.sessions);
                keeper.note(&mut node);
                return added.map(|()| (node, keeper));
            }
            Ok(None) => {}
            Err(why) => {
                warn!("PFCP sessions are not restored, and SMFs will see a restart: {why:#}")
            }
        }
        // A stamp counts seconds, and must differ however soon this is.
        self.anew(SystemTime::now().max(origin.recovery + Duration::from_secs(1)))
    }

    fn make(&self, plane: Plane, origin: &Origin) -> Result<Node> {
        let settings = n4::Settings {
            recovery: origin.recovery,
            ..settings::for_node(self.settings, self.sides)
        };
        let age = Duration::from_nanos(now_ns().saturating_sub(origin.started_ns));
        Ok(Node::new(
            settings,
            plane,
            Instant::now() - age,
            origin.started,
        )?)
    }

    fn anew(&self, recovery: SystemTime) -> Result<(Node, Keeper)> {
        let for_plane = settings::for_plane(self.settings, self.sides);
        let plane = Plane::new(self.dataplane, &for_plane, Some(self.cpu_slot))?;
        let [token, first, second, ..] = self.dataplane.seed().key;
        let origin = Origin {
            version: JOURNAL.version,
            token,
            recovery,
            started: SystemTime::now(),
            started_ns: now_ns(),
            secret: [first, second],
            seed: plane.pinned().seed,
            frame: Frame::of(self.settings),
        };
        let mut node = self.make(plane, &origin)?;
        node.resume(origin.secret, None::<Vec<u8>>, Instant::now())?;
        statics::add(&mut node, &self.settings.sessions)?;
        let changes = self.dataplane.array_of(&[0u64])?;
        Ok((node, self.keeper(origin, changes, None)))
    }

    /// `None` if there is nothing to restore.
    fn restore(&self, origin: &Origin) -> Result<Option<(Node, Keeper)>> {
        let (began, left) = (Instant::now(), self.dataplane.restored());
        let changes = left.array(CHANGES).context("a pin is missing")?;
        let due = changes.words()[0].load(Ordering::Relaxed);
        if due == 0 {
            return Ok(None);
        }
        origin.frame.admit(&Frame::of(self.settings))?;
        let path = self.store.path(JOURNAL);
        let records = || {
            let records = self.store.records(JOURNAL)?;
            records.with_context(|| format!("{} is missing", path.display()))
        };
        let mut checked = records()?;
        let last = last_change(&mut checked, origin.token).filter(|&last| last >= due);
        let last = last.with_context(|| format!("{} is incomplete", path.display()))?;
        changes.words()[0].store(last, Ordering::Relaxed);

        let array = |name| Some((name, left.array(&format!("upf/{name}"))?.clone()));
        let pinned = PinnedTables {
            arrays: PINNED_ARRAYS.into_iter().filter_map(array).collect(),
            seed: origin.seed,
        };
        let for_plane = settings::for_plane(self.settings, self.sides);
        let plane = Plane::adopt(self.dataplane, &for_plane, self.cpu_slot, &pinned)?;
        let mut node = self.make(plane, origin)?;
        let records = records()?.map(|mut record| record.split_off(HEAD.min(record.len())));
        node.resume(origin.secret, records, Instant::now())?;
        info!(
            "restored PFCP in {} ms; SMFs: {}, sessions: {}",
            began.elapsed().as_millis(),
            node.peers().count(),
            node.session_count()
        );
        let keeper = self.keeper(origin.clone(), changes.clone(), Some(checked));
        Ok(Some((node, keeper)))
    }

    fn keeper(&self, mut origin: Origin, changes: Array, records: Option<Records>) -> Keeper {
        origin.version = JOURNAL.version;
        let is_new = records.is_none();
        let journal = self.store.journal(JOURNAL, records);
        Keeper {
            origin,
            changes,
            is_new,
            is_outdated: !journal.is_complete(),
            journal,
            snapshot: SnapshotCursor::default(),
            record: Vec::new(),
        }
    }
}

/// The count in the last record, unless one is missing or foreign.
fn last_change(records: &mut Records, token: u64) -> Option<u64> {
    let last = records.try_fold(0, |_, record| {
        let count = record.strip_prefix(&token.to_le_bytes())?.first_chunk()?;
        Some(u64::from_le_bytes(*count))
    });
    last.filter(|_| records.is_complete())
}

impl Keeper {
    /// Adds the UPF's part to what a successor is to find.
    pub fn pin_into(&self, node: &Node, settings: &config::Upf, pinned: &mut PinnedState) {
        for (name, array) in &node.plane().pinned().arrays {
            pinned.put_array(&format!("upf/{name}"), array);
        }
        pinned.put_array(CHANGES, &self.changes);
        let origin = Origin {
            frame: Frame::of(settings),
            ..self.origin.clone()
        };
        pinned.put_note(ORIGIN, &origin);
    }

    /// Begins a record, which has `more` changes than those before.
    fn begin(&mut self, more: u64) -> u64 {
        let count = self.changes.words()[0].load(Ordering::Relaxed) + more;
        self.record.clear();
        self.record.shrink_to(USUAL_BYTES);
        self.record.extend(self.origin.token.to_le_bytes());
        self.record.extend(count.to_le_bytes());
        count
    }

    /// Writes what has changed. It must follow each datagram, before the next can reuse what that
    /// freed in the tables, and come before the node's datagrams leave.
    pub fn note(&mut self, node: &mut Node) {
        if std::mem::take(&mut self.is_new) {
            self.journal.clear();
        }
        let count = self.begin(1);
        if node.changes(&mut self.record) {
            if std::mem::take(&mut self.is_outdated) {
                let record = std::mem::take(&mut self.record);
                while !self.journal.is_complete() && self.compact(node) {}
                self.record = record;
            }
            self.journal.append(&self.record);
            self.changes.words()[0].store(count, Ordering::SeqCst);
        }
    }

    /// Does a step of a rewrite if one is due, and returns whether more are. It follows `note`.
    pub fn compact(&mut self, node: &Node) -> bool {
        if self.journal.wants_rewrite() {
            self.journal.free_if_incomplete();
            self.journal.begin_rewrite();
            self.snapshot = SnapshotCursor::default();
        }
        if self.journal.is_rewriting() {
            self.begin(0);
            match node.snapshot(&mut self.snapshot, &mut self.record) {
                true => self.journal.copy(&self.record),
                false => _ = self.journal.finish_rewrite(),
            }
        }
        self.journal.is_rewriting()
    }
}
