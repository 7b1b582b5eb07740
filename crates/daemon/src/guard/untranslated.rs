//! Keeps a packet that is yet to be translated from leaving by a device that lacks the program for it.
//!
//! ```text
//! chain untranslated {
//!     type filter hook postrouting priority 2147483647;
//!     oif != @translating iif != 0 ip saddr @inside ip daddr != @spared counter drop
//!     oif != @translating iif != 0 ip saddr @replying4 counter drop    # and both for IPv6
//!     oif != @translating iif != 0 ip daddr @asked4 counter drop
//!     oif != @translating iif != 0 meta nfproto ipv4 counter drop      # for a plugin
//! }
//! ```
//!
//! It comes last, and so leaves alone what Linux has masqueraded.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::Ipv4Net;
use twinpath_host::filters::guard::UNTRANSLATED as CHAIN;

use super::Rules;
use super::messages::{
    Key, Message, address_set, chain, compare, interval_set, lookup, meta, payload, set,
};

const TRANSLATING: &str = "translating";
const INSIDE: &str = "inside";
const SPARED: &str = "spared";

/// Where an IP header has its addresses.
struct Header {
    version: u8,
    nfproto: i32,
    key: Key,
    source: i32,
    length: i32,
}

const IPV4: Header = Header {
    version: 4,
    nfproto: libc::NFPROTO_IPV4,
    key: Key::IPV4,
    source: 12,
    length: 4,
};
const IPV6: Header = Header {
    version: 6,
    nfproto: libc::NFPROTO_IPV6,
    key: Key::IPV6,
    source: 8,
    length: 16,
};

impl Header {
    fn source(&self) -> Vec<u8> {
        payload(self.source, self.length)
    }

    fn destination(&self) -> Vec<u8> {
        payload(self.source + self.length, self.length)
    }

    /// A rule for the packets of this version that meet `matches`.
    fn rule(&self, matches: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let is_forwarded_past = [
            meta(libc::NFT_META_OIF, libc::NFT_REG_1),
            lookup(TRANSLATING, libc::NFT_LOOKUP_F_INV),
            // The host's own packets have arrived nowhere.
            meta(libc::NFT_META_IIF, libc::NFT_REG_1),
            compare(libc::NFT_CMP_NEQ, &[0; 4]),
            meta(libc::NFT_META_NFPROTO, libc::NFT_REG_1),
            compare(libc::NFT_CMP_EQ, &[self.nfproto as u8]),
        ];
        [&is_forwarded_past, matches].concat()
    }

    fn own(&self, addresses: &BTreeSet<IpAddr>) -> Vec<Vec<u8>> {
        let octets = addresses.iter().map(|address| match address {
            IpAddr::V4(it) => Vec::from(it.octets()),
            IpAddr::V6(it) => Vec::from(it.octets()),
        });
        Vec::from_iter(octets.filter(|it| it.len() == self.length as usize))
    }
}

pub(super) fn contents(rules: &Rules) -> Vec<Message> {
    if !rules.translates() {
        return Vec::new();
    }
    let devices = rules.translating.iter().map(|it| it.to_ne_bytes().into());
    let (mut sets, mut drops) = (set(TRANSLATING, Key::IFINDEX, devices), Vec::new());
    if !rules.inside.is_empty() {
        let spared = [&rules.inside[..], &rules.except].concat();
        sets.extend(interval_set(INSIDE, bounds(&rules.inside)));
        sets.extend(interval_set(SPARED, bounds(&spared)));
        drops.push(IPV4.rule(&[
            IPV4.source(),
            lookup(INSIDE, 0),
            IPV4.destination(),
            lookup(SPARED, libc::NFT_LOOKUP_F_INV),
        ]));
    }
    for header in [IPV4, IPV6] {
        let ends = [
            ("replying", header.own(&rules.replying), header.source()),
            ("asked", header.own(&rules.asked), header.destination()),
        ];
        for (stem, backends, end) in ends.into_iter().filter(|it| !it.1.is_empty()) {
            let name = format!("{stem}{}", header.version);
            sets.extend(address_set(&name, header.key, backends.into_iter()));
            drops.push(header.rule(&[end, lookup(&name, 0)]));
        }
        drops.extend(rules.forwarded.then(|| header.rule(&[])));
    }
    let hook = (libc::NF_INET_POST_ROUTING, i32::MAX);
    [sets, chain(CHAIN, hook, Vec::new(), drops)].concat()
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
