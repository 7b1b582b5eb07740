//! The UPF under `replay`: no sockets and no slow path.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;
use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use twinpath_core::function::Function;
use twinpath_datapath::{Dataplane, FunctionInstance, Packet};

use super::{Node, Sides};
use crate::config::{self, PFCP_PORT};
use crate::status::UpfStatus;

pub(crate) struct Offline {
    node: Mutex<Node>,
    instance: FunctionInstance,
    /// Stands for 0 on the chain's clock.
    start: Instant,
}

impl Function for Offline {
    fn instance(&self) -> &FunctionInstance {
        &self.instance
    }

    fn listens_to(&self, packet: &Packet) -> bool {
        self.datagram(&packet.bytes).is_some()
    }

    /// The node's answers go nowhere.
    fn hear(&self, packet: &Packet) {
        if let Some((from, local, payload)) = self.datagram(&packet.bytes) {
            let (mut node, now) = (
                self.node(),
                self.start + Duration::from_nanos(packet.now_ns),
            );
            node.receive(from, local, payload, now);
            node.outgoing().for_each(drop);
            super::guard_smfs(&mut node);
        }
    }
}

impl Offline {
    pub fn new(dataplane: &Dataplane, settings: &config::Upf) -> Result<Self> {
        let start = Instant::now();
        let node = super::node(dataplane, settings, &Sides::default(), None, start)?;
        Ok(Self {
            instance: node.plane().instance().clone(),
            node: node.into(),
            start,
        })
    }

    fn node(&self) -> MutexGuard<'_, Node> {
        self.node.lock().expect("a replay ends at a panic")
    }

    pub fn status(&self) -> UpfStatus {
        UpfStatus::of(&self.node())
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
            udp.destination_port() == PFCP_PORT && self.node().settings().n4.contains(&destination);
        ours.then(|| {
            (
                (source, udp.source_port()).into(),
                destination,
                udp.payload(),
            )
        })
    }
}
