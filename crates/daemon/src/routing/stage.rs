//! Makes an egress stage and gives it to the kernel engine, which with a full table takes a second.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use twinpath_datapath::egress::{EgressPort, Fib, Host, Neighbours};
use twinpath_datapath::{Dataplane, FunctionInstance, kernel};

use super::feed::Follower;
use super::tightening::{Basis, Tightener, covers_tunnels};
use crate::failpoint;

/// All that it takes, so that any thread can do it.
pub(crate) struct StagePlan {
    pub(super) dataplane: Arc<Dataplane>,
    pub(super) kernel: Arc<kernel::Egress>,
    pub(super) previous: FunctionInstance,
    pub(super) neighbours: Arc<Neighbours>,
    pub(super) follower: Arc<Mutex<Follower>>,
    pub(super) ports: Vec<EgressPort>,
    /// Without the IPsec policies, which `basis` has.
    pub(super) host: Host<'static>,
    pub(super) basis: Basis,
}

/// One that has the kernel engine's packets.
pub(crate) struct Stage {
    pub(super) instance: FunctionInstance,
    pub(super) upkeep: Upkeep,
    pub(super) ports: Vec<EgressPort>,
}

/// Has a stage follow the host, until it is dropped.
pub(crate) struct Upkeep {
    tightener: Arc<Tightener>,
    follower: Arc<Mutex<Follower>>,
}

impl Upkeep {
    pub(super) fn wants_a_successor(&self) -> bool {
        self.tightener.is_behind() || self.follower.lock().unwrap().wants_a_successor()
    }
}

impl StagePlan {
    pub fn load(self) -> Result<Stage> {
        failpoint::pass("egress")?;
        let (outlook, routes, could_route) = {
            let now = self.follower.lock().unwrap();
            (now.outlook.clone(), now.routes.clone(), now.could_route())
        };
        let essential = outlook.essential(&routes);
        let all = could_route.then(|| routes.iter().map(|it| outlook.route(it)));
        let policies = &self.basis.facts.policies;
        let host = Host {
            policies,
            covers_tunnels: covers_tunnels(policies, &self.basis.n3),
            ..self.host
        };
        let around = (&self.ports[..], &host);
        let fib = Fib::new(&self.dataplane, &self.neighbours, around, &essential, all)?;
        let instance = fib.instance().clone().succeeding(&self.previous);
        self.follower.lock().unwrap().start(fib, essential);
        let upkeep = Upkeep {
            tightener: Tightener::start(&instance, self.basis),
            follower: self.follower,
        };
        self.kernel.replace(&self.dataplane, &instance)?;
        Ok(Stage {
            instance,
            upkeep,
            ports: self.ports,
        })
    }
}
