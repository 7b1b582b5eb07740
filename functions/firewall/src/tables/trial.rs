//! Which rule has decided a packet that ran on a copy of a firewall's arrays.

use std::sync::atomic::Ordering::Relaxed;

use twinpath_datapath::FunctionInstance;

use super::added::Added;
use super::exact::Exact;
use super::{Firewall, Hit};

impl Firewall {
    /// Sets the hits of every rule in `copy` to zero.
    pub fn clear_hits_in(&self, copy: &FunctionInstance) {
        let counters = self.ranked.counters_in(copy).map(|it| it.1);
        (counters.filter(|hits| hits.load(Relaxed) != 0)).for_each(|hits| hits.store(0, Relaxed));
        Exact::clear_hits_in(copy);
        Added::clear_hit_in(copy);
    }

    /// A rule of its own that has been hit in `copy` since then.
    pub fn hit_in(&self, copy: &FunctionInstance) -> Option<Hit> {
        let mut counters = self.ranked.counters_in(copy);
        match counters.find(|it| it.1.load(Relaxed) != 0) {
            Some((rank, _)) => Some(self.ranked.hit(rank)),
            None => self.exact.in_copy(copy).hits().next(),
        }
    }
}
