//! The backends that commands have added to the file's services, or taken out of them.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tracing::warn;
use twinpath_core::config::Config;
use twinpath_core::control::NOT_STORED;
use twinpath_core::function::Sections;
use twinpath_host::store::{Format, Store};

use crate::backends::Which;
use crate::config::{MAX_BACKENDS, MAX_SERVICE_BACKENDS, Settings};
use crate::service::{Backend, Member, Mode, Protocol, Service};

const MAX_WEIGHT: u16 = 1000;
const DOCUMENT: Format = Format {
    file: "backends.json",
    version: 1,
};

/// Names services in a request. What is left out may be anything.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Services {
    #[serde(default)]
    pub service: Option<SocketAddr>,
    /// `tcp` or `udp`.
    #[serde(default)]
    pub protocol: Option<String>,
}

impl Services {
    fn of<'a>(&self, sections: &'a Sections) -> Result<Vec<&'a Service>> {
        let named = services_of(sections).map(|(_, it)| it).filter(|it| {
            self.service.is_none_or(|address| address == it.address)
                && (self.protocol.as_ref()).is_none_or(|name| *name == it.protocol.to_string())
        });
        let named = Vec::from_iter(named);
        ensure!(
            !named.is_empty(),
            "the instance has no such service\n\
             help: `twinpath backend list` shows the services, which only the file can add"
        );
        Ok(named)
    }
}

/// Why a service has a backend, or has it not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Origin {
    /// The configuration lists it.
    File,
    /// A command has added it.
    Added,
    /// The configuration lists it, and a command has taken it out.
    Removed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedBackend {
    /// The balancer.
    pub function: String,
    pub service: SocketAddr,
    /// `tcp` or `udp`.
    pub protocol: String,
    pub address: SocketAddr,
    /// Its share of new flows.
    pub weight: u16,
    /// Whose word it is there by.
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Key {
    service: SocketAddr,
    protocol: Protocol,
    address: SocketAddr,
}

impl Key {
    fn new(service: &Service, address: SocketAddr) -> Self {
        Self {
            service: service.address,
            protocol: service.protocol,
            address,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    #[serde(flatten)]
    key: Key,
    /// None for a removal.
    weight: Option<u16>,
}

/// As the file has them, each with its balancer.
fn services_of(sections: &Sections) -> impl Iterator<Item = (&String, &Service)> {
    (sections.of::<Settings>()).flat_map(|(name, it)| it.services.iter().map(move |it| (name, it)))
}

fn lists(service: &Service, address: SocketAddr) -> bool {
    service.backends.iter().any(|it| it.address == address)
}

/// Why `service` cannot have a backend at `address`.
fn fault(service: &Service, address: SocketAddr) -> Option<&'static str> {
    let (ip, direct) = (address.ip(), service.mode == Mode::Dsr);
    let broadcast = matches!(ip, IpAddr::V4(ip) if ip.is_broadcast());
    let like_ipv4 = matches!(ip, IpAddr::V6(ip) if ip.to_bits() << 32 == 0);
    let has_source = !service.source_interfaces.is_empty()
        || (service.sources.iter()).any(|it| it.is_ipv4() == ip.is_ipv4());
    Some(if address.port() == 0 {
        "its port is 0"
    } else if ip.is_unspecified() || ip.is_multicast() || broadcast || ip != ip.to_canonical() {
        "it is not the plain address of one host"
    } else if ip.is_loopback() {
        "Linux lets no packet from another machine reach it"
    } else if !direct && ip.is_ipv4() != service.address.is_ipv4() {
        "they differ in IP version"
    } else if direct && address.port() != service.address.port() {
        "direct return cannot change the port"
    } else if direct && (ip == service.address.ip() || like_ipv4) {
        "a tunnel cannot end at that address"
    } else if service.mode != Mode::Dnat && !has_source {
        "the service has no `source` of its IP version"
    } else if service.backends.len() >= MAX_SERVICE_BACKENDS {
        "a service has at most 1024 backends"
    } else {
        return None;
    })
}

/// Each added backend with its weight, and each removed one with `None`.
#[derive(Clone)]
pub(crate) struct Edits {
    store: Store,
    edits: BTreeMap<Key, Option<u16>>,
}

impl Edits {
    pub fn load(store: &Store) -> Self {
        let stored = store.load::<Vec<Stored>>(DOCUMENT);
        let stored = stored.inspect_err(|it| warn!("{it:#}; the backends are the file's"));
        let stored = stored.ok().flatten().into_iter().flatten();
        Self {
            store: store.clone(),
            edits: stored.map(|it| (it.key, it.weight)).collect(),
        }
    }

    /// Gives a warning if it fails.
    pub fn save(&self) -> Option<String> {
        let stored = self.edits.clone().into_iter();
        let stored = Vec::from_iter(stored.map(|(key, weight)| Stored { key, weight }));
        let saved = match stored.is_empty() {
            true => self.store.remove(DOCUMENT),
            false => self.store.save(DOCUMENT, &stored),
        };
        (!saved).then(|| NOT_STORED.into())
    }

    pub fn differ(&self, other: &Self) -> bool {
        self.edits != other.edits
    }

    fn is_removed(&self, service: &Service, address: SocketAddr) -> bool {
        self.edits.get(&Key::new(service, address)) == Some(&None)
    }

    /// Those of a service that the file does not list, with their weights.
    fn added_to<'a>(&'a self, service: &'a Service) -> impl Iterator<Item = (SocketAddr, u16)> {
        let first = Key::new(service, ([0; 4], 0).into());
        let its = self.edits.range(first..).take_while(move |(key, _)| {
            (key.service, key.protocol) == (first.service, first.protocol)
        });
        let added = its.filter_map(|(key, weight)| Some((key.address, (*weight)?)));
        added.filter(|(address, _)| !lists(service, *address))
    }

    /// Those of a service that `which` names, removed ones too.
    fn named(&self, service: &Service, which: Which) -> Vec<SocketAddr> {
        let listed = service.backends.iter().map(|it| it.address);
        let all = listed.chain(self.added_to(service).map(|(address, _)| address));
        all.filter(|it| which.names(*it)).collect()
    }

    /// What adding `which` is about: the removed backends that it names, else the others that it
    /// names, else a new one.
    fn meant(&self, service: &Service, which: Which) -> Vec<SocketAddr> {
        let named = self.named(service, which).into_iter();
        match named.partition::<Vec<_>, _>(|it| self.is_removed(service, *it)) {
            (removed, _) if !removed.is_empty() => removed,
            (_, others) if !others.is_empty() => others,
            _ => vec![which.or_port(service.address.port())],
        }
    }

    /// The file's `service` as the commands have left it, and why it lacks some added backends.
    pub fn edited(&self, service: &Service) -> (Service, Vec<String>) {
        let (mut edited, mut faults) = (service.clone(), Vec::new());
        (edited.backends).retain(|it| !self.is_removed(service, it.address));
        for (address, weight) in self.added_to(service) {
            match fault(&edited, address) {
                Some(why) => faults.push(format!(
                    "{address} cannot be a backend of {} {}: {why}",
                    service.protocol, service.address
                )),
                None => edited.backends.push(Backend {
                    weight,
                    ..Backend::new(address)
                }),
            }
        }
        (edited, faults)
    }

    /// The backends of the file's `sections`, as the commands have left them.
    pub fn members(&self, sections: &Sections) -> HashSet<Member> {
        let members = |(_, service): (_, &Service)| {
            let backends = self.edited(service).0.backends;
            Vec::from_iter(backends.iter().map(|it| service.member(it)))
        };
        services_of(sections).flat_map(members).collect()
    }

    /// Changes the services of a configuration that has just been read. Gives warnings.
    pub fn apply(&self, config: &mut Config) -> Vec<String> {
        let mut warnings = Vec::new();
        for (_, balancer) in config.functions.of_mut::<Settings>() {
            for service in &mut balancer.services {
                let faults;
                (*service, faults) = self.edited(service);
                warnings.extend(faults);
            }
        }
        warnings
    }

    /// Gives warnings. After an error, it is not to be used.
    pub fn add(
        &mut self,
        sections: &Sections,
        which: Which,
        services: &Services,
        weight: Option<u16>,
    ) -> Result<Vec<String>> {
        ensure!(
            weight.is_none_or(|it| it <= MAX_WEIGHT),
            "a weight is from 0 to {MAX_WEIGHT}"
        );
        let services = services.of(sections)?;
        ensure!(
            services.iter().all(|it| it.address == services[0].address),
            "the instance has services at several addresses\nhelp: name one with `--service`"
        );
        let mut warnings = Vec::new();
        let meant = services.into_iter().flat_map(|service| {
            let addresses = self.meant(service, which).into_iter();
            addresses.map(move |address| (service, address))
        });
        for (service, address) in Vec::from_iter(meant) {
            let key = Key::new(service, address);
            if !lists(service, address) {
                let before = self.edited(service).1;
                let old = self.edits.get(&key).copied().flatten();
                self.edits.insert(key, weight.or(old).or(Some(1)));
                let faults = self.edited(service).1;
                if let Some(fault) = faults.iter().find(|it| !before.contains(it)) {
                    bail!("{fault}");
                }
            } else if self.edits.remove(&key).is_none() || weight.is_some() {
                let name = format!("{} {}", service.protocol, service.address);
                warnings.push(format!(
                    "the file lists {address} for {name}, and decides its weight"
                ));
            }
        }
        let serving = services_of(sections).map(|(_, it)| self.edited(it).0.backends.len());
        ensure!(
            serving.sum::<usize>() <= MAX_BACKENDS,
            "an instance has at most {MAX_BACKENDS} backends"
        );
        Ok(warnings)
    }

    /// Gives warnings.
    pub fn remove(
        &mut self,
        sections: &Sections,
        which: Which,
        of: &Services,
    ) -> Result<Vec<String>> {
        let (mut found, mut warnings) = (false, Vec::new());
        for service in of.of(sections)? {
            let named = self.named(service, which);
            for &address in &named {
                match lists(service, address) {
                    true => self.edits.insert(Key::new(service, address), None),
                    false => self.edits.remove(&Key::new(service, address)),
                };
            }
            found |= !named.is_empty();
            let left = self.edited(service).0.backends;
            if !named.is_empty() && !left.iter().any(Backend::is_willing) {
                let name = format!("{} {}", service.protocol, service.address);
                warnings.push(format!("{name} has no backend left, and drops new flows"));
            }
        }
        ensure!(
            found,
            "no service that matches has the backend {which}\nhelp: `twinpath backend list` shows them"
        );
        Ok(warnings)
    }

    pub fn list<'a>(
        &'a self,
        sections: &'a Sections,
        only: Option<Which>,
    ) -> impl Iterator<Item = ListedBackend> {
        services_of(sections).flat_map(move |(function, service)| {
            let listed =
                service
                    .backends
                    .iter()
                    .map(move |it| match self.is_removed(service, it.address) {
                        true => (it.address, it.weight, Origin::Removed),
                        false => (it.address, it.weight, Origin::File),
                    });
            let added = self.added_to(service);
            let all = listed.chain(added.map(|(address, weight)| (address, weight, Origin::Added)));
            let all = all.filter(move |it| only.is_none_or(|only| only.names(it.0)));
            all.map(move |(address, weight, origin)| ListedBackend {
                function: function.clone(),
                service: service.address,
                protocol: service.protocol.to_string(),
                address,
                weight,
                origin,
            })
        })
    }

    /// That the file lists backends which get no flows.
    pub fn reminder(&self, sections: &Sections) -> Option<String> {
        let it = self
            .list(sections, None)
            .find(|it| it.origin == Origin::Removed)?;
        Some(format!(
            "`backend remove` keeps {} out of {} {}; delete it from the file, or \
             `backend add` it again",
            it.address, it.protocol, it.service
        ))
    }

    /// Forgets what the file now says itself, and what has no service. Gives warnings.
    pub fn prune(&mut self, sections: &Sections) -> Vec<String> {
        let (before, mut warnings) = (self.edits.len(), Vec::new());
        self.edits.retain(|key, weight| {
            let services = services_of(sections).map(|(_, it)| it);
            let mut its = services.filter(|it| it.address == key.service);
            let service = its.find(|it| it.protocol == key.protocol);
            if service.is_none() && weight.is_some() {
                warnings.push(format!(
                    "the added backend {} is forgotten, as {} {} has gone",
                    key.address, key.protocol, key.service
                ));
            }
            service.is_some_and(|it| lists(it, key.address) == weight.is_none())
        });
        if self.edits.len() != before {
            self.save();
        }
        warnings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let sample = r#"{"version": 1, "content": [
            {"service": "203.0.113.10:80", "protocol": "tcp", "address": "198.51.100.2:80", "weight": null},
            {"service": "203.0.113.10:80", "protocol": "tcp", "address": "198.51.100.3:81", "weight": 2}]}"#;
        std::fs::write(folder.path().join("backends.json"), sample)?;
        let backends = vec![Backend::new("198.51.100.2:80".parse()?)];
        let service = Service::new("203.0.113.10:80".parse()?, Protocol::Tcp, backends);
        let (edited, _) = Edits::load(&Store::new(folder.path(), "")).edited(&service);
        let left = edited.backends.iter().map(|it| (it.address, it.weight));
        assert_eq!(Vec::from_iter(left), [("198.51.100.3:81".parse()?, 2)]);
        Ok(())
    }
}
