//! What the sources have found, and which interfaces it bears on.

use std::collections::BTreeMap;
use std::iter::successors;

use super::netconf::Settings;
use super::{IpsecPolicy, Kind};
use crate::{Family, Link, LinkKind, Links};

pub const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

/// Where a packet is when it meets a filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Arriving,
    Leaving,
}

/// The devices whose packets meet a filter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Devices {
    All,
    Index(u32),
    Named(String),
    /// Those whose names begin so.
    Prefixed(String),
    Bridges,
}

impl Devices {
    fn has(&self, link: &Link) -> bool {
        let mut names = std::iter::once(&link.name).chain(&link.alt_names);
        match self {
            Self::All => true,
            Self::Index(ifindex) => link.ifindex == *ifindex,
            Self::Named(name) => link.answers_to(name),
            Self::Prefixed(prefix) => names.any(|it| it.starts_with(prefix)),
            Self::Bridges => link.kind == LinkKind::Bridge,
        }
    }
}

/// A chain, qdisc or program of the host's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Filter {
    pub kind: Kind,
    /// For the user, with the host's own text escaped.
    pub name: String,
    /// None for both.
    pub family: Option<Family>,
    pub side: Side,
    pub devices: Devices,
}

impl Filter {
    /// One that every forwarded packet of `family` meets.
    pub fn everywhere(kind: Kind, name: String, family: Option<Family>) -> Self {
        Self {
            kind,
            name,
            family,
            side: Side::Arriving,
            devices: Devices::All,
        }
    }

    /// One that sits on a device.
    pub fn on(link: &Link, side: Side, kind: Kind, what: &str) -> Self {
        Self {
            kind,
            name: format!("{what} of {}", link.name.escape_debug()),
            family: None,
            side,
            devices: Devices::Index(link.ifindex),
        }
    }

    pub fn is_for(&self, family: Family) -> bool {
        self.family.is_none_or(|own| own == family)
    }
}

/// All that the data path asks about one interface. The arrays are by family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answers {
    pub arriving: [bool; 2],
    pub leaving: [bool; 2],
    /// The host has [a chain](Facts::egress_chains) that a tunnel from here may have to meet.
    pub tunnels: bool,
    pub settings: Settings,
}

impl Answers {
    pub const CLOSED: Self = Self {
        arriving: [true; 2],
        leaving: [true; 2],
        tunnels: true,
        settings: Settings::CLOSED,
    };
}

/// The host at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    pub policies: Vec<IpsecPolicy>,
    filters: Vec<Filter>,
    /// By ifindex: the places in `filters` of those that its packets meet, and its sysctls.
    interfaces: BTreeMap<u32, (Vec<usize>, Settings)>,
}

impl Facts {
    pub(super) fn new(
        links: &Links,
        filters: Vec<Filter>,
        settings: &BTreeMap<u32, Settings>,
        policies: Vec<IpsecPolicy>,
    ) -> Self {
        let interface = |link: &Link| {
            let [arriving, leaving] =
                [Side::Arriving, Side::Leaving].map(|side| crossed(links, link, side));
            let met = filters.iter().enumerate().filter(|(_, filter)| {
                let crossed = match filter.side {
                    Side::Arriving => &arriving,
                    Side::Leaving => &leaving,
                };
                crossed.iter().any(|link| filter.devices.has(link))
            });
            let met = met.map(|(at, _)| at).collect();
            Some((link.ifindex, (met, *settings.get(&link.ifindex)?)))
        };
        Self {
            interfaces: links.iter().filter_map(interface).collect(),
            policies,
            filters,
        }
    }

    /// The filters that packets meet as they arrive at an interface, or leave by it.
    pub(super) fn met(&self, ifindex: u32) -> impl Iterator<Item = &Filter> {
        let places = self.interfaces.get(&ifindex).into_iter();
        places.flat_map(|(met, _)| met).map(|&at| &self.filters[at])
    }

    /// Netfilter's, on any device. Linux takes what a tc program has redirected past them.
    pub(super) fn egress_chains(&self) -> impl Iterator<Item = &Filter> {
        (self.filters.iter()).filter(|it| it.kind == Kind::Netfilter && it.side == Side::Leaving)
    }

    pub fn answers(&self, ifindex: u32) -> Option<Answers> {
        let any = |side| {
            FAMILIES
                .map(|family| (self.met(ifindex)).any(|it| it.side == side && it.is_for(family)))
        };
        Some(Answers {
            settings: self.interfaces.get(&ifindex)?.1,
            arriving: any(Side::Arriving),
            leaving: any(Side::Leaving),
            tunnels: self.egress_chains().next().is_some(),
        })
    }

    /// Whether the policies differ, or the answers for an interface that both know.
    pub fn contradicts(&self, old: &Self) -> bool {
        let differs = |&ifindex: &u32| {
            (old.answers(ifindex)).is_some_and(|old| Some(old) != self.answers(ifindex))
        };
        self.policies != old.policies || self.interfaces.keys().any(differs)
    }
}

/// The devices that Linux would take a packet of `link` through.
fn crossed<'a>(links: &'a Links, link: &'a Link, side: Side) -> Vec<&'a Link> {
    /// Linux nests devices no deeper, and a dump is no snapshot, so it may show a cycle.
    const MAX_NEST_DEV: usize = 8;
    let stack = successors(Some(link), |link| links.get(link.lower?));
    let mut crossed: Vec<_> = stack.take(MAX_NEST_DEV).collect();
    if let Some(bond) = crossed.last().filter(|it| it.kind == LinkKind::Bond) {
        let bond = Some(bond.ifindex);
        crossed.extend(links.iter().filter(|it| it.master == bond));
    }
    if side == Side::Arriving {
        let masters = successors(Some(link), |link| links.get(link.master?));
        for below in masters.take(MAX_NEST_DEV) {
            // A VLAN's frames are not the link's own.
            let macvlans = links.iter().filter(|it| {
                it.lower == Some(below.ifindex) && it.ethernet && it.kind != LinkKind::Vlan
            });
            crossed.extend(macvlans.chain([below]));
        }
    }
    crossed
}
