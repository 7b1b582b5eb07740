//! Who is translated, into what, and who may answer.

use twinpath_datapath::kernel;
use twinpath_lab::require_root;

use super::*;
use crate::network::FAR;
use crate::network::Version::V6;

#[test]
fn a_mapping_is_independent_of_the_peer_and_a_host_keeps_to_one_address() {
    let mut rig = Rig::new(Settings {
        addresses: POOL.into(),
        ..settings()
    });
    let mut taken = BTreeSet::new();
    for host in 1..=4 {
        for protocol in [TCP, UDP, ICMP] {
            for port in [0, 53, 5000, 5001, 65_535] {
                let peers = [remote(1, 80), remote(2, 80), remote(2, 443)];
                let seen = peers.map(|to| rig.connect(flow(protocol, inside(host, port), to)).src);
                assert_eq!(seen, [seen[0]; 3]);
                assert_eq!(seen[0].ip(), POOL[usize::from(host % 2)]);
                assert!(seen[0].port() >= 1024 && seen[0].port() % 2 == port % 2);
                assert!(taken.insert((protocol, seen[0])), "a port is overloaded");
            }
        }
    }
    assert_eq!(rig.count("mappings_made"), 60);
    assert_eq!(rig.drops_by_reason(), [].into());
}

#[test]
fn anybody_may_send_to_a_mapping_and_leaves_no_state() {
    let mut rig = Rig::new(settings());
    for protocol in [TCP, UDP] {
        let from = inside(1, 5000);
        let src = rig.open(flow(protocol, from, remote(1, 80))).src;
        let before = rig.sessions();
        let (own, seen) = (
            flow(protocol, from, remote(2, 9)),
            flow(protocol, src, remote(2, 9)),
        );
        rig.back(own, seen, SYN);
        assert_eq!(rig.sessions(), before);
        rig.out(own, seen, SYN | ACK);
        rig.back(own, seen, ACK);
        assert_eq!(rig.sessions(), before + 1);

        let unmapped = flow(protocol, remote(1, 80), (POOL[0], src.port() ^ 1));
        rig.drops(&packet(unmapped, SYN), "no_mapping");
    }
}

#[test]
fn with_filtering_only_a_peer_may_answer_and_tcp_opens_simultaneously() {
    let mut rig = Rig::new(Settings {
        filters: true,
        ..settings()
    });
    for protocol in [TCP, UDP] {
        let src = rig
            .connect(flow(protocol, inside(1, 5000), remote(1, 80)))
            .src;
        for peer in [remote(1, 81), remote(2, 80)] {
            let (own, seen) = (
                flow(protocol, inside(1, 5000), peer),
                flow(protocol, src, peer),
            );
            rig.drops(&packet(seen.reverse(), SYN), "filtered");
            rig.out(own, seen, SYN);
            rig.back(own, seen, SYN);
            rig.out(own, seen, SYN | ACK);
            rig.back(own, seen, SYN | ACK);
            rig.out(own, seen, ACK);
            rig.wait(if protocol == TCP { 7440 } else { 300 });
            rig.back(own, seen, ACK);
        }
    }
}

#[test]
fn a_hairpin_shows_the_outside_address_to_both_ends() {
    for (filters, protocol) in [(false, TCP), (false, UDP), (true, TCP), (true, UDP)] {
        let mut rig = Rig::new(Settings {
            filters,
            ..settings()
        });
        let (a, b) = (inside(1, 5000), inside(2, 6000));
        let [seen_a, seen_b] = [a, b].map(|end| rig.open(flow(protocol, end, remote(1, 3))).src);
        let (sent, arrived) = (flow(protocol, a, seen_b), flow(protocol, seen_a, b));
        if filters {
            rig.drops(&packet(arrived.reverse(), SYN), "filtered");
        }
        for flags in [SYN, ACK, ACK] {
            rig.out(sent, arrived, flags);
            rig.back(sent, arrived, flags | ACK);
        }
        assert_eq!((rig.count("hairpinned"), rig.mappings()), (6, 2));
    }
}

#[test]
fn a_forward_works_from_both_sides_without_state() {
    let server = inside(9, 8080);
    let mut rig = Rig::new(Settings {
        forwards: vec![forward(TCP, 80, server), forward(UDP, 5000, server)],
        filters: true,
        ..settings()
    });
    for (protocol, port) in [(TCP, 80), (UDP, 5000)] {
        let public = (POOL[0], port);
        let (asked, served) = (
            flow(protocol, remote(1, 999), public),
            flow(protocol, remote(1, 999), server),
        );
        let before = rig.sessions();
        rig.out(asked, served, SYN);
        rig.back(asked, served, SYN | ACK);
        assert_eq!(rig.sessions(), before);

        let seen = rig.open(flow(protocol, inside(1, 999), remote(1, 3))).src;
        let (asked, served) = (
            flow(protocol, inside(1, 999), public),
            flow(protocol, seen, server),
        );
        rig.out(asked, served, SYN);
        rig.back(asked, served, SYN | ACK);
        rig.out(asked, served, ACK);
    }
    rig.passes(&data(flow(UDP, remote(1, 999), (POOL[0], 80))));
}

#[test]
fn what_is_not_for_the_outside_is_left_alone() {
    let mut rig = Rig::new(Settings {
        except: vec![V4.network(FAR).to_string().parse().unwrap()],
        ..settings()
    });
    let own = Ipv4Addr::new(192, 0, 2, 1);
    for nat in &rig.nats {
        nat.set_host(&[own].into(), &BTreeSet::new());
    }
    let destinations = [
        V4.host(FAR, 1),
        V4.host(BACKENDS, 2),
        own.into(),
        POOL[0].into(),
        Ipv4Addr::BROADCAST.into(),
        [224, 0, 0, 251].into(),
    ];
    for protocol in [TCP, UDP, ICMP] {
        for to in destinations {
            rig.passes(&packet(flow(protocol, inside(1, 5000), (to, 53)), SYN));
        }
        for to in [inside(1, 5000), remote(2, 80), (POOL[0], 22).into()] {
            rig.passes(&packet(flow(protocol, remote(1, 80), to), SYN));
        }
    }
    rig.passes(&data(flow(
        UDP,
        (V6.host(BACKENDS, 1), 1),
        (V6.host(CLIENTS, 1), 1),
    )));
    assert_eq!(rig.send_frame(arp()), (Verdict::Linux, arp()));
    assert_eq!(rig.mappings(), 0);
}

#[test]
fn what_cannot_be_translated_does_not_leave() {
    let mut rig = Rig::new(settings());
    let (from, to) = (inside(1, 0).ip(), remote(1, 0).ip());
    for protocol in [2, 33, 51, 58, 136] {
        let whole = Ip::new(from, to, protocol, vec![1; 40]);
        for ip in whole.fragments(1, 24).iter().chain([&whole]) {
            rig.drops(ip, "untranslatable");
        }
    }
    for kind in [0, 5, 3] {
        rig.drops(&icmp(from, to, [kind, 0], 1, b"no quote"), "untranslatable");
    }
    let reset = segment(flow(TCP, inside(1, 5000), remote(1, 80)), RST, b"");
    rig.drops(&reset, "no_mapping");
    assert_eq!(rig.mappings(), 0);
}

#[test]
fn an_inside_source_on_the_outside_is_a_forgery() {
    let mut rig = Rig::new(settings());
    let known = flow(UDP, inside(1, 5000), remote(1, 80));
    let seen = rig.connect(known);
    rig.reload(Settings {
        outside_interfaces: vec!["eth0".into()],
        ..settings()
    });
    rig.drops(&data(known), "forged_source");
    rig.drops(
        &data(flow(UDP, inside(2, 5000), remote(1, 80))),
        "forged_source",
    );
    rig.back(known, seen, ACK);
}

#[test]
fn a_reload_ends_only_the_mappings_that_it_rules_out() {
    let both = Settings {
        addresses: POOL.into(),
        max_ports_per_host: Some(2),
        ..settings()
    };
    let mut rig = Rig::new(both.clone());
    let flows =
        [(2, 1), (2, 2), (1, 1), (1, 2)].map(|(h, p)| flow(TCP, inside(h, p), remote(1, 80)));
    let seen = flows.map(|flow| rig.connect(flow));
    assert_eq!(rig.reload(both.clone()), 0);
    for (flow, seen) in flows.into_iter().zip(seen) {
        rig.back(flow, seen, ACK);
    }

    let ended = rig.reload(Settings {
        addresses: vec![POOL[0]],
        forwards: vec![forward(TCP, seen[1].src.port(), inside(9, 80))],
        ..both
    });
    assert_eq!((ended, rig.mappings()), (3, 1));
    rig.back(flows[0], seen[0], ACK);
    rig.back(flow(TCP, inside(9, 80), remote(1, 80)), seen[1], ACK);
    // Their share of the cap is free again, and no more than that.
    for flow in &flows[1..] {
        assert_eq!(rig.connect(*flow).src.ip(), POOL[0]);
    }
    let third = flow(TCP, inside(2, 3), remote(1, 80));
    rig.drops(&packet(third, SYN), "host_at_cap");
}

#[test]
fn with_every_option_it_takes_less_than_half_of_the_verifier_s_budget() {
    require_root!();
    let plan = Plan {
        veth: true,
        max_sessions: 1 << 16,
        ..Plan::of([])
    };
    let rig = Rig::on(
        plan,
        Settings {
            max_ports_per_host: Some(1000),
            forwards: vec![forward(TCP, 80, inside(9, 80))],
            ..settings()
        },
    );
    let programs = rig.sides[0].offline.programs();
    let cost = kernel::Program::verified_instructions(programs[0]).unwrap();
    println!("verified instructions: {cost}");
    assert!((1..500_000).contains(&cost), "{cost}");
}

#[test]
fn what_nat_does_not_take_for_a_routed_address_does_not_go_back_to_its_router() {
    let pool = v4((V4.host(crate::network::UPSTREAM, 1), 0).into());
    let settings = Settings::new(settings().inside, vec![*pool.ip()]);
    let mut rig = Rig::on(Plan::of([]).routed(), settings);
    let (client, to) = (remote(2, 1000), IpAddr::V4(*pool.ip()));
    for ip in [
        data(flow(TCP, client, (to, 22))),
        ping(client.ip(), to),
        Ip::new(client.ip(), to, 47, vec![0; 8]),
    ] {
        rig.drops(&ip, "no_service");
    }
}
