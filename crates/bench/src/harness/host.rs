//! The hosts around the one that runs the instance.

use std::net::{SocketAddr, UdpSocket};

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt};
use twinpath_lab::{Link, Namespace, Veth};

/// A datagram that came through XDP is charged a page, and the default has room for only fifty.
const RECEIVE_BUFFER_BYTES: usize = 4 << 20;

/// A host with a cable to the router.
pub struct Host {
    pub link: Link,
    /// The router's end.
    pub gateway: Link,
}

impl Host {
    pub fn new(
        router: &Namespace,
        port: &str,
        gateway: &str,
        address: &str,
        length: u8,
    ) -> Result<Self> {
        let namespace = Namespace::without_ipv6()?;
        let (link, far) = Veth::new().connect(&namespace, "eth0", router, port)?;
        link.add_address(&format!("{address}/{length}"))?;
        far.add_address(&format!("{gateway}/{length}"))?;
        namespace.add_route("0.0.0.0/0", gateway)?;
        Ok(Self { link, gateway: far })
    }

    pub fn namespace(&self) -> &Namespace {
        self.link.namespace()
    }
}

/// A UDP socket that loses nothing while its thread waits for a CPU.
pub fn roomy_socket(namespace: &Namespace, address: impl Into<SocketAddr>) -> Result<UdpSocket> {
    let socket = namespace.run(|| UdpSocket::bind(address.into()))?;
    setsockopt(&socket, sockopt::RcvBufForce, &RECEIVE_BUFFER_BYTES)?;
    Ok(socket)
}
