//! A NAT's tables, from one process to the next.

use std::sync::{Arc, Mutex};

use twinpath_datapath::{Dataplane, Estate, Punts, Result};

use super::{EARLY_FRAGMENTS, FRAGMENTED_PACKETS, Tables};

impl Tables {
    /// For up to `max_sessions` flows, with what `dataplane` has inherited of the instance `name`.
    pub fn inherited(dataplane: &Dataplane, name: &str, max_sessions: u32) -> Result<Self> {
        let path = |part: &str| format!("nat/{name}/{part}");
        let table = |part: &str| dataplane.kept_sessions(&path(part), max_sessions);
        let tickets = dataplane.inherited().table(&path("tickets"));
        let punts = Punts::new(dataplane, EARLY_FRAGMENTS)?;
        Ok(Self {
            ring: punts.ring(),
            early_fragments: Arc::new(Mutex::new(punts)),
            sessions: table("sessions")?,
            mappings: table("mappings")?,
            tickets: tickets.map(|_| table("tickets")).transpose()?,
            fragments: dataplane.kept_sessions(&path("fragments"), FRAGMENTED_PACKETS)?,
        })
    }

    /// Adds them to what a successor is to find.
    pub fn bequeath(&self, name: &str, estate: &mut Estate) {
        let tickets = self.tickets.iter().map(|table| ("tickets", table));
        let always = [
            ("sessions", &self.sessions),
            ("mappings", &self.mappings),
            ("fragments", &self.fragments),
        ];
        for (part, table) in always.into_iter().chain(tickets) {
            estate.put_table(&format!("nat/{name}/{part}"), table);
        }
    }
}
