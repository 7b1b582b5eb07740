//! Feeds the policy of `auto`, and does what it chooses.

use anyhow::Result;
use tracing::warn;
use twinpath_core::config::Placement;
use twinpath_host::cpus;

use super::Instance;
use crate::auto::{Choice, Sample, Setting, State};
use crate::ports::Port;
use crate::workers::Workers;

impl Instance {
    /// Whether `auto` could gain anything by moving this port.
    pub(super) fn has_a_choice(&self, port: &Port) -> bool {
        port.zero_copy == Some(true) && self.probe_failure.is_none() && !port.is_gone()
    }

    fn choosers(&self) -> impl Iterator<Item = &Port> + Clone {
        let ports = self.ports.iter();
        ports.filter(|port| port.placement == Placement::Auto && self.has_a_choice(port))
    }

    fn setting<'a>(&self, mut ports: impl Iterator<Item = &'a Port> + Clone) -> Setting {
        let cores = |port: &Port| port.queues.min(self.layout.cores(port.options.index));
        // A port that has no local traffic need not tell it apart.
        let splits = |port: &Port| self.can_steer(port) || port.mix.recent.figures().local < 0.01;
        Setting {
            native: ports.clone().all(|port| !port.options.generic),
            zero_copy: ports.clone().all(|port| self.has_a_choice(port)),
            steers: ports.clone().any(|port| self.can_steer(port)) && ports.clone().all(splits),
            cores: ports.clone().map(cores).max().unwrap_or(1),
            firewall_at_head: ports.any(|port| self.head(port).is_some()),
            cache_bytes: cpus::cache_bytes() as f64,
        }
    }

    /// For each pulse, after the ports' mixes have been sampled.
    pub(super) fn step_auto(&mut self) -> Result<()> {
        let each = self.choosers().map(|port| port.mix.last);
        let Some(sample) = each.reduce(Sample::beside) else {
            self.auto.rest();
            return Ok(());
        };
        let workers = self.workers.as_ref().map(Workers::cpu_seconds);
        let setting = self.setting(self.choosers());
        self.auto
            .step(&setting, sample, &workers.unwrap_or_default())?;
        if self.auto.state.choice != Choice::Kernel {
            if let Err(error) = self.open_sockets() {
                self.do_without_sockets(&error);
            }
        }
        Ok(())
    }

    /// Until the next reload, or the next change of placement.
    pub(super) fn do_without_sockets(&mut self, error: &anyhow::Error) {
        warn!("`auto` stays in the kernel, as sockets do not open: {error:#}");
        self.probe_failure = format!("{error:#}").lines().next().map(str::to_owned);
        self.auto.state = State::default();
    }

    pub(super) fn auto_reason(&self, port: &Port) -> String {
        if self.has_a_choice(port) {
            return self.auto.state.why.to_string();
        }
        if let (Some(failure), None | Some(true)) = (&self.probe_failure, port.zero_copy) {
            return format!("sockets do not open: {failure}");
        }
        let bound = |port: &&Port| port.placement == Placement::Auto && !self.has_a_choice(port);
        let each = self.ports.iter().filter(bound).map(|port| port.mix.recent);
        let all = each.reduce(Sample::beside).unwrap_or_default();
        let setting = self.setting([port].into_iter());
        State::default().next(&setting, &all).why.to_string()
    }
}
