//! Network interfaces and their addresses.

pub(crate) mod stacking;

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::iter::successors;
use std::net::IpAddr;

use anyhow::{Result, bail};
use ipnet::IpNet;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{AddressHeader, AddressHeaderFlags};
use netlink_packet_route::link::{LinkFlags, LinkHeader, LinkLayerType};

use crate::netlink::{Attrs, Netlink, attribute, encode, ip_family, text};
use crate::{Family, Mac, Stacking, ethtool};

const IFLA_XDP_PROG_ID: u16 = 4;
const IFLA_XDP_DRV_PROG_ID: u16 = 5;
const IFLA_XDP_SKB_PROG_ID: u16 = 6;
const IFLA_MACVLAN_MODE: u16 = 1;
const MACVLAN_MODE_PRIVATE: u32 = 1;
const MACVLAN_MODE_VEPA: u32 = 2;
const MACVLAN_MODE_BRIDGE: u32 = 4;
const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;

/// A container host can have thousands, which would bury an error message.
const MAX_NAMES_LISTED: usize = 24;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkKind {
    /// One end of a veth pair.
    Veth,
    /// An 802.1Q or 802.1ad device.
    Vlan,
    Bridge,
    Bond,
    Vrf,
    /// Anything else, NICs included.
    #[default]
    Other,
}

/// Where a macvlan's frames for another on the same port go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Macvlan {
    /// Straight there: the mode `bridge`.
    Bridged,
    /// Like any other: the modes `private` and `vepa`.
    ToTheWire,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub ifindex: u32,
    pub name: String,
    pub alt_names: Vec<String>,
    /// All zero unless it has an address of six bytes.
    pub mac: Mac,
    /// The largest IP packet that it sends.
    pub mtu: u32,
    /// Whether it is administratively up.
    pub up: bool,
    /// Whether it is up and has a carrier.
    pub carrier: bool,
    /// Whether Linux has acted on that carrier, which may take it a second.
    pub running: bool,
    /// Whether its frames are Ethernet. The loopback device's do not count.
    pub ethernet: bool,
    /// Whether it sends without resolving neighbours.
    pub noarp: bool,
    pub kind: LinkKind,
    /// Of a macvlan that takes all frames for its address.
    pub macvlan: Option<Macvlan>,
    /// The bridge, bond or VRF that it belongs to.
    pub master: Option<u32>,
    /// The device that it is stacked on, if that is in this namespace.
    pub lower: Option<u32>,
    pub stacking: Stacking,
    /// Rx queues in use. Linux does not announce `ethtool -L`, so a change
    /// shows only after the next event of another kind.
    pub rx_queues: u32,
    /// The id of the attached XDP program. One attached through a BPF link
    /// comes and goes unannounced too.
    pub xdp_program: Option<u32>,
    /// Its IPv4 and IPv6 addresses, in Linux's order.
    pub addresses: Vec<Address>,
    /// How often a link of this index went and came between two dumps. Each time it lost its
    /// sockets and its settings, like any that has gone.
    pub returns: u32,
}

impl Link {
    /// Why it carries no packets, in words that follow its name.
    pub fn trouble(&self) -> Option<&'static str> {
        match (self.up, self.carrier) {
            (false, _) => Some("is down"),
            (_, false) => Some("has no carrier"),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The address itself, with the length of its prefix.
    pub net: IpNet,
    scope: u8,
    flags: AddressHeaderFlags,
}

impl Address {
    /// Whether it holds beyond its link.
    pub fn is_global(&self) -> bool {
        self.scope == libc::RT_SCOPE_UNIVERSE
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Links(BTreeMap<u32, Link>);

impl Links {
    pub fn dump(netlink: &Netlink) -> io::Result<Self> {
        let mut links = BTreeMap::new();
        let mask = attribute(libc::IFLA_EXT_MASK, &RTEXT_FILTER_SKIP_STATS.to_ne_bytes());
        let request = [encode(&LinkHeader::default()), mask].concat();
        netlink.dump(libc::RTM_GETLINK, &request, |payload| {
            links.extend(parse_link(payload).map(|link| (link.ifindex, link)));
        })?;
        netlink.dump(
            libc::RTM_GETADDR,
            &encode(&AddressHeader::default()),
            |payload| {
                let Some((ifindex, address)) = parse_address(payload) else {
                    return;
                };
                links
                    .entry(ifindex)
                    .and_modify(|link| link.addresses.push(address));
            },
        )?;
        for link in links.values_mut() {
            // Netlink gives the queues allocated, which a NIC seldom uses all of.
            if let Ok(in_use @ 1..) = ethtool::rx_queues(netlink, &link.name) {
                link.rx_queues = in_use;
            }
        }
        Ok(Self(links))
    }

    /// Carries [`Link::returns`] on from the last dump, since which `removed` were heard to go.
    pub(crate) fn count_returns(&mut self, last: &Self, removed: &HashSet<u32>) {
        for (ifindex, link) in &mut self.0 {
            let count = |last: &Link| last.returns + u32::from(removed.contains(ifindex));
            link.returns = last.get(*ifindex).map_or(0, count);
        }
    }

    /// All of them, by index.
    pub fn iter(&self) -> impl Iterator<Item = &Link> {
        self.0.values()
    }

    pub fn get(&self, ifindex: u32) -> Option<&Link> {
        self.0.get(&ifindex)
    }

    /// The link with this name or alternative name. The error lists those
    /// that exist, and suggests the nearest.
    pub fn named(&self, name: &str) -> Result<&Link> {
        let names = || {
            self.iter().flat_map(|link| {
                std::iter::once(&link.name)
                    .chain(&link.alt_names)
                    .map(move |name| (name, link))
            })
        };
        if let Some((_, link)) = names().find(|(known, _)| *known == name) {
            return Ok(link);
        }
        let wanted = name.to_lowercase();
        let suggestion = names()
            .map(|(known, _)| (strsim::osa_distance(&wanted, &known.to_lowercase()), known))
            .filter(|(distance, known)| *distance <= known.len().div_ceil(3))
            .min()
            .map(|(_, known)| format!("did you mean {known:?}? "))
            .unwrap_or_default();
        let listed = self.iter().take(MAX_NAMES_LISTED);
        let mut existing: Vec<_> = listed
            .map(|link| link.name.escape_debug().to_string())
            .collect();
        if self.0.len() > MAX_NAMES_LISTED {
            existing.push(format!(
                "and {} more (see `ip link`)",
                self.0.len() - MAX_NAMES_LISTED
            ));
        }
        bail!(
            "there is no interface {name:?}\nhelp: {suggestion}this network namespace has: {}",
            existing.join(", ")
        )
    }

    /// Whether VLAN devices sit on this link, or on a bond or bridge above it.
    pub fn has_vlans(&self, ifindex: u32) -> bool {
        successors(self.get(ifindex), |link| self.get(link.master?))
            // Linux allows no cycle, but a dump is not a snapshot.
            .take(self.0.len())
            .any(|below| {
                self.iter()
                    .any(|link| link.kind == LinkKind::Vlan && link.lower == Some(below.ifindex))
            })
    }

    /// The source address for an ICMP error about a packet from this link: a
    /// global address of the link, else one of another link that is up, else a
    /// link-local one of its own.
    pub fn icmp_source(&self, ifindex: u32, family: Family) -> Option<IpAddr> {
        use AddressHeaderFlags as Flags;
        self.iter()
            .flat_map(|link| link.addresses.iter().map(move |address| (link, address)))
            .filter(|(link, address)| {
                let in_scope = if link.ifindex == ifindex {
                    address.scope < libc::RT_SCOPE_HOST
                } else {
                    address.scope == libc::RT_SCOPE_UNIVERSE && link.up
                };
                in_scope
                    && Family::of(address.net.addr()) == family
                    && !address
                        .flags
                        .intersects(Flags::Tentative | Flags::Dadfailed)
            })
            .min_by_key(|(link, address)| {
                (
                    address.scope,
                    link.ifindex != ifindex,
                    address.flags.contains(Flags::Deprecated),
                    // For IPv6 this bit means "temporary".
                    address.flags.contains(Flags::Secondary),
                )
            })
            .map(|(_, address)| address.net.addr())
    }
}

/// The present name of a link; None if it has gone.
pub fn link_name(index: u32) -> io::Result<Option<String>> {
    let request = encode(&LinkHeader {
        index,
        ..LinkHeader::default()
    });
    match Netlink::open()?.request(libc::RTM_GETLINK, 0, &request) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
        reply => Ok(parse_link(&reply?).map(|link| link.name)),
    }
}

/// The other end of a veth, without its addresses. To see into another namespace takes
/// CAP_NET_ADMIN.
pub fn veth_peer(index: u32) -> Option<Link> {
    let netlink = Netlink::open().ok()?;
    let get = |index, attributes: &[u8]| {
        let header = encode(&LinkHeader {
            index,
            ..LinkHeader::default()
        });
        netlink
            .request(libc::RTM_GETLINK, 0, &[&header, attributes].concat())
            .ok()
    };
    let own = get(index, &[])?;
    let attrs = Attrs::after(&LinkHeader::default(), &own);
    let namespace = attrs.get(libc::IFLA_LINK_NETNSID);
    let target = namespace.map(|id| attribute(libc::IFLA_TARGET_NETNSID, id));
    parse_link(&get(
        attrs.u32(libc::IFLA_LINK)?,
        &target.unwrap_or_default(),
    )?)
}

/// The link that an RTM_DELLINK is about. A bridge sends one of its own for a port that leaves it.
pub(crate) fn removed(payload: &[u8]) -> Option<u32> {
    let header = LinkHeader::parse(payload).ok()?;
    (header.interface_family == AddressFamily::Unspec).then_some(header.index)
}

pub(crate) fn parse_link(payload: &[u8]) -> Option<Link> {
    let header = LinkHeader::parse(payload).ok()?;
    let attrs = Attrs::after(&header, payload);
    let kind = match attrs.nested(libc::IFLA_LINKINFO).get(libc::IFLA_INFO_KIND) {
        Some(b"veth\0") => LinkKind::Veth,
        Some(b"vlan\0") => LinkKind::Vlan,
        Some(b"bridge\0") => LinkKind::Bridge,
        Some(b"bond\0") => LinkKind::Bond,
        Some(b"vrf\0") => LinkKind::Vrf,
        _ => LinkKind::Other,
    };
    let info = attrs.nested(libc::IFLA_LINKINFO);
    let mode = info.nested(libc::IFLA_INFO_DATA).u32(IFLA_MACVLAN_MODE);
    let macvlan = match (info.get(libc::IFLA_INFO_KIND), mode) {
        (Some(b"macvlan\0"), Some(MACVLAN_MODE_BRIDGE)) => Some(Macvlan::Bridged),
        (Some(b"macvlan\0"), Some(MACVLAN_MODE_PRIVATE | MACVLAN_MODE_VEPA)) => {
            Some(Macvlan::ToTheWire)
        }
        _ => None,
    };
    // For a veth, IFLA_LINK is the peer.
    let stacked_here = kind != LinkKind::Veth && attrs.get(libc::IFLA_LINK_NETNSID).is_none();
    let properties = attrs.nested(libc::IFLA_PROP_LIST).iter();
    Some(Link {
        ifindex: header.index,
        name: text(attrs.get(libc::IFLA_IFNAME)?),
        alt_names: properties
            .filter(|(kind, _)| *kind == libc::IFLA_ALT_IFNAME)
            .map(|(_, name)| text(name))
            .collect(),
        mac: attrs
            .get(libc::IFLA_ADDRESS)
            .and_then(|mac| mac.try_into().ok())
            .unwrap_or_default(),
        mtu: attrs.u32(libc::IFLA_MTU)?,
        up: header.flags.contains(LinkFlags::Up),
        carrier: header.flags.contains(LinkFlags::LowerUp),
        running: header.flags.contains(LinkFlags::Running),
        ethernet: header.link_layer_type == LinkLayerType::Ether,
        noarp: header.flags.contains(LinkFlags::Noarp),
        kind,
        macvlan,
        stacking: Stacking::parse(kind, attrs),
        master: attrs.u32(libc::IFLA_MASTER),
        lower: attrs
            .u32(libc::IFLA_LINK)
            .filter(|&lower| stacked_here && lower != 0),
        rx_queues: attrs.u32(libc::IFLA_NUM_RX_QUEUES).unwrap_or(1),
        // The first is left out when programs are attached in several modes.
        xdp_program: [IFLA_XDP_PROG_ID, IFLA_XDP_DRV_PROG_ID, IFLA_XDP_SKB_PROG_ID]
            .into_iter()
            .find_map(|id| attrs.nested(libc::IFLA_XDP).u32(id)),
        addresses: Vec::new(),
        returns: 0,
    })
}

fn parse_address(payload: &[u8]) -> Option<(u32, Address)> {
    let header = AddressHeader::parse(payload).ok()?;
    ip_family(header.family)?;
    let attrs = Attrs::after(&header, payload);
    // Where both are given, IFA_ADDRESS is the far end of a point-to-point link.
    let ip = attrs
        .ip(libc::IFA_LOCAL)
        .or_else(|| attrs.ip(libc::IFA_ADDRESS))?;
    let address = Address {
        net: IpNet::new(ip, header.prefix_len).ok()?,
        scope: header.scope.into(),
        flags: header.flags,
    };
    Some((header.index, address))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy;

    /// Built from messages, since many test kernels lack VLANs, bonds and VRFs.
    fn stack(links: &[(&str, &str, u16, u32)]) -> Links {
        let parsed = links
            .iter()
            .zip(1..)
            .map(|(&(name, kind, relation, other), index)| {
                let kind = attribute(libc::IFLA_INFO_KIND, format!("{kind}\0").as_bytes());
                let payload = [
                    encode(&LinkHeader {
                        index,
                        ..LinkHeader::default()
                    }),
                    attribute(libc::IFLA_IFNAME, name.as_bytes()),
                    attribute(libc::IFLA_MTU, &1500u32.to_ne_bytes()),
                    attribute(libc::IFLA_LINKINFO, &kind),
                    attribute(relation, &other.to_ne_bytes()),
                ];
                (index, parse_link(&payload.concat()).unwrap())
            });
        Links(parsed.collect())
    }

    #[test]
    fn vlans_are_seen_through_a_bond_and_vrfs_are_reported() {
        let links = stack(&[
            ("port", "veth", libc::IFLA_MASTER, 2),
            ("bond0", "bond", libc::IFLA_LINK, 0),
            ("bond0.7", "vlan", libc::IFLA_LINK, 2),
            ("other", "veth", libc::IFLA_MASTER, 5),
            ("blue", "vrf", libc::IFLA_LINK, 0),
        ]);
        assert_eq!(
            [1, 2, 3, 4].map(|index| links.has_vlans(index)),
            [true, true, false, false]
        );
        assert_eq!(links.get(2).unwrap().kind, LinkKind::Bond);
        assert_eq!(
            policy::vrfs(&links).collect::<Vec<_>>(),
            ["VRF blue has routes of its own for: other"]
        );
    }
}
