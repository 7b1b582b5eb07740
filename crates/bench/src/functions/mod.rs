//! `twinpath bench functions`: what a function costs a packet, with no interface in the way.

mod balancer;
mod block_list;
mod chains;
mod contest;
mod cores;
mod cost;
mod dpdk;
mod firewall;
mod ipv6;
mod moving;
mod nat;
mod network;
mod outcomes;
mod plugin;
mod report;
mod router;
mod sessions;
mod setup;
mod tcp;
mod traffic;
mod upf;

use std::io::Write;

use anyhow::Result;
use nix::sched::sched_getcpu;
use twinpath_balancer::service::Mode;
pub use twinpath_cli::bench::{MAX_ENTRIES, WORKLOADS};
use twinpath_datapath::Dataplane;

use self::contest::{Effort, Figures};
use self::cores::Shared;
pub use self::cost::Cost;
use self::network::Network;
pub use self::report::Report;
use self::report::Row;
use crate::harness::cpu;
use crate::harness::interrupt::Interrupt;

/// The table sizes of a full run.
pub const ENTRIES: [usize; 6] = [1, 1000, 10_000, 100_000, 1_000_000, 5_000_000];

/// The UPF's numbers of sessions in a full run.
const SESSIONS: [usize; 3] = [1, 8000, 1_000_000];

/// Likewise of range rules. Finding flows that miss more than the last would take too long.
const RANGE_RULES: [usize; 3] = [100, 1000, 10_000];

#[derive(Clone, Debug)]
pub struct Options {
    /// Prefixes of [`WORKLOADS`]; none selects all.
    pub only: Vec<String>,
    /// The table sizes of the workloads that have several; none selects the usual ones.
    pub entries: Vec<usize>,
    /// A file of `twinpath build` to time. With it, an empty `only` selects nothing.
    pub function: Option<std::path::PathBuf>,
    /// Small tables and few rounds, to see that it works.
    pub quick: bool,
    /// How often each figure is measured, on the same tables.
    pub repeats: usize,
}

struct Bench<'a> {
    dataplane: Dataplane,
    network: Network,
    effort: Effort,
    report: Report,
    progress: &'a mut dyn Write,
    /// The CPUs that the thread had before it was pinned, and gets back.
    cpus: Vec<usize>,
    /// Set where signals are blocked.
    interrupt: Option<&'a Interrupt>,
}

impl<'a> Bench<'a> {
    fn new(effort: Effort, progress: &'a mut dyn Write) -> Result<Self> {
        let dataplane = Dataplane::new(2, 2)?;
        let bench = Self {
            network: Network::new(&dataplane, &[])?,
            dataplane,
            effort,
            report: Report::new()?,
            progress,
            cpus: cpu::available()?,
            interrupt: None,
        };
        cpu::pin(&[sched_getcpu()?])?;
        Ok(bench)
    }

    fn check_interrupt(&self) -> Result<()> {
        self.interrupt.map_or(Ok(()), Interrupt::check)
    }

    /// Adds a row for each repeat.
    fn record(
        &mut self,
        workload: &str,
        [entries, flows]: [usize; 2],
        traffic: &str,
        repeats: Vec<Figures>,
    ) -> Result<()> {
        if self.report.rows.is_empty() {
            write!(self.progress, "{}", Row::heading())?;
        }
        for figures in repeats {
            let row = Row {
                workload: workload.into(),
                entries,
                flows,
                traffic: traffic.into(),
                baseline_ns: figures.baseline,
                kernel_ns: figures.kernel,
                user_ns: figures.user,
                single_baseline_ns: Some(figures.single[0]),
                single_kernel_ns: Some(figures.single[1]),
                dpdk_table: figures.dpdk.map(|it| it.0.into()),
                dpdk_ns: figures.dpdk.map(|it| it.1),
            };
            writeln!(self.progress, "{row}")?;
            self.report.rows.push(row);
        }
        Ok(())
    }
}

impl Drop for Bench<'_> {
    fn drop(&mut self) {
        let _ = cpu::pin(&self.cpus);
    }
}

/// Runs the benchmark, and writes each result to `progress` as a line of a table.
pub fn run(options: &Options, progress: &mut dyn Write) -> Result<Report> {
    let (rounds, laps, large, usual) = match options.quick {
        true => (1, 16, 10_000, &ENTRIES[..3]),
        false => (15, 64, 1_000_000, &ENTRIES[..]),
    };
    let (sizes, sessions) = match &options.entries[..] {
        [] if options.quick => (usual, &SESSIONS[..2]),
        [] => (usual, &SESSIONS[..]),
        given => (given, given),
    };
    let effort = Effort {
        repeats: options.repeats,
        rounds,
        laps,
    };
    let mut bench = Bench::new(effort, progress)?;
    writeln!(
        bench.progress,
        "{}, Linux {}",
        bench.report.cpu, bench.report.kernel
    )?;

    let wanted = |name: &str| {
        (options.only.is_empty() && options.function.is_none())
            || options.only.iter().any(|o| name.starts_with(o))
    };
    let [
        exact,
        prefixes,
        ranges,
        established,
        added,
        load,
        balancer,
        snat,
        dsr,
        nat,
        router,
        ipv6_prefixes,
        ipv6_balancer,
        tcp_balancer,
        tcp_dsr,
        tcp_nat,
        tagged,
        flood,
        nat_chain,
        upf_chain,
        uplink,
        downlink,
        setup,
        outside,
        block_list,
        cores @ ..,
    ] = WORKLOADS.map(|name| Some(name).filter(|n| wanted(n)));
    if let Some(name) = exact {
        sizes
            .iter()
            .try_for_each(|&entries| firewall::exact(&mut bench, name, entries))?;
    }
    if let Some(name) = prefixes {
        firewall::prefixes(&mut bench, name, large)?;
    }
    let given_or = |usual: &[usize]| match &options.entries[..] {
        [] => usual.to_vec(),
        given => given.to_vec(),
    };
    if let Some(name) = ranges {
        let mut sizes = given_or(&RANGE_RULES[..if options.quick { 1 } else { 3 }]);
        sizes
            .iter_mut()
            .for_each(|it| *it = RANGE_RULES[2].min(*it));
        sizes.dedup();
        for entries in sizes {
            firewall::ranges(&mut bench, name, entries)?;
        }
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
    type Workload = fn(&mut Bench<'_>, &'static str, usize) -> Result<()>;
    for (name, workload) in [
        (established, firewall::established as Workload),
        (added, firewall::added),
        (tagged, chains::tagged),
        (flood, chains::flood),
        (nat_chain, chains::of_nat),
        (upf_chain, chains::of_upf),
        (router, router::routes),
        (ipv6_prefixes, ipv6::prefixes),
        (ipv6_balancer, ipv6::sessions),
    ] {
        if let Some(name) = name {
            (flows.iter()).try_for_each(|&it| workload(&mut bench, name, it))?;
        }
    }
    for (name, mode) in [
        (tcp_balancer, Some(Mode::Dnat)),
        (tcp_dsr, Some(Mode::Dsr)),
        (tcp_nat, None),
    ] {
        if let Some(name) = name {
            (flows.iter()).try_for_each(|&it| tcp::connections(&mut bench, name, mode, it))?;
        }
    }
    if outside.is_some() {
        plugin::limiter(&mut bench, flows)?;
    }
    if let Some(path) = &options.function {
        plugin::given(&mut bench, path, flows)?;
    }
    if block_list.is_some() {
        write!(bench.progress, "\n{}", block_list::heading())?;
        for entries in given_or(&[large]) {
            block_list::compare(&mut bench, entries)?;
        }
    }
    let shared = cores.iter().zip(Shared::ALL);
    let shared: Vec<_> = shared.filter_map(|(name, it)| name.and(Some(it))).collect();
    if !shared.is_empty() && bench.cpus.len() < 2 {
        writeln!(bench.progress, "\ncores: left out, as it needs two CPUs")?;
    } else if !shared.is_empty() {
        write!(bench.progress, "\n{}", cores::heading())?;
        let usual = &[1000, large][usize::from(options.quick)..];
        for function in shared {
            for entries in given_or(usual) {
                cores::compare(&mut bench, function, entries)?;
            }
        }
    }
    // Last, as it takes over the signals.
    if setup.is_some() {
        let setup = setup::sessions(if options.quick { 10_000 } else { 1_000_000 })?;
        writeln!(bench.progress, "\n{setup}")?;
        bench.report.setup = Some(setup);
    }
    Ok(bench.report.clone())
}
