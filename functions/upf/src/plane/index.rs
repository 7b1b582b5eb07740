//! From a key to its first rule: a hash table with chains, which one thread writes.
//!
//! Every change is one store, so a packet finds either the old rules or the new.

use std::mem::offset_of;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};

use ipnet::IpNet;
use twinpath_datapath::layout::{self, upf_heads, upf_rule};
use twinpath_datapath::{Array, Result, raw_addr};

use super::pinned::Source;
use super::settings::family;
use crate::rules::NetworkIndex;

/// A session has two or three keys, so most chains have one.
const BUCKETS_PER_SESSION: u32 = 8;
const MIN_BUCKETS: u32 = 1 << 18;
/// The rules and meters of fewer sessions are mostly in a cache, and hints would only cost time.
const MIN_HINTED_SESSIONS: u32 = 200_000;
const RUN: u32 = 1 << layout::UPF_RUN_BITS;
const GUARD_BUCKETS: u32 = 1 << layout::UPF_GUARD_BITS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub space: u16,
    pub value: u64,
}

impl Key {
    pub fn teid(teid: u32) -> Self {
        Self {
            space: layout::UPF_TEID as u16,
            value: teid.into(),
        }
    }

    pub fn subscriber(network: NetworkIndex, address: IpAddr) -> Self {
        let (space, value) = match address {
            IpAddr::V4(address) => (layout::UPF_IPV4, address.to_bits().into()),
            IpAddr::V6(address) => (layout::UPF_IPV6, (address.to_bits() >> 64) as u64),
        };
        Self {
            space: space as u16 + 2 * network,
            value,
        }
    }

    /// What [`Self::subscriber`] was given, with the length that counts.
    pub fn as_subscriber(self) -> Option<(NetworkIndex, IpNet)> {
        let space = self.space.checked_sub(layout::UPF_IPV4 as u16)?;
        let prefix = match space % 2 {
            0 => IpAddr::V4((self.value as u32).into()).into(),
            _ => IpNet::new_assert(IpAddr::V6((u128::from(self.value) << 64).into()), 64),
        };
        Some((space / 2, prefix))
    }
}

/// Half of a word that names a rule.
struct Link<'a> {
    word: &'a AtomicU64,
    shift: u32,
}

impl Link<'_> {
    fn get(&self) -> u32 {
        (self.word.load(Ordering::Relaxed) >> self.shift) as u32
    }

    fn set(&self, cell: u32) {
        let other = self.word.load(Ordering::Relaxed) & !(u64::from(u32::MAX) << self.shift);
        let word = other | (u64::from(cell) << self.shift);
        self.word.store(word, Ordering::Release);
    }
}

pub(super) struct Index {
    /// Packets write them, so they are not pinned.
    pub hints: Array,
    pub heads: Array,
    rules: Array,
    pub seed: [u64; 2],
    pub runs: u32,
}

impl Index {
    pub fn new(source: Source, sessions: u32, rules: Array) -> Result<Self> {
        let runs = (sessions * BUCKETS_PER_SESSION).max(MIN_BUCKETS);
        let buckets = (GUARD_BUCKETS + runs + RUN) as usize;
        let [a, b, ..] = source.dataplane.seed().key;
        let hints = if sessions >= MIN_HINTED_SESSIONS {
            buckets
        } else {
            0
        };
        Ok(Self {
            hints: source.dataplane.array::<layout::upf_hint>(hints)?.share(),
            heads: source.array::<upf_heads>("upf_index", buckets.div_ceil(2))?,
            rules,
            seed: source.pinned.map_or([a | 1, b | 1], |pinned| pinned.seed),
            runs,
        })
    }

    /// As `upf_address_key`, in the space of guarded addresses or of peers.
    pub fn address_key(&self, space: layout::upf_space, address: IpAddr) -> Key {
        let [high, low] = raw_addr(address).word;
        let mixed = low.wrapping_add(family(address).into());
        Key {
            space: space as u16,
            value: high.wrapping_add(mixed.wrapping_mul(self.seed[1])),
        }
    }

    /// As `upf_bucket_of` and `upf_guard_bucket_of`.
    fn bucket(&self, Key { space, value }: Key) -> u32 {
        let [a, b] = self.seed;
        if u32::from(space) == layout::UPF_GUARD {
            return (value.wrapping_mul(a) >> (64 - layout::UPF_GUARD_BITS)) as u32;
        }
        let run = (value >> layout::UPF_RUN_BITS).wrapping_add(b.wrapping_mul(space.into()));
        let hash = run.wrapping_mul(a);
        let hash = (hash ^ (hash >> 32)).wrapping_mul(b);
        GUARD_BUCKETS + (((hash >> 32) * u64::from(self.runs)) >> 32) as u32 + value as u32 % RUN
    }

    fn field(&self, cell: u32, offset: usize) -> &AtomicU64 {
        &self.rules.words()[(cell as usize * size_of::<upf_rule>() + offset) / 8]
    }

    fn chain(&self, cell: u32) -> Link<'_> {
        const { assert!(offset_of!(upf_rule, chain) % 8 == 0) };
        let word = self.field(cell, offset_of!(upf_rule, chain));
        Link { word, shift: 0 }
    }

    /// The link to the key's first rule, or the end of its bucket; and how many come before.
    fn link(&self, key: Key) -> (Link<'_>, u32) {
        const { assert!(offset_of!(upf_rule, space) % 8 == 0) };
        let bucket = self.bucket(key);
        let mut link = Link {
            word: &self.heads.words()[bucket as usize / 2],
            shift: bucket % 2 * 32,
        };
        let mut before = 0;
        loop {
            let cell = link.get();
            let read = |offset| self.field(cell, offset).load(Ordering::Relaxed);
            let (value, space) = (offset_of!(upf_rule, key), offset_of!(upf_rule, space));
            if cell == 0 || (read(value) == key.value && read(space) as u16 == key.space) {
                return (link, before);
            }
            link = self.chain(cell);
            before += 1;
        }
    }

    /// The key's first rule, or 0.
    pub fn get(&self, key: Key) -> u32 {
        self.link(key).0.get()
    }

    /// The first rule of every key.
    pub fn firsts(&self) -> impl Iterator<Item = u32> {
        let words = self.heads.words().iter();
        let heads = words.flat_map(|word| [0, 32].map(|shift| Link { word, shift }.get()));
        let some = |cell| (cell != 0).then_some(cell);
        heads.flat_map(move |head| {
            std::iter::successors(some(head), move |&cell| some(self.chain(cell).get()))
        })
    }

    /// Whether a packet would look far enough to find the key.
    pub fn has_room(&self, key: Key) -> bool {
        self.link(key).1 < layout::UPF_MAX_CHAIN
    }

    /// Makes `first`, which must hold the key, its first rule, or with 0 removes the key. Gives
    /// the first rule that it had, or 0.
    pub fn set(&self, key: Key, first: u32) -> u32 {
        let (link, _) = self.link(key);
        let old = link.get();
        let rest = if old == 0 { 0 } else { self.chain(old).get() };
        if first == 0 {
            link.set(rest);
        } else {
            self.chain(first).set(rest);
            link.set(first);
        }
        old
    }
}
