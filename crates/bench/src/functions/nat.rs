//! NAT's workload. A hit is an inside host's packet in an open session, each with a mapping of its
//! own, and a miss a packet that is neither from the inside nor for the pool.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::Result;
use fastrand::Rng;
use ipnet::Ipv4Net;
use twinpath_datapath::{Dataplane, Table};
use twinpath_nat::tables::{Nat, Settings, Tables};

use super::Bench;
use super::balancer::{SERVICE, contest};
use super::traffic::Flow;

const INSIDE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 0, 0, 0), 8);
const POOL: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
/// A quarter of its ports.
const FLOWS_PER_ADDRESS: usize = 16_000;

pub(super) fn sessions(bench: &mut Bench<'_>, name: &'static str, entries: usize) -> Result<()> {
    let rng = &mut Rng::with_seed(6);
    let hits = hosts(entries, rng);
    let is_foreign = |flow: &Flow| {
        !INSIDE.contains(flow.src.ip()) && flow.dst.ip().octets()[..2] != POOL.octets()[..2]
    };
    let misses = std::iter::repeat_with(|| Flow::random(rng)).filter(is_foreign);
    let misses: Vec<_> = misses.take(entries).collect();
    let nat = compile(&bench.dataplane, entries)?;
    contest(bench, name, nat.instance(), [&hits, &misses])
}

/// Flows from the inside.
pub(super) fn hosts(count: usize, rng: &mut Rng) -> Vec<Flow> {
    let flow = |_| {
        let host = INSIDE.addr().to_bits() + rng.u32(..1 << 24);
        Flow {
            src: SocketAddrV4::new(host.into(), rng.u16(1..)),
            dst: SERVICE,
        }
    };
    (0..count).map(flow).collect()
}

/// With room for `entries` sessions.
pub(super) fn compile(dataplane: &Dataplane, entries: usize) -> Result<Nat> {
    let pool = (POOL.to_bits()..).take(entries.div_ceil(FLOWS_PER_ADDRESS));
    let mut settings = Settings::new(vec![INSIDE], pool.map(Ipv4Addr::from).collect());
    settings.timeouts.udp = 600;
    let tables = Tables::new(dataplane, Table::capacity_for(entries as u32))?;
    let nat = Nat::compile(dataplane, settings, &[], tables)?;
    nat.set_host(&BTreeSet::new(), &BTreeSet::new());
    Ok(nat)
}
