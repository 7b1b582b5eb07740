//! The guard's tables, as nf_tables takes them over netlink.
//!
//! ```text
//! table inet twinpath-NAME {        # and the same in the family bridge
//!     set names { type ifname; }
//!     set chained { type ifname . iface_index; }
//!     chain guard {
//!         type filter hook prerouting priority -2147483648;
//!         iifname @names iifname . iif != @chained counter drop
//!     }
//! }
//! table netdev twinpath-NAME {      # only while a device is shut
//!     chain guard { type filter hook ingress devices = { ... } ...; counter drop }
//! }
//! ```
//!
//! A table with the flag `owner` would be spared by `nft flush ruleset`. But while one exists,
//! `nft -j list ruleset` of nftables 1.0.6 prints broken JSON, which other programs read.

use std::io;

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE};
use netlink_sys::protocols::NETLINK_NETFILTER;
use twinpath_host::filters::guard::CHAIN;
pub(super) use twinpath_host::filters::guard::table_name as name;
use twinpath_host::netlink::{Netlink, Subscription};

use super::messages::{Key, Message, chain, lookup, meta, set, table};
use super::{Rules, untranslated};

const NAMES: &str = "names";
const CHAINED: &str = "chained";
/// One below `NFT_NETDEVICE_MAX`, which the kernel refuses.
const MAX_DEVICES: usize = 255;

/// Before all other chains at prerouting, and for the family netdev at ingress.
const FIRST: (i32, i32) = (0, i32::MIN);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    Inet = libc::NFPROTO_INET as isize,
    Bridge = libc::NFPROTO_BRIDGE as isize,
    Netdev = libc::NFPROTO_NETDEV as isize,
}

impl Family {
    pub const ALL: [Self; 3] = [Self::Inet, Self::Bridge, Self::Netdev];

    /// A `struct nfgenmsg`.
    fn header(self) -> Vec<u8> {
        vec![self as u8, 0, 0, 0]
    }
}

/// A table's attributes, among them its handle, its flags and how many chains and sets it has; and
/// the number of its rules.
pub(super) type Fingerprint = (Vec<u8>, usize);

pub(super) fn subscribe() -> io::Result<Subscription> {
    Subscription::of(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])
}

/// Those of one instance.
pub(super) struct Tables {
    netlink: Netlink,
    name: Vec<u8>,
}

impl Tables {
    pub fn open(instance: &str) -> io::Result<Self> {
        Ok(Self {
            netlink: Netlink::of(NETLINK_NETFILTER)?,
            name: table(&name(instance)),
        })
    }

    /// `None` if there is no such table.
    pub fn fingerprint(&self, family: Family) -> Option<Fingerprint> {
        let (request, mut rules) = ([family.header(), self.name.clone()].concat(), 0);
        let table = (self.netlink).request(kind(libc::NFT_MSG_GETTABLE), 0, &request);
        let table = table.ok()?.get(family.header().len()..)?.to_vec();
        let dumped = (self.netlink).dump(kind(libc::NFT_MSG_GETRULE), &request, |_| rules += 1);
        dumped.ok().map(|()| (table, rules))
    }

    /// Replaces a table in one step, or removes it if it would drop nothing.
    pub fn write(&self, family: Family, rules: &Rules) -> io::Result<()> {
        let replace = |contents| self.replace(family, contents);
        match family {
            Family::Inet => replace([by_name(rules), untranslated::contents(rules)].concat()),
            Family::Bridge => replace(by_name(rules)),
            // Older kernels know no hook on a device that does not exist.
            Family::Netdev => replace(by_device(rules.shut.iter().chain(&rules.awaited)))
                .or_else(|_| replace(by_device(rules.shut.iter()))),
        }
    }

    fn replace(&self, family: Family, contents: Vec<Message>) -> io::Result<()> {
        // It is added first, as to delete one that does not exist is an error.
        let mut steps = vec![libc::NFT_MSG_NEWTABLE, libc::NFT_MSG_DELTABLE];
        steps.extend((!contents.is_empty()).then_some(libc::NFT_MSG_NEWTABLE));
        let steps = steps.into_iter().map(|step| (step, Vec::new()));
        let messages = steps.chain(contents).map(|(step, attributes)| {
            let body = [family.header(), self.name.clone(), attributes.concat()].concat();
            match step {
                libc::NFT_MSG_DELTABLE => (kind(step), 0, body),
                _ => (kind(step), NLM_F_CREATE | NLM_F_APPEND, body),
            }
        });
        let edge = |kind: i32| {
            let subsystem = vec![0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8];
            [(kind as u16, 0, subsystem)].into_iter()
        };
        let batch = edge(libc::NFNL_MSG_BATCH_BEGIN).chain(messages);
        (self.netlink).send_batch(batch.chain(edge(libc::NFNL_MSG_BATCH_END)))
    }
}

fn by_name(rules: &Rules) -> Vec<Message> {
    if rules.names.is_empty() {
        return Vec::new();
    }
    let padded = |name: &str| {
        let mut bytes = name.as_bytes().to_vec();
        bytes.resize(libc::IFNAMSIZ, 0);
        bytes
    };
    let names = rules.names.iter().map(|name| padded(name));
    let chained = rules.chained.iter();
    let chained = chained.map(|(name, index)| [padded(name), index.to_ne_bytes().into()].concat());
    let matches = vec![
        meta(libc::NFT_META_IIFNAME, libc::NFT_REG_1),
        lookup(NAMES, 0),
        // `nft` prints a rule only if each match loads all of its key.
        meta(libc::NFT_META_IIFNAME, libc::NFT_REG_1),
        meta(libc::NFT_META_IIF, libc::NFT_REG_2),
        lookup(CHAINED, libc::NFT_LOOKUP_F_INV),
    ];
    [
        set(NAMES, Key::IFNAME, names),
        set(CHAINED, Key::IFNAME_AND_INDEX, chained),
        chain(CHAIN, FIRST, Vec::new(), vec![matches]),
    ]
    .concat()
}

fn by_device<'a>(devices: impl Iterator<Item = &'a String>) -> Vec<Message> {
    let devices = Vec::from_iter(devices.take(MAX_DEVICES));
    match devices.is_empty() {
        true => Vec::new(),
        false => chain(CHAIN, FIRST, devices, vec![Vec::new()]),
    }
}

fn kind(message: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
}
