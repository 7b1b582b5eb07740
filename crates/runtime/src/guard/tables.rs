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

use netlink_packet_core::{NLA_F_NESTED, NLM_F_APPEND, NLM_F_CREATE};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::Rules;
use crate::host::netlink::{Netlink, Subscription, attribute};

const CHAIN: &str = "guard";
const NAMES: &str = "names";
const CHAINED: &str = "chained";
/// One below `NFT_NETDEVICE_MAX`, which the kernel refuses.
const MAX_DEVICES: usize = 255;

// From linux/netfilter/nf_tables.h. Attribute 1 of a table, chain, set or rule names the table.
const NFTA_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_PRIORITY: u16 = 2;
const NFTA_HOOK_DEVS: u16 = 4;
const NFTA_DEVICE_NAME: u16 = 1;
const NFTA_SET_NAME: u16 = 2;
const NFTA_SET_KEY_TYPE: u16 = 4;
const NFTA_SET_KEY_LEN: u16 = 5;
const NFTA_SET_ID: u16 = 10;
const NFTA_SET_USERDATA: u16 = 13;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_LIST_ELEM: u16 = 1;
const NFTA_DATA_VALUE: u16 = 1;
const NFTA_DATA_VERDICT: u16 = 2;
const NFTA_VERDICT_CODE: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_META_DREG: u16 = 1;
const NFTA_META_KEY: u16 = 2;
const NFTA_LOOKUP_SET: u16 = 1;
const NFTA_LOOKUP_SREG: u16 = 2;
const NFTA_LOOKUP_FLAGS: u16 = 5;
const NFTA_IMMEDIATE_DREG: u16 = 1;
const NFTA_IMMEDIATE_DATA: u16 = 2;
/// Prerouting, and for the family netdev ingress.
const FIRST_HOOK: i32 = 0;

// Only `nft` reads these, to print the sets.
const TYPE_IFNAME: i32 = 41;
const TYPE_IFNAME_AND_INDEX: i32 = TYPE_IFNAME << 6 | 20;
const KEY_IN_HOST_ORDER: [&[u8]; 2] = [&[0, 4], &1u32.to_ne_bytes()];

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

/// A message's type and its attributes after the table's name.
type Message = (i32, Vec<Vec<u8>>);

pub(super) fn name(instance: &str) -> String {
    format!("twinpath-{instance}")
}

/// Whether a chain is the guard of some instance. It never judges what a chain has passed.
pub(crate) fn is_ours(table: &str, chain: &str) -> bool {
    table.starts_with(&name("")) && chain == CHAIN
}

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
            name: text(NFTA_TABLE, &name(instance)),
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
        if family != Family::Netdev {
            return self.replace(family, by_name(rules));
        }
        // Older kernels know no hook on a device that does not exist.
        let all = rules.shut.iter().chain(&rules.awaited);
        (self.replace(family, by_device(all)))
            .or_else(|_| self.replace(family, by_device(rules.shut.iter())))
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
    let load = |key, register| {
        let data = [number(NFTA_META_KEY, key), number(NFTA_META_DREG, register)];
        expression("meta", &data)
    };
    let lookup = |set, flags| {
        let source = number(NFTA_LOOKUP_SREG, libc::NFT_REG_1);
        let flags = number(NFTA_LOOKUP_FLAGS, flags);
        expression("lookup", &[text(NFTA_LOOKUP_SET, set), source, flags])
    };
    let matches = vec![
        load(libc::NFT_META_IIFNAME, libc::NFT_REG_1),
        lookup(NAMES, 0),
        // `nft` prints a rule only if each match loads all of its key.
        load(libc::NFT_META_IIFNAME, libc::NFT_REG_1),
        load(libc::NFT_META_IIF, libc::NFT_REG_2),
        lookup(CHAINED, libc::NFT_LOOKUP_F_INV),
    ];
    [
        set(NAMES, TYPE_IFNAME, libc::IFNAMSIZ, names),
        set(CHAINED, TYPE_IFNAME_AND_INDEX, libc::IFNAMSIZ + 4, chained),
        chain(Vec::new(), matches),
    ]
    .concat()
}

fn by_device<'a>(devices: impl Iterator<Item = &'a String>) -> Vec<Message> {
    let devices = devices.take(MAX_DEVICES);
    let devices: Vec<_> = devices.map(|name| text(NFTA_DEVICE_NAME, name)).collect();
    match devices.is_empty() {
        true => Vec::new(),
        false => chain(nest(NFTA_HOOK_DEVS, &devices), Vec::new()),
    }
}

fn set(name: &str, of: i32, bytes: usize, keys: impl Iterator<Item = Vec<u8>>) -> Vec<Message> {
    let name = text(NFTA_SET_NAME, name);
    let description = vec![
        name.clone(),
        number(NFTA_SET_KEY_TYPE, of),
        number(NFTA_SET_KEY_LEN, bytes as i32),
        // Any number that tells the two apart.
        number(NFTA_SET_ID, of),
        attribute(NFTA_SET_USERDATA, &KEY_IN_HOST_ORDER.concat()),
    ];
    let element = |key: Vec<u8>| {
        let key = nest(NFTA_SET_ELEM_KEY, &[attribute(NFTA_DATA_VALUE, &key)]);
        nest(NFTA_LIST_ELEM, &[key])
    };
    let elements = nest(
        NFTA_SET_ELEM_LIST_ELEMENTS,
        &Vec::from_iter(keys.map(element)),
    );
    vec![
        (libc::NFT_MSG_NEWSET, description),
        (libc::NFT_MSG_NEWSETELEM, vec![name, elements]),
    ]
}

/// A chain before all others, with one rule that counts and drops what `matches`.
fn chain(devices: Vec<u8>, mut matches: Vec<Vec<u8>>) -> Vec<Message> {
    let hook = [
        number(NFTA_HOOK_HOOKNUM, FIRST_HOOK),
        number(NFTA_HOOK_PRIORITY, i32::MIN),
        devices,
    ];
    let chain = vec![
        text(NFTA_CHAIN_NAME, CHAIN),
        text(NFTA_CHAIN_TYPE, "filter"),
        nest(NFTA_CHAIN_HOOK, &hook),
    ];
    let verdict = nest(
        NFTA_DATA_VERDICT,
        &[number(NFTA_VERDICT_CODE, libc::NF_DROP)],
    );
    let drop = [
        number(NFTA_IMMEDIATE_DREG, libc::NFT_REG_VERDICT),
        nest(NFTA_IMMEDIATE_DATA, &[verdict]),
    ];
    matches.extend([expression("counter", &[]), expression("immediate", &drop)]);
    let rule = vec![
        text(NFTA_RULE_CHAIN, CHAIN),
        nest(NFTA_RULE_EXPRESSIONS, &matches),
    ];
    vec![
        (libc::NFT_MSG_NEWCHAIN, chain),
        (libc::NFT_MSG_NEWRULE, rule),
    ]
}

fn expression(name: &str, data: &[Vec<u8>]) -> Vec<u8> {
    let parts = [text(NFTA_EXPR_NAME, name), nest(NFTA_EXPR_DATA, data)];
    nest(NFTA_LIST_ELEM, &parts)
}

fn kind(message: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}

fn number(kind: u16, value: i32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn nest(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED, &attributes.concat())
}
