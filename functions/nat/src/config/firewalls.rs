//! Warns of a forward that a firewall lets nobody reach.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use twinpath_core::claims::{AllowSet, Claims, Packets};
use twinpath_core::config::Interface;
use twinpath_core::config::walk::Walker;
use twinpath_rules::diagnostic::quote;
use twinpath_rules::rule::TCP;

use super::neighbours::Nat;
use crate::tables::Forward;

/// A firewall that a forward's packets meet, and their destination there.
type Stop<'a> = (&'a String, &'a AllowSet, SocketAddr);

impl Nat<'_> {
    pub(super) fn passes_firewalls(
        &self,
        walker: &mut Walker,
        claims: &BTreeMap<String, Claims>,
        outside: &[String],
    ) {
        let fixed = (self.settings.forwards.iter()).map(|it| (it.outside.to_string(), it));
        let named = (self.settings.interface_forwards.iter())
            .map(|(name, it)| (format!("{}:{}", name.escape_debug(), it.outside.port()), it));
        let forwards = Vec::from_iter(fixed.chain(named));
        if forwards.is_empty() {
            return;
        }
        let entrances = self.interfaces.iter();
        let entrances = entrances.filter(|it| outside.is_empty() || outside.contains(&it.name));
        let chain = |it: &Interface| {
            let chain = it
                .chain
                .iter()
                .filter_map(|name| claims.get_key_value(name));
            Vec::from_iter(chain.take_while(|(_, it)| !it.is_unknown()))
        };
        let mut entrances: Vec<_> = entrances.map(|it| (&it.name, chain(it))).collect();
        // Where the file does not say which side is outside, rules for inside hosts do.
        let is_inside = |ip| matches!(ip, IpAddr::V4(v4) if self.settings.is_inside(v4));
        let mut inside_sides = 0;
        if outside.is_empty() {
            let all = entrances.len();
            entrances.retain(|(_, chain)| {
                !chain
                    .iter()
                    .any(|(_, it)| it.allow_set().sources().any(is_inside))
            });
            inside_sides = usize::from(entrances.len() == all);
        }

        for (address, forward) in forwards {
            let packets = |to| Packets::to(forward.protocol, to);
            let (mut blocked, mut is_invited) = (Vec::new(), false);
            for (interface, chain) in &entrances {
                let stops = self.stops(chain, forward);
                match stops.iter().find(|(_, it, to)| it.blocks(packets(*to))) {
                    Some(&(firewall, _, to)) => blocked.push((interface, firewall, to)),
                    None => is_invited |= stops.iter().any(|(_, it, to)| it.invites(packets(*to))),
                }
            }
            let is_shut = !is_invited && blocked.len() + inside_sides >= entrances.len();
            let Some((interface, firewall, to)) = blocked.first().filter(|_| is_shut) else {
                continue;
            };
            let interface = quote(interface);
            let protocol = if forward.protocol == TCP {
                "tcp"
            } else {
                "udp"
            };
            let end = match to.ip().is_unspecified() {
                true => format!("port {}", to.port()),
                false => format!("{} port {}", to.ip(), to.port()),
            };
            let mut help = format!("add `allow {protocol} to {end}` to its rules");
            if outside.is_empty() {
                help += &format!("; if {interface} is inside, set `outside_interfaces`");
            }
            let message = format!(
                "`{firewall}` drops every new flow that arrives at {interface} for the forward of {address}"
            );
            walker.warn(self.span("forward"), message, help);
        }
    }

    /// Up to a function that may take the packets over.
    fn stops<'a>(&self, chain: &[(&'a String, &'a Claims)], forward: &Forward) -> Vec<Stop<'a>> {
        let (mut stops, mut to) = (Vec::new(), SocketAddr::from(forward.outside));
        for &(name, claims) in chain {
            match claims {
                Claims::Filter(allowed) => stops.push((name, allowed, to)),
                Claims::Pool(_) if name == self.name => to = forward.inside.into(),
                Claims::Services(services) if services.iter().any(|it| it.address == to) => break,
                Claims::Tunnels(_) if to == forward.inside.into() => break,
                _ => {}
            }
        }
        stops
    }
}
