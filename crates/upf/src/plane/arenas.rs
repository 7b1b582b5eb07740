//! Arrays of cells that are handed out, and taken back once no packet can be reading them.

use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use twinpath_datapath::layout::{upf_bucket, upf_filter, upf_rule, upf_session, upf_usage};
use twinpath_datapath::{Array, Dataplane, Grace, Result};

use crate::n4::NoResources;

/// Cells of each kind beyond the sessions' share: for those that are retired, and so that a small
/// table has room for large sessions.
const SLACK: usize = 16_384;
/// Rules that sessions must leave for guarded addresses.
const KEPT_FOR_GUARDS: usize = 4096;
/// A grace period is not started for fewer cells.
const BATCH: usize = 1024;
/// A request waits this long for cells, if a worker has stalled.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Rule,
    Filter,
    Session,
    /// Two buckets.
    Qer,
    Usage,
}

/// A number for each [`Kind`].
pub(super) type Needs = [usize; 5];

type Cells = Vec<(Kind, u32)>;

struct Arena {
    array: Array,
    free: Vec<u32>,
    /// Cells from here on were never used. Cell 0 never is.
    fresh: u32,
    cells: u32,
}

impl Arena {
    fn new<T: bytemuck::Pod>(dataplane: &Dataplane, cells: usize, each: usize) -> Result<Self> {
        Ok(Self {
            array: dataplane.array::<T>((cells + SLACK) * each)?.share(),
            free: Vec::new(),
            fresh: 1,
            cells: (cells + SLACK) as u32,
        })
    }

    fn room(&self) -> usize {
        self.free.len() + (self.cells - self.fresh) as usize
    }
}

pub(super) struct Arenas {
    arenas: [Arena; 5],
    grace: Grace,
    /// Unlinked since the grace period began.
    retired: Cells,
    /// Unlinked before, and the thread that waits for it to end.
    waiting: Option<(Cells, JoinHandle<bool>)>,
}

impl Arenas {
    /// Shares that hold the sessions of Open5GS and free5GC. Larger ones borrow from smaller.
    pub fn new(dataplane: &Dataplane, sessions: usize) -> Result<Self> {
        Ok(Self {
            arenas: [
                Arena::new::<upf_rule>(dataplane, sessions * 5, 1)?,
                Arena::new::<upf_filter>(dataplane, sessions * 2, 1)?,
                Arena::new::<upf_session>(dataplane, sessions, 1)?,
                Arena::new::<upf_bucket>(dataplane, sessions * 2, 2)?,
                Arena::new::<upf_usage>(dataplane, sessions * 2, 1)?,
            ],
            grace: Grace::new(dataplane),
            retired: Vec::new(),
            waiting: None,
        })
    }

    pub fn array(&self, kind: Kind) -> &Array {
        &self.arenas[kind as usize].array
    }

    pub fn rule(&self, cell: u32) -> upf_rule {
        self.array(Kind::Rule).read(cell as usize)
    }

    /// A key's rules, and their cells.
    pub fn rules(&self, first: u32) -> impl Iterator<Item = (u32, upf_rule)> {
        let read = |cell| (cell != 0).then(|| (cell, self.rule(cell)));
        std::iter::successors(read(first), move |(_, rule)| read(rule.next))
    }

    /// Makes sure that a session can `take` these.
    pub fn reserve(&mut self, mut needs: Needs) -> std::result::Result<(), NoResources> {
        needs[Kind::Rule as usize] += KEPT_FOR_GUARDS;
        self.make_room(needs)
    }

    /// Likewise, for the rule of a guarded address.
    pub fn reserve_guard(&mut self) -> std::result::Result<(), NoResources> {
        self.make_room([1, 0, 0, 0, 0])
    }

    fn make_room(&mut self, needs: Needs) -> std::result::Result<(), NoResources> {
        let mut deadline = None;
        while self.arenas.iter().zip(needs).any(|(a, n)| a.room() < n) {
            self.reclaim(1);
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + PATIENCE);
            if self.waiting.is_none() || Instant::now() > deadline {
                let fits = self.arenas.iter().zip(needs).all(|(a, n)| a.room() >= n);
                return fits.then_some(()).ok_or(NoResources);
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// A cell that was reserved, with anything in it.
    pub fn take(&mut self, kind: Kind) -> u32 {
        let arena = &mut self.arenas[kind as usize];
        arena.free.pop().unwrap_or_else(|| {
            assert!(arena.fresh < arena.cells, "{kind:?} was not reserved");
            arena.fresh += 1;
            arena.fresh - 1
        })
    }

    /// Gives back a cell to which nothing leads any more.
    pub fn retire(&mut self, kind: Kind, cell: u32) {
        self.retired.push((kind, cell));
    }

    /// Frees what has waited long enough, and never waits itself.
    pub fn tidy(&mut self) {
        self.reclaim(BATCH);
    }

    fn reclaim(&mut self, batch: usize) {
        if let Some((cells, thread)) = self.waiting.take_if(|(_, thread)| thread.is_finished()) {
            if thread.join().unwrap_or(false) {
                for (kind, cell) in cells {
                    self.arenas[kind as usize].free.push(cell);
                }
            } else {
                self.retired.extend(cells);
            }
        }
        if self.waiting.is_none() && self.retired.len() >= batch {
            let grace = self.grace.clone();
            let builder = thread::Builder::new().name("upf-grace".into());
            // Without a thread, the cells stay retired until the next try.
            if let Ok(thread) = builder.spawn(move || grace.wait().is_ok()) {
                self.waiting = Some((std::mem::take(&mut self.retired), thread));
            }
        }
    }
}
