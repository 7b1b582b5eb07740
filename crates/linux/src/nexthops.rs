//! Next hops, whether written in a route or kept as objects (`ip nexthop`).

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;

use netlink_packet_core::parse_ip;
use netlink_packet_route::route::{RouteHeader, RouteNextHopFlags};

use crate::netlink::{Attrs, Netlink};

pub(crate) const RTM_NEWNEXTHOP: u16 = 104;
pub(crate) const RTM_DELNEXTHOP: u16 = 105;
const RTM_GETNEXTHOP: u16 = 106;
const RTA_VIA: u16 = 18;
const RTA_ENCAP: u16 = 22;
pub(crate) const RTA_NH_ID: u16 = 30;
const RTAX_MTU: u16 = 2;
const NHA_ID: u16 = 1;
const NHA_GROUP: u16 = 2;
const NHA_OIF: u16 = 5;
const NHA_GATEWAY: u16 = 6;
const NHA_ENCAP: u16 = 8;
/// The size of `struct nhmsg`, of `struct nexthop_grp` and of `struct rtnexthop`.
const RECORD_BYTES: usize = 8;

/// One way out for a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NextHop {
    pub ifindex: u32,
    /// None if the destination is on the link. An IPv4 route may have an IPv6 gateway.
    pub gateway: Option<IpAddr>,
    /// Its share of the route's flows, from 1.
    pub weight: u32,
    /// The route's own MTU, if it has one.
    pub mtu: Option<u32>,
}

#[derive(PartialEq)]
enum Object {
    Hop(NextHop),
    /// Ids and weights.
    Group(Vec<(u32, u32)>),
}

/// The nexthop objects that plainly forward: no blackholes and no tunnels.
/// None is dead, as Linux deletes an object when its link loses the carrier.
#[derive(Default)]
pub(crate) struct Nexthops(HashMap<u32, Object>);

impl Nexthops {
    pub fn dump(netlink: &Netlink) -> io::Result<Self> {
        let mut objects = HashMap::new();
        netlink.dump(RTM_GETNEXTHOP, &[0; RECORD_BYTES], |payload| {
            objects.extend(parse_object(payload));
        })?;
        Ok(Self(objects))
    }

    /// Takes in a notification. Gives the object's id, unless it is as it was.
    pub fn apply(&mut self, kind: u16, payload: &[u8]) -> Option<u32> {
        let id = Attrs(payload.get(RECORD_BYTES..)?).u32(NHA_ID)?;
        let old = self.0.remove(&id);
        if kind == RTM_NEWNEXTHOP {
            self.0.extend(parse_object(payload));
        }
        (kind == RTM_DELNEXTHOP || old.as_ref() != self.0.get(&id)).then_some(id)
    }

    pub fn use_device(&self, ifindex: u32) -> bool {
        (self.0.values()).any(|it| matches!(it, Object::Hop(hop) if hop.ifindex == ifindex))
    }

    /// Whether some group has this object in it.
    pub fn is_member(&self, id: u32) -> bool {
        let has_it = |members: &[(u32, u32)]| members.iter().any(|it| it.0 == id);
        (self.0.values()).any(|it| matches!(it, Object::Group(members) if has_it(members)))
    }

    /// The live next hops of a unicast route; None if any of them takes more than a new Ethernet
    /// header. `devices` gets those that a multipath route names.
    pub fn of_route(
        &self,
        header: &RouteHeader,
        attrs: Attrs,
        devices: &mut Vec<u32>,
    ) -> Option<Vec<NextHop>> {
        let mut hops = Vec::new();
        if let Some(id) = attrs.u32(RTA_NH_ID) {
            // The route repeats its object's hops only under nexthop_compat_mode.
            hops = self.resolve(id)?;
        } else if let Some(mut rest) = attrs.get(libc::RTA_MULTIPATH) {
            while let Some(&[l0, l1, flags, weight, i0, i1, i2, i3]) = rest.first_chunk() {
                let length = usize::from(u16::from_ne_bytes([l0, l1]));
                let attrs = Attrs(rest.get(RECORD_BYTES..length)?);
                let ifindex = u32::from_ne_bytes([i0, i1, i2, i3]);
                devices.push(ifindex);
                if is_live(flags) {
                    hops.push(parse_hop(ifindex, u32::from(weight) + 1, attrs)?);
                }
                rest = &rest[length..];
            }
        } else if is_live(header.flags.bits() as u8) {
            hops.push(parse_hop(attrs.u32(libc::RTA_OIF)?, 1, attrs)?);
        }
        let mtu = attrs.nested(libc::RTA_METRICS).u32(RTAX_MTU);
        hops.iter_mut().for_each(|hop| hop.mtu = mtu);
        Some(hops)
    }

    fn resolve(&self, id: u32) -> Option<Vec<NextHop>> {
        match self.0.get(&id)? {
            Object::Hop(hop) => Some(vec![*hop]),
            Object::Group(members) => members
                .iter()
                .map(|&(id, weight)| match self.0.get(&id)? {
                    Object::Hop(hop) => Some(NextHop { weight, ..*hop }),
                    Object::Group(_) => None,
                })
                .collect(),
        }
    }
}

/// Linux goes on using a hop without carrier, unless ignore_routes_with_linkdown
/// is set, and then it reports the hop as dead too.
pub(crate) fn is_live(flags: u8) -> bool {
    !RouteNextHopFlags::from_bits_retain(flags).contains(RouteNextHopFlags::Dead)
}

fn parse_hop(ifindex: u32, weight: u32, attrs: Attrs) -> Option<NextHop> {
    if attrs.get(RTA_ENCAP).is_some() {
        return None;
    }
    let gateway = match attrs.get(RTA_VIA) {
        // `struct rtvia`: a family of two bytes, then the address.
        Some(via) => Some(parse_ip(via.get(2..)?).ok()?),
        None => attrs.ip(libc::RTA_GATEWAY),
    };
    Some(NextHop {
        ifindex,
        gateway,
        weight,
        mtu: None,
    })
}

fn parse_object(payload: &[u8]) -> Option<(u32, Object)> {
    let attrs = Attrs(payload.get(RECORD_BYTES..)?);
    let object = if let Some(group) = attrs.get(NHA_GROUP) {
        let members = group.chunks_exact(RECORD_BYTES).map(|member| {
            let id = u32::from_ne_bytes([member[0], member[1], member[2], member[3]]);
            // The high byte is zero on kernels with 8-bit weights.
            (
                id,
                u32::from(u16::from_le_bytes([member[4], member[5]])) + 1,
            )
        });
        Object::Group(members.collect())
    } else if attrs.get(NHA_ENCAP).is_some() {
        return None;
    } else {
        Object::Hop(NextHop {
            // A blackhole has none.
            ifindex: attrs.u32(NHA_OIF)?,
            gateway: attrs.ip(NHA_GATEWAY),
            weight: 1,
            mtu: None,
        })
    };
    Some((attrs.u32(NHA_ID)?, object))
}
