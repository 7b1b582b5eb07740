//! Forwarding that outlives the process, and its adoption by the next.

mod changes;
mod detach;
mod failures;
mod kills;
mod places;
mod subscribers;
mod traffic;
mod upgrade;

use anyhow::Context;

use self::traffic::Stream;
use crate::fixture::*;

/// A firewall, and a balancer that gives every new flow to one backend. So an older connection with
/// the other lives only as long as its session does.
fn favouring(placement: &'static str, favourite: usize) -> Config {
    let mut config = Config::balancer(placement);
    config.tables = Stream::service();
    for (address, backends) in SERVICES.into_iter().zip(BACKENDS) {
        let [first, second] = [0, 1].map(|at| {
            let weight = u8::from(at == favourite);
            format!("{{ address = {:?}, weight = {weight} }}", backends[at])
        });
        for protocol in ["tcp", "udp"] {
            config.tables += &format!(
                "[[balancer.service]]\naddress = {address:?}\nprotocol = {protocol:?}\n\
                 backends = [{first}, {second}]\n"
            );
        }
    }
    config
}

fn adopted(twinpath: &Instance) -> Result<bool> {
    Ok(twinpath
        .status()?
        .pinned
        .context("it is not pinned")?
        .adopted)
}

/// Those of the host's interfaces that have an XDP program.
fn attached(net: &Network) -> Result<Vec<String>> {
    let links = run(&net.host, "ip -oneline link show")?;
    let names = links.lines().filter(|line| line.contains(" xdp"));
    let names = names.filter_map(|line| Some(line.split([':', '@']).nth(1)?.trim().into()));
    Ok(names.collect())
}
