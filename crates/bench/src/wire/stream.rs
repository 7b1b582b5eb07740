//! What traffic is sent. It is UDP over IPv4.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Result, ensure};

/// What a GTP-U tunnel adds: IPv4, UDP, and a header with a PDU session container.
pub(super) const TUNNEL_BYTES: usize = 20 + 8 + 16;
const MAX_WEIGHT: u32 = 10_000;

/// Flows that differ only in their numbers. Each comes equally often, in a scattered order.
#[derive(Clone, Debug)]
pub struct Stream {
    /// The cable that it is sent on.
    pub port: usize,
    /// Its share of the packets, beside the weights of the other streams. It may be 0.
    pub weight: u32,
    pub fate: Fate,
    /// The length of a frame with its FCS and any tunnel, as in RFC 2544: 64 to 1518.
    pub size: usize,
    pub flows: u32,
    /// The source of flow 0.
    pub source: SocketAddrV4,
    /// The destination of flow 0.
    pub destination: SocketAddrV4,
    /// Which of the two counts up with the flow.
    pub vary: Vary,
    /// After this many addresses they start over, with the next port.
    pub addresses: u32,
    /// From one address to the next.
    pub step: u32,
    /// What the packets travel in.
    pub tunnel: Option<Tunnel>,
}

/// What the device under test should do with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Send it out of any port. It may change all but the last 16 bytes.
    Pass,
    Drop,
    /// Hand it to its own host.
    Local,
}

/// The end of a flow that differs from the next flow's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vary {
    /// As with clients of a service.
    Source,
    /// As with a UPF's downlink.
    Destination,
}

/// An uplink GTP-U tunnel for each flow.
#[derive(Clone, Copy, Debug)]
pub struct Tunnel {
    /// The base station.
    pub source: Ipv4Addr,
    /// The UPF.
    pub destination: Ipv4Addr,
    /// The TEID of flow 0. It counts up with the flow.
    pub teid: u32,
    /// The QoS flow of all.
    pub qfi: u8,
}

impl Stream {
    /// One flow of 64-byte frames on port 0, within the addresses that RFC 2544 reserves. More
    /// flows come from all of 198.18.0.0/16.
    pub fn new(fate: Fate) -> Self {
        Self {
            port: 0,
            weight: 1,
            fate,
            size: 64,
            flows: 1,
            source: SocketAddrV4::new(Ipv4Addr::new(198, 18, 0, 0), 1024),
            destination: SocketAddrV4::new(Ipv4Addr::new(198, 19, 0, 1), 9),
            vary: Vary::Source,
            addresses: 1 << 16,
            step: 1,
            tunnel: None,
        }
    }

    /// The source and the destination of a flow, inside any tunnel.
    #[inline]
    pub fn flow(&self, flow: u32) -> (SocketAddrV4, SocketAddrV4) {
        let nth = |first: SocketAddrV4| {
            let offset = (flow % self.addresses).wrapping_mul(self.step);
            let address = first.ip().to_bits().wrapping_add(offset);
            let port = first.port().wrapping_add((flow / self.addresses) as u16);
            SocketAddrV4::new(address.into(), port)
        };
        match self.vary {
            Vary::Source => (nth(self.source), self.destination),
            Vary::Destination => (self.source, nth(self.destination)),
        }
    }

    pub(super) fn check(&self, ports: usize) -> Result<()> {
        let Self { size, flows, .. } = *self;
        let least = 64 + self.tunnel.map_or(0, |_| TUNNEL_BYTES);
        ensure!(
            (least..=1518).contains(&size),
            "such frames have {least} to 1518 bytes, and not {size}"
        );
        ensure!(self.port < ports, "there is no port {}", self.port);
        ensure!(self.weight <= MAX_WEIGHT, "a weight is up to {MAX_WEIGHT}");
        let most = u64::from(self.addresses) << 16;
        ensure!(
            (1..=most).contains(&flows.into()),
            "there can be 1 to {most} flows, and not {flows}"
        );
        Ok(())
    }
}
