//! The five hosts, and the edge's configuration.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::Result;
use twinpath_lab::Namespace;

use crate::harness::host::Host;

pub const PICTURE: &str = "                         +-----------------+
    client  --------- in0|      edge       |out0 ------  backend a
    192.0.2.2            |                 |             198.51.100.2
                         |  203.0.113.10   |
    flood  ---------- in1|  tcp/80  udp/7  |out1 ------  backend b
    198.18.0.0/15        +-----------------+             198.51.100.130";

pub const CONFIG: &str = r#"interface = [{ name = "in0", chain = ["firewall", "balancer"] },
             { name = "in1", chain = ["firewall", "balancer"] },
             { name = "out0", chain = ["balancer"] },
             { name = "out1", chain = ["balancer"] }]

dataplane = { placement = "kernel", sockets = "open", max_sessions = 65536 }
firewall = { rules = ["drop from 198.18.0.0/15"] }

[[balancer.service]]
address = "203.0.113.10:80"
backends = ["198.51.100.2:8080", "198.51.100.130:8080"]

[[balancer.service]]
address = "203.0.113.10:7"
protocol = "udp"
backends = ["198.51.100.2:7007", "198.51.100.130:7007"]
"#;

const SERVICE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 10);
pub const HTTP_SERVICE: SocketAddrV4 = SocketAddrV4::new(SERVICE, 80);
pub const ECHO_SERVICE: SocketAddrV4 = SocketAddrV4::new(SERVICE, 7);
pub const HTTP_BACKEND_PORT: u16 = 8080;
pub const ECHO_BACKEND_PORT: u16 = 7007;
pub const BACKEND_NAMES: [&str; 2] = ["a", "b"];

const BLOCKED: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
const BLOCKED_HOST_BITS: u32 = 17;

pub fn random_blocked_address() -> Ipv4Addr {
    Ipv4Addr::from_bits(BLOCKED.to_bits() | fastrand::u32(..1 << BLOCKED_HOST_BITS))
}

pub fn is_blocked(address: Ipv4Addr) -> bool {
    (address.to_bits() ^ BLOCKED.to_bits()) >> BLOCKED_HOST_BITS == 0
}

pub struct Network {
    pub edge: Namespace,
    pub client: Host,
    /// On a link of its own, the flood cannot crowd the client out of a ring.
    pub flooder: Host,
    pub backends: [Host; 2],
}

impl Network {
    pub fn build() -> Result<Self> {
        let edge = Namespace::without_ipv6()?;
        edge.enable_forwarding()?;
        Ok(Self {
            client: Host::new(&edge, "in0", "192.0.2.1", "192.0.2.2", 24)?,
            flooder: Host::new(&edge, "in1", "198.18.0.1", "198.18.0.2", 15)?,
            backends: [
                Host::new(&edge, "out0", "198.51.100.1", "198.51.100.2", 25)?,
                Host::new(&edge, "out1", "198.51.100.129", "198.51.100.130", 25)?,
            ],
            edge,
        })
    }
}
