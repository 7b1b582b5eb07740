//! The results. The field names are those of the JSON, and are kept.

use std::fmt::{self, Display};
use std::fs;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use twinpath_cli::table::grouped;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub(super) cpu: String,
    pub(super) kernel: String,
    pub(super) rows: Vec<Row>,
    pub(super) loading: Option<Loading>,
    pub(super) setup: Option<Setup>,
    #[serde(default)]
    pub(super) outside: Vec<super::plugin::Timing>,
    #[serde(default)]
    pub(super) block_list: Vec<super::block_list::Costs>,
    #[serde(default)]
    pub(super) cores: Vec<super::cores::Scaling>,
}

/// Nanoseconds a packet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Row {
    pub workload: String,
    pub entries: usize,
    pub flows: usize,
    pub traffic: String,
    pub baseline_ns: f64,
    pub kernel_ns: f64,
    pub user_ns: f64,
    /// With one packet a test run.
    pub single_baseline_ns: Option<f64>,
    pub single_kernel_ns: Option<f64>,
    pub dpdk_table: Option<String>,
    pub dpdk_ns: Option<f64>,
}

/// From a rule file to tables that both engines can use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Loading {
    pub rules: usize,
    pub seconds: f64,
    pub bytes_per_rule: f64,
}

/// Plain sessions, set up over PFCP in a running instance.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Setup {
    pub sessions: u32,
    pub sessions_per_second: f64,
    pub table_bytes_per_session: f64,
    pub process_bytes_per_session: f64,
}

impl Report {
    pub(crate) fn longest_list(&self) -> usize {
        let others = [self.outside.len(), self.block_list.len(), self.cores.len()];
        others.into_iter().fold(self.rows.len(), usize::max)
    }

    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            cpu: crate::results::cpu_model()?,
            kernel: fs::read_to_string("/proc/sys/kernel/osrelease")?
                .trim()
                .into(),
            rows: Vec::new(),
            loading: None,
            setup: None,
            outside: Vec::new(),
            block_list: Vec::new(),
            cores: Vec::new(),
        })
    }
}

impl Row {
    pub fn heading() -> String {
        format!(
            "ns per packet on one core, and how many times as fast as the baseline, a plain XDP\n\
             program with a hash map entry for each flow, which forwards by bpf_fib_lookup.\n\
             For upf rows the baseline is that of firewall-exact: hits, at 1,000 entries.\n\
             For ipv6-prefixes it is an LPM trie.\n\
             `single` is the kernel engine with one packet a test run, against the baseline likewise.\n\n\
             {:17} {:>9} {:>9} {:7} {:>8} {:>12} {:>12} {:>12}\n",
            "workload", "entries", "flows", "traffic", "baseline", "kernel", "user", "single"
        )
    }
}

impl Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            workload,
            traffic,
            baseline_ns,
            ..
        } = self;
        let [entries, flows] = [self.entries, self.flows].map(|count| grouped(count as u64));
        let beside = |(ns, baseline): (f64, f64)| format!("{ns:.1} {:5.2}x", baseline / ns);
        let [kernel, user] = [self.kernel_ns, self.user_ns].map(|ns| beside((ns, *baseline_ns)));
        let single = self.single_kernel_ns.zip(self.single_baseline_ns);
        let single = single.map(beside).unwrap_or_default();
        write!(
            f,
            "{workload:17} {entries:>9} {flows:>9} {traffic:7} {baseline_ns:8.1} {kernel:>12} {user:>12} {single:>12}"
        )?;
        match self.dpdk_table.as_ref().zip(self.dpdk_ns) {
            Some((table, ns)) => write!(f, "\n{table:>45} {ns:8.1} {:24.2}x", ns / self.user_ns),
            None => Ok(()),
        }
    }
}

impl Display for Loading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            seconds,
            bytes_per_rule,
            ..
        } = self;
        let rules = grouped(self.rules as u64);
        write!(
            f,
            "{rules} exact rules load from a file in {seconds:.2} s, and take {bytes_per_rule:.0} bytes each"
        )
    }
}

impl Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (tables, process) = (self.table_bytes_per_session, self.process_bytes_per_session);
        let [sessions, rate, all, tables, process] = [
            self.sessions.into(),
            self.sessions_per_second,
            tables + process,
            tables,
            process,
        ]
        .map(|figure| grouped(figure.round() as u64));
        write!(
            f,
            "{sessions} sessions are set up over PFCP at {rate} a second, SMF and UPF on one core,\n\
             and take {all} bytes each: {tables} in tables and {process} in the process"
        )
    }
}
