//! Ends sessions before their time.

use std::collections::HashSet;

use twinpath_datapath::Entry;

use super::{NOBODY, Nat, ends, flow};

impl Nat {
    /// Removes `sessions`, and the mappings that they leave without one. Gives the number of
    /// sessions.
    pub fn end_sessions(&self, sessions: impl Iterator<Item = Entry>, now: u32) -> usize {
        let tables = &self.tables;
        let (mut count, mut idle) = (0, HashSet::new());
        for session in sessions.filter(|it| tables.sessions.remove(it)) {
            count += 1;
            idle.insert(ends(&session));
        }
        for session in tables.sessions.entries(now) {
            idle.remove(&ends(&session));
        }
        for its_ends @ (protocol, inside, _) in idle {
            let mapping = (tables.mappings).get(&flow(protocol, inside, NOBODY).into(), now);
            if let Some(mapping) = mapping.filter(|it| ends(it) == its_ends) {
                tables.mappings.remove(&mapping);
            }
        }
        self.return_tickets(now);
        count
    }
}
