//! The compiled firewall, in both engines, against a scan of its rules.

mod added;
mod capacity;
mod captures;
mod generate;
mod harness;
mod hot;
mod model;

use fastrand::Rng;
use ipnet::IpNet;
use twinpath_rules::rule::{Action, Endpoint, Ports, Protocol, Rule};

use harness::{Case, cases, check, sized};
use model::{Header, ICMPV4, ICMPV6, Packet, TCP, UDP};

const DROP_ALL: Rule = Rule {
    action: Action::Drop,
    protocol: Protocol::Any,
    from: Endpoint {
        net: None,
        ports: None,
    },
    to: Endpoint {
        net: None,
        ports: None,
    },
    icmp_type: None,
    established: false,
};

fn packet(ipv6: bool, protocol: u8, header: Header) -> Packet {
    let hosts = if ipv6 {
        ["2001:db8::1", "2001:db8::2"]
    } else {
        ["192.0.2.1", "192.0.2.2"]
    };
    let [source, destination] = hosts.map(|host| host.parse().unwrap());
    Packet {
        source,
        destination,
        protocol,
        header,
    }
}

fn first_matches(cases: &[Case]) -> Vec<Option<usize>> {
    cases.iter().map(|case| case.first_match).collect()
}

#[test]
fn the_default_spares_arp_but_no_neighbour_discovery_from_afar() {
    let types = (132..=138).flat_map(|icmp_type| {
        [(false, ICMPV4), (true, ICMPV6)]
            .map(|(v6, icmp)| packet(v6, icmp, Header::Icmp(icmp_type)))
    });
    let packets: Vec<_> = types
        .chain([packet(true, UDP, Header::Ports(135, 135))])
        .collect();
    let solicitations = Rule {
        protocol: Protocol::Icmp,
        icmp_type: Some(135),
        ..DROP_ALL
    };

    for (rules, by_default, by_rule) in [
        (&[][..], 15, 0),
        (&[solicitations], 13, 2),
        (&[DROP_ALL], 0, 15),
    ] {
        let mut cases = cases(rules, &packets);
        let arp = [&[0xff; 12][..], &[0x08, 0x06], &[0; 28]].concat();
        cases.push(Case {
            frame: arp,
            packet: None,
            first_match: None,
        });
        let counters = check("default", Action::Drop, rules, &cases)
            .instance()
            .counters(0);
        let engines = counters.iter().map(|c| c.value).sum::<u64>() / (by_default + by_rule);
        let counters: Vec<_> = counters
            .iter()
            .filter(|c| c.drops)
            .map(|c| (c.name, c.value / engines))
            .collect();
        assert_eq!(
            counters,
            [
                ("rule", by_rule),
                ("default", by_default),
                ("unreadable", 0)
            ]
        );
    }
}

#[test]
fn a_later_fragment_follows_its_first() {
    let mut rng = Rng::with_seed(1);
    let any_port = Endpoint {
        net: None,
        ports: Some(Ports {
            first: 0,
            last: 65535,
        }),
    };
    for ipv6 in [false, true] {
        let [listed, other] = [53, 54].map(|port| packet(ipv6, UDP, Header::Ports(1000, port)));
        let rules = [
            generate::exact_for(&mut rng, &listed).unwrap(),
            Rule {
                to: any_port,
                ..DROP_ALL
            },
            Rule {
                action: Action::Allow,
                protocol: Protocol::Number(UDP),
                ..DROP_ALL
            },
        ];
        let orphan = packet(ipv6, UDP, Header::Unknown);
        let fragment = |seen_as, sent: Packet, id, offset, more| {
            Case::new(&rules, seen_as, sent.frame_of(0, Some((id, offset, more))))
        };
        let cases = [
            fragment(listed, listed, 1, 0, true),
            fragment(other, other, 2, 0, true),
            fragment(listed, orphan, 1, 24, false),
            fragment(other, orphan, 2, 24, false),
            fragment(orphan, listed, 3, 24, false),
        ];
        assert_eq!(first_matches(&cases), [0, 1, 0, 1, 2].map(Some));
        check("fragments", Action::Allow, &rules, &cases);
    }
}

#[test]
fn the_first_rule_wins_whichever_structures_hold_the_others() {
    let mut rng = Rng::with_seed(2);
    for ipv6 in [false, true] {
        let packet = packet(ipv6, TCP, Header::Ports(1, 2));
        let exact = generate::exact_for(&mut rng, &packet).unwrap();
        let around = |host, length| Endpoint {
            net: IpNet::new(host, length).ok().map(|net| net.trunc()),
            ports: None,
        };
        let mut rules = vec![
            exact,
            exact,
            Rule {
                from: around(packet.source, 0),
                ..DROP_ALL
            },
            Rule {
                from: around(packet.source, 24),
                ..DROP_ALL
            },
            Rule {
                to: around(packet.destination, 31),
                ..DROP_ALL
            },
            Rule {
                protocol: Protocol::Any,
                ..exact
            },
            DROP_ALL,
        ];
        for _ in 0..rules.len() {
            rules.iter_mut().for_each(|rule| rule.action = Action::Drop);
            rules[0].action = Action::Allow;
            let cases = cases(&rules, &[packet]);
            assert_eq!(first_matches(&cases), [Some(0)]);
            check("order", Action::Drop, &rules, &cases);
            rules.rotate_left(1);
        }
    }
}

#[test]
fn every_prefix_length_ends_where_it_should() {
    let mut rng = Rng::with_seed(3);
    let mut rules = Vec::new();
    for host in ["170.85.170.85", "aaaa:5555:aaaa:5555:aaaa:5555:aaaa:5555"] {
        let host = IpNet::from(host.parse::<std::net::IpAddr>().unwrap());
        let nets = std::iter::successors(Some(host), IpNet::supernet);
        rules.extend(nets.map(|net| Rule {
            from: Endpoint {
                net: Some(net),
                ports: None,
            },
            ..DROP_ALL
        }));
    }
    let packets = generate::packets(&mut rng, &rules, 5000);
    let firewall = check("lengths", Action::Allow, &rules, &cases(&rules, &packets));
    assert_eq!(firewall.hits().count(), 33 + 129);
    check(
        "lengths",
        Action::Allow,
        &lengthened(&rules),
        &cases(&rules, &packets),
    );
}

/// With so many copies of the first prefix behind them that the lists end at lines.
fn lengthened(rules: &[Rule]) -> Vec<Rule> {
    let is_listed = |it: &&Rule| {
        **it == Rule {
            from: Endpoint {
                ports: None,
                ..it.from
            },
            action: it.action,
            ..DROP_ALL
        }
    };
    let first = rules
        .iter()
        .filter(|it| it.from.net.is_some())
        .find(is_listed);
    [rules, &vec![*first.expect("a source prefix"); 1_100_000]].concat()
}

#[test]
fn lists_that_end_at_lines_agree_with_the_model() {
    let mut rng = Rng::with_seed(5);
    let shapes: [(_, generate::Shape); 4] = [
        ("block list", generate::block_list),
        ("covered lists", generate::covered_lists),
        ("nested lists", generate::nested_lists),
        ("anything", generate::anything),
    ];
    for (name, shape) in shapes {
        let rules = generate::rules(&mut rng, shape, 1500, 40);
        let packets = generate::packets(&mut rng, &rules, sized(8000));
        let mut cases = cases(&rules, &packets);
        // These count beside the lines.
        cases.extend(packets.iter().take(200).map(|&packet| {
            let (frame, mpls) = (packet.frame(0), [0x88, 0x47, 0, 1, 1, 64]);
            Case::new(&rules, packet, [&frame[..12], &mpls, &frame[14..]].concat())
        }));
        let firewall = check(name, Action::Drop, &lengthened(&rules), &cases);
        let instance = firewall.instance();
        assert!(
            instance.array("fw_lines").count() > 1,
            "{name} has no lines"
        );
        firewall.clear_hits_in(instance);
        assert_eq!(firewall.hits().count(), 0, "{name}");
    }
}

#[test]
fn small_rule_sets_of_every_shape_agree_with_the_model() {
    let mut rng = Rng::with_seed(4);
    let others: [(_, generate::Shape); 4] = [
        ("exact", generate::exact),
        ("block list", generate::block_list),
        ("nested lists", generate::nested_lists),
        ("anything", generate::anything),
    ];
    for (name, shape) in others.into_iter().chain(generate::RANGE_SHAPES) {
        for (count, default) in [(rng.usize(1..12), Action::Drop), (300, Action::Allow)] {
            let rules = generate::rules(&mut rng, shape, count, 40);
            let packets = generate::packets(&mut rng, &rules, sized(4000));
            check(name, default, &rules, &cases(&rules, &packets));
        }
    }
}

#[test]
fn exact_rules_among_those_that_overlap_them_agree_with_the_model() {
    for seed in 0..4 {
        let mut rng = Rng::with_seed(seed);
        let mut rules = generate::rules(&mut rng, generate::anything, sized(3000), 40);
        let packets = generate::packets(&mut rng, &rules, sized(6000));
        let exact = packets
            .iter()
            .step_by(3)
            .filter_map(|p| generate::exact_for(&mut rng, p));
        rules.extend(exact);
        rng.shuffle(&mut rules);
        check("mixed", Action::Drop, &rules, &cases(&rules, &packets));
    }
}

/// The verdict cache fills, evicts, gives up under new flows, and takes up again.
#[test]
fn flows_that_differ_in_one_field_keep_their_verdicts_as_they_come_again() {
    let rules = [
        "allow udp from 192.0.2.1 to port 1-2",
        "drop tcp from port 2-3",
        "192.0.2.4/31",
        "drop udp to 192.0.2.2/31",
        "drop icmp from 192.0.2.0/30",
        "allow from port 30000-40000",
    ];
    let rules = rules.map(|it| it.parse::<Rule>().unwrap());
    let mut rng = Rng::with_seed(7);
    let mut flow = |ports: u16| {
        let header = Header::Ports(rng.u16(..ports), rng.u16(..4));
        let (protocol, header) =
            [(TCP, header), (UDP, header), (ICMPV4, Header::Icmp(0))][rng.usize(..3)];
        let [source, destination] = [(); 2].map(|()| [192, 0, 2, rng.u8(..6)].into());
        Packet {
            source,
            destination,
            protocol,
            header,
        }
    };
    let cycle = twinpath_datapath::layout::FW_CACHE_CYCLE as usize;
    let phases = [(4, 5000), (500, 50_000), (u16::MAX, cycle), (4, 20_000)];
    let ports = phases.map(|(ports, count)| std::iter::repeat_n(ports, sized(count)));
    let packets = Vec::from_iter(ports.into_iter().flatten().map(&mut flow));
    check("cache", Action::Drop, &rules, &cases(&rules, &packets));
}
