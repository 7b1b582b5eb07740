//! Undoes a start or a reload that nobody confirms.

use anyhow::{Result, bail};
use tracing::{error, info, warn};
use twinpath_core::config::Placement;
use twinpath_core::control::{Ssh, labelled};
use twinpath_datapath::kernel::FrontKind;

use super::Instance;
use super::chains::ChainFallback;
use crate::confirmed_commit::{self, Generation};

impl Instance {
    /// What it takes to put the present configuration to work again, without its files.
    pub(super) fn generation(&self) -> Generation {
        Generation {
            config: self.config.clone(),
            functions: self.functions.clone(),
            placements: self.ports.iter().map(|it| it.placement).collect(),
        }
    }

    /// While a configuration waits, the chain of the port `at` gives way to the one that it had
    /// before, should the process not be there to roll back.
    pub(super) fn chain_fallback(&self, at: usize) -> Result<Option<ChainFallback>> {
        let commit = &self.confirmed_commit;
        let Some(pending) = commit.pending().filter(|_| !commit.rolling_back) else {
            return Ok(None);
        };
        Ok(Some(ChainFallback {
            deadline: commit.deadline(&self.dataplane)?.clone(),
            functions: (pending.previous.as_ref())
                .and_then(|it| Some(it.functions.chain(&self.interface_before(at)?.chain))),
        }))
    }

    /// For the end of the start, of a reload and of a confirmed commit. Gives warnings.
    pub(super) fn settle(&mut self) -> Vec<String> {
        self.confirmed_commit.arm(false);
        let is_confirmed = self.confirmed_commit.status().is_none();
        self.each_manager(|it, now| it.settle(now, is_confirmed))
            .concat()
    }

    pub(super) fn locked_out(&mut self, caller: Option<Ssh>) -> Vec<String> {
        self.each_manager(|it, now| it.lockouts(now, caller))
            .concat()
    }

    /// For when the start is complete.
    pub(super) fn settle_start(&mut self) {
        self.confirmed_commit.wind();
        let mut warnings = self.settle();
        warnings.extend(self.locked_out(Ssh::of_caller()));
        warnings.extend(self.confirmed_commit.warnings());
        warnings.iter().for_each(|warning| warn!("{warning}"));
    }

    /// Confirms the configuration that has the packets, and never one that is still being loaded.
    pub(super) fn confirm(&mut self) -> Result<Vec<String>> {
        self.confirmed_commit.confirm(self.reloads.will_wait())?;
        info!("the configuration is confirmed");
        self.confirmed_commit.arm(self.background.is_busy);
        if let Err(cause) = self.swap_fronts(FrontKind::Fallback, |_, _| Ok(None)) {
            error!("cannot tell XDP that the configuration is confirmed: {cause:#}");
        }
        let mut warnings = Vec::new();
        match self.background.is_busy {
            true => self.background.has_confirmed = true,
            false => warnings = self.follow_confirm(),
        }
        warnings.extend(self.confirmed_commit.warnings());
        Ok(labelled(warnings))
    }

    /// Lets go of what a rollback would have needed. Gives warnings.
    pub(super) fn follow_confirm(&mut self) -> Vec<String> {
        let warnings = self.settle();
        self.release_removed();
        warnings
    }

    /// Rolls back if the time is up, or if the process is `stopping`. True if there is nothing to
    /// roll back to, and the instance must [`Self::abandon`] its interfaces.
    pub(super) fn must_abandon(&mut self, stopping: bool) -> bool {
        let commit = &self.confirmed_commit;
        let Some(pending) = commit.pending().filter(|_| stopping || commit.is_due()) else {
            return false;
        };
        let Some(previous) = pending.previous.clone() else {
            return true;
        };
        warn!(
            "the reload was not confirmed; the files stay as they are, for the next reload to read"
        );
        self.confirmed_commit.arm(true);
        self.confirmed_commit.rolling_back = true;
        let applied = self.apply_generation(previous, Default::default(), "rolled back");
        self.confirmed_commit.rolling_back = false;
        if let Err(cause) = applied {
            error!("the rollback has failed: {cause:#}");
            error!("the chains from before run in XDP, until a rollback succeeds");
            self.confirmed_commit.retry_later();
            if let Err(cause) = self.place(&vec![Placement::Kernel; self.ports.len()]) {
                error!("the workers still have the chains that were not confirmed: {cause:#}");
            }
        } else if stopping {
            // The next process may well read the same files.
            self.confirmed_commit.pass_on();
        } else {
            self.confirmed_commit.replace(None);
        }
        self.settle();
        false
    }

    /// Ends an instance whose start was not confirmed, and leaves nothing attached.
    pub(super) fn abandon(self, stopping: bool) -> Result<()> {
        let pending = self.confirmed_commit.pending();
        let inherited = pending.is_some_and(|it| it.inherited);
        let store = self.store.clone();
        self.detach();
        if !(stopping && inherited) {
            confirmed_commit::forget(&store);
        }
        let text = "the configuration was not confirmed, so the instance has detached";
        // A supervisor would answer a failure with the same configuration, and no time limit.
        if stopping || inherited {
            warn!("{text}");
            return Ok(());
        }
        bail!("{text}\nhelp: give `twinpath confirm` within the time of `--confirm`")
    }
}
