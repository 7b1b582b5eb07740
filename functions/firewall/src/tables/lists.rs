//! Rules that name one prefix and nothing else.

use ipnet::IpNet;
use twinpath_datapath::trie;
use twinpath_rules::rule::{Protocol, Rule};

use super::lines::{self, Counters, Packer};
use super::{Error, Member, Members, Tables, ranked};

/// The prefix, if this is such a rule.
pub fn prefix(rule: &Rule) -> Option<IpNet> {
    let bare = rule.protocol == Protocol::Any
        && rule.from.ports.is_none()
        && rule.to.ports.is_none()
        && rule.icmp_type.is_none();
    rule.from.net.xor(rule.to.net).filter(|_| bare)
}

/// Adds the trie of each end. Where rules share their counters among the CPUs anyway, the tries end
/// at lines that hold those.
pub(super) fn compile(
    tables: &mut Tables<'_>,
    rules: &[Rule],
    members: &Members,
) -> Result<Counters, Error> {
    let has_lines = !ranked::counts_by_cpu(tables.dataplane, members.ranked.len());
    let mut packer = Packer::new(if has_lines { members.ranked.len() } else { 0 });
    for (end, name, members) in [
        (0, "fw_sources", &members.sources),
        (1, "fw_destinations", &members.destinations),
    ] {
        // Verdicts sort as their rules do, so the lowest is the first match.
        let entry = |member: &Member| Some((prefix(member.rule(rules))?, member.verdict));
        let buckets = has_lines.then_some(&mut packer as &mut dyn trie::Buckets);
        let list = trie::lowest_value(members.iter().filter_map(entry), buckets);
        (tables.settings.direct[end], tables.settings.hashed[end]) = packer.close();
        tables.settings.has_long_lists |= u16::from(size_of_val(&*list) > trie::CACHED_BYTES);
        tables.add(name, &list)?;
    }
    tables.settings.has_lines = (!packer.lines().is_empty()).into();
    tables.settings.has_long_lists |= tables.settings.has_lines;
    let array = tables.dataplane.array_of(packer.lines())?;
    tables.arrays.push((lines::ARRAY, array.clone()));
    Ok(packer.into_counters(array))
}
