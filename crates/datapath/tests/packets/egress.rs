//! How packets leave: by the routes, to Linux, or as an ICMP error. Also `router` and `macswap`.

use std::net::IpAddr;

use twinpath_basic::MacswapAction;
use twinpath_datapath::{Engine, Flow, Verdict};

use crate::frames::*;
use crate::network::Version::{V4, V6};
use crate::network::*;
use crate::twin::{Plan, Stage, Twin, balancing};

fn router() -> Plan {
    Plan::of([Stage::Router]).routed()
}

/// From a client to a host of `network`.
fn toward(v: Version, network: u8, host: u8) -> Flow {
    flow(UDP, (v.host(CLIENTS, 1), 1000), (v.host(network, host), 53))
}

/// `ip`, one hop on.
fn sent(ip: &Ip, port: u16, neighbour: [u8; 6]) -> Ip {
    ip.with(|ip| (ip.macs, ip.tags, ip.ttl) = ([neighbour, port_mac(port)], 0, ip.ttl - 1))
}

/// The error that this host owes for `ip`, from the address `sender`.
fn answer(problem: Problem, sender: IpAddr, ip: &Ip) -> Ip {
    let longest_quote = if sender.is_ipv4() {
        576 - 28
    } else {
        1280 - 48
    };
    error(problem, sender, ip, longest_quote).with(|answer| {
        (answer.macs, answer.tags) = ([ip.macs[1], ip.macs[0]], ip.tags);
        answer.traffic_class = if sender.is_ipv4() { 0xc0 } else { 0 };
    })
}

#[track_caller]
fn answers(twin: &mut Twin, v: Version, ip: &Ip, problem: Problem) {
    twin.expect(
        ip,
        Verdict::Bounce,
        &answer(problem, v.host(CLIENTS, OWN), ip),
    );
}

#[test]
fn a_routed_packet_gets_new_macs_and_one_hop_less() {
    let mut twin = router().start();
    for v in VERSIONS {
        for (network, verdict, port, neighbour) in [
            (CLIENTS, Verdict::Bounce, 0, mac(CLIENTS, 5)),
            (BACKENDS, Verdict::Redirect, 1, mac(BACKENDS, 5)),
            (FAR, Verdict::Redirect, 1, mac(BACKENDS, 1)),
        ] {
            for ttl in 2..=255 {
                let ip = data(toward(v, network, 5)).with(|ip| ip.ttl = ttl);
                twin.expect(&ip, verdict, &sent(&ip, port, neighbour));
            }
        }
    }
    assert_eq!(twin.totals(), [0, 0, 6 * 254]);

    // One of these has the header checksum zero after the hop.
    let from = |[a, b]: [u8; 2]| Ip::new([10, 0, a, b].into(), V4.host(FAR, 1), 47, Vec::new());
    let blank = sent(&from([0, 0]), 1, mac(BACKENDS, 1)).packet();
    let zero = u16::from_be_bytes([blank[10], blank[11]]);
    for low in [zero - 1, zero, zero + 1] {
        let ip = from(low.to_be_bytes());
        twin.expect(&ip, Verdict::Redirect, &sent(&ip, 1, mac(BACKENDS, 1)));
    }
}

#[test]
fn a_translated_packet_leaves_by_the_routes_without_its_tags() {
    let mut twin = balancing(&[3]).routed().start();
    for (v, protocol) in kinds() {
        let outside = v.request(protocol, 1000);
        let inside = v.to_backend(outside, 3);
        for tags in 0..=2 {
            let tagged = |flow| data(flow).with(|ip| ip.tags = tags);
            twin.expect(
                &tagged(outside),
                Verdict::Redirect,
                &sent(&data(inside), 1, mac(BACKENDS, 3)),
            );
            let reply = sent(&data(outside.reverse()), 0, mac(CLIENTS, 1));
            twin.expect(&tagged(inside.reverse()), Verdict::Bounce, &reply);
        }
        twin.passes(&data(toward(v, BACKENDS, 3)));
    }
}

#[test]
fn linux_gets_a_translated_packet_with_its_tags_only_if_it_has_vlans() {
    let unknown = NEIGHBOURS + 1;
    let plan = balancing(&[unknown]).routed();
    let with_vlans = Plan {
        routes: Some(|port| port.has_vlans = true),
        ..plan.clone()
    };
    for (plan, tags) in [(plan, 0), (with_vlans, 2)] {
        let mut twin = plan.start();
        for (v, protocol) in kinds() {
            let outside = v.request(protocol, 1000);
            let output = data(v.to_backend(outside, unknown)).with(|ip| ip.tags = tags);
            twin.expect(
                &data(outside).with(|ip| ip.tags = 2),
                Verdict::Linux,
                &output,
            );
        }
        assert_eq!(
            (twin.count("slow_no_neighbour"), twin.totals()),
            (4, [0, 0, 4])
        );
    }
}

#[test]
fn multipath_follows_the_weights_and_keeps_a_pair_of_hosts_together() {
    let mut twin = router().start();
    for v in VERSIONS {
        let mut shares = [0; 2];
        for (client, server) in (1..=30).flat_map(|a| (1..=30).map(move |b| (a, b))) {
            let between = |protocol, port| {
                data(flow(
                    protocol,
                    (v.host(CLIENTS, client), port),
                    (v.host(SPREAD, server), 53),
                ))
            };
            let gateway = twin.send_frame(between(UDP, 1000).frame()).1[5];
            let other = between(TCP, 2000);
            twin.expect(
                &other,
                Verdict::Redirect,
                &sent(&other, 1, mac(BACKENDS, gateway)),
            );
            shares[usize::from(gateway) - 1] += 1;
        }
        assert!((180..270).contains(&shares[0]), "{shares:?}");
    }
}

#[test]
fn what_the_fast_path_cannot_send_goes_to_linux_and_is_counted() {
    let mut twin = router().start();
    let fragmentable = of_length(toward(V4, NARROW, 1), 1281).with(|ip| ip.dont_fragment = false);
    let mut cases = vec![("slow_to_fragment", fragmentable)];
    for v in VERSIONS {
        cases.extend([
            ("slow_no_route", data(toward(v, NO_ROUTE, 1))),
            ("slow_no_route", data(toward(v, LINUX_ONLY, 1))),
            ("slow_no_port", data(toward(v, NOT_A_PORT, 1))),
            (
                "slow_no_neighbour",
                data(toward(v, BACKENDS, NEIGHBOURS + 1)),
            ),
        ]);
    }
    for (reason, ip) in &cases {
        let before = twin.count(reason);
        twin.passes(ip);
        assert_eq!(twin.count(reason), before + 1, "{reason}");
    }
    assert_eq!(twin.totals(), [0, cases.len() as u64, 0]);
}

#[test]
fn only_native_xdp_needs_a_port_that_takes_its_frames() {
    let generic = Plan {
        routes: Some(|port| port.generic = true),
        ..router()
    };
    for (plan, native) in [(router(), true), (generic, false)] {
        for mut side in plan.start().sides {
            let ip = data(toward(V4, NO_XDP_FRAMES, 1));
            if native && side.engine == Engine::Kernel {
                assert_eq!(side.send(&ip), (Verdict::Linux, ip.frame()));
                assert_eq!(side.counters()["slow_no_port"].0, 1);
            } else {
                let output = sent(&ip, 2, mac(NO_XDP_FRAMES, 1));
                assert_eq!(side.send(&ip), (Verdict::Redirect, output.frame()));
            }
        }
    }
}

#[test]
fn neighbours_come_change_and_go_and_their_use_is_noted() {
    let mut twin = router().start();
    for v in VERSIONS {
        let ip = data(toward(v, BACKENDS, 100));
        let used = |twin: &Twin| twin.agreed(|side| side.neighbours.as_ref().unwrap().take_used());
        for known in [Some(mac(9, 1)), Some(mac(9, 2)), None] {
            assert!(twin.agreed(|side| side.neighbours.as_ref().unwrap().set(
                ifindex(1),
                ip.dst,
                known
            )));
            match known {
                Some(mac) => twin.expect(&ip, Verdict::Redirect, &sent(&ip, 1, mac)),
                None => twin.passes(&ip),
            }
            assert_eq!(
                used(&twin),
                Vec::from_iter(known.map(|_| (ifindex(1), ip.dst)))
            );
            assert_eq!(used(&twin), []);
        }
    }
}

#[test]
fn the_router_leaves_to_linux_what_is_not_plainly_to_be_forwarded() {
    let mut twin = router().start();
    assert_eq!(twin.send_frame(arp()), (Verdict::Linux, arp()));
    for v in VERSIONS {
        // Whatever the router took on would be answered, or counted as without a route.
        let ip = data(toward(v, BACKENDS, 1)).with(|ip| ip.ttl = 1);
        twin.passes(&ip.with(|ip| ip.dst = v.host(CLIENTS, OWN)));
        twin.passes(&ip.with(|ip| ip.macs[0] = port_mac(1)));
        twin.passes(&ip.with(|ip| ip.macs[0] = [0xff; 6]));
        twin.passes(&ip.with(|ip| ip.tags = 1));
        twin.passes(&ip.with(|ip| ip.extras = vec![HOP_BY_HOP]));
        let special = match v {
            V4 => [
                "0.0.0.0",
                "127.0.0.1",
                "224.0.0.5",
                "255.255.255.255",
                "240.0.0.1",
            ],
            V6 => ["::", "::1", "ff02::1", "fe80::1", "febf::1"],
        };
        for address in special.map(|address| address.parse().unwrap()) {
            twin.passes(&ip.with(|ip| ip.src = address));
            twin.passes(&ip.with(|ip| ip.dst = address));
        }
    }
    assert_eq!(twin.agreed(|side| side.counters()), [].into());
}

#[test]
fn the_last_hop_and_a_narrow_link_are_answered() {
    let mut twin = router().start();
    for v in VERSIONS {
        for (ttl, length) in [
            (0, 48),
            (1, 49),
            (1, 547),
            (1, 548),
            (1, 549),
            (1, 1233),
            (1, 1500),
        ] {
            let ip = of_length(toward(v, FAR, 1), length).with(|ip| ip.ttl = ttl);
            answers(&mut twin, v, &ip, Problem::TimeExceeded);
        }
        let narrow = |length| of_length(toward(v, NARROW, 1), length);
        twin.expect(
            &narrow(1280),
            Verdict::Redirect,
            &sent(&narrow(1280), 1, mac(BACKENDS, 1)),
        );
        for length in [1281, 1500, 9000] {
            answers(&mut twin, v, &narrow(length), Problem::TooBig(1280));
        }
        // Padding is no part of the packet.
        let short = ping(v.host(CLIENTS, 1), v.host(FAR, 1)).with(|ip| ip.ttl = 1);
        let expected = answer(Problem::TimeExceeded, v.host(CLIENTS, OWN), &short);
        let padded = [short.frame(), vec![0xee; 14]].concat();
        assert_eq!(twin.send_frame(padded), (Verdict::Bounce, expected.frame()));
    }
    assert_eq!(
        twin.drops_by_reason(),
        [("too_big", 6), ("ttl_expired", 16)].into()
    );
    assert_eq!(
        (twin.count("icmp_errors_sent"), twin.totals()),
        (22, [22, 0, 2])
    );
}

#[test]
fn an_error_quotes_the_packet_as_it_was_before_its_translation() {
    let plan = balancing(&[1]).routed();
    let unnumbered = Plan {
        routes: Some(|port| port.icmp_sources = [None; 2]),
        ..plan.clone()
    };
    for (plan, has_address) in [(plan, true), (unnumbered, false)] {
        let mut twin = plan.start();
        for (v, protocol) in kinds() {
            let outside = v.request(protocol, 1000);
            for (flow, tags) in [
                (outside, 0),
                (outside, 2),
                (v.to_backend(outside, 1).reverse(), 1),
            ] {
                let sender = if has_address {
                    v.host(CLIENTS, OWN)
                } else {
                    flow.dst.ip()
                };
                let first_fragment = of_length(flow, 300).fragments(7, 96).remove(0);
                for (problem, ip) in [
                    (Problem::TimeExceeded, data(flow).with(|ip| ip.ttl = 1)),
                    (Problem::TimeExceeded, first_fragment.with(|ip| ip.ttl = 1)),
                    (Problem::TooBig(1500), of_length(flow, 1501)),
                ] {
                    let ip = ip.with(|ip| ip.tags = tags);
                    twin.expect(&ip, Verdict::Bounce, &answer(problem, sender, &ip));
                }
            }
        }
    }
}

#[test]
fn errors_are_sent_fifty_at_once_and_a_thousand_a_second() {
    let mut twin = router().start();
    let ip = data(toward(V4, FAR, 1)).with(|ip| ip.ttl = 1);
    for (pause_ms, allowed) in [(0, 50), (1, 1), (20, 20), (60_000, 50)] {
        twin.now_ns += pause_ms * 1_000_000;
        for _ in 0..allowed {
            answers(&mut twin, V4, &ip, Problem::TimeExceeded);
        }
        twin.drops(&ip, "ttl_expired");
    }
}

#[test]
fn an_error_a_later_fragment_or_a_source_that_is_no_host_gets_no_error() {
    let mut twin = Plan::of([Stage::Balancer(services(&[1])), Stage::Router])
        .routed()
        .start();
    for v in VERSIONS {
        let far = of_length(toward(v, FAR, 1), 300);
        let from_group = data(V6.request(UDP, 1000)).with(|ip| ip.src = "ff02::1".parse().unwrap());
        for ip in [
            error(
                Problem::Unreachable,
                far.src,
                &data(toward(v, FAR, 1).reverse()),
                999,
            ),
            far.fragments(7, 96).remove(1),
            from_group,
        ] {
            twin.drops(&ip.with(|ip| ip.ttl = 1), "ttl_expired");
        }
    }
    assert_eq!(twin.count("icmp_errors_sent"), 0);
}

#[test]
fn macswap_bounces_drops_or_passes() {
    let chain = |action| {
        Plan::of([Stage::Macswap(action), Stage::Router])
            .routed()
            .start()
    };
    let ip = data(toward(V6, FAR, 1));

    let mut twin = chain(MacswapAction::Tx);
    twin.expect(&ip, Verdict::Bounce, &ip.with(|ip| ip.macs.reverse()));
    let swapped = [&arp()[6..12], &arp()[..6], &arp()[12..]].concat();
    assert_eq!(twin.send_frame(arp()), (Verdict::Bounce, swapped));
    assert_eq!(twin.totals(), [0, 0, 2]);

    chain(MacswapAction::Drop).drops(&ip, "action");
    chain(MacswapAction::Pass).expect(&ip, Verdict::Redirect, &sent(&ip, 1, mac(BACKENDS, 1)));
}
