//! Loads the ports' chains for the kernel engine, and swaps them in.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use twinpath_core::config::Config;
use twinpath_core::function::Functions;
use twinpath_datapath::kernel::{self, Chain, Deadline, Front, FrontKind};
use twinpath_datapath::{self as datapath, Dataplane, PortOptions};

use super::Instance;
use crate::failpoint;
use crate::ports::Port;

/// The verifier may take tens of MiB for each.
const MAX_LOADERS: usize = 4;
/// Each thread's heap stays with the process, which a few chains are not worth.
const CHAINS_PER_LOADER: usize = 4;

/// All that loading one port's chain takes, so that any thread can do it.
struct ChainPlan {
    dataplane: Arc<Dataplane>,
    egress: Arc<kernel::Egress>,
    maps: Arc<kernel::PortMaps>,
    options: PortOptions,
    functions: Vec<datapath::FunctionInstance>,
    fallback: Option<ChainFallback>,
}

/// What a chain gives way to, unless it is confirmed in time.
pub(super) struct ChainFallback {
    pub deadline: Deadline,
    /// `None` for Linux.
    pub functions: Option<Vec<datapath::FunctionInstance>>,
}

impl ChainPlan {
    fn load(self) -> Result<Chain> {
        let (dataplane, options) = (&*self.dataplane, self.options);
        let load = |it: &[_]| Chain::load(dataplane, &self.maps, options, it, &self.egress);
        let mut chain = load(&self.functions)?;
        if let Some(fallback) = &self.fallback {
            let previous = fallback.functions.as_deref().map(load).transpose()?;
            let front = Front::fallback(dataplane, &fallback.deadline, previous)?;
            chain.swap_front(FrontKind::Fallback, &mut Some(front))?;
        }
        Ok(chain)
    }
}

/// On several CPUs, as the verifier takes tens of milliseconds for each.
fn load_all(mut plans: Vec<Option<ChainPlan>>) -> Result<Vec<Option<Chain>>> {
    let count = plans.iter().flatten().count();
    if count > 0 {
        failpoint::pass("verify")?;
    }
    let mut chains = Vec::from_iter(plans.iter().map(|_| Ok(None)));
    let due = Mutex::new(plans.iter_mut().zip(&mut chains));
    let next = || due.lock().expect("no holder panics").next();
    twinpath_linux::cpus::share((count / CHAINS_PER_LOADER).min(MAX_LOADERS), || {
        while let Some((plan, chain)) = next() {
            *chain = plan.take().map(ChainPlan::load).transpose();
        }
    });
    chains.into_iter().collect()
}

impl Instance {
    /// By port. `None` for one whose loaded chain will do.
    pub(super) fn load_new_chains(
        &mut self,
        config: &Config,
        functions: &Functions,
    ) -> Result<Vec<Option<Chain>>> {
        self.load_chains(|it| it.plan_new_chains(config, functions))
    }

    /// Loads what `plan` gives, in the background. A capture may begin or end meanwhile, and a
    /// `confirm` changes what the chains are to fall back to.
    fn load_chains(
        &mut self,
        plan: impl Fn(&Self) -> Result<Vec<Option<ChainPlan>>>,
    ) -> Result<Vec<Option<Chain>>> {
        let (options, mut chains) = loop {
            let (confirmed, plans) = (self.confirmed_commit.confirmed, plan(self)?);
            let options = Vec::from_iter(plans.iter().flatten().map(|it| it.options));
            let chains = self.in_background(|| load_all(plans))?;
            if confirmed == self.confirmed_commit.confirmed {
                break (options, chains);
            }
        };
        for (chain, options) in chains.iter_mut().flatten().zip(options) {
            chain.swap_front(FrontKind::Tap, &mut self.tap_front(options)?)?;
        }
        Ok(chains)
    }

    /// Gives each running chain the front of this kind that `make` gives it, or none.
    pub(super) fn swap_fronts(
        &mut self,
        kind: FrontKind,
        make: impl Fn(&Self, PortOptions) -> Result<Option<Front>>,
    ) -> Result<()> {
        let fronts = self.ports.iter().map(|port| make(self, port.options));
        let mut fronts = fronts.collect::<Result<Vec<_>>>()?;
        let mut each = self.ports.iter_mut().zip(&mut fronts);
        let swapped = each.try_for_each(|(port, front)| port.swap_front(kind, front));
        kernel::wait_for_programs()?;
        swapped
    }

    fn plan_new_chains(
        &self,
        config: &Config,
        functions: &Functions,
    ) -> Result<Vec<Option<ChainPlan>>> {
        // A chain holds the one that it may fall back to.
        let may_stay = self.following.started && self.confirmed_commit.keeps_fallbacks();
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
        })
    }

    /// Loads the running chain of one port.
    pub(super) fn kernel_chain(&mut self, at: usize, options: PortOptions) -> Result<Chain> {
        // That of a start is empty, and is replaced before it need count or reach a socket.
        if !self.following.started && !options.stacked {
            return Ok(Chain::passing(&self.dataplane)?);
        }
        let plan = |it: &Self| it.plan_chain(at, options, &it.config, &it.functions);
        let mut chains = self.load_chains(|it| Ok(vec![Some(plan(it)?)]))?;
        Ok(chains.pop().flatten().expect("one was planned"))
    }

    /// Loads the running chains again, and puts them to work in both engines.
    pub(super) fn renew_chains(&mut self) -> Result<()> {
        let mut chains = self.load_chains(|it| {
            let plan = |(at, port): (usize, &Port)| {
                (it.plan_chain(at, port.options, &it.config, &it.functions)).map(Some)
            };
            it.ports.iter().enumerate().map(plan).collect()
        })?;
        let swapped = swap(&mut self.ports, &mut chains, true);
        kernel::wait_for_programs()?;
        swapped?;
        self.renew_user_chains()
    }

    pub(super) fn renew_user_chains(&mut self) -> Result<()> {
        if let Some(workers) = &self.workers {
            workers.set_chains(self.user_chains(&self.config, &self.functions)?);
        }
        self.follow_fragments()
    }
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
