//! The placement `auto`: what it senses, and what it makes of that.

mod advice;
mod cpu;
mod policy;
#[cfg(test)]
mod traces;
mod words;

use anyhow::Result;
use twinpath_core::config::Placement;
use twinpath_core::function::Functions;
use twinpath_datapath::WorkingSet;

pub(crate) use self::advice::{FLOOD, latch};
use self::cpu::Meter;
pub(crate) use self::policy::{Choice, Sample, Setting, State};

impl Choice {
    pub fn placement(self) -> Placement {
        match self {
            Self::Kernel | Self::KernelWithSockets => Placement::Kernel,
            Self::User => Placement::User,
            Self::Hybrid => Placement::Hybrid,
            Self::Split => Placement::Split,
        }
    }
}

/// One choice for all the ports that have one, since they share the sockets and the cores.
pub(crate) struct Auto {
    pub state: State,
    meter: Meter,
    /// Of each function, and whether that is a firewall.
    tables: Vec<(WorkingSet, bool)>,
}

impl Auto {
    pub fn new() -> Self {
        Self {
            state: State::default(),
            meter: Meter::new(),
            tables: Vec::new(),
        }
    }

    /// Samples the tables of these functions from now on.
    pub fn follow(&mut self, functions: &Functions) {
        let each = functions.iter().map(|(_, function)| function);
        self.tables = each
            .map(|f| (WorkingSet::of(&f.instance), f.claims.is_filter()))
            .collect();
    }

    /// For a time in which no port has a choice.
    pub fn rest(&mut self) {
        self.state = State::default();
        self.meter.forget();
    }

    /// Completes a sample of packets, and takes the next step. `workers` has each one's CPU, and the
    /// seconds that it has run.
    pub fn step(
        &mut self,
        setting: &Setting,
        mut sample: Sample,
        workers: &[(usize, f64)],
    ) -> Result<()> {
        let packets = sample.dropped + sample.through + sample.local;
        let placement = self.state.choice.placement();
        sample.cpu_seconds = self.meter.read(placement, packets, workers)?;
        for (tables, is_firewall) in &mut self.tables {
            let bytes = tables.look(sample.seconds) as f64;
            sample.table_bytes += bytes;
            sample.rule_bytes += if *is_firewall { bytes } else { 0.0 };
        }
        self.state = self.state.next(setting, &sample);
        Ok(())
    }
}
