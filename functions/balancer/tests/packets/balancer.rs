//! What the balancer makes of each kind of packet, and which backend it chooses.

use std::net::{IpAddr, SocketAddr};

use etherparse::checksum::Sum16BitWords;
use twinpath_basic::MacswapAction;
use twinpath_datapath::{Engine, Flow, Verdict};

use crate::frames::*;
use crate::network::Version::V4;
use crate::network::*;
use crate::twin::{Plan, Stage, Twin, balancing, sized};

/// Sends a packet of `request`, and gives the backend that it went to.
fn backend_of(twin: &mut Twin, request: Flow) -> SocketAddr {
    let sent = twin.send_frame(data(request).frame());
    let translated = twin.session(request).expect("a session");
    assert_eq!(sent, (Verdict::Bounce, data(translated).frame()));
    translated.dst
}

#[test]
fn requests_and_replies_are_translated() {
    let mut twin = balancing(&[1]).start();
    for (v, protocol) in kinds() {
        let outside = v.request(protocol, 1000);
        let inside = v.to_backend(outside, 1);
        twin.passes(&data(inside.reverse()));
        for (request, reply) in [(SYN, SYN | ACK), (ACK, ACK)] {
            twin.translates(
                &segment(outside, request, b"?"),
                &segment(inside, request, b"?"),
            );
            twin.translates(
                &segment(inside.reverse(), reply, b""),
                &segment(outside.reverse(), reply, b""),
            );
        }
        // Longer than what the engines are shown of a frame.
        twin.translates(&of_length(outside, 9000), &of_length(inside, 9000));
    }
    assert_eq!(
        (twin.count("sessions_opened"), twin.session_count()),
        (4, 4)
    );
    assert_eq!(twin.totals(), [0, 4, 20]);
}

#[test]
fn only_a_service_s_address_port_and_protocol_are_balanced() {
    let services = VERSIONS.map(|v| service(v.request(TCP, 0), [v.backend(1)]));
    let mut twin = Plan::of([Stage::Balancer(services.into())]).start();
    for v in VERSIONS {
        let request = v.request(TCP, 1000);
        twin.passes(&data(v.request(UDP, 1000)));
        twin.passes(&data(flow(TCP, request.src, (request.dst.ip(), 81))));
        twin.passes(&data(flow(TCP, request.src, (v.host(SERVICES, 2), 80))));
        twin.passes(&data(request.reverse()));
    }
    // As raw words, this address is that of the IPv4 service.
    let lookalike: IpAddr = "c612:101::".parse().unwrap();
    twin.passes(&data(flow(
        TCP,
        (Version::V6.host(CLIENTS, 1), 1000),
        (lookalike, 80),
    )));
    assert_eq!(twin.session_count(), 0);
}

/// Balancers of different versions may share traffic, so these choices must never change.
#[test]
fn the_choice_of_backend_is_fixed_whatever_their_order() {
    for order in [[1, 2, 3, 4, 5], [4, 2, 5, 1, 3]] {
        let mut twin = balancing(&order).start();
        let choices = |(v, protocol): (Version, u8)| -> String {
            let chosen = (1000..1016).map(|port| backend_of(&mut twin, v.request(protocol, port)));
            let host = |chosen| (1..=5).find(|&host| v.backend(host) == chosen).unwrap();
            chosen
                .map(|backend| char::from(b'0' + host(backend)))
                .collect()
        };
        let choices: Vec<_> = kinds().map(choices).collect();
        assert_eq!(
            choices,
            [
                "1141245321225333",
                "3521221125124135",
                "5324245333322151",
                "2113415412155133"
            ]
        );
    }
}

#[test]
fn flows_are_shared_by_weight() {
    let mut services = services(&[1, 2, 3]);
    for (backend, weight) in services[0].backends.iter_mut().zip([1, 3, 0]) {
        backend.weight = weight;
    }
    let mut twin = Plan::of([Stage::Balancer(services)]).start();
    let chosen: Vec<_> = (0..1000)
        .map(|port| backend_of(&mut twin, V4.request(TCP, port)))
        .collect();
    let shares = [1, 2, 3].map(|host| chosen.iter().filter(|&&b| b == V4.backend(host)).count());
    assert!(matches!(shares, [200..300, 700..800, 0]), "{shares:?}");
}

#[test]
fn each_of_1024_services_reaches_its_own_backends() {
    let kinds: Vec<_> = kinds().collect();
    let pair = |nth: usize| {
        let (v, protocol) = kinds[nth % 4];
        let address = (v.host(SERVICES, (nth / 4 % 16) as u8), 80 + nth as u16 / 64);
        let request = flow(protocol, (v.host(CLIENTS, 1), 1000), address);
        // A table for two backends takes much longer to make than one for a single.
        let hosts = if nth % 61 == 0 { 1..3 } else { 1..2 };
        (
            request,
            service(
                request,
                hosts.map(|host| (v.host(BACKENDS, host), 2000 + nth as u16).into()),
            ),
        )
    };
    let (requests, services): (Vec<_>, Vec<_>) = (0..sized(1024)).map(pair).unzip();
    let mut twin = Plan::of([Stage::Balancer(services.clone())]).start();
    for (request, service) in requests.into_iter().zip(services) {
        let chosen = backend_of(&mut twin, request);
        assert!(
            service
                .backends
                .iter()
                .any(|backend| backend.address == chosen)
        );
    }
}

#[test]
fn a_service_without_backends_drops_and_counts() {
    let mut services = services(&[1]);
    services[0].backends.clear();
    services[1].backends[0].weight = 0;
    let mut twin = Plan::of([Stage::Balancer(services)]).start();
    twin.drops(&data(V4.request(TCP, 1000)), "no_backend");
    twin.drops(&data(V4.request(UDP, 1000)), "no_backend");
    assert_eq!(twin.session_count(), 0);
    assert_eq!(
        backend_of(&mut twin, Version::V6.request(TCP, 1000)),
        Version::V6.backend(1)
    );
}

#[test]
fn two_services_may_share_a_backend_and_a_client_port() {
    let second =
        |v: Version, first: Flow| flow(first.protocol, first.src, (v.host(SERVICES, 2), 80));
    let mut all = services(&[1]);
    all.extend(
        kinds().map(|(v, protocol)| service(second(v, v.request(protocol, 0)), [v.backend(1)])),
    );
    let mut twin = Plan::of([Stage::Balancer(all)]).start();
    for (v, protocol) in kinds() {
        let first = v.request(protocol, 1000);
        let requests = [first, second(v, first)];
        assert_eq!(
            requests.map(|request| backend_of(&mut twin, request)),
            [v.backend(1); 2]
        );
        let [kept, changed] = requests.map(|request| twin.session(request).unwrap());
        assert_eq!((kept.src, changed.src.ip()), (first.src, first.src.ip()));
        assert!(changed.src.port() >= 1024);
        for (outside, inside) in requests.into_iter().zip([kept, changed]) {
            twin.translates(&data(outside), &data(inside));
            twin.translates(&data(inside.reverse()), &data(outside.reverse()));
            let [from, to] = [inside, outside]
                .map(|flow| error(Problem::Unreachable, flow.dst.ip(), &data(flow), 999));
            twin.translates(&from, &to);
        }
    }
    assert_eq!(twin.count("client_ports_changed"), 4);
}

#[test]
fn icmp_errors_reach_the_sender_of_what_they_quote() {
    type Build = fn(Flow) -> Ip;
    let mut twin = balancing(&[1]).start();
    let mut sent = 0;
    for (v, protocol) in kinds() {
        let outside = v.request(protocol, 1000);
        let inside = v.to_backend(outside, 1);
        let router = v.host(FAR, 7);
        twin.passes(&error(
            Problem::Unreachable,
            router,
            &data(outside.reverse()),
            999,
        ));
        backend_of(&mut twin, outside);

        let header = data(outside).header_length();
        let quotes: [(Build, usize); 6] = [
            (data, header + 8),
            // To just before TCP's checksum, and to just after it.
            (data, header + 16),
            (data, header + 18),
            (data, 999),
            (
                |flow| of_length(flow, 1400).fragments(7, 800).remove(0),
                500,
            ),
            (
                |flow| data(flow).with(|ip| ip.extras = vec![HOP_BY_HOP]),
                999,
            ),
        ];
        for problem in [
            Problem::Unreachable,
            Problem::TimeExceeded,
            Problem::TooBig(1300),
        ] {
            for (quoted, length) in quotes {
                let about = |sender, flow| error(problem, sender, &quoted(flow), length);
                twin.translates(
                    &about(router, outside.reverse()),
                    &about(router, inside.reverse()),
                );
                // The client learns nothing of what is behind the service.
                for sender in [router, inside.dst.ip()] {
                    twin.translates(&about(sender, inside), &about(outside.dst.ip(), outside));
                }
                sent += 3;
            }
        }
    }
    assert_eq!(twin.count("icmp_errors_translated"), sent);
}

#[test]
fn icmp_that_is_not_about_a_session_is_left_alone() {
    let mut twin = balancing(&[1]).start();
    for (v, protocol) in kinds() {
        let request = v.request(protocol, 1000);
        backend_of(&mut twin, request);
        let (reply, router) = (of_length(request.reverse(), 200), v.host(FAR, 7));
        let about = |quoted: &Ip, length| error(Problem::Unreachable, router, quoted, length);
        for length in 0..reply.header_length() + 8 {
            twin.passes(&about(&reply, length));
        }
        twin.passes(&about(&reply.fragments(7, 64)[1], 999));
        twin.passes(&about(&reply, 999).with(|ip| ip.dst = v.host(SERVICES, 2)));
        let echo = if v == V4 { 8 } else { 128 };
        twin.passes(&icmp(router, reply.src, [echo, 0], 0, &reply.packet()));
    }
}

/// The expected fragments are cut from a whole packet, so they reassemble to a valid checksum.
#[test]
fn fragments_follow_their_first() {
    let mut twin = balancing(&[1, 2, 3]).start();
    for (v, protocol) in kinds() {
        for port in 1000..1008 {
            let outside = v.request(protocol, port);
            let pieces = |flow| of_length(flow, 4000).fragments(port, 1200);
            let first = twin.send_frame(pieces(outside)[0].frame());
            let inside = twin.session(outside).unwrap();
            assert_eq!(first, (Verdict::Bounce, pieces(inside)[0].frame()));
            for nth in [3, 1, 2] {
                twin.translates(&pieces(outside)[nth], &pieces(inside)[nth]);
            }
            for (from, to) in pieces(inside.reverse())
                .iter()
                .zip(pieces(outside.reverse()))
            {
                twin.translates(from, &to);
            }
        }
    }
}

#[test]
fn a_fragment_is_not_given_the_ports_of_another_packet() {
    let mut twin = balancing(&[1]).start();
    for v in VERSIONS {
        let outside = v.request(UDP, 1000);
        let elsewhere = flow(UDP, outside.src, (outside.dst.ip(), 81));
        let [ours, translated, other] = [outside, v.to_backend(outside, 1), elsewhere]
            .map(|flow| of_length(flow, 200).fragments(7, 104));
        twin.passes(&ours[1]);
        twin.translates(&ours[0], &translated[0]);
        twin.passes(&of_length(outside, 200).fragments(8, 104)[1]);
        // The id is used again, by another flow.
        twin.passes(&other[0]);
        twin.passes(&other[1]);
        twin.translates(&ours[0], &translated[0]);
        twin.wait(29);
        twin.translates(&ours[1], &translated[1]);
        twin.wait(1);
        twin.passes(&ours[1]);
    }
    assert_eq!(twin.count("fragments_without_first"), 6);
}

/// A packet of `flow` whose checksum would be zero if it were one of `zero_for`.
fn summing_to_zero(flow: Flow, zero_for: Flow) -> Ip {
    let at = if flow.protocol == TCP { 16 } else { 6 };
    segment(
        flow,
        ACK,
        &segment(zero_for, ACK, &[0, 0]).payload[at..][..2],
    )
}

#[test]
fn a_zero_udp_checksum_stays_zero_and_a_computed_zero_does_not() {
    let mut twin = balancing(&[1]).start();
    for (v, protocol) in kinds() {
        let outside = v.request(protocol, 1000);
        let inside = v.to_backend(outside, 1);
        for zero_for in [inside, outside] {
            let on_the_wire = if protocol == UDP { 0xffff } else { 0 };
            let zero = summing_to_zero(zero_for, zero_for);
            assert_eq!(zero.frame(), zero.with_checksum(on_the_wire).frame());
            twin.translates(
                &summing_to_zero(outside, zero_for),
                &summing_to_zero(inside, zero_for),
            );
        }
        if protocol == UDP {
            let bare = |flow| data(flow).with_checksum(0);
            twin.translates(&bare(outside), &bare(inside));
            twin.translates(&bare(inside.reverse()), &bare(outside.reverse()));
            let [from, to] = [inside, outside]
                .map(|flow| error(Problem::Unreachable, flow.dst.ip(), &bare(flow), 999));
            twin.translates(&from, &to);
        }
    }
}

/// As a sender leaves it for a NIC to finish: with the sum of the pseudo-header alone.
fn partial(ip: &Ip) -> Ip {
    let add = |sum: Sum16BitWords, address| match address {
        IpAddr::V4(address) => sum.add_slice(&address.octets()),
        IpAddr::V6(address) => sum.add_slice(&address.octets()),
    };
    let sum = [ip.src, ip.dst].into_iter().fold(Sum16BitWords::new(), add);
    let sum = sum
        .add_2bytes([0, ip.protocol])
        .add_2bytes((ip.payload.len() as u16).to_be_bytes());
    ip.with_checksum(!sum.ones_complement().to_be())
}

#[test]
fn partial_checksums_from_a_veth_are_finished_on_the_way_out() {
    let mut twin = Plan {
        veth: true,
        ..balancing(&[1])
    }
    .start();
    for (v, protocol) in kinds() {
        let outside = v.request(protocol, 1000);
        let inside = v.to_backend(outside, 1);
        for length in (60..200).chain([1499, 1500, 3000]) {
            let (input, output) = (of_length(outside, length), of_length(inside, length));
            twin.translates(&partial(&input), &output);
            twin.translates(&input, &output);
        }
        twin.translates(
            &partial(&summing_to_zero(outside, inside)),
            &summing_to_zero(inside, inside),
        );

        // A finished checksum that happens to equal the partial one.
        let blank = partial(&segment(outside, ACK, &[0, 0]));
        let at = if protocol == TCP { 16 } else { 6 };
        let filling = segment(outside, ACK, &blank.payload[at..][..2]).payload[at..][..2].to_vec();
        let lookalike = segment(outside, ACK, &filling);
        assert_eq!(lookalike.frame(), partial(&lookalike).frame());
        twin.translates(&lookalike, &segment(inside, ACK, &filling));
    }
}

#[test]
fn linux_gets_a_partial_checksum_only_with_the_note_that_says_so() {
    let local = |v: Version| SocketAddr::from((v.host(CLIENTS, OWN), 8080));
    let services = kinds().map(|(v, protocol)| service(v.request(protocol, 0), [local(v)]));
    let plan = Plan::of([Stage::Balancer(services.collect())]).routed();
    for mut side in (Plan { veth: true, ..plan }).start().sides {
        for (v, protocol) in kinds() {
            let request = v.request(protocol, 1000);
            let translated = Flow {
                dst: local(v),
                ..request
            };
            for (from, to) in [
                (request, translated),
                (request.reverse(), request.reverse()),
            ] {
                let expected = match side.engine {
                    Engine::Kernel => partial(&data(to)),
                    Engine::User => data(to),
                };
                assert_eq!(
                    side.send(&partial(&data(from))),
                    (Verdict::Linux, expected.frame())
                );
            }
        }
    }
}

#[test]
fn a_bounced_frame_has_its_partial_checksum_finished() {
    let mut twin = Plan {
        veth: true,
        ..Plan::of([Stage::Macswap(MacswapAction::Tx)])
    }
    .start();
    for (v, protocol) in kinds() {
        let ip = data(v.request(protocol, 1000));
        twin.expect(
            &partial(&ip),
            Verdict::Bounce,
            &ip.with(|ip| ip.macs.reverse()),
        );
    }
}
