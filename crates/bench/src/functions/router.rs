//! The router's workload: a table with the lengths of the Internet's, and a flow for each route.

use std::collections::HashSet;
use std::iter::repeat_with;

use anyhow::Result;
use fastrand::Rng;
use ipnet::Ipv4Net;
use twinpath_datapath::built_in::ROUTER;
use twinpath_datapath::{FunctionInstance, Verdict, bench};

use super::Bench;
use super::contest::Traffic;
use super::network::Network;
use super::traffic::Flow;

pub(super) fn routes(bench: &mut Bench<'_>, name: &'static str, entries: usize) -> Result<()> {
    let (rng, mut seen) = (&mut Rng::with_seed(10), HashSet::new());
    let route = || {
        let flow = Flow::random(rng);
        let length = match rng.u8(..10) {
            ..6 => 24,
            6..9 => rng.u8(21..=23),
            _ => rng.u8(16..=20),
        };
        (Ipv4Net::new_assert(*flow.dst.ip(), length).trunc(), flow)
    };
    let routes = repeat_with(route).filter(|it| seen.insert(it.0));
    let (prefixes, flows): (Vec<_>, Vec<_>) = routes.take(entries).unzip();
    let router = FunctionInstance::without_arrays(&bench.dataplane, &ROUTER, &())?;
    let traffic = Traffic {
        name: "hits",
        flows: &flows,
        verdict: Verdict::Redirect,
        dpdk: None,
    };
    let network = Network::new(&bench.dataplane, &prefixes)?;
    let usual = std::mem::replace(&mut bench.network, network);
    let baseline = bench::baseline_router()?;
    bench.contest((name, entries), &router, &baseline, [traffic])?;
    bench.network = usual;
    Ok(())
}
