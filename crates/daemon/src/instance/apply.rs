//! Puts a changed configuration to work, whole or not at all.
//!
//! A reload, a rollback, and a change of backends or addresses all take three steps:
//!
//! 1. `prepare` compiles and loads, in the background. No packet meets what it makes.
//! 2. `commit` swaps the programs. On an error it swaps them back.
//! 3. `reconcile` brings the rest along. The change holds by then, so what fails is tried again.

use std::sync::Arc;

use anyhow::Result;
use tracing::{error, info};
use twinpath_core::addresses::Resolved;
use twinpath_core::config::{Config, Interface, Placement};
use twinpath_core::control::labelled;
use twinpath_core::function::Functions;
use twinpath_core::manager::Next;
use twinpath_datapath::{kernel, user};
use twinpath_linux::process::release_memory;

use super::Instance;
use super::managers::{self, running};
use super::outbound::Plans;
use crate::confirmed_commit::Generation;
use crate::failpoint;
use crate::ports::Port;

/// A configuration that no packet has met yet.
struct Prepared {
    /// With only its rebuilt sections.
    config: Config,
    functions: Functions,
    addresses: Resolved,
    /// By port, as are the next two.
    placements: Vec<Placement>,
    chains: Vec<kernel::Chain>,
    user_chains: Arc<[user::Chain]>,
    hooks: Plans,
    warnings: Vec<String>,
}

/// What is yet to follow the configuration that was last committed.
#[derive(Default)]
pub(super) struct Behind {
    /// The egress stage goes by its settings.
    routes: bool,
    /// Why the last attempt failed.
    pub failure: Option<String>,
}

impl Instance {
    /// For a configuration that has run. `done` is for the log.
    pub(super) fn apply_generation(
        &mut self,
        mut ran: Generation,
        done: &str,
    ) -> Result<Vec<String>> {
        let ports = self.ports.len();
        (ran.config.interfaces).resize(ports, Interface::vacant());
        ran.placements.resize(ports, Placement::Kernel);
        self.apply(ran.config, &ran.functions, Some(ran.placements), done)
    }

    /// Returns once no packet meets the old configuration, with the warnings for the caller. After
    /// an error the old one runs on.
    ///
    /// The functions that `config` leaves out are those of `kept`. `placements` overrule its own.
    pub(super) fn apply(
        &mut self,
        config: Config,
        kept: &Functions,
        placements: Option<Vec<Placement>>,
        done: &str,
    ) -> Result<Vec<String>> {
        let before = self.config.interfaces.clone();
        let prepared = self.prepare(config, kept, placements);
        let result = match prepared.and_then(|it| self.commit(it)) {
            Ok(warnings) => {
                let own = self.unsettled_if(true, |it| it.reconcile_commit(done));
                self.commit_interfaces(&before);
                Ok(labelled([own, warnings, self.missing_chains()].concat()))
            }
            Err(cause) => {
                self.withdraw(before);
                (self.each_manager(|it, now| it.withdraw(now)).into_iter()).for_each(log);
                Err(cause)
            }
        };
        self.pin_state();
        release_memory();
        result
    }

    fn prepare(
        &mut self,
        whole: Config,
        kept: &Functions,
        placements: Option<Vec<Placement>>,
    ) -> Result<Prepared> {
        let config = whole.rebuilt();
        self.stage_interfaces(&config, placements.is_some())?;
        super::steering::check_queues(&self.ports, &config.interfaces)?;
        let (next, addresses) = managers::prepare(&mut self.managers, &running!(self), whole)?;
        let Next {
            config: fitted,
            built,
            warnings,
        } = next;

        self.confirmed_commit.arm(true);
        let (dataplane, old) = (self.dataplane.clone(), self.functions.or(kept));
        let functions = self.in_background(move || {
            failpoint::pass("compile")?;
            Ok(fitted.compile(&dataplane, &old, built)?.or(kept))
        })?;
        let chains = self.plan_chains(&config, &functions)?;
        let hooks = self.plan_outbound(Some((&config, &functions)))?;
        let (chains, hooks) = self.in_background(|| {
            let loaded = (super::chains::load(chains)?, hooks.load()?);
            failpoint::pass("load").map(|()| loaded)
        })?;

        // From here on no ban or health result comes in, which the new functions would miss.
        self.confirmed_commit.arm(true);
        let now = running!(self);
        (self.managers.iter_mut()).try_for_each(|it| it.arm(&now, &functions))?;
        self.pin_state_with(&config, &functions)?;
        let placements = placements.unwrap_or_else(|| self.placements_under(&config));
        self.prepare_placements(&placements)?;
        // No packet may meet the old firewall in XDP, and the rest of the new chain in a worker.
        self.set_skips(&vec![false; self.ports.len()])?;
        let user_chains = self.user_chains(&config, &functions)?;
        self.expect_handovers(&functions, &user_chains)?;
        failpoint::pass("prepare")?;
        Ok(Prepared {
            config,
            functions,
            addresses,
            placements,
            chains,
            user_chains,
            hooks,
            warnings,
        })
    }

    /// Gives warnings.
    fn commit(&mut self, mut new: Prepared) -> Result<Vec<String>> {
        // A new backend's first reply must find the hook there.
        let hooked = (self.attach_outbound(new.hooks)).and_then(|()| failpoint::pass("hooks"));
        let swap = &mut || super::chains::swap(&mut self.ports, &mut new.chains);
        let swapped = hooked.and_then(|()| self.managers.swap(swap));
        log(kernel::wait_for_programs().map_err(Into::into));
        let warnings = swapped.inspect_err(|_| log(self.restore_outbound()))?;

        if let Some(workers) = &self.workers {
            // What the old chains have handed over is finished by them.
            if self.functions.any_in_rust() {
                workers.settle();
            }
            workers.set_chains(new.user_chains);
        }
        let (old, settings) = (&self.config.dataplane, &new.config.dataplane);
        self.behind.routes |= new.functions.tunnels().is_some()
            || (old.host_filters, old.policy_rules)
                != (settings.host_filters, settings.policy_rules);
        self.routing.policy_rules = settings.policy_rules;
        (self.functions, self.config) = (new.functions, new.config);
        for (port, placement) in self.ports.iter_mut().zip(new.placements) {
            port.placement = placement;
        }
        self.addresses = new.addresses;
        Ok([warnings, new.warnings].concat())
    }

    /// For right after a commit. Gives warnings.
    fn reconcile_commit(&mut self, done: &str) -> Vec<String> {
        self.each_manager(|it, now| it.committed(now));
        self.auto.follow(&self.functions);
        self.classify();
        self.probe_steering();
        self.review_tags();
        self.reconcile_config();
        let lost = self.tidy_tables(done);
        let mut warnings = Vec::from_iter(self.behind.failure.clone());
        warnings.extend(self.set_up_host());
        warnings.extend(lost);
        warnings
    }

    /// For once a second.
    pub(super) fn retry_config(&mut self) {
        if self.behind.failure.is_some() {
            self.reconcile_config();
            if self.behind.failure.is_none() {
                info!("all of the instance follows the configuration now");
            }
        }
    }

    /// The steps that can fail. None waits for another's success.
    fn reconcile_config(&mut self) {
        type Step = (&'static str, fn(&mut Instance) -> Result<()>);
        let steps: [Step; 4] = [
            ("fragments", Self::follow_fragments),
            ("placement", Self::reconcile),
            ("slow-path", |it| {
                it.each_manager(|it, now| it.reconcile(now))
                    .into_iter()
                    .collect()
            }),
            ("routes", |it| match it.behind.routes {
                true => it.rebuild_routes().map(|()| it.behind.routes = false),
                false => Ok(()),
            }),
        ];
        let failures = steps.map(|(name, step)| {
            let cause = failpoint::pass(name).and_then(|()| step(self)).err()?;
            Some(format!("{cause:#}"))
        });
        self.behind.failure = failures.into_iter().flatten().next().map(|cause| {
            format!(
                "the new chains run, but a step after them has failed, and is tried again: {cause}"
            )
        });
    }

    /// A placement that was set by command holds until the file's changes.
    fn placements_under(&self, config: &Config) -> Vec<Placement> {
        let files = self.config.interfaces.iter().zip(&config.interfaces);
        let choose = |(port, (old, new)): (&Port, (&Interface, &Interface))| {
            if old.placement == new.placement {
                port.placement
            } else {
                new.placement
            }
        };
        self.ports.iter().zip(files).map(choose).collect()
    }
}

/// For an error that changes nothing of the outcome.
fn log(result: Result<()>) {
    if let Err(cause) = result {
        error!("{cause:#}");
    }
}
