//! The UPF's part of `status`, `replay` and the metrics. The field names are those of the JSON, and are kept.

use std::io::Write;
use std::net::SocketAddr;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use twinpath_cli::table::{Table, counts, grouped};
use twinpath_core::stats::Stats;
use twinpath_core::status::{Counts, Part, Parts};

use crate::config::UPF;
use crate::n4::Node;
use crate::plane::Plane;

twinpath_core::metrics! {
    UPF_PACKETS = "upf_buffered_packets" []
        "Packets held for idle subscribers.";
    UPF_BYTES = "upf_buffered_bytes" []
        "Bytes held for idle subscribers.";
    UPF_PEERS = "upf_peers" [protocol, state]
        "SMFs and tunnel peers, by whether they answer.";
    UPF_EVENTS = "upf_events_total" [event]
        "What PFCP and the UPF's slow path have done.";
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpfStatus {
    /// Static ones included.
    pub sessions: usize,
    pub max_sessions: u32,
    /// The memory of the data path's tables.
    pub bytes: u64,
    /// Held for idle subscribers now.
    pub buffered_packets: u64,
    pub buffered_bytes: u64,
    /// The far ends of the tunnels.
    pub gtpu_peers: u64,
    /// Those of them that do not answer echo requests.
    pub silent_gtpu_peers: u64,
    pub smfs: Vec<Smf>,
    /// What PFCP and the slow path have done since the start. Those that are zero are left out.
    pub counts: Counts,
    /// The latest PFCP request that was refused, and why.
    pub last_refusal: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Smf {
    /// What it calls itself.
    pub node_id: String,
    /// Where it set up its association from.
    pub address: SocketAddr,
    /// False while our requests go unanswered.
    pub reachable: bool,
    pub sessions: usize,
}

impl UpfStatus {
    pub(crate) fn of(node: &Node<Plane>) -> Self {
        let (pfcp, path) = (node.counters(), node.plane().stats());
        let smfs = node.peers().map(|peer| Smf {
            node_id: peer.node_id,
            address: peer.address,
            reachable: peer.reachable,
            sessions: peer.sessions,
        });
        let mut status = Self {
            sessions: node.session_count(),
            max_sessions: node.settings().max_sessions,
            bytes: path.table_bytes,
            buffered_packets: path.buffered_packets,
            buffered_bytes: path.buffered_bytes,
            gtpu_peers: path.peers,
            silent_gtpu_peers: path.silent_peers,
            smfs: smfs.collect(),
            counts: Counts::new(),
            last_refusal: pfcp.last_refusal.clone(),
        };
        for (name, value) in [
            ("pfcp.received", pfcp.received.values().sum()),
            ("pfcp.sent", pfcp.sent.values().sum()),
            ("pfcp.forbidden", pfcp.forbidden),
            ("pfcp.malformed", pfcp.malformed),
            ("pfcp.unexpected", pfcp.unexpected),
            ("pfcp.duplicates", pfcp.duplicates),
            ("pfcp.replies_limited", pfcp.rate_limited),
            ("pfcp.retransmissions", pfcp.retransmissions),
            ("pfcp.unanswered", pfcp.unanswered),
            ("pfcp.reports_refused", pfcp.reports_refused),
            ("pfcp.reports_withheld", pfcp.reports_withheld),
            ("pfcp.sessions_replaced", pfcp.sessions_replaced),
            ("pfcp.peer_restarts", pfcp.peer_restarts),
            ("buffer.released", path.released),
            ("buffer.dropped", path.buffer_drops),
            ("gtpu.echoes_answered", path.echoes_answered),
            ("gtpu.error_indications_sent", path.error_indications_sent),
            (
                "gtpu.error_indications_received",
                path.error_indications_received,
            ),
            ("gtpu.end_markers_sent", path.end_markers_sent),
            ("gtpu.replies_limited", path.replies_limited),
            ("gtpu.malformed", path.malformed),
            ("gtpu.forbidden", path.forbidden),
        ] {
            status.count(name, value);
        }
        for (cause, &value) in &pfcp.refused {
            status.count(&format!("pfcp.refused.cause_{cause}"), value);
        }
        status
    }

    pub(crate) fn count(&mut self, name: &str, value: u64) {
        if value > 0 {
            self.counts.insert(name.into(), value);
        }
    }
}

impl Part for UpfStatus {
    const KEY: &str = UPF;
}

pub(crate) fn report(upf: &UpfStatus, stats: &mut Stats) {
    stats.part(upf);
    stats.table(
        UPF,
        "sessions",
        upf.sessions as u64,
        upf.max_sessions as usize,
        None,
    );
    stats.metric(&UPF_PACKETS, [], upf.buffered_packets);
    stats.metric(&UPF_BYTES, [], upf.buffered_bytes);
    let silent_smfs = upf.smfs.iter().filter(|smf| !smf.reachable).count();
    for (protocol, all, silent) in [
        ("pfcp", upf.smfs.len() as u64, silent_smfs as u64),
        ("gtpu", upf.gtpu_peers, upf.silent_gtpu_peers),
    ] {
        stats.metric(
            &UPF_PEERS,
            [&protocol, &"answering"],
            all.saturating_sub(silent),
        );
        stats.metric(&UPF_PEERS, [&protocol, &"silent"], silent);
    }
    for (event, count) in &upf.counts {
        stats.metric(&UPF_EVENTS, [event], *count);
    }
}

pub(crate) fn show(parts: &Parts, out: &mut dyn Write) -> Result<()> {
    let Some(upf) = parts.get::<UpfStatus>()? else {
        return Ok(());
    };
    let [sessions, most] = [upf.sessions as u64, upf.max_sessions.into()].map(grouped);
    let [packets, bytes] = [upf.buffered_packets, upf.buffered_bytes].map(grouped);
    let mib = upf.bytes as f64 / f64::from(1 << 20);
    writeln!(
        out,
        "\nupf: sessions {sessions} of {most}, memory {mib:.1} MiB, \
         buffered packets {packets} ({bytes} bytes)"
    )?;
    let [peers, silent] = [upf.gtpu_peers, upf.silent_gtpu_peers].map(grouped);
    writeln!(out, "tunnel peers {peers}, not answering {silent}")?;
    let mut table = Table::new(["SMF", "address", ">sessions", ""]);
    for smf in &upf.smfs {
        let state = if smf.reachable { "" } else { "not answering" };
        let sessions = grouped(smf.sessions as u64);
        table.row([&smf.node_id, &smf.address, &sessions, &state]);
    }
    if !upf.smfs.is_empty() {
        write!(out, "{table}")?;
    }
    counts(out, "upf event", &upf.counts)?;
    let mut refusal = upf.last_refusal.iter();
    Ok(refusal.try_for_each(|text| writeln!(out, "\nlast refused: {text}"))?)
}
