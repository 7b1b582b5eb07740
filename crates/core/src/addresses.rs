//! Gives functions the addresses of the interfaces that they name.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use twinpath_host::{Family, Links};
use twinpath_rules::diagnostic::quote;

use crate::claims::{Claims, Mode};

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

pub struct Resolver<'a> {
    links: &'a Links,
    /// The function that gives out each address's ports, and whether it wants all of them.
    owners: BTreeMap<IpAddr, (String, bool)>,
    /// The addresses of all services, and their functions.
    pub services: Vec<(SocketAddr, String)>,
    resolved: Resolved,
}

#[derive(Default)]
pub struct Resolved {
    /// All that the functions were told, in order. They need no change while this stays the same.
    pub answers: Vec<Option<IpAddr>>,
    pub warnings: BTreeSet<String>,
}

impl<'a> Resolver<'a> {
    pub(crate) fn new<'n>(
        links: &'a Links,
        all: impl Iterator<Item = (&'n String, Claims)>,
    ) -> Self {
        let (mut owners, mut services) = (BTreeMap::new(), Vec::new());
        for (name, claims) in all {
            let pool = claims.pool().into_iter().flat_map(|it| &it.addresses);
            owners.extend(pool.map(|&it| (it.into(), (name.clone(), true))));
            for service in claims.services() {
                let sources = service
                    .sources
                    .iter()
                    .filter(|_| service.mode == Mode::Snat);
                owners.extend(sources.map(|&it| (it, (name.clone(), false))));
                services.push((service.address, name.clone()));
            }
        }
        Self {
            links,
            owners,
            services,
            resolved: Resolved::default(),
        }
    }

    /// An interface's address, unless two functions would give out its ports and one is `exclusive`.
    pub fn claim(
        &mut self,
        (name, exclusive): (&str, bool),
        interface: &str,
        family: Family,
    ) -> Option<IpAddr> {
        let address = address_of(self.links, interface, family).and_then(|address| {
            match self
                .owners
                .entry(address)
                .or_insert((name.into(), exclusive))
            {
                (other, theirs) if other != name && (exclusive || *theirs) => {
                    Err(format!("has {address}, whose ports `{other}` gives out"))
                }
                _ => Ok(address),
            }
        });
        let warn = |why: &String| {
            self.warn(format!(
                "`{name}` translates to the address of {0}, but {0} {why}; until that changes, \
                 flows that have no other address to take are dropped",
                quote(interface)
            ));
        };
        let address = address.inspect_err(warn).ok();
        self.resolved.answers.push(address);
        address
    }

    /// The host's addresses. Link-local ones are left out, as each container's veth brings one.
    pub fn own(&mut self, family: Family) -> Vec<IpAddr> {
        let own = self.links.iter().flat_map(|link| &link.addresses);
        let own = own.map(|it| it.net.addr()).filter(|&it| !is_link_local(it));
        let own = Vec::from_iter(own.filter(|&it| Family::of(it) == family));
        self.resolved.answers.extend(own.iter().copied().map(Some));
        own
    }

    pub fn warn(&mut self, warning: String) {
        self.resolved.warnings.insert(warning);
    }

    pub(crate) fn finish(self) -> Resolved {
        self.resolved
    }
}
