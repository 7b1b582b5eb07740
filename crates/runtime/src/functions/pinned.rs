//! The functions' part of what a successor is to find. Each takes its own back when it is compiled.

use twinpath_datapath::PinnedState;
use twinpath_datapath::plugin::Store;

use super::{Functions, Kind, tracking};

impl Functions {
    pub fn pin_into(&self, pinned: &mut PinnedState) {
        if let Some(connections) = self.connections() {
            pinned.put_table(tracking::PINNED_AS, connections);
        }
        for (name, function) in self.iter() {
            match &function.kind {
                Kind::Balancer(balancer) => balancer.pin_into(name, pinned),
                Kind::Nat(nat) => nat.tables().pin_into(name, pinned),
                Kind::Plugin(plugin) => Store::pin_into(plugin.stores(), name, pinned),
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
