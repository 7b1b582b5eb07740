//! The programs at the ports' TC hooks. They cost every packet that the host sends or receives, so
//! a port has only those that may have work to do.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use tracing::info;
use twinpath_core::claims::{Claims, Mode};
use twinpath_core::config::{Config, HostFilterMode};
use twinpath_core::function::Functions;
use twinpath_datapath::kernel::{self, Outbound, TcHook, TcPlace};
use twinpath_datapath::{self as datapath, Dataplane, PortOptions};
use twinpath_host::{Family, Target};

use super::Instance;
use super::postrouting::Plain;
use crate::ports::Port;

/// What runs at one port's hooks. A program stays once it is there, as sessions may outlast the
/// configuration that needed it.
#[derive(Default)]
pub(super) struct Hook {
    /// The functions whose `outbound` steps run.
    names: Vec<String>,
    egress: Option<(TcHook, Arc<Outbound>)>,
    tc_redirect: Option<TcHook>,
}

impl Hook {
    fn clear_stale(&self, port: &Port) -> Result<()> {
        let mut unused = TcHook::OF_A_PORT.to_vec();
        unused.retain(|place| match place {
            TcPlace::Egress => self.egress.is_none(),
            TcPlace::Ingress => self.tc_redirect.is_none(),
            _ => true,
        });
        TcHook::remove_stale(port.ifindex, &unused).with_context(|| format!("on {}", port.name))
    }

    pub fn has_egress(&self) -> bool {
        self.egress.is_some()
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }
}

/// What one port's hooks are to have.
struct Plan {
    port: usize,
    names: Vec<String>,
    /// If they are new.
    programs: Option<Arc<Outbound>>,
    /// What those are yet to be loaded from.
    steps: Option<(PortOptions, Vec<datapath::FunctionInstance>)>,
    tc_redirect: bool,
}

/// What all hooks are to have.
pub(super) struct Plans {
    ports: Vec<Plan>,
    /// A source may be translated on its way out of any interface.
    defers: bool,
    dataplane: Arc<Dataplane>,
    egress: Arc<kernel::Egress>,
}

impl Plans {
    /// Loads the functions' steps, on any thread.
    pub fn load(mut self) -> Result<Self> {
        for plan in &mut self.ports {
            if let Some((options, steps)) = plan.steps.take() {
                let loaded = Outbound::load(&self.dataplane, &self.egress, options, true, &steps)?;
                plan.programs = Some(Arc::new(loaded));
            }
        }
        Ok(self)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.ports.iter().flat_map(|plan| &plan.names)
    }
}

/// Steps run from the end of the chain. A function with a pool would take a backend's reply for a
/// new flow, so those with services get the later of the places that the two kinds have.
fn put_services_before_pools(names: &mut [String], functions: &Functions) {
    let rank = |name: &String| match functions.get(name).claims {
        Claims::Pool(_) => Some(0),
        Claims::Services(_) => Some(1),
        _ => None,
    };
    let mut sorted = Vec::from_iter(names.iter().filter(|it| rank(it).is_some()).cloned());
    sorted.sort_by_key(rank);
    for (place, name) in names.iter_mut().filter(|it| rank(it).is_some()).zip(sorted) {
        *place = name;
    }
}

impl Instance {
    /// Removes the filters that an earlier process left where this one has none.
    pub(super) fn clear_stale_hooks(&self) -> Result<()> {
        (self.hooks.iter().zip(&self.ports)).try_for_each(|(hook, port)| hook.clear_stale(port))
    }

    /// Whether some backend's replies would reach Linux as the backend sent them.
    fn replies_pass_linux(&self, config: &Config, name: &String, claims: &Claims) -> bool {
        let (host, backends) = (self.host(config), claims.backends(Mode::Dnat));
        let (targets, links) = (host.targets(&backends), host.links);
        targets.len() < backends.len()
            || targets.values().any(|target| match target {
                Target::Local | Target::Linux => true,
                Target::Via(hops) => (hops.iter().filter_map(|hop| links.get(hop.ifindex)))
                    .any(|link| !host.chains_at(link).any(|it| it.contains(name))),
            })
    }

    /// Whether the host's rules have Linux forward what arrives at some port.
    fn is_filtered(&self, config: &Config) -> bool {
        let arriving = |port: &Port, family| self.host_filters.arriving(port.ifindex, family);
        config.dataplane.host_filters == HostFilterMode::Linux
            && (self.ports.iter().filter(|port| !port.is_gone()))
                .any(|port| arriving(port, Family::V4) || arriving(port, Family::V6))
    }

    /// Plans the hooks' programs, except those that will do as they were `loaded`.
    pub(super) fn plan_outbound(
        &self,
        config: &Config,
        functions: &Functions,
        loaded: &Functions,
    ) -> Result<Plans> {
        let running = |name| {
            self.inherits_outbound(name) || self.hooks.iter().any(|hook| hook.names.contains(name))
        };
        let needed: BTreeSet<_> = (functions.iter())
            .filter(|(name, function)| match &function.claims {
                // A backend that has been removed may still have sessions. Where Linux forwards
                // everything, a flood may push a reply's record out of the table of deferred ones.
                it @ Claims::Services(_) => {
                    running(*name)
                        || self.is_filtered(config)
                        || self.replies_pass_linux(config, name, it)
                }
                _ => function.function.has_outbound(),
            })
            .map(|(name, _)| name)
            .collect();
        let defers = functions.claims().any(Claims::may_translate);
        let ignores = config.dataplane.host_filters == HostFilterMode::Ignore;
        let mut ports = Vec::new();
        for (at, (port, interface)) in self.ports.iter().zip(&config.interfaces).enumerate() {
            if port.is_gone() {
                continue;
            }
            let hook = &self.hooks[at];
            let mut names = interface.chain.clone();
            names.retain(|name| needed.contains(name));
            put_services_before_pools(&mut names, functions);
            let mut claims = interface
                .chain
                .iter()
                .map(|name| &functions.get(name).claims);
            let forwards = |it: &Claims| it.may_translate() || matches!(it, Claims::Routes);
            let tc_redirect = claims.any(|it| it.wraps() || (ignores && forwards(it)));
            // A TC redirect's fragments go by the port's egress.
            let is_due = match hook.egress {
                None => defers || tc_redirect || !names.is_empty(),
                Some(_) => names != hook.names || !functions.run_as(loaded, &names),
            };
            let plain = (is_due && names.is_empty()).then(|| self.plain_outbound(Plain::Port));
            let has_steps = is_due && !names.is_empty();
            ports.push(Plan {
                port: at,
                programs: plain.transpose()?,
                steps: has_steps.then(|| (port.options, functions.chain(&names))),
                names,
                tc_redirect,
            });
        }
        Ok(Plans {
            ports,
            defers,
            dataplane: self.dataplane.clone(),
            egress: self.routing.kernel.clone(),
        })
    }

    /// Puts loaded `plans` to work, each between two packets.
    pub(super) fn attach_outbound(&mut self, plans: Plans) -> Result<()> {
        let (mut retired, mut tc_redirect) = (Vec::new(), None);
        let result = plans.ports.into_iter().try_for_each(|plan| {
            let (port, hook) = (&self.ports[plan.port], &mut self.hooks[plan.port]);
            let on = || format!("on {}", port.name);
            let attach = |program: &_, place| {
                TcHook::lasting(&self.dataplane, program, port.ifindex, place).with_context(on)
            };
            match (&mut hook.egress, plan.programs) {
                (Some((link, old)), Some(new)) => {
                    link.replace(new.head()).with_context(on)?;
                    retired.push(std::mem::replace(old, new));
                }
                (egress @ None, Some(new)) => {
                    *egress = Some((attach(new.head(), TcPlace::Egress)?, new));
                }
                (_, None) => {}
            }
            if plan.tc_redirect && hook.tc_redirect.is_none() {
                let program = match &mut tc_redirect {
                    Some(program) => program,
                    none => none.insert(self.routing.kernel.tc_redirect(&self.dataplane)?),
                };
                hook.tc_redirect = Some(attach(program, TcPlace::Ingress)?);
            }
            if hook.names != plan.names {
                let names = plan.names.join(", ");
                info!("{}: [{names}] on what Linux sends", port.name);
                hook.names = plan.names;
            }
            anyhow::Ok(())
        });
        if !retired.is_empty() {
            kernel::wait_for_programs()?;
        }
        result.and(self.follow_postrouting(plans.defers))
    }

    /// Undoes the plans of a reload that has failed.
    pub(super) fn restore_outbound(&mut self) -> Result<()> {
        let plans = self.plan_outbound(&self.config, &self.functions, &Functions::default())?;
        self.attach_outbound(plans.load()?)
    }

    /// Has the hooks follow the host's routes and interfaces.
    pub(super) fn follow_outbound(&mut self) -> Result<()> {
        let plans = self.plan_outbound(&self.config, &self.functions, &self.functions)?;
        let plans = self.in_background(|| plans.load())?;
        self.attach_outbound(plans)
    }
}
