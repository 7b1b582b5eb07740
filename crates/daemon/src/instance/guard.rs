//! Tells the guard which devices have their chains.

use twinpath_core::claims::{Claims, Mode};

use super::Instance;
use crate::guard::Rules;

impl Instance {
    /// For whenever a port has got or lost a device, or its chain has become empty or ceased to be.
    pub(super) fn follow_guard(&mut self) {
        if self.following.started {
            self.guard.set(self.guard_rules());
        }
    }

    fn guard_rules(&self) -> Rules {
        let (links, mut rules) = (self.routing.links(), Rules::default());
        let mut unchained = Vec::new();
        for (port, interface) in self.interfaces() {
            let names = [&interface.name, &port.name];
            let lowers = || self.lowers.beneath(port);
            // A bond without members would pass what its first one brings.
            let device = links.get(port.ifindex);
            let device = device.filter(|_| !port.options.stacked || lowers().next().is_some());
            if device.is_some() {
                (rules.chained).extend(names.map(|name| (name.clone(), port.ifindex)));
            }
            if interface.chain.is_empty() || self.is_left_open(port) {
                continue;
            }
            rules.names.extend(names.map(String::clone));
            match device.map(|link| links.stack(link)) {
                None => unchained.extend(names),
                Some(Ok(stack)) if port.options.stacked => {
                    let members = stack.devices.into_iter();
                    let new = members.filter(|it| lowers().all(|old| old.ifindex != it.ifindex));
                    rules.shut.extend(new.map(|member| member.name.clone()));
                }
                Some(_) => {}
            }
        }
        for name in unchained {
            match links.answering_to(name) {
                Some(link) if rules.chained.iter().any(|it| it.1 == link.ifindex) => false,
                Some(link) => rules.shut.insert(link.name.clone()),
                None => rules.awaited.insert(name.clone()),
            };
        }
        for claims in self.functions.claims() {
            if let Some(pool) = claims.pool() {
                rules.inside.extend(&pool.inside);
                rules.except.extend(&pool.except);
            }
            rules.forwarded |= matches!(claims, Claims::Unknown { rewrites: true });
            let [dnat, snat, dsr] =
                [Mode::Dnat, Mode::Snat, Mode::Dsr].map(|it| claims.backends(it));
            rules.replying.extend(&dnat | &snat);
            rules.asked.extend(&snat | &dsr);
        }
        if rules.translates() {
            rules.translating = self.translating_devices();
        }
        rules
    }
}
