//! Function cost as experiments of `bench suite`.

use std::io;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use twinpath_balancer::service::Mode;

use super::contest::Effort;
use super::cores::{self, Shared};
use super::upf::{self, Direction};
use super::{Bench, MAX_ENTRIES, balancer, block_list, firewall, nat, outcomes};
use crate::harness::interrupt::Interrupt;
use crate::harness::skip;
use crate::results::Outcome;

/// An experiment with no interface in the way, as data that another machine can be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cost {
    /// Exact rules.
    Firewall,
    /// Sessions with `dnat`.
    Balancer,
    /// Sessions from the inside.
    Nat,
    /// The UPF, from subscribers.
    Uplink,
    /// The UPF, to subscribers.
    Downlink,
    /// Prefixes beside exact rules.
    BlockList,
    /// Two cores against one.
    Cores,
}

impl Cost {
    fn workload(self) -> &'static str {
        match self {
            Self::Firewall => "firewall-exact",
            Self::Balancer => "balancer",
            Self::Nat => "nat",
            Self::Uplink => "upf-uplink",
            Self::Downlink => "upf-downlink",
            Self::BlockList => "block-list",
            Self::Cores => "cores",
        }
    }

    /// Its names and notes, without rows.
    pub(crate) fn empty(self) -> Outcome {
        outcomes::empty(self.workload())
    }

    /// Roughly the seconds that a point takes, if all its repeats have `trials` seconds.
    pub(crate) fn planned(self, entries: f64, trials: f64) -> f64 {
        let functions = if self == Self::Cores { 6.0 } else { 1.0 };
        functions * (0.3 + entries * 3e-6 + trials * (1.0 + entries * 1e-6))
    }

    /// The rows of one point, on this machine. Each repeat has five rounds for a second of a trial.
    pub(crate) fn measure(
        self,
        entries: usize,
        (repeats, trial): (u32, Duration),
        interrupt: &Interrupt,
    ) -> Result<Outcome> {
        ensure!(
            (1..=MAX_ENTRIES).contains(&entries) && (1..=100).contains(&repeats),
            "the table size or the repeats are out of range"
        );
        let seconds = trial.as_secs_f64();
        let effort = Effort {
            repeats: repeats as usize,
            rounds: ((5.0 * seconds) as usize).clamp(1, 15),
            laps: if seconds < 0.5 { 16 } else { 64 },
        };
        let (sink, name) = (&mut io::sink(), self.workload());
        let bench = &mut Bench::new(effort, sink)?;
        bench.interrupt = Some(interrupt);
        match self {
            Self::Firewall => firewall::exact(bench, name, entries)?,
            Self::Balancer => balancer::sessions(bench, name, Mode::Dnat, entries)?,
            Self::Nat => nat::sessions(bench, name, entries)?,
            Self::Uplink => upf::sessions(bench, name, Direction::Uplink, entries)?,
            Self::Downlink => upf::sessions(bench, name, Direction::Downlink, entries)?,
            Self::BlockList => block_list::compare(bench, entries)?,
            Self::Cores if bench.cpus.len() < 2 => return Err(skip("it needs two CPUs")),
            Self::Cores => {
                for function in Shared::ALL {
                    cores::compare(bench, function, entries)?;
                }
            }
        }
        Ok(bench.report.outcomes().remove(0))
    }
}
