//! A NAT in a chain, from its section to its table of sessions.

use std::net::{IpAddr, SocketAddrV4};

use anyhow::Result;
use twinpath_core::addresses::Resolver;
use twinpath_core::claims::{Claims, Pool};
use twinpath_core::function::{Build, Function, Functions, Section, counted};
use twinpath_core::sessions::{Sessions, sample, shares};
use twinpath_core::status::Resource;
use twinpath_datapath::{Entry, Flow, FunctionInstance, PinnedState, Table};
use twinpath_host::Family;
use twinpath_host::ports::ranges;
use twinpath_rules::diagnostic::quote;
use twinpath_rules::rule::Protocol;

use crate::tables::{Forward, Nat, Settings, Tables};

pub fn nats(functions: &Functions) -> impl Iterator<Item = &Nat> {
    functions.of().map(|(_, it)| it)
}

impl Section for Settings {
    fn claims(&self) -> Claims {
        let forwards = self
            .forwards
            .iter()
            .map(|it| (it.protocol, it.outside.into()));
        Claims::Pool(Pool {
            inside: self.inside.clone(),
            except: self.except.clone(),
            addresses: self.addresses.clone(),
            interfaces: self.interfaces.clone(),
            outside_interfaces: self.outside_interfaces.clone(),
            shared_ports: ranges(&self.shared_ports()),
            forwards: forwards.collect(),
        })
    }

    fn build(&self, build: &Build) -> Result<Box<dyn Function>> {
        let dataplane = build.dataplane;
        let tables = match build.previous::<Nat>() {
            Some(old) => old.tables().clone(),
            None => Tables::restore(dataplane, build.name, build.max_sessions)?,
        };
        let interfaces: Vec<_> = build.interfaces.iter().map(|it| &*it.name).collect();
        Ok(Box::new(Nat::compile(
            dataplane,
            self.clone(),
            &interfaces,
            tables,
        )?))
    }

    fn is_rebuilt(&self) -> bool {
        true
    }

    fn resolve(&mut self, name: &str, resolver: &mut Resolver) {
        for interface in self.interfaces.clone() {
            let Some(IpAddr::V4(address)) = resolver.claim((name, true), &interface, Family::V4)
            else {
                continue;
            };
            if self.is_inside(address) {
                resolver.warn(format!(
                    "{} has {address}, which is in `inside` of `{name}`, so its neighbours are \
                     taken for inside hosts; narrow `inside`",
                    quote(&interface)
                ));
            }
            let ports = self.shared_ports();
            let mut here = resolver
                .services
                .iter()
                .filter(|(it, _)| it.ip() == address);
            if let Some((service, other)) = here.find(|(it, _)| ports.contains(&it.port())) {
                resolver.warn(format!(
                    "`{name}` could give out {service}, which is a service of `{other}`; \
                     set `ports` to a range without that port"
                ));
            }
            self.addresses.push(address);
            for (_, forward) in self
                .interface_forwards
                .iter()
                .filter(|it| it.0 == interface)
            {
                let outside = SocketAddrV4::new(address, forward.outside.port());
                let is_rival =
                    |it: &Forward| (it.protocol, it.outside) == (forward.protocol, outside);
                if self.forwards.iter().any(is_rival) {
                    resolver.warn(format!("`{name}` forwards {outside} twice; remove one"));
                } else {
                    self.forwards.push(Forward {
                        outside,
                        ..*forward
                    });
                }
            }
        }
        self.addresses.sort();
        self.addresses.dedup();
    }

    fn describe(&self) -> Option<String> {
        let fixed =
            (!self.addresses.is_empty()).then(|| format!("a pool of {}", self.addresses.len()));
        let named = self.interfaces.iter();
        let named = named.map(|it| format!("the address of {}", it.escape_debug()));
        let pool = Vec::from_iter(fixed.into_iter().chain(named)).join(" and ");
        let forwards = self.forwards.len() + self.interface_forwards.len();
        Some(format!("{pool}, {}", counted(forwards, "forward")))
    }
}

impl Function for Nat {
    fn instance(&self) -> &FunctionInstance {
        self.instance()
    }

    fn pin(&self, name: &str, pinned: &mut PinnedState) {
        self.tables().pin_into(name, pinned);
    }

    fn sessions(&self) -> Option<&dyn Sessions> {
        Some(self)
    }
}

impl Sessions for Nat {
    fn table(&self) -> &Table {
        &self.tables().sessions
    }

    fn resources(&self) -> &'static [(Resource, &'static [&'static str])] {
        &[
            (Resource::Table, &["table_full"]),
            (Resource::Ports, &["no_free_port", "ports_reclaimed"]),
            (Resource::Cap, &["host_at_cap"]),
        ]
    }

    fn evicted(&self) -> u64 {
        self.tables().sessions.evicted() + self.tables().mappings.evicted()
    }

    fn end(&self, entries: &mut dyn Iterator<Item = Entry>, now: u32) -> usize {
        self.end_sessions(entries, now)
    }

    fn culprits(&self, resource: Resource, now: u32) -> Option<String> {
        let tables = self.tables();
        match resource {
            Resource::Table => shares(&sample(&tables.sessions, now, |_| true)),
            Resource::Ports => {
                let fill = |&((address, _), used): &(_, u64)| {
                    used * 1000 / u64::from(self.ports_on(address).max(1))
                };
                let ((address, protocol), _) =
                    self.usage(now).ports.into_iter().max_by_key(fill)?;
                let who = shares(&sample(&tables.mappings, now, |entry| {
                    let reply = Flow::from(entry.reverse_key());
                    (reply.protocol, reply.dst.ip()) == (protocol, address.into())
                }))?;
                Some(format!(
                    "{who}, for {} at {address}",
                    Protocol::Number(protocol)
                ))
            }
            Resource::Cap => {
                let (host, _) = self.usage(now).hosts.into_iter().max_by_key(|it| it.1[0])?;
                Some(format!("flows from {host}"))
            }
        }
    }
}
