//! SMFs: associations (6.2.6 to 6.2.8), heartbeats (6.2.2) and restarts (TS 23.527 4).

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use twinpath_pfcp::ie::{NodeId, RecoveryTimeStamp, UpFunctionFeatures as Features};
use twinpath_pfcp::{Builder, Cause, Error, Group, MessageType};

use super::flows::Applications;
use super::stored::codec::{Stored, get};
use super::{Node, Request, Seid, UserPlane};

/// Reports wait while an SMF has this many to answer. Many periods may end in the same second, and
/// a burst would overrun its socket.
const WINDOW: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct PeerInfo {
    /// Its Node ID, safe to print.
    pub node_id: String,
    /// Where it set up its association from.
    pub address: SocketAddr,
    /// False if a request of ours went unanswered, and nothing has come since.
    pub reachable: bool,
    pub sessions: usize,
}

/// Valid until the peer is removed, which takes all that names it along.
pub(super) type PeerId = u16;

pub(super) struct Peer {
    node_id: NodeId,
    pub address: SocketAddr,
    /// Where it reaches us. Open5GS knows us by that address.
    pub local: IpAddr,
    /// It has last answered at `address`, though the request belonged elsewhere.
    pub answers_at_source: bool,
    pub recovery: RecoveryTimeStamp,
    pub applications: Applications,
    pub sessions: usize,
    /// Reports that are sent, and not yet overdue for the last time.
    pub in_flight: usize,
    /// Sessions that have a notice for it, once for each.
    pub urgent: VecDeque<Seid>,
    /// Usage reports that are written and wait their turn, by serial and sequence number.
    pub held: BTreeSet<(u64, u32)>,
    /// Sessions that owe it a usage report.
    pub backlog: VecDeque<Seid>,
    heard: Instant,
    probed: Instant,
    reachable: bool,
}

impl Peer {
    fn new(
        node_id: NodeId,
        (address, local): (SocketAddr, IpAddr),
        recovery: RecoveryTimeStamp,
        now: Instant,
    ) -> Self {
        Self {
            node_id,
            address,
            local,
            recovery,
            applications: Applications::default(),
            sessions: 0,
            answers_at_source: false,
            in_flight: 0,
            urgent: VecDeque::new(),
            held: BTreeSet::new(),
            backlog: VecDeque::new(),
            heard: now,
            probed: now,
            reachable: true,
        }
    }

    /// A node may send each request from another port (4.2.2).
    pub fn is_at(&self, from: SocketAddr) -> bool {
        self.address.ip() == from.ip()
    }

    /// Whether another report may be sent. A silent SMF gets one at a time, until it is back.
    pub fn has_room(&self) -> bool {
        self.in_flight < if self.reachable { WINDOW } else { 1 }
    }

    pub fn hear(&mut self, now: Instant) {
        self.heard = now;
        if !std::mem::replace(&mut self.reachable, true) {
            tracing::info!("SMF {} at {} is back", self.node_id, self.address);
        }
    }

    /// A request that was first sent at `asked` is unanswered. The sessions stay: subscribers
    /// lose nothing while only the SMF is out of reach.
    pub fn fell_silent(&mut self, asked: Instant) {
        if self.reachable && self.heard <= asked {
            self.reachable = false;
            tracing::warn!("SMF {} at {} does not answer", self.node_id, self.address);
        }
    }

    fn next_heartbeat(&self, interval: Option<Duration>) -> Option<Instant> {
        self.heard
            .max(self.probed)
            .checked_add(interval?.max(Duration::from_secs(1)))
    }
}

#[derive(Default)]
pub(super) struct Peers(BTreeMap<PeerId, Peer>);

impl Index<PeerId> for Peers {
    type Output = Peer;

    fn index(&self, id: PeerId) -> &Peer {
        &self.0[&id]
    }
}

impl IndexMut<PeerId> for Peers {
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        self.get_mut(id).expect("nothing names a removed peer")
    }
}

pub(super) fn no_association() -> Error {
    Error::new(
        Cause::NO_ASSOCIATION,
        "the sender must set up an association first",
    )
}

impl Peers {
    pub fn put(&self, out: &mut Vec<u8>) {
        self.0.len().put(out);
        for (&id, peer) in &self.0 {
            id.put(out);
            peer.node_id.put(out);
            ((peer.address, peer.local), peer.recovery).put(out);
            peer.applications.put(out);
        }
    }

    /// Replaces them all by what `put` wrote.
    pub fn replay(&mut self, input: &mut &[u8], now: Instant) -> Option<()> {
        self.0.clear();
        for _ in 0..usize::get(input)? {
            let id = get(input)?;
            let mut peer = Peer::new(get(input)?, get(input)?, get(input)?, now);
            peer.applications = get(input)?;
            self.0.insert(id, peer);
        }
        Some(())
    }

    pub fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.0.get_mut(&id)
    }

    pub fn find(&self, wanted: impl Fn(&Peer) -> bool) -> Option<PeerId> {
        self.0
            .iter()
            .find_map(|(&id, peer)| wanted(peer).then_some(id))
    }

    pub fn knows(&self, from: SocketAddr) -> bool {
        self.find(|peer| peer.is_at(from)).is_some()
    }

    pub fn named(&self, node_id: &NodeId, from: SocketAddr) -> Result<PeerId, Error> {
        let found = self.find(|peer| peer.node_id == *node_id && peer.is_at(from));
        found.ok_or_else(no_association)
    }

    pub fn heard(&mut self, from: SocketAddr, now: Instant) {
        for peer in self.0.values_mut().filter(|peer| peer.address == from) {
            peer.hear(now);
        }
    }

    pub fn next_heartbeat(&self, interval: Option<Duration>) -> Option<Instant> {
        self.0
            .values()
            .filter_map(|peer| peer.next_heartbeat(interval))
            .min()
    }

    pub fn with_backlog(&self) -> Vec<PeerId> {
        let waiting = self.0.iter().filter(|(_, peer)| {
            !(peer.urgent.is_empty() && peer.held.is_empty() && peer.backlog.is_empty())
        });
        waiting.map(|(&id, _)| id).collect()
    }
}

impl<P: UserPlane> Node<P> {
    pub fn peers(&self) -> impl Iterator<Item = PeerInfo> {
        self.peers.0.values().map(|peer| PeerInfo {
            node_id: peer.node_id.to_string(),
            address: peer.address,
            reachable: peer.reachable,
            sessions: peer.sessions,
        })
    }

    pub(super) fn set_up(&mut self, request: &Request, reply: &mut Builder) -> Result<(), Error> {
        let ies = request.message.ies()?;
        let (node_id, recovery): (NodeId, _) = (ies.require()?, ies.require()?);
        // One socket is one SMF, so a new name there is a successor.
        if let Some(old) = self
            .peers
            .find(|it| it.address == request.from && it.node_id != node_id)
        {
            self.remove_peer(old, "gave way to another at its address");
        }
        match self.peers.find(|peer| peer.node_id == node_id) {
            Some(id) => self.set_up_again(id, recovery, request),
            None => self.add_peer(node_id, recovery, request)?,
        }
        self.peers_changed = true;
        let features = Features::FTUP | Features::PFDM | Features::EMPU;
        reply
            .put(Cause::ACCEPTED)
            .put(features | Features::UDBC | Features::MNOP | Features::VTIME);
        Ok(())
    }

    fn set_up_again(&mut self, id: PeerId, recovery: RecoveryTimeStamp, request: &Request) {
        if recovery != self.peers[id].recovery {
            self.restarted(id, recovery);
        }
        for seid in self.sessions_of(id) {
            if let Some(session) = self.store.get_mut(seid) {
                session.doubtful = true;
            }
        }
        let peer = &mut self.peers[id];
        (peer.address, peer.local) = (request.from, request.local);
    }

    fn add_peer(
        &mut self,
        node_id: NodeId,
        recovery: RecoveryTimeStamp,
        request: &Request,
    ) -> Result<(), Error> {
        let free = (0..self.settings.max_peers).find(|id| !self.peers.0.contains_key(id));
        let gone = || {
            self.peers
                .find(|peer| !peer.reachable && peer.sessions == 0)
        };
        let full = Error::new(Cause::NO_RESOURCES, "the limit on SMFs is reached");
        let id = free.or_else(gone).ok_or(full)?;
        if free.is_none() {
            self.remove_peer(id, "is silent and has no sessions");
        }
        self.cache.forget(request.from);
        tracing::info!("SMF {node_id} at {} is associated", request.from);
        let peer = Peer::new(
            node_id,
            (request.from, request.local),
            recovery,
            self.clock.now,
        );
        self.peers.0.insert(id, peer);
        Ok(())
    }

    /// None of the features that an SMF can announce changes what we do.
    pub(super) fn update(&mut self, request: &Request, reply: &mut Builder) -> Result<(), Error> {
        self.peers
            .named(&request.message.ies()?.require()?, request.from)?;
        reply.put(Cause::ACCEPTED);
        Ok(())
    }

    pub(super) fn release(&mut self, request: &Request, reply: &mut Builder) -> Result<(), Error> {
        let id = self
            .peers
            .named(&request.message.ies()?.require()?, request.from)?;
        self.remove_peer(id, "released its association");
        reply.put(Cause::ACCEPTED);
        Ok(())
    }

    /// The response has no cause, so there is no refusing it.
    pub(super) fn heartbeat(&mut self, request: &Request) {
        // The port counts here, or a second SMF on the host would pass for the first, restarted.
        let peer = self.peers.find(|peer| peer.address == request.from);
        if let Some((peer, ies)) = peer.zip(request.message.ies().ok()) {
            self.compare_recovery(peer, ies);
        }
        let mut reply = Builder::new(
            MessageType::HEARTBEAT_RESPONSE,
            None,
            request.message.sequence,
        );
        reply.put(self.recovery);
        self.reply(request.from, request.local, reply.finish());
    }

    /// An older stamp is from a message that was delayed.
    pub(super) fn compare_recovery(&mut self, id: PeerId, heartbeat: Group) {
        match heartbeat.require::<RecoveryTimeStamp>() {
            Ok(stamp) if stamp.is_after(self.peers[id].recovery) => self.restarted(id, stamp),
            _ => {}
        }
    }

    pub(super) fn send_heartbeats(&mut self) {
        let (now, interval) = (self.clock.now, self.settings.heartbeat);
        let due = |peer: &Peer| peer.next_heartbeat(interval).is_some_and(|at| at <= now);
        while let Some(id) = self.peers.find(due) {
            self.peers[id].probed = now;
            let mut request = self.requests.start(MessageType::HEARTBEAT_REQUEST, None);
            request.put(self.recovery);
            self.request(id, None, request);
        }
    }

    pub(super) fn sessions_of(&self, id: PeerId) -> Vec<Seid> {
        let own = self
            .store
            .iter()
            .filter(|(_, session)| session.peer == Some(id));
        own.map(|(seid, _)| seid)
            .take(self.peers[id].sessions)
            .collect()
    }

    fn restarted(&mut self, id: PeerId, recovery: RecoveryTimeStamp) {
        self.counters.peer_restarts += 1;
        self.reset(id, "restarted");
        self.peers[id].recovery = recovery;
    }

    fn remove_peer(&mut self, id: PeerId, what: &str) {
        self.reset(id, what);
        self.peers.0.remove(&id);
    }

    fn reset(&mut self, id: PeerId, what: &str) {
        let Peer {
            node_id, sessions, ..
        } = &self.peers[id];
        tracing::info!("SMF {node_id} {what}; its {sessions} sessions end");
        for seid in self.sessions_of(id) {
            self.end_session(seid);
        }
        self.cancel_requests(id);
        self.peers_changed = true;
        let peer = &mut self.peers[id];
        self.cache.forget(peer.address);
        peer.applications.clear();
        peer.backlog.clear();
        peer.urgent.clear();
    }
}
