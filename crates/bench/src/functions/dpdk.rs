//! DPDK's tables as peers of the user engine, in the program that `make bench-dpdk` builds.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use ipnet::{IpNet, Ipv4Net};
use twinpath_datapath::Verdict;
use twinpath_datapath::bench::LAP;
use twinpath_datapath::layout::bench_fields;
use twinpath_lab::Process;
use twinpath_rules::rule::{Protocol, Rule};

const PROGRAM: &str = "TWINPATH_DPDK_TABLES";

/// As in `c/dpdk_tables.c`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct RawRule {
    address: [u32; 2],
    first_port: [u16; 2],
    last_port: [u16; 2],
    length: [u8; 2],
    protocol: u16,
}

/// The IPv4 rules of a firewall, for one kind of table.
pub(super) struct DpdkRules {
    table: &'static str,
    rules: Vec<RawRule>,
}

impl DpdkRules {
    pub fn new(table: &'static str, rules: &[Rule]) -> Self {
        let raw = |rule: &Rule| {
            let ends = [rule.from, rule.to];
            let [from, to] = ends.map(|end| match end.net {
                Some(IpNet::V6(_)) => None,
                Some(IpNet::V4(net)) => Some(net),
                None => Some(Ipv4Net::default()),
            });
            let nets = [from?, to?];
            Some(RawRule {
                address: nets.map(|it| it.addr().to_bits()),
                length: nets.map(|it| it.prefix_len()),
                first_port: ends.map(|end| end.ports.map_or(0, |it| it.first)),
                last_port: ends.map(|end| end.ports.map_or(u16::MAX, |it| it.last)),
                protocol: match rule.protocol {
                    Protocol::Number(number) => number.into(),
                    _ => 0,
                },
            })
        };
        let rules = rules.iter().filter_map(raw).collect();
        Self { table, rules }
    }

    /// `None` unless the environment names the program. It shares this thread's CPU.
    pub fn start(&self, frame: &[u8], sequence: &[bench_fields]) -> Result<Option<Dpdk>> {
        let Some(program) = std::env::var_os(PROGRAM) else {
            return Ok(None);
        };
        let mut command = Command::new(program);
        (command.arg(self.table).stdin(Stdio::piped())).stdout(Stdio::piped());
        let mut peer = Dpdk {
            table: self.table,
            process: Process::spawn(&mut command)?,
        };
        let counts = [self.rules.len() as u32, sequence.len() as u32];
        let input = [
            cast_slice(&counts),
            frame,
            cast_slice(&self.rules),
            cast_slice(sequence),
        ];
        input.into_iter().try_for_each(|it| peer.send(it))?;
        Ok(Some(peer))
    }
}

pub(super) struct Dpdk {
    pub table: &'static str,
    process: Process,
}

impl Dpdk {
    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        let input = self.process.stdin.as_mut().expect("it is a pipe");
        (input.write_all(bytes)).with_context(|| format!("{} has failed", self.table))
    }

    /// So many laps with lookups, and as many of its driver alone.
    pub fn turn(&mut self, laps: usize, verdict: Verdict) -> Result<[Vec<Duration>; 2]> {
        self.send(&(laps as u32).to_ne_bytes())?;
        let (mut words, table) = (vec![0u64; 2 * laps + 1], self.table);
        let output = self.process.stdout.as_mut().expect("it is a pipe");
        (output.read_exact(cast_slice_mut(&mut words)))
            .with_context(|| format!("{table} has failed"))?;
        let misses = u64::from(verdict != Verdict::Drop) * (laps * LAP) as u64;
        ensure!(words.pop() == Some(misses), "{table} gave a wrong verdict");
        let turns: [_; 2] = words.split_at(laps).into();
        Ok(turns.map(|it| it.iter().copied().map(Duration::from_nanos).collect()))
    }
}
