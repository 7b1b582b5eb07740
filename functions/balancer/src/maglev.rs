//! Maglev consistent hashing, with weights.
//!
//! Every backend has its own order of preference over the table's slots, which follows from its
//! address alone. Backends take turns at claiming their most preferred free slot, as often as
//! their weights say. Shares come out all but exact, and a change to one backend moves few flows
//! between the others.
//!
//! Balancers that share traffic must agree on the table, across machines and across versions.
//! Nothing here may change its result.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::{IpAddr, SocketAddr};

use crate::service::Backend;

/// The number of slots. It is prime, so a walk with any stride visits them all.
pub const TABLE_SIZE: usize = 65537;

const FREE: u16 = u16::MAX;

/// For each of [`TABLE_SIZE`] slots, an index into `backends`; empty if none has a weight.
///
/// The address that a slot stands for does not depend on the order of `backends`. Each backend
/// with a weight gets at least one slot.
///
/// # Panics
/// With more than 65,535 backends.
pub fn table(backends: &[Backend]) -> Vec<u16> {
    assert!(backends.len() <= usize::from(FREE), "too many backends");
    let mut claimants: Vec<_> = (0..FREE)
        .zip(backends)
        .filter(|(_, backend)| backend.weight > 0)
        .map(|(index, backend)| Claimant::new(index, backend))
        .collect();
    claimants.sort_unstable_by_key(|claimant| (claimant.identity, claimant.period));
    match &claimants[..] {
        [] => return Vec::new(),
        [only] => return vec![only.index; TABLE_SIZE],
        _ => {}
    }

    let mut slots = vec![FREE; TABLE_SIZE];
    let mut turns: BinaryHeap<_> = (0..claimants.len())
        .map(|rank| Reverse((0, rank)))
        .collect();
    for _ in 0..TABLE_SIZE {
        let mut turn = turns.peek_mut().expect("turns are never removed");
        let Reverse((time, rank)) = &mut *turn;
        claimants[*rank].claim(&mut slots);
        *time += claimants[*rank].period;
    }
    slots
}

struct Claimant {
    index: u16,
    identity: (u128, u16),
    /// The time between two turns.
    period: u64,
    next_slot: usize,
    stride: usize,
}

impl Claimant {
    fn new(index: u16, backend: &Backend) -> Self {
        let identity @ (address, port) = identity(backend.address);
        let words = [(address >> 64) as u64, address as u64, u64::from(port)];
        let hash = words.iter().fold(0, |hash, word| mix(hash ^ word));
        Self {
            index,
            identity,
            period: (1 << 40) / u64::from(backend.weight),
            next_slot: (hash % TABLE_SIZE as u64) as usize,
            stride: (mix(hash) % (TABLE_SIZE as u64 - 1)) as usize + 1,
        }
    }

    fn claim(&mut self, slots: &mut [u16]) {
        while slots[self.next_slot] != FREE {
            self.next_slot += self.stride;
            if self.next_slot >= TABLE_SIZE {
                self.next_slot -= TABLE_SIZE;
            }
        }
        slots[self.next_slot] = self.index;
    }
}

fn identity(address: SocketAddr) -> (u128, u16) {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    (ip.to_bits(), address.port())
}

/// One step of SplitMix64. The standard library's hashers promise no stable result.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(weights: &[u16]) -> Vec<Backend> {
        let backend = |(index, &weight): (usize, &u16)| Backend {
            address: ([198, 18, (index >> 8) as u8, index as u8], 8080).into(),
            weight,
            drain: false,
        };
        weights.iter().enumerate().map(backend).collect()
    }

    fn choices(backends: &[Backend]) -> Vec<SocketAddr> {
        let address = |index: u16| backends[usize::from(index)].address;
        table(backends).into_iter().map(address).collect()
    }

    fn shares(weights: &[u16]) -> Vec<usize> {
        let mut shares = vec![0; weights.len()];
        for index in table(&pool(weights)) {
            shares[usize::from(index)] += 1;
        }
        shares
    }

    #[test]
    fn the_order_of_backends_does_not_matter() {
        let mut backends = pool(&[1, 5, 1, 0, 1000, 5, 30, 1]);
        let expected = choices(&backends);
        for seed in 0..8 {
            fastrand::Rng::with_seed(seed).shuffle(&mut backends);
            assert!(choices(&backends) == expected);
        }
    }

    #[test]
    fn equal_weights_differ_by_one_slot_at_most() {
        for count in [1, 2, 7, 1024] {
            let fair = TABLE_SIZE / count..=TABLE_SIZE.div_ceil(count);
            assert!(shares(&vec![3; count]).iter().all(|n| fair.contains(n)));
        }
    }

    #[test]
    fn shares_follow_weights() {
        let weights = [1, 2, 0, 97, 900];
        for (share, weight) in shares(&weights).into_iter().zip(weights) {
            let fair = TABLE_SIZE * usize::from(weight) / 1000;
            assert!(share.abs_diff(fair) <= 3, "{share} for {weight}");
            assert_eq!(share == 0, weight == 0);
        }
    }

    #[test]
    fn the_lightest_among_many_heavy_backends_gets_a_slot() {
        let mut weights = [1000; 1024];
        weights[1023] = 1;
        assert_eq!(shares(&weights)[1023], 1);
    }

    #[test]
    fn without_a_weight_there_is_no_table() {
        assert!(table(&[]).is_empty());
        assert!(table(&pool(&[0, 0])).is_empty());
    }

    #[test]
    fn removing_a_backend_moves_few_flows_of_the_others() {
        for weights in [vec![1; 3], vec![1; 100], (1..=20).collect()] {
            let mut backends = pool(&weights);
            let before = choices(&backends);
            let removed = backends.remove(backends.len() / 2).address;
            let pairs = before.into_iter().zip(choices(&backends));
            let moved = pairs.filter(|&(a, b)| a != removed && a != b).count();
            assert!(moved < TABLE_SIZE / 100, "{moved} slots moved");
        }
    }

    #[test]
    fn the_table_is_the_same_in_every_version() {
        let digest = |backends: &[Backend]| {
            let step = |sum: u32, index| sum.wrapping_mul(31).wrapping_add(u32::from(index));
            table(backends).into_iter().fold(0, step)
        };
        let mut backends = pool(&[1, 2, 3]);
        assert_eq!(digest(&backends), 4_070_011_890);
        for (host, backend) in (1..).zip(&mut backends) {
            backend.address = ([0x2001, 0xdb8, 0, 0, 0, 0, 0, host], 443).into();
        }
        assert_eq!(digest(&backends), 898_340_060);
    }
}
