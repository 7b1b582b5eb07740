//! What a run of probes says of a backend.

use std::net::SocketAddr;
use std::sync::Arc;

use super::probe::Outcome;
use crate::health::Check;

/// What is probed. Services that check one backend alike share its probes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Target {
    pub address: SocketAddr,
    pub check: Arc<Check>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Health {
    pub up: bool,
    /// Until a probe has ended, `up` is presumed.
    pub checked: bool,
    pub last_failure: Option<String>,
}

impl Health {
    /// The first outcome decides alone. `streak` counts the later ones that disagree with `up`.
    pub fn note(&mut self, outcome: Outcome, streak: &mut u32, check: &Check) {
        let passed = outcome.is_ok();
        *streak = if passed == self.up { 0 } else { *streak + 1 };
        if !self.checked || *streak >= if passed { check.rise } else { check.fall } {
            (self.up, self.checked, *streak) = (passed, true, 0);
        }
        if let Err(reason) = outcome {
            self.last_failure = Some(reason);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_unbroken_runs_change_a_checked_backend() {
        let check = Check {
            http: None,
            port: None,
            interval: Duration::ZERO,
            timeout: Duration::ZERO,
            rise: 2,
            fall: 3,
        };
        let (mut health, mut streak) = (Health::default(), 0);
        let note = |sign| {
            let outcome = (sign == '+').then_some(()).ok_or("no".into());
            health.note(outcome, &mut streak, &check);
            if health.up { 'U' } else { 'D' }
        };
        let states: String = "+--+---+-++-".chars().map(note).collect();
        assert_eq!(states, "UUUUUUDDDDUU");
    }
}
