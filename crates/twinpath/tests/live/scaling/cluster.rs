//! Two nodes side by side, between Linux routers with multipath routes.
//!
//! ```text
//!                   .-- in0 node 0 out0 --.        .-- backend 0
//! client -- front --+-- in0 node 1 out0 --+-- back-+
//!                   '------ bypass -------'        '-- backend 1
//! ```

use anyhow::Result;
use twinpath_lab::{Namespace, Veth};

use crate::fixture::run;

/// The nodes' addresses on `out0`.
pub const NODES: [&str; 2] = ["198.19.0.2", "198.19.1.2"];
/// The backends' addresses.
pub const HOSTS: [&str; 2] = ["198.51.100.2", "198.51.100.6"];

pub struct Cluster {
    pub client: Namespace,
    pub nodes: [Namespace; 2],
    pub backends: [Namespace; 2],
    front: Namespace,
    back: Namespace,
}

/// Joins two ends, each a namespace, a name and an address of a /30.
fn cable(mtu: u32, ends: [(&Namespace, &str, &str); 2]) -> Result<()> {
    let [a, b] = ends;
    let (near, far) = Veth::new().mtu(mtu).connect(a.0, a.1, b.0, b.1)?;
    near.add_address(&format!("{}/30", a.2))?;
    far.add_address(&format!("{}/30", b.2))
}

fn router() -> Result<Namespace> {
    let router = Namespace::without_ipv6()?;
    router.enable_forwarding()?;
    for (key, value) in [
        ("conf.all.rp_filter", "0"),
        ("conf.default.rp_filter", "0"),
        // The 5-tuple. Policy 1 would take the sending socket's hash, which a veth passes on, and
        // which changes at each timeout.
        ("fib_multipath_hash_policy", "3"),
        ("fib_multipath_hash_fields", "0x37"),
    ] {
        router.set_sysctl(&format!("net.ipv4.{key}"), value)?;
    }
    Ok(router)
}

/// Spreads `prefix` over those of `nodes`, whose addresses begin with `side`.
fn spread(router: &Namespace, prefix: &str, side: &str, nodes: &[usize]) -> Result<()> {
    let hops = nodes.iter().map(|n| format!("nexthop via {side}.{n}.2"));
    let hops = hops.collect::<Vec<_>>().join(" ");
    run(router, &format!("ip route replace {prefix} {hops}")).map(drop)
}

impl Cluster {
    /// Both nodes take what the client sends, and the replies take the bypass.
    pub fn new() -> Result<Self> {
        let host = Namespace::without_ipv6;
        let it = Self {
            client: host()?,
            nodes: [router()?, router()?],
            backends: [host()?, host()?],
            front: router()?,
            back: router()?,
        };
        let (client, front, back) = (&it.client, &it.front, &it.back);
        // The client's MTU leaves room for a tunnel's header.
        let ends = [(client, "eth0", "192.0.2.2"), (front, "eth0", "192.0.2.1")];
        cable(1400, ends)?;
        client.add_route("0.0.0.0/0", "192.0.2.1")?;
        let ends = [(front, "by", "198.18.9.1"), (back, "by", "198.18.9.2")];
        cable(1500, ends)?;
        back.add_route("192.0.2.0/24", "198.18.9.1")?;
        for (n, node) in it.nodes.iter().enumerate() {
            for (router, port, side, prefix) in [
                (front, "in0", "198.18", "192.0.2.0/24"),
                (back, "out0", "198.19", "198.51.100.0/24"),
            ] {
                let [far, near] = [1, 2].map(|host| format!("{side}.{n}.{host}"));
                let name = format!("node{n}");
                cable(1500, [(router, &name, &far), (node, port, &near)])?;
                node.add_route(prefix, &far)?;
            }
        }
        for (n, backend) in it.backends.iter().enumerate() {
            let (name, gateway) = (format!("host{n}"), format!("198.51.100.{}", 4 * n + 1));
            cable(1500, [(back, &name, &gateway), (backend, "eth0", HOSTS[n])])?;
            backend.add_route("0.0.0.0/0", &gateway)?;
        }
        it.send_requests_through(&[0, 1])?;
        Ok(it)
    }

    pub fn send_requests_through(&self, nodes: &[usize]) -> Result<()> {
        spread(&self.front, "default", "198.18", nodes)
    }

    pub fn send_replies_through(&self, nodes: &[usize]) -> Result<()> {
        spread(&self.back, "192.0.2.0/24", "198.19", nodes)
    }

    /// Both directions.
    pub fn use_only(&self, node: usize) -> Result<()> {
        self.send_replies_through(&[node])?;
        self.send_requests_through(&[node])
    }
}
