//! Interfaces that come late, or with a reload, and the time in which they have no chain.

mod guard;
mod late;
mod reloads;

use twinpath_lab::Veth;

use crate::fixture::*;

/// The client's MAC address and the host's, which a new cable has too.
const MACS: [twinpath_lab::Mac; 2] = [[2, 0, 0, 0, 1, 2], [2, 0, 0, 0, 1, 1]];

/// One in which the client needs no answer to send, and keeps its address without a cable.
fn network() -> Result<Network> {
    let net = Network::cabled(Veth::new().macs(MACS[0], MACS[1]), Veth::new())?.addressed()?;
    net.client.link("lo")?.add_address("192.0.2.2/32")?;
    net.client_link.add_neighbour(HOST[0], MACS[1])?;
    Ok(net)
}

/// Puts a new cable between the client and the host, which forwards from it at once.
fn plug_in(net: &mut Network, veth: Veth) -> Result<()> {
    let veth = veth.macs(MACS[0], MACS[1]);
    (net.client_link, net.in0) = veth.connect(&net.client, "eth0", &net.host, "in0")?;
    add_addresses(&net.in0, FRONT, 1)?;
    add_addresses(&net.client_link, FRONT, 2)?;
    net.client_link.add_neighbour(HOST[0], MACS[1])?;
    add_routes(&net.client, EVERYWHERE, FRONT, 1)
}

/// Waits until the firewall drops more of a stream than it has so far.
fn wait_for_drops(twinpath: &Instance) -> Result<()> {
    let before = twinpath.count("firewall.rule")?;
    eventually("the firewall drops", || {
        Ok(twinpath.count("firewall.rule")? > before)
    })
}

fn wait_for_service(net: &Network, twinpath: &Instance, placement: &str) -> Result<()> {
    for service in SERVICES {
        twinpath.wait_for_fast(service, || net.udp(service)?.answers())?;
    }
    net.warm()?;
    twinpath.carries(placement, || net.use_services())
}

fn tables(net: &Network) -> Result<String> {
    run(&net.host, "nft list ruleset")
}

/// Waits until the guard has dropped packets, which shows that they did arrive.
fn wait_for_guard(net: &Network) -> Result<()> {
    eventually("the guard drops", || {
        let tables = tables(net)?;
        let mut counts = tables.split("counter packets ").skip(1);
        Ok(counts.any(|count| !count.starts_with('0')))
    })
}
