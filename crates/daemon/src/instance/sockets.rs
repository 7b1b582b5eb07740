//! Opens the sockets when a placement needs them, and closes them when none has for a while.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::info;
use twinpath_core::config::{Placement, Sockets};
use twinpath_core::function::Functions;
use twinpath_datapath::user::Chain;
use twinpath_xsk::Mode;

use super::Instance;
use crate::auto::Choice;
use crate::ports::Port;
use crate::workers::Workers;

/// Opening or closing a zero-copy socket resets its queue, and an idle one slows XDP down. So
/// sockets close only when the chains have stayed in the kernel for this long, or when `auto` has
/// put heavy traffic there.
const LINGER: Duration = Duration::from_secs(30);

impl Instance {
    /// Whether the sockets stay open whatever the placements are.
    fn keeps_sockets(&self) -> bool {
        self.config.dataplane.sockets == Sockets::Open || self.functions.any_in_rust()
    }

    /// Before a reload swaps the kernel engine's chains: has the workers finish what either the
    /// old ones or those of `functions` hand over. `new` is the user engine's build of the latter.
    pub(super) fn expect_handovers(&mut self, functions: &Functions, new: &[Chain]) -> Result<()> {
        if !functions.any_in_rust() {
            return Ok(());
        }
        self.open_sockets()?;
        let mut chains = self.user_chains(&self.config, &self.functions)?;
        let old = Arc::get_mut(&mut chains).expect("they have just been made");
        for (old, new) in old.iter_mut().zip(new) {
            old.also_resume(new);
        }
        if let Some(workers) = &self.workers {
            workers.set_chains(chains);
        }
        Ok(())
    }

    /// Does all that can fail for `place`, and moves nothing. `placements` is by port.
    pub(super) fn prepare_placements(&mut self, placements: &[Placement]) -> Result<()> {
        self.probe_failure = None;
        let wanted = || self.ports.iter().zip(placements);
        let needed = self.keeps_sockets()
            || wanted()
                .any(|(port, &placement)| self.resolve(port, placement) != Placement::Kernel);
        // Only a bound socket tells for certain.
        let in_doubt = |port: &Port| {
            let mut devices = [port].into_iter().chain(self.lowers.beneath(port));
            devices.any(|it| it.takes_sockets() && it.zero_copy.is_none())
        };
        let in_doubt = wanted().any(|(port, &p)| p == Placement::Auto && in_doubt(port));
        if !(needed || in_doubt) {
            return Ok(());
        }
        match self.open_sockets() {
            Err(error) if !needed => {
                self.do_without_sockets(&error);
                Ok(())
            }
            result => result,
        }
    }

    pub(super) fn open_sockets(&mut self) -> Result<()> {
        if self.workers.is_some() {
            return Ok(());
        }
        let chains = self.user_chains(&self.config, &self.functions)?;
        let workers = Workers::start(&self.dataplane, &self.layout, &self.all_ports(), chains)?;
        let ports = self.ports.iter_mut().chain(&mut self.lowers.ports);
        for port in ports.filter(|port| port.takes_sockets()) {
            port.zero_copy = Some(workers.mode(port.options.index) == Mode::ZeroCopy);
        }
        self.workers = Some(workers);
        self.reflect_lowers();
        Ok(())
    }

    /// Closes the sockets, and keeps their counts.
    pub(super) fn stop_workers(&mut self) {
        if let Some(workers) = self.workers.take() {
            let ports: Vec<_> = self.ports.iter().chain(&self.lowers.ports).collect();
            workers.count_losses(&ports, &mut self.lost);
        }
    }

    /// For each pulse.
    pub(super) fn close_idle_sockets(&mut self) {
        let mut placements = self.ports.iter().map(|p| self.resolve(p, p.placement));
        let needed = self.keeps_sockets()
            || self.auto.state.choice == Choice::KernelWithSockets
            || placements.any(|placement| placement != Placement::Kernel);
        if needed || self.workers.is_none() {
            self.sockets_idle = None;
        } else if self.sockets_idle.get_or_insert_with(Instant::now).elapsed() >= LINGER
            || self.auto.state.wants_sockets_closed()
        {
            self.stop_workers();
            info!("sockets closed: every chain is to stay in the kernel");
        }
    }
}
