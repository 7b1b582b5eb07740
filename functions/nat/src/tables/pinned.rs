//! A NAT's tables, from one process to the next.

use twinpath_datapath::{Dataplane, PinnedState, Result};

use super::{FRAGMENTED_PACKETS, Tables};

impl Tables {
    /// For up to `max_sessions` flows, with what `dataplane` has restored of the instance `name`.
    pub fn restore(dataplane: &Dataplane, name: &str, max_sessions: u32) -> Result<Self> {
        let path = |part: &str| format!("nat/{name}/{part}");
        let table = |part: &str| dataplane.restore_sessions(&path(part), max_sessions);
        let tickets = dataplane.restored().table(&path("tickets"));
        Ok(Self {
            sessions: table("sessions")?,
            mappings: table("mappings")?,
            tickets: tickets.map(|_| table("tickets")).transpose()?,
            fragments: dataplane.restore_sessions(&path("fragments"), FRAGMENTED_PACKETS)?,
        })
    }

    /// Adds them to what a successor is to find.
    pub fn pin_into(&self, name: &str, pinned: &mut PinnedState) {
        let tickets = self.tickets.iter().map(|table| ("tickets", table));
        let always = [
            ("sessions", &self.sessions),
            ("mappings", &self.mappings),
            ("fragments", &self.fragments),
        ];
        for (part, table) in always.into_iter().chain(tickets) {
            pinned.put_table(&format!("nat/{name}/{part}"), table);
        }
    }
}
