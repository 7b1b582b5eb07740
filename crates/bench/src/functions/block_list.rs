//! A block list of mixed IPv4 prefixes beside as many exact rules, in turns.
//!
//! Each firewall gets a flow for every one of its rules, so neither has a smaller part of its
//! tables in use than the other.

use std::collections::HashSet;
use std::fmt::{self, Display};

use anyhow::{Result, ensure};
use fastrand::Rng;
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use twinpath_cli::table::grouped;
use twinpath_datapath::Verdict;
use twinpath_datapath::bench::{self, Driver};
use twinpath_datapath::user::CpuSlot;
use twinpath_firewall::tables::compile;
use twinpath_rules::rule::{Action, Rule};

use super::Bench;
use super::contest::{Chains, UserDriver};
use super::firewall::{blocking, exact_rule, random_flows, within};
use super::traffic::{self, Flow, random_endpoint};

/// Nanoseconds a packet in one engine. The field names are those of the JSON, and are kept.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Costs {
    /// Of each firewall, and as many flows.
    pub entries: usize,
    pub traffic: String,
    pub engine: String,
    pub exact_ns: f64,
    pub prefixes_ns: f64,
}

pub(super) fn heading() -> String {
    format!(
        "block-list: ns per packet with a flow for each rule, and how many times the cost of\n\
         exact rules that of as many mixed IPv4 prefixes is.\n\n\
         {:>9} {:7} {:6} {:>8} {:>15}\n",
        "entries", "traffic", "engine", "exact", "prefixes"
    )
}

impl Display for Costs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (exact, prefixes) = (self.exact_ns, self.prefixes_ns);
        write!(
            f,
            "{:>9} {:7} {:6} {exact:8.1} {prefixes:8.1} {:5.2}x",
            grouped(self.entries as u64),
            self.traffic,
            self.engine,
            prefixes / exact
        )
    }
}

/// All different: mostly hosts and /24s, and a sixth of every length from /16.
fn mixed_prefixes(count: usize, rng: &mut Rng) -> Vec<Ipv4Net> {
    let random = || {
        let length = match rng.u8(..18) {
            ..10 => 32,
            10..15 => 24,
            _ => rng.u8(16..=31),
        };
        Ipv4Net::new_assert(*random_endpoint(rng).ip(), length).trunc()
    };
    let mut seen = HashSet::with_capacity(count);
    let nets = std::iter::repeat_with(random).filter(|net| seen.insert(*net));
    nets.take(count).collect()
}

/// As many flows as there are `nets`, from none of them.
fn unlisted(nets: &[Ipv4Net], rng: &mut Rng) -> Vec<Flow> {
    let mut outermost = nets.to_vec();
    outermost.sort_unstable_by_key(|net| (net.network(), net.prefix_len()));
    outermost.dedup_by(|inner, outer| outer.contains(&*inner));
    let is_unlisted = |flow: &Flow| {
        let after = outermost.partition_point(|net| net.network() <= *flow.src.ip());
        after == 0 || !outermost[after - 1].contains(flow.src.ip())
    };
    let flows = random_flows(rng).filter(is_unlisted);
    flows.take(nets.len()).collect()
}

pub(super) fn compare(bench: &mut Bench<'_>, entries: usize) -> Result<()> {
    let rng = &mut Rng::with_seed(8);
    let exact_hits: Vec<_> = random_flows(rng).take(entries).collect();
    let rules: Vec<_> = exact_hits.iter().map(exact_rule).collect();
    let exact = compile(&bench.dataplane, Action::Allow, &rules)?;
    drop(rules);

    let nets = mixed_prefixes(entries, rng);
    let rules: Vec<_> = nets.iter().map(|&net| blocking(net.into())).collect();
    let aim = |rule: &Rule| Flow {
        src: within(&rule.from, rng),
        dst: random_endpoint(rng),
    };
    let prefix_hits: Vec<_> = rules.iter().map(aim).collect();
    let prefixes = compile(&bench.dataplane, Action::Allow, &rules)?;
    drop(rules);

    let misses = unlisted(&nets, rng);
    let chains = [
        bench.chains(exact.instance())?,
        bench.chains(prefixes.instance())?,
    ];
    for (traffic, verdict, flows) in [
        ("hits", Verdict::Drop, [&exact_hits[..], &prefix_hits]),
        ("misses", Verdict::Linux, [&misses[..]; 2]),
    ] {
        let others = bench.others(verdict);
        let repeats = time(bench, &chains, flows)?;
        ensure!(
            bench.others(verdict) == others,
            "an engine gave a wrong verdict"
        );
        for (at, engine) in ["kernel", "user"].into_iter().enumerate() {
            for [nothing, exact, prefixes] in repeats.iter().map(|engines| engines[at]) {
                let costs = Costs {
                    entries,
                    traffic: traffic.into(),
                    engine: engine.into(),
                    exact_ns: exact - nothing,
                    prefixes_ns: prefixes - nothing,
                };
                writeln!(bench.progress, "{costs}")?;
                bench.report.block_list.push(costs);
            }
        }
    }
    Ok(())
}

/// For each repeat and engine: its driver alone, and with each of `chains`.
fn time(
    bench: &Bench<'_>,
    chains: &[Chains; 2],
    flows: [&[Flow]; 2],
) -> Result<Vec<[[f64; 3]; 2]>> {
    let (dataplane, frame, rng) = (&bench.dataplane, traffic::frame(), &mut Rng::with_seed(1));
    let sequences = flows.map(|flows| traffic::sequence(flows, rng));
    let drive = |program, at: usize| {
        let sequence = dataplane.array_of(&sequences[at])?;
        Driver::new(dataplane, program, &frame, &sequence)
    };
    let empty = bench::empty()?;
    let kernel = [
        drive(&empty, 0)?,
        drive(chains[0].program(), 0)?,
        drive(chains[1].program(), 1)?,
    ];
    let mut user = sequences.each_ref().map(|sequence| {
        let mut driver = UserDriver::new(CpuSlot::new(dataplane, 0), &frame, sequence);
        driver.skip(sequence.len() / 2);
        driver
    });
    // Every flow once, so that every verdict is checked.
    for driver in &kernel[1..] {
        driver.run(sequences[0].len() as u32)?;
    }
    let repeats = bench.medians(|laps| {
        let mut in_user = |at: usize, chain| (0..laps).map(|_| user[at].lap(chain)).collect();
        Ok([
            kernel[0].time(laps)?,
            kernel[1].time(laps)?,
            kernel[2].time(laps)?,
            in_user(0, None),
            in_user(0, Some(&chains[0].user)),
            in_user(1, Some(&chains[1].user)),
        ])
    })?;
    Ok(repeats.into_iter().map(bytemuck::cast).collect())
}
