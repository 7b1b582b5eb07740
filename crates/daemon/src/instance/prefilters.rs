//! Keeps the hottest drop rules of a firewall in XDP, before the sockets of the ports that want it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::debug;
use twinpath_core::function::{Compiled, Filter, HotRules, Offloaded};
use twinpath_datapath::{Dataplane, kernel};

use crate::ports::Port;

/// Loading a program takes some tens of milliseconds, so a flood that keeps changing its sources
/// is followed no faster than this.
const BETWEEN_LOADS: Duration = Duration::from_millis(400);

/// A port, the function at its head, and that function's rules.
type Wanted<'a> = (&'a Port, &'a Compiled, Arc<dyn Filter>);

struct Prefilter {
    firewall: Arc<dyn Filter>,
    hot_rules: Box<dyn HotRules>,
    /// The rules in XDP, and the ports that have them.
    loaded: Option<(Box<dyn Offloaded>, Vec<u16>)>,
    next_load: Instant,
}

/// One for each firewall, however many ports share it.
#[derive(Default)]
pub(super) struct Prefilters(Vec<Prefilter>);

impl Prefilters {
    /// How many drop rules of `firewall` are ready for `port`. None are once all have gone cold.
    pub fn offloaded(&self, firewall: &Arc<dyn Filter>, port: &Port) -> usize {
        let warm = |prefilter: &&Prefilter| {
            Arc::ptr_eq(&prefilter.firewall, firewall) && prefilter.hot_rules.offloaded() > 0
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
    pub fn tend(&mut self, dataplane: &Dataplane, wanted: &[Wanted]) -> Result<()> {
        self.credit();
        let mut old = std::mem::take(&mut self.0);
        for (.., firewall) in wanted {
            let follows = |prefilter: &Prefilter| Arc::ptr_eq(&prefilter.firewall, firewall);
            if let Some(at) = old.iter().position(follows) {
                self.0.push(old.swap_remove(at));
            } else if !self.0.iter().any(follows) {
                self.0.push(Prefilter {
                    firewall: firewall.clone(),
                    hot_rules: firewall.clone().hot_rules(),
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
    fn tend(&mut self, dataplane: &Dataplane, wanted: &[Wanted]) -> Result<()> {
        let firewall = self.firewall.clone();
        let ours = wanted.iter().filter(|(.., it)| Arc::ptr_eq(it, &firewall));
        let ports: Vec<_> = ours.clone().map(|(port, ..)| port.options.index).collect();
        let other_ports = self.loaded.as_ref().is_some_and(|(_, had)| *had != ports);
        if !(self.hot_rules.look() || other_ports) || Instant::now() < self.next_load {
            return Ok(());
        }
        self.next_load = Instant::now() + BETWEEN_LOADS;
        let small = self.hot_rules.offload(dataplane)?;
        for (port, head, _) in ours {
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
