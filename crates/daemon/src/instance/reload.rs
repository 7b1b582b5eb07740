//! Reads the configuration's files again, when that is asked for or they have changed.

use std::path::Path;

use anyhow::{Result, bail};
use twinpath_core::config::{Errors, Inputs};
use twinpath_core::loading;
use twinpath_core::loading::Loaded;

use super::Instance;
use super::apply::Kept;

/// Reads the files, in the background.
pub(super) trait Load: FnOnce(&Path) -> Result<Loaded, Errors> + Send {}

impl<F: FnOnce(&Path) -> Result<Loaded, Errors> + Send> Load for F {}

impl Instance {
    /// As [`Self::apply`], for the configuration that `load` gives.
    pub(super) fn reload(&mut self, load: impl Load) -> Result<Vec<String>> {
        let _reloading = crate::systemd::Reloading::announce();
        let path = self.path.clone();
        let Loaded {
            mut config,
            warnings,
        } = self.in_background(|| Ok(load(&path)?))?;
        let changed = self.config.needs_restart(&config);
        if !changed.is_empty() {
            bail!(
                "nothing was reloaded, as a change to these needs a restart: {}\n\
                 help: restart the instance, or undo that change and reload the rest",
                changed.join(", ")
            );
        }
        self.number_interfaces(&mut config)?;
        let more = self.apply(config, Kept::default(), false, "reloaded")?;
        Ok((warnings.iter().map(ToString::to_string).chain(more)).collect())
    }

    /// A reload that nobody has asked for, and that a failed download may have caused. The files
    /// must be as `expected`. Gives those that it has read.
    pub(super) fn reload_watched(&mut self, expected: &Inputs) -> Inputs {
        let (running, mut read) = (self.config.sources.clone(), Inputs::default());
        let load = |path: &Path| {
            let loaded;
            (loaded, read) = expected.noting(|| running.guarding(|| loading::load(path)));
            loaded
        };
        // It has logged its failure.
        let _ = self.reload_by(load, None, None);
        read
    }
}
