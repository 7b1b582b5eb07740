//! Describes what makes Linux route by more than the destination: policy rules and VRFs.

use std::io;
use std::ops::Range;

use netlink_packet_core::{NlasIterator, Parseable};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleFlags, RuleHeader};

use crate::netlink::{Attrs, Netlink, encode, ip_family};
use crate::{Family, LinkKind, Links};

/// The routing tables that twinpath keeps for itself. A rule that leads from one of its devices to
/// one of these does not count as the host's policy, as it applies to nothing that arrives at a port.
pub const OWN_TABLES: Range<u32> = 0x7400_0000..0x7600_0000;
const FRA_IIFNAME: u16 = 3;
const FRA_TABLE: u16 = 15;

const DEFAULT_RULES: [(Family, &str); 5] = [
    (Family::V4, "0: lookup local"),
    (Family::V4, "32766: lookup main"),
    (Family::V4, "32767: lookup default"),
    (Family::V6, "0: lookup local"),
    (Family::V6, "32766: lookup main"),
];

/// A sentence for each way in which the host departs from the default rules.
pub(crate) fn dump(netlink: &Netlink, links: &Links) -> io::Result<Vec<String>> {
    let mut rules = Vec::new();
    netlink.dump(
        libc::RTM_GETRULE,
        &encode(&RuleHeader::default()),
        |payload| {
            rules.extend(describe(payload).filter(|_| !is_own_rule(payload)));
        },
    )?;
    let rules: Vec<_> = rules
        .iter()
        .map(|(family, rule)| (*family, rule.as_str()))
        .collect();
    let added = rules
        .iter()
        .filter(|rule| !DEFAULT_RULES.contains(rule))
        .map(|(family, rule)| format!("{} has the policy rule `{rule}`", label(*family)));
    // A family with no rule at all is one that the kernel was built without rules for.
    let removed = DEFAULT_RULES
        .iter()
        .filter(|rule| !rules.contains(rule) && rules.iter().any(|other| other.0 == rule.0))
        .map(|(family, rule)| format!("{} lacks the default rule `{rule}`", label(*family)));
    Ok(added.chain(removed).chain(vrfs(links)).collect())
}

pub(crate) fn vrfs(links: &Links) -> impl Iterator<Item = String> {
    links
        .iter()
        .filter(|link| link.kind == LinkKind::Vrf)
        .map(|vrf| {
            let members = links.iter().filter(|link| link.master == Some(vrf.ifindex));
            let members: Vec<_> = members.map(|link| link.name.as_str()).collect();
            let members = if members.is_empty() {
                "no interface".into()
            } else {
                members.join(", ")
            };
            format!(
                "VRF {} has routes of its own for: {}",
                vrf.name.escape_debug(),
                members.escape_debug()
            )
        })
}

pub(crate) fn is_own_rule(payload: &[u8]) -> bool {
    let attrs = Attrs::after(&RuleHeader::default(), payload);
    let table = attrs.u32(FRA_TABLE);
    attrs.get(FRA_IIFNAME).is_some() && table.is_some_and(|table| OWN_TABLES.contains(&table))
}

fn label(family: Family) -> &'static str {
    match family {
        Family::V4 => "IPv4",
        Family::V6 => "IPv6",
    }
}

/// A rule, much as `ip rule` prints it.
fn describe(payload: &[u8]) -> Option<(Family, String)> {
    use RuleAttribute as A;
    let header = RuleHeader::parse(payload).ok()?;
    let family = ip_family(header.family)?;
    let mut priority = 0;
    let mut table = u32::from(header.table);
    let mut words = Vec::new();
    if header.flags.contains(RuleFlags::Invert) {
        words.push("not".to_owned());
    }
    if header.tos != 0 {
        words.push(format!("tos {:#x}", header.tos));
    }
    for nla in NlasIterator::new(Attrs::after(&header, payload).0).flatten() {
        match A::parse(&nla) {
            Ok(A::Priority(value)) => priority = value,
            Ok(A::Table(value)) => table = value,
            // Who made the rule, and the values that mean "unset".
            Ok(A::Protocol(_) | A::SuppressPrefixLen(u32::MAX) | A::FwMask(u32::MAX)) => {}
            Ok(A::Source(ip)) => words.push(format!("from {ip}/{}", header.src_len)),
            Ok(A::Destination(ip)) => words.push(format!("to {ip}/{}", header.dst_len)),
            Ok(A::Iifname(name)) => words.push(format!("iif {}", name.escape_debug())),
            Ok(A::Oifname(name)) => words.push(format!("oif {}", name.escape_debug())),
            Ok(A::FwMark(mark)) => words.push(format!("fwmark {mark:#x}")),
            Ok(A::FwMask(mask)) => words.push(format!("fwmask {mask:#x}")),
            Ok(A::IpProtocol(protocol)) => words.push(format!("ipproto {}", u8::from(protocol))),
            Ok(A::SourcePortRange(r)) => words.push(format!("sport {}-{}", r.start, r.end)),
            Ok(A::DestinationPortRange(r)) => words.push(format!("dport {}-{}", r.start, r.end)),
            Ok(A::UidRange(r)) => words.push(format!("uidrange {}-{}", r.start, r.end)),
            Ok(A::SuppressPrefixLen(length)) => {
                words.push(format!("suppress_prefixlength {length}"))
            }
            Ok(A::Goto(target)) => words.push(format!("goto {target}")),
            Ok(A::L3MDev(_)) => words.push("l3mdev".to_owned()),
            _ => words.push(format!("(attribute {})", nla.kind())),
        }
    }
    words.extend(match (header.action, u8::try_from(table)) {
        (RuleAction::Goto, _) | (RuleAction::ToTable, Ok(libc::RT_TABLE_UNSPEC)) => None,
        (RuleAction::ToTable, Ok(libc::RT_TABLE_LOCAL)) => Some("lookup local".to_owned()),
        (RuleAction::ToTable, Ok(libc::RT_TABLE_MAIN)) => Some("lookup main".to_owned()),
        (RuleAction::ToTable, Ok(libc::RT_TABLE_DEFAULT)) => Some("lookup default".to_owned()),
        (RuleAction::ToTable, _) => Some(format!("lookup {table}")),
        (action, _) => Some(format!("{action:?}").to_lowercase()),
    });
    Some((family, format!("{priority}: {}", words.join(" "))))
}
