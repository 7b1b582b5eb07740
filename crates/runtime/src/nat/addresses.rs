//! Gives NAT's pools and the balancers' sources the addresses of the interfaces that they name.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddrV4};

use twinpath_rules::diagnostic::quote;
use twinpath_rules::nat::{Forward, Settings};
use twinpath_rules::service::{Mode, Service};

use crate::config::Function;
use crate::host::{Family, Links};

type Sections = BTreeMap<String, Function>;

fn services(function: &Function) -> &[Service] {
    match function {
        Function::Balancer(balancer) => &balancer.services,
        _ => &[],
    }
}

/// Whether the function names an interface in the place of an address.
pub(crate) fn names_interfaces(function: &Function) -> bool {
    matches!(function, Function::Nat(nat) if !nat.interfaces.is_empty())
        || (services(function).iter()).any(|it| !it.source_interfaces.is_empty())
}

/// Whether [`resolve`] has work.
pub(crate) fn follows_host(function: &Function) -> bool {
    names_interfaces(function) || services(function).iter().any(|it| it.shared.is_some())
}

fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => v4.is_link_local(),
        IpAddr::V6(v6) => v6.is_unicast_link_local(),
    }
}

/// Its first global address, as `masquerade` chooses; or why there is none, after its name.
fn address_of(links: &Links, name: &str, family: Family) -> Result<IpAddr, String> {
    let link = links.named(name).map_err(|_| "does not exist")?;
    let is_its = |ip: &IpAddr| link.addresses.iter().any(|it| it.net.addr() == *ip);
    let address = links.icmp_source(link.ifindex, family);
    let address = address.filter(|it| is_its(it) && !is_link_local(*it));
    let version = if family == Family::V4 { 4 } else { 6 };
    address.ok_or(format!("has no IPv{version} address"))
}

struct Resolver<'a> {
    links: &'a Links,
    /// The function that gives out each address's ports, and whether it is a NAT.
    owners: BTreeMap<IpAddr, (String, bool)>,
    /// The addresses of all services, and their balancers.
    services: Vec<(std::net::SocketAddr, String)>,
    warnings: BTreeSet<String>,
}

impl Resolver<'_> {
    /// An interface's address, unless that would have a NAT share its ports.
    fn claim(
        &mut self,
        (name, is_nat): (&str, bool),
        interface: &str,
        family: Family,
    ) -> Option<IpAddr> {
        let address = address_of(self.links, interface, family).and_then(|address| {
            match self.owners.entry(address).or_insert((name.into(), is_nat)) {
                (other, theirs) if other != name && (is_nat || *theirs) => {
                    Err(format!("has {address}, whose ports `{other}` gives out"))
                }
                _ => Ok(address),
            }
        });
        let warn = |why: &String| {
            self.warnings.insert(format!(
                "`{name}` translates to the address of {0}, but {0} {why}; until that changes, \
                 flows that have no other address to take are dropped",
                quote(interface)
            ));
        };
        address.inspect_err(warn).ok()
    }

    fn nat(&mut self, name: &str, nat: &mut Settings) {
        for interface in nat.interfaces.clone() {
            let Some(IpAddr::V4(address)) = self.claim((name, true), &interface, Family::V4) else {
                continue;
            };
            if nat.is_inside(address) {
                self.warnings.insert(format!(
                    "{} has {address}, which is in `inside` of `{name}`, so its neighbours are \
                     taken for inside hosts; narrow `inside`",
                    quote(&interface)
                ));
            }
            let ports = nat.shared_ports();
            let mut here = self.services.iter().filter(|(it, _)| it.ip() == address);
            if let Some((service, balancer)) = here.find(|(it, _)| ports.contains(&it.port())) {
                self.warnings.insert(format!(
                    "`{name}` could give out {service}, which is a service of `{balancer}`; \
                     set `ports` to a range without that port"
                ));
            }
            nat.addresses.push(address);
            for (_, forward) in nat.interface_forwards.iter().filter(|it| it.0 == interface) {
                let outside = SocketAddrV4::new(address, forward.outside.port());
                let is_rival =
                    |it: &Forward| (it.protocol, it.outside) == (forward.protocol, outside);
                if nat.forwards.iter().any(is_rival) {
                    (self.warnings)
                        .insert(format!("`{name}` forwards {outside} twice; remove one"));
                } else {
                    nat.forwards.push(Forward {
                        outside,
                        ..*forward
                    });
                }
            }
        }
        nat.addresses.sort();
        nat.addresses.dedup();
    }

    fn service(&mut self, name: &str, service: &mut Service) {
        let family = Family::of(service.address.ip());
        for interface in &service.source_interfaces {
            let address = self.claim((name, false), interface, family);
            (service.sources).extend(address.filter(|it| !service.sources.contains(it)));
        }
        if let Some(shared) = &mut service.shared {
            let own = self.links.iter().flat_map(|link| &link.addresses);
            // Each container's veth brings a link-local one.
            let own = own.map(|it| it.net.addr()).filter(|&it| !is_link_local(it));
            shared.host = own.filter(|&it| Family::of(it) == family).collect();
        }
    }
}

/// Fills in the host's present addresses, in sections as the file has them. Gives warnings.
pub(crate) fn resolve(sections: &mut Sections, links: &Links) -> Vec<String> {
    let mut resolver = Resolver {
        links,
        owners: BTreeMap::new(),
        services: Vec::new(),
        warnings: BTreeSet::new(),
    };
    for (name, function) in sections.iter() {
        if let Function::Nat(nat) = function {
            let pool = nat
                .addresses
                .iter()
                .map(|&it| (it.into(), (name.clone(), true)));
            resolver.owners.extend(pool);
        }
        for service in services(function) {
            let sources = service
                .sources
                .iter()
                .filter(|_| service.mode == Mode::Snat);
            (resolver.owners).extend(sources.map(|&it| (it, (name.clone(), false))));
            resolver.services.push((service.address, name.clone()));
        }
    }
    for (name, function) in sections {
        match function {
            Function::Nat(nat) => resolver.nat(name, nat),
            Function::Balancer(balancer) => {
                (balancer.services.iter_mut()).for_each(|it| resolver.service(name, it));
            }
            _ => {}
        }
    }
    resolver.warnings.into_iter().collect()
}
