//! Builds the filter that `c/include/twinpath/address_filter.h` reads.

use std::net::IpAddr;

use bytemuck::Zeroable;
use ipnet::IpNet;

use crate::layout::{TP_ADDRESS_FILTER_MIXER, TP_ADDRESS_FILTER_ORDER, tp_address_filter};
use crate::raw_addr;

/// So many addresses of one prefix set nearly every bit.
const SATURATED: usize = 64 << TP_ADDRESS_FILTER_ORDER;

impl tp_address_filter {
    /// A filter that may hold every address of `prefixes`.
    pub fn of(prefixes: impl IntoIterator<Item = IpNet>) -> Self {
        let mut filter = Self::zeroed();
        for prefix in prefixes {
            let ends = [prefix.network(), prefix.broadcast()];
            for (count, address) in ends.into_iter().chain(prefix.hosts()).enumerate() {
                if count > SATURATED {
                    filter.word.fill(u64::MAX);
                    return filter;
                }
                filter.add(fold(address));
            }
        }
        filter
    }

    pub(crate) fn add(&mut self, folded: u32) {
        let hash = u64::from(folded).wrapping_mul(TP_ADDRESS_FILTER_MIXER)
            >> (64 - TP_ADDRESS_FILTER_ORDER - 12);
        self.word[hash as usize >> 12] |= 1 << ((hash >> 6) % 64) | 1 << (hash % 64);
    }
}

pub(crate) fn fold(address: IpAddr) -> u32 {
    let words: [u32; 4] = bytemuck::cast(raw_addr(address));
    words.into_iter().fold(0, |all, word| all ^ word)
}
