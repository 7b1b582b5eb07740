//! `twinpath bench functions`: what a function costs a packet, with no interface in the way.

mod balancer;
mod contest;
mod firewall;
mod moving;
mod nat;
mod outside;
mod report;
mod setup;
mod traffic;
mod upf;

use std::io::Write;

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use twinpath_datapath::Dataplane;
use twinpath_rules::service::Mode;

use self::contest::Effort;
pub use self::report::Report;
use self::report::Row;

/// The workloads' names. A prefix of a name selects it.
pub const WORKLOADS: [&str; 12] = [
    "firewall-exact",
    "firewall-prefixes",
    "firewall-ranges",
    "firewall-load",
    "balancer",
    "balancer-snat",
    "balancer-dsr",
    "nat",
    "upf-uplink",
    "upf-downlink",
    "upf-setup",
    "outside",
];

/// The table sizes of a full run.
pub const ENTRIES: [usize; 6] = [1, 1000, 10_000, 100_000, 1_000_000, 5_000_000];

/// The UPF's numbers of sessions in a full run.
const SESSIONS: [usize; 3] = [1, 8000, 1_000_000];

/// What to measure.
#[derive(Clone, Debug)]
pub struct Options {
    /// Prefixes of [`WORKLOADS`]; none selects all.
    pub only: Vec<String>,
    /// The table sizes of `firewall-exact`, `balancer`, `nat`, `upf-uplink` and `upf-downlink`; none
    /// selects the usual ones.
    pub entries: Vec<usize>,
    /// A file of `twinpath build` to time. With it, an empty `only` selects nothing.
    pub function: Option<std::path::PathBuf>,
    /// Small tables and few rounds, to see that it works.
    pub quick: bool,
}

/// What every workload needs.
struct Bench<'a> {
    dataplane: Dataplane,
    effort: Effort,
    report: Report,
    progress: &'a mut dyn Write,
}

impl Bench<'_> {
    fn record(&mut self, row: Row) -> Result<()> {
        writeln!(self.progress, "{row}")?;
        self.report.rows.push(row);
        Ok(())
    }
}

/// Runs the benchmark, and writes each result to `progress` as a line of a table.
pub fn run(options: &Options, progress: &mut dyn Write) -> Result<Report> {
    let mut here = CpuSet::new();
    here.set(sched_getcpu()?)?;
    sched_setaffinity(Pid::from_raw(0), &here).context("cannot stay on one CPU")?;
    let (effort, large, usual) = match options.quick {
        true => (
            Effort {
                rounds: 1,
                laps: 16,
            },
            10_000,
            &ENTRIES[..3],
        ),
        false => (
            Effort {
                rounds: 15,
                laps: 64,
            },
            1_000_000,
            &ENTRIES[..],
        ),
    };
    let (sizes, sessions) = match &options.entries[..] {
        [] if options.quick => (usual, &SESSIONS[..2]),
        [] => (usual, &SESSIONS[..]),
        given => (given, given),
    };
    let mut bench = Bench {
        dataplane: Dataplane::new(1, 1)?,
        effort,
        report: Report::new()?,
        progress,
    };
    write!(bench.progress, "{}", bench.report.heading())?;

    let wanted = |name: &str| {
        (options.only.is_empty() && options.function.is_none())
            || options.only.iter().any(|o| name.starts_with(o))
    };
    let [
        exact,
        prefixes,
        ranges,
        load,
        balancer,
        snat,
        dsr,
        nat,
        uplink,
        downlink,
        setup,
        outside,
    ] = WORKLOADS.map(|name| Some(name).filter(|n| wanted(n)));
    if let Some(name) = exact {
        sizes
            .iter()
            .try_for_each(|&entries| firewall::exact(&mut bench, name, entries))?;
    }
    if let Some(name) = prefixes {
        firewall::prefixes(&mut bench, name, large)?;
    }
    if let Some(name) = ranges {
        firewall::ranges(&mut bench, name, large / 100)?;
    }
    for (name, mode) in [(balancer, Mode::Dnat), (snat, Mode::Snat), (dsr, Mode::Dsr)] {
        if let Some(name) = name {
            sizes
                .iter()
                .try_for_each(|&entries| balancer::sessions(&mut bench, name, mode, entries))?;
        }
    }
    if let Some(name) = nat {
        sizes
            .iter()
            .try_for_each(|&entries| nat::sessions(&mut bench, name, entries))?;
    }
    for (name, direction) in [
        (uplink, upf::Direction::Uplink),
        (downlink, upf::Direction::Downlink),
    ] {
        if let Some(name) = name {
            sessions
                .iter()
                .try_for_each(|&count| upf::sessions(&mut bench, name, direction, count))?;
        }
    }
    if load.is_some() {
        let loading = firewall::load(&bench.dataplane, large)?;
        writeln!(bench.progress, "\n{loading}")?;
        bench.report.loading = Some(loading);
    }
    let flows = match &options.entries[..] {
        [] => &[1000, large],
        given => given,
    };
    if outside.is_some() {
        outside::limiter(&mut bench, flows)?;
    }
    if let Some(path) = &options.function {
        outside::given(&mut bench, path, flows)?;
    }
    // Last, as it takes over the signals.
    if setup.is_some() {
        let setup = setup::sessions(if options.quick { 10_000 } else { 1_000_000 })?;
        writeln!(bench.progress, "\n{setup}")?;
        bench.report.setup = Some(setup);
    }
    Ok(bench.report)
}
