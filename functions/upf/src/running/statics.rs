//! Keeps the node's static sessions equal to the configuration's.

use std::fmt::Display;

use anyhow::{Context, Result, bail, ensure};

use super::Node;
use crate::config::{self, SessionRange};
use crate::n4::SessionInfo;
use crate::rules::{Rules, StaticSession};

fn all(ranges: &[SessionRange]) -> impl Iterator<Item = StaticSession> {
    ranges.iter().flat_map(SessionRange::iter)
}

fn with_teid(ranges: &[SessionRange], teid: u32) -> Option<StaticSession> {
    let after = ranges.partition_point(|range| range.first.local_teid <= teid);
    let range = ranges[..after].last()?;
    range.get(teid - range.first.local_teid)
}

/// Whether the sessions of `new` can take the place of the `old` static ones.
pub(super) fn check(node: &Node, old: usize, new: &config::Upf) -> Result<()> {
    let of_smfs = node.session_count().saturating_sub(old);
    let (wanted, most) = (new.static_sessions(), new.max_sessions);
    ensure!(
        of_smfs + wanted <= most as usize,
        "SMFs have {of_smfs} sessions, which leaves no room for {wanted} static ones\n\
         help: `max_sessions` is {most}, and raising it needs a restart"
    );
    for session in all(&new.sessions) {
        let teid = session.local_teid;
        not_an_smfs(format_args!("TEID {teid}"), node.session_with_teid(teid))?;
        for address in session.subscriber.addresses() {
            not_an_smfs(address, node.session_with_address(address))?;
        }
    }
    Ok(())
}

fn not_an_smfs(what: impl Display, owner: Option<SessionInfo>) -> Result<()> {
    if let Some(smf) = owner.and_then(|session| session.smf) {
        bail!(
            "a static session wants {what}, which a session of the SMF {} has\n\
             help: choose one that no SMF gives out",
            smf.ip()
        );
    }
    Ok(())
}

/// Ends the sessions of `old` that `new` has otherwise or not at all.
pub(super) fn remove(node: &mut Node, old: &[SessionRange], new: &[SessionRange]) {
    for session in all(old).filter(|&it| with_teid(new, it.local_teid) != Some(it)) {
        if let Some(SessionInfo { seid, .. }) = node.session_with_teid(session.local_teid) {
            node.remove_static(seid);
        }
    }
}

/// Ends the restored static sessions that `ranges` have otherwise or not at all.
pub(super) fn retain(node: &mut Node, ranges: &[SessionRange]) {
    let is_listed = |rules: &Rules| {
        let listed = rules
            .teids()
            .next()
            .and_then(|teid| with_teid(ranges, teid));
        listed.is_some_and(|session| Rules::from(session) == *rules)
    };
    let stale = (node.sessions()).filter(|it| it.smf.is_none() && !is_listed(it.rules));
    for seid in stale.map(|it| it.seid).collect::<Vec<_>>() {
        node.remove_static(seid);
    }
}

/// Adds those that the node lacks.
pub(super) fn add(node: &mut Node, ranges: &[SessionRange]) -> Result<()> {
    for session in all(ranges) {
        let teid = session.local_teid;
        if node.session_with_teid(teid).is_none() {
            node.add_static(session.into())
                .with_context(|| format!("cannot add the static sessions from TEID {teid} on"))?;
        }
    }
    Ok(())
}
