//! The functions' part of what a successor is to find. Each takes its own back when it is compiled.

use twinpath_datapath::Estate;
use twinpath_datapath::outside::Store;

use super::{Functions, Kind, tracking};

impl Functions {
    pub fn bequeath(&self, estate: &mut Estate) {
        if let Some(connections) = self.connections() {
            estate.put_table(tracking::KEPT_AS, connections);
        }
        for (name, function) in self.iter() {
            match &function.kind {
                Kind::Balancer(balancer) => balancer.bequeath(name, estate),
                Kind::Nat(nat) => nat.tables().bequeath(name, estate),
                Kind::Outside(outside) => Store::bequeath(outside.stores(), name, estate),
                Kind::Firewall { .. }
                | Kind::Router
                | Kind::Macswap
                | Kind::Synthetic
                | Kind::Upf
                | Kind::Rust(_) => {}
            }
        }
    }
}
