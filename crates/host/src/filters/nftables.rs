//! The base chains of nftables, which are also those of iptables-nft and ebtables-nft.
//!
//! Only whether a base chain has a rule matters. So no rule is read but a chain's first few, and
//! notifications about sets and about other chains prompt nothing.

use std::collections::HashMap;
use std::io;

use netlink_sys::protocols::NETLINK_NETFILTER;

use super::Kind;
use super::facts::{Devices, Filter, Side};
use crate::Family;
use crate::netlink::{Attrs, Netlink, attribute, text};

pub(super) const GROUP: u32 = libc::NFNLGRP_NFTABLES as u32;

const SUBSYSTEM: u16 = (libc::NFNL_SUBSYS_NFTABLES as u16) << 8;
const NEWTABLE: u16 = SUBSYSTEM;
const GETTABLE: u16 = SUBSYSTEM | 1;
const DELTABLE: u16 = SUBSYSTEM | 2;
const NEWCHAIN: u16 = SUBSYSTEM | 3;
const GETCHAIN: u16 = SUBSYSTEM | 4;
const DELCHAIN: u16 = SUBSYSTEM | 5;
const NEWRULE: u16 = SUBSYSTEM | 6;
const GETRULE: u16 = SUBSYSTEM | 7;
const DELRULE: u16 = SUBSYSTEM | 8;
const DESTROYTABLE: u16 = SUBSYSTEM | 26;
const DESTROYCHAIN: u16 = SUBSYSTEM | 27;
const DESTROYRULE: u16 = SUBSYSTEM | 28;

/// The table's name has this number in the messages of tables, chains and rules.
const NFTA_TABLE: u16 = 1;
const NFTA_TABLE_FLAGS: u16 = 2;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_DEV: u16 = 3;
const NFTA_HOOK_DEVS: u16 = 4;
const NFTA_DEVICE_PREFIX: u16 = 2;
const NFT_TABLE_F_DORMANT: u32 = 1;
const NFT_TABLE_F_OWNER: u32 = 2;
const NF_INET_INGRESS: i32 = 5;
const NF_NETDEV_EGRESS: i32 = 1;

/// Names a chain, in the kernel's own bytes.
#[derive(Clone, PartialEq, Eq)]
struct Id {
    family: u8,
    table: Vec<u8>,
    chain: Vec<u8>,
}

impl Id {
    fn parse(payload: &[u8], name: u16) -> Option<Self> {
        let (family, attrs) = split(payload)?;
        Some(Self {
            family,
            table: attrs.get(NFTA_TABLE)?.to_vec(),
            chain: attrs.get(name)?.to_vec(),
        })
    }

    fn has_rules(&self) -> io::Result<bool> {
        let request = [
            header(self.family).to_vec(),
            attribute(NFTA_TABLE, &self.table),
            attribute(NFTA_RULE_CHAIN, &self.chain),
        ];
        let first = Netlink::of(NETLINK_NETFILTER)?.find(GETRULE, &request.concat(), |_| Some(()));
        match first {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            first => Ok(first?.is_some()),
        }
    }
}

/// A base chain that a forwarded packet can meet.
struct Chain {
    id: Id,
    drops: bool,
    /// Its table goes with the process that made it, and Linux does not announce that.
    owned: bool,
    /// What it amounts to if it has a rule or drops.
    filters: Vec<Filter>,
}

#[derive(Default)]
pub(super) struct Nftables {
    /// None if they are to be read again.
    chains: Option<Vec<Chain>>,
}

impl Nftables {
    /// Takes in a notification. True if it calls for [`Self::read`].
    pub fn hear(&mut self, kind: u16, payload: &[u8]) -> bool {
        let known = |name| {
            let id = Id::parse(payload, name);
            (self.chains.iter().flatten()).any(|chain| Some(&chain.id) == id.as_ref())
        };
        let hooked = || split(payload).is_some_and(|(_, it)| it.get(NFTA_CHAIN_HOOK).is_some());
        match kind {
            NEWRULE | DELRULE | DESTROYRULE => return known(NFTA_RULE_CHAIN),
            NEWTABLE | DELTABLE | DESTROYTABLE => {}
            NEWCHAIN | DELCHAIN | DESTROYCHAIN if hooked() || known(NFTA_CHAIN_NAME) => {}
            _ => return false,
        }
        self.forget();
        true
    }

    pub fn forget(&mut self) {
        self.chains = None;
    }

    /// Whether a chain can go unannounced.
    pub fn has_owned_chains(&self) -> bool {
        self.chains.iter().flatten().any(|chain| chain.owned)
    }

    /// Whether a chain names devices, and so may follow their new names.
    pub fn names_devices(&self) -> bool {
        let mut filters = self.chains.iter().flatten().flat_map(|it| &it.filters);
        filters.any(|it| matches!(it.devices, Devices::Named(_)))
    }

    pub fn read(&mut self) -> io::Result<Vec<Filter>> {
        let chains = self.chains.take().map_or_else(dump, Ok)?;
        let mut filters = Vec::new();
        for chain in &chains {
            if chain.drops || chain.id.has_rules()? {
                filters.extend_from_slice(&chain.filters);
            }
        }
        self.chains = Some(chains);
        Ok(filters)
    }
}

/// A `struct nfgenmsg`.
fn header(family: u8) -> [u8; 4] {
    [family, 0, 0, 0]
}

fn split(payload: &[u8]) -> Option<(u8, Attrs<'_>)> {
    let ([family, ..], attrs) = payload.split_first_chunk::<4>()?;
    Some((*family, Attrs(attrs)))
}

fn number(attrs: Attrs, kind: u16) -> Option<u32> {
    attrs.u32(kind).map(u32::from_be)
}

fn dump() -> io::Result<Vec<Chain>> {
    let (mut tables, mut chains) = (HashMap::new(), Vec::new());
    let netlink = match Netlink::of(NETLINK_NETFILTER) {
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => return Ok(chains),
        netlink => netlink?,
    };
    let dumped = netlink.dump(GETTABLE, &header(0), |payload| {
        tables.extend(split(payload).and_then(|(family, attrs)| {
            let flags = number(attrs, NFTA_TABLE_FLAGS)?;
            Some(((family, attrs.get(NFTA_TABLE)?.to_vec()), flags))
        }));
    });
    match dumped {
        // That is how nfnetlink says that it lacks a subsystem.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => return Ok(chains),
        dumped => dumped?,
    }
    netlink.dump(GETCHAIN, &header(0), |payload| {
        chains.extend(parse(payload, &tables));
    })?;
    Ok(chains)
}

fn parse(payload: &[u8], tables: &HashMap<(u8, Vec<u8>), u32>) -> Option<Chain> {
    let (_, attrs) = split(payload)?;
    let hook = Attrs(attrs.get(NFTA_CHAIN_HOOK)?);
    let id = Id::parse(payload, NFTA_CHAIN_NAME)?;
    let flags = *tables.get(&(id.family, id.table.clone())).unwrap_or(&0);
    if flags & NFT_TABLE_F_DORMANT != 0 || super::guard::is_ours(&text(&id.table), &text(&id.chain))
    {
        return None;
    }
    let (word, family) = match i32::from(id.family) {
        libc::NFPROTO_IPV4 => ("ip", Some(Family::V4)),
        libc::NFPROTO_IPV6 => ("ip6", Some(Family::V6)),
        libc::NFPROTO_INET => ("inet", None),
        libc::NFPROTO_NETDEV => ("netdev", None),
        libc::NFPROTO_BRIDGE => ("bridge", None),
        _ => return None,
    };
    let hooknum = number(hook, NFTA_HOOK_HOOKNUM)? as i32;
    let (side, devices) = match (i32::from(id.family), hooknum) {
        (libc::NFPROTO_NETDEV, NF_NETDEV_EGRESS) => (Side::Leaving, devices(hook)),
        (libc::NFPROTO_NETDEV, _) | (libc::NFPROTO_INET, NF_INET_INGRESS) => {
            (Side::Arriving, devices(hook))
        }
        // What is routed from a bridge crosses its input hook. What is sent to one crosses its
        // output hook, whoever sends it.
        (libc::NFPROTO_BRIDGE, libc::NF_BR_LOCAL_OUT) => return None,
        (libc::NFPROTO_BRIDGE, _) => (Side::Arriving, vec![Devices::Bridges]),
        (_, libc::NF_INET_LOCAL_IN | libc::NF_INET_LOCAL_OUT) => return None,
        _ => (Side::Arriving, vec![Devices::All]),
    };
    let drops = number(attrs, NFTA_CHAIN_POLICY) == Some(libc::NF_DROP as u32);
    let name = format!(
        "nftables chain {word} {} {}{}",
        text(&id.table).escape_debug(),
        text(&id.chain).escape_debug(),
        if drops { " (policy drop)" } else { "" }
    );
    let filter = |devices| Filter {
        kind: Kind::Netfilter,
        name: name.clone(),
        family,
        side,
        devices,
    };
    Some(Chain {
        id,
        drops,
        owned: flags & NFT_TABLE_F_OWNER != 0,
        filters: devices.into_iter().map(filter).collect(),
    })
}

fn devices(hook: Attrs) -> Vec<Devices> {
    let listed = hook.nested(NFTA_HOOK_DEVS).iter();
    let listed = listed.map(|(kind, name)| match kind {
        NFTA_DEVICE_PREFIX => Devices::Prefixed(text(name)),
        _ => Devices::Named(text(name)),
    });
    let only = hook.get(NFTA_HOOK_DEV).map(text).map(Devices::Named);
    let mut devices: Vec<_> = listed.chain(only).collect();
    devices.dedup();
    devices
}
