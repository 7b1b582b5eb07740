//! Builds the longest-prefix-match trie that `c/include/twinpath/trie.h` walks.

use ipnet::IpNet;

use crate::layout;

/// The most prefixes in one trie.
///
/// A cell addresses 2^25 slots. Each prefix adds at most one branch of four
/// slots and four guards; wider branches take under one slot a child.
pub const MAX_PREFIXES: usize = 4_000_000;

/// The greatest value that a prefix can have.
pub const MAX_VALUE: u32 = u32::MAX >> layout::TP_TRIE_WIDTH_BITS;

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
    build(prefixes, |sorted| {
        sorted.dedup_by_key(|prefix| (prefix.bits, prefix.length))
    })
}

/// A trie that gives an address the lowest value among its prefixes, or 0 if it has none.
///
/// # Panics
/// As [`longest_prefix`] does.
pub fn lowest_value(prefixes: impl IntoIterator<Item = (IpNet, u32)>) -> Vec<layout::tp_trie_slot> {
    // Without the prefixes that lie in one of a lower value, the longest is the lowest.
    build(prefixes, |sorted| {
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
    })
}

/// `thin_out` leaves no prefix twice.
fn build(
    prefixes: impl IntoIterator<Item = (IpNet, u32)>,
    thin_out: impl Fn(&mut Vec<Prefix>),
) -> Vec<layout::tp_trie_slot> {
    let mut families = [Vec::new(), Vec::new()];
    for (net, value) in prefixes {
        assert!(value <= MAX_VALUE, "a trie's value is out of range");
        let (family, bits) = match net {
            IpNet::V4(net) => (0, u128::from(net.network().to_bits()) << 96),
            IpNet::V6(net) => (1, net.network().to_bits()),
        };
        let length = net.prefix_len().into();
        families[family].push(Prefix {
            bits,
            length,
            value,
        });
    }
    let count = families[0].len() + families[1].len();
    assert!(count <= MAX_PREFIXES, "too many prefixes for a trie");

    // The first slot holds the roots.
    let mut builder = Builder {
        cells: vec![0; CELLS_PER_SLOT],
    };
    for (family, mut prefixes) in families.into_iter().enumerate() {
        prefixes.sort_unstable();
        thin_out(&mut prefixes);
        builder.cells[family] = builder.subtree(&prefixes, 0, 0);
    }
    let slots = builder.cells.chunks_exact(CELLS_PER_SLOT);
    slots
        .map(|cells| bytemuck::pod_read_unaligned(bytemuck::cast_slice(cells)))
        .collect()
}

/// Sorts before the prefixes that it covers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Prefix {
    bits: u128,
    length: u32,
    value: u32,
}

impl Prefix {
    fn window(&self, depth: u32, width: u32) -> u64 {
        (self.bits << depth >> (128 - width)) as u64
    }

    fn bits_shared_with(&self, other: &Self) -> u32 {
        (self.bits ^ other.bits).leading_zeros()
    }

    fn cell(&self) -> u32 {
        self.value << layout::TP_TRIE_WIDTH_BITS
    }
}

struct Builder {
    cells: Vec<u32>,
}

impl Builder {
    /// The cell for `prefixes`, which share `depth` bits. An address that is in
    /// none of them gets the cell `outside`.
    fn subtree(&mut self, prefixes: &[Prefix], depth: u32, outside: u32) -> u32 {
        let (Some(first), Some(last)) = (prefixes.first(), prefixes.last()) else {
            return outside;
        };
        if first.length <= depth {
            return self.subtree(&prefixes[1..], depth, first.cell());
        }
        let shared = first.bits_shared_with(last).min(first.length) - depth;
        if shared >= MIN_WIDTH || prefixes.len() == 1 {
            self.guard(prefixes, depth, shared.min(MAX_GUARD_WIDTH), outside)
        } else {
            self.branch(prefixes, depth, branch_width(prefixes, depth), outside)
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
        link(start, width) | layout::TP_TRIE_GUARD
    }

    fn branch(&mut self, mut prefixes: &[Prefix], depth: u32, width: u32, outside: u32) -> u32 {
        let start = self.cells.len();
        self.cells.resize(start + (1 << width), outside);
        while let Some(first) = prefixes.first() {
            let window = first.window(depth, width);
            let cell = start + window as usize;
            if let Some(spare) = (depth + width).checked_sub(first.length) {
                self.cells[cell..cell + (1 << spare)].fill(first.cell());
                prefixes = &prefixes[1..];
            } else {
                let below = prefixes
                    .iter()
                    .take_while(|p| p.window(depth, width) == window);
                let (below, rest) = prefixes.split_at(below.count());
                self.cells[cell] = self.subtree(below, depth + width, self.cells[cell]);
                prefixes = rest;
            }
        }
        link(start, width)
    }
}

fn link(first_cell: usize, width: u32) -> u32 {
    ((first_cell / CELLS_PER_SLOT) as u32) << layout::TP_TRIE_SLOT_SHIFT | width
}

/// The widest branch in which a prefix begins in one cell of every four.
fn branch_width(prefixes: &[Prefix], depth: u32) -> u32 {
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
        if used * 4 >= 1 << width {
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
            cells(&lowest_value(falling))
        );

        let rising = nets([("10.0.0.0/8", 2), ("10.1.0.0/16", 5), ("10.0.0.0/8", 3)]);
        assert_eq!(
            cells(&lowest_value(rising)),
            cells(&longest_prefix([rising[0]]))
        );
        let value = |value: u32| value << layout::TP_TRIE_WIDTH_BITS;
        let guard_of_16 = [1, 0, value(5), value(2)];
        assert!(cells(&longest_prefix(rising)).ends_with(&guard_of_16));
    }
}
