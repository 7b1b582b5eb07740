//! What the process holds, as Linux tells it.

use std::fs;

use anyhow::{Context, ensure};

use super::say;
use crate::fixture::Result;

/// The allocator's moods, and the PFCP responses that are kept for a while.
const SLACK_KIB: u64 = 2048;

pub struct Memory {
    /// Its heap, stacks and UMEM. The pages of tables become resident as it touches them, though
    /// they are there all along, and so are left out.
    process_kib: u64,
    /// Of the maps and programs that it has open.
    bpf_kib: u64,
    /// A mapping holds a table too.
    mappings: u64,
    descriptors: u64,
}

fn field(text: &str, name: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
    rest.split_whitespace().next()?.parse().ok()
}

impl Memory {
    pub fn of(pid: u32) -> Result<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let (mut bpf_bytes, mut descriptors) = (0, 0);
        for entry in fs::read_dir(format!("/proc/{pid}/fdinfo"))? {
            // One may close meanwhile.
            let info = fs::read_to_string(entry?.path()).unwrap_or_default();
            bpf_bytes += field(&info, "memlock:").unwrap_or(0);
            descriptors += 1;
        }
        Ok(Self {
            process_kib: ["RssAnon:", "RssShmem:"]
                .iter()
                .map(|name| field(&status, name))
                .sum::<Option<_>>()
                .context("it has no memory")?,
            mappings: fs::read_to_string(format!("/proc/{pid}/maps"))?
                .matches("bpf-map")
                .count() as u64,
            bpf_kib: bpf_bytes / 1024,
            descriptors,
        })
    }

    /// The first quarter is the warm-up. A leak raises the least that is held, so that is compared
    /// between the second quarter and the last.
    pub fn judge(rounds: &[Self]) -> Result<()> {
        let quarter = rounds.len() / 4;
        let parts = [
            &rounds[quarter..2 * quarter],
            &rounds[rounds.len() - quarter..],
        ];
        let least = |of: fn(&Self) -> u64| parts.map(|it| it.iter().map(of).min().unwrap_or(0));
        let [process, bpf, open] = [
            least(|it| it.process_kib),
            least(|it| it.bpf_kib),
            least(|it| it.descriptors),
        ];
        let text = format!(
            "process {} then {} KiB, BPF {} then {} KiB, descriptors {} then {}",
            process[0], process[1], bpf[0], bpf[1], open[0], open[1]
        );
        say("memory", text);
        ensure!(
            process[1] <= process[0] + SLACK_KIB,
            "the process has grown"
        );
        ensure!(bpf[0] > 0 && bpf[1] <= bpf[0], "its BPF memory has grown");
        let mapped = least(|it| it.mappings);
        ensure!(
            mapped[0] > 0 && mapped[1] <= mapped[0],
            "tables stay mapped: {mapped:?}"
        );
        // A client that is just leaving has two.
        ensure!(open[1] <= open[0] + 2, "it has leaked descriptors");
        Ok(())
    }
}
