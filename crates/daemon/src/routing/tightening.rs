//! Has an egress stage heed a new filter or policy as soon as it has been read.
//!
//! The control thread has the next stage made, but may be amid a reload for seconds, and packets would
//! pass meanwhile. So the thread that reads the filters sets the flags of the running stage.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use twinpath_core::claims;
use twinpath_core::config::HostFilterMode;
use twinpath_datapath::FunctionInstance;
use twinpath_datapath::egress::{self, IpsecPolicy, Obstacles};
use twinpath_host::filters::{Facts, Listener, Publisher};

use super::devices::StandIn;

/// What an egress stage knows of the host's filters.
pub(super) struct Basis {
    pub facts: Arc<Facts>,
    pub publisher: Publisher,
    pub stand_ins: Vec<StandIn>,
    pub mode: HostFilterMode,
    /// Where tunnels end.
    pub n3: Vec<IpAddr>,
}

pub(crate) struct Tightener {
    stage: FunctionInstance,
    basis: Basis,
    heard: Mutex<Heard>,
}

struct Heard {
    facts: Arc<Facts>,
    /// Some have contradicted those that the stage was made from.
    is_behind: bool,
}

impl Tightener {
    /// `stage` was made from `basis`. It is followed until the result is dropped.
    pub(super) fn start(stage: &FunctionInstance, basis: Basis) -> Arc<Self> {
        let tightener = Arc::new(Self {
            stage: stage.clone(),
            heard: Mutex::new(Heard {
                facts: basis.facts.clone(),
                is_behind: false,
            }),
            basis,
        });
        tightener.basis.publisher.subscribe(tightener.clone());
        tightener
    }

    /// Whether a new stage is due. Only that lifts what has gone again.
    pub(super) fn is_behind(&self) -> bool {
        self.heard.lock().unwrap().is_behind
    }
}

impl Listener for Tightener {
    fn hear(&self, facts: &Arc<Facts>) {
        let mut heard = self.heard.lock().unwrap();
        let old = std::mem::replace(&mut heard.facts, facts.clone());
        if !facts.contradicts(&old) {
            return;
        }
        heard.is_behind = true;
        let devices = self.basis.stand_ins.iter();
        let policies = IpsecPolicy::added(&old.policies, &facts.policies);
        let new = Obstacles {
            devices: &Vec::from_iter(devices.filter_map(|it| it.device(facts, self.basis.mode))),
            policies: &policies,
            covers_tunnels: covers_tunnels(&policies, &self.basis.n3),
        };
        egress::tighten(&self.stage, &new);
    }
}

pub(super) fn covers_tunnels(policies: &[IpsecPolicy], n3: &[IpAddr]) -> bool {
    (policies.iter()).any(|it| it.protects && claims::covers_tunnels(it, n3))
}
