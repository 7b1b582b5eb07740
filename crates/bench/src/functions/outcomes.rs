//! A report as experiments of a result file. Its rows of the same kind are repeats.

use twinpath_cli::table::grouped;

use super::Report;
use crate::results::{Better, Machine, Metric, Note, Outcome, Parameter, Results, Row};

const BASELINE: &str = "BPF hash map";
const NS: &str = "ns/packet";

fn name_of(workload: &str) -> String {
    format!("cost-{}", workload.trim_end_matches("-exact"))
}

/// The experiment of a workload, with no figures yet.
pub(super) fn empty(workload: &str) -> Outcome {
    let (title, parameter) = match workload {
        "firewall-exact" => ("exact rules, with a flow for each", "rules"),
        "firewall-prefixes" => ("prefixes", "rules"),
        "firewall-ranges" => ("port ranges", "rules"),
        "firewall-tracked" => ("`allow established`", "sessions"),
        "balancer" => ("the balancer", "sessions"),
        "balancer-snat" => ("the balancer with snat", "sessions"),
        "balancer-dsr" => ("the balancer with dsr", "sessions"),
        "nat" => ("NAT", "sessions"),
        "router" => ("the router, with a flow for each route", "routes"),
        "ipv6-prefixes" => ("IPv6 prefixes, with a flow for each", "rules"),
        "ipv6-balancer" => ("the balancer in IPv6", "sessions"),
        "tcp-balancer" => ("TCP through the balancer", "sessions"),
        "tcp-dsr" => ("TCP through the balancer with dsr", "sessions"),
        "tcp-nat" => ("TCP through NAT", "sessions"),
        "firewall-added" => ("hosts that `rule add` has banned", "rules"),
        "vlan-balancer" => ("the balancer, on frames with a VLAN tag", "sessions"),
        "new-sessions" => ("new sessions in the balancer's full table", "sessions"),
        "chain-nat" => ("a stateful firewall, then NAT", "sessions"),
        "chain-upf" => (
            "the UPF's uplink, a stateful firewall, then NAT",
            "sessions",
        ),
        "upf-uplink" => ("the UPF's uplink, at 512 bytes", "sessions"),
        "upf-downlink" => ("the UPF's downlink, at 512 bytes", "sessions"),
        "block-list" => ("mixed IPv4 prefixes beside as many exact rules", "rules"),
        "cores" => ("two cores with shared tables, against one", ""),
        "outside" => ("functions that were built outside", "flows"),
        other => (other, "entries"),
    };
    let note = match workload {
        "upf-uplink" | "upf-downlink" => {
            Some("the baseline is a yardstick and not the same job: a firewall of 1,000 rules")
        }
        "ipv6-prefixes" => Some("the baseline's map is an LPM trie"),
        "router" => Some("the baseline has no map, and asks bpf_fib_lookup"),
        "cores" => Some("unshared is the speedup of a loop that shares nothing"),
        _ => None,
    };
    let has_baseline = !["block-list", "cores", "outside"].contains(&workload);
    Outcome {
        name: name_of(workload),
        title: format!("function cost of {title}"),
        parameter: (!parameter.is_empty()).then(|| Parameter {
            name: parameter.into(),
            unit: String::new(),
            logarithmic: true,
        }),
        baseline: has_baseline.then(|| BASELINE.into()),
        metrics: Vec::new(),
        rows: Vec::new(),
        notes: note.map(Note::remark).into_iter().collect(),
    }
}

#[derive(Default)]
struct Outcomes(Vec<Outcome>);

/// A metric's name, its unit, which way it is better, and a figure if there is one.
type Figure<'a> = (&'a str, &'a str, Better, Option<f64>);

/// The first of `list` that `fits`, which is made if there is none.
fn entry<T>(list: &mut Vec<T>, fits: impl Fn(&T) -> bool, make: impl Fn() -> T) -> &mut T {
    let at = list.iter().position(fits).unwrap_or_else(|| {
        list.push(make());
        list.len() - 1
    });
    &mut list[at]
}

impl Outcomes {
    /// Adds a repeat to a contender, whose name ends with its engine.
    fn add(&mut self, workload: &str, at: Option<usize>, contender: &str, figures: &[Figure]) {
        let (name, at) = (name_of(workload), at.map(|at| at as f64));
        let outcome = entry(&mut self.0, |it| it.name == name, || empty(workload));
        let mode = match contender.ends_with("user") || contender.starts_with("rte_") {
            true => "batches in memory",
            false => "BPF_PROG_TEST_RUN",
        };
        let new = || Row {
            at,
            contender: contender.into(),
            mode: mode.into(),
            ..Row::default()
        };
        let is_it = |row: &Row| row.at == at && row.contender == contender;
        let row = entry(&mut outcome.rows, is_it, new);
        for &(name, unit, better, value) in figures {
            let Some(value) = value.filter(|value| value.is_finite()) else {
                row.note(Note::remark("the machine was too busy for some figures"));
                continue;
            };
            let new = || Metric::new(name, unit, better);
            entry(&mut outcome.metrics, |it| it.name == name, new);
            let repeats = row.values.entry(name.into()).or_default();
            repeats.push((value * 1000.0).round() / 1000.0);
        }
    }
}

impl Report {
    pub(super) fn outcomes(&self) -> Vec<Outcome> {
        use Better::{Higher, Lower, Neither};
        let mut all = Outcomes::default();
        for row in &self.rows {
            let name = format!("{}_single", row.traffic);
            for (contender, ns, single) in [
                ("kernel", row.kernel_ns, row.single_kernel_ns),
                ("user", row.user_ns, None),
                (BASELINE, row.baseline_ns, row.single_baseline_ns),
            ] {
                let mut figures = vec![(&row.traffic[..], NS, Lower, Some(ns))];
                figures.extend(single.map(|_| (&name[..], NS, Lower, single)));
                all.add(&row.workload, Some(row.entries), contender, &figures);
            }
            if let Some(table) = &row.dpdk_table {
                let figures = [(&row.traffic[..], NS, Lower, row.dpdk_ns)];
                all.add(&row.workload, Some(row.entries), table, &figures);
            }
        }
        for it in &self.block_list {
            let names = ["ratio", "prefixes", "exact"].map(|of| format!("{}_{of}", it.traffic));
            let ratio = it.prefixes_ns / it.exact_ns;
            let figures = [
                (&names[0][..], "prefixes/exact", Lower, Some(ratio)),
                (&names[1], NS, Lower, Some(it.prefixes_ns)),
                (&names[2], NS, Lower, Some(it.exact_ns)),
            ];
            all.add("block-list", Some(it.entries), &it.engine, &figures);
        }
        for it in &self.cores {
            let figures = [
                ("speedup", "times one core", Higher, it.speedup),
                ("unshared", "times one core", Neither, it.unshared_speedup),
                ("alone", NS, Lower, Some(it.alone_ns)),
                ("together", NS, Lower, it.together_ns),
            ];
            let entries = grouped(it.entries as u64);
            let contender = format!("{} {entries} {}", it.workload, it.engine);
            all.add("cores", None, &contender, &figures);
        }
        for it in &self.outside {
            for (build, ns) in [
                ("kernel", Some(it.kernel_ns)),
                ("user", Some(it.user_ns)),
                ("built in, kernel", it.built_in_kernel_ns),
                ("built in, user", it.built_in_user_ns),
            ] {
                if ns.is_some() {
                    let contender = format!("{} {build}", it.function);
                    all.add(
                        "outside",
                        Some(it.flows),
                        &contender,
                        &[("cost", NS, Lower, ns)],
                    );
                }
            }
        }
        if let Some(it) = &self.loading {
            let figures = [
                ("loading", "s", Lower, Some(it.seconds)),
                ("memory", "bytes/rule", Lower, Some(it.bytes_per_rule)),
            ];
            all.control(
                "firewall-load",
                "exact rules from a file",
                it.rules,
                &figures,
            );
        }
        if let Some(it) = &self.setup {
            let bytes = "bytes/session";
            let figures = [
                ("setup", "sessions/s", Higher, Some(it.sessions_per_second)),
                ("tables", bytes, Lower, Some(it.table_bytes_per_session)),
                ("process", bytes, Lower, Some(it.process_bytes_per_session)),
            ];
            all.control(
                "upf-setup",
                "sessions over PFCP",
                it.sessions as usize,
                &figures,
            );
        }
        all.0
    }

    /// What a report does not record is left empty.
    pub(crate) fn into_results(self) -> Results {
        let experiments = self.outcomes();
        let rows = experiments.iter().flat_map(|outcome| &outcome.rows);
        let repeats = rows.flat_map(|row| row.values.values()).map(Vec::len).max();
        let machine = Machine {
            cpu: self.cpu,
            cpus: 0,
            kernel: self.kernel,
            driver: String::new(),
            ports: Vec::new(),
        };
        Results {
            format: crate::results::FORMAT.into(),
            version: crate::results::VERSION,
            twinpath: String::new(),
            command: "functions".into(),
            started: 0,
            complete: true,
            machine,
            generator: None,
            repeats: repeats.unwrap_or(1) as u32,
            trial_seconds: 0.0,
            notes: Vec::new(),
            experiments,
        }
    }
}

impl Outcomes {
    /// Adds an experiment that times no packets.
    fn control(&mut self, workload: &str, what: &str, entries: usize, figures: &[Figure]) {
        let mut own = Self::default();
        own.add(workload, Some(entries), "twinpath", figures);
        for mut outcome in own.0 {
            (outcome.title, outcome.baseline) = (format!("loading {what}"), None);
            outcome.rows[0].mode.clear();
            self.0.push(outcome);
        }
    }
}
