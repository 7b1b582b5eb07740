//! Which backends drain and which are down, from one process to the next.

use std::collections::HashSet;

use twinpath_core::function::Functions;
use twinpath_datapath::PinnedState;

use super::{Backends, members, target};
use crate::function::balancers;
use crate::tables::Member;

const DRAINED: &str = "backends/drained";
const DOWN: &str = "backends/down";

impl Backends {
    /// Adds their states to what a successor is to find.
    pub fn pin_into(&self, functions: &Functions, pinned: &mut PinnedState) {
        let (mut drained, mut down) = (Vec::new(), Vec::new());
        for (service, backend) in members(functions) {
            let member = service.member(backend);
            drained.extend(self.drained.get(&member).copied());
            let health = self.health(service, backend);
            down.extend(health.filter(|it| !it.up).map(|_| member));
        }
        pinned.put_note(DRAINED, &drained);
        pinned.put_note(DOWN, &down);
    }

    /// Gives `functions` the states in `pinned`, before it sees packets. One that was down is
    /// presumed to be so until its first probe.
    pub fn restore(&mut self, functions: &Functions, pinned: &PinnedState) {
        let note = |name| pinned.note::<HashSet<Member>>(name).unwrap_or_default();
        self.drained.extend(note(DRAINED));
        let down = note(DOWN);
        for (service, backend) in members(functions) {
            let target = target(service, backend);
            let target = target.filter(|_| down.contains(&service.member(backend)));
            if let Some(health) = target.and_then(|it| self.health.get_mut(&it)) {
                health.up = false;
            }
        }
        self.steer(balancers(functions));
    }
}
