//! What a balancer needs of the one before it, in this process or in a predecessor.

use std::sync::Arc;

use twinpath_datapath::layout::{self, tp_addr, tp_seed};
use twinpath_datapath::{Array, Dataplane, PinnedState, Result, Table};

use super::Balancer;
use super::rows::Rows;

/// What sessions may still need after their services have gone.
#[derive(Clone, Default)]
pub struct Past {
    pub(super) flags: u32,
    tunnel_sources: [[u64; 2]; 2],
    pub(super) backend_filters: Option<Array>,
    /// For the tables that it has made.
    pub(super) rows: Option<Arc<Rows>>,
    pub(super) visits: Option<Visits>,
    pub(super) displaced: Option<Array>,
}

/// The marks of `balancer_visit.h`. After a restart, each visit's next packet leaves one again.
#[derive(Clone)]
pub(super) struct Visits {
    pub marks: Array,
    pub seed: tp_seed,
}

impl Visits {
    pub fn new(dataplane: &Dataplane) -> Result<Self> {
        let marks = dataplane.array::<u64>(1 + layout::BALANCER_VISITS as usize)?;
        Ok(Self {
            marks: marks.share(),
            seed: dataplane.seed(),
        })
    }
}

impl Past {
    pub(super) fn tunnel_sources(&self) -> [tp_addr; 2] {
        bytemuck::cast(self.tunnel_sources)
    }
}

impl Balancer {
    /// For the balancer that is to have its sessions.
    pub fn past(&self) -> Past {
        Past {
            flags: self.settings.flags,
            tunnel_sources: bytemuck::cast(self.settings.tunnel_sources),
            backend_filters: Some(self.backend_filters.clone()),
            rows: Some(self.rows.clone()),
            visits: Some(self.visits.clone()),
            displaced: Some(self.displaced.clone()),
        }
    }

    /// A table for `max_sessions`, with what `dataplane` has restored of the instance `name`.
    pub fn restore(dataplane: &Dataplane, name: &str, max_sessions: u32) -> Result<(Table, Past)> {
        let sessions =
            dataplane.restore_sessions(&format!("balancer/{name}/sessions"), max_sessions)?;
        let note = dataplane.restored().note(&format!("balancer/{name}"));
        let (flags, tunnel_sources) = note.unwrap_or_default();
        let past = Past {
            flags,
            tunnel_sources,
            ..Past::default()
        };
        Ok((sessions, past))
    }

    /// Adds its sessions to what a successor is to find.
    pub fn pin_into(&self, name: &str, pinned: &mut PinnedState) {
        let past = self.past();
        pinned.put_table(&format!("balancer/{name}/sessions"), &self.sessions);
        pinned.put_note(
            &format!("balancer/{name}"),
            // The flag is for the filters, which a successor does not get.
            &(past.flags & !layout::BALANCER_DNAT, past.tunnel_sources),
        );
    }
}
