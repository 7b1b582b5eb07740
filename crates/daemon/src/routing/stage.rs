//! Makes an egress stage and gives it to the kernel engine, which with a full table takes seconds.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use twinpath_datapath::egress::{self, EgressPort, Hop, Host, Neighbours};
use twinpath_datapath::{Dataplane, FunctionInstance, kernel};
use twinpath_linux::{Dump, NextHop, Route, Target};

use super::tightening::{Basis, Tightener, covers_tunnels};
use crate::failpoint;

/// All that it takes, so that any thread can do it.
pub(crate) struct StagePlan {
    pub(super) dataplane: Arc<Dataplane>,
    pub(super) kernel: Arc<kernel::Egress>,
    pub(super) previous: FunctionInstance,
    pub(super) neighbours: Arc<Neighbours>,
    pub(super) dump: Arc<Dump>,
    pub(super) ports: Vec<EgressPort>,
    /// The port of each device that the fast path sends by.
    pub(super) ways_out: HashMap<u32, u16>,
    /// Without the IPsec policies, which `basis` has.
    pub(super) host: Host<'static>,
    pub(super) basis: Basis,
    /// Those of tunnels.
    pub(super) gateways: Vec<IpAddr>,
}

/// One that has the kernel engine's packets.
pub(crate) struct Stage {
    pub(super) instance: FunctionInstance,
    pub(super) tightener: Arc<Tightener>,
    pub(super) ports: Vec<EgressPort>,
}

impl StagePlan {
    pub fn load(self) -> Result<Stage> {
        failpoint::pass("egress")?;
        let essential =
            (self.host.lacks_routes).then(|| essential(&self.dump.routes, &self.gateways));
        let routes = essential.as_deref().unwrap_or(&self.dump.routes).iter();
        let routes = routes.map(|route| (route.prefix, self.target(&route.target)));
        let policies = &self.basis.facts.policies;
        let host = Host {
            policies,
            covers_tunnels: covers_tunnels(policies, &self.basis.n3),
            ..self.host.clone()
        };
        let instance = egress::instance(
            &self.dataplane,
            &self.neighbours,
            &self.ports,
            &host,
            routes,
        )?;
        let instance = instance.succeeding(&self.previous);
        let tightener = Tightener::start(&instance, self.basis);
        self.kernel.replace(&self.dataplane, &instance)?;
        Ok(Stage {
            instance,
            tightener,
            ports: self.ports,
        })
    }

    fn target(&self, target: &Target) -> egress::Target {
        let hop = |hop: &NextHop| {
            let link = self.dump.links.get(hop.ifindex)?;
            Some(Hop {
                ifindex: hop.ifindex,
                port: self.ways_out.get(&hop.ifindex).copied(),
                gateway: hop.gateway,
                mtu: hop.mtu.map_or(link.mtu, |mtu| mtu.min(link.mtu)),
                weight: hop.weight,
            })
        };
        match target {
            Target::Local => egress::Target::Local,
            Target::Linux => egress::Target::Linux,
            Target::Via(hops) => {
                let hops = hops.iter().map(hop).collect::<Option<_>>();
                hops.map_or(egress::Target::Linux, egress::Target::Via)
            }
        }
    }
}

/// What the fast path must know even while Linux does the routing: the host's own addresses, which
/// subscribers are kept from, and the ways to `gateways`, which Linux would not send to.
fn essential(routes: &[Route], gateways: &[IpAddr]) -> Vec<Route> {
    let to_gateways = gateways.iter().filter_map(|gateway| {
        let covering = routes.iter().filter(|route| route.prefix.contains(gateway));
        let longest = covering.max_by_key(|route| route.prefix.prefix_len())?;
        Some(Route {
            prefix: (*gateway).into(),
            target: longest.target.clone(),
        })
    });
    let local = routes.iter().filter(|route| route.target == Target::Local);
    local.cloned().chain(to_gateways).collect()
}
