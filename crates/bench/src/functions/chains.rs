//! Whole chains, tagged frames and new sessions. The baseline is the plain balancer's, with as many
//! open sessions.

use std::net::SocketAddrV4;

use anyhow::Result;
use fastrand::Rng;
use twinpath_balancer::service::Mode;
use twinpath_datapath::FunctionInstance;
use twinpath_datapath::bench::Driver;

use super::sessions::Opener;
use super::traffic::{self, Flow};
use super::upf::{Direction, SERVER};
use super::{Bench, balancer, firewall, nat};
use crate::subscribers;

const TAG: [u8; 4] = [0x81, 0, 0, 100];
/// So many times as many flows as a table holds, so that each has been evicted when it comes again.
const FLOOD: usize = 4;

fn yardstick(bench: &Bench<'_>, entries: usize) -> Result<[Driver; 2]> {
    balancer::yardstick(bench, &balancer::clients(entries, &mut Rng::with_seed(6)))
}

/// `firewall` and `nat`, with each of `flows` sent from the inside and answered.
fn gateway(bench: &Bench<'_>, flows: &[Flow]) -> Result<[FunctionInstance; 2]> {
    let firewall = firewall::stateful(bench, flows.len())?.instance().clone();
    let nat = nat::compile(&bench.dataplane, flows.len())?
        .instance()
        .clone();
    let mut inside = Opener::of_chain(bench, vec![firewall.clone(), nat.clone()])?;
    let mut outside = Opener::of_chain(bench, vec![nat.clone(), firewall.clone()])?;
    for flow in flows {
        if let Some(reply) = inside.pass(&flow.frame(&[]))? {
            outside.pass(&reply.frame(&[]))?;
        }
    }
    Ok([firewall, nat])
}

pub(super) fn of_nat(bench: &mut Bench<'_>, name: &'static str, entries: usize) -> Result<()> {
    let flows = nat::hosts(entries, &mut Rng::with_seed(6));
    let repeats = bench.time_flows(
        &gateway(bench, &flows)?,
        (&flows, &[]),
        &yardstick(bench, entries)?,
    )?;
    bench.record(name, [entries; 2], "hits", repeats)
}

/// The uplink of subscribers who have a flow each.
pub(super) fn of_upf(bench: &mut Bench<'_>, name: &'static str, entries: usize) -> Result<()> {
    let plane = subscribers::plane(&bench.dataplane, entries as u32)?;
    let flow = |number| Flow {
        src: SocketAddrV4::new(subscribers::address(number), 40_000),
        dst: SERVER,
    };
    let [firewall, nat] = gateway(bench, &Vec::from_iter((1..=entries as u32).map(flow)))?;
    let ((frame, offset), packet) = (Direction::Uplink.frame(), Direction::Uplink.subscribers());
    let sequence = traffic::shuffled(entries, |at| packet(at as u32 + 1), &mut Rng::with_seed(1));
    let chain = [plane.instance().clone(), firewall, nat];
    let repeats = bench.time_moving(
        &chain,
        (&frame, offset),
        &sequence,
        &yardstick(bench, entries)?,
    )?;
    bench.record(name, [entries; 2], "hits", repeats)
}

pub(super) fn tagged(bench: &mut Bench<'_>, name: &'static str, entries: usize) -> Result<()> {
    let flows = balancer::clients(entries, &mut Rng::with_seed(6));
    let chain = [balancer::compile(&bench.dataplane, Mode::Dnat, entries)?
        .instance()
        .clone()];
    Opener::new(bench, &chain[0])?.exchange(&flows)?;
    let repeats = bench.time_flows(&chain, (&flows, &TAG), &yardstick(bench, entries)?)?;
    bench.record(name, [entries; 2], "hits", repeats)
}

/// Nearly every packet opens a session in a full table, and evicts one that was never answered.
pub(super) fn flood(bench: &mut Bench<'_>, name: &'static str, entries: usize) -> Result<()> {
    let flows = balancer::clients(FLOOD * entries, &mut Rng::with_seed(7));
    let chain = [balancer::compile(&bench.dataplane, Mode::Dnat, entries)?
        .instance()
        .clone()];
    let repeats = bench.time_flows(&chain, (&flows, &[]), &yardstick(bench, entries)?)?;
    bench.record(name, [entries, flows.len()], "new", repeats)
}
