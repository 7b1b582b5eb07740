//! Says why Linux forwards in twinpath's place, and how to get the fast path back.
//!
//! The field names are those of the JSON, and are kept.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::facts::{FAMILIES, Side};
use super::{HostFilters, IpsecPolicy};
use crate::{Family, Link};

/// Of one kind. A VPN gateway has thousands of policies.
const MAX_LISTED: usize = 32;
const MAX_IN_A_SENTENCE: usize = 4;

/// What sort of thing makes Linux forward in twinpath's place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Rules or a drop policy of nftables, iptables or ebtables, or IPVS.
    Netfilter,
    /// A qdisc that shapes.
    Qdisc,
    /// A tc filter or a TCX program that is not twinpath's.
    TcFilter,
    /// A source that could not be read, and so may hold anything.
    Unreadable,
    ForwardingOff,
    /// A policy that protects packets.
    Ipsec,
    /// A policy rule or a VRF.
    PolicyRouting,
}

impl Kind {
    /// As in the JSON.
    pub fn word(self) -> &'static str {
        match self {
            Self::Netfilter => "netfilter",
            Self::Qdisc => "qdisc",
            Self::TcFilter => "tc_filter",
            Self::Unreadable => "unreadable",
            Self::ForwardingOff => "forwarding_off",
            Self::Ipsec => "ipsec",
            Self::PolicyRouting => "policy_routing",
        }
    }

    pub fn subject(self) -> &'static str {
        match self {
            Self::Netfilter => "the host's netfilter rules",
            Self::Qdisc => "the host's traffic shaping",
            Self::TcFilter => "the host's tc filters",
            Self::Unreadable => "whatever filters the host may have",
            Self::ForwardingOff => "the host's ban on IP forwarding",
            Self::Ipsec => "the host's IPsec policies",
            Self::PolicyRouting => "the host's policy routing",
        }
    }

    fn help(self, bypassed: bool) -> String {
        let key = match self {
            Self::PolicyRouting => "policy_rules",
            _ => "host_filters",
        };
        let remedy = match self {
            _ if bypassed => return format!("to have Linux apply that, set `{key} = \"linux\"`"),
            Self::Ipsec => {
                return "other packets keep the fast path, but none of a UPF whose tunnels or \
                        subscribers are covered; to give it more, narrow the policies. What they \
                        cover only by a service's or a pool's address is dropped, as \
                        `ipsec_required`"
                    .into();
            }
            Self::Netfilter => "move the rules to twinpath's `firewall` and remove them",
            Self::Qdisc => "remove the qdisc",
            Self::TcFilter => "remove the filter",
            Self::Unreadable => "let twinpath read that (see docs/coexistence.md)",
            Self::ForwardingOff => {
                "turn it on, as with `sysctl -w net.ipv4.ip_forward=1` or \
                 `sysctl -w net.ipv6.conf.all.forwarding=1`"
            }
            Self::PolicyRouting => "remove the rules",
        };
        format!("to get the fast path back, {remedy}, or bypass that with `{key} = \"ignore\"`")
    }
}

/// Something of the host's that bears on forwarded packets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostFilter {
    /// What sort of thing it is.
    pub kind: Kind,
    /// The chain, qdisc, filter, sysctl, policy or rule.
    pub name: String,
    /// Where the packets arrive, or for what is on their way out, where they leave.
    pub interfaces: Vec<String>,
    /// The fast path forwards in spite of it. Otherwise Linux gets the packets.
    pub bypassed: bool,
    pub help: String,
}

/// The filters of one kind, for people.
#[derive(Clone, Copy)]
pub struct Summary<'a>(&'a [HostFilter]);

impl<'a> Summary<'a> {
    /// One for each kind among `filters`, which are sorted by it.
    pub fn all(filters: &'a [HostFilter]) -> impl Iterator<Item = Self> {
        filters.chunk_by(|a, b| a.kind == b.kind).map(Self)
    }

    pub fn kind(self) -> Kind {
        self.0[0].kind
    }

    pub fn help(self) -> &'a str {
        &self.0[0].help
    }

    /// The first few of their names.
    pub fn names(self) -> String {
        let names = self.0.iter().map(|it| it.name.as_str());
        let more = (self.0.len() > MAX_IN_A_SENTENCE).then_some("and more");
        Vec::from_iter(names.take(MAX_IN_A_SENTENCE).chain(more)).join("; ")
    }
}

impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let interfaces = self.0.iter().flat_map(|it| &it.interfaces);
        let mut interfaces = Vec::from_iter(interfaces.map(|it| it.escape_debug().to_string()));
        interfaces.sort();
        interfaces.dedup();
        let action = match self.kind() {
            _ if self.0[0].bypassed => "the fast path bypasses",
            Kind::ForwardingOff => "Linux gets and drops what twinpath would forward, under",
            Kind::Ipsec => "Linux forwards in twinpath's place what is covered by",
            _ => "Linux forwards in twinpath's place, to apply",
        };
        let (interfaces, subject) = (interfaces.join(", "), self.kind().subject());
        write!(f, "{interfaces}: {action} {subject} ({})", self.names())
    }
}

/// An interface, with the families of the forwarded packets that cross it.
pub struct Crossing<'a> {
    pub name: &'a str,
    /// Its own, and any above it.
    pub devices: Vec<&'a Link>,
    pub arriving: Vec<Family>,
    pub leaving: Vec<Family>,
    /// Those of `arriving` that need IP forwarding. Direct return does not.
    pub routed: Vec<Family>,
    /// What arrives may be put into a tunnel.
    pub tunnels: bool,
}

/// Gathers filters, each once.
#[derive(Default)]
pub struct Listing(Vec<HostFilter>);

impl Listing {
    pub fn add(&mut self, kind: Kind, name: &str, interface: &str, bypassed: bool) {
        let same = |it: &HostFilter| it.kind == kind && it.name == name;
        if let Some(known) = self.0.iter_mut().find(|it| same(it)) {
            if known.interfaces.iter().all(|it| it != interface) {
                known.interfaces.push(interface.to_owned());
            }
        } else if self.0.iter().filter(|it| it.kind == kind).count() < MAX_LISTED {
            self.0.push(HostFilter {
                kind,
                name: name.to_owned(),
                interfaces: vec![interface.to_owned()],
                bypassed,
                help: kind.help(bypassed),
            });
        }
    }

    /// All that the key `host_filters` decides about, at one interface.
    pub fn add_filters(&mut self, host: &HostFilters, at: &Crossing, bypassed: bool) {
        for device in &at.devices {
            self.add_device(host, device, at, bypassed);
        }
        for chain in host.facts.egress_chains().filter(|_| at.tunnels) {
            self.add(chain.kind, &chain.name, at.name, bypassed);
        }
    }

    fn add_device(&mut self, host: &HostFilters, device: &Link, at: &Crossing, bypassed: bool) {
        for filter in host.facts.met(device.ifindex) {
            let families = match filter.side {
                Side::Arriving => &at.arriving,
                Side::Leaving => &at.leaving,
            };
            if families.iter().any(|&family| filter.is_for(family)) {
                self.add(filter.kind, &filter.name, at.name, bypassed);
            }
        }
        let Some(answers) = host.facts.answers(device.ifindex) else {
            return;
        };
        for (family, forwards) in FAMILIES.into_iter().zip(answers.settings.forwards) {
            if !forwards && at.routed.contains(&family) {
                let name = match family {
                    Family::V4 => {
                        format!("net/ipv4/conf/{}/forwarding", device.name.escape_debug())
                    }
                    Family::V6 => "net/ipv6/conf/all/forwarding".into(),
                };
                self.add(Kind::ForwardingOff, &name, at.name, bypassed);
            }
        }
    }

    /// Those of `policies` that protect.
    pub fn add_policies<'a>(&mut self, policies: impl Iterator<Item = &'a IpsecPolicy>, at: &str) {
        for policy in policies.filter(|it| it.protects).take(MAX_LISTED) {
            self.add(Kind::Ipsec, &policy.name, at, false);
        }
    }

    /// Sorted by kind.
    pub fn finish(mut self) -> Vec<HostFilter> {
        self.0.sort_by_key(|it| it.kind);
        self.0
    }
}
