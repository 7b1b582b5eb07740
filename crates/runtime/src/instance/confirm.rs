//! Undoes a start or a reload that nobody confirms.

use anyhow::{Result, bail, ensure};
use tracing::{error, info, warn};
use twinpath_datapath::PortOptions;
use twinpath_datapath::kernel::Chain;

use super::Instance;
use super::changes::labelled;
use crate::changes::Ssh;
use crate::changes::probation::{self, Fallback};
use crate::config::Placement;

impl Instance {
    /// What it takes to put the present configuration to work again, without its files.
    pub(super) fn running(&self) -> Fallback {
        let mut config = self.config.clone();
        config.functions = self.changes.recipe.0.clone();
        Fallback {
            config,
            functions: self.functions.clone(),
            placements: self.ports.iter().map(|it| it.placement).collect(),
        }
    }

    /// While a configuration waits, has the `chain` of the port `at` give way to the one that
    /// it had before, should the process not be there to roll back.
    pub(super) fn add_fallback(
        &self,
        chain: &mut Chain,
        at: usize,
        options: PortOptions,
    ) -> Result<()> {
        let (probation, dataplane) = (&self.changes.probation, &self.dataplane);
        let Some(pending) = probation.pending().filter(|_| !probation.rolling_back) else {
            return Ok(());
        };
        let functions = (pending.fallback.as_ref())
            .and_then(|it| Some(it.functions.chain(&self.interface_before(at)?.chain)));
        let (maps, egress) = (&self.ports[at].maps, &self.routing.kernel);
        let previous = functions.map(|it| Chain::load(dataplane, maps, options, &it, egress));
        Ok(chain.fall_back(
            dataplane,
            probation.deadline(dataplane)?,
            previous.transpose()?,
        )?)
    }

    /// For when a wait has begun or ended without a reload.
    fn renew_fallbacks(&mut self) {
        if let Err(cause) = self.renew_chains() {
            error!("cannot tell XDP whether a configuration waits: {cause:#}");
        }
    }

    /// For when the start is complete.
    pub(super) fn settle_start(&mut self) {
        if self.changes.probation.pending().is_some() {
            self.renew_fallbacks();
        }
        self.changes.probation.wind();
        let mut warnings = self.changes.settle(&self.functions);
        warnings.extend(self.locked_out(Ssh::of_caller()));
        warnings.extend(self.changes.probation.warnings());
        warnings.iter().for_each(|warning| warn!("{warning}"));
    }

    /// A reload for a caller, who may have so many seconds to confirm it. One that waits for that
    /// already is not confirmed by it.
    pub(super) fn reload_for(
        &mut self,
        ssh: Option<Ssh>,
        confirm: Option<u32>,
    ) -> Result<Vec<String>> {
        let (generation, running) = (self.changes.generation, self.running());
        let begun = confirm.map(|seconds| self.changes.probation.begin(seconds, running));
        let earlier = begun.transpose()?;
        self.changes.arm(true);
        let reloaded = self.reload();
        match earlier {
            Some(earlier) if self.changes.generation == generation => {
                self.changes.probation.replace(earlier);
            }
            Some(_) => self.changes.probation.wind(),
            None => {}
        }
        self.changes.reloads_failed += u64::from(reloaded.is_err());
        let mut warnings = self.changes.settle(&self.functions);
        let failed = |cause: &_| warn!("the reload failed, and changed nothing:\n{cause:#}");
        let mut all = reloaded.inspect_err(failed)?;
        warnings.extend(self.locked_out(ssh));
        warnings.extend(self.changes.probation.warnings());
        all.extend(labelled(warnings));
        all.iter().for_each(|warning| warn!("{warning}"));
        Ok(all)
    }

    /// A reload that nobody has asked for, and that a failed download may have caused.
    pub(super) fn reload_watched(&mut self) {
        let running = self.config.sources.clone();
        // It has logged its failure.
        let _ = running.guarding(|| self.reload_for(None, None));
    }

    pub(super) fn confirm(&mut self) -> Result<Vec<String>> {
        ensure!(
            self.changes.probation.replace(None).is_some(),
            "nothing waits to be confirmed\n\
             help: if something did, it has been confirmed or rolled back, as the log says"
        );
        info!("the configuration is confirmed");
        let mut warnings = self.changes.settle(&self.functions);
        self.renew_fallbacks();
        self.release_removed();
        warnings.extend(self.changes.probation.warnings());
        Ok(labelled(warnings))
    }

    /// Rolls back if the time is up, or if the process is `stopping`. True if there is nothing to
    /// roll back to, and the instance must [`Self::abandon`] its interfaces.
    pub(super) fn must_abandon(&mut self, stopping: bool) -> bool {
        let probation = &self.changes.probation;
        let Some(pending) = probation
            .pending()
            .filter(|_| stopping || probation.is_due())
        else {
            return false;
        };
        let Some(fallback) = pending.fallback.clone() else {
            return true;
        };
        warn!("the reload was not confirmed; the files stay as they are, for the next one to read");
        self.changes.arm(true);
        let generation = self.changes.generation;
        self.changes.probation.rolling_back = true;
        if let Err(cause) = self.apply_again(fallback, "rolled back") {
            error!("the rollback has failed: {cause:#}");
        }
        self.changes.probation.rolling_back = false;
        if self.changes.generation == generation {
            error!("the chains from before run in XDP, until a rollback succeeds");
            self.changes.probation.retry_later();
            if let Err(cause) = self.place(&vec![Placement::Kernel; self.ports.len()]) {
                error!("the workers still have the chains that were not confirmed: {cause:#}");
            }
        } else if stopping {
            // The next process may well read the same files.
            self.changes.probation.pass_on();
        } else {
            self.changes.probation.replace(None);
        }
        self.changes.settle(&self.functions);
        false
    }

    /// Ends an instance whose start was not confirmed, and leaves nothing attached.
    pub(super) fn abandon(self, stopping: bool) -> Result<()> {
        let pending = self.changes.probation.pending();
        let inherited = pending.is_some_and(|it| it.inherited);
        let store = self.store.clone();
        self.detach();
        if !(stopping && inherited) {
            probation::forget(&store);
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
