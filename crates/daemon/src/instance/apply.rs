//! Puts a changed configuration to work, whole or not at all.
//!
//! A start, a take-over, a reload, a rollback, and a change of backends or addresses all take three
//! steps:
//!
//! 1. `build` compiles and `prepare` loads, in the background. No packet meets what they make.
//! 2. `commit` swaps the programs. On an error it swaps them back.
//! 3. `reconcile` brings the rest along. The change holds by then, so what fails is tried again.

use std::ptr;
use std::sync::Arc;

use anyhow::Result;
use tracing::{error, info};
use twinpath_core::addresses::Resolved;
use twinpath_core::config::{Config, HostFilterMode, Interface, Placement};
use twinpath_core::control::labelled;
use twinpath_core::function::Functions;
use twinpath_core::manager::Next;
use twinpath_datapath::{kernel, user};
use twinpath_linux::process::release_memory;

use super::Instance;
use super::managers::{self, running};
use super::outbound::Plans;
use super::reload::Step;
use crate::confirmed_commit::Generation;
use crate::failpoint;
use crate::ports::Port;

/// The functions that a change does not build.
#[derive(Default)]
pub(super) struct Kept {
    /// For the sections that its configuration leaves out.
    earlier: Functions,
    /// Running ones, which the change does not concern.
    stay: Functions,
}

/// A configuration that has compiled.
pub(super) struct Built {
    /// With only its rebuilt sections.
    pub config: Config,
    pub functions: Functions,
    addresses: Resolved,
    warnings: Vec<String>,
}

/// One that is loaded too, and that no packet has met yet.
pub(super) struct Prepared {
    pub built: Built,
    /// By port, as are the next two.
    placements: Vec<Placement>,
    chains: Vec<Option<kernel::Chain>>,
    user_chains: Arc<[user::Chain]>,
    pub hooks: Plans,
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
        stay: Functions,
        done: &str,
    ) -> Result<Vec<String>> {
        (ran.config.interfaces).resize(self.ports.len(), Interface::vacant());
        let earlier = ran.functions;
        self.apply(ran.config, Kept { earlier, stay }, true, done)
    }

    /// Returns once no packet meets the old configuration, with the warnings for the caller. After
    /// an error the old one runs on.
    pub(super) fn apply(
        &mut self,
        config: Config,
        kept: Kept,
        has_run: bool,
        done: &str,
    ) -> Result<Vec<String>> {
        let before = self.config.interfaces.clone();
        let prepared = (self.stage_interfaces(&config, has_run))
            .and_then(|()| {
                self.reloads.enter(Step::Compiling(before.clone()));
                self.build(config, kept)
            })
            .and_then(|built| self.prepare(built));
        self.reloads.enter(Step::Changing);
        let result = match prepared.and_then(|it| self.commit(it)) {
            Ok(warnings) => {
                self.review_tags();
                let own = self.unsettled_if(true, |it| it.reconcile_commit(Some(done)));
                self.commit_interfaces(&before);
                Ok(labelled([own, warnings, self.missing_chains()].concat()))
            }
            Err(cause) => {
                if !self.reloads.is_overtaken() {
                    self.withdraw(before);
                }
                Err(cause)
            }
        };
        self.pin_state();
        release_memory();
        result
    }

    /// Undoes what a change has done before its commit. The interfaces were as `before`.
    pub(super) fn withdraw(&mut self, before: Vec<Interface>) {
        self.withdraw_interfaces(before);
        (self.each_manager(|it, now| it.withdraw(now)).into_iter()).for_each(log);
    }

    pub(super) fn build(&mut self, whole: Config, kept: Kept) -> Result<Built> {
        let config = whole.rebuilt();
        let (stay, kept) = ((kept.stay, &self.addresses), &kept.earlier);
        let (next, addresses) =
            managers::prepare(&mut self.managers, &running!(self), whole, stay)?;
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
        Ok(Built {
            config,
            functions,
            addresses,
            warnings,
        })
    }

    /// Each interface of `built` must have its port.
    pub(super) fn prepare(&mut self, built: Built) -> Result<Prepared> {
        let (config, functions) = (&built.config, &built.functions);
        super::steering::check_queues(&self.ports, &config.interfaces)?;
        let hooks = self.plan_outbound(config, functions, &self.functions)?;
        let hooks = self.in_background(|| {
            let hooks = hooks.load()?;
            failpoint::pass("load").map(|()| hooks)
        })?;
        let chains = self.load_new_chains(config, functions)?;

        // From here on no ban or health result comes in, which the new functions would miss.
        self.confirmed_commit.arm(true);
        let now = running!(self);
        (self.managers.iter_mut()).try_for_each(|it| it.arm(&now, functions))?;
        self.pin_state_with(config, functions)?;
        let placements = self.placements_under(config);
        self.prepare_placements(&placements)?;
        // No packet may meet the old firewall in XDP, and the rest of the new chain in a worker.
        self.set_skips(&vec![false; self.ports.len()])?;
        let user_chains = self.user_chains(config, functions)?;
        self.expect_handovers(functions, &user_chains)?;
        failpoint::pass("prepare")?;
        Ok(Prepared {
            built,
            placements,
            chains,
            user_chains,
            hooks,
        })
    }

    /// Gives warnings. A predecessor's programs cannot be put back: if a take-over fails here,
    /// each interface has its old chain or its new one.
    pub(super) fn commit(&mut self, mut new: Prepared) -> Result<Vec<String>> {
        let (built, undoes) = (new.built, !self.dataplane.is_adopting());
        let (old, settings) = (&self.config.dataplane, &built.config.dataplane);
        // At a start, the routes have been loaded for these tunnels.
        let tunnels = [&built.functions, &self.functions].map(|it| it.tunnels().map(ptr::from_ref));
        let mut needs_routes = (tunnels[0] != tunnels[1] && self.following.started)
            || !self.routing.suits(&built.functions)
            || (old.host_filters, old.policy_rules)
                != (settings.host_filters, settings.policy_rules);
        if built.config.interfaces != self.config.interfaces {
            self.conntrack_fixup
                .widen(settings.host_filters == HostFilterMode::Ignore);
        }

        // A new backend's first reply must find the hook there.
        let unhooked = self.postrouting.refused();
        let hooked = (self.attach_outbound(new.hooks)).and_then(|()| failpoint::pass("hooks"));
        needs_routes |= unhooked != self.postrouting.refused();
        let swap = &mut || super::chains::swap(&mut self.ports, &mut new.chains, undoes);
        let swapped = hooked.and_then(|()| self.managers.swap(swap));
        log(kernel::wait_for_programs().map_err(Into::into));
        if swapped.is_err() && undoes {
            log(self.restore_outbound());
        }
        let warnings = swapped?;

        if let Some(workers) = &self.workers {
            // What the old chains have handed over is finished by them.
            if self.functions.any_in_rust() {
                workers.settle();
            }
            workers.set_chains(new.user_chains);
        }
        self.behind.routes |= needs_routes;
        self.routing.policy_rules = built.config.dataplane.policy_rules;
        (self.functions, self.config) = (built.functions, built.config);
        for (port, placement) in self.ports.iter_mut().zip(new.placements) {
            port.placement = placement;
        }
        self.addresses = built.addresses;
        self.confirmed_commit.commit();
        Ok([warnings, built.warnings].concat())
    }

    /// For right after a commit. Gives warnings. `done` is for the log, unless the tables are new.
    pub(super) fn reconcile_commit(&mut self, done: Option<&str>) -> Vec<String> {
        self.each_manager(|it, now| it.committed(now));
        self.auto.follow(&self.functions);
        self.classify();
        self.probe_steering();
        self.reconcile_config();
        self.follow_host_filters();
        let lost = done.map(|it| self.tidy_tables(it)).unwrap_or_default();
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
        if let Some(previous) = self.confirmed_commit.rolling_back_to() {
            let mut placements = previous.placements.clone();
            placements.resize(self.ports.len(), Placement::Kernel);
            return placements;
        }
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
