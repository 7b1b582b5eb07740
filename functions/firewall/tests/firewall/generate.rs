//! Seeded rule sets of many shapes, and packets aimed at their edges.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use fastrand::Rng;
use ipnet::IpNet;
use twinpath_rules::rule::{Action, Endpoint, Ports, Protocol, Rule};

use crate::model::{Header, ICMPV4, ICMPV6, Packet, SCTP, TCP, UDP, icmp_for};

const GRE: u8 = 47;

/// Makes one rule, for IPv6 if the flag is set.
pub type Shape = fn(&mut Rng, bool) -> Rule;

/// The shapes that go into trees.
pub const RANGE_SHAPES: [(&str, Shape); 11] = [
    ("subnets", subnets),
    ("access list", access_list),
    ("wildcards", wildcards),
    ("overlapping", overlapping),
    ("wide boxes", wide_boxes),
    ("nested", nested),
    ("strips", strips),
    ("slabs", slabs),
    ("port ranges", port_ranges),
    ("port boxes", port_boxes),
    ("host pairs", host_pairs),
];

/// `count` rules, of which `ipv6_percent` are for IPv6.
pub fn rules(rng: &mut Rng, shape: Shape, count: usize, ipv6_percent: u8) -> Vec<Rule> {
    (0..count)
        .map(|_| {
            let ipv6 = rng.u8(..100) < ipv6_percent;
            shape(rng, ipv6)
        })
        .collect()
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn address(bits: u128, ipv6: bool) -> IpAddr {
    match ipv6 {
        true => Ipv6Addr::from_bits(bits).into(),
        false => Ipv4Addr::from_bits((bits >> 96) as u32).into(),
    }
}

fn net(bits: u128, length: u8, ipv6: bool) -> Option<IpNet> {
    Some(IpNet::new(address(bits, ipv6), length).unwrap().trunc())
}

/// Anywhere. For IPv6, lengths beyond 16 are stretched to reach 128.
fn prefix(rng: &mut Rng, lengths: RangeInclusive<u8>, ipv6: bool) -> Option<IpNet> {
    let stretch = |length: u8| {
        length
            + if ipv6 {
                length.saturating_sub(16) * 6
            } else {
                0
            }
    };
    let length = rng.u8(stretch(*lengths.start())..=stretch(*lengths.end()));
    net(rng.u128(..), length, ipv6)
}

/// In one of a few sites, as real networks are.
fn site_prefix(rng: &mut Rng, ipv6: bool) -> Option<IpNet> {
    let (site, low) = (rng.u128(..6) * 37, rng.u128(..));
    let kind = rng.usize(..6);
    if ipv6 {
        let bits = 0x2001_0db8 << 96 | site << 80 | (low & (0xff << 64 | 0xfff));
        net(bits, [48, 60, 64, 64, 128, 128][kind], true)
    } else {
        net(
            10 << 120 | site << 112 | low >> 16,
            [16, 22, 24, 28, 32, 32][kind],
            false,
        )
    }
}

fn range(rng: &mut Rng, longest: u16) -> Option<Ports> {
    let extra = rng.u16(..=longest);
    let first = rng.u16(..=u16::MAX - extra);
    Some(Ports {
        first,
        last: first + extra,
    })
}

fn service(rng: &mut Rng) -> Option<Ports> {
    let port = rng.u16(..1024);
    let (first, last) = [
        (port, port),
        (port, port + 20),
        (0, 1023),
        (1024, 65535),
        (0, 65535),
    ][rng.usize(..5)];
    Some(Ports { first, last })
}

fn maybe<T>(rng: &mut Rng, percent: u8, make: impl FnOnce(&mut Rng) -> Option<T>) -> Option<T> {
    if rng.u8(..100) < percent {
        make(rng)
    } else {
        None
    }
}

/// With a random action, and a random protocol that suits the ports.
fn rule(rng: &mut Rng, nets: [Option<IpNet>; 2], ports: [Option<Ports>; 2]) -> Rule {
    let protocols = [TCP, TCP, UDP, SCTP, GRE, ICMPV4, ICMPV6].map(Protocol::Number);
    let protocol = match (rng.usize(..5), ports == [None; 2]) {
        (0, _) => Protocol::Any,
        (1, true) => Protocol::Icmp,
        (_, true) => protocols[rng.usize(..7)],
        (_, false) => protocols[rng.usize(..4)],
    };
    let is_icmp = matches!(protocol, Protocol::Icmp | Protocol::Number(ICMPV4 | ICMPV6));
    Rule {
        action: if rng.bool() {
            Action::Allow
        } else {
            Action::Drop
        },
        protocol,
        from: Endpoint {
            net: nets[0],
            ports: ports[0],
        },
        to: Endpoint {
            net: nets[1],
            ports: ports[1],
        },
        icmp_type: (is_icmp && rng.bool()).then(|| icmp_type(rng)),
        established: false,
    }
}

fn icmp_type(rng: &mut Rng) -> u8 {
    [0, 8, 128, 132, 133, 135, 137, 138, 255][rng.usize(..9)]
}

pub fn exact(rng: &mut Rng, ipv6: bool) -> Rule {
    let nets = [(); 2].map(|()| prefix(rng, 32..=32, ipv6));
    let ports = [(); 2].map(|()| range(rng, 0));
    let protocol = Protocol::Number([TCP, UDP, SCTP][rng.usize(..3)]);
    Rule {
        protocol,
        ..rule(rng, nets, ports)
    }
}

fn listed(rng: &mut Rng, net: Option<IpNet>, source: bool) -> Rule {
    let nets = if source { [net, None] } else { [None, net] };
    Rule {
        protocol: Protocol::Any,
        icmp_type: None,
        ..rule(rng, nets, [None; 2])
    }
}

/// Half of them hosts, and few so short that they hide the others.
pub fn block_list(rng: &mut Rng, ipv6: bool) -> Rule {
    let shortest = match rng.u32(..100_000) {
        0 => 4,
        1..50_000 => 19,
        _ => 32,
    };
    let net = prefix(rng, shortest..=32, ipv6);
    listed(rng, net, true)
}

/// Scattered prefixes of either end, of which a few hold many of the others.
pub fn covered_lists(rng: &mut Rng, ipv6: bool) -> Rule {
    let lengths = if rng.u8(..20) == 0 { 5..=11 } else { 12..=32 };
    let (net, source) = (prefix(rng, lengths, ipv6), rng.bool());
    listed(rng, net, source)
}

/// Prefixes of either end that cover one another.
pub fn nested_lists(rng: &mut Rng, ipv6: bool) -> Rule {
    let net = if rng.bool() {
        site_prefix(rng, ipv6)
    } else {
        chain(rng, ipv6)
    };
    let source = rng.bool();
    listed(rng, net, source)
}

/// A prefix of one of a few addresses.
fn chain(rng: &mut Rng, ipv6: bool) -> Option<IpNet> {
    let bits = Rng::with_seed(rng.u64(..4)).u128(..);
    net(bits, rng.u8(4..=if ipv6 { 128 } else { 32 }), ipv6)
}

fn subnets(rng: &mut Rng, ipv6: bool) -> Rule {
    let nets = [(); 2].map(|()| prefix(rng, 8..=32, ipv6));
    let ports = [maybe(rng, 30, |rng| range(rng, 65535)), range(rng, 2000)];
    rule(rng, nets, ports)
}

pub fn access_list(rng: &mut Rng, ipv6: bool) -> Rule {
    let mut nets = [
        maybe(rng, 60, |rng| site_prefix(rng, ipv6)),
        site_prefix(rng, ipv6),
    ];
    rng.shuffle(&mut nets);
    let ports = [maybe(rng, 15, service), maybe(rng, 85, service)];
    rule(rng, nets, ports)
}

/// Any field may be absent, but no rule is so wide that it hides the rest.
fn wildcards(rng: &mut Rng, ipv6: bool) -> Rule {
    loop {
        let nets = [(); 2].map(|()| maybe(rng, 60, |rng| prefix(rng, 0..=32, ipv6)));
        let ports = [(); 2].map(|()| {
            let longest = u16::MAX >> rng.u8(..16);
            maybe(rng, 60, |rng| range(rng, longest))
        });
        let rule = rule(rng, nets, ports);
        if bits_fixed(&rule) >= 12 {
            return rule;
        }
    }
}

/// How narrow a rule is. With the narrowest first, few rules hide another.
pub fn bits_fixed(rule: &Rule) -> u32 {
    let bits = |end: Endpoint| {
        let net = end.net.map_or(0, |net| net.prefix_len().into());
        net + end
            .ports
            .map_or(0, |ports| (ports.last - ports.first).leading_zeros())
    };
    bits(rule.from) + bits(rule.to)
}

fn overlapping(rng: &mut Rng, ipv6: bool) -> Rule {
    let nets = [(); 2].map(|()| maybe(rng, 80, |rng| prefix(rng, 0..=32, ipv6)));
    let ports = [range(rng, 65535), range(rng, 65535)];
    rule(rng, nets, ports)
}

/// Narrow in no field.
fn wide_boxes(rng: &mut Rng, ipv6: bool) -> Rule {
    let nets = [(); 2].map(|()| prefix(rng, 1..=6, ipv6));
    let ports = [range(rng, 30000), range(rng, 30000)];
    rule(rng, nets, ports)
}

fn nested(rng: &mut Rng, ipv6: bool) -> Rule {
    let nets = [chain(rng, ipv6), chain(rng, ipv6)];
    let ports = [(); 2].map(|()| {
        let radius = rng.u16(..30000);
        Some(Ports {
            first: 31000 - radius,
            last: 31000 + radius,
        })
    });
    rule(rng, nets, ports)
}

/// Narrow in the fields named by the bits of `fields`, and absent from the others.
fn thin(rng: &mut Rng, ipv6: bool, fields: u8, lengths: RangeInclusive<u8>, longest: u16) -> Rule {
    let nets = [1, 2].map(|bit| prefix(rng, lengths.clone(), ipv6).filter(|_| fields & bit != 0));
    let ports = [4, 8].map(|bit| range(rng, longest).filter(|_| fields & bit != 0));
    rule(rng, nets, ports)
}

fn strips(rng: &mut Rng, ipv6: bool) -> Rule {
    let field = 1 << rng.u8(..4);
    thin(rng, ipv6, field, 16..=32, 3)
}

fn slabs(rng: &mut Rng, ipv6: bool) -> Rule {
    let fields = [3, 5, 6, 9, 10, 12][rng.usize(..6)];
    thin(rng, ipv6, fields, 6..=9, 1000)
}

fn alike(rng: &mut Rng, ipv6: bool, longest: u16) -> Rule {
    let nets = [net(10 << 120, 8, ipv6), net(0xc0a8 << 112, 16, ipv6)];
    let ports = [range(rng, longest), range(rng, longest)];
    rule(rng, nets, ports)
}

fn port_ranges(rng: &mut Rng, ipv6: bool) -> Rule {
    alike(rng, ipv6, 65535)
}

fn port_boxes(rng: &mut Rng, ipv6: bool) -> Rule {
    alike(rng, ipv6, 4000)
}

fn host_pairs(rng: &mut Rng, ipv6: bool) -> Rule {
    let nets = [(); 2].map(|()| prefix(rng, 32..=32, ipv6));
    let ports = [None, maybe(rng, 50, service)];
    rule(rng, nets, ports)
}

/// Rules of every kind.
pub fn anything(rng: &mut Rng, ipv6: bool) -> Rule {
    match rng.usize(..5) {
        0 => exact(rng, ipv6),
        1 => block_list(rng, ipv6),
        2 => nested_lists(rng, ipv6),
        _ => RANGE_SHAPES[rng.usize(..RANGE_SHAPES.len())].1(rng, ipv6),
    }
}

/// The exact rule for a packet, if it has ports.
pub fn exact_for(rng: &mut Rng, packet: &Packet) -> Option<Rule> {
    let Header::Ports(source, destination) = packet.header else {
        return None;
    };
    let nets = [packet.source, packet.destination].map(|host| Some(host.into()));
    let ports = [source, destination].map(|port| {
        Some(Ports {
            first: port,
            last: port,
        })
    });
    Some(Rule {
        protocol: Protocol::Number(packet.protocol),
        ..rule(rng, nets, ports)
    })
}

/// Inside a range or on its edge; `stray_percent` of the time just outside it.
fn aim(rng: &mut Rng, first: u128, last: u128, stray_percent: u8) -> u128 {
    match (rng.u8(..100) < stray_percent, rng.u8(..4)) {
        (true, 0) => first.wrapping_sub(1),
        (true, 1) => last.wrapping_add(1),
        (true, _) => first ^ 1 << rng.u8(..128),
        (false, 0) => first,
        (false, 1) => last,
        (false, _) => rng.u128(first..=last),
    }
}

/// A packet that matches `rule` but for the fields that stray.
pub fn packet_near(rng: &mut Rng, rule: &Rule, stray_percent: u8) -> Packet {
    let either = rule.from.net.or(rule.to.net);
    let ipv6 = either.map_or(rng.bool(), |net| net.addr().is_ipv6());
    let [source, destination] = [rule.from, rule.to].map(|end| {
        let host_bits = |net: IpNet| u128::MAX.checked_shr(net.prefix_len().into()).unwrap_or(0);
        let first = end.net.map_or(0, |net| bits(net.addr()));
        let last = first | end.net.map_or(u128::MAX, host_bits);
        address(aim(rng, first, last, stray_percent), ipv6)
    });
    let [source_port, destination_port] = [rule.from, rule.to].map(|end| {
        let (first, last) = end
            .ports
            .map_or((0, 65535), |ports| (ports.first, ports.last));
        aim(rng, first.into(), last.into(), stray_percent) as u16
    });

    let mut strays = || rng.u8(..100) < stray_percent / 2;
    let (other_protocol, other_type, no_header) = (strays(), strays(), strays());
    let protocol = match rule.protocol {
        Protocol::Number(number) if !other_protocol => number,
        Protocol::Icmp if !other_protocol => icmp_for(source),
        _ => [TCP, TCP, UDP, UDP, SCTP, GRE, ICMPV4, ICMPV6][rng.usize(..8)],
    };
    let header = match protocol {
        _ if no_header => Header::Unknown,
        TCP | UDP | SCTP => Header::Ports(source_port, destination_port),
        _ if protocol == icmp_for(source) => Header::Icmp(
            rule.icmp_type
                .filter(|_| !other_type)
                .unwrap_or(icmp_type(rng)),
        ),
        _ => Header::Unknown,
    };
    Packet {
        source,
        destination,
        protocol,
        header,
    }
}

/// Packets near rules picked at random.
pub fn packets(rng: &mut Rng, rules: &[Rule], count: usize) -> Vec<Packet> {
    (0..count)
        .map(|_| {
            let rule = rules[rng.usize(..rules.len())];
            packet_near(rng, &rule, 12)
        })
        .collect()
}
