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
use twinpath_datapath::{kernel, now_ns, seconds, user};
use twinpath_linux::process::release_memory;

use super::Instance;
use super::chains::ChainPlan;
use super::changes::labelled;
use super::outbound::Plans;
use crate::backends::sources;
use crate::changes::RecompiledSections;
use crate::changes::confirmed_commit::Generation;
use crate::config::{Config, Interface, Placement};
use crate::functions::Functions;
use crate::ports::Port;
use crate::{failpoint, upf};

/// A configuration that no packet has met yet.
struct Prepared {
    config: Config,
    sections: RecompiledSections,
    functions: Functions,
    upf: Option<upf::Reload>,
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
    pub(super) fn apply_again(&mut self, mut ran: Generation, done: &str) -> Result<Vec<String>> {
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
                let own = self.reconcile_commit(done);
                self.commit_interfaces(&before);
                Ok(labelled([own, warnings, self.missing_chains()].concat()))
            }
            Err(cause) => {
                self.withdraw(before);
                // The host's ports may have been divided for the new NATs already.
                let (links, routes) = (self.routing.links(), self.routing.routes());
                log(self.sharing.start(&self.functions, links, routes));
                Err(cause)
            }
        };
        self.pin_state();
        release_memory();
        result
    }

    fn prepare(
        &mut self,
        mut config: Config,
        kept: &Functions,
        placements: Option<Vec<Placement>>,
    ) -> Result<Prepared> {
        let sections = RecompiledSections::of(&config);
        let warnings = self.changes.backends.apply(&mut config);
        sources::settle_ports(&mut config, self.routing.links())?;
        self.stage_interfaces(&config, placements.is_some())?;
        super::steering::check_queues(&self.ports, &config.interfaces)?;
        let upf = match &self.upf {
            Some(upf) => upf.prepare(&self.dataplane, &config, &self.host_for_upf())?,
            None => None,
        };

        self.changes.arm(true);
        let (dataplane, old) = (self.dataplane.clone(), self.functions.or(kept));
        let in_chains = upf.as_ref().map(upf::Reload::instance);
        let functions = self.in_background(|| {
            failpoint::pass("compile")?;
            Ok(Functions::compile(&dataplane, &mut config, in_chains, &old)?.or(kept))
        })?;
        let chains = self.plan_chains(&config, &functions)?;
        let hooks = self.plan_outbound(Some((&config, &functions)))?;
        let (chains, hooks) = self.in_background(|| {
            let chains = chains.into_iter().map(ChainPlan::load);
            let loaded = (chains.collect::<Result<_>>()?, hooks.load()?);
            failpoint::pass("load").map(|()| loaded)
        })?;

        // From here on no ban or health result comes in, which the new functions would miss.
        self.changes.prepare(&functions);
        let (links, routes) = (self.routing.links(), self.routing.routes());
        self.sharing.start(&functions, links, routes)?;
        self.backends.prepare(&self.functions, &functions);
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
            sections,
            functions,
            upf,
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
        let swapped = hooked.and_then(|()| match new.upf {
            Some(upf) => upf.commit(|| self.swap_chains(&mut new.chains)),
            None => self.swap_chains(&mut new.chains).map(|()| None),
        });
        log(kernel::wait_for_programs().map_err(Into::into));
        let upf_warning = swapped.inspect_err(|_| log(self.restore_outbound()))?;

        if let Some(workers) = &self.workers {
            // What the old chains have handed over is finished by them.
            if self.functions.any_in_rust() {
                workers.settle();
            }
            workers.set_chains(new.user_chains);
        }
        let (old, settings) = (&self.config.dataplane, &new.config.dataplane);
        self.behind.routes |= self.upf.is_some()
            || (old.host_filters, old.policy_rules)
                != (settings.host_filters, settings.policy_rules);
        self.routing.policy_rules = settings.policy_rules;
        (self.functions, self.config) = (new.functions, new.config);
        for (port, placement) in self.ports.iter_mut().zip(new.placements) {
            port.placement = placement;
        }
        self.changes.commit(new.sections);
        Ok(upf_warning.into_iter().chain(new.warnings).collect())
    }

    /// For right after a commit. Gives warnings.
    fn reconcile_commit(&mut self, done: &str) -> Vec<String> {
        self.backends.commit(&self.functions);
        let now = seconds(now_ns());
        let moved: usize = self
            .functions
            .balancers()
            .map(|it| it.move_flows(now))
            .sum();
        self.auto.follow(&self.functions);
        self.classify();
        self.probe_steering();
        self.review_tags();
        self.reconcile_config();
        match moved {
            0 => info!("{done}"),
            _ => info!("{done}; flows that left a removed backend: {moved}"),
        }
        self.end_stale_mappings();
        let mut warnings = Vec::from_iter(self.behind.failure.clone());
        warnings.extend(self.set_up_host());
        warnings.extend(crate::plugin::warnings(&self.functions));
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
                let mut upf = it.upf.iter();
                upf.try_for_each(|upf| upf.follow(&it.dataplane, &it.config, &it.functions))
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
