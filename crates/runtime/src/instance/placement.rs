//! Moves chains between the engines, and opens and closes the sockets for that.

use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::{info, warn};
use twinpath_datapath::{Engine, kernel};
use twinpath_xsk::Mode;

use super::Instance;
use crate::config::{Placement, Sockets};
use crate::ports::Port;
use crate::status::Placed;
use crate::workers::Workers;

/// Opening or closing a zero-copy socket resets its queue, and an idle one slows XDP down. So
/// sockets close only when the chains have stayed in the kernel for this long.
const LINGER: Duration = Duration::from_secs(30);

fn engine_for(port: &Port, placement: Placement) -> Engine {
    match (placement, port.zero_copy) {
        (Placement::User, _) | (Placement::Auto, Some(true)) => Engine::User,
        (Placement::Kernel | Placement::Auto, _) => Engine::Kernel,
    }
}

impl Instance {
    /// Does all that can fail for `place`, and moves nothing. `placements` is by port.
    pub(super) fn prepare_placements(&mut self, placements: &[Placement]) -> Result<()> {
        let wanted = || self.ports.iter().zip(placements);
        let needed = self.config.dataplane.sockets == Sockets::Open
            || wanted().any(|(port, &placement)| engine_for(port, placement) == Engine::User);
        // Only a bound socket tells for certain.
        let in_doubt = wanted().any(|(port, &p)| p == Placement::Auto && port.zero_copy.is_none());
        if self.workers.is_some() || !(needed || in_doubt) {
            return Ok(());
        }
        let chains = self.user_chains(&self.config, &self.functions)?;
        match Workers::start(&self.dataplane, &self.layout, &self.ports, chains) {
            Ok(workers) => {
                for port in &mut self.ports {
                    port.zero_copy = Some(workers.mode(port.options.index) == Mode::ZeroCopy);
                }
                self.workers = Some(workers);
            }
            Err(error) if needed => return Err(error),
            Err(error) => {
                warn!("`auto` stays in the kernel, as sockets do not open: {error:#}");
                self.probe_failure = format!("{error:#}").lines().next().map(str::to_owned);
            }
        }
        Ok(())
    }

    /// Returns once every packet runs where `placements` says.
    pub(super) fn place(&mut self, placements: &[Placement]) -> Result<()> {
        let mut moved = Vec::new();
        for (at, (port, &placement)) in self.ports.iter_mut().zip(placements).enumerate() {
            let engine = engine_for(port, placement);
            port.placement = placement;
            if std::mem::replace(&mut port.active, engine) != engine {
                match engine {
                    Engine::Kernel => port.maps.leave_user(),
                    Engine::User => port.maps.place(engine),
                }
                moved.push(at);
            }
        }
        if !moved.is_empty() {
            self.sockets_idle = None;
            kernel::wait_for_programs()?;
            self.workers.iter().for_each(Workers::settle);
        }
        for port in moved.into_iter().map(|at| &self.ports[at]) {
            port.maps.place(port.active);
            let Placed { active, reason, .. } = self.placed(port);
            info!("{}: runs in the {active} engine: {reason}", port.name);
        }
        Ok(())
    }

    /// For once a second.
    pub(super) fn close_idle_sockets(&mut self) {
        let needed = self.config.dataplane.sockets == Sockets::Open
            || self.ports.iter().any(|port| port.active == Engine::User);
        if needed || self.workers.is_none() {
            self.sockets_idle = None;
        } else if self.sockets_idle.get_or_insert_with(Instant::now).elapsed() >= LINGER {
            if let Some(workers) = self.workers.take() {
                workers.count_losses(&self.ports, &mut self.lost);
            }
            info!("sockets closed: every chain has stayed in the kernel");
        }
    }

    pub(super) fn placed(&self, port: &Port) -> Placed {
        let reason = match (port.placement, port.zero_copy, &self.probe_failure) {
            (Placement::Kernel | Placement::User, ..) => "that was asked for".into(),
            (_, Some(true), _) => "the driver has AF_XDP zero-copy".into(),
            (_, None, Some(failure)) => format!("sockets do not open: {failure}"),
            _ => "without AF_XDP zero-copy, the user engine would copy each packet".into(),
        };
        let active = match port.active {
            Engine::Kernel => Placement::Kernel,
            Engine::User => Placement::User,
        };
        Placed {
            placement: port.placement.to_string(),
            active: active.to_string(),
            reason,
        }
    }
}
