//! The configured function instances, compiled.

mod nat;
mod pinned;
mod rust;
mod tracking;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use anyhow::{Result, anyhow};
use twinpath_datapath::{self as datapath, Dataplane, Engine, Instance, Table};
use twinpath_rules::balancer::{Balancer, SOURCE_PORTS, Timeouts};
use twinpath_rules::firewall::added::Added;
use twinpath_rules::firewall::{self, Firewall, Tracking};
use twinpath_rules::set::Origins;

use crate::config::{self, AllowSet, Config, MacswapAction};

/// What an instance keeps beside its place in the chains.
pub(crate) enum Kind {
    Firewall {
        rules: Arc<Firewall>,
        origins: Origins,
        allow_set: AllowSet,
        /// Of the rules, which are too many to keep for comparing.
        digest: u64,
    },
    Balancer(Box<Balancer>),
    Nat(Box<twinpath_rules::nat::Nat>),
    Router,
    Macswap,
    Synthetic,
    /// Its tables and sessions outlive a reload, and are kept elsewhere.
    Upf,
    Rust(rust::Rust),
    Plugin(datapath::plugin::Plugin),
}

pub(crate) struct Function {
    pub instance: Instance,
    pub kind: Kind,
}

impl Function {
    pub fn firewall(&self) -> Option<&Arc<Firewall>> {
        match &self.kind {
            Kind::Firewall { rules, .. } => Some(rules),
            _ => None,
        }
    }
}

/// By name. A clone has the same instances.
#[derive(Clone, Default)]
pub(crate) struct Functions(BTreeMap<String, Arc<Function>>);

impl Functions {
    /// Takes the functions out of `config`. An instance that `old` has too keeps its counters and
    /// its sessions, and if its rules are the same, their hits. `old` is left working.
    /// Without `upf`, that function is left out.
    pub fn compile(
        dataplane: &Dataplane,
        config: &mut Config,
        upf: Option<Instance>,
        old: &Self,
    ) -> Result<Self> {
        let mut tracking = tracking::plan(dataplane, config, old.connections())?;
        let mut functions = BTreeMap::new();
        for (name, settings) in std::mem::take(&mut config.functions) {
            let old = old.0.get(&name);
            let old_kind = old.map(|old| &old.kind);
            let mut function = match settings {
                config::Function::Firewall(settings) => {
                    firewall(dataplane, settings, tracking.remove(&name), old_kind)?
                }
                config::Function::Balancer(settings) => balancer(
                    dataplane,
                    &name,
                    &settings,
                    config.dataplane.max_sessions,
                    old_kind,
                )?,
                config::Function::Nat(it) => nat::compile(dataplane, &name, it, config, old_kind)?,
                config::Function::Router => Function {
                    instance: Instance::router(dataplane)?,
                    kind: Kind::Router,
                },
                config::Function::Macswap(settings) => macswap(dataplane, settings.action)?,
                config::Function::Synthetic(demand) => Function {
                    instance: Instance::synthetic(dataplane, demand)?,
                    kind: Kind::Synthetic,
                },
                config::Function::Plugin(it) => {
                    crate::plugin::instantiate(dataplane, &name, &it, old_kind)?
                }
                config::Function::Rust(it) => rust::compile(dataplane, &name, it, old_kind)?,
                config::Function::Upf => match upf.clone() {
                    Some(instance) => Function {
                        instance,
                        kind: Kind::Upf,
                    },
                    None => continue,
                },
            };
            if let Some(old) = old {
                function.instance = function.instance.succeeding(&old.instance);
            }
            functions.insert(name, Arc::new(function));
        }
        Ok(Self(functions))
    }

    /// These, and those of `others` whose names these lack.
    pub fn or(&self, others: &Self) -> Self {
        Self((others.0.clone().into_iter().chain(self.0.clone())).collect())
    }

    /// Gives the UPF, if a chain has it, another instance on the same tables.
    pub fn set_upf(&mut self, instance: Instance) {
        if let Some(old) = self.0.get_mut(config::UPF) {
            *old = Arc::new(Function {
                instance: instance.succeeding(&old.instance),
                kind: Kind::Upf,
            });
        }
    }

    /// The instances of a validated chain.
    pub fn chain(&self, names: &[String]) -> Vec<Instance> {
        names
            .iter()
            .map(|name| self.0[name].instance.clone())
            .collect()
    }

    pub fn get(&self, name: &str) -> &Function {
        &self.0[name]
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Function)> {
        self.0.iter().map(|(name, function)| (name, &**function))
    }

    /// The table that the firewalls share, if one has `allow established`.
    pub fn connections(&self) -> Option<&Table> {
        let mut firewalls = self.0.values().filter_map(|function| function.firewall());
        firewalls.find_map(|firewall| Some(&firewall.tracking()?.connections))
    }

    pub fn balancers(&self) -> impl Iterator<Item = &Balancer> {
        self.0.values().filter_map(|function| match &function.kind {
            Kind::Balancer(balancer) => Some(&**balancer),
            _ => None,
        })
    }
}

fn firewall(
    dataplane: &Dataplane,
    settings: config::Firewall,
    tracking: Option<Tracking>,
    old: Option<&Kind>,
) -> Result<Function> {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    let allow_set = AllowSet::of(&settings);
    let config::Firewall {
        default,
        rules: set,
        ..
    } = settings;
    let tracks = tracking.as_ref().map(|it| (it.opens, it.timeouts));
    let digest = HASHER.hash_one((default, tracks, &set.rules));
    let added = match old {
        Some(Kind::Firewall { rules, .. }) => rules.added().clone(),
        _ => Added::new(dataplane)?,
    };
    let rules = match old {
        Some(Kind::Firewall {
            rules, digest: old, ..
        }) if *old == digest => rules.clone(),
        _ => Arc::new(
            firewall::compile_behind(dataplane, default, &set.rules, tracking, &added).map_err(
                |error| match error {
                    firewall::Error::DoesNotFit { index, limit } => {
                        anyhow!(config::Errors::from(set.error(
                            index,
                            &limit.to_string(),
                            limit.help()
                        )))
                    }
                    other => anyhow!(other),
                },
            )?,
        ),
    };
    let instance = rules.instance().clone();
    Ok(Function {
        instance,
        kind: Kind::Firewall {
            rules,
            origins: set.origins,
            allow_set,
            digest,
        },
    })
}

fn balancer(
    dataplane: &Dataplane,
    name: &str,
    settings: &config::Balancer,
    max_sessions: u32,
    old: Option<&Kind>,
) -> Result<Function> {
    let (sessions, past) = match old {
        Some(Kind::Balancer(old)) => (old.sessions().clone(), old.past()),
        _ => Balancer::restore(dataplane, name, max_sessions)?,
    };
    let timeouts = Timeouts {
        tcp: settings.tcp_idle_seconds,
        udp: settings.udp_idle_seconds,
    };
    let (services, ports) = (&settings.services, settings.source_ports.clone());
    let ports = ports.unwrap_or(SOURCE_PORTS);
    let balancer = Balancer::compile_with(dataplane, services, timeouts, ports, sessions, past)?;
    Ok(Function {
        instance: balancer.instance().clone(),
        kind: Kind::Balancer(Box::new(balancer)),
    })
}

fn macswap(dataplane: &Dataplane, action: MacswapAction) -> Result<Function> {
    let action = match action {
        MacswapAction::Tx => datapath::MacswapAction::Tx,
        MacswapAction::Drop => datapath::MacswapAction::Drop,
        MacswapAction::Pass => datapath::MacswapAction::Pass,
    };
    Ok(Function {
        instance: Instance::macswap(dataplane, action)?,
        kind: Kind::Macswap,
    })
}

/// Compiles the functions of `config`, to find what is beyond a limit, and describes each in a
/// line. It needs no privilege.
pub fn check(mut config: Config) -> Result<Vec<String>> {
    let plugins = crate::plugin::describe(&mut config);
    let dataplane = Dataplane::offline(Engine::User)?;
    let functions = Functions::compile(&dataplane, &mut config, None, &Functions::default())?;
    let count = |n: usize, thing: &str| format!("{n} {thing}{}", if n == 1 { "" } else { "s" });
    let lines = functions
        .iter()
        .filter_map(|(name, function)| match &function.kind {
            Kind::Firewall { rules, .. } => Some(format!("{name}: {}", count(rules.len(), "rule"))),
            Kind::Balancer(balancer) => {
                let services = balancer.services();
                let backends = count(services.iter().map(|s| s.backends.len()).sum(), "backend");
                Some(format!(
                    "{name}: {}, {backends}",
                    count(services.len(), "service")
                ))
            }
            Kind::Nat(nat) => Some(format!("{name}: {}", nat::describe(nat.settings()))),
            Kind::Rust(_) => Some(format!("{name}: in Rust, and so in the user engine only")),
            Kind::Router | Kind::Macswap | Kind::Synthetic | Kind::Upf | Kind::Plugin(_) => None,
        });
    let upf = config.upf.map(|upf| {
        let networks = count(upf.networks.len(), "network");
        format!(
            "upf: {networks}, {}",
            count(upf.static_sessions(), "static session")
        )
    });
    Ok(lines.chain(plugins).chain(upf).collect())
}
