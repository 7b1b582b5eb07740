//! Keeps the hottest drop rules of a firewall in XDP, before the sockets of the ports that want it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::debug;
use twinpath_datapath::{Dataplane, kernel};
use twinpath_rules::firewall::{Firewall, HotRules, Small};

use crate::functions::Function;
use crate::ports::Port;

/// Loading a program takes some tens of milliseconds, so a flood that keeps changing its sources
/// is followed no faster than this.
const BETWEEN_LOADS: Duration = Duration::from_millis(400);

struct Prefilter {
    hot_rules: HotRules,
    /// The rules in XDP, and the ports that have them.
    loaded: Option<(Small, Vec<u16>)>,
    next_load: Instant,
}

/// One for each firewall, however many ports share it.
#[derive(Default)]
pub(super) struct Prefilters(Vec<Prefilter>);

impl Prefilters {
    /// How many drop rules of `firewall` are ready for `port`. None are once all have gone cold.
    pub fn offloaded(&self, firewall: &Arc<Firewall>, port: &Port) -> usize {
        let warm = |prefilter: &&Prefilter| {
            Arc::ptr_eq(prefilter.hot_rules.firewall(), firewall)
                && prefilter.hot_rules.offloaded() > 0
        };
        match self
            .0
            .iter()
            .find(warm)
            .and_then(|prefilter| prefilter.loaded.as_ref())
        {
            Some((small, ports)) if ports.contains(&port.options.index) => small.drop_rules(),
            _ => 0,
        }
    }

    /// Brings the firewalls' hit counts up to date.
    pub fn credit(&mut self) {
        let loaded = self
            .0
            .iter_mut()
            .filter_map(|prefilter| prefilter.loaded.as_mut());
        loaded.for_each(|(small, _)| small.credit());
    }

    /// Follows the traffic of the ports in `wanted`, each with the firewall at its head. No other
    /// port may be prefiltering.
    pub fn tend(&mut self, dataplane: &Dataplane, wanted: &[(&Port, &Function)]) -> Result<()> {
        self.credit();
        let mut old = std::mem::take(&mut self.0);
        for firewall in wanted.iter().filter_map(|(_, head)| head.firewall()) {
            let follows =
                |prefilter: &Prefilter| Arc::ptr_eq(prefilter.hot_rules.firewall(), firewall);
            if let Some(at) = old.iter().position(follows) {
                self.0.push(old.swap_remove(at));
            } else if !self.0.iter().any(follows) {
                self.0.push(Prefilter {
                    hot_rules: HotRules::new(firewall.clone()),
                    loaded: None,
                    next_load: Instant::now(),
                });
            }
        }
        self.0
            .iter_mut()
            .try_for_each(|s| s.tend(dataplane, wanted))
    }
}

impl Prefilter {
    fn tend(&mut self, dataplane: &Dataplane, wanted: &[(&Port, &Function)]) -> Result<()> {
        let firewall = self.hot_rules.firewall().clone();
        let ours = wanted
            .iter()
            .filter(|(_, head)| head.firewall().is_some_and(|f| Arc::ptr_eq(f, &firewall)));
        let ports: Vec<_> = ours.clone().map(|(port, _)| port.options.index).collect();
        let other_ports = self.loaded.as_ref().is_some_and(|(_, had)| *had != ports);
        if !(self.hot_rules.look() || other_ports) || Instant::now() < self.next_load {
            return Ok(());
        }
        self.next_load = Instant::now() + BETWEEN_LOADS;
        let small = self.hot_rules.offload(dataplane)?;
        for (port, head) in ours {
            let instance = small.instance().clone().succeeding(&head.instance);
            port.maps
                .set_prefilter(dataplane, port.options, &instance)?;
        }
        debug!("{} drop rules are hot", self.hot_rules.offloaded());
        // The last rules' hits are credited when they are dropped, and must be final by then.
        let last = self.loaded.replace((small, ports));
        if last.is_some() {
            kernel::wait_for_programs()?;
        }
        Ok(())
    }
}
