//! What a node is told at the start.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use ipnet::IpNet;
use twinpath_pfcp::flow::FlowDescription;
use twinpath_pfcp::ie::{Addresses, NetworkInstance};

use crate::rules::NetworkIndex;

#[derive(Clone, Debug)]
pub struct Settings {
    /// The node goes by the one that a request was sent to, else by the first of its family.
    pub n4: Vec<IpAddr>,
    /// Given out with the TEIDs that the node chooses.
    pub n3: Addresses,
    /// Given out instead for tunnels from the core side, in the families that it has.
    pub n9: Addresses,
    /// The first is the default. Those beyond what a [`NetworkIndex`] holds are not used.
    pub networks: Vec<Network>,
    /// The host's addresses. A session outside the pools that would take one is refused.
    pub host: Vec<IpAddr>,
    /// Who may speak PFCP. Anybody may if this is empty.
    pub peers: Vec<IpNet>,
    /// Flows by application id. An SMF's own definition of the same id comes first.
    pub applications: HashMap<String, Vec<FlowDescription>>,
    /// When sessions were last lost.
    pub recovery: SystemTime,
    /// How long an SMF may be silent before it is sent a heartbeat; `None` sends none.
    pub heartbeat: Option<Duration>,
    /// How long the data path buffers a packet, and so how long a report of it is of use.
    pub buffer_time: Duration,
    /// Static ones included.
    pub max_sessions: u32,
    /// Associated SMFs.
    pub max_peers: u16,
    /// Application ids that each SMF may define.
    pub max_applications: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            n4: Vec::new(),
            n3: Addresses::default(),
            n9: Addresses::default(),
            networks: Vec::new(),
            host: Vec::new(),
            peers: Vec::new(),
            applications: HashMap::new(),
            recovery: SystemTime::now(),
            heartbeat: Some(Duration::from_secs(30)),
            buffer_time: Duration::from_secs(60),
            max_sessions: 1_000_000,
            max_peers: 64,
            max_applications: 1024,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    /// What SMFs call it, in any case. Empty if it has no name.
    pub instance: String,
    /// Its subscribers' addresses.
    pub pools: Vec<IpNet>,
}

impl Settings {
    fn find_network(
        &self,
        wanted: impl Fn(NetworkIndex, &Network) -> bool,
    ) -> Option<NetworkIndex> {
        let mut all = (0..=NetworkIndex::MAX).zip(&self.networks);
        all.find_map(|(index, network)| wanted(index, network).then_some(index))
    }

    pub(super) fn network_named(&self, instance: NetworkInstance) -> Option<NetworkIndex> {
        self.find_network(|_, network| {
            !network.instance.is_empty() && instance.is(&network.instance)
        })
    }

    /// The network whose pools hold the address: `preferred` if several do.
    pub(super) fn network_holding(
        &self,
        address: IpAddr,
        preferred: NetworkIndex,
    ) -> Option<NetworkIndex> {
        let holds = |network: &Network| network.pools.iter().any(|pool| pool.contains(&address));
        self.find_network(|index, network| index == preferred && holds(network))
            .or_else(|| self.find_network(|_, network| holds(network)))
    }

    /// Whether a subscriber at this address would get traffic that is the host's. Within the pools
    /// that is the operator's affair: a simulated handset may well be on this host.
    pub(super) fn takes_from_host(&self, address: IpAddr) -> bool {
        let owned = IpNet::new_assert(address, if address.is_ipv4() { 32 } else { 64 });
        self.network_holding(address, 0).is_none()
            && self.host.iter().any(|own| owned.contains(own))
    }

    pub(super) fn allows(&self, peer: IpAddr) -> bool {
        let peer = peer.to_canonical();
        self.peers.is_empty() || self.peers.iter().any(|prefix| prefix.contains(&peer))
    }

    /// The address to go by towards a peer that reached us at `local`.
    pub(super) fn identity(&self, local: IpAddr) -> IpAddr {
        let local = local.to_canonical();
        if self.n4.contains(&local) {
            return local;
        }
        let mut stated = self.n4.iter().copied();
        stated
            .find(|n4| n4.is_ipv4() == local.is_ipv4() && !n4.is_unspecified())
            .unwrap_or(local)
    }
}
