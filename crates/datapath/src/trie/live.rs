//! A trie of the longest prefix that changes while packets walk it.
//!
//! A change builds anew what lies within its prefix, in the spare room after the trie, and then
//! rewrites the cells that lead there. No cell is used twice, so a walk that has begun ends well.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::atomic::Ordering::{Relaxed, Release};

use ipnet::IpNet;

use super::{Builder, CELLS_PER_SLOT, MIN_WIDTH, Prefix, families};
use crate::{Array, Dataplane, Result, layout};

/// The cells of the whole trie's roots. Packets begin at the two before them.
const ROOTS: usize = 2;
const MIN_SPARE_CELLS: usize = 1 << 16;
/// All that a cell can address.
const MAX_CELLS: usize = CELLS_PER_SLOT << (32 - layout::TP_TRIE_SLOT_SHIFT);
/// With more, a change would take too long.
const MAX_REBUILT_PREFIXES: usize = 1 << 15;
const MAX_REBUILT_WIDTH: u32 = 17;

/// A cell for each IP version.
pub(crate) type Roots = [u32; 2];

pub(crate) struct LiveTrie {
    pub array: Array,
    /// In cells.
    used: usize,
    half_worn: usize,
}

impl LiveTrie {
    /// Packets find it empty until it is [shown](Self::show). It also [adds](Self::add) `other`.
    pub fn new(
        dataplane: &Dataplane,
        prefixes: impl IntoIterator<Item = (IpNet, u32)>,
        other: impl IntoIterator<Item = (IpNet, u32)>,
    ) -> Result<(Self, Roots)> {
        let mut builder = Builder::after(0);
        builder.cells.resize(CELLS_PER_SLOT, 0);
        let roots = builder.roots(prefixes, super::one_of_each);
        builder.cells[ROOTS..CELLS_PER_SLOT].copy_from_slice(&roots);
        let other = builder.roots(other, super::one_of_each);
        let used = builder.cells.len();
        let spare = (used / 2).max(MIN_SPARE_CELLS);
        let cells = (used + spare).min(MAX_CELLS);
        let mut slots = dataplane.array::<layout::tp_trie_slot>(cells / CELLS_PER_SLOT)?;
        bytemuck::cast_slice_mut(&mut slots[..])[..used].copy_from_slice(&builder.cells);
        let trie = Self {
            array: slots.share(),
            used,
            half_worn: (used + cells) / 2,
        };
        Ok((trie, other))
    }

    /// Whether it is time to make another.
    pub fn is_worn(&self) -> bool {
        self.used > self.half_worn
    }

    /// Gives packets this trie as it is now, or else one that was [added](Self::add).
    pub fn show(&self, other: Option<Roots>) {
        let roots = other.unwrap_or([self.cell(ROOTS), self.cell(ROOTS + 1)]);
        self.array.words()[0].store(bytemuck::cast(roots), Release);
    }

    /// Builds another trie beside this one, if there is room.
    pub fn add(&mut self, prefixes: impl IntoIterator<Item = (IpNet, u32)>) -> Option<Roots> {
        let mut builder = Builder::after(self.used);
        let roots = builder.roots(prefixes, super::one_of_each);
        self.append(&builder).then_some(roots)
    }

    /// Brings all within `prefix` up to date. `overlapping` gives the prefixes that hold another or
    /// lie in it. False if that takes too much room or time: it is then as it was.
    pub fn change<I: Iterator<Item = (IpNet, u32)>>(
        &mut self,
        prefix: IpNet,
        overlapping: impl FnOnce(IpNet) -> I,
    ) -> bool {
        let (family, wanted) = Prefix::of(prefix, 0);
        let (at, depth, width) = self.descend(ROOTS + family, &wanted);
        // A branch is rewritten from within the prefix, anything else whole.
        let length = if width > 0 { wanted.length } else { depth };
        let spare_bits = depth + width - length;
        let region = match prefix {
            IpNet::V4(_) => Ipv4Addr::from_bits((wanted.bits >> 96) as u32).into(),
            IpNet::V6(_) => Ipv6Addr::from_bits(wanted.bits).into(),
        };
        let region = IpNet::new_assert(region, length as u8).trunc();
        let found = overlapping(region).take(MAX_REBUILT_PREFIXES + 1);
        let found = std::mem::take(&mut families(found)[family]);
        if spare_bits > MAX_REBUILT_WIDTH || found.len() > MAX_REBUILT_PREFIXES {
            return false;
        }
        let (holders, within) = found.split_at(found.partition_point(|it| it.length <= length));
        let mut cells = vec![holders.last().map_or(0, Prefix::cell); 1 << spare_bits];
        let mut builder = Builder::after(self.used);
        let first = match width {
            0 => 0,
            _ => wanted.window(depth, width) as usize,
        };
        match width {
            0 => cells[0] = builder.subtree(within, depth, cells[0]),
            _ => builder.spread(within, depth, width, first, &mut cells),
        }
        let fits = self.append(&builder);
        if fits {
            self.write(at + first, &cells);
        }
        fits
    }

    /// Walks towards `prefix` from the cell `at`. Gives the first cell and the depth and width of the
    /// branch in which it ends, or else those of the last cell that holds it, with no width.
    fn descend(&self, mut at: usize, prefix: &Prefix) -> (usize, u32, u32) {
        let mut depth = 0;
        loop {
            let cell = self.cell(at);
            let width = cell % layout::TP_TRIE_GUARD;
            let slot = (cell >> layout::TP_TRIE_SLOT_SHIFT) as usize;
            let (start, goes_on) = (slot * CELLS_PER_SLOT, depth + width <= prefix.length);
            // Only the last step of a walk may be short.
            if width < MIN_WIDTH {
                return (at, depth, 0);
            } else if cell & layout::TP_TRIE_GUARD != 0 {
                let guard: layout::tp_trie_guard = self.array.read(slot);
                if !goes_on || guard.bits != prefix.window(depth, width) {
                    return (at, depth, 0);
                }
                at = start + std::mem::offset_of!(layout::tp_trie_guard, inside) / size_of::<u32>();
            } else if goes_on {
                at = start + prefix.window(depth, width) as usize;
            } else {
                return (start, depth, width);
            }
            depth += width;
        }
    }

    fn append(&mut self, built: &Builder) -> bool {
        let fits = self.used + built.cells.len() <= self.array.count() * CELLS_PER_SLOT;
        if fits {
            self.write(self.used, &built.cells);
            self.used += built.cells.len();
        }
        fits
    }

    fn cell(&self, at: usize) -> u32 {
        self.array.read::<[u32; 2]>(at / 2)[at % 2]
    }

    fn write(&self, first: usize, cells: &[u32]) {
        for (at, &cell) in (first..).zip(cells) {
            let word = &self.array.words()[at / 2];
            let mut pair: [u32; 2] = bytemuck::cast(word.load(Relaxed));
            pair[at % 2] = cell;
            word.store(bytemuck::cast(pair), Release);
        }
    }
}
