//! A session's rules while a request changes them.
//!
//! A draft is a copy in which rules name each other by id. Nothing else is touched until it has
//! compiled, so a request applies whole or not at all.

use twinpath_pfcp::Error;
use twinpath_pfcp::ie::FailedRule;

use super::Settings;
use super::flows::{self, Applications, Flows, oriented};
use crate::rules::{
    Far, Filter, Indices, Interface, MAX_FILTERS, NetworkIndex, Pdr, Qer, Rules, Subscriber, Urr,
};

/// What [`Rules`] leave out, and later requests refer to.
#[derive(Clone, Debug, Default)]
pub(super) struct Names {
    pub bar: Option<u8>,
    /// TEIDs by CHOOSE ID.
    pub chosen: Vec<(u8, u32)>,
    /// By PDR id, where they have an application id or filter ids.
    pub flows: Vec<(u16, Flows)>,
    /// The SMF has restored the session, and so uses CHOOSE IDs that we were never told of.
    pub restored: bool,
    /// QERs or URRs that no PDR named have given way to new ones. The SMF may still name them.
    pub forgetful: bool,
}

impl Names {
    pub fn is_empty(&self) -> bool {
        let has_ids = self.bar.is_some() || !self.chosen.is_empty() || !self.flows.is_empty();
        !(has_ids || self.restored || self.forgetful)
    }
}

pub(super) struct DraftPdr {
    pub id: u16,
    pub precedence: u32,
    pub source: Interface,
    pub teid: Option<u32>,
    /// `None` follows the session.
    pub network: Option<NetworkIndex>,
    pub subscriber: Subscriber,
    pub qfis: u64,
    pub flows: Flows,
    pub remove_tunnel: bool,
    pub remove_container: bool,
    pub far: u32,
    pub qers: Vec<u32>,
    pub urrs: Vec<u32>,
}

pub(super) struct DraftFar {
    /// Its destination and network give way to those below.
    pub rule: Far,
    /// `None` is the side opposite its PDRs.
    pub destination: Option<Interface>,
    /// `None` follows the session.
    pub network: Option<NetworkIndex>,
}

#[derive(Default)]
pub(super) struct Draft {
    pub pdrs: Vec<DraftPdr>,
    pub fars: Vec<DraftFar>,
    pub qers: Vec<Qer>,
    pub urrs: Vec<Urr>,
    pub bar: Option<u8>,
    pub buffer_packets: Option<u16>,
    pub chosen: Vec<(u8, u32)>,
    pub restored: bool,
    pub forgetful: bool,
    /// A session stays on its network once it has an address there.
    network: Option<NetworkIndex>,
}

/// Where application ids are looked up, in order.
#[derive(Clone, Copy)]
pub(super) struct Catalog<'a>(pub [&'a Applications; 2]);

impl<'a> Catalog<'a> {
    pub fn get(self, id: &[u8]) -> Option<&'a [Filter]> {
        self.0
            .iter()
            .find_map(|known| known.get(id))
            .map(|all| &**all)
    }
}

impl Draft {
    pub fn of(rules: &Rules, names: Option<&Names>) -> Self {
        let none = Names::default();
        let names = names.unwrap_or(&none);
        let settled = rules.subscriber != Subscriber::default();
        let own =
            |network| Some(network).filter(|&it| it != rules.network || (!settled && it != 0));
        let pdr = |pdr: &Pdr| DraftPdr {
            id: pdr.id,
            precedence: pdr.precedence,
            source: pdr.source,
            teid: pdr.teid,
            network: own(pdr.network),
            subscriber: Subscriber {
                ipv4: rules.subscriber.ipv4.filter(|_| pdr.ipv4),
                ipv6: rules.subscriber.ipv6.filter(|_| pdr.ipv6),
            },
            qfis: pdr.qfis,
            flows: match names.flows.iter().find(|(id, _)| *id == pdr.id) {
                Some((_, flows)) => flows.clone(),
                None => Flows::of(pdr.filters.as_deref(), pdr.source),
            },
            remove_tunnel: pdr.remove_tunnel,
            remove_container: pdr.remove_container,
            far: rules.far(pdr).id,
            qers: pdr
                .qers
                .iter()
                .map(|&at| rules.qers[usize::from(at)].id)
                .collect(),
            urrs: pdr
                .urrs
                .iter()
                .map(|&at| rules.urrs[usize::from(at)].id)
                .collect(),
        };
        let far = |&rule: &Far| DraftFar {
            rule,
            destination: Some(rule.destination),
            network: own(rule.network),
        };
        Self {
            pdrs: rules.pdrs.iter().map(pdr).collect(),
            fars: rules.fars.iter().map(far).collect(),
            qers: rules.qers.to_vec(),
            urrs: rules.urrs.to_vec(),
            bar: names.bar,
            buffer_packets: rules.buffer_packets,
            chosen: names.chosen.clone(),
            restored: names.restored,
            forgetful: names.forgetful,
            network: settled.then_some(rules.network),
        }
    }

    pub fn compile(
        mut self,
        settings: &Settings,
        catalog: Catalog,
    ) -> Result<(Rules, Names), Error> {
        self.pdrs.sort_by_key(|pdr| (pdr.precedence, pdr.id));
        self.follow_references()?;
        let subscriber = self.subscriber()?;
        for pdr in &self.pdrs {
            if pdr
                .subscriber
                .addresses()
                .any(|address| settings.takes_from_host(address))
            {
                let why = "the subscriber's address is this host's, and in no pool";
                return Err(Error::in_rule(FailedRule::Pdr(pdr.id), why));
            }
        }
        let network = self.network(subscriber, settings);
        let mut room = MAX_FILTERS;
        // Sized exactly: what a shrinking allocation gives back is too small to be used again.
        let mut pdrs = Vec::with_capacity(self.pdrs.len());
        for pdr in &self.pdrs {
            let compiled = self.pdr(pdr, network, catalog, &mut room);
            pdrs.push(compiled.map_err(|why| Error::in_rule(FailedRule::Pdr(pdr.id), why))?);
        }
        let rules = Rules {
            subscriber,
            network,
            buffer_packets: self.buffer_packets,
            pdrs: pdrs.into(),
            fars: self.fars.iter().map(|far| self.far(far, network)).collect(),
            qers: self.qers[..].into(),
            urrs: self.urrs[..].into(),
        };
        self.chosen
            .retain(|&(_, teid)| rules.teids().any(|used| used == teid));
        let named = self.pdrs.iter().filter(|pdr| pdr.flows.has_names());
        let names = Names {
            bar: self.bar,
            chosen: self.chosen,
            restored: self.restored,
            forgetful: self.forgetful,
            flows: named.map(|pdr| (pdr.id, pdr.flows.clone())).collect(),
        };
        Ok((rules, names))
    }

    /// Open5GS gives a two-way filter in full on the downlink, and by its id alone on the uplink.
    fn follow_references(&mut self) -> Result<(), Error> {
        let listed = self.pdrs.iter().flat_map(|pdr| pdr.flows.listed());
        let full: Vec<_> = listed
            .filter(|one| one.id.is_some() && !one.reference)
            .cloned()
            .collect();
        let mut total = 0;
        for pdr in &mut self.pdrs {
            let Flows::Listed(listed) = &mut pdr.flows else {
                continue;
            };
            let fail = |why| Err(Error::in_rule(FailedRule::Pdr(pdr.id), why));
            for reference in listed.iter_mut().filter(|one| one.reference) {
                if let Some(full) = full.iter().find(|full| full.id == reference.id) {
                    reference.filters.clone_from(&full.filters);
                }
                total += reference.filters.len();
                if reference.filters.is_empty() {
                    return fail("no filter of the session has the filter id that it names");
                } else if total > MAX_FILTERS {
                    return fail(flows::TOO_MANY);
                }
            }
        }
        Ok(())
    }

    fn subscriber(&self) -> Result<Subscriber, Error> {
        self.pdrs
            .iter()
            .try_fold(Subscriber::default(), |all, pdr| {
                let Subscriber { ipv4, ipv6 } = pdr.subscriber;
                let prefix = |address: std::net::Ipv6Addr| address.to_bits() >> 64;
                if all.ipv4.zip(ipv4).is_some_and(|(a, b)| a != b)
                    || all
                        .ipv6
                        .zip(ipv6)
                        .is_some_and(|(a, b)| prefix(a) != prefix(b))
                {
                    let why = "a session has at most one IPv4 address and one IPv6 prefix";
                    return Err(Error::in_rule(FailedRule::Pdr(pdr.id), why));
                }
                Ok(Subscriber {
                    ipv4: all.ipv4.or(ipv4),
                    ipv6: all.ipv6.or(ipv6),
                })
            })
    }

    /// A network instance beside a tunnel names the transport network, and so does not count.
    fn network(&self, subscriber: Subscriber, settings: &Settings) -> NetworkIndex {
        let from = self.pdrs.iter().filter(|pdr| pdr.teid.is_none());
        let to = self
            .fars
            .iter()
            .filter(|far| far.destination == Some(Interface::Core) && far.rule.tunnel.is_none());
        let mut named = from.map(|pdr| pdr.network).chain(to.map(|far| far.network));
        self.network
            .or_else(|| named.find_map(|network| network))
            .or_else(|| {
                subscriber
                    .addresses()
                    .find_map(|it| settings.network_holding(it, 0))
            })
            .unwrap_or(0)
    }

    fn pdr(
        &self,
        pdr: &DraftPdr,
        network: NetworkIndex,
        catalog: Catalog,
        room: &mut usize,
    ) -> Result<Pdr, &'static str> {
        let turn = |&filter| oriented(filter, pdr.source);
        let filters: Option<Box<[Filter]>> = match &pdr.flows {
            Flows::Any => None,
            Flows::Listed(all) => Some(all.iter().flat_map(|one| &one.filters).map(turn).collect()),
            // One whose PFDs were deleted matches nothing.
            Flows::Application(id) => {
                Some(catalog.get(id).unwrap_or(&[]).iter().map(turn).collect())
            }
        };
        let count = filters.as_ref().map_or(0, |filters| filters.len());
        *room = room.checked_sub(count).ok_or(flows::TOO_MANY)?;
        let far = self.fars.iter().position(|far| far.rule.id == pdr.far);
        let qers = positions(&pdr.qers, &self.qers, |qer| qer.id)
            .ok_or("it names a QER that does not exist")?;
        let urrs = positions(&pdr.urrs, &self.urrs, |urr| urr.id)
            .ok_or("it names a URR that does not exist")?;
        Ok(Pdr {
            id: pdr.id,
            precedence: pdr.precedence,
            source: pdr.source,
            teid: pdr.teid,
            network: pdr.network.unwrap_or(network),
            ipv4: pdr.subscriber.ipv4.is_some(),
            ipv6: pdr.subscriber.ipv6.is_some(),
            qfis: pdr.qfis,
            filters,
            remove_tunnel: pdr.remove_tunnel,
            remove_container: pdr.remove_container,
            far: far.ok_or("it names a FAR that does not exist")? as u8,
            qers: Indices::new(&qers).ok_or("a PDR names at most 4 QERs")?,
            urrs: Indices::new(&urrs).ok_or("a PDR names at most 8 URRs")?,
        })
    }

    fn far(&self, far: &DraftFar, network: NetworkIndex) -> Far {
        let uplink = |pdr: &DraftPdr| pdr.far == far.rule.id && pdr.source == Interface::Access;
        Far {
            destination: match far.destination {
                Some(stated) => stated,
                None if self.pdrs.iter().any(uplink) => Interface::Core,
                None => Interface::Access,
            },
            network: far.network.unwrap_or(network),
            ..far.rule
        }
    }
}

/// Where the rules with these ids are. An id that is listed twice must not count twice.
fn positions<T>(ids: &[u32], rules: &[T], id_of: fn(&T) -> u32) -> Option<Vec<u8>> {
    let mut found = Vec::new();
    for &id in ids {
        let at = rules.iter().position(|rule| id_of(rule) == id)? as u8;
        if !found.contains(&at) {
            found.push(at);
        }
    }
    Some(found)
}
