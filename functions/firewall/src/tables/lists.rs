//! Rules that name one prefix and nothing else.

use ipnet::IpNet;
use twinpath_datapath::layout::tp_trie_slot;
use twinpath_datapath::trie;
use twinpath_rules::rule::{Protocol, Rule};

use super::Member;

/// The prefix, if this is such a rule.
pub fn prefix(rule: &Rule) -> Option<IpNet> {
    let bare = rule.protocol == Protocol::Any
        && rule.from.ports.is_none()
        && rule.to.ports.is_none()
        && rule.icmp_type.is_none();
    rule.from.net.xor(rule.to.net).filter(|_| bare)
}

/// Verdicts sort as their rules do, so the lowest is the first match.
pub fn compile(rules: &[Rule], members: &[Member]) -> Vec<tp_trie_slot> {
    let entry = |member: &Member| Some((prefix(member.rule(rules))?, member.verdict));
    trie::lowest_value(members.iter().filter_map(entry))
}
