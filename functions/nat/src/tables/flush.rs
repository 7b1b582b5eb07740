//! Ends sessions before their time.

use std::collections::{HashMap, HashSet};

use twinpath_datapath::Entry;

use super::{NOBODY, Nat, ends, flow};

/// The most records that are held in memory. Each such batch takes a walk over a table.
const BATCH: usize = 1 << 17;

impl Nat {
    /// Removes `sessions`, and the mappings that they leave without one. Gives the number of
    /// sessions.
    pub fn end_sessions(&self, sessions: impl Iterator<Item = Entry>, now: u32) -> usize {
        let (tables, mut count) = (&self.tables, 0);
        let removed = sessions.filter(|it| tables.sessions.remove(it));
        let mut removed = removed.inspect(|_| count += 1).peekable();
        while removed.peek().is_some() {
            let mut idle: HashSet<_> = removed.by_ref().take(BATCH).map(|it| ends(&it)).collect();
            for session in tables.sessions.entries(now) {
                idle.remove(&ends(&session));
            }
            for its_ends @ (protocol, inside, _) in idle {
                let mapping = (tables.mappings).get(&flow(protocol, inside, NOBODY).into(), now);
                if let Some(mapping) = mapping.filter(|it| ends(it) == its_ends) {
                    tables.mappings.remove(&mapping);
                }
            }
        }
        self.return_tickets(now);
        count
    }

    /// Removes the tickets that no mapping holds.
    pub(super) fn return_tickets(&self, now: u32) {
        let Some(tickets) = &self.tables.tickets else {
            return;
        };
        let numbered = |ticket| {
            let (_, number, _) = ends(&ticket);
            ((*number.ip(), number.port().to_be().into()), ticket)
        };
        let mut all = tickets.entries(now).map(numbered).peekable();
        while all.peek().is_some() {
            // In this order, so that the mapping of each ticket that is listed has been made.
            let mut spare: HashMap<_, _> = all.by_ref().take(BATCH).collect();
            for mapping in self.tables.mappings.entries(now) {
                spare.remove(&(*ends(&mapping).1.ip(), mapping.note()));
            }
            for ticket in spare.values() {
                tickets.remove(ticket);
            }
        }
    }
}
