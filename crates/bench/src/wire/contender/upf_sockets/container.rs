//! The ways in which a container is commonly given a network.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use twinpath_lab::{Link, Namespace, Offload, Veth};

use crate::wire::Site;
use crate::wire::contender::tool::Tool;

/// What lies between a port and the sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Behind {
    /// The container has the port itself, as it would a virtual function.
    Nothing,
    /// A bridge and a veth pair.
    Bridge,
    /// A macvlan in bridge mode.
    Macvlan,
    /// An ipvlan in L2 mode.
    Ipvlan,
}

/// A namespace with an interface for each of the site's ports.
pub struct Container {
    pub ports: Vec<Link>,
    /// What hangs on the site's ports, and must be gone before they are given back.
    made: Vec<Link>,
}

impl Container {
    pub fn new(behind: Behind, ip: &Tool, site: &Site) -> Result<Self> {
        let mut container = Self {
            ports: Vec::new(),
            made: Vec::new(),
        };
        let inside = Namespace::without_ipv6()?;
        for (at, port) in site.ports.iter().enumerate() {
            let (name, lower) = (format!("inner{at}"), port.name());
            let mut stack = |kind: &str, mode: &str| {
                let add = format!("link add link {lower} name {name} type {kind} mode {mode}");
                ip.run_if_kernel_has(kind, site, &add, "")?;
                let link = site.namespace().link(&name)?.move_to(&inside)?;
                container.made.push(link.clone());
                anyhow::Ok(link)
            };
            let link = match behind {
                Behind::Nothing => port.clone(),
                Behind::Macvlan => stack("macvlan", "bridge")?,
                Behind::Ipvlan => stack("ipvlan", "l2")?,
                Behind::Bridge => container.bridge(at, &inside, ip, site)?,
            };
            container.ports.push(link);
        }
        Ok(container)
    }

    fn bridge(&mut self, at: usize, inside: &Namespace, ip: &Tool, site: &Site) -> Result<Link> {
        let (host, bridge) = (site.namespace(), format!("bridge{at}"));
        // It is there only with br_netfilter, which sends bridged packets through IP's hooks.
        let _ = host.set_sysctl("net.bridge.bridge-nf-call-iptables", "0");
        let add = format!("link add name {bridge} up type bridge mcast_snooping 0");
        ip.run_if_kernel_has("bridge", site, &add, "")?;
        self.made.push(host.link(&bridge)?);
        let (outer, inner) = (format!("outer{at}"), format!("inner{at}"));
        let (outer, inner) = Veth::new().connect(host, &outer, inside, &inner)?;
        // As a container's veth is: with no ring in the way.
        for end in [&outer, &inner] {
            end.set_offload(Offload::Gro, false)?;
            end.set_offload(Offload::TxChecksum, true)?;
        }
        for member in [site.ports[at].name(), outer.name()] {
            ip.run(site, &format!("link set dev {member} master {bridge}"), "")?;
        }
        Ok(inner)
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        for link in self.made.drain(..) {
            let _ = link.delete();
        }
    }
}
