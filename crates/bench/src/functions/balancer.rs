//! The balancer's workloads. A hit is a client's packet in an open session, and a miss a packet
//! that is of no session and for no service. Every mode has the same baseline, which translates
//! the destination. The backends are neighbours.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Result, ensure};
use fastrand::Rng;
use twinpath_balancer::service::{Backend, Mode, Protocol, Service};
use twinpath_balancer::tables::{Balancer, Timeouts};
use twinpath_datapath::bench::{self, Driver};
use twinpath_datapath::kernel::Program;
use twinpath_datapath::layout::baseline_service;
use twinpath_datapath::{Dataplane, FunctionInstance, Table, Verdict};

use super::Bench;
use super::contest::Traffic;
use super::network::{NEIGHBOURS, neighbour};
use super::sessions::Opener;
use super::traffic::{self, Flow, random_endpoint};

pub(super) const SERVICE: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(203, 0, 113, 10), 80);
const BACKEND_PORT: u16 = 8080;
/// Enough that the largest table takes an eighth of their ports.
const SOURCES: u8 = 64;

pub(super) fn sessions(
    bench: &mut Bench<'_>,
    name: &'static str,
    mode: Mode,
    entries: usize,
) -> Result<()> {
    let rng = &mut Rng::with_seed(6);
    let hits = clients(entries, rng);
    let misses: Vec<_> = (0..entries).map(|_| Flow::random(rng)).collect();
    let balancer = compile(&bench.dataplane, mode, entries)?;
    match mode {
        Mode::Dsr => wrapping(bench, name, balancer.instance(), &hits),
        _ => contest(bench, name, balancer.instance(), [&hits, &misses]),
    }
}

/// Flows to [`SERVICE`].
pub(super) fn clients(count: usize, rng: &mut Rng) -> Vec<Flow> {
    let client = |_| Flow {
        src: random_endpoint(rng),
        dst: SERVICE,
    };
    (0..count).map(client).collect()
}

/// With [`SERVICE`] for UDP and TCP, and room for `entries` sessions.
pub(super) fn compile(dataplane: &Dataplane, mode: Mode, entries: usize) -> Result<Balancer> {
    let backends = (0..NEIGHBOURS).map(|it| Backend::new((neighbour(it), BACKEND_PORT).into()));
    let sources = (1..=SOURCES).map(|host| Ipv4Addr::new(192, 0, 2, 100 + host).into());
    let service = Service {
        mode,
        sources: sources.filter(|_| mode != Mode::Dnat).collect(),
        ..Service::new(SERVICE.into(), Protocol::Udp, backends.collect())
    };
    let services = [Protocol::Udp, Protocol::Tcp].map(|protocol| Service {
        protocol,
        ..service.clone()
    });
    of_services(dataplane, &services, entries)
}

pub(super) fn of_services(
    dataplane: &Dataplane,
    services: &[Service],
    entries: usize,
) -> Result<Balancer> {
    let sessions = dataplane.session_table(Table::capacity_for(entries as u32))?;
    let (timeouts, ports) = (
        Timeouts {
            udp: 600,
            ..Timeouts::default()
        },
        1024..=u16::MAX,
    );
    Ok(Balancer::compile_after(
        dataplane, services, timeouts, ports, sessions, None,
    )?)
}

/// Has a session for each of `flows` to [`SERVICE`], opened in that order, and translates by it.
fn baseline(bench: &Bench<'_>, flows: &[Flow]) -> Result<Program> {
    let key = Flow {
        src: SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0),
        dst: SERVICE,
    }
    .baseline_key();
    let service = baseline_service {
        first_backend: neighbour(0).to_bits(),
        backends: NEIGHBOURS as u16,
        port_be: BACKEND_PORT.to_be(),
    };
    let program = bench::baseline_balancer(key, service, flows.len())?;
    let first = (bench.dataplane).array_of(&Vec::from_iter(flows.iter().map(Flow::fields)))?;
    let driver = Driver::new(&bench.dataplane, &program, &traffic::frame(), &first)?;
    let last = (bench.network.namespace).run(|| driver.run(flows.len() as u32))?;
    ensure!(
        last == Verdict::Redirect,
        "the baseline gave a wrong verdict"
    );
    Ok(program)
}

/// Against [`baseline`].
pub(super) fn contest(
    bench: &mut Bench<'_>,
    name: &'static str,
    function: &FunctionInstance,
    [hits, misses]: [&[Flow]; 2],
) -> Result<()> {
    let entries = hits.len();
    let baseline = baseline(bench, hits)?;
    Opener::new(bench, function)?.exchange(hits)?;
    let traffic = [
        Traffic {
            name: "hits",
            flows: hits,
            verdict: Verdict::Redirect,
            dpdk: None,
        },
        Traffic {
            name: "misses",
            flows: misses,
            verdict: Verdict::Linux,
            dpdk: None,
        },
    ];
    bench.contest((name, entries), function, &baseline, traffic)
}

fn wrapping(
    bench: &mut Bench<'_>,
    workload: &'static str,
    balancer: &FunctionInstance,
    flows: &[Flow],
) -> Result<()> {
    let yardstick = yardstick(bench, flows)?;
    Opener::new(bench, balancer)?.exchange(flows)?;
    let repeats = bench.time_flows(std::slice::from_ref(balancer), (flows, &[]), &yardstick)?;
    bench.record(workload, [flows.len(); 2], "hits", repeats)
}

/// Drivers of [`baseline`], and of nothing.
pub(super) fn yardstick(bench: &Bench<'_>, flows: &[Flow]) -> Result<[Driver; 2]> {
    let dataplane = &bench.dataplane;
    let plain = dataplane.array_of(&traffic::sequence(flows, &mut Rng::with_seed(1)))?;
    let drive = |program| Driver::new(dataplane, &program, &traffic::frame(), &plain);
    Ok([drive(baseline(bench, flows)?)?, drive(bench::empty()?)?])
}
