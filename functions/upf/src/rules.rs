//! The rules of one session, checked and resolved, as plain values (TS 29.244 5.2).
//!
//! Rules refer to each other by index. Their ids are the SMF's, and may be anything.

mod filter;
mod fixed;
mod indices;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::Serialize;

pub use filter::{Endpoint, Filter, Ports, Tos};
pub use fixed::StaticSession;
pub use indices::Indices;

pub const MAX_PDRS: usize = 64;
pub const MAX_FARS: usize = 64;
pub const MAX_QERS: usize = 32;
pub const MAX_URRS: usize = 32;
/// [`Filter`]s in all the PDRs of a session.
pub const MAX_FILTERS: usize = 256;
/// QERs that one PDR names.
pub const MAX_QERS_PER_PDR: usize = 4;
/// URRs that one PDR names.
pub const MAX_URRS_PER_PDR: usize = 8;

/// The position of a data network among the configured ones. The first is the default.
pub type NetworkIndex = u16;

/// All that the data path must know of a session.
///
/// A tunnelled packet finds its session by the TEID, any other by the subscriber's address. The
/// first PDR that matches then decides.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Rules {
    /// No other session on the same network has either address.
    pub subscriber: Subscriber,
    /// Where the subscriber's addresses belong.
    pub network: NetworkIndex,
    /// How many packets the SMF suggests to buffer at most.
    pub buffer_packets: Option<u16>,
    /// Sorted by precedence, then by id.
    pub pdrs: Box<[Pdr]>,
    pub fars: Box<[Far]>,
    pub qers: Box<[Qer]>,
    pub urrs: Box<[Urr]>,
}

impl Rules {
    /// The local TEIDs, each once. No other session has any of them.
    pub fn teids(&self) -> impl Iterator<Item = u32> {
        self.pdrs.iter().enumerate().filter_map(|(at, pdr)| {
            let first = self.pdrs[..at].iter().all(|other| other.teid != pdr.teid);
            pdr.teid.filter(|_| first)
        })
    }

    /// The FAR of one of this session's PDRs.
    pub fn far(&self, pdr: &Pdr) -> &Far {
        &self.fars[usize::from(pdr.far)]
    }

    /// Whether any PDR names the URR with this id.
    pub fn uses_urr(&self, id: u32) -> bool {
        let mut named = self.pdrs.iter().flat_map(|pdr| pdr.urrs.iter());
        named.any(|&at| self.urrs[usize::from(at)].id == id)
    }

    fn qers_of<'a>(&'a self, pdr: &'a Pdr) -> impl DoubleEndedIterator<Item = &'a Qer> {
        pdr.qers.iter().map(|&at| &self.qers[usize::from(at)])
    }

    /// Whether a PDR is for a flow that the base station has yet to accept, while a later PDR has
    /// a tunnel for all packets. It may never accept it, so that one takes them meanwhile.
    pub fn is_passed_over(&self, pdr: &Pdr) -> bool {
        let far = self.far(pdr);
        let is_downlink = |it: &Pdr| {
            (it.source, it.teid, self.far(it).destination)
                == (Interface::Core, None, Interface::Access)
        };
        let takes_all = |it: &Pdr| {
            (it.filters.as_ref()).is_none_or(|all| all.contains(&Filter::default()))
                && self.far(it).tunnel.is_some()
        };
        let mut later = self.pdrs.iter().skip_while(|it| it.id != pdr.id).skip(1);
        // A FAR that buffers in silence, or a closed gate, is meant to hold the flow back.
        far.tunnel.is_none()
            && (far.notify || far.action == Action::Forward)
            && is_downlink(pdr)
            && self.qers_of(pdr).all(|qer| qer.downlink_open)
            && later.any(|it| is_downlink(it) && takes_all(it))
    }

    /// What goes into the PDU session container, if a packet of `pdr` is to get one.
    pub fn marking(&self, pdr: &Pdr) -> Option<Marking> {
        // free5GC lists the session's QER before the flow's.
        let own = |pdr: &Pdr| {
            self.qers_of(pdr).rev().find_map(|qer| {
                let (qfi, rqi, ppi) = (qer.qfi?, qer.rqi, qer.ppi);
                Some(Marking { qfi, rqi, ppi })
            })
        };
        match (pdr.source, self.far(pdr).destination) {
            // Open5GS drops a router solicitation that has a container...
            (_, Interface::ControlPlane) => None,
            // ...and names no QER for the advertisement, which a gNB drops without one.
            (Interface::ControlPlane, _) => own(pdr).or_else(|| {
                let default_first = self.pdrs.iter().rev();
                let sharing = default_first.filter(|p| p.far == pdr.far).find_map(own);
                sharing.or_else(|| self.uplink_marking(pdr))
            }),
            (Interface::Core, Interface::Access) if pdr.teid.is_none() => {
                own(pdr).or_else(|| self.uplink_marking(pdr))
            }
            _ => own(pdr),
        }
    }

    /// OAI's SMF may send no QER, and name a flow's QFI in its uplink PDR alone. That is the one
    /// with the same precedence, or else the default.
    fn uplink_marking(&self, downlink: &Pdr) -> Option<Marking> {
        let mut uplinks = self.pdrs.iter().rev().filter(|it| {
            (it.source, self.far(it).destination) == (Interface::Access, Interface::Core)
                && it.qfis != 0
        });
        let twin = uplinks
            .clone()
            .find(|it| it.precedence == downlink.precedence);
        Some(Marking {
            qfi: twin.or_else(|| uplinks.next())?.qfis.trailing_zeros() as u8,
            rqi: false,
            ppi: None,
        })
    }
}

/// The contents of a PDU session container. The fields are as in a [`Qer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marking {
    pub qfi: u8,
    /// The reflective QoS indicator.
    pub rqi: bool,
    /// The paging policy indicator.
    pub ppi: Option<u8>,
}

/// A subscriber's addresses. A session that only relays tunnels may have none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Subscriber {
    pub ipv4: Option<Ipv4Addr>,
    /// The subscriber owns the whole /64. The low half is the interface identifier of its
    /// link-local address.
    pub ipv6: Option<Ipv6Addr>,
}

impl Subscriber {
    pub fn addresses(self) -> impl Iterator<Item = IpAddr> {
        let ipv4 = self.ipv4.map(IpAddr::V4);
        ipv4.into_iter().chain(self.ipv6.map(IpAddr::V6))
    }
}

/// A side of the UPF.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Interface {
    /// Towards the subscriber. Packets from here are uplink, all others downlink.
    Access,
    /// Towards the data network, directly or through another UPF.
    Core,
    /// The SMF, through a tunnel.
    ControlPlane,
}

/// A packet detection rule. A packet matches if it meets every condition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Pdr {
    /// The SMF's name for the rule.
    pub id: u16,
    /// The lowest wins.
    pub precedence: u32,
    /// Tells uplink from downlink. It is no condition: the TEID implies it.
    pub source: Interface,
    /// The packet came in this local tunnel, never 0; or, with `None`, in no tunnel.
    pub teid: Option<u32>,
    /// The data network that a packet in no tunnel comes from.
    pub network: NetworkIndex,
    /// If this or `ipv6` is set, the packet's source (uplink) or destination (downlink) is the
    /// session's address of a family that is set.
    pub ipv4: bool,
    /// See `ipv4`.
    pub ipv6: bool,
    /// Bit `n` admits QFI `n`. With no bit set, any QFI or none will do.
    pub qfis: u64,
    /// One of these matches. `None` is no condition; an empty list matches nothing.
    pub filters: Option<Box<[Filter]>>,
    /// The SMF asked to remove the GTP-U, UDP and IP headers.
    pub remove_tunnel: bool,
    /// The SMF asked not to carry the PDU session container over into the next tunnel.
    pub remove_container: bool,
    /// An index into [`Rules::fars`].
    pub far: u8,
    /// Indices into [`Rules::qers`]. All of them apply.
    pub qers: Indices<MAX_QERS_PER_PDR>,
    /// Indices into [`Rules::urrs`]. All of them count.
    pub urrs: Indices<MAX_URRS_PER_PDR>,
}

/// The far end of a GTP-U tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Tunnel {
    pub address: IpAddr,
    /// The peer's TEID.
    pub teid: u32,
}

/// What a FAR does with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Drop,
    Forward,
    /// Keep it until the FAR changes.
    Buffer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Far {
    /// The SMF's name for the rule.
    pub id: u32,
    /// As the SMF gave it; see also [`Far::buffers`].
    pub action: Action,
    /// The SMF wants to hear of the first packet that is buffered.
    pub notify: bool,
    pub destination: Interface,
    /// The data network for packets that go to the core in no tunnel.
    pub network: NetworkIndex,
    /// The tunnel to send in. It may linger while the FAR drops or buffers.
    pub tunnel: Option<Tunnel>,
    /// For the outermost IP header that is sent, 0 to 63.
    pub dscp: Option<u8>,
}

impl Far {
    /// Whether packets wait. They also do when told to go where only a tunnel leads before that
    /// tunnel is known, which is how free5GC starts a session.
    pub fn buffers(&self) -> bool {
        match self.action {
            Action::Drop => false,
            Action::Forward => self.tunnel.is_none() && self.destination != Interface::Core,
            Action::Buffer => true,
        }
    }
}

/// A QoS enforcement rule. All the PDRs that name it share its rates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Qer {
    /// The SMF's name for the rule.
    pub id: u32,
    pub uplink_open: bool,
    pub downlink_open: bool,
    /// The maximum bit rate in units of 1000 bit/s, below 2^40; 0 is no limit.
    pub uplink_kbps: u64,
    /// As `uplink_kbps`.
    pub downlink_kbps: u64,
    /// The QoS flow, 1 to 63; see [`Rules::marking`].
    pub qfi: Option<u8>,
    /// The reflective QoS indicator.
    pub rqi: bool,
    /// The paging policy indicator, 0 to 7.
    pub ppi: Option<u8>,
}

/// The part of a usage reporting rule that counts: inner IP bytes and packets, each way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Urr {
    /// The SMF's name for the rule.
    pub id: u32,
    /// Packets that a QER then drops are counted too, apart from the others.
    pub before_qos: bool,
    /// Nothing counts for now. The counters keep their values.
    pub inactive: bool,
}
