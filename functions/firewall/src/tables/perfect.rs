//! A perfect hash whose pilots are also a filter for absent keys.
//!
//! A hash selects a bucket of about four keys, and the bucket's pilot, mixed
//! with the hash, selects a slot. A pilot starts as two bits for each of its
//! keys, and gains a further bit or two until those keys land in free slots.

use twinpath_datapath::layout;

const KEYS_PER_BUCKET: usize = 4;
/// Up to four further bits in a pilot; each digit in base 65 names one or none.
const ATTEMPTS: u32 = 65u32.pow(4);

pub struct Perfect {
    pub pilots: Vec<u64>,
    pub slots: u32,
}

impl Perfect {
    /// Equal hashes get one slot. `None` asks for another seed.
    pub fn new(hashes: &[u64]) -> Option<Self> {
        let buckets = hashes.len().div_ceil(KEYS_PER_BUCKET) as u32;
        let mut ends = vec![0u32; buckets as usize];
        for &hash in hashes {
            ends[scale(hash, buckets)] += 1;
        }
        let mut total = 0;
        for end in &mut ends {
            total += std::mem::replace(end, total);
        }
        let mut grouped = vec![0; hashes.len()];
        for &hash in hashes {
            let end = &mut ends[scale(hash, buckets)];
            grouped[*end as usize] = hash;
            *end += 1;
        }

        // Each size of bucket has its numbers in one list and its keys in
        // another, so that the search reads memory in order.
        let mut by_size = Vec::<(Vec<u32>, Vec<u64>)>::new();
        let mut keys = Vec::new();
        let (mut start, mut distinct) = (0, 0);
        for (bucket, end) in (0..).zip(ends) {
            keys.clear();
            for hash in &grouped[start..end as usize] {
                if !keys.contains(hash) {
                    keys.push(*hash);
                }
            }
            by_size.resize_with(by_size.len().max(keys.len() + 1), Default::default);
            by_size[keys.len()].0.push(bucket);
            by_size[keys.len()].1.extend(&keys);
            distinct += keys.len() as u32;
            start = end as usize;
        }
        drop(grouped);

        // With a sixth to spare the last buckets still find room quickly.
        let slots = distinct + distinct.div_ceil(6) + distinct.min(8);
        let mut taken = Taken(vec![0; slots.div_ceil(64) as usize]);
        let mut pilots = vec![0; buckets as usize];
        for (size, (buckets, keys)) in by_size.iter().enumerate().skip(1).rev() {
            for (&bucket, keys) in buckets.iter().zip(keys.chunks_exact(size)) {
                pilots[bucket as usize] = taken.place(keys, slots)?;
            }
        }
        Some(Self { pilots, slots })
    }

    pub fn slot(&self, hash: u64) -> usize {
        let pilot = self.pilots[scale(hash, self.pilots.len() as u32)];
        slot(hash, pilot, self.slots)
    }
}

/// One bit a slot.
struct Taken(Vec<u64>);

impl Taken {
    fn has(&self, slot: usize) -> bool {
        self.0[slot / 64] >> (slot % 64) & 1 != 0
    }

    fn flip(&mut self, slot: usize) {
        self.0[slot / 64] ^= 1 << (slot % 64);
    }

    /// Takes a slot for each key, and returns the pilot that leads to them.
    fn place(&mut self, keys: &[u64], slots: u32) -> Option<u64> {
        let filter = keys.iter().fold(0, |bits, hash| {
            bits | 1 << (hash & 63) | 1 << (hash >> 6 & 63)
        });
        (0..ATTEMPTS)
            .map(|attempt| filter | further_bits(attempt))
            .find(|&pilot| {
                let wanted = || keys.iter().map(|&hash| slot(hash, pilot, slots));
                // No early exit: it would be mispredicted on every attempt.
                if wanted().fold(false, |clash, slot| clash | self.has(slot)) {
                    return false;
                }
                wanted().for_each(|slot| self.flip(slot));
                let apart = wanted()
                    .enumerate()
                    .all(|(i, a)| wanted().take(i).all(|b| a != b));
                if !apart {
                    wanted().for_each(|slot| self.flip(slot));
                }
                apart
            })
    }
}

fn further_bits(mut attempt: u32) -> u64 {
    let mut bits = 0;
    while attempt != 0 {
        bits |= 1u64.checked_shl(attempt % 65).unwrap_or(0);
        attempt /= 65;
    }
    bits
}

/// As `tp_hash_range` in C.
pub fn scale(hash: u64, count: u32) -> usize {
    (((hash >> 32) * u64::from(count)) >> 32) as usize
}

/// As `fw_exact_entry` in C.
fn slot(hash: u64, pilot: u64, slots: u32) -> usize {
    scale((hash ^ pilot).wrapping_mul(layout::FW_SLOT_MIXER), slots)
}
