//! The firewall's workloads. Stateless rules drop, so a hit is a drop and a miss goes to Linux.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV4};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use fastrand::Rng;
use ipnet::{IpNet, Ipv4Net};
use twinpath_core::loading;
use twinpath_datapath::{Dataplane, Engine, Offline, Table, Timeouts, Verdict, bench};
use twinpath_firewall::tables::added::{Added, MAX_ADDED, NEVER};
use twinpath_firewall::tables::{Firewall, Tracking, compile, compile_behind, compile_with};
use twinpath_rules::rule::{Action, Endpoint, Ports, Protocol, Rule, TCP, UDP};

use super::Bench;
use super::balancer::clients;
use super::contest::Traffic;
use super::dpdk::DpdkRules;
use super::report::Loading;
use super::sessions::Opener;
use super::traffic::{Flow, random_endpoint};

/// Of the workloads whose rules are not flows.
const FLOWS: usize = 1000;
/// So many that the verdict cache has forgotten each when it comes again.
const MANY_FLOWS: usize = 1 << 18;

fn dropping(protocol: Protocol, from: Endpoint, to: Endpoint) -> Rule {
    Rule {
        action: Action::Drop,
        protocol,
        from,
        to,
        icmp_type: None,
        established: false,
    }
}

pub(super) fn exact_rule(flow: &Flow) -> Rule {
    let only = |end: SocketAddrV4| Endpoint {
        net: Some(Ipv4Net::from(*end.ip()).into()),
        ports: Some(Ports {
            first: end.port(),
            last: end.port(),
        }),
    };
    dropping(Protocol::Number(UDP), only(flow.src), only(flow.dst))
}

pub(super) fn random_flows(rng: &mut Rng) -> impl Iterator<Item = Flow> {
    std::iter::repeat_with(|| Flow::random(rng))
}

/// The baseline has an entry for each flow that is dropped.
fn contest(
    bench: &mut Bench<'_>,
    name: &'static str,
    (rules, dpdk_table): (Vec<Rule>, &'static str),
    [hits, misses, many]: [&[Flow]; 3],
) -> Result<()> {
    let firewall = compile(&bench.dataplane, Action::Allow, &rules)?;
    let dpdk = DpdkRules::new(dpdk_table, &rules);
    drop(rules);
    let keys = Vec::from_iter(hits.iter().chain(many).map(Flow::baseline_key));
    let traffic = [
        ("hits", hits, Verdict::Drop, hits.len()),
        ("misses", misses, Verdict::Linux, hits.len()),
        ("many", many, Verdict::Drop, keys.len()),
    ];
    for (kind, flows, verdict, known) in traffic.into_iter().filter(|it| !it.1.is_empty()) {
        let baseline = bench::baseline_firewall(&keys[..known], Verdict::Drop)?;
        let traffic = Traffic {
            name: kind,
            flows,
            verdict,
            dpdk: Some(&dpdk),
        };
        bench.contest(
            (name, firewall.len()),
            firewall.instance(),
            &baseline,
            [traffic],
        )?;
    }
    Ok(())
}

pub(super) fn exact(bench: &mut Bench<'_>, name: &'static str, entries: usize) -> Result<()> {
    let flows: Vec<_> = random_flows(&mut Rng::with_seed(2))
        .take(2 * entries)
        .collect();
    let (hits, misses) = flows.split_at(entries);
    let rules = hits.iter().map(exact_rule).collect();
    contest(bench, name, (rules, "rte_hash"), [hits, misses, &[]])
}

/// Drops all that comes from `net`.
pub(super) fn blocking(net: IpNet) -> Rule {
    let from = Endpoint {
        net: Some(net),
        ports: None,
    };
    dropping(Protocol::Any, from, Endpoint::default())
}

fn prefix(address: impl Into<IpAddr>, length: u8) -> IpNet {
    IpNet::new(address.into(), length)
        .expect("a length of the address's family")
        .trunc()
}

/// A random point of an IPv4 endpoint.
pub(super) fn within(endpoint: &Endpoint, rng: &mut Rng) -> SocketAddrV4 {
    let mut point = random_endpoint(rng);
    if let Some(IpNet::V4(net)) = endpoint.net {
        point.set_ip(net.network() | (*point.ip() & net.hostmask()));
    }
    if let Some(Ports { first, last }) = endpoint.ports {
        point.set_port(rng.u16(first..=last));
    }
    point
}

/// Flows that each match a random one of `rules`.
fn aimed_at(rules: &[Rule], count: usize, rng: &mut Rng) -> Vec<Flow> {
    let reachable = |rule: &&Rule| {
        rule.protocol != Protocol::Number(TCP) && !matches!(rule.from.net, Some(IpNet::V6(_)))
    };
    let rules: Vec<_> = rules.iter().filter(reachable).collect();
    let aim = |_| {
        let rule = rules[rng.usize(..rules.len())];
        Flow {
            src: within(&rule.from, rng),
            dst: within(&rule.to, rng),
        }
    };
    (0..count).map(aim).collect()
}

/// A block list: mostly hosts and /24s, some of every length from /16, and a tenth IPv6.
pub(super) fn prefixes(bench: &mut Bench<'_>, name: &'static str, entries: usize) -> Result<()> {
    let rng = &mut Rng::with_seed(3);
    let mut net = || match (rng.u8(..100), *random_endpoint(rng).ip()) {
        (..10, _) => prefix(
            Ipv6Addr::from((1 << 125) | (rng.u128(..) >> 3)),
            rng.u8(8..=32) * 4,
        ),
        (..60, address) => prefix(address, 32),
        (..85, address) => prefix(address, 24),
        (_, address) => prefix(address, rng.u8(16..=31)),
    };
    let nets: Vec<_> = (0..entries).map(|_| net()).collect();
    let rules: Vec<_> = nets.iter().copied().map(blocking).collect();
    let hits = aimed_at(&rules, FLOWS, rng);
    let nets: HashSet<_> = nets.into_iter().collect();
    let listed =
        |address: Ipv4Addr| (16..=32).any(|length| nets.contains(&prefix(address, length)));
    let misses: Vec<_> = random_flows(rng)
        .filter(|flow| !listed(*flow.src.ip()))
        .take(FLOWS)
        .collect();
    let many = aimed_at(&rules, entries, rng);
    contest(bench, name, (rules, "rte_fib"), [&hits, &misses, &many])
}

/// An access list: prefixes of many lengths within a few networks, one side often open, and single
/// ports, port ranges or none.
pub(super) fn ranges(bench: &mut Bench<'_>, name: &'static str, entries: usize) -> Result<()> {
    let rng = &mut Rng::with_seed(4);
    let networks: Vec<_> = (0..16)
        .map(|_| prefix(*random_endpoint(rng).ip(), 8))
        .collect();
    let inside = |rng: &mut Rng| {
        within(
            &Endpoint {
                net: rng.choice(&networks).copied(),
                ports: None,
            },
            rng,
        )
    };
    let endpoint = |rng: &mut Rng, open: bool, ports_in_ten: u8| {
        let first = rng.u16(1..60_000);
        let last = first + if rng.bool() { 0 } else { rng.u16(1..5000) };
        Endpoint {
            net: (!open).then(|| prefix(*inside(rng).ip(), rng.u8(16..=32))),
            ports: (rng.u8(..10) < ports_in_ten).then_some(Ports { first, last }),
        }
    };
    let rule = |nth: usize| {
        let (open, protocol) = (rng.u8(..5), Protocol::Number([UDP, TCP][nth % 2]));
        dropping(
            protocol,
            endpoint(rng, open == 0, 3),
            endpoint(rng, open == 1, 9),
        )
    };
    let rules: Vec<_> = (0..entries).map(rule).collect();
    let hits = aimed_at(&rules, FLOWS, rng);

    let holds = |endpoint: &Endpoint, point: SocketAddrV4| {
        endpoint
            .net
            .is_none_or(|net| net.contains(&IpAddr::V4(*point.ip())))
            && endpoint
                .ports
                .is_none_or(|p| (p.first..=p.last).contains(&point.port()))
    };
    let near = std::iter::repeat_with(|| Flow {
        src: inside(rng),
        dst: inside(rng),
    });
    let unmatched = |flow: &Flow| {
        !rules
            .iter()
            .any(|r| holds(&r.from, flow.src) && holds(&r.to, flow.dst))
    };
    let misses: Vec<_> = near.filter(unmatched).take(FLOWS).collect();
    let many = aimed_at(&rules, MANY_FLOWS, rng);
    contest(bench, name, (rules, "rte_acl"), [&hits, &misses, &many])
}

/// It allows UDP, and has room for so many of its connections.
pub(super) fn stateful(bench: &Bench<'_>, entries: usize) -> Result<Firewall> {
    let rules = ["allow established", "allow udp to port 80-443"].map(str::parse::<Rule>);
    let tracking = Tracking {
        connections: (bench.dataplane).session_table(Table::capacity_for(entries as u32))?,
        opens: true,
        timeouts: Timeouts {
            udp: 600,
            ..Timeouts::default()
        },
    };
    let rules = rules.map(|it| it.expect("a rule"));
    Ok(compile_with(
        &bench.dataplane,
        Action::Drop,
        &rules,
        Some(tracking),
    )?)
}

/// Hosts that `rule add` has banned, before no other rule.
pub(super) fn added(bench: &mut Bench<'_>, name: &'static str, entries: usize) -> Result<()> {
    let (entries, mut seen) = (entries.min(MAX_ADDED), HashSet::new());
    let rng = &mut Rng::with_seed(14);
    let flows = random_flows(rng).filter(|it| seen.insert(*it.src.ip()));
    let flows = Vec::from_iter(flows.take(2 * entries));
    let (hits, misses) = flows.split_at(entries);
    let ban = |flow: &Flow| (blocking(prefix(*flow.src.ip(), 32)), NEVER);
    let added = Added::new(&bench.dataplane)?;
    added.add(&Vec::from_iter(hits.iter().map(ban)), || ())?;
    let firewall = compile_behind(&bench.dataplane, Action::Allow, &[], None, &added)?;
    let keys = Vec::from_iter(hits.iter().map(Flow::baseline_key));
    let baseline = bench::baseline_firewall(&keys, Verdict::Drop)?;
    let kinds = [
        ("hits", hits, Verdict::Drop),
        ("misses", misses, Verdict::Linux),
    ];
    let traffic = kinds.map(|(name, flows, verdict)| Traffic {
        name,
        flows,
        verdict,
        dpdk: None,
    });
    bench.contest((name, entries), firewall.instance(), &baseline, traffic)
}

/// Connections that a later rule has allowed, and that have been answered.
pub(super) fn established(bench: &mut Bench<'_>, name: &'static str, entries: usize) -> Result<()> {
    let flows = clients(entries, &mut Rng::with_seed(11));
    let firewall = stateful(bench, entries)?;
    Opener::new(bench, firewall.instance())?.exchange(&flows)?;
    let keys = Vec::from_iter(flows.iter().map(Flow::baseline_key));
    let baseline = bench::baseline_firewall(&keys, Verdict::Linux)?;
    let traffic = Traffic {
        name: "hits",
        flows: &flows,
        verdict: Verdict::Linux,
        dpdk: None,
    };
    bench.contest((name, entries), firewall.instance(), &baseline, [traffic])
}

/// Reads, parses and compiles a file of exact rules, and loads the program.
pub(super) fn load(dataplane: &Dataplane, rules: usize) -> Result<Loading> {
    let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
    let mut file = BufWriter::new(File::create(folder.path().join("rules"))?);
    for flow in random_flows(&mut Rng::with_seed(5)).take(rules) {
        writeln!(file, "{}", exact_rule(&flow))?;
    }
    file.flush()?;
    let path = folder.path().join("twinpath.toml");
    let text =
        "interface = [{ name = 'in0', chain = ['firewall'] }]\nfirewall.rules = ['include rules']";
    fs::write(&path, text)?;

    let start = Instant::now();
    let sections = loading::load(&path)?.config.functions;
    let Some(loaded) = sections.get::<twinpath_firewall::Settings>("firewall") else {
        bail!("the configuration has lost its firewall");
    };
    let firewall = compile(dataplane, loaded.default, &loaded.rules.rules)?;
    Offline::new(dataplane, Engine::Kernel, &[firewall.instance().clone()])?;
    let seconds = start.elapsed().as_secs_f64();
    let bytes = firewall.bytes() + loaded.rules.origins.bytes();
    Ok(Loading {
        rules,
        seconds,
        bytes_per_rule: bytes as f64 / rules as f64,
    })
}
