//! A data plane that is pinned, and may begin with a predecessor's tables.

use std::sync::Arc;

use super::Dataplane;
use crate::pins::Pins;
use crate::{PinnedState, Result, Table};

const FRAGMENTS: &str = "fragments";
const DEFERRED: &str = "deferred";

impl Dataplane {
    /// Pins in `pins` what is made from now on, and restores what a predecessor has left there.
    /// Gives the number of locks and records that it held when it died, which are free now.
    pub fn pin_in(&mut self, pins: Arc<Pins>) -> Result<u32> {
        self.restored = pins.pinned_state()?;
        self.pins = Some(pins);
        if let Some(fragments) = self.restored.table(FRAGMENTS) {
            self.fragments = fragments.clone();
        }
        if let Some(deferred) = self.restored.table(DEFERRED) {
            self.deferred = deferred.clone();
        }
        let tables = self.restored.tables();
        Ok(tables.map(|(_, table)| table.repair_all()).sum())
    }

    /// Where it is pinned, if it is.
    pub fn pins(&self) -> Option<&Arc<Pins>> {
        self.pins.as_ref()
    }

    /// Whether a predecessor's programs still have the packets.
    pub fn is_adopting(&self) -> bool {
        self.pins.as_ref().is_some_and(|pins| pins.is_adopting())
    }

    /// What the predecessor has left. It is empty once the adoption is over, or if there is none.
    pub fn restored(&self) -> &PinnedState {
        &self.restored
    }

    /// Lets go of that.
    pub fn end_adoption(&mut self) {
        self.restored = PinnedState::default();
    }

    /// The restored table of sessions called `name`, if it has this `capacity`. Else a new one,
    /// which can [catch up with](Table::catch_up_with) it.
    pub fn restore_sessions(&self, name: &str, capacity: u32) -> Result<Table> {
        let old = self.restored.table(name);
        if let Some(old) = old.filter(|old| old.capacity() == capacity as usize) {
            return Ok(old.clone());
        }
        let table = self.session_table(capacity)?;
        old.inspect(|old| table.take_aliases(old));
        Ok(table)
    }

    /// Adds its own part to what a successor is to find.
    pub fn pin_into(&self, pinned: &mut PinnedState) {
        pinned.put_table(FRAGMENTS, &self.fragments);
        pinned.put_table(DEFERRED, &self.deferred);
    }
}
