//! What Linux says of VLAN devices, bonds and the members of bonds.

use std::iter::successors;

use crate::netlink::Attrs;
use crate::{Link, LinkKind, Links};

const IFLA_VLAN_ID: u16 = 1;
const IFLA_VLAN_PROTOCOL: u16 = 5;
const IFLA_BR_VLAN_FILTERING: u16 = 7;
const IFLA_BOND_MODE: u16 = 1;
const IFLA_BOND_SLAVE_STATE: u16 = 1;
const IFLA_BOND_SLAVE_MII_STATUS: u16 = 2;
const BOND_STATE_ACTIVE: u8 = 0;
const BOND_LINK_UP: u8 = 0;

/// By their numbers. In the others a frame has no one member, or its source depends on the member.
const BOND_MODES: [(&str, bool); 7] = [
    ("balance-rr", true),
    ("active-backup", true),
    ("balance-xor", true),
    ("broadcast", false),
    ("802.3ad", true),
    ("balance-tlb", false),
    ("balance-alb", false),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    /// Below 4096.
    pub id: u16,
    /// It is 802.1ad, and not 802.1Q.
    pub service: bool,
}

impl Tag {
    /// As on the wire.
    pub fn bytes(self) -> [u8; 4] {
        let kind = match self.service {
            true => 0x88a8,
            false => 0x8100,
        };
        (kind << 16 | u32::from(self.id)).to_be_bytes()
    }
}

/// A link's part in bonds and VLANs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stacking {
    /// Of a VLAN device.
    pub tag: Option<Tag>,
    bond_mode: u8,
    /// It is a VLAN-aware bridge.
    filters_vlans: bool,
    /// Its bond takes no frames from it: it is a backup, or outside the active aggregator.
    pub standby: bool,
    /// Its bond's monitor has found it dead.
    failed: bool,
    /// Of a veth: its peer's index, and the id of the peer's namespace if that is another.
    pub(crate) peer: Option<(u32, Option<u32>)>,
}

impl Stacking {
    pub(crate) fn parse(kind: LinkKind, attrs: Attrs) -> Self {
        let info = attrs.nested(libc::IFLA_LINKINFO);
        let data = info.nested(libc::IFLA_INFO_DATA);
        let byte = |attrs: Attrs, kind| attrs.get(kind)?.first().copied();
        let id = (data.get(IFLA_VLAN_ID).filter(|_| kind == LinkKind::Vlan))
            .and_then(|id| Some(u16::from_ne_bytes(id.try_into().ok()?)));
        let in_bond = info.get(libc::IFLA_INFO_SLAVE_KIND) == Some(b"bond\0");
        let as_member = |kind| byte(info.nested(libc::IFLA_INFO_SLAVE_DATA), kind);
        let peer = attrs
            .u32(libc::IFLA_LINK)
            .filter(|_| kind == LinkKind::Veth);
        Self {
            tag: id.map(|id| Tag {
                id,
                service: data.get(IFLA_VLAN_PROTOCOL) == Some(&[0x88, 0xa8]),
            }),
            bond_mode: (byte(data, IFLA_BOND_MODE).filter(|_| kind == LinkKind::Bond)).unwrap_or(0),
            filters_vlans: kind == LinkKind::Bridge
                && byte(data, IFLA_BR_VLAN_FILTERING) == Some(1),
            standby: in_bond && as_member(IFLA_BOND_SLAVE_STATE) != Some(BOND_STATE_ACTIVE),
            failed: in_bond && as_member(IFLA_BOND_SLAVE_MII_STATUS) != Some(BOND_LINK_UP),
            peer: peer.map(|peer| (peer, attrs.u32(libc::IFLA_LINK_NETNSID))),
        }
    }
}

/// A link, and the devices that its frames come and go by.
pub struct Stack<'a> {
    /// Of a VLAN device.
    pub tag: Option<Tag>,
    /// The bond or the device that it is or sits on.
    pub base: &'a Link,
    /// The bond's members, or else `base`.
    pub devices: Vec<&'a Link>,
}

impl Link {
    /// Whether that is its name, or an alternative one.
    pub fn answers_to(&self, name: &str) -> bool {
        self.name == name || self.alt_names.iter().any(|it| it == name)
    }

    /// Whether its bond, if it has one, would send by it.
    pub fn sends(&self) -> bool {
        self.up && self.carrier && !self.stacking.standby && !self.stacking.failed
    }
}

impl Links {
    /// The link that [answers to](Link::answers_to) `name`.
    pub fn answering_to(&self, name: &str) -> Option<&Link> {
        self.iter().find(|link| link.answers_to(name))
    }

    /// `link`, its bond or bridge, and so on upwards.
    fn with_masters<'a>(&'a self, link: &'a Link) -> impl Iterator<Item = &'a Link> {
        // Linux allows no cycle, but a dump is not a snapshot.
        successors(Some(link), |link| self.get(link.master?)).take(self.iter().count())
    }

    /// Whether a VLAN device or a VLAN-aware bridge gets the frames of `link`.
    pub fn has_vlans_above(&self, link: &Link) -> bool {
        self.has_vlans(link.ifindex) || self.with_masters(link).any(|it| it.stacking.filters_vlans)
    }

    /// Whether its frames go on with whatever tags they have: to a bridge, Open vSwitch, a macvlan
    /// or the like.
    pub fn passes_frames_on(&self, link: &Link) -> bool {
        self.with_masters(link).any(|it| {
            let is_switch = !matches!(it.kind, LinkKind::Bond | LinkKind::Vrf);
            (is_switch && it.ifindex != link.ifindex)
                || self.iter().any(|upper| upper.lower == Some(it.ifindex))
        })
    }

    /// What is beneath `link`. The error says why the fast path cannot stand in for Linux there.
    pub fn stack<'a>(&'a self, link: &'a Link) -> Result<Stack<'a>, String> {
        let tag = link.stacking.tag;
        let base = match tag {
            Some(Tag { id: 0, .. }) => return Err("VLAN 0 has no frames of its own".into()),
            Some(_) => (link.lower.and_then(|lower| self.get(lower)))
                .ok_or("the device beneath it is in another namespace")?,
            None => link,
        };
        let in_bond = |link: &Link| {
            let master = link.master.and_then(|master| self.get(master));
            master.is_some_and(|master| master.kind == LinkKind::Bond)
        };
        let devices = if base.kind == LinkKind::Bond {
            let mode = BOND_MODES.get(usize::from(base.stacking.bond_mode));
            if let (mode, false) = mode.unwrap_or(&("unknown", false)) {
                return Err(format!("the mode of {} is {mode}", base.name));
            }
            let members = self.iter().filter(|it| it.master == Some(base.ifindex));
            members.collect()
        } else if in_bond(base) {
            return Err(format!("{} is a member of a bond", base.name));
        } else {
            vec![base]
        };
        for device in &devices {
            let kind = match device.kind {
                LinkKind::Veth | LinkKind::Other => continue,
                LinkKind::Vlan => "a VLAN device",
                LinkKind::Bridge => "a bridge",
                LinkKind::Bond => "a bond",
                LinkKind::Vrf => "a VRF",
            };
            return Err(format!("{} beneath it is {kind}", device.name));
        }
        Ok(Stack { tag, base, devices })
    }
}
