//! A Bloom filter of the destinations that subscribers may be kept from. It spares all other
//! packets the lookups of guards, peers and closed networks.

use std::net::IpAddr;
use std::sync::atomic::Ordering;

use ipnet::IpNet;
use twinpath_datapath::layout::UPF_SUSPECT_BITS;
use twinpath_datapath::{Array, Dataplane, Result, raw_addr};

/// Of each IP version.
const BITS: usize = 1 << UPF_SUSPECT_BITS;
const WORDS: usize = 2 * BITS / 64;

pub(super) struct Suspects {
    pub words: Array,
    seed: u64,
}

impl Suspects {
    pub fn new(dataplane: &Dataplane, seed: u64) -> Result<Self> {
        let words = dataplane.array::<u64>(WORDS)?.share();
        Ok(Self { words, seed })
    }

    /// As `upf_is_suspect`.
    fn bit(&self, address: IpAddr) -> usize {
        let [first, _] = raw_addr(address).word;
        let (network, half) = match address {
            IpAddr::V4(_) => (first & 0xff_ffff, 0),
            IpAddr::V6(_) => (first, BITS),
        };
        half + (network.wrapping_mul(self.seed) >> (64 - UPF_SUSPECT_BITS)) as usize
    }

    pub fn add(&self, address: IpAddr) {
        let bit = self.bit(address);
        self.words.words()[bit / 64].fetch_or(1 << (bit % 64), Ordering::Relaxed);
    }

    /// Leaves only these. What was and is among them is never missing.
    pub fn set(&self, prefixes: impl IntoIterator<Item = IpNet>) {
        let mut words = vec![0u64; WORDS];
        for prefix in prefixes {
            let ipv6 = prefix.addr().is_ipv6();
            let unit = if ipv6 { 64 } else { 24 }.max(prefix.prefix_len());
            if u32::from(unit - prefix.prefix_len()) >= UPF_SUSPECT_BITS {
                words[usize::from(ipv6) * WORDS / 2..][..WORDS / 2].fill(u64::MAX);
                continue;
            }
            for part in prefix.subnets(unit).into_iter().flatten() {
                let bit = self.bit(part.addr());
                words[bit / 64] |= 1 << (bit % 64);
            }
        }
        for (at, word) in words.iter().enumerate() {
            self.words.write(at, word);
        }
    }
}
