//! Sets, chains and expressions in nf_tables' netlink encoding.

use std::collections::BTreeSet;

use netlink_packet_core::NLA_F_NESTED;
use twinpath_host::netlink::attribute;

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
const NFTA_SET_FLAGS: u16 = 3;
const NFTA_SET_KEY_TYPE: u16 = 4;
const NFTA_SET_KEY_LEN: u16 = 5;
const NFTA_SET_ID: u16 = 10;
const NFTA_SET_USERDATA: u16 = 13;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_FLAGS: u16 = 3;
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
const NFTA_PAYLOAD_DREG: u16 = 1;
const NFTA_PAYLOAD_BASE: u16 = 2;
const NFTA_PAYLOAD_OFFSET: u16 = 3;
const NFTA_PAYLOAD_LEN: u16 = 4;
const NFTA_CMP_SREG: u16 = 1;
const NFTA_CMP_OP: u16 = 2;
const NFTA_CMP_DATA: u16 = 3;
const NFTA_LOOKUP_SET: u16 = 1;
const NFTA_LOOKUP_SREG: u16 = 2;
const NFTA_LOOKUP_FLAGS: u16 = 5;
const NFTA_IMMEDIATE_DREG: u16 = 1;
const NFTA_IMMEDIATE_DATA: u16 = 2;

/// An attribute's length has 16 bits.
const ELEMENTS_IN_A_MESSAGE: usize = 1000;
/// Only `nft` reads this, to print a set.
const KEY_IN_HOST_ORDER: [&[u8]; 2] = [&[0, 4], &1u32.to_ne_bytes()];

/// A message's type and its attributes after the table's name.
pub(super) type Message = (i32, Vec<Vec<u8>>);

/// The type of a set's elements, as `nft` numbers it, and their size.
#[derive(Clone, Copy)]
pub(super) struct Key(i32, usize);

impl Key {
    pub const IFNAME: Self = Self(41, libc::IFNAMSIZ);
    pub const IFINDEX: Self = Self(20, 4);
    pub const IFNAME_AND_INDEX: Self = Self(41 << 6 | 20, libc::IFNAMSIZ + 4);
    pub const IPV4: Self = Self(7, 4);
    pub const IPV6: Self = Self(8, 16);
}

pub(super) fn table(name: &str) -> Vec<u8> {
    text(NFTA_TABLE, name)
}

pub(super) fn set(name: &str, of: Key, keys: impl Iterator<Item = Vec<u8>>) -> Vec<Message> {
    let order = attribute(NFTA_SET_USERDATA, &KEY_IN_HOST_ORDER.concat());
    let elements = keys.map(|key| value(NFTA_SET_ELEM_KEY, &key));
    any_set(name, of, order, elements)
}

pub(super) fn address_set(
    name: &str,
    of: Key,
    addresses: impl Iterator<Item = Vec<u8>>,
) -> Vec<Message> {
    let elements = addresses.map(|address| value(NFTA_SET_ELEM_KEY, &address));
    any_set(name, of, Vec::new(), elements)
}

/// Of IPv4 addresses. `bounds` begin and end its runs by turns.
pub(super) fn interval_set(name: &str, bounds: BTreeSet<u32>) -> Vec<Message> {
    let flags = [0, libc::NFT_SET_ELEM_INTERVAL_END].into_iter().cycle();
    let elements = bounds.into_iter().zip(flags).map(|(bound, flags)| {
        let key = value(NFTA_SET_ELEM_KEY, &bound.to_be_bytes());
        [key, number(NFTA_SET_ELEM_FLAGS, flags)].concat()
    });
    let interval = number(NFTA_SET_FLAGS, libc::NFT_SET_INTERVAL);
    any_set(name, Key::IPV4, interval, elements)
}

fn any_set(
    name: &str,
    Key(of, bytes): Key,
    more: Vec<u8>,
    elements: impl Iterator<Item = Vec<u8>>,
) -> Vec<Message> {
    let name = text(NFTA_SET_NAME, name);
    let description = vec![
        name.clone(),
        number(NFTA_SET_KEY_TYPE, of),
        number(NFTA_SET_KEY_LEN, bytes as i32),
        // The kernel wants one, though rules find a set by its name.
        number(NFTA_SET_ID, of),
        more,
    ];
    let elements = Vec::from_iter(elements.map(|it| nest(NFTA_LIST_ELEM, &[it])));
    let filling = elements.chunks(ELEMENTS_IN_A_MESSAGE).map(|some| {
        let list = nest(NFTA_SET_ELEM_LIST_ELEMENTS, some);
        (libc::NFT_MSG_NEWSETELEM, vec![name.clone(), list])
    });
    let making = [(libc::NFT_MSG_NEWSET, description)];
    making.into_iter().chain(filling).collect()
}

/// A base chain. Each of its `rules` counts and drops what meets all of its matches.
pub(super) fn chain(
    name: &str,
    (hook, priority): (i32, i32),
    devices: Vec<&String>,
    rules: Vec<Vec<Vec<u8>>>,
) -> Vec<Message> {
    let mut hook = vec![
        number(NFTA_HOOK_HOOKNUM, hook),
        number(NFTA_HOOK_PRIORITY, priority),
    ];
    let devices = Vec::from_iter(devices.iter().map(|it| text(NFTA_DEVICE_NAME, it)));
    hook.extend((!devices.is_empty()).then(|| nest(NFTA_HOOK_DEVS, &devices)));
    let chain = vec![
        text(NFTA_CHAIN_NAME, name),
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
    let rule = |mut matches: Vec<Vec<u8>>| {
        matches.extend([expression("counter", &[]), expression("immediate", &drop)]);
        let expressions = nest(NFTA_RULE_EXPRESSIONS, &matches);
        let rule = vec![text(NFTA_RULE_CHAIN, name), expressions];
        (libc::NFT_MSG_NEWRULE, rule)
    };
    let making = [(libc::NFT_MSG_NEWCHAIN, chain)].into_iter();
    making.chain(rules.into_iter().map(rule)).collect()
}

pub(super) fn meta(key: i32, register: i32) -> Vec<u8> {
    let data = [number(NFTA_META_KEY, key), number(NFTA_META_DREG, register)];
    expression("meta", &data)
}

/// Loads bytes of the network header into register 1, which the next two read.
pub(super) fn payload(offset: i32, length: i32) -> Vec<u8> {
    let data = [
        number(NFTA_PAYLOAD_DREG, libc::NFT_REG_1),
        number(NFTA_PAYLOAD_BASE, libc::NFT_PAYLOAD_NETWORK_HEADER),
        number(NFTA_PAYLOAD_OFFSET, offset),
        number(NFTA_PAYLOAD_LEN, length),
    ];
    expression("payload", &data)
}

pub(super) fn lookup(set: &str, flags: i32) -> Vec<u8> {
    let source = number(NFTA_LOOKUP_SREG, libc::NFT_REG_1);
    let flags = number(NFTA_LOOKUP_FLAGS, flags);
    expression("lookup", &[text(NFTA_LOOKUP_SET, set), source, flags])
}

pub(super) fn compare(operator: i32, with: &[u8]) -> Vec<u8> {
    let source = number(NFTA_CMP_SREG, libc::NFT_REG_1);
    let operator = number(NFTA_CMP_OP, operator);
    expression("cmp", &[source, operator, value(NFTA_CMP_DATA, with)])
}

fn value(kind: u16, bytes: &[u8]) -> Vec<u8> {
    nest(kind, &[attribute(NFTA_DATA_VALUE, bytes)])
}

fn expression(name: &str, data: &[Vec<u8>]) -> Vec<u8> {
    let parts = [text(NFTA_EXPR_NAME, name), nest(NFTA_EXPR_DATA, data)];
    nest(NFTA_LIST_ELEM, &parts)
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
