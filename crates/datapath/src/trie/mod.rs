//! Builds the longest-prefix-match trie that `c/include/twinpath/trie.h` walks.

pub(crate) mod live;

use ipnet::IpNet;

use crate::layout;

/// The most prefixes in one trie.
///
/// A cell addresses 2^25 slots. Each prefix adds at most one branch of four
/// slots and four guards; wider branches take under one slot a child.
pub const MAX_PREFIXES: usize = 4_000_000;

/// The greatest value that a prefix can have.
pub const MAX_VALUE: u32 = u32::MAX >> layout::TP_TRIE_WIDTH_BITS;

/// A larger trie outgrows a core's cache, so that the user engine gains by fetching ahead.
pub const CACHED_BYTES: usize = 1 << 20;

const CELLS_PER_SLOT: usize = 4;
const MIN_WIDTH: u32 = layout::TP_TRIE_MIN_WIDTH;
const MAX_BRANCH_WIDTH: u32 = 22;
const MAX_GUARD_WIDTH: u32 = (1 << layout::TP_TRIE_WIDTH_BITS) - 1;

/// A trie that gives an address the value of its longest prefix, or 0 if it has none.
///
/// Of two equal prefixes, the one with the lower value counts.
///
/// # Panics
/// Beyond [`MAX_PREFIXES`] or [`MAX_VALUE`].
pub fn longest_prefix(
    prefixes: impl IntoIterator<Item = (IpNet, u32)>,
) -> Vec<layout::tp_trie_slot> {
    build(prefixes, one_of_each, None)
}

fn one_of_each(sorted: &mut Vec<Prefix>) {
    sorted.dedup_by_key(|prefix| (prefix.bits, prefix.length));
}

/// Keeps the last few prefixes of a walk in the trie's place.
pub trait Buckets {
    /// First it may take any of an IP version's sorted prefixes, to find them without the trie.
    fn skim(&mut self, is_ipv6: bool, sorted: &mut Vec<Prefix>);

    /// The value that stands for `prefixes`, or `None` if they are too many. An address in none of
    /// them has the value `outside`. Calls come in the order of the addresses.
    fn take(&mut self, is_ipv6: bool, prefixes: &[Prefix], outside: u32) -> Option<u32>;
}

/// A trie that gives an address the lowest value among its prefixes, or 0 if it has none.
/// In `buckets`, that is the value of the longest.
///
/// # Panics
/// As [`longest_prefix`] does.
pub fn lowest_value(
    prefixes: impl IntoIterator<Item = (IpNet, u32)>,
    buckets: Option<&mut dyn Buckets>,
) -> Vec<layout::tp_trie_slot> {
    // Without the prefixes that lie in one of a lower value, the longest is the lowest.
    let thin_out = |sorted: &mut Vec<Prefix>| {
        let mut around = Vec::<Prefix>::new();
        sorted.retain(|prefix| {
            while around
                .last()
                .is_some_and(|outer| outer.bits_shared_with(prefix) < outer.length)
            {
                around.pop();
            }
            let shows = around.last().is_none_or(|outer| prefix.value < outer.value);
            around.extend(shows.then_some(*prefix));
            shows
        });
    };
    build(prefixes, thin_out, buckets)
}

/// Sorted, for each IP version.
fn families(prefixes: impl IntoIterator<Item = (IpNet, u32)>) -> [Vec<Prefix>; 2] {
    let mut families = [Vec::new(), Vec::new()];
    for (net, value) in prefixes {
        assert!(value <= MAX_VALUE, "a trie's value is out of range");
        let (family, prefix) = Prefix::of(net, value);
        families[family].push(prefix);
    }
    let count = families[0].len() + families[1].len();
    assert!(count <= MAX_PREFIXES, "too many prefixes for a trie");
    families.iter_mut().for_each(|it| it.sort_unstable());
    families
}

fn build(
    prefixes: impl IntoIterator<Item = (IpNet, u32)>,
    thin_out: impl Fn(&mut Vec<Prefix>),
    buckets: Option<&mut dyn Buckets>,
) -> Vec<layout::tp_trie_slot> {
    // The first slot holds the roots.
    let mut builder = Builder {
        buckets,
        ..Builder::after(0)
    };
    builder.cells.resize(CELLS_PER_SLOT, 0);
    let roots = builder.roots(prefixes, thin_out);
    builder.cells[..roots.len()].copy_from_slice(&roots);
    let slots = builder.cells.chunks_exact(CELLS_PER_SLOT);
    slots
        .map(|cells| bytemuck::pod_read_unaligned(bytemuck::cast_slice(cells)))
        .collect()
}

/// Sorts before the prefixes that it covers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefix {
    /// From the top bit down.
    pub bits: u128,
    pub length: u32,
    pub value: u32,
}

impl Prefix {
    /// With the number of its root.
    fn of(net: IpNet, value: u32) -> (usize, Self) {
        let (family, bits) = match net {
            IpNet::V4(net) => (0, u128::from(net.network().to_bits()) << 96),
            IpNet::V6(net) => (1, net.network().to_bits()),
        };
        let length = net.prefix_len().into();
        (
            family,
            Self {
                bits,
                length,
                value,
            },
        )
    }

    /// So many of its bits, after the first `depth`.
    pub fn window(&self, depth: u32, width: u32) -> u64 {
        (self.bits << depth >> (128 - width)) as u64
    }

    fn bits_shared_with(&self, other: &Self) -> u32 {
        (self.bits ^ other.bits).leading_zeros()
    }

    fn cell(&self) -> u32 {
        self.value << layout::TP_TRIE_WIDTH_BITS
    }
}

struct Builder<'a> {
    /// Where `cells` will begin in the trie.
    base: usize,
    cells: Vec<u32>,
    buckets: Option<&'a mut dyn Buckets>,
    is_ipv6: bool,
}

impl Builder<'_> {
    fn after(base: usize) -> Self {
        Self {
            base,
            cells: Vec::new(),
            buckets: None,
            is_ipv6: false,
        }
    }

    /// `thin_out` leaves no prefix twice.
    fn roots(
        &mut self,
        prefixes: impl IntoIterator<Item = (IpNet, u32)>,
        thin_out: impl Fn(&mut Vec<Prefix>),
    ) -> [u32; 2] {
        let [v4, v6] = families(prefixes);
        [(v4, false), (v6, true)].map(|(mut sorted, is_ipv6)| {
            thin_out(&mut sorted);
            self.is_ipv6 = is_ipv6;
            if let Some(buckets) = &mut self.buckets {
                buckets.skim(is_ipv6, &mut sorted);
            }
            self.subtree(&sorted, 0, 0)
        })
    }

    /// The cell for `prefixes`, which share `depth` bits. An address that is in
    /// none of them gets the cell `outside`.
    fn subtree(&mut self, prefixes: &[Prefix], depth: u32, outside: u32) -> u32 {
        let (Some(first), Some(last)) = (prefixes.first(), prefixes.last()) else {
            return outside;
        };
        if first.length <= depth {
            return self.subtree(&prefixes[1..], depth, first.cell());
        }
        let around = outside >> layout::TP_TRIE_WIDTH_BITS;
        let bucket = (self.buckets.as_mut()).and_then(|it| it.take(self.is_ipv6, prefixes, around));
        if let Some(value) = bucket {
            return value << layout::TP_TRIE_WIDTH_BITS;
        }
        let shared = first.bits_shared_with(last).min(first.length) - depth;
        if shared >= MIN_WIDTH || prefixes.len() == 1 {
            self.guard(prefixes, depth, shared.min(MAX_GUARD_WIDTH), outside)
        } else {
            // With buckets, a cell may have several, and fewer cells stay in the cache.
            let sparseness = if self.buckets.is_some() { 2 } else { 4 };
            self.branch(
                prefixes,
                depth,
                branch_width(prefixes, depth, sparseness),
                outside,
            )
        }
    }

    fn guard(&mut self, prefixes: &[Prefix], depth: u32, width: u32, outside: u32) -> u32 {
        let start = self.cells.len();
        self.cells.resize(start + CELLS_PER_SLOT, 0);
        let guard = layout::tp_trie_guard {
            bits: prefixes[0].window(depth, width),
            inside: self.subtree(prefixes, depth + width, outside),
            outside,
        };
        self.cells[start..start + CELLS_PER_SLOT].copy_from_slice(bytemuck::cast_slice(&[guard]));
        link(self.base + start, width) | layout::TP_TRIE_GUARD
    }

    fn branch(&mut self, prefixes: &[Prefix], depth: u32, width: u32, outside: u32) -> u32 {
        let (start, mut cells) = (self.cells.len(), vec![outside; 1 << width]);
        self.cells.resize(start + cells.len(), 0);
        self.spread(prefixes, depth, width, 0, &mut cells);
        self.cells[start..][..cells.len()].copy_from_slice(&cells);
        link(self.base + start, width)
    }

    /// Enters `prefixes` into `cells`, which are those of a branch from `first_cell` on.
    fn spread(
        &mut self,
        mut prefixes: &[Prefix],
        depth: u32,
        width: u32,
        first_cell: usize,
        cells: &mut [u32],
    ) {
        while let Some(first) = prefixes.first() {
            let window = first.window(depth, width);
            let cell = window as usize - first_cell;
            if let Some(spare) = (depth + width).checked_sub(first.length) {
                cells[cell..cell + (1 << spare)].fill(first.cell());
                prefixes = &prefixes[1..];
            } else {
                let below = prefixes
                    .iter()
                    .take_while(|p| p.window(depth, width) == window);
                let (below, rest) = prefixes.split_at(below.count());
                cells[cell] = self.subtree(below, depth + width, cells[cell]);
                prefixes = rest;
            }
        }
    }
}

fn link(first_cell: usize, width: u32) -> u32 {
    ((first_cell / CELLS_PER_SLOT) as u32) << layout::TP_TRIE_SLOT_SHIFT | width
}

/// The widest branch in which a prefix begins in one cell of every `sparseness`.
fn branch_width(prefixes: &[Prefix], depth: u32, sparseness: usize) -> u32 {
    let mut partings = [0usize; MAX_BRANCH_WIDTH as usize];
    for pair in prefixes.windows(2) {
        let shared = pair[0].bits_shared_with(&pair[1]);
        if pair[0].bits != pair[1].bits && shared - depth < MAX_BRANCH_WIDTH {
            partings[(shared - depth) as usize] += 1;
        }
    }
    let (mut used, mut best) = (1, MIN_WIDTH);
    for (width, partings) in (1..).zip(partings) {
        used += partings;
        if used * sparseness >= 1 << width {
            best = best.max(width);
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cells(slots: &[layout::tp_trie_slot]) -> &[u32] {
        bytemuck::cast_slice(slots)
    }

    fn nets<const N: usize>(entries: [(&str, u32); N]) -> [(IpNet, u32); N] {
        entries.map(|(net, value)| (net.parse().unwrap(), value))
    }

    // The firewall's tests walk tries of the lowest value in both engines.
    #[test]
    fn the_two_orders_differ_only_where_a_longer_prefix_has_the_higher_value() {
        let falling = nets([
            ("0.0.0.0/0", 9),
            ("10.0.0.0/8", 5),
            ("10.1.0.0/16", 2),
            ("::1/128", 7),
        ]);
        assert_eq!(
            cells(&longest_prefix(falling)),
            cells(&lowest_value(falling, None))
        );

        let rising = nets([("10.0.0.0/8", 2), ("10.1.0.0/16", 5), ("10.0.0.0/8", 3)]);
        assert_eq!(
            cells(&lowest_value(rising, None)),
            cells(&longest_prefix([rising[0]]))
        );
        let value = |value: u32| value << layout::TP_TRIE_WIDTH_BITS;
        let guard_of_16 = [1, 0, value(5), value(2)];
        assert!(cells(&longest_prefix(rising)).ends_with(&guard_of_16));
    }
}
