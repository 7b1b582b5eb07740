//! A PDR with its FAR, QERs and URRs, as the C reads them.

use std::net::IpAddr;

use bytemuck::Zeroable;
use twinpath_datapath::layout::{self, upf_filter, upf_rule, upf_rule_rest};
use twinpath_datapath::raw_addr;

use super::index::Key;
use super::settings::{Settings, family};
use crate::rules::{self, Action, Filter, Interface, Pdr, Qer, Rules, Tunnel};

const _: () = assert!(
    rules::MAX_PDRS == layout::UPF_MAX_RULES as usize
        && rules::MAX_FILTERS == layout::UPF_MAX_FILTERS as usize
        && rules::MAX_QERS_PER_PDR == layout::UPF_MAX_QERS as usize
        && rules::MAX_URRS_PER_PDR == layout::UPF_MAX_URRS as usize
);

/// 0 for the uplink, and 1 for the downlink.
pub(super) fn direction(pdr: &Pdr) -> usize {
    usize::from(pdr.source != Interface::Access)
}

pub(super) fn rates(qer: &Qer) -> [u64; 2] {
    [qer.uplink_kbps, qer.downlink_kbps]
}

/// What a byte costs a bucket.
pub(super) fn cost(kbps: u64) -> u64 {
    let shift = layout::UPF_TICK_BITS + layout::UPF_COST_BITS;
    (8_000_000_u64 << shift).checked_div(kbps).unwrap_or(0)
}

/// The keys that lead to at least one PDR.
pub(super) fn keys(rules: &Rules) -> Box<[Key]> {
    let addresses = rules.subscriber.addresses();
    let keys = (rules.teids().map(Key::teid))
        .chain(addresses.map(|address| Key::subscriber(rules.network, address)));
    keys.filter(|&key| pdrs_of(rules, key).next().is_some())
        .collect()
}

/// The PDRs that a packet with this key might match, in their order.
pub(super) fn pdrs_of(rules: &Rules, key: Key) -> impl DoubleEndedIterator<Item = &Pdr> {
    let space = u32::from(key.space);
    let ipv4 = space % 2 == layout::UPF_IPV4 % 2;
    rules.pdrs.iter().filter(move |pdr| match pdr.teid {
        Some(teid) => key == Key::teid(teid),
        None => {
            space != layout::UPF_TEID
                && pdr.source != Interface::Access
                && pdr.network == rules.network
                && !rules.is_passed_over(pdr)
                && (pdr.ipv4 == pdr.ipv6 || pdr.ipv4 == ipv4)
        }
    })
}

/// `None` for a filter that no packet can match.
pub(super) fn filter(filter: &Filter) -> Option<upf_filter> {
    let mut raw = upf_filter::zeroed();
    let mut flags = 0;
    for (at, end) in [filter.source, filter.destination].iter().enumerate() {
        if let Some(prefix) = end.prefix {
            if raw.family != 0 && raw.family != family(prefix.addr()) {
                return None;
            }
            raw.family = family(prefix.addr());
            raw.address[at] = raw_addr(prefix.addr());
            raw.prefix_length[at] = prefix.prefix_len();
        }
        (raw.first_port[at], raw.last_port[at]) = end.ports.map_or((0, u16::MAX), |ports| {
            flags |= layout::UPF_FILTER_PORTS;
            (ports.first, ports.last)
        });
    }
    if let Some(protocol) = filter.protocol {
        flags |= layout::UPF_FILTER_PROTOCOL;
        raw.protocol = protocol;
    }
    if let Some(tos) = filter.tos {
        (raw.tos, raw.tos_mask) = (tos.value, tos.mask);
    }
    if let Some(spi) = filter.spi {
        flags |= layout::UPF_FILTER_SPI;
        raw.spi_be = spi.to_be();
    }
    if let Some(label) = filter.flow_label {
        flags |= layout::UPF_FILTER_LABEL;
        raw.label = label;
    }
    raw.flags = flags as u16;
    Some(raw)
}

pub(super) struct Rule {
    pub raw: upf_rule,
    pub rest: upf_rule_rest,
}

impl Rule {
    pub fn new(key: Key) -> Self {
        Self {
            raw: upf_rule {
                key: key.value,
                space: key.space,
                ..Zeroable::zeroed()
            },
            rest: Zeroable::zeroed(),
        }
    }

    /// Whether it has any of these flags.
    pub fn has(&self, flags: layout::upf_rule_flag) -> bool {
        u32::from(self.raw.flags) & flags != 0
    }

    /// The tunnel that it sends into, or would.
    pub fn tunnel(&self) -> Option<Tunnel> {
        let address = match self.has(layout::UPF_PEER_IPV6) {
            true => IpAddr::from(bytemuck::cast::<_, [u8; 16]>(self.rest.peer)),
            false => IpAddr::from((self.rest.peer.word[0] as u32).to_ne_bytes()),
        };
        let teid = u32::from_be(self.raw.teid_be);
        (!address.is_unspecified()).then_some(Tunnel { address, teid })
    }
}

/// A session's rules, and where its lasting parts are.
pub(super) struct Compiler<'a> {
    pub settings: &'a Settings,
    pub rules: &'a Rules,
    pub session: u32,
    /// The id and the cell of each QER and URR, in the order of `rules`.
    pub qers: &'a [(u32, u32)],
    pub urrs: &'a [(u32, u32)],
    /// By direction: whether packets may be waiting.
    pub queued: [bool; 2],
}

fn flag(on: bool, flag: u32) -> u16 {
    if on { flag as u16 } else { 0 }
}

/// Whether the C's short cut can do all that the rule asks.
fn suits_fast_path(pdr: &Pdr, rule: &upf_rule) -> bool {
    let (action, beyond) = match pdr.teid {
        Some(_) => (
            layout::UPF_UNWRAP,
            layout::UPF_DOWNLINK | layout::UPF_SETS_DSCP,
        ),
        None => (
            layout::UPF_WRAP,
            layout::UPF_PEER_IPV6 | layout::UPF_HAS_PPI | layout::UPF_SOCKET_PATH,
        ),
    };
    u32::from(rule.action) == action
        && u32::from(rule.flags) & beyond == 0
        && rule.qers <= 1
        && rule.urrs <= 2
        && rule.urrs_inactive == 0
}

impl Compiler<'_> {
    /// All but its links and its filters.
    pub fn rule(&self, key: Key, pdr: &Pdr) -> Rule {
        let (direction, mut rule) = (direction(pdr), Rule::new(key));
        let Rule { raw, rest } = &mut rule;
        (raw.session, rest.pdr) = (self.session, pdr.id.into());
        raw.flags = flag(direction == 1, layout::UPF_DOWNLINK)
            | flag(pdr.source == Interface::ControlPlane, layout::UPF_FROM_SMF)
            | flag(self.queued[direction], layout::UPF_QUEUED);
        self.conditions(pdr, raw);
        self.forwarding(pdr, raw, rest);
        self.meters(pdr, raw, rest);
        raw.flags |= flag(suits_fast_path(pdr, raw), layout::UPF_FAST);
        rule
    }

    fn conditions(&self, pdr: &Pdr, rule: &mut upf_rule) {
        let subscriber = self.rules.subscriber;
        let (has_ipv4, has_ipv6) = (subscriber.ipv4.is_some(), subscriber.ipv6.is_some());
        // Open5GS names no address in its uplink PDRs. A tunnel from one base station to another
        // carries the downlink.
        let unchecked =
            pdr.source != Interface::Access || self.rules.far(pdr).destination == Interface::Access;
        let (ipv4, ipv6) = match pdr.ipv4 || pdr.ipv6 || unchecked {
            true => (pdr.ipv4 && has_ipv4, pdr.ipv6 && has_ipv6),
            false => (has_ipv4, has_ipv6),
        };
        if pdr.teid.is_some() {
            rule.flags |= flag(ipv4, layout::UPF_OWNS_IPV4) | flag(ipv6, layout::UPF_OWNS_IPV6);
            rule.ipv4_be = subscriber.ipv4.map_or(0, |ipv4| ipv4.to_bits().to_be());
        }
        rule.qfis = pdr.qfis;
        if let Some(filters) = &pdr.filters {
            let protocol = filters.first().and_then(|filter| filter.protocol);
            let shared = protocol.filter(|_| filters.iter().all(|f| f.protocol == protocol));
            rule.protocol = shared.unwrap_or(0);
            rule.flags |=
                layout::UPF_FILTERED as u16 | flag(shared.is_some(), layout::UPF_ONE_PROTOCOL);
        }
    }

    fn forwarding(&self, pdr: &Pdr, rule: &mut upf_rule, rest: &mut upf_rule_rest) {
        let far = self.rules.far(pdr);
        let source = (far.tunnel).and_then(|tunnel| self.settings.source_for(tunnel.address));
        let action = match (far.action, far.tunnel) {
            _ if far.buffers() => layout::UPF_BUFFER,
            (Action::Forward, Some(_)) if source.is_some() => layout::UPF_WRAP,
            (Action::Forward, None) if pdr.teid.is_some() => layout::UPF_UNWRAP,
            // Also a tunnel of a family that we lack, and a way from a network back into it.
            _ => layout::UPF_DROP,
        };
        rule.action = action as u8;
        rule.network = far.network;
        rule.tos = far.dscp.unwrap_or(0) << 2;
        let to_smf = far.destination == Interface::ControlPlane;
        // Linux takes a packet from its own address for a forgery, unless a socket has sent it.
        let to_host = far
            .tunnel
            .is_some_and(|it| self.settings.is_host(it.address));
        rule.flags |= flag(far.notify, layout::UPF_NOTIFY)
            | flag(far.dscp.is_some(), layout::UPF_SETS_DSCP)
            | flag(to_smf || to_host, layout::UPF_SOCKET_PATH)
            | flag(
                pdr.remove_container || to_smf,
                layout::UPF_REMOVES_CONTAINER,
            );
        if let (Some(Tunnel { address, teid }), Some(source)) = (far.tunnel, source) {
            rule.flags |= flag(address.is_ipv6(), layout::UPF_PEER_IPV6);
            rest.peer = raw_addr(address);
            if pdr.teid.is_none() {
                rule.ipv4_be = rest.peer.word[0] as u32;
            }
            rule.teid_be = teid.to_be();
            rule.source = source as u8;
        }
        if let Some(marking) = self.rules.marking(pdr) {
            let uplink = far.destination == Interface::Core;
            let (rqi, ppi) = (marking.rqi && !uplink, marking.ppi.filter(|_| !uplink));
            rule.flags |= layout::UPF_MARKS as u16
                | flag(uplink, layout::UPF_TO_CORE)
                | flag(ppi.is_some(), layout::UPF_HAS_PPI);
            // TS 38.415 5.5.2.1.
            rule.qfi = (u8::from(ppi.is_some()) << 7) | (u8::from(rqi) << 6) | marking.qfi;
            rule.ppi = ppi.unwrap_or(0) << 5;
        }
    }

    fn meters(&self, pdr: &Pdr, rule: &mut upf_rule, rest: &mut upf_rule_rest) {
        let direction = direction(pdr);
        for at in pdr.qers.iter().map(|&at| usize::from(at)) {
            let qer = &self.rules.qers[at];
            let open = [qer.uplink_open, qer.downlink_open][direction];
            if !open && u32::from(rule.action) != layout::UPF_DROP {
                rule.action = layout::UPF_GATE_CLOSED as u8;
            }
            if rates(qer)[direction] != 0 {
                rest.buckets[usize::from(rule.qers)] = self.qers[at].1 * 2 + direction as u32;
                rule.qers += 1;
            }
        }
        for at in pdr.urrs.iter().map(|&at| usize::from(at)) {
            let urr = &self.rules.urrs[at];
            rest.usages[usize::from(rule.urrs)] = self.urrs[at].1;
            rule.urrs_before_qos |= u8::from(urr.before_qos) << rule.urrs;
            rule.urrs_inactive |= u8::from(urr.inactive) << rule.urrs;
            rule.urrs += 1;
        }
        (rule.first_bucket, rule.first_usages) =
            (rest.buckets[0], [rest.usages[0], rest.usages[1]]);
    }
}
