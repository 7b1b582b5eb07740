//! QERs and URRs that no PDR names any more. free5GC never removes them.
//!
//! They stay, as a later PDR may name them (5.2.2.3.1), until a session is at its limit. Then the
//! oldest give way.

use twinpath_pfcp::Error;
use twinpath_pfcp::ie::FailedRule;

use super::{Editor, Place};
use crate::rules::{MAX_QERS, MAX_URRS};

pub(super) const TOO_MANY_QERS: &str = "a session holds at most 32 QERs";
pub(super) const TOO_MANY_URRS: &str = "a session holds at most 32 URRs";

/// Removes the first that are spare until `limit` are left, and says whether any went.
fn trim<T>(rules: &mut Vec<T>, limit: usize, is_spare: impl Fn(usize, &T) -> bool) -> bool {
    let (before, mut at) = (rules.len(), 0);
    let mut surplus = before.saturating_sub(limit);
    rules.retain(|rule| {
        let goes = surplus > 0 && is_spare(at, rule);
        (surplus, at) = (surplus - usize::from(goes), at + 1);
        !goes
    });
    rules.len() < before
}

impl Editor<'_> {
    /// Brings the draft within its limits. The first `old_qers` are not of this request.
    pub(super) fn make_room(&mut self, old_qers: usize) -> Result<(), Error> {
        let (draft, provisions) = (&mut self.draft, &self.effects.provisions);
        draft.forgetful |= trim(&mut draft.qers, MAX_QERS, |at, qer| {
            at < old_qers && !draft.pdrs.iter().any(|pdr| pdr.qers.contains(&qer.id))
        });
        draft.forgetful |= trim(&mut draft.urrs, MAX_URRS, |_, urr| {
            !provisions.iter().any(|(id, _)| *id == urr.id)
                && !draft.pdrs.iter().any(|pdr| pdr.urrs.contains(&urr.id))
        });
        match (draft.qers.get(MAX_QERS), draft.urrs.get(MAX_URRS)) {
            (Some(qer), _) => Err(Error::in_rule(FailedRule::Qer(qer.id), TOO_MANY_QERS)),
            (_, Some(urr)) => Err(Error::in_rule(FailedRule::Urr(urr.id), TOO_MANY_URRS)),
            _ => Ok(()),
        }
    }

    /// Where a QER or URR is. `None` if it may have given way, which is no fault of the SMF's.
    pub(super) fn unless_forgotten(&self, place: Place<u32>) -> Result<Option<usize>, Error> {
        match place.at {
            None if self.draft.forgetful => Ok(None),
            _ => place.existing().map(Some),
        }
    }
}
