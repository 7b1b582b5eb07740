//! A balancer in a chain, from its section to its table of sessions.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use twinpath_core::addresses::Resolver;
use twinpath_core::claims::{self, Claims};
use twinpath_core::function::{Build, Function, Functions, Section, counted};
use twinpath_core::sessions::{Sessions, commonest, sample, shares};
use twinpath_core::status::Resource;
use twinpath_datapath::{Entry, Flow, FunctionInstance, PinnedState, Table, Timeouts};
use twinpath_host::Family;

use crate::config::Settings;
use crate::service::Service;
use crate::tables::{Balancer, SOURCE_PORTS};

pub fn balancers(functions: &Functions) -> impl Iterator<Item = &Balancer> {
    functions.of().map(|(_, it)| it)
}

impl Section for Settings {
    fn claims(&self) -> Claims {
        let claim = |service: &Service| {
            let backends = service.backends.iter().map(|it| it.address);
            let probed = |backend| Some(service.health.as_ref()?.address(backend));
            claims::Service {
                address: service.address,
                protocol: service.protocol.number(),
                mode: service.mode,
                probed: backends.clone().filter_map(probed).collect(),
                backends: backends.collect(),
                sources: service.sources.clone(),
                source_interfaces: service.source_interfaces.clone(),
                source_ports: self.source_ports.clone().unwrap_or(SOURCE_PORTS),
                spares_host: service.shared.is_some(),
            }
        };
        Claims::Services(self.services.iter().map(claim).collect())
    }

    fn build(&self, build: &Build) -> Result<Box<dyn Function>> {
        let dataplane = build.dataplane;
        let (sessions, past) = match build.previous::<Balancer>() {
            Some(old) => (old.sessions().clone(), old.past()),
            None => Balancer::restore(dataplane, build.name, build.max_sessions)?,
        };
        let timeouts = Timeouts {
            tcp: self.tcp_idle_seconds,
            udp: self.udp_idle_seconds,
        };
        let ports = self.source_ports.clone().unwrap_or(SOURCE_PORTS);
        let balancer =
            Balancer::compile_with(dataplane, &self.services, timeouts, ports, sessions, past)?;
        Ok(Box::new(balancer))
    }

    fn is_rebuilt(&self) -> bool {
        true
    }

    fn resolve(&mut self, name: &str, resolver: &mut Resolver) {
        for service in &mut self.services {
            let family = Family::of(service.address.ip());
            for interface in &service.source_interfaces {
                let address = resolver.claim((name, false), interface, family);
                (service.sources).extend(address.filter(|it| !service.sources.contains(it)));
            }
            if let Some(shared) = &mut service.shared {
                shared.host = resolver.own(family);
            }
        }
    }

    fn describe(&self) -> Option<String> {
        let backends = self.services.iter().map(|it| it.backends.len()).sum();
        let services = counted(self.services.len(), "service");
        Some(format!("{services}, {}", counted(backends, "backend")))
    }
}

impl Function for Balancer {
    fn instance(&self) -> &FunctionInstance {
        self.instance()
    }

    fn pin(&self, name: &str, pinned: &mut PinnedState) {
        self.pin_into(name, pinned);
    }

    fn sessions(&self) -> Option<&dyn Sessions> {
        Some(self)
    }

    fn end_sources(&self, gone: &[IpAddr], now: u32) {
        self.end_sources(gone, now);
    }
}

impl Sessions for Balancer {
    fn table(&self) -> &Table {
        self.sessions()
    }

    fn resources(&self) -> &'static [(Resource, &'static [&'static str])] {
        &[
            (Resource::Table, &["table_full"]),
            (Resource::Ports, &["no_free_port", "source_ports_reclaimed"]),
            (Resource::Cap, &["service_at_cap", "evicted_at_cap"]),
        ]
    }

    fn tunnel_of(&self, entry: &Entry) -> Option<SocketAddr> {
        let (backend, is_direct) = Self::backend_of(entry);
        is_direct.then_some(backend)
    }

    fn culprits(&self, resource: Resource, now: u32) -> Option<String> {
        let table = self.sessions();
        match resource {
            Resource::Table => shares(&sample(table, now, |_| true)),
            Resource::Ports => {
                let pool = |entry: &Entry| {
                    let (request, reply) =
                        (Flow::from(entry.key()), Flow::from(entry.reverse_key()));
                    let is_hidden = reply.dst.ip() != request.src.ip();
                    is_hidden.then_some((reply.protocol, reply.src, reply.dst.ip()))
                };
                let (fullest, _) = commonest(table.entries(now).filter_map(|it| pool(&it)))?;
                let who = shares(&sample(table, now, |it| pool(it) == Some(fullest)))?;
                let (_, backend, source) = fullest;
                Some(format!("{who}, from {source} to the backend {backend}"))
            }
            Resource::Cap => {
                let mut sessions = HashMap::<_, u64>::new();
                for ((protocol, service, _), count) in self.load(now) {
                    *sessions.entry((protocol, service)).or_default() += count;
                }
                let fills = self.services().iter().filter_map(|service| {
                    let key = (service.protocol.number(), service.address);
                    Some((
                        sessions.get(&key)? * 1000 / u64::from(service.max_sessions?),
                        key,
                    ))
                });
                let (_, fullest) = fills.max()?;
                shares(&sample(table, now, |entry| {
                    let flow = Flow::from(entry.key());
                    (flow.protocol, flow.dst) == fullest
                }))
            }
        }
    }
}
