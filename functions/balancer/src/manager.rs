//! The balancers in a running instance.

use std::any::Any;
use std::os::fd::BorrowedFd;

use anyhow::Result;
use tracing::warn;
use twinpath_core::function::{Functions, Section};
use twinpath_core::manager::{Manager, Next, Running};
use twinpath_datapath::PinnedState;
use twinpath_host::Settings;
use twinpath_host::store::Store;

use crate::backends::Backends;
use crate::edits::Edits;
use crate::stand_ins::StandIns;
use crate::tables::{Balancer, SOURCE_PORTS};
use crate::{replies, sources};

pub struct Balancers {
    pub backends: Backends,
    pub edits: Edits,
    /// Those that packets meet, while `edits` is being put to work.
    pub running_edits: Option<Edits>,
    /// The last warnings of replies that would not pass their balancer.
    untranslated: Vec<String>,
    stand_ins: StandIns,
}

impl Balancers {
    pub fn start(store: &Store, instance: &str) -> Result<Self> {
        Ok(Self {
            backends: Backends::start()?,
            edits: Edits::load(store),
            running_edits: None,
            untranslated: Vec::new(),
            stand_ins: StandIns::new(instance),
        })
    }
}

impl Manager for Balancers {
    fn prepare(&mut self, now: &Running, next: &mut Next) -> Result<()> {
        next.warnings.extend(self.edits.apply(&mut next.config));
        sources::settle_ports(&mut next.config, now.host.links)?;
        // A reload leaves the old tables alone, as XDP may have to fall back to them.
        let edited = next.config.functions.of::<crate::Settings>();
        for (name, settings) in edited.filter(|_| self.running_edits.is_some()) {
            let old = now.functions.get(name).downcast::<Balancer>();
            let ports = settings.source_ports.clone().unwrap_or(SOURCE_PORTS);
            let old = old.filter(|it| it.source_ports() == ports);
            if let Some(new) = old.and_then(|it| it.with_backends(&settings.services)) {
                (next.built).insert(name, Box::new(new), settings.claims(), now.functions);
            }
        }
        Ok(())
    }

    fn arm(&mut self, now: &Running, next: &Functions) -> Result<()> {
        self.backends.prepare(now.functions, next);
        if now.dataplane.is_adopting() {
            self.backends.restore(next, now.dataplane.restored());
        }
        Ok(())
    }

    fn swap(&mut self, swap: &mut dyn FnMut() -> Result<()>) -> Result<Vec<String>> {
        let swapped = swap();
        self.backends.swapped(swapped.is_ok());
        swapped.map(|()| Vec::new())
    }

    fn withdraw(&mut self, _: &Running) -> Result<()> {
        self.backends.swapped(false);
        Ok(())
    }

    fn committed(&mut self, now: &Running) {
        self.backends.commit(now.functions);
        (self.backends.fallback).follow(now.previous, &self.edits, now.functions);
    }

    fn reconcile(&mut self, now: &Running) -> Result<()> {
        self.stand_ins.follow(now)
    }

    fn settle(&mut self, now: &Running, is_confirmed: bool) -> Vec<String> {
        (self.backends.fallback).follow(now.previous, &self.edits, now.functions);
        let sections = &now.config.functions;
        let mut warnings = Vec::from_iter(self.edits.reminder(sections));
        // A rollback may need what this configuration has no use for.
        if is_confirmed {
            warnings.extend(self.edits.prune(sections));
        }
        warnings
    }

    fn set_up_host(&mut self, now: &Running, _: &mut Settings) -> Vec<String> {
        self.untranslated = replies::untranslated(now);
        let sources = sources::warnings(now.functions, now.host.links);
        [
            self.untranslated.clone(),
            replies::blocked_probes(now),
            sources,
        ]
        .concat()
    }

    /// It logs only what has not been said.
    fn follow_host(&mut self, now: &Running) {
        let said = std::mem::replace(&mut self.untranslated, replies::untranslated(now));
        let new = self.untranslated.iter().filter(|it| !said.contains(it));
        new.for_each(|warning| warn!("{warning}"));
        (self.stand_ins.follow(now)).unwrap_or_else(|cause| warn!("{cause:#}"));
    }

    fn tick(&mut self, now: &Running) -> Result<bool> {
        self.backends.tick(now.functions);
        self.stand_ins.mend(now.host.links);
        Ok(false)
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.backends.fd())
    }

    fn wake(&mut self, functions: &Functions) {
        self.backends.follow(functions);
    }

    fn pin(&self, functions: &Functions, pinned: &mut PinnedState) {
        self.backends.pin_into(functions, pinned);
    }

    fn snapshot(&self) -> Option<Box<dyn Any + Send>> {
        Some(Box::new(self.backends.backend_states()))
    }
}
