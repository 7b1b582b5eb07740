//! The slots that cap a service's sessions. `balancer_cap.h` describes them.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::SeqCst;

use twinpath_datapath::{Flow, Table};

use super::Balancer;
use crate::service::Service;

/// How many slots a service has. A cap that the table enforces needs none.
pub(super) fn slots(service: &Service, sessions: &Table) -> u32 {
    let cap = service.max_sessions.unwrap_or(0);
    cap * u32::from((cap as usize) < sessions.capacity())
}

impl Balancer {
    /// Counts the sessions that another instance has opened against their services' caps. Those
    /// beyond a cap go on, uncounted.
    pub(super) fn count_sessions(&self, now: u32) {
        let (mut all, mut capped) = (self.cap_slots.words(), HashMap::new());
        for service in &self.services {
            let own;
            (own, all) = all.split_at(slots(service, &self.sessions) as usize);
            if !own.is_empty() {
                let holders = HashSet::<_>::from_iter(own.iter().map(|slot| slot.load(SeqCst)));
                // In no order, or a search would meet long runs of slots that are taken.
                let mut own = Vec::from_iter(own);
                fastrand::Rng::with_seed(0).shuffle(&mut own);
                let key = (service.protocol.number(), service.address);
                capped.insert(key, (holders, own.into_iter()));
            }
        }
        if capped.is_empty() {
            return;
        }
        for entry in self.sessions.entries(now) {
            let flow = Flow::from(entry.key());
            if let Some((holders, slots)) = capped.get_mut(&(flow.protocol, flow.dst)) {
                if !holders.contains(&entry.life()) {
                    slots.any(|it| it.compare_exchange(0, entry.life(), SeqCst, SeqCst).is_ok());
                }
            }
        }
    }
}
