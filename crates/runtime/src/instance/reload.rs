//! Puts a changed configuration to work, whole or not at all.

use anyhow::{Result, bail};
use tracing::info;
use twinpath_datapath::{PortOptions, kernel, now_ns, seconds};

use super::changes::labelled;
use super::{Instance, release_memory};
use crate::backends::sources;
use crate::changes::Recipe;
use crate::changes::probation::Fallback;
use crate::config::{self, Config, Loaded, Placement};
use crate::functions::Functions;
use crate::upf;

impl Instance {
    /// Returns once no packet meets the old configuration, with the warnings for the caller.
    pub(super) fn reload(&mut self) -> Result<Vec<String>> {
        let _reloading = crate::systemd::Reloading::announce();
        let Loaded {
            mut config,
            warnings,
        } = config::load(&self.path)?;
        let changed = self.config.needs_restart(&config);
        if !changed.is_empty() {
            bail!(
                "nothing was reloaded, as a change to these needs a restart: {}\n\
                 help: restart the instance, or undo that change and reload the rest",
                changed.join(", ")
            );
        }
        self.number_interfaces(&mut config)?;
        let more = self.apply(config, &Functions::default(), None, "reloaded")?;
        Ok((warnings.iter().map(ToString::to_string).chain(more)).collect())
    }

    /// Likewise, for a configuration that has run. `done` is for the log.
    pub(super) fn apply_again(&mut self, mut ran: Fallback, done: &str) -> Result<Vec<String>> {
        let ports = self.ports.len();
        (ran.config.interfaces).resize(ports, config::Interface::vacant());
        ran.placements.resize(ports, Placement::Kernel);
        self.apply(ran.config, &ran.functions, Some(ran.placements), done)
    }

    /// The functions that `config` leaves out are those of `kept`. `placements` overrule its own.
    fn apply(
        &mut self,
        config: Config,
        kept: &Functions,
        placements: Option<Vec<Placement>>,
        done: &str,
    ) -> Result<Vec<String>> {
        let (generation, before) = (self.changes.generation, self.config.interfaces.clone());
        let result = self.try_apply(config, kept, placements, done);
        match self.changes.generation == generation {
            true => self.withdraw(before),
            false => self.commit_interfaces(&before),
        }
        let result = result.map(|warnings| [warnings, labelled(self.missing_chains())].concat());
        self.bequeath();
        if result.is_err() {
            // The host's ports may have been divided for the new NATs already.
            let (links, routes) = (self.routing.links(), self.routing.routes());
            self.sharing.start(&self.functions, links, routes)?;
        }
        release_memory();
        result
    }

    fn try_apply(
        &mut self,
        mut config: Config,
        kept: &Functions,
        placements: Option<Vec<Placement>>,
        done: &str,
    ) -> Result<Vec<String>> {
        let recipe = Recipe::of(&config);
        let warnings = self.changes.backends.apply(&mut config);
        sources::settle_ports(&mut config, self.routing.links())?;
        self.stage_interfaces(&config, placements.is_some())?;
        super::steering::check_queues(&self.ports, &config.interfaces)?;

        let upf = match &self.upf {
            Some(upf) => upf.prepare(&self.dataplane, &config, &self.host_for_upf())?,
            None => None,
        };
        let in_chains = upf.as_ref().map(upf::Reload::instance);
        let old = self.functions.or(kept);
        let functions = Functions::compile(&self.dataplane, &mut config, in_chains, &old)?.or(kept);
        self.changes.prepare(&functions);
        let (links, routes) = (self.routing.links(), self.routing.routes());
        self.sharing.start(&functions, links, routes)?;
        self.backends.prepare(&self.functions, &functions);
        let mut chains = self.kernel_chains(&config, &functions)?;
        self.bequeath_too(&config, &functions)?;
        let placements = placements.unwrap_or_else(|| self.placements_under(&config));
        self.prepare_placements(&placements)?;
        // No packet may meet the old firewall in XDP, and the rest of the new chain in a worker.
        self.set_skips(&vec![false; self.ports.len()])?;
        let user_chains = self.user_chains(&config, &functions)?;
        self.expect_handovers(&functions, &user_chains)?;

        // A new backend's first reply must find the hook there.
        let hooks = self.plan_outbound(Some((&config, &functions)))?;
        let swapped = self.attach_outbound(hooks).and_then(|()| match upf {
            Some(upf) => upf.commit(|| self.swap_chains(&mut chains)),
            None => self.swap_chains(&mut chains).map(|()| None),
        });
        kernel::wait_for_programs()?;
        if swapped.is_err() {
            self.restore_outbound()?;
        }
        let upf_warning = swapped?;
        if let Some(workers) = &self.workers {
            // What the old chains have handed over is finished by them.
            if self.functions.any_in_rust() {
                workers.settle();
            }
            workers.set_chains(user_chains);
        }
        let other_mode = self.config.dataplane.host_filters != config.dataplane.host_filters;
        (self.functions, self.config) = (functions, config);
        self.changes.commit(recipe);
        self.backends.commit(&self.functions);
        let now = seconds(now_ns());
        let moved: usize = self
            .functions
            .balancers()
            .map(|balancer| balancer.move_flows(now))
            .sum();
        self.auto.follow(&self.functions);
        self.classify();
        self.probe_steering();
        self.review_tags();
        self.place(&placements)?;
        if let Some(upf) = &self.upf {
            upf.follow(&self.dataplane, &self.config, &self.functions)?;
        }
        self.hold_early_fragments();
        self.end_stale_mappings();
        if self.routing.policy_rules != self.config.dataplane.policy_rules
            || other_mode
            || self.upf.is_some()
        {
            self.routing.policy_rules = self.config.dataplane.policy_rules;
            self.rebuild_routes()?;
        }
        match moved {
            0 => info!("{done}"),
            _ => info!("{done}; flows that left a removed backend: {moved}"),
        }
        let host_warnings = self
            .set_up_host()
            .into_iter()
            .chain(upf_warning)
            .chain(crate::outside::warnings(&self.functions))
            .chain(warnings);
        Ok(labelled(host_warnings.collect()))
    }

    /// A placement that was set by command holds until the file's changes.
    fn placements_under(&self, config: &Config) -> Vec<Placement> {
        let files = self.config.interfaces.iter().zip(&config.interfaces);
        let choose = |(port, (old, new)): (
            &crate::ports::Port,
            (&config::Interface, &config::Interface),
        )| {
            if old.placement == new.placement {
                port.placement
            } else {
                new.placement
            }
        };
        self.ports.iter().zip(files).map(choose).collect()
    }

    /// The kernel engine's chain for each port.
    pub(super) fn kernel_chains(
        &self,
        config: &Config,
        functions: &Functions,
    ) -> Result<Vec<kernel::Chain>> {
        let ports = self.ports.iter().enumerate();
        ports
            .map(|(at, port)| self.kernel_chain(at, port.options, config, functions))
            .collect()
    }

    pub(super) fn kernel_chain(
        &self,
        at: usize,
        options: PortOptions,
        config: &Config,
        functions: &Functions,
    ) -> Result<kernel::Chain> {
        let (dataplane, egress) = (&self.dataplane, &self.routing.kernel);
        let chain = functions.chain(&config.interfaces[at].chain);
        let maps = &self.ports[at].maps;
        let mut chain = kernel::Chain::load(dataplane, maps, options, &chain, egress)?;
        self.add_fallback(&mut chain, at, options)?;
        if let Some(tap) = self.tap_of(at) {
            chain.tap(dataplane, options, &tap)?;
        }
        Ok(chain)
    }

    /// Gives each port its new chain, or none of them. `chains` gets those that are out of use.
    pub(super) fn swap_chains(&mut self, chains: &mut [kernel::Chain]) -> Result<()> {
        for at in 0..chains.len() {
            if let Err(error) = self.ports[at].swap(&mut chains[at]) {
                for (port, old) in self.ports.iter_mut().zip(&mut chains[..at]) {
                    port.swap(old)?;
                }
                return Err(error);
            }
        }
        Ok(())
    }
}
