//! Data networks and their pools.

use std::net::IpAddr;

use ipnet::IpNet;
use twinpath_core::config::Interface;
use twinpath_core::config::walk::{Item, Table, Walker};
use twinpath_rules::diagnostic::{quote, suggest};

use super::UPF;
use super::address;
use crate::rules::NetworkIndex;

const MAX_NETWORKS: usize = 256;
const MAX_POOLS: usize = 64;
/// TS 23.003 9.1.
const MAX_NAME_LEN: usize = 100;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    /// Its network instance. That of `[upf] ue_pools` has none.
    pub name: String,
    pub ue_pools: Vec<IpNet>,
    /// An interface with `upf` in its chain, which no other network names.
    pub interface: Option<String>,
    /// Where its uplink goes in place of the routes, at most one of each IP version.
    pub gateways: Vec<IpAddr>,
}

/// The network and the pool that an address is in.
pub(super) fn holding(networks: &[Network], address: IpAddr) -> Option<(NetworkIndex, IpNet)> {
    (0..).zip(networks).find_map(|(index, network)| {
        let mut pools = network.ue_pools.iter();
        Some((index, *pools.find(|pool| pool.contains(&address))?))
    })
}

pub(super) fn read(walker: &mut Walker, upf: &Table, interfaces: &[Interface]) -> Vec<Network> {
    let sections = walker.list(upf.get("network"));
    let mut networks = Vec::new();
    if upf.get("ue_pools").is_some() || sections.is_empty() {
        networks.push(Network {
            ue_pools: pools(walker, upf.get("ue_pools"), &[]),
            ..Network::default()
        });
    }
    for (count, item) in (1..).zip(sections) {
        if !walker.within(item, count, MAX_NETWORKS, "networks") {
            break;
        }
        let Some(table) = walker.table(item, &["name", "ue_pools", "interface", "gateway"]) else {
            continue;
        };
        let listed = walker.required(&table, "ue_pools", "198.19.0.0/16");
        let network = Network {
            name: name(walker, &table, &networks).unwrap_or_default(),
            ue_pools: pools(walker, listed, &networks),
            interface: interface(walker, &table, &networks, interfaces),
            gateways: address::one_per_version(walker, table.get("gateway")),
        };
        if let Some(item) = table.get("gateway") {
            check_gateways(walker, item, &network);
        }
        networks.push(network);
    }
    networks
}

fn name(walker: &mut Walker, table: &Table, earlier: &[Network]) -> Option<String> {
    let item = walker.required(table, "name", "ims")?;
    let name = walker.string(item)?;
    if !(1..=MAX_NAME_LEN).contains(&name.len()) || !name.bytes().all(|c| c.is_ascii_graphic()) {
        let message = format!("{} cannot be a network instance", quote(name));
        let help = format!("write the SMF's DNN or APN: 1 to {MAX_NAME_LEN} ASCII characters");
        walker.error(item.span(), message, help);
    } else if (earlier.iter()).any(|other| other.name.eq_ignore_ascii_case(name)) {
        let message = format!("the network {} appears twice", quote(name));
        walker.error(item.span(), message, "list all its pools in one section");
    }
    Some(name.to_owned())
}

fn pools(walker: &mut Walker, list: Option<Item>, earlier: &[Network]) -> Vec<IpNet> {
    let mut pools: Vec<IpNet> = Vec::new();
    for (item, pool) in address::prefixes(walker, list, MAX_POOLS) {
        let others = earlier.iter().flat_map(|network| &network.ue_pools);
        let overlaps = |other: &&IpNet| other.contains(&pool) || pool.contains(*other);
        if let Some(other) = others.chain(&pools).find(overlaps) {
            let message = format!("the pool {pool} overlaps {other}");
            walker.error(item.span(), message, "put each address in one pool only");
        } else if pool.prefix_len() > 64 {
            let message = format!("the pool {pool} is smaller than one subscriber's /64");
            walker.error(item.span(), message, "use a length of 64 or less");
        } else if pool.prefix_len() == 0 {
            let message = format!("the pool {pool} leaves no address for anybody else");
            let help = "name the prefix that the SMF takes subscribers' addresses from";
            walker.error(item.span(), message, help);
        }
        pools.push(pool);
    }
    pools
}

fn interface(
    walker: &mut Walker,
    table: &Table,
    earlier: &[Network],
    interfaces: &[Interface],
) -> Option<String> {
    let item = table.get("interface")?;
    let name = walker.string(item)?;
    let with_upf = interfaces.iter().filter(|it| it.has(UPF));
    let known: Vec<_> = with_upf.map(|it| it.name.as_str()).collect();
    // With no chain at all, the section draws a warning of its own.
    if !known.is_empty() && !known.contains(&name) {
        let message = format!("{} is no interface with `upf` in its chain", quote(name));
        walker.error(item.span(), message, suggest(name, &known));
    } else if let Some(other) = earlier
        .iter()
        .find(|n| n.interface.as_deref() == Some(name))
    {
        let message = format!(
            "{} belongs to the network {}",
            quote(name),
            quote(&other.name)
        );
        let help = "for networks that share an interface, leave the key out";
        walker.error(item.span(), message, help);
    }
    Some(name.to_owned())
}

/// A version without a gateway would leave by the host's routes, unnoticed.
fn check_gateways(walker: &mut Walker, item: Item, network: &Network) {
    let served = |pool: &&IpNet| {
        let mut gateways = network.gateways.iter();
        gateways.any(|gateway| gateway.is_ipv4() == pool.addr().is_ipv4())
    };
    let unserved = network.ue_pools.iter().find(|pool| !served(pool));
    if let Some(pool) = unserved.filter(|_| !network.gateways.is_empty()) {
        let message = format!("the pool {pool} has no gateway of its IP version");
        let help = "list one of each: `gateway = [\"203.0.113.2\", \"2001:db8:7::2\"]`";
        walker.error(item.span(), message, help);
    }
}
