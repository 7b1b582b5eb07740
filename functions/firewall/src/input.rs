//! Reads the rules that a command is given.

use std::path::Path;

use anyhow::{Result, ensure};
use twinpath_rules::diagnostic::Errors;
use twinpath_rules::rule::Rule;
use twinpath_rules::text;

use crate::tables::added::{MAX_ADDED, Refusal};

/// Each rule in `bytes`, as it was understood. They are the lines of a `file`, or else one rule.
pub fn read_rules(file: Option<&Path>, bytes: &[u8]) -> Result<Vec<String>> {
    let text = text::decode(bytes);
    let rules = match file {
        Some(path) => Rule::parse_lines(path, &text, MAX_ADDED)?,
        None => vec![text.parse().map_err(Errors::from)?],
    };
    ensure!(rules.len() <= MAX_ADDED, Refusal::Full);
    ensure!(!rules.iter().any(|it| it.established), Refusal::Established);
    let nets = rules.iter().flat_map(|it| [it.from.net, it.to.net]);
    for address in nets.flatten().map(|net| net.addr()) {
        let plain = address.to_canonical();
        ensure!(
            plain == address,
            "{address} is an IPv4-mapped address, which no packet has\nhelp: write `{plain}`"
        );
    }
    Ok(rules.iter().map(Rule::to_string).collect())
}
