//! Reads the configuration's files again, when that is asked for or they have changed.
//!
//! A reload does not wait for one that is still reading or compiling. Once it has read the files it
//! takes that one's place, and the work of that one is thrown away when it ends.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use tracing::warn;
use twinpath_core::config::{Errors, Inputs, Interface};
use twinpath_core::control::{Ssh, labelled};
use twinpath_core::loading::{self, Loaded};

use super::Instance;
use super::apply::Kept;
use crate::confirmed_commit::MAX_CONFIRM_SECONDS;

/// Each may hold a whole rule set, so more wait their turn.
const MAX_UNDER_WAY: usize = 3;

/// Reads the files, in the background.
trait Load: FnOnce(&Path) -> Result<Loaded, Errors> + Send {}

impl<F: FnOnce(&Path) -> Result<Loaded, Errors> + Send> Load for F {}

/// How far a reload has come.
pub(super) enum Step {
    Reading,
    /// Or loading. The interfaces were like this before it.
    Compiling(Vec<Interface>),
    /// Interfaces or programs, which nothing may interrupt.
    Changing,
    /// With why the one that took its place has failed.
    Overtaken(Option<String>),
}

struct Reload {
    step: Step,
    /// The seconds in which it is to be confirmed.
    confirm: Option<u32>,
}

pub(super) struct Reloads {
    /// Each runs within a wait of the one before it.
    under_way: Vec<Reload>,
    pub failed: u64,
}

impl Reloads {
    pub fn new(failed: u64) -> Self {
        let under_way = Vec::new();
        Self { under_way, failed }
    }

    fn step(&self) -> Option<&Step> {
        self.under_way.last().map(|it| &it.step)
    }

    /// It does nothing for a change that is no reload.
    pub fn enter(&mut self, step: Step) {
        if let Some(newest) = self.under_way.last_mut() {
            if !matches!(newest.step, Step::Overtaken(_)) {
                newest.step = step;
            }
        }
    }

    pub fn may_be_overtaken(&self) -> bool {
        self.under_way.len() < MAX_UNDER_WAY && !matches!(self.step(), None | Some(Step::Changing))
    }

    pub fn is_overtaken(&self) -> bool {
        matches!(self.step(), Some(Step::Overtaken(_)))
    }

    /// Whether one of them is to be confirmed.
    pub fn will_wait(&self) -> bool {
        self.under_way.iter().any(|it| it.confirm.is_some())
    }
}

impl Instance {
    /// A reload for a caller, who may have so many seconds to confirm it. One that waits for that
    /// already is not confirmed by it.
    pub(super) fn reload_for(
        &mut self,
        ssh: Option<Ssh>,
        confirm: Option<u32>,
    ) -> Result<Vec<String>> {
        ensure!(
            confirm.is_none_or(|it| (1..=MAX_CONFIRM_SECONDS).contains(&it)),
            "the time to confirm is from 1 to {MAX_CONFIRM_SECONDS} seconds"
        );
        self.reload_by(|path: &Path| loading::load(path), ssh, confirm)
    }

    fn reload_by(
        &mut self,
        load: impl Load,
        ssh: Option<Ssh>,
        confirm: Option<u32>,
    ) -> Result<Vec<String>> {
        let is_alone = self.reloads.under_way.is_empty();
        let _reloading = is_alone.then(crate::systemd::Reloading::announce);
        let step = Step::Reading;
        self.reloads.under_way.push(Reload { step, confirm });
        self.confirmed_commit.arm(true);
        let reloaded = self.read(load).and_then(|it| self.put_to_work(it));
        let Reload { step, .. } = self.reloads.under_way.pop().expect("it is the newest");
        let reloaded = match step {
            Step::Overtaken(None) => Ok(labelled(vec![
                "a later reload has replaced an earlier one; the files that the later one read are running"
                    .into(),
            ])),
            Step::Overtaken(Some(cause)) => Err(anyhow!(
                "a later reload has replaced an earlier one, and then failed:\n{cause}"
            )),
            _ => reloaded,
        };
        self.reloads.failed += u64::from(reloaded.is_err());
        // Unless one that it has not overtaken goes on.
        let mut warnings = match is_alone || self.reloads.is_overtaken() {
            true => self.settle(),
            false => Vec::new(),
        };
        let failed = |cause: &_| warn!("the reload failed, and changed nothing:\n{cause:#}");
        let mut all = reloaded.inspect_err(failed)?;
        warnings.extend(self.locked_out(ssh));
        warnings.extend(self.confirmed_commit.warnings());
        all.extend(labelled(warnings));
        (all.iter()).for_each(|it| warn!("{}", it.trim_start_matches("warning: ")));
        Ok(all)
    }

    fn read(&mut self, load: impl Load) -> Result<Loaded> {
        let path = self.path.clone();
        let loaded = self.in_background(|| Ok(load(&path)?))?;
        let changed = self.config.needs_restart(&loaded.config);
        if !changed.is_empty() {
            bail!(
                "nothing was reloaded, as a change to these needs a restart: {}\n\
                 help: restart the instance, or undo that change and reload the rest",
                changed.join(", ")
            );
        }
        Ok(loaded)
    }

    /// As [`Self::apply`], in the place of the reloads before it.
    fn put_to_work(&mut self, loaded: Loaded) -> Result<Vec<String>> {
        self.reloads.enter(Step::Changing);
        let (own, earlier) = (self.reloads.under_way.split_last_mut()).expect("it is under way");
        let (mut overtaken, mut staged) = (Vec::new(), None);
        for (at, it) in earlier.iter_mut().enumerate().rev() {
            // Their callers may be locked out by these files just as well.
            own.confirm = own.confirm.or(it.confirm.take());
            match &mut it.step {
                Step::Overtaken(_) => continue,
                Step::Compiling(before) => staged = Some(std::mem::take(before)),
                _ => {}
            }
            it.step = Step::Overtaken(None);
            overtaken.push(at);
        }
        let confirm = own.confirm;
        if let Some(before) = staged {
            self.withdraw(before);
            self.confirmed_commit.withdraw();
        }

        let mut config = loaded.config;
        let applied = self.number_interfaces(&mut config).and_then(|()| {
            if let Some(seconds) = confirm {
                self.confirmed_commit.begin(seconds, self.generation());
            }
            self.apply(config, Kept::default(), false, "reloaded")
        });
        let failure = match self.reloads.step() {
            Some(Step::Overtaken(failure)) => failure.clone(),
            _ => {
                match applied {
                    Ok(_) if confirm.is_some() => self.confirmed_commit.wind(),
                    Ok(_) => {}
                    Err(_) => self.confirmed_commit.withdraw(),
                }
                applied.as_ref().err().map(|cause| format!("{cause:#}"))
            }
        };
        for at in overtaken {
            self.reloads.under_way[at].step = Step::Overtaken(failure.clone());
        }
        let warnings = loaded.warnings.iter().map(ToString::to_string);
        Ok(warnings.chain(applied?).collect())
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
