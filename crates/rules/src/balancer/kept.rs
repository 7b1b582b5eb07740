//! What a balancer needs of the one before it, in this process or in a predecessor.

use twinpath_datapath::layout::tp_addr;
use twinpath_datapath::{Dataplane, Estate, Result, Table};

use super::Balancer;

/// What sessions may still need after their services have gone.
#[derive(Clone, Copy, Debug, Default)]
pub struct Past {
    pub(super) flags: u32,
    tunnel_sources: [[u64; 2]; 2],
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
        }
    }

    /// A table for `max_sessions`, with what `dataplane` has inherited of the instance `name`.
    pub fn inherited(
        dataplane: &Dataplane,
        name: &str,
        max_sessions: u32,
    ) -> Result<(Table, Past)> {
        let sessions =
            dataplane.kept_sessions(&format!("balancer/{name}/sessions"), max_sessions)?;
        let note = dataplane.inherited().note(&format!("balancer/{name}"));
        let (flags, tunnel_sources) = note.unwrap_or_default();
        let past = Past {
            flags,
            tunnel_sources,
        };
        Ok((sessions, past))
    }

    /// Adds its sessions to what a successor is to find.
    pub fn bequeath(&self, name: &str, estate: &mut Estate) {
        let past = self.past();
        estate.put_table(&format!("balancer/{name}/sessions"), &self.sessions);
        estate.put_note(
            &format!("balancer/{name}"),
            &(past.flags, past.tunnel_sources),
        );
    }
}
