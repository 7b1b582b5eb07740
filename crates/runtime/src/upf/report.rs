//! The UPF's part of `status` and `replay`. The field names are those of the JSON, and are kept.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::Node;
use crate::status::Counts;

/// The user plane function.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpfStatus {
    /// Static ones included.
    pub sessions: usize,
    /// The room for them.
    pub max_sessions: u32,
    /// The memory of the data path's tables.
    pub bytes: u64,
    /// Held for idle subscribers now.
    pub buffered_packets: u64,
    /// Their size.
    pub buffered_bytes: u64,
    /// The far ends of the tunnels.
    pub gtpu_peers: u64,
    /// Those of them that do not answer echo requests.
    pub silent_gtpu_peers: u64,
    /// The associated SMFs.
    pub smfs: Vec<Smf>,
    /// What PFCP and the slow path have done since the start. Those that are zero are left out.
    pub counts: Counts,
    /// The latest PFCP request that was refused, and why.
    pub last_refusal: Option<String>,
}

/// An SMF.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Smf {
    /// What it calls itself.
    pub node_id: String,
    /// Where it set up its association from.
    pub address: SocketAddr,
    /// False while our requests go unanswered.
    pub reachable: bool,
    /// How many it has.
    pub sessions: usize,
}

impl UpfStatus {
    pub(super) fn of(node: &Node) -> Self {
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

    pub(super) fn count(&mut self, name: &str, value: u64) {
        if value > 0 {
            self.counts.insert(name.into(), value);
        }
    }
}
