//! Arrays of cells that are handed out, and taken back once no packet can be reading them.

use std::ops::Range;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use twinpath_datapath::layout::{
    UPF_DOWNLINK, upf_bucket, upf_drops, upf_filter, upf_rule, upf_rule_rest, upf_session,
    upf_usage, upf_usage_rest,
};
use twinpath_datapath::{Array, Grace, Result};

use super::compile::Rule;
use super::pinned::Source;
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
    /// Those of the lower end, and of the upper.
    free: [Vec<u32>; 2],
    /// The cells that were never used. Cell 0 never is.
    fresh: Range<u32>,
}

impl Arena {
    fn new<T: bytemuck::Pod>(
        source: Source,
        name: &str,
        cells: usize,
        each: usize,
    ) -> Result<Self> {
        Ok(Self {
            array: source.array::<T>(name, (cells + SLACK) * each)?,
            free: Default::default(),
            fresh: 1..(cells + SLACK) as u32,
        })
    }

    fn room(&self) -> usize {
        self.free.iter().map(Vec::len).sum::<usize>() + self.fresh.len()
    }

    fn take(&mut self, upper: bool) -> Option<u32> {
        let freed = self.free[usize::from(upper)].pop();
        let fresh = || match upper {
            true => self.fresh.next_back(),
            false => self.fresh.next(),
        };
        freed
            .or_else(fresh)
            .or_else(|| self.free[usize::from(!upper)].pop())
    }

    fn give_back(&mut self, cell: u32) {
        self.free[usize::from(cell >= self.fresh.end)].push(cell);
    }
}

pub(super) struct Arenas {
    arenas: [Arena; 5],
    /// Each has a cell for every rule, or for every usage.
    pub rule_rests: Array,
    pub usage_rests: Array,
    pub drops: Array,
    grace: Grace,
    /// Unlinked since the grace period began.
    retired: Cells,
    /// Unlinked before, and the thread that waits for it to end.
    waiting: Option<(Cells, JoinHandle<bool>)>,
}

impl Arenas {
    /// Shares that hold the sessions of Open5GS and free5GC. Larger ones borrow from smaller.
    pub fn new(source: Source, sessions: usize) -> Result<Self> {
        let (rules, usages) = (sessions * 5, sessions * 2);
        Ok(Self {
            rule_rests: source.array::<upf_rule_rest>("upf_rule_rests", rules + SLACK)?,
            usage_rests: source.array::<upf_usage_rest>("upf_usage_rests", usages + SLACK)?,
            drops: source.array_or_new::<upf_drops>("upf_drops", usages + SLACK)?,
            arenas: [
                Arena::new::<upf_rule>(source, "upf_rules", rules, 1)?,
                Arena::new::<upf_filter>(source, "upf_filters", sessions, 1)?,
                Arena::new::<upf_session>(source, "upf_sessions", sessions, 1)?,
                Arena::new::<upf_bucket>(source, "upf_buckets", sessions * 3 / 2, 2)?,
                Arena::new::<upf_usage>(source, "upf_usages", usages, 1)?,
            ],
            grace: Grace::new(source.dataplane),
            retired: Vec::new(),
            waiting: None,
        })
    }

    pub fn array(&self, kind: Kind) -> &Array {
        &self.arenas[kind as usize].array
    }

    /// A `false` for each cell of an arena that has handed out none.
    pub fn blank_marks(&self, kind: Kind) -> Vec<bool> {
        vec![false; self.arenas[kind as usize].fresh.end as usize]
    }

    /// Takes the cells that are marked in `used` to be in use. The longest run of others is
    /// fresh, which keeps the lists of free ones short.
    pub fn occupy(&mut self, kind: Kind, used: &[bool]) {
        let (arena, mut start) = (&mut self.arenas[kind as usize], 1);
        arena.fresh = 1..1;
        for run in used[1..].chunk_by(bool::eq) {
            let end = start + run.len() as u32;
            if !run[0] && run.len() > arena.fresh.len() {
                arena.fresh = start..end;
            }
            start = end;
        }
        for cell in (1..arena.fresh.start).rev().chain(arena.fresh.end..start) {
            if !used[cell as usize] {
                arena.give_back(cell);
            }
        }
    }

    /// Returns when every packet that was in a chain has left it.
    pub fn wait(&self) -> Result<()> {
        self.grace.wait()
    }

    pub fn rule(&self, cell: u32) -> Rule {
        Rule {
            raw: self.array(Kind::Rule).read(cell as usize),
            rest: self.rule_rests.read(cell as usize),
        }
    }

    /// A key's rules.
    pub fn rules(&self, first: u32) -> impl Iterator<Item = Rule> {
        let read = |cell| (cell != 0).then(|| self.rule(cell));
        std::iter::successors(read(first), move |rule| read(rule.raw.next))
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
        self.arenas[kind as usize]
            .take(false)
            .expect("it was reserved")
    }

    /// Writes a rule into a cell that was reserved. The directions fill the array from its two
    /// ends, so that a CPU that serves one of them caches none of the other.
    pub fn add_rule(&mut self, rule: &Rule) -> u32 {
        let arena = &mut self.arenas[Kind::Rule as usize];
        let cell = arena.take(rule.has(UPF_DOWNLINK)).expect("it was reserved");
        arena.array.write(cell as usize, &rule.raw);
        self.rule_rests.write(cell as usize, &rule.rest);
        cell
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
                    self.arenas[kind as usize].give_back(cell);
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
