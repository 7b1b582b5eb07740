//! The three hosts, and the UPF's configuration.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::Result;
use twinpath_lab::Namespace;

use crate::harness::host::Host;

pub const PICTURE: &str = "                                   SMF
                                    | PFCP
    subscriber ~~ gNB a --+       +-----+
    198.18.0.2            +---- n3| UPF |n6 ------  UDP server
                  gNB b --+ GTP-U +-----+           198.51.100.2";

pub const CONFIG: &str = r#"interface = [{ name = "n3", chain = ["upf"] },
             { name = "n6", chain = ["upf"] }]
dataplane = { placement = "kernel", sockets = "open" }

[upf]
n3 = "192.0.2.1"
n4 = "127.0.0.7"
ue_pools = "198.18.0.0/16"
max_sessions = 1000
"#;

pub const N3: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const N4: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 7), 8805);
pub const SMF: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 4), 8805);
pub const GNBS: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 2), Ipv4Addr::new(192, 0, 2, 3)];
pub const SUBSCRIBER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(198, 18, 0, 2), 40_000);
pub const SERVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(198, 51, 100, 2), 7);

pub struct Network {
    /// The SMF is here too.
    pub upf: Namespace,
    /// Has both gNBs' addresses.
    pub radio: Host,
    pub server: Host,
}

impl Network {
    pub fn build() -> Result<Self> {
        let upf = Namespace::without_ipv6()?;
        upf.enable_forwarding()?;
        let [a, b] = GNBS;
        let radio = Host::new(&upf, "n3", &N3.to_string(), &a.to_string(), 24)?;
        radio.link.add_address(&format!("{b}/24"))?;
        let server = Host::new(&upf, "n6", "198.51.100.1", &SERVER.ip().to_string(), 24)?;
        for host in [&radio, &server] {
            host.link.accept_xdp_tx()?;
        }
        Ok(Self { upf, radio, server })
    }
}
