//! The workloads in IPv6. Their packets differ in the source alone.

use std::iter::repeat_with;
use std::net::{Ipv6Addr, SocketAddrV6};

use anyhow::Result;
use etherparse::PacketBuilder;
use fastrand::Rng;
use ipnet::Ipv6Net;
use twinpath_balancer::service::{Backend, Protocol, Service};
use twinpath_datapath::layout::{BENCH_FIELDS_OFFSET, bench_fields, bench_subscriber};
use twinpath_datapath::{Verdict, bench};
use twinpath_firewall::tables::compile;
use twinpath_rules::rule::Action;

use super::network::{MAC, NEIGHBOURS, neighbour6};
use super::sessions::Opener;
use super::{Bench, balancer, firewall, moving, traffic};

const SERVICE: SocketAddrV6 =
    SocketAddrV6::new(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 10), 80, 0, 0);
const CLIENT_PORT: u16 = 40_000;
/// Makes a frame that is as long as what the drivers put back.
const PAYLOAD: [u8; 34] = [0; 34];
/// A provider's /32 has so many of a block list's prefixes.
const CLUSTER: usize = 50;

fn request(client: Ipv6Addr) -> Vec<u8> {
    let mut frame = Vec::new();
    PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], MAC)
        .ipv6(client.octets(), SERVICE.ip().octets(), 64)
        .udp(CLIENT_PORT, SERVICE.port())
        .write(&mut frame, &PAYLOAD)
        .expect("a small packet, into memory");
    frame
}

fn within(net: Ipv6Net, rng: &mut Rng) -> Ipv6Addr {
    net.network() | (Ipv6Addr::from(rng.u128(..)) & net.hostmask())
}

/// In 2400::/6, where most of the Internet is.
fn random_host(rng: &mut Rng) -> Ipv6Addr {
    within(
        Ipv6Net::new_assert(Ipv6Addr::new(0x2400, 0, 0, 0, 0, 0, 0, 0), 6),
        rng,
    )
}

fn fields(source: Ipv6Addr) -> bench_fields {
    bytemuck::cast(source.octets())
}

/// A block list of sites, links and hosts, with a flow for each, beside `BPF_MAP_TYPE_LPM_TRIE`.
pub(super) fn prefixes(bench: &mut Bench<'_>, name: &'static str, entries: usize) -> Result<()> {
    let rng = &mut Rng::with_seed(12);
    let provider = || Ipv6Net::new_assert(random_host(rng), 32);
    let providers = Vec::from_iter(repeat_with(provider).take(entries.div_ceil(CLUSTER)));
    let net = |&provider| {
        let length = [48, 56, 64, 64, 128][rng.usize(..5)];
        Ipv6Net::new_assert(within(provider, rng), length).trunc()
    };
    let nets = Vec::from_iter(providers.iter().cycle().take(entries).map(net));
    let rules = Vec::from_iter(nets.iter().map(|&it| firewall::blocking(it.into())));
    let firewall = compile(&bench.dataplane, Action::Allow, &rules)?;
    drop(rules);
    let sources = Vec::from_iter(nets.iter().map(|&it| within(it, rng)));
    let sequence = traffic::shuffled(entries, |at| fields(sources[at]), rng);
    let (baseline, chains) = (
        bench::baseline_block_list(&nets)?,
        bench.chains(firewall.instance())?,
    );
    let packets = (&request(sources[0])[..], &sequence[..]);
    let repeats = bench.time(&baseline, &chains, packets, Verdict::Drop, None)?;
    bench.record(name, [entries; 2], "hits", repeats)
}

/// Sessions with `dnat`, which get no answer. The baseline is that of IPv4.
pub(super) fn sessions(bench: &mut Bench<'_>, name: &'static str, entries: usize) -> Result<()> {
    let rng = &mut Rng::with_seed(13);
    let backends = (0..NEIGHBOURS).map(|it| Backend::new((neighbour6(it), 8080).into()));
    let service = Service::new(SERVICE.into(), Protocol::Udp, backends.collect());
    let balancer = balancer::of_services(&bench.dataplane, &[service], entries)?;
    let clients = Vec::from_iter(repeat_with(|| random_host(rng)).take(entries));
    let mut opener = Opener::new(bench, balancer.instance())?;
    for &client in &clients {
        opener.pass(&request(client))?;
    }
    let (frame, offset) = (request(clients[0]), BENCH_FIELDS_OFFSET as usize);
    let packet = |at: usize| bench_subscriber {
        fields: fields(clients[at]),
        ..moving::varying(&frame, offset)
    };
    let sequence = traffic::shuffled(entries, packet, rng);
    let yardstick = balancer::yardstick(bench, &balancer::clients(entries, rng))?;
    let repeats = bench.time_moving(
        std::slice::from_ref(balancer.instance()),
        (&frame, offset),
        &sequence,
        &yardstick,
    )?;
    bench.record(name, [entries; 2], "hits", repeats)
}
