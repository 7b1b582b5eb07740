//! What `upf sessions` reports. The field names are those of its JSON, and are kept.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::Node;
use crate::n4::{Count, Seid, UserPlane};
use crate::rules::{Action, Endpoint, Far, Filter, Interface, Pdr, Qer, Rules};

/// The most sessions in a page. PFCP waits while one is made.
const PAGE_LEN: usize = 128;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pick {
    All,
    /// The one that we know by this SEID.
    Seid(u64),
    /// The one with this local TEID.
    Teid(u32),
    /// The one whose subscriber has this address.
    Ue(IpAddr),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Page {
    /// How many sessions the UPF has, listed or not.
    pub total: usize,
    pub sessions: Vec<ListedSession>,
    /// Where the next page begins, if there is one.
    pub next: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedSession {
    /// Our name for it.
    pub seid: u64,
    /// None for a static session.
    pub smf: Option<IpAddr>,
    /// The SMF's name for it.
    pub smf_seid: Option<u64>,
    pub ue: Vec<IpAddr>,
    /// The name of its data network, if that has one.
    pub network: Option<String>,
    /// What is held for it now.
    pub buffered: Traffic,
    /// In the order in which they are tried.
    pub pdrs: Vec<PdrRule>,
    /// Forwarding action rules.
    pub fars: Vec<FarRule>,
    /// QoS enforcement rules.
    pub qers: Vec<QerRule>,
    /// Usage reporting rules.
    pub urrs: Vec<UrrRule>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PdrRule {
    pub id: u16,
    /// The lowest wins.
    pub precedence: u32,
    /// `access`, `core` or `smf`.
    pub from: String,
    /// Our end of the tunnel that packets come in, if they come in one.
    pub teid: Option<u32>,
    /// Any of these; or any QFI, if there are none.
    pub qfis: Vec<u8>,
    /// Any of these, each from the packet's source to its destination; or any packet.
    pub filters: Option<Vec<String>>,
    pub far: u32,
    pub qers: Vec<u32>,
    pub urrs: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FarRule {
    pub id: u32,
    /// `forward`, `buffer` or `drop`: what happens to a packet now.
    pub action: String,
    /// The SMF hears of the first packet that is buffered.
    pub notify: bool,
    /// `access`, `core` or `smf`.
    pub to: String,
    /// The far end of the tunnel, if there is one.
    pub peer: Option<IpAddr>,
    pub peer_teid: Option<u32>,
    /// What packets are marked with.
    pub dscp: Option<u8>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QerRule {
    pub id: u32,
    pub qfi: Option<u8>,
    pub uplink_open: bool,
    pub downlink_open: bool,
    /// The maximum bit rate, if there is one.
    pub uplink_kbps: Option<u64>,
    /// The maximum bit rate, if there is one.
    pub downlink_kbps: Option<u64>,
}

/// A usage reporting rule, and all that it has counted, reported or not.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UrrRule {
    pub id: u32,
    /// It also counts what a QER then drops.
    pub before_qos: bool,
    pub uplink: Traffic,
    pub downlink: Traffic,
}

/// Subscribers' IP packets.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Traffic {
    pub packets: u64,
    /// Their size, without tunnel headers.
    pub bytes: u64,
}

impl From<Count> for Traffic {
    fn from(Count { packets, bytes }: Count) -> Self {
        Self { packets, bytes }
    }
}

pub(super) fn page(node: &mut Node, pick: Pick, from: usize, limit: usize) -> Page {
    let limit = limit.min(PAGE_LEN);
    let mut found: Vec<_> = match pick {
        Pick::All => node.sessions_from(from).take(limit + 1).collect(),
        Pick::Seid(seid) => Vec::from_iter(node.session(Seid(seid))),
        Pick::Teid(teid) => Vec::from_iter(node.session_with_teid(teid)),
        Pick::Ue(address) => Vec::from_iter(node.session_with_address(address)),
    };
    let next = found.get(limit).map(|session| session.seid.slot());
    found.truncate(limit);
    let sessions = found.into_iter().map(|info| {
        let rules = info.rules;
        let network = node.settings().networks.get(usize::from(rules.network));
        let urrs = rules.urrs.iter().map(|urr| (urr.id, urr.before_qos));
        let session = ListedSession {
            seid: info.seid.0,
            smf: info.smf.map(|smf| smf.ip()),
            smf_seid: info.smf_seid,
            ue: rules.subscriber.addresses().collect(),
            network: network
                .map(|it| it.instance.clone())
                .filter(|it| !it.is_empty()),
            buffered: node.plane().buffered(info.seid).into(),
            pdrs: rules.pdrs.iter().map(|it| pdr(rules, it)).collect(),
            fars: rules.fars.iter().map(far).collect(),
            qers: rules.qers.iter().map(qer).collect(),
            urrs: Vec::new(),
        };
        (session, urrs.collect())
    });
    let uncounted: Vec<(ListedSession, Vec<_>)> = sessions.collect();
    let sessions = uncounted.into_iter().map(|(mut session, urrs)| {
        for (id, before_qos) in urrs {
            let (plane, seid) = (node.plane_mut(), Seid(session.seid));
            let usage = plane.usage(seid, id).plus(plane.dropped(seid, id));
            session.urrs.push(UrrRule {
                id,
                before_qos,
                uplink: usage.uplink.into(),
                downlink: usage.downlink.into(),
            });
        }
        session
    });
    Page {
        sessions: sessions.collect(),
        total: node.session_count(),
        next,
    }
}

fn side(interface: Interface) -> String {
    let name = match interface {
        Interface::Access => "access",
        Interface::Core => "core",
        Interface::ControlPlane => "smf",
    };
    name.into()
}

fn pdr(rules: &Rules, pdr: &Pdr) -> PdrRule {
    let qers = pdr.qers.iter().map(|&at| rules.qers[usize::from(at)].id);
    let urrs = pdr.urrs.iter().map(|&at| rules.urrs[usize::from(at)].id);
    PdrRule {
        id: pdr.id,
        precedence: pdr.precedence,
        from: side(pdr.source),
        teid: pdr.teid,
        qfis: (0..64).filter(|qfi| (pdr.qfis >> qfi) & 1 == 1).collect(),
        filters: (pdr.filters.as_ref()).map(|all| all.iter().map(filter).collect()),
        far: rules.far(pdr).id,
        qers: qers.collect(),
        urrs: urrs.collect(),
    }
}

/// In the words of the firewall's rules, as far as they go.
fn filter(filter: &Filter) -> String {
    let end = |end: Endpoint| {
        let address = end.prefix.map_or("any".into(), |prefix| prefix.to_string());
        match end.ports.map(|ports| (ports.first, ports.last)) {
            None => address,
            Some((first, last)) if first == last => format!("{address} port {first}"),
            Some((first, last)) => format!("{address} port {first}-{last}"),
        }
    };
    let words = [
        (filter.protocol).map(|it| twinpath_rules::rule::Protocol::Number(it).to_string()),
        Some(format!(
            "from {} to {}",
            end(filter.source),
            end(filter.destination)
        )),
        (filter.tos).map(|tos| format!("tos {:#04x}/{:#04x}", tos.value, tos.mask)),
        filter.spi.map(|spi| format!("spi {spi}")),
        filter.flow_label.map(|label| format!("label {label}")),
    ];
    words.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn far(far: &Far) -> FarRule {
    let action = match far.action {
        _ if far.buffers() => "buffer",
        Action::Drop => "drop",
        _ => "forward",
    };
    FarRule {
        id: far.id,
        action: action.into(),
        notify: far.notify,
        to: side(far.destination),
        peer: far.tunnel.map(|tunnel| tunnel.address),
        peer_teid: far.tunnel.map(|tunnel| tunnel.teid),
        dscp: far.dscp,
    }
}

fn qer(qer: &Qer) -> QerRule {
    let limit = |kbps| Some(kbps).filter(|&kbps| kbps > 0);
    QerRule {
        id: qer.id,
        qfi: qer.qfi,
        uplink_open: qer.uplink_open,
        downlink_open: qer.downlink_open,
        uplink_kbps: limit(qer.uplink_kbps),
        downlink_kbps: limit(qer.downlink_kbps),
    }
}
