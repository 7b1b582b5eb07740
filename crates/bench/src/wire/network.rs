//! The addresses and routes of a device that routes, whichever program does that.
//!
//! ```text
//!  tester                      device
//!  192.0.2.2    --- port 0 --- 192.0.2.1      the default route
//!  198.51.100.2 --- port 1 --- 198.51.100.1   SERVERS
//! ```
//!
//! With one cable, the servers are behind the first too, and packets leave where they came in.

use std::net::Ipv4Addr;

use anyhow::Result;

use super::Site;

/// The device's address on each cable.
pub(crate) const DEVICE: [Ipv4Addr; 2] =
    [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(198, 51, 100, 1)];
/// The tester's.
pub(crate) const TESTER: [Ipv4Addr; 2] =
    [Ipv4Addr::new(192, 0, 2, 2), Ipv4Addr::new(198, 51, 100, 2)];
/// Where forwarded traffic goes.
pub(crate) const SERVERS: &str = "198.19.0.0/16";

/// Makes a router of the site. It is for a contender that [needs a
/// namespace](super::Setup::needs_namespace), since nothing undoes it.
pub(crate) fn route(site: &Site) -> Result<()> {
    let namespace = site.namespace();
    namespace.enable_forwarding()?;
    for scope in site.ports.iter().map(|port| port.name()).chain(["all"]) {
        for key in ["send_redirects", "rp_filter"] {
            namespace.set_sysctl(&format!("net/ipv4/conf/{scope}/{key}"), "0")?;
        }
    }
    for (at, (port, &peer)) in site.ports.iter().zip(site.peers).enumerate() {
        port.add_address(&format!("{}/24", DEVICE[at]))?;
        port.add_neighbour(&TESTER[at].to_string(), peer)?;
    }
    namespace.add_route("0.0.0.0/0", &TESTER[0].to_string())?;
    namespace.add_route(SERVERS, &TESTER[site.ports.len() - 1].to_string())
}
