//! The longest chain: that it loads, and what it makes of generated and damaged frames.

use etherparse::checksum::Sum16BitWords;
use fastrand::Rng;
use twinpath_basic::MacswapAction;
use twinpath_datapath::{Dataplane, Engine, Packet, Verdict, kernel};
use twinpath_firewall::tables as firewall;
use twinpath_lab::require_root;
use twinpath_rules::rule::{Action, Endpoint, Ports, Protocol, Rule};

use crate::frames::*;
use crate::network::*;
use crate::twin::{Plan, Side, Stage, Twin, sized};

/// Of each program, in instructions.
const VERIFIER_BUDGET: u32 = 1_000_000;

/// Rules for the hash, the trie and the trees, in both IP versions.
fn rules(host: u8) -> Vec<Rule> {
    let end = |net, first, last| Endpoint {
        net: Some(net),
        ports: Some(Ports { first, last }),
    };
    let drop = |protocol, from, to| Rule {
        action: Action::Drop,
        protocol,
        from,
        to,
        icmp_type: None,
        established: false,
    };
    let mut rules = Vec::new();
    for (v, protocol) in kinds() {
        let (client, protocol) = (v.host(CLIENTS, host).into(), Protocol::Number(protocol));
        for nth in 0..100 {
            let exact = end(client, 1000 + 4 * nth, 1000 + 4 * nth);
            rules.push(drop(
                protocol,
                exact,
                end(v.host(SERVICES, 1).into(), 80, 80),
            ));
            let blocked = Endpoint {
                net: Some(v.network(100 + nth as u8)),
                ports: None,
            };
            rules.push(drop(Protocol::Any, blocked, Endpoint::default()));
            let range = end(v.network(CLIENTS), 1001 + 20 * nth, 1002 + 20 * nth);
            rules.push(drop(
                protocol,
                range,
                end(v.network(nth as u8 % 10), 50, 60 + nth),
            ));
        }
    }
    rules
}

fn longest() -> Plan {
    let at = |host, backends: [(u8, u8); 3]| {
        kinds().map(move |(v, protocol)| {
            let request = flow(
                protocol,
                (v.host(CLIENTS, 1), 0),
                (v.host(SERVICES, host), 80),
            );
            service(
                request,
                backends.map(|(network, host)| (v.host(network, host), 8080).into()),
            )
        })
    };
    let near = [(BACKENDS, 1), (BACKENDS, 2), (BACKENDS, NEIGHBOURS + 1)];
    let chain = [
        Stage::Firewall(rules(1)),
        Stage::Macswap(MacswapAction::Pass),
        Stage::Balancer(at(1, near).chain(at(2, near)).collect()),
        Stage::Firewall(rules(2)),
        Stage::Balancer(at(3, [(NARROW, 1), (SPREAD, 1), (SERVICES, 9)]).collect()),
        Stage::Firewall(rules(3)),
        Stage::Macswap(MacswapAction::Pass),
        Stage::Router,
    ];
    // Under native XDP, the engines differ by design on a port that takes no XDP frames.
    Plan {
        routes: Some(|port| (port.generic, port.mtu) = (true, 1580)),
        ..Plan::of(chain)
    }
}

#[test]
fn every_program_takes_less_than_half_of_the_verifier_s_budget() {
    require_root!();
    let dataplane = Dataplane::offline(Engine::User).unwrap();
    let counts = firewall::compile(&dataplane, Action::Allow, &rules(1))
        .unwrap()
        .counts();
    assert!(counts.exact > 0 && counts.prefixes > 0 && counts.trees > 0);

    // A function is at its largest at the head, with the parser and the check for veths.
    let chain = longest().chain;
    for chain in [&chain[..], &chain[2..3]] {
        let twin = Plan {
            chain: chain.into(),
            veth: true,
            action_lines: 64,
            ..longest()
        }
        .start();
        let Side {
            dataplane,
            offline,
            egress,
            ..
        } = &twin.sides[0];
        let egress = kernel::Egress::new(dataplane, egress)
            .unwrap()
            .replace(dataplane, egress)
            .unwrap();
        let programs = offline.programs().into_iter().chain([&egress]);
        let costs: Vec<_> = programs
            .map(|p| p.verified_instructions().unwrap())
            .collect();
        println!("verified instructions: {costs:?}");
        assert_eq!(costs.len(), chain.len() + 1, "the functions, and egress");
        assert!(
            costs
                .iter()
                .all(|cost| (1..VERIFIER_BUDGET / 2).contains(cost)),
            "{costs:?}"
        );
    }
}

/// Sound packets, among few enough hosts and ports that they meet one another's sessions.
fn generate(rng: &mut Rng) -> Vec<Ip> {
    let (v, protocol) = rng.choice(kinds().collect::<Vec<_>>()).unwrap();
    let client = (
        v.host(if rng.u8(..20) == 0 { 100 } else { CLIENTS }, rng.u8(1..4)),
        rng.u16(1000..1008),
    );
    let service = (v.host(SERVICES, rng.u8(1..4)), 80);
    let flow = match rng.u8(..6) {
        0..3 => flow(protocol, client, service),
        3 => flow(protocol, v.backend(rng.u8(1..3)), client),
        4 => flow(protocol, service, client),
        _ => flow(
            protocol,
            client,
            (v.host(rng.u8(..=NO_ROUTE), rng.u8(1..12)), 53),
        ),
    };
    let flags = rng
        .choice([SYN, SYN | ACK, ACK, ACK, ACK, FIN | ACK, RST])
        .unwrap();
    let length = if rng.u8(..10) == 0 {
        rng.usize(1200..1600)
    } else {
        rng.usize(..80)
    };
    let mut ip = segment(flow, flags, &vec![rng.u8(..); length]);
    match rng.u8(..12) {
        0 | 1 => ip = error(Problem::Unreachable, ip.dst, &ip, rng.usize(..150)),
        2 => ip = ping(ip.src, ip.dst),
        _ => {}
    }
    ip.ttl = if rng.u8(..12) == 0 { 1 } else { 64 };
    ip.tags = rng.usize(..10).saturating_sub(7);
    ip.dont_fragment = rng.bool();
    for _ in 0..rng.u8(..16).saturating_sub(12) {
        ip.extras
            .extend(rng.choice([HOP_BY_HOP, ROUTING, AH, DESTINATION_OPTIONS]));
    }
    if rng.u8(..8) > 0 {
        return vec![ip];
    }
    let size = (ip.payload.len() / 3).next_multiple_of(8).max(24);
    let mut pieces = ip.fragments(rng.u16(..4), size);
    if rng.u8(..4) == 0 {
        rng.shuffle(&mut pieces);
    }
    pieces
}

pub fn damage(rng: &mut Rng, ip: &Ip) -> Vec<u8> {
    let mut frame = ip
        .with(|ip| ip.tags += usize::from(rng.u8(..30) == 0))
        .frame();
    for _ in 0..rng.u8(1..4) {
        let at = rng.usize(12..frame.len().min(130));
        let choices = [
            0,
            0xff,
            rng.u8(..),
            rng.u8(..),
            frame[at] ^ (1 << rng.u8(..8)),
        ];
        frame[at] = rng.choice(choices).unwrap();
    }
    // Or hardly any damage to IPv4 would get past the check of its header.
    if ip.src.is_ipv4() && rng.u8(..8) > 0 {
        let header = &mut frame[L3 + 4 * ip.tags..][..ip.header_length()];
        header[10..12].fill(0);
        let checksum = Sum16BitWords::new().add_slice(header).ones_complement();
        header[10..12].copy_from_slice(&checksum.to_ne_bytes());
    }
    frame
}

/// Runs `packets` 20 ms apart, and checks that each is counted once, as what became of it.
fn run_and_count(twin: &mut Twin, mut packets: Vec<Packet>) {
    for packet in &mut packets {
        twin.now_ns += 20_000_000;
        packet.now_ns = twin.now_ns;
    }
    let (before, errors_before) = (twin.totals(), twin.count("icmp_errors_sent"));
    let results = twin.run(&packets);
    let (after, errors) = (
        twin.totals(),
        twin.count("icmp_errors_sent") - errors_before,
    );
    let [dropped, passed, forwarded] = [0, 1, 2].map(|at| after[at] - before[at]);
    let with = |verdict| results.iter().filter(|result| result.0 == verdict).count() as u64;
    assert_eq!(dropped + passed + forwarded, packets.len() as u64);
    assert_eq!(dropped, with(Verdict::Drop) + errors);
    assert!(passed <= with(Verdict::Linux));
    assert_eq!(twin.drops_by_reason().values().sum::<u64>(), after[0]);
    // They agree on what is left in the table too.
    twin.session_count();
}

#[test]
fn the_engines_agree_on_generated_damaged_and_cut_frames() {
    let mut twin = Plan {
        max_sessions: 48,
        ..longest()
    }
    .start();
    let rng = &mut Rng::with_seed(1);

    let sound = (0..sized(40_000)).flat_map(|_| generate(rng));
    run_and_count(&mut twin, sound.map(|ip| ip.frame().into()).collect());
    let faults = twin.agreed(|side| side.dataplane.totals(0, side.engine).faults);
    assert!(faults.iter().all(|fault| fault.1 == 0), "{faults:?}");

    let mut damaged = Vec::new();
    for _ in 0..sized(100_000) {
        damaged.extend(generate(rng).iter().map(|ip| damage(rng, ip).into()));
    }
    run_and_count(&mut twin, damaged);

    let mut cut = Vec::new();
    for frame in (0..sized(200))
        .flat_map(|_| generate(rng))
        .map(|ip| ip.frame())
    {
        for kept in 0..frame.len() {
            // Cut on the wire, and by a capture.
            for missing in [0, (frame.len() - kept) as u32] {
                cut.push(Packet {
                    bytes: frame[..kept].to_vec(),
                    missing,
                    now_ns: 0,
                });
            }
        }
    }
    run_and_count(&mut twin, cut);

    for reached in [
        "rule",
        "sessions_opened",
        "client_ports_changed",
        "icmp_errors_translated",
        "fragments_without_first",
        "too_big",
        "slow_merged",
        "ttl_expired",
        "slow_no_neighbour",
        "bad_extension_headers",
        "bad_fragment",
        "bad_transport_header",
    ] {
        assert!(twin.count(reached) > 0, "no frame reached {reached}");
    }
}
