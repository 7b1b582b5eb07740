//! The cache lines at which long prefix lists end, as `firewall_lines.h` reads them.

use std::mem::replace;
use std::sync::atomic::AtomicU64;

use bytemuck::Zeroable;
use twinpath_datapath::Array;
use twinpath_datapath::layout::{self, fw_direct, fw_hashed};
use twinpath_datapath::trie::{Buckets, MAX_VALUE, Prefix};

use super::perfect::scale;

pub const ARRAY: &str = "fw_lines";
const ENTRIES: usize = layout::FW_LINE_PREFIXES as usize;
const FILTER_LINES: usize = layout::FW_FILTER_LINES as usize;
/// Fewer IPv6 prefixes are not worth the filter.
const FEWEST_HASHED: usize = 100;
const NOWHERE: u32 = u32::MAX;

const _: () = assert!(super::MAX_RULES << layout::FW_RANK_SHIFT <= layout::FW_AROUND as usize);

/// Each entry is a `fw_listed`, or an IPv6 prefix.
type Line = [[u32; 4]; ENTRIES];

/// The line that takes the next prefixes, if they are of its kind.
struct Open {
    number: usize,
    used: usize,
    is_ipv6: bool,
    around: u32,
}

pub struct Packer {
    lines: Vec<Line>,
    /// By rank, a rule's entry.
    places: Vec<u32>,
    open: Option<Open>,
    direct: fw_direct,
    hashed: fw_hashed,
}

impl Packer {
    pub fn new(ranks: usize) -> Self {
        Self {
            lines: Vec::new(),
            places: vec![NOWHERE; ranks],
            open: None,
            direct: Zeroable::zeroed(),
            hashed: Zeroable::zeroed(),
        }
    }

    /// For the end of a list. Gives the lines that addresses name.
    pub fn close(&mut self) -> (fw_direct, fw_hashed) {
        self.open = None;
        (
            replace(&mut self.direct, Zeroable::zeroed()),
            replace(&mut self.hashed, Zeroable::zeroed()),
        )
    }

    pub fn lines(&self) -> &[Line] {
        &self.lines
    }

    pub fn into_counters(self, lines: Array) -> Counters {
        let places = self.places;
        Counters { lines, places }
    }

    fn add_line(&mut self, is_ipv6: bool, around: u32) -> Open {
        // The CPU fetches an aligned pair together.
        let number = self.lines.len().next_multiple_of(1 + usize::from(is_ipv6));
        self.lines.resize(number + 1, vacant(around));
        self.lines.extend(is_ipv6.then_some([[0; 4]; ENTRIES]));
        Open {
            number,
            used: 0,
            is_ipv6,
            around,
        }
    }

    /// Makes about as many direct lines as there are prefixes, unless those cluster too much.
    fn skim_ipv4(&mut self, ipv4: &mut Vec<Prefix>) {
        let Some(bits) = (ipv4.len() * 3 / 2).checked_ilog2().filter(|&it| it > 0) else {
            return;
        };
        let line_of = |it: &Prefix| it.window(0, bits) as usize;
        let mut arounds = vec![0; 1 << bits];
        for wide in ipv4.iter().filter(|it| it.length <= bits) {
            arounds[line_of(wide)..][..1 << (bits - wide.length)].fill(wide.value);
        }
        // The wide prefixes that begin at a line sort before its own.
        let groups = || {
            let groups = ipv4.chunk_by(|a, b| line_of(a) == line_of(b));
            groups.map(|it| {
                (
                    line_of(&it[0]),
                    &it[it.partition_point(|it| it.length <= bits)..],
                )
            })
        };
        let mut crowded = 0;
        for (line, own) in groups() {
            if own.len() > room(arounds[line]) {
                arounds[line] = layout::FW_CROWDED;
                crowded += own.len();
            }
        }
        if crowded > ipv4.len() / 3 {
            return;
        }
        let first = self.lines.len();
        self.direct = fw_direct {
            first: first as u32,
            bits,
        };
        self.lines.extend(arounds.iter().copied().map(vacant));
        for (line, own) in groups().filter(|it| arounds[it.0] != layout::FW_CROWDED) {
            self.put((first + line, 0), false, own);
        }
        ipv4.retain(|it| it.length <= bits || arounds[line_of(it)] == layout::FW_CROWDED);
    }

    /// Prefixes that share their hashed bits go into a pair of lines together, or not at all.
    fn skim_ipv6(&mut self, ipv6: &mut Vec<Prefix>) {
        fn groups(all: &[Prefix], bits: u32) -> impl Iterator<Item = &[Prefix]> {
            let groups = all.chunk_by(move |a, b| a.window(0, bits) == b.window(0, bits));
            groups.map(move |it| &it[it.partition_point(|it| it.length < bits)..])
        }
        let fitting = |bits| {
            groups(ipv6, bits)
                .map(<[_]>::len)
                .filter(|&it| it <= ENTRIES)
                .sum()
        };
        let choices = [32, 48, 56, 64].map(|bits| (fitting(bits), bits));
        let (count, bits): (usize, _) = choices.into_iter().max().unwrap_or_default();
        if count < FEWEST_HASHED.max(ipv6.len() / 2) {
            return;
        }
        let (first, pairs) = (self.lines.len().next_multiple_of(2), count as u32 / 2);
        let mask = u64::MAX << (64 - bits);
        self.hashed = fw_hashed {
            first: first as u32,
            pairs,
            mask,
        };
        self.lines.resize(first + FILTER_LINES, [[0; 4]; ENTRIES]);
        self.lines
            .extend((0..pairs).flat_map(|_| [vacant(0), [[0; 4]; ENTRIES]]));

        // As `fw_hashed_line` in C.
        let place = |key: u64, count| scale(key.wrapping_mul(layout::FW_SLOT_MIXER), count);
        let mut used = vec![0; pairs as usize];
        for group in groups(ipv6, bits).filter(|it| !it.is_empty()) {
            let high = group[0].window(0, 64) & mask;
            let pair = place(high ^ high >> 32, pairs);
            if used[pair] + group.len() <= ENTRIES {
                self.put((first + FILTER_LINES + 2 * pair, used[pair]), true, group);
                used[pair] += group.len();
                let bit = place(high >> 32, FILTER_LINES as u32 * 512);
                self.lines[first..].as_flattened_mut().as_flattened_mut()[bit / 32] |=
                    1 << (bit % 32);
            }
        }
        ipv6.retain(|it| self.places[rank(it)] == NOWHERE);
    }

    /// Writes sorted `prefixes` into a line, from its entry `first` on.
    fn put(&mut self, (number, first): (usize, usize), is_ipv6: bool, prefixes: &[Prefix]) {
        for (at, prefix) in (first..).zip(prefixes.iter().rev()) {
            self.lines[number][at] = if is_ipv6 {
                let halves = [(prefix.bits >> 64) as u64, prefix.bits as u64];
                self.lines[number + 1][at] = bytemuck::cast(halves);
                let [high, low] = [prefix.length.min(64), prefix.length.saturating_sub(64)];
                let shape = [64 - high, 64 - low, 1, u32::from(low > 0)];
                [
                    u32::from_ne_bytes(shape.map(|it| it as u8)),
                    prefix.value,
                    0,
                    0,
                ]
            } else {
                let host_bits = (32 - prefix.length) << layout::FW_HOST_BITS_SHIFT;
                [prefix.window(0, 32) as u32, host_bits | prefix.value, 0, 0]
            };
            self.places[rank(prefix)] = (number * ENTRIES + at) as u32;
        }
    }
}

fn rank(prefix: &Prefix) -> usize {
    (prefix.value >> layout::FW_RANK_SHIFT) as usize
}

/// A line whose entries give every address the value `around`.
fn vacant(around: u32) -> Line {
    [[
        0,
        32 << layout::FW_HOST_BITS_SHIFT | layout::FW_AROUND | around,
        0,
        0,
    ]; ENTRIES]
}

/// For prefixes, in a line that is to give the value `around` to other addresses.
fn room(around: u32) -> usize {
    ENTRIES - usize::from(around != 0)
}

impl Buckets for Packer {
    fn skim(&mut self, is_ipv6: bool, sorted: &mut Vec<Prefix>) {
        match is_ipv6 {
            false => self.skim_ipv4(sorted),
            true => self.skim_ipv6(sorted),
        }
    }

    fn take(&mut self, is_ipv6: bool, prefixes: &[Prefix], around: u32) -> Option<u32> {
        let spare = room(around).checked_sub(prefixes.len())?;
        if (self.lines.len() + 1) << layout::FW_RANK_SHIFT >= MAX_VALUE as usize {
            return None;
        }
        let fits = |it: &Open| (it.is_ipv6, it.around) == (is_ipv6, around) && it.used <= spare;
        let open = self.open.take().filter(fits);
        let mut open = open.unwrap_or_else(|| self.add_line(is_ipv6, around));
        self.put((open.number, open.used), is_ipv6, prefixes);
        open.used += prefixes.len();
        let value = (open.number as u32) << layout::FW_RANK_SHIFT | layout::FW_LINE;
        self.open = Some(open);
        Some(value)
    }
}

/// Those of the rules that are in lines.
pub struct Counters {
    lines: Array,
    places: Vec<u32>,
}

impl Counters {
    pub fn private_bytes(&self) -> usize {
        size_of_val(&*self.places)
    }

    pub fn of(&self, rank: usize) -> Option<&AtomicU64> {
        let place = self.places.get(rank).filter(|&&it| it != NOWHERE)?;
        Some(counter(&self.lines, *place))
    }

    /// Each with its rank, in a copy of the lines.
    pub fn all_in<'a>(&'a self, copy: &'a Array) -> impl Iterator<Item = (usize, &'a AtomicU64)> {
        let listed = self.places.iter().enumerate().filter(|it| *it.1 != NOWHERE);
        listed.map(|(rank, &place)| (rank, counter(copy, place)))
    }
}

fn counter(lines: &Array, place: u32) -> &AtomicU64 {
    &lines.words()[2 * place as usize + 1]
}
