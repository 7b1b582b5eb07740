//! Keeps NAT's inside sources from leaving by a device that lacks the program which translates them.
//!
//! ```text
//! chain untranslated {
//!     type filter hook postrouting priority 2147483647;
//!     oif != @translating iif != 0 ip saddr @inside ip daddr != @spared counter drop
//! }
//! ```
//!
//! It comes last, and so leaves alone what Linux has masqueraded.

use std::collections::BTreeSet;

use ipnet::Ipv4Net;

use super::Rules;
use super::messages::{Key, Message, chain, compare, interval_set, lookup, meta, payload, set};

pub(super) const CHAIN: &str = "untranslated";
const TRANSLATING: &str = "translating";
const INSIDE: &str = "inside";
const SPARED: &str = "spared";

// In the IPv4 header.
const SOURCE: i32 = 12;
const DESTINATION: i32 = 16;

pub(super) fn contents(rules: &Rules) -> Vec<Message> {
    if rules.inside.is_empty() {
        return Vec::new();
    }
    let devices = rules.translating.iter().map(|it| it.to_ne_bytes().into());
    let spared = [&rules.inside[..], &rules.except].concat();
    let matches = vec![
        meta(libc::NFT_META_OIF, libc::NFT_REG_1),
        lookup(TRANSLATING, libc::NFT_LOOKUP_F_INV),
        // The host's own packets have arrived nowhere.
        meta(libc::NFT_META_IIF, libc::NFT_REG_1),
        compare(libc::NFT_CMP_NEQ, &[0; 4]),
        meta(libc::NFT_META_NFPROTO, libc::NFT_REG_1),
        compare(libc::NFT_CMP_EQ, &[libc::NFPROTO_IPV4 as u8]),
        payload(SOURCE, 4),
        lookup(INSIDE, 0),
        payload(DESTINATION, 4),
        lookup(SPARED, libc::NFT_LOOKUP_F_INV),
    ];
    let hook = (libc::NF_INET_POST_ROUTING, i32::MAX);
    [
        set(TRANSLATING, Key::IFINDEX, devices),
        interval_set(INSIDE, bounds(&rules.inside)),
        interval_set(SPARED, bounds(&spared)),
        chain(CHAIN, hook, Vec::new(), matches),
    ]
    .concat()
}

/// In order, the first address of each run and the first beyond it.
fn bounds(nets: &Vec<Ipv4Net>) -> BTreeSet<u32> {
    let nets = Ipv4Net::aggregate(nets);
    let starts = BTreeSet::from_iter(nets.iter().map(|it| it.network().to_bits()));
    let ends = (nets.iter()).filter_map(|it| it.broadcast().to_bits().checked_add(1));
    // Where one ends and the next begins, the run goes on.
    &starts ^ &ends.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_and_adjacent_prefixes_make_one_run() {
        let of = |nets: &[&str]| {
            let nets = nets.iter().map(|it| it.parse().unwrap());
            Vec::from_iter(bounds(&nets.collect()))
        };
        let nets = ["10.0.1.0/24", "10.0.2.0/24", "10.0.2.8/29", "128.0.0.0/1"];
        assert_eq!(of(&nets), [0x0a00_0100, 0x0a00_0300, 0x8000_0000]);
        assert_eq!(of(&["0.0.0.0/0"]), [0]);
    }
}
