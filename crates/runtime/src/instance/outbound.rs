//! The `outbound` steps at the ports' TC egress hooks. They cost every packet that the host sends,
//! so a port has only those that have work to do.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use tracing::info;
use twinpath_datapath::Dataplane;
use twinpath_datapath::kernel::{self, Outbound, TcEgress};
use twinpath_rules::balancer::Balancer;
use twinpath_rules::service::Mode;

use super::Instance;
use super::host_setup::{backends, targets};
use crate::config::Config;
use crate::functions::{Functions, Kind};
use crate::host::Target;
use crate::ports::Port;

/// What runs at one port's hook.
#[derive(Default)]
pub(super) struct Hook {
    names: Vec<String>,
    attached: Option<(TcEgress, Outbound)>,
}

impl Hook {
    /// The hooks of `ports`, less what a killed instance has left there, unless that is adopted.
    pub fn cleared(dataplane: &Dataplane, ports: &[Port]) -> Result<Vec<Self>> {
        let clear = |port: &Port| {
            let hook = Self::default();
            if !dataplane.is_adopting() {
                hook.clear_stale(port)?;
            }
            Ok(hook)
        };
        ports.iter().map(clear).collect()
    }

    fn clear_stale(&self, port: &Port) -> Result<()> {
        let cleared = match &self.attached {
            Some((link, _)) => link.remove_others(),
            None => TcEgress::remove_stale(port.ifindex),
        };
        cleared.with_context(|| format!("on {}", port.name))
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }
}

/// The functions for a port's hook, and their programs if those are new.
pub(super) struct Plan {
    port: usize,
    names: Vec<String>,
    programs: Option<Outbound>,
}

impl Plan {
    pub fn names(&self) -> &[String] {
        &self.names
    }
}

impl Instance {
    /// For the end of an adoption.
    pub(super) fn clear_stale_hooks(&self) -> Result<()> {
        (self.hooks.iter().zip(&self.ports)).try_for_each(|(hook, port)| hook.clear_stale(port))
    }

    /// Whether some backend's replies would reach Linux as the backend sent them.
    fn replies_pass_linux(&self, config: &Config, name: &String, balancer: &Balancer) -> bool {
        let backends = backends(balancer, Mode::Dnat);
        let targets = targets(self.routing.routes(), &backends);
        let links = self.routing.links();
        targets.len() < backends.len()
            || targets.values().any(|target| match target {
                Target::Local | Target::Linux => true,
                Target::Via(hops) => (hops.iter().filter_map(|hop| links.get(hop.ifindex)))
                    .any(|link| !self.chains_at(config, link).any(|it| it.contains(name))),
            })
    }

    /// Loads the hooks' programs: all of them for `new` functions, else those of the hooks that
    /// the host's routes now give more to do.
    pub(super) fn plan_outbound(&self, new: Option<(&Config, &Functions)>) -> Result<Vec<Plan>> {
        let (config, functions) = new.unwrap_or((&self.config, &self.functions));
        let running = |name| {
            self.inherits_outbound(name) || self.hooks.iter().any(|hook| hook.names.contains(name))
        };
        let needed: BTreeSet<_> = (functions.iter())
            .filter(|(name, function)| match &function.kind {
                // A backend that has been removed may still have sessions.
                Kind::Balancer(it) => running(*name) || self.replies_pass_linux(config, name, it),
                Kind::Firewall { rules, .. } => rules.allows_established(),
                _ => function.instance.has_outbound(),
            })
            .map(|(name, _)| name)
            .collect();
        let mut plans = Vec::new();
        for (at, (port, interface)) in self.ports.iter().zip(&config.interfaces).enumerate() {
            let mut names = interface.chain.clone();
            names.retain(|name| needed.contains(name) && !port.is_gone());
            if new.is_some() || names != self.hooks[at].names {
                let chain = functions.chain(&names);
                plans.push(Plan {
                    port: at,
                    names,
                    programs: Outbound::load(&self.dataplane, port.options, &chain)?,
                });
            }
        }
        Ok(plans)
    }

    /// Puts `plans` to work, each between two packets.
    pub(super) fn attach_outbound(&mut self, plans: Vec<Plan>) -> Result<()> {
        let mut retired = Vec::new();
        let result = plans.into_iter().try_for_each(|plan| {
            let (port, hook) = (&self.ports[plan.port], &mut self.hooks[plan.port]);
            let on = || format!("on {}", port.name);
            match (&mut hook.attached, plan.programs) {
                (Some((link, old)), Some(new)) => {
                    link.replace(new.head()).with_context(on)?;
                    retired.push(std::mem::replace(old, new));
                }
                (attached @ None, Some(new)) => {
                    let link = TcEgress::lasting(&self.dataplane, new.head(), port.ifindex);
                    *attached = Some((link.with_context(on)?, new));
                }
                (attached, None) => retired.extend(attached.take().map(|(_, old)| old)),
            }
            if hook.names != plan.names {
                let names = plan.names.join(", ");
                info!("{}: [{names}] on what Linux sends", port.name);
                hook.names = plan.names;
            }
            Ok(())
        });
        if !retired.is_empty() {
            kernel::wait_for_programs()?;
        }
        result
    }

    /// Undoes the plans of a reload that has failed.
    pub(super) fn restore_outbound(&mut self) -> Result<()> {
        let plans = self.plan_outbound(Some((&self.config, &self.functions)))?;
        self.attach_outbound(plans)
    }

    /// Has the hooks follow the host's routes and interfaces.
    pub(super) fn follow_outbound(&mut self) -> Result<()> {
        // They change together with the chains.
        if self.dataplane.is_adopting() {
            return Ok(());
        }
        let plans = self.plan_outbound(None)?;
        self.attach_outbound(plans)
    }
}
