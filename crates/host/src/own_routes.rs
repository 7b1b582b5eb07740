//! Routes and rules that need no device of twinpath's, and so outlive its process.
//!
//! They carry a mark, by which a successor or `twinpath detach` finds them: it is the routes'
//! metric, and the first number of the tables.

use std::io;
use std::net::{IpAddr, Ipv6Addr};

use anyhow::{Context, Result, anyhow};
use ipnet::IpNet;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::neighbour::{NeighbourHeader, NeighbourState};
use netlink_packet_route::route::{RouteHeader, RouteProtocol, RouteType};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleHeader};
use serde::{Deserialize, Serialize};
use tracing::warn;
use twinpath_linux::netlink::{Attrs, Netlink, attribute, destination, encode, octets, text};
use twinpath_linux::{OWN_TABLES, RouteError};

use crate::undo_log::UndoEntry;

/// For each mark.
const TABLES: u32 = 512;
const MAIN: u32 = libc::RT_TABLE_MAIN as u32;
/// Right after the host's own addresses.
const RULE_PRIORITY: u32 = 1;
const FRA_SRC: u16 = 2;
const FRA_IIFNAME: u16 = 3;
const FRA_TABLE: u16 = 15;
/// The neighbour of an [`OwnRoute::Outlet`], for either IP version.
const OUTLET: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0x7477, 0x696e, 0x7061, 0x7468);

/// One route or rule. Tables count from 0 for each mark.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OwnRoute {
    /// Drops what no other route for the prefix takes: in such a table, or in the main one.
    Blackhole(IpNet, Option<u16>),
    /// A table's default route.
    Gateway(IpAddr, u16),
    /// What comes from a prefix, by the interface of that name, goes by a table.
    Rule(IpNet, String, u16),
    /// Leads out of the interface with this index, to a neighbour that needs no resolving, for a tc
    /// program there to take over.
    Outlet(IpNet, u32),
}

/// Tells an instance's routes and rules from all others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark(u32);

/// Tells the user what to do if `error` is that a UPF's pool cannot be routed to its device.
pub fn pool_error(error: anyhow::Error) -> anyhow::Error {
    let Some(RouteError { prefix, cause }) = error.downcast_ref() else {
        return error;
    };
    match (cause.raw_os_error(), prefix.addr()) {
        (Some(libc::EEXIST), _) => anyhow!(
            "the host already has a route for the pool {prefix}\n\
             help: another UPF may have left it, as on Open5GS's `ogstun`: \
             then `ip route delete {prefix}`. If it is one of the host's own networks, choose another pool"
        ),
        (Some(libc::EACCES | libc::EOPNOTSUPP), IpAddr::V6(_)) => anyhow!(
            "cannot route the pool {prefix}, as new interfaces have IPv6 off\n\
             help: run `sysctl -w net.ipv6.conf.default.disable_ipv6=0`, or remove the pool"
        ),
        _ => anyhow!("cannot add a route for the pool {prefix}: {cause}"),
    }
}

/// The prefix that holds all addresses of an IP version.
pub fn everywhere(ipv4: bool) -> IpNet {
    match ipv4 {
        true => IpNet::V4(Default::default()),
        false => IpNet::V6(Default::default()),
    }
}

/// [`OUTLET`] on an interface. No bridge passes on a frame for its address, which 802.1D reserves.
fn outlet(ifindex: u32) -> Vec<u8> {
    let header = NeighbourHeader {
        family: AddressFamily::Inet6,
        ifindex,
        state: NeighbourState::Permanent,
        ..NeighbourHeader::default()
    };
    let parts = [
        encode(&header),
        attribute(libc::NDA_DST, &OUTLET.octets()),
        attribute(libc::NDA_LLADDR, &[1, 0x80, 0xc2, 0, 0, 0xe]),
    ];
    parts.concat()
}

impl Mark {
    /// That of the instance with this name.
    pub fn of(instance: &str) -> Self {
        let offset = crc32fast::hash(instance.as_bytes()) % (OWN_TABLES.end - OWN_TABLES.start);
        Self(OWN_TABLES.start + (offset & !(TABLES - 1)))
    }

    fn table(self, nth: u16) -> u32 {
        self.0 + u32::from(nth)
    }

    fn nth(self, table: u32) -> Option<u16> {
        let nth = table.checked_sub(self.0).filter(|&nth| nth < TABLES);
        nth.map(|nth| nth as u16)
    }

    /// `hop` has the attributes of its next hop. Without any, it is a blackhole.
    fn route(self, prefix: IpNet, table: u32, hop: &[Vec<u8>]) -> Vec<u8> {
        let (address_family, destination) = destination(prefix.addr());
        let header = RouteHeader {
            address_family,
            destination_prefix_length: prefix.prefix_len(),
            protocol: RouteProtocol::Static,
            kind: (hop.first()).map_or(RouteType::BlackHole, |_| RouteType::Unicast),
            ..RouteHeader::default()
        };
        let metric = self.0 + u32::from(hop.is_empty());
        let parts = [
            encode(&header),
            destination,
            attribute(libc::RTA_TABLE, &table.to_ne_bytes()),
            attribute(libc::RTA_PRIORITY, &metric.to_ne_bytes()),
            hop.concat(),
        ];
        parts.concat()
    }

    /// The types of the messages that add and remove it, and their body.
    fn message(self, route: &OwnRoute) -> ([u16; 2], Vec<u8>) {
        let routes = [libc::RTM_NEWROUTE, libc::RTM_DELROUTE];
        match *route {
            OwnRoute::Blackhole(prefix, nth) => {
                let table = nth.map_or(MAIN, |nth| self.table(nth));
                (routes, self.route(prefix, table, &[]))
            }
            OwnRoute::Gateway(gateway, nth) => {
                let all = everywhere(gateway.is_ipv4());
                let gateway = attribute(libc::RTA_GATEWAY, &octets(gateway));
                (routes, self.route(all, self.table(nth), &[gateway]))
            }
            OwnRoute::Outlet(prefix, ifindex) => {
                let via = [&(libc::AF_INET6 as u16).to_ne_bytes()[..], &OUTLET.octets()];
                let gateway = match prefix {
                    IpNet::V4(_) => attribute(libc::RTA_VIA, &via.concat()),
                    IpNet::V6(_) => attribute(libc::RTA_GATEWAY, &OUTLET.octets()),
                };
                let hop = [gateway, attribute(libc::RTA_OIF, &ifindex.to_ne_bytes())];
                (routes, self.route(prefix, MAIN, &hop))
            }
            OwnRoute::Rule(from, ref interface, nth) => {
                let header = RuleHeader {
                    family: destination(from.addr()).0,
                    src_len: from.prefix_len(),
                    action: RuleAction::ToTable,
                    ..RuleHeader::default()
                };
                let parts = [
                    encode(&header),
                    encode(&RuleAttribute::Source(from.addr())),
                    encode(&RuleAttribute::Iifname(interface.clone())),
                    encode(&RuleAttribute::Priority(RULE_PRIORITY)),
                    encode(&RuleAttribute::Table(self.table(nth))),
                ];
                ([libc::RTM_NEWRULE, libc::RTM_DELRULE], parts.concat())
            }
        }
    }

    /// False if it was there.
    pub fn install(self, route: &OwnRoute) -> io::Result<bool> {
        let (netlink, ([new, _], body)) = (Netlink::open()?, self.message(route));
        if let OwnRoute::Outlet(_, ifindex) = *route {
            let flags = (libc::NLM_F_CREATE | libc::NLM_F_REPLACE) as u16;
            netlink.request(libc::RTM_NEWNEIGH, flags, &outlet(ifindex))?;
        }
        netlink.add(new, &body)
    }

    /// One that is not there is no error.
    pub fn remove(self, route: &OwnRoute) -> io::Result<()> {
        let (netlink, ([_, kind], body)) = (Netlink::open()?, self.message(route));
        let delete = |kind, body: &[u8]| match netlink.request(kind, 0, body) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENOENT)) => {
                Ok(())
            }
            removed => removed.map(drop),
        };
        delete(kind, &body)?;
        match *route {
            OwnRoute::Outlet(_, ifindex) => delete(libc::RTM_DELNEIGH, &outlet(ifindex)),
            _ => Ok(()),
        }
    }

    fn parse_route(self, payload: &[u8]) -> Option<OwnRoute> {
        let header = RouteHeader::parse(payload).ok()?;
        let attrs = Attrs::after(&header, payload);
        self.nth(attrs.u32(libc::RTA_PRIORITY)?)?;
        let nth = self.nth(attrs.u32(libc::RTA_TABLE)?);
        let all = everywhere(header.address_family == AddressFamily::Inet);
        let address = attrs.ip(libc::RTA_DST).unwrap_or(all.addr());
        let prefix = IpNet::new(address, header.destination_prefix_length).ok()?;
        Some(match (header.kind, nth) {
            (RouteType::BlackHole, _) => OwnRoute::Blackhole(prefix, nth),
            (_, Some(nth)) => OwnRoute::Gateway(attrs.ip(libc::RTA_GATEWAY)?, nth),
            (_, None) => OwnRoute::Outlet(prefix, attrs.u32(libc::RTA_OIF)?),
        })
    }

    fn parse_rule(self, payload: &[u8]) -> Option<OwnRoute> {
        let header = RuleHeader::parse(payload).ok()?;
        let attrs = Attrs::after(&header, payload);
        Some(OwnRoute::Rule(
            IpNet::new(attrs.ip(FRA_SRC)?, header.src_len).ok()?,
            text(attrs.get(FRA_IIFNAME)?),
            self.nth(attrs.u32(FRA_TABLE)?)?,
        ))
    }

    /// All that the host has with this mark, the rules first.
    fn list(self) -> io::Result<Vec<OwnRoute>> {
        let (netlink, mut found) = (Netlink::open()?, Vec::new());
        let rules = encode(&RuleHeader::default());
        // A routing daemon's churn interrupts a dump, and leaves these as they are.
        let despite_churn = |dumped: io::Result<()>| match dumped {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
            dumped => dumped,
        };
        despite_churn(netlink.dump(libc::RTM_GETRULE, &rules, |payload| {
            found.extend(self.parse_rule(payload))
        }))?;
        let routes = encode(&RouteHeader {
            protocol: RouteProtocol::Static,
            ..RouteHeader::default()
        });
        despite_churn(netlink.dump(libc::RTM_GETROUTE, &routes, |payload| {
            found.extend(self.parse_route(payload))
        }))?;
        Ok(found)
    }

    /// For when their owner ends: removes them all, unless they are to outlive the process.
    pub fn settle(self, entry: UndoEntry) {
        entry.settle(|| (self.retain(|_| false)).unwrap_or_else(|it| warn!("{it:#}")));
    }

    /// Removes all with this mark that are not `wanted`.
    pub fn retain(self, wanted: impl Fn(&OwnRoute) -> bool) -> Result<()> {
        let removed = self.list().and_then(|all| {
            let mut surplus = all.iter().filter(|it| !wanted(it));
            surplus.try_for_each(|it| self.remove(it))
        });
        removed.context("cannot remove twinpath's routes")
    }
}
