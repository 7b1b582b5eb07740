//! An instance's part in outliving its process: what it pins, how it takes over, how it ends.

use anyhow::{Result, ensure};
use tracing::{info, warn};
use twinpath_core::config::{Config, OnStop, Placement};
use twinpath_core::function::Functions;
use twinpath_core::kind::kinds;
use twinpath_core::status::Pinned;
use twinpath_datapath::pins::Pins;
use twinpath_datapath::{PinnedState, now_ns, seconds};

use super::Instance;
use super::apply::Prepared;
use crate::ports::Port;

/// The functions that run on what Linux sends.
const OUTBOUND: &str = "outbound";

#[derive(Default)]
pub(super) struct Life {
    /// It began with a predecessor's pins.
    pub adopted: bool,
    /// Its programs are to stay when it is dropped, as after an error or a panic.
    stays: bool,
    /// Why the state could not be pinned last time, so that this is logged once.
    failure: Option<String>,
}

impl Instance {
    /// With the tables of `next` too, which is about to get packets.
    fn pinned_state(&self, next: Option<&Functions>) -> PinnedState {
        let mut pinned = PinnedState::default();
        self.dataplane.pin_into(&mut pinned);
        ([&self.functions].into_iter().chain(next)).for_each(|it| it.pin_into(&mut pinned));
        let latest = next.unwrap_or(&self.functions);
        (self.managers.iter()).for_each(|it| it.pin(latest, &mut pinned));
        let outbound: Vec<_> = self.hooks.iter().flat_map(|hook| hook.names()).collect();
        pinned.put_note(OUTBOUND, &outbound);
        self.pin_interfaces(&mut pinned);
        pinned
    }

    /// For before `next` gets packets. A predecessor's pins stay as they are until the take-over.
    pub(super) fn pin_state_with(&self, config: &Config, next: &Functions) -> Result<()> {
        let Some(pins) = self.dataplane.pins() else {
            ensure!(
                config.dataplane.on_stop != OnStop::Keep,
                "`on_stop = \"keep\"` needs pins, and this instance began without\n\
                 help: its log says why; mend that, and restart it"
            );
            return Ok(());
        };
        if !pins.is_adopting() {
            pins.publish(&self.pinned_state(Some(next)))?;
        }
        Ok(())
    }

    /// Brings what a successor would find up to date. For after a change, and once a second.
    pub(super) fn pin_state(&mut self) {
        let published = self
            .dataplane
            .pins()
            .map(|it| it.publish(&self.pinned_state(None)));
        let failure = published.and_then(Result::err).map(|it| it.to_string());
        if let Some(cause) = failure.as_ref().filter(|_| failure != self.life.failure) {
            warn!("a successor would find the pins out of date: {cause}");
        }
        self.life.failure = failure;
    }

    /// Whether the predecessor ran `function` on what Linux sends.
    pub(super) fn inherits_outbound(&self, function: &String) -> bool {
        let names = self.dataplane.restored().note::<Vec<String>>(OUTBOUND);
        names.is_some_and(|names| names.contains(function))
    }

    /// The commit of a start, which puts this process's programs in the place of any predecessor's,
    /// each between two packets. Gives warnings.
    pub(super) fn take_over(&mut self, prepared: Prepared) -> Result<Vec<String>> {
        let warnings = match self.dataplane.pins().filter(|it| it.is_adopting()).cloned() {
            Some(pins) => self.adopt(&pins, prepared)?,
            None => self.commit(prepared)?,
        };
        self.life.stays = true;
        self.clear_stale_postrouting()?;
        self.undo_log.end_loosening();
        if self.dataplane.pins().is_some() {
            twinpath_core::pinned::mark_state_dir(&self.config)
                .unwrap_or_else(|cause| warn!("{cause:#}"));
        }
        self.pin_state();
        Ok(warnings)
    }

    fn adopt(&mut self, pins: &Pins, prepared: Prepared) -> Result<Vec<String>> {
        let mut pinned = self.pinned_state(Some(&prepared.built.functions));
        pinned.put_note(OUTBOUND, &Vec::from_iter(prepared.hooks.names()));
        self.catch_up(&pinned);
        let mut warnings = Vec::new();
        let swap = || {
            pins.publish(&pinned)?;
            warnings = self.commit(prepared)?;
            self.lowers.ports.iter().try_for_each(Port::take_over)
        };
        pins.take_over(swap, twinpath_datapath::kernel::remove_links)?;
        (self.life.stays, self.life.adopted) = (true, true);
        for (table, lost) in self.catch_up(&pinned) {
            warn!("{table} is smaller now, and had no room for {lost} of its records");
        }
        self.clear_stale_hooks()?;
        self.dataplane_mut().end_adoption();
        Ok(warnings)
    }

    /// Copies the sessions into those tables of `pinned` whose size has changed. Gives the tables
    /// that lacked room, each with the number of records.
    fn catch_up<'a>(&self, pinned: &'a PinnedState) -> Vec<(&'a String, usize)> {
        let now = seconds(now_ns());
        let each = pinned.tables().filter_map(|(name, new)| {
            let old = self.dataplane.restored().table(name)?;
            let resized = new.holds_sessions() && old.capacity() != new.capacity();
            resized.then(|| (name, new.catch_up_with(old, now)))
        });
        each.filter(|(_, lost)| *lost > 0).collect()
    }

    pub(super) fn pinned(&self) -> Option<Pinned> {
        let folder = self.dataplane.pins()?.folder();
        let folder = std::path::absolute(folder).unwrap_or(folder.into());
        Some(Pinned {
            path: folder.display().to_string(),
            adopted: self.life.adopted,
        })
    }

    /// Ends it, and leaves nothing on the host.
    pub(super) fn detach(mut self) {
        self.life.stays = false;
        if self.dataplane.pins().is_some() {
            self.managers.iter_mut().for_each(|it| it.detach());
            kinds().for_each(|it| it.forget(&self.store));
        }
    }

    /// Ends it as `on_stop` says, or in any case as for `keep`.
    pub(super) fn stop(mut self, keep: bool) -> Result<()> {
        let keep = keep || self.config.dataplane.on_stop == OnStop::Keep;
        let Some(Pinned { path, .. }) = self.pinned().filter(|_| keep) else {
            if keep {
                warn!("nothing is pinned, so forwarding ends here");
            }
            self.detach();
            return Ok(());
        };
        self.end_capture()?;
        self.place(&vec![Placement::Kernel; self.ports.len()])?;
        self.pin_state();
        if self.functions.any_in_rust() {
            warn!("packets that reach a function in Rust are dropped until the next start");
        }
        info!("the kernel engine goes on forwarding, pinned in {path}");
        Ok(())
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let Some(pins) = self.dataplane.pins() else {
            return;
        };
        if self.life.stays {
            pins.leave();
            self.guard.stays = true;
        }
        self.undo_log.keep(self.life.stays || pins.is_adopting());
    }
}
