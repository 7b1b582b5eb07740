//! Keeps a restart from loading a list that `--watch` would have refused.
//!
//! Under `--watch`, copies of the running configuration's files are stored. The next start takes
//! the copy of each list that looks as if its download had failed, or of all if one does not load.

use std::path::Path;

use anyhow::Result;
use tracing::warn;
use twinpath_core::config::{Config, Sources};
use twinpath_core::loading;
use twinpath_host::store::{Format, Journal, Store};

const WATCHED: Format = Format {
    file: "watched-config",
    version: 1,
};

pub(crate) struct LastGood {
    store: Store,
    journal: Journal,
    /// Those that were last written, or tried.
    stored: Sources,
}

impl LastGood {
    pub fn new(store: &Store) -> Self {
        Self {
            store: store.clone(),
            journal: store.journal(WATCHED, None),
            stored: Sources::default(),
        }
    }

    /// Stores `running`, unless it has done so.
    pub fn follow(&mut self, running: &Sources) {
        let is_due = !self.journal.is_complete() && self.journal.wants_rewrite();
        if is_due || !self.stored.is(running) {
            self.stored = running.clone();
            if let Err(cause) = running.store(&mut self.journal) {
                warn!(
                    "cannot write {}: {cause:#}",
                    self.store.path(WATCHED).display()
                );
            }
        }
    }
}

/// The configuration for a start under `--watch`.
pub(crate) fn to_start_with(config: Config) -> Config {
    let store = Store::new(&config.dataplane.state_dir, &config.name);
    let mend = || -> Result<_> {
        let stored = store.records(WATCHED)?.map(Sources::from_records);
        let mended = (stored.transpose()?).and_then(|old| config.sources.unshrunk(&old));
        let load = |(copies, signs)| Ok((loading::load_copies(copies)?, signs));
        mended.map(load).transpose()
    };
    match mend() {
        Ok(Some((mended, signs))) => {
            for sign in signs {
                warn!("a list starts as it last ran, and not as its file has it:\n{sign}");
            }
            return mended;
        }
        Ok(None) => {}
        Err(cause) => warn!("cannot compare the lists with those that last ran: {cause:#}"),
    }
    config
}

/// For a start under `--watch` whose configuration at `path` has failed to load. If the fault is
/// in a list, it gives the configuration with all lists as they last ran.
pub fn despite_bad_lists(path: &Path, fault: anyhow::Error) -> Result<Config> {
    let mend = || {
        let bare = loading::load_without_lists(path)?;
        let store = Store::new(&bare.dataplane.state_dir, &bare.name);
        let old = Sources::from_records(store.records(WATCHED).ok()??).ok()?;
        loading::load_copies(old.beneath(path)).ok()
    };
    let Some(config) = mend() else {
        return Err(fault);
    };
    warn!("the lists start as they last ran, and not as their files have them:\n{fault:#}");
    Ok(config)
}

/// For a start that takes the files as they are, and for `twinpath detach`.
pub(crate) fn forget(store: &Store) {
    if store.has(WATCHED) {
        store.journal(WATCHED, None).clear();
    }
}
