//! Loads the ports' chains for the kernel engine, and swaps them in.

use std::sync::Arc;

use anyhow::Result;
use twinpath_core::config::Config;
use twinpath_core::function::Functions;
use twinpath_datapath::kernel::{self, Chain, Deadline};
use twinpath_datapath::tap::Tap;
use twinpath_datapath::{self as datapath, Dataplane, PortOptions};

use super::Instance;
use crate::failpoint;
use crate::ports::Port;

/// All that loading one port's chain takes, so that any thread can do it.
pub(super) struct ChainPlan {
    dataplane: Arc<Dataplane>,
    egress: Arc<kernel::Egress>,
    maps: Arc<kernel::PortMaps>,
    options: PortOptions,
    functions: Vec<datapath::FunctionInstance>,
    fallback: Option<ChainFallback>,
    tap: Option<Tap>,
}

/// What a chain gives way to, unless it is confirmed in time.
pub(super) struct ChainFallback {
    pub deadline: Deadline,
    /// `None` for Linux.
    pub functions: Option<Vec<datapath::FunctionInstance>>,
}

impl ChainPlan {
    fn load(self) -> Result<Chain> {
        failpoint::pass("verify")?;
        let (dataplane, options) = (&*self.dataplane, self.options);
        let load = |it: &[_]| Chain::load(dataplane, &self.maps, options, it, &self.egress);
        let mut chain = load(&self.functions)?;
        if let Some(fallback) = &self.fallback {
            let previous = fallback.functions.as_deref().map(load).transpose()?;
            chain.fall_back(dataplane, &fallback.deadline, previous)?;
        }
        if let Some(tap) = &self.tap {
            chain.tap(dataplane, options, tap)?;
        }
        Ok(chain)
    }
}

impl Instance {
    /// By port. `None` for one whose loaded chain will do.
    pub(super) fn plan_new_chains(
        &self,
        config: &Config,
        functions: &Functions,
    ) -> Result<Vec<Option<ChainPlan>>> {
        // A chain holds the one that it may fall back to.
        let may_stay = self.following.started && self.confirmed_commit.pending().is_none();
        let plan = |(at, port): (usize, &Port)| {
            let names = &config.interfaces[at].chain;
            let stays = may_stay
                && !port.is_gone()
                && *names == self.config.interfaces[at].chain
                && functions.run_as(&self.functions, names);
            let plan = (!stays).then(|| self.plan_chain(at, port.options, config, functions));
            plan.transpose()
        };
        self.ports.iter().enumerate().map(plan).collect()
    }

    fn plan_chain(
        &self,
        at: usize,
        options: PortOptions,
        config: &Config,
        functions: &Functions,
    ) -> Result<ChainPlan> {
        Ok(ChainPlan {
            dataplane: self.dataplane.clone(),
            egress: self.routing.kernel.clone(),
            maps: self.ports[at].maps.clone(),
            options,
            functions: functions.chain(&config.interfaces[at].chain),
            fallback: self.chain_fallback(at)?,
            tap: self.tap_of(at),
        })
    }

    /// Loads the running chain of one port.
    pub(super) fn kernel_chain(&mut self, at: usize, options: PortOptions) -> Result<Chain> {
        // That of a start is empty, and is replaced before it need count or reach a socket.
        if !self.following.started && !options.stacked {
            return Ok(Chain::passing(&self.dataplane)?);
        }
        let plan = self.plan_chain(at, options, &self.config, &self.functions)?;
        self.in_background(|| plan.load())
    }

    /// Loads the running chains again, and puts them to work in both engines.
    pub(super) fn renew_chains(&mut self) -> Result<()> {
        let plan = |(at, port): (usize, &Port)| {
            (self.plan_chain(at, port.options, &self.config, &self.functions)).map(Some)
        };
        let plans = self
            .ports
            .iter()
            .enumerate()
            .map(plan)
            .collect::<Result<_>>()?;
        let mut chains = self.in_background(|| load(plans))?;
        let swapped = swap(&mut self.ports, &mut chains, true);
        kernel::wait_for_programs()?;
        swapped?;
        if let Some(workers) = &self.workers {
            workers.set_chains(self.user_chains(&self.config, &self.functions)?);
        }
        self.follow_fragments()
    }
}

pub(super) fn load(plans: Vec<Option<ChainPlan>>) -> Result<Vec<Option<Chain>>> {
    (plans
        .into_iter()
        .map(|it| it.map(ChainPlan::load).transpose()))
    .collect()
}

/// Gives each port its new chain, if any. After an error none has it, if this `undoes` itself. `chains`
/// gets those that are out of use.
pub(super) fn swap(ports: &mut [Port], chains: &mut [Option<Chain>], undoes: bool) -> Result<()> {
    let due = Vec::from_iter(chains.iter().map(Option::is_some));
    let mut exchange = |at: usize| match due[at] {
        true => ports[at].swap(&mut chains[at]),
        false => Ok(()),
    };
    for at in 0..due.len() {
        let passed = failpoint::pass(&format!("swap-{at}"));
        if let Err(error) = passed.and_then(|()| exchange(at)) {
            (0..at).filter(|_| undoes).try_for_each(&mut exchange)?;
            return Err(error);
        }
    }
    Ok(())
}
