//! The host's IPsec policies, as `core/ipsec.h` searches them.

use std::collections::{BTreeMap, HashSet};
use std::iter::successors;
use std::net::SocketAddr;
use std::sync::atomic::{Ordering, fence};

use ipnet::IpNet;

use crate::flow::family;
use crate::layout::{self, ipsec_candidate, ipsec_policy, ipsec_recent};
use crate::{Array, Dataplane, FunctionInstance, Result, raw_addr, trie};

/// The packets that a policy is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// Those for the host itself.
    In,
    /// Those that arrive to be forwarded.
    Forward,
    /// Those that leave, whether forwarded or the host's own.
    Out,
}

impl Direction {
    /// In the order of `struct xfrm_userpolicy_default`.
    pub const ALL: [Self; 3] = [Self::In, Self::Forward, Self::Out];

    /// As `ip xfrm policy` writes it.
    pub fn word(self) -> &'static str {
        match self {
            Self::In => "in",
            Self::Forward => "fwd",
            Self::Out => "out",
        }
    }
}

/// A policy that can apply to a forwarded packet.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct IpsecPolicy {
    /// The packets that it is for.
    pub direction: Direction,
    pub source: IpNet,
    pub destination: IpNet,
    /// 0 for any.
    pub protocol: u8,
    /// A value and a mask, in the host's byte order. For ICMP it is the type.
    pub source_port: (u16, u16),
    /// A value and a mask, in the host's byte order. For ICMP it is the code.
    pub destination_port: (u16, u16),
    /// False if it lets a packet through in the clear.
    pub protects: bool,
    /// Its selector and direction, as `ip xfrm policy` writes them.
    pub name: String,
}

impl IpsecPolicy {
    /// A policy for each family that protects everything.
    pub fn catch_all(direction: Direction, name: &str) -> [Self; 2] {
        [IpNet::V4(Default::default()), IpNet::V6(Default::default())].map(|all| Self {
            direction,
            source: all,
            destination: all,
            protocol: 0,
            source_port: (0, 0),
            destination_port: (0, 0),
            protects: true,
            name: name.to_owned(),
        })
    }

    /// Whether its selector takes such a packet. Of ICMP it takes every type and code.
    pub fn selects(&self, protocol: u8, from: SocketAddr, to: SocketAddr) -> bool {
        let icmp = matches!(
            i32::from(protocol),
            libc::IPPROTO_ICMP | libc::IPPROTO_ICMPV6
        );
        let has = |net: IpNet, (port, mask): (u16, u16), end: SocketAddr| {
            net.contains(&end.ip()) && (icmp || end.port() & mask == port)
        };
        [0, protocol].contains(&self.protocol)
            && has(self.source, self.source_port, from)
            && has(self.destination, self.destination_port, to)
    }

    /// The selectors by which `new` may protect more than `old`: its own policies that protect, and
    /// the exceptions that it lacks.
    pub fn added(old: &[Self], new: &[Self]) -> Vec<Self> {
        let [old, new] = [old, new].map(HashSet::<&Self>::from_iter);
        let came = new.difference(&old).filter(|it| it.protects);
        let went = old.difference(&new).filter(|it| !it.protects);
        let protecting = |&it: &&Self| Self {
            protects: true,
            ..it.clone()
        };
        came.chain(went).map(protecting).collect()
    }

    /// The peer's end of its selector, and the other. A gateway has many peers, and few own networks.
    fn ends(&self) -> [IpNet; 2] {
        match self.direction {
            Direction::Out => [self.destination.trunc(), self.source],
            _ => [self.source.trunc(), self.destination],
        }
    }

    fn raw(&self) -> ipsec_policy {
        let [_, near] = self.ends();
        let (source, destination) = (self.source_port, self.destination_port);
        let pair = |ports: [u16; 2]| bytemuck::cast(ports.map(u16::to_be));
        let direction = match self.direction {
            Direction::In => layout::IPSEC_IN,
            Direction::Forward => layout::IPSEC_FORWARD,
            Direction::Out => layout::IPSEC_OUT,
        };
        ipsec_policy {
            near: raw_addr(near.network()),
            near_mask: raw_addr(near.netmask()),
            ports_be: pair([source.0, destination.0]),
            ports_mask: pair([source.1, destination.1]),
            protocol: self.protocol.into(),
            direction: direction as u16,
            protects: self.protects.into(),
        }
    }
}

/// `policies` are in Linux's order.
pub(super) fn arrays(
    dataplane: &Dataplane,
    policies: &[IpsecPolicy],
) -> Result<Vec<(String, Array)>> {
    let (mut arrays, mut candidates) = (Vec::new(), Vec::new());
    for (name, outbound) in [("ipsec_sources", false), ("ipsec_destinations", true)] {
        let mut by_peer = BTreeMap::<IpNet, Vec<u32>>::new();
        for (at, policy) in (0..).zip(policies) {
            if (policy.direction == Direction::Out) == outbound {
                by_peer.entry(policy.ends()[0]).or_default().push(at);
            }
        }
        let rows = by_peer.keys().map(|&peer| {
            let covering = successors(Some(peer), IpNet::supernet);
            let covering = covering.filter_map(|prefix| by_peer.get(&prefix));
            let mut row: Vec<_> = covering.flatten().copied().collect();
            row.sort_unstable();
            let first = candidates.len() as u32;
            let most = layout::IPSEC_MAX_CANDIDATES as usize;
            candidates.extend(row.iter().take(most).map(|&policy| ipsec_candidate {
                policy,
                is_last: (Some(&policy) == row.last()).into(),
            }));
            (peer, first + 1)
        });
        let trie = trie::longest_prefix(Vec::from_iter(rows));
        arrays.push((name.into(), dataplane.array_of(&trie)?));
    }
    let raw: Vec<_> = policies.iter().map(IpsecPolicy::raw).collect();
    arrays.push(("ipsec_candidates".into(), dataplane.array_of(&candidates)?));
    arrays.push(("ipsec_policies".into(), dataplane.array_of(&raw)?));
    let recent = dataplane.array::<ipsec_recent>(layout::IPSEC_MAX_RECENT as usize)?;
    arrays.push(("ipsec_recent".into(), recent.share()));
    Ok(arrays)
}

/// Has a running stage try `policies` before those that it was made with.
pub(super) fn append(instance: &FunctionInstance, policies: &[IpsecPolicy]) {
    let array = instance.array("ipsec_recent");
    let free = (0..array.count()).filter(|&at| array.read::<ipsec_recent>(at).family == 0);
    for (at, policy) in free.zip(policies) {
        let [far, _] = policy.ends();
        let mut recent = ipsec_recent {
            policy: policy.raw(),
            far: raw_addr(far.network()),
            far_mask: raw_addr(far.netmask()),
            family: 0,
        };
        array.write(at, &recent);
        fence(Ordering::Release);
        recent.family = family(far.addr()).into();
        array.write(at, &recent);
    }
}

/// Whether a stage was made with a policy that protects.
pub(crate) fn has_ipsec(instance: &FunctionInstance) -> bool {
    let array = instance.array("ipsec_policies");
    (0..array.count()).any(|at| array.read::<ipsec_policy>(at).protects != 0)
}
