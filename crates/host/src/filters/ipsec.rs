//! The security policy database, which Linux calls xfrm.

use std::io;
use std::net::IpAddr;

use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;
use netlink_sys::protocols::NETLINK_XFRM;
pub use twinpath_datapath::egress::{Direction, IpsecPolicy};

use crate::netlink::{Attrs, Netlink};

/// XFRMNLGRP_EXPIRE and XFRMNLGRP_POLICY.
pub(super) const GROUPS: [u32; 2] = [2, 4];
/// About an SA, and so of no interest.
pub(super) const XFRM_MSG_EXPIRE: u16 = 0x18;
const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRM_MSG_GETDEFAULT: u16 = 0x28;
const XFRMA_TMPL: u16 = 5;
const XFRMA_SEC_CTX: u16 = 8;
const XFRMA_POLICY_TYPE: u16 = 16;
const XFRMA_MARK: u16 = 21;
const XFRMA_IF_ID: u16 = 31;
const XFRM_POLICY_ALLOW: u8 = 0;
const XFRM_USERPOLICY_BLOCK: u8 = 1;
/// The size of `struct xfrm_user_tmpl`, and where its `optional` is.
const TEMPLATE_BYTES: usize = 64;
const TEMPLATE_OPTIONAL: usize = 50;

/// `struct xfrm_userpolicy_info`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Info {
    destination: [u8; 16],
    source: [u8; 16],
    destination_port_be: [u16; 2],
    source_port_be: [u16; 2],
    family: u16,
    destination_length: u8,
    source_length: u8,
    protocol: u8,
    _padding: [u8; 3],
    ifindex: u32,
    _user: u32,
    _lifetimes: [u64; 12],
    priority: u32,
    _index: u32,
    direction: u8,
    action: u8,
    _rest: [u8; 6],
}

/// A policy, with what decides whether it counts.
struct Entry {
    policy: IpsecPolicy,
    /// Linux tries the sub-policies before these.
    main: bool,
    priority: u32,
    /// A value and a mask.
    mark: [u32; 2],
}

/// The policies as read.
#[derive(Default)]
pub(super) struct Database(Vec<Entry>);

impl Database {
    pub fn read() -> io::Result<Self> {
        let netlink = match Netlink::of(NETLINK_XFRM) {
            Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => {
                return Ok(Self::default());
            }
            netlink => netlink?,
        };
        let mut entries = Vec::new();
        netlink.dump(XFRM_MSG_GETPOLICY, &[], |it| entries.extend(parse(it)))?;
        // Linux does not show how it breaks a tie, so it gets the packet and decides.
        entries.sort_by_key(|it| (it.main, it.priority, !it.policy.protects));
        let mut database = Self(entries);
        let defaults = match netlink.request(XFRM_MSG_GETDEFAULT, 0, &[0; 4]) {
            // The kernel has no default but to accept.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Vec::new(),
            defaults => defaults?,
        };
        for (direction, default) in Direction::ALL.into_iter().zip(defaults) {
            if default == XFRM_USERPOLICY_BLOCK {
                database.close(direction, &format!("default {} block", direction.word()));
            }
        }
        Ok(database)
    }

    /// What stands for policies that cannot be read.
    pub fn closed(why: &str) -> Self {
        let mut database = Self::default();
        for direction in Direction::ALL {
            database.close(direction, why);
        }
        database
    }

    fn close(&mut self, direction: Direction, name: &str) {
        let entries = IpsecPolicy::catch_all(direction, name).map(|policy| Entry {
            policy,
            main: true,
            priority: u32::MAX,
            mark: [0; 2],
        });
        self.0.extend(entries);
    }

    /// Those that count. If something on the host `may_mark` packets, a policy that depends on a
    /// mark may apply and may not, so it counts if it protects.
    pub fn policies(&self, may_mark: bool) -> Vec<IpsecPolicy> {
        let counts = |entry: &&Entry| match entry.mark {
            [_, mask] if may_mark && mask != 0 => entry.policy.protects,
            [value, _] => value == 0,
        };
        let counting = self.0.iter().filter(counts);
        counting.map(|entry| entry.policy.clone()).collect()
    }
}

fn parse(payload: &[u8]) -> Option<Entry> {
    let (info, attrs) = payload.split_at_checked(size_of::<Info>())?;
    let (info, attrs) = (bytemuck::pod_read_unaligned::<Info>(info), Attrs(attrs));
    // The others are those of sockets.
    let directions = [Direction::In, Direction::Out, Direction::Forward];
    let direction = *directions.get(usize::from(info.direction))?;
    // Such a policy is for what is routed into an xfrm interface, which Linux does.
    if attrs.u32(XFRMA_IF_ID).is_some_and(|id| id != 0) {
        return None;
    }
    let templates = attrs.get(XFRMA_TMPL).unwrap_or_default();
    let protects = info.action != XFRM_POLICY_ALLOW
        || (templates.chunks_exact(TEMPLATE_BYTES))
            .any(|it| direction == Direction::Out || it[TEMPLATE_OPTIONAL] == 0);
    let main = (attrs.get(XFRMA_POLICY_TYPE)).is_none_or(|it| it.first() == Some(&0));
    // An exception that holds only for some of what it selects cannot be relied on.
    if !protects && (!main || info.ifindex != 0 || attrs.get(XFRMA_SEC_CTX).is_some()) {
        return None;
    }
    let net = |bytes: [u8; 16], length| {
        let address = match i32::from(info.family) {
            libc::AF_INET => IpAddr::from(*bytes.first_chunk::<4>()?),
            _ => IpAddr::from(bytes),
        };
        Some(IpNet::new(address, length).ok()?.trunc())
    };
    let port = |[value, mask]: [u16; 2]| (u16::from_be(value & mask), u16::from_be(mask));
    let mut policy = IpsecPolicy {
        direction,
        source: net(info.source, info.source_length)?,
        destination: net(info.destination, info.destination_length)?,
        protocol: info.protocol,
        source_port: port(info.source_port_be),
        destination_port: port(info.destination_port_be),
        protects,
        name: String::new(),
    };
    policy.name = describe(&policy);
    let mark = attrs.get(XFRMA_MARK);
    let mark = mark.and_then(|mark| bytemuck::try_pod_read_unaligned(mark).ok());
    Some(Entry {
        policy,
        main,
        priority: info.priority,
        mark: mark.unwrap_or_default(),
    })
}

fn describe(policy: &IpsecPolicy) -> String {
    let mut words = vec![format!("src {} dst {}", policy.source, policy.destination)];
    words.extend((policy.protocol != 0).then(|| format!("proto {}", policy.protocol)));
    for (word, (port, mask)) in [
        ("sport", policy.source_port),
        ("dport", policy.destination_port),
    ] {
        words.extend((mask != 0).then(|| format!("{word} {port}")));
    }
    words.push(format!("dir {}", policy.direction.word()));
    words.join(" ")
}
