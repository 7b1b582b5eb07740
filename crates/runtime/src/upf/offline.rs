//! The UPF under `replay`: no sockets and no slow path.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::Result;
use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use twinpath_datapath::{Dataplane, Instance, Packet};

use super::sockets::PFCP_PORT;
use super::{Node, Sides, UpfStatus};
use crate::config;

pub(crate) struct Offline {
    node: Node,
    /// Stands for 0 on the chain's clock.
    start: Instant,
}

impl Offline {
    pub fn new(dataplane: &Dataplane, settings: &config::Upf) -> Result<Self> {
        let start = Instant::now();
        Ok(Self {
            node: super::node(dataplane, settings, &Sides::default(), None, start)?,
            start,
        })
    }

    /// For the chain.
    pub fn instance(&self) -> Instance {
        self.node.plane().instance().clone()
    }

    /// Whether `packet` is PFCP for us.
    pub fn is_for(&self, packet: &Packet) -> bool {
        self.datagram(&packet.bytes).is_some()
    }

    /// Gives the node the PFCP in a frame that the chain has passed. Its answers go nowhere.
    pub fn hear(&mut self, packet: &Packet) {
        if let Some((from, local, payload)) = self.datagram(&packet.bytes) {
            let now = self.start + Duration::from_nanos(packet.now_ns);
            self.node.receive(from, local, payload, now);
            self.node.outgoing().for_each(drop);
            super::guard_smfs(&mut self.node);
        }
    }

    pub fn status(&self) -> UpfStatus {
        UpfStatus::of(&self.node)
    }

    fn datagram<'a>(&self, frame: &'a [u8]) -> Option<(SocketAddr, IpAddr, &'a [u8])> {
        let packet = SlicedPacket::from_ethernet(frame).ok()?;
        let (source, destination): (IpAddr, IpAddr) = match packet.net? {
            NetSlice::Ipv4(ip) => (
                ip.header().source().into(),
                ip.header().destination().into(),
            ),
            NetSlice::Ipv6(ip) => (
                ip.header().source().into(),
                ip.header().destination().into(),
            ),
            NetSlice::Arp(_) => return None,
        };
        let TransportSlice::Udp(udp) = packet.transport? else {
            return None;
        };
        let ours =
            udp.destination_port() == PFCP_PORT && self.node.settings().n4.contains(&destination);
        ours.then(|| {
            (
                (source, udp.source_port()).into(),
                destination,
                udp.payload(),
            )
        })
    }
}
