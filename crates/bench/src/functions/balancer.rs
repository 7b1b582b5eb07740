//! The balancer's workload. A hit is a client's packet in an open session, and a miss a packet
//! that is of no session and for no service.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::Result;
use fastrand::Rng;
use twinpath_datapath::layout::baseline_service;
use twinpath_datapath::{Instance, Verdict, bench};
use twinpath_rules::balancer::{Balancer, Timeouts};
use twinpath_rules::service::{Backend, Protocol, Service};

use super::Bench;
use super::contest::Traffic;
use super::traffic::{Flow, random_endpoint};

pub(super) const SERVICE: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(203, 0, 113, 10), 80);
const FIRST_BACKEND: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(198, 51, 100, 1), 8080);
const BACKENDS: u16 = 16;

pub(super) fn sessions(bench: &mut Bench<'_>, name: &'static str, entries: usize) -> Result<()> {
    let rng = &mut Rng::with_seed(6);
    let hits: Vec<_> = (0..entries)
        .map(|_| Flow {
            src: random_endpoint(rng),
            dst: SERVICE,
        })
        .collect();
    let misses: Vec<_> = (0..entries).map(|_| Flow::random(rng)).collect();

    let first_backend = FIRST_BACKEND.ip().to_bits();
    let backends = (first_backend..)
        .take(BACKENDS.into())
        .map(|address| Backend::new((Ipv4Addr::from(address), FIRST_BACKEND.port()).into()));
    let service = Service::new(SERVICE.into(), Protocol::Udp, backends.collect());
    let sessions = bench.dataplane.session_table(entries as u32)?;
    let timeouts = Timeouts { tcp: 600, udp: 600 };
    let balancer = Balancer::compile(&bench.dataplane, &[service], timeouts, sessions)?;
    contest(bench, name, balancer.instance(), [&hits, &misses])
}

/// Against a baseline that keeps a session for each flow to [`SERVICE`], and translates by it.
pub(super) fn contest(
    bench: &mut Bench<'_>,
    name: &'static str,
    function: &Instance,
    [hits, misses]: [&[Flow]; 2],
) -> Result<()> {
    let entries = hits.len();
    let key = Flow {
        src: SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0),
        dst: SERVICE,
    }
    .baseline_key();
    let port_be = FIRST_BACKEND.port().to_be();
    let service = baseline_service {
        first_backend: FIRST_BACKEND.ip().to_bits(),
        backends: BACKENDS,
        port_be,
    };
    let baseline = bench::baseline_balancer(key, service, entries)?;

    let traffic = [
        Traffic {
            name: "hits",
            flows: hits,
            verdict: Verdict::Bounce,
        },
        Traffic {
            name: "misses",
            flows: misses,
            verdict: Verdict::Linux,
        },
    ];
    bench.contest((name, entries), function, &baseline, traffic)
}
