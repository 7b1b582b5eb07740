//! Logs that a gateway has another MAC address.

use std::collections::{BTreeSet, HashMap};

use tracing::info;
use twinpath_host::{Mac, Mirror, NeighbourKey, mac_text};

/// The gateways of the routes, each with the address that it was last known by. That is kept
/// while Linux has none, as it loses the old one before it learns the new.
#[derive(Default)]
pub(super) struct Gateways(HashMap<NeighbourKey, Option<Mac>>);

impl Gateways {
    /// After a change of the routes.
    pub fn follow_routes(&mut self, mirror: &Mirror, gateways: &BTreeSet<NeighbourKey>) {
        let known = |key| {
            let now = mirror.neighbours().get(&key).map(|it| it.mac);
            (key, now.or(self.0.get(&key).copied().flatten()))
        };
        self.0 = gateways.iter().copied().map(known).collect();
    }

    /// A neighbour has this address now.
    pub fn hear(&mut self, mirror: &Mirror, key @ (ifindex, address): NeighbourKey, mac: Mac) {
        let before = self.0.get_mut(&key).and_then(|known| known.replace(mac));
        let link = mirror.links().get(ifindex);
        if let Some((before, link)) = before.filter(|&it| it != mac).zip(link) {
            let [before, mac] = [before, mac].map(mac_text);
            info!(
                "{}: the gateway {address} has moved from {before} to {mac}",
                link.name
            );
        }
    }
}
