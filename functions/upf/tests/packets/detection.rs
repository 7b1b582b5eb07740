//! Which PDR a packet meets.

use std::net::IpAddr;

use twinpath_testkit::packet::Ip;
use twinpath_upf::rules::{
    Action, Endpoint, Far, Filter, Indices, Interface, MAX_FILTERS, MAX_PDRS, Pdr, Ports, Rules,
    Tos,
};

use crate::build::*;
use crate::rig::{Fate::*, *};

/// Puts a copy of the last PDR of a direction before all others, with a FAR that drops.
fn add_dropping(rules: &mut Rules, source: Interface, change: impl FnOnce(&mut Pdr)) {
    let mut pdr = rules
        .pdrs
        .iter()
        .rfind(|pdr| pdr.source == source)
        .unwrap()
        .clone();
    let far = Far {
        action: Action::Drop,
        ..*rules.far(&pdr)
    };
    rules.fars = [&rules.fars[..2], &[far]].concat().into();
    (pdr.id, pdr.far) = (rules.pdrs.len() as u16 + 1, 2);
    change(&mut pdr);
    rules.pdrs = [&[pdr], &rules.pdrs[..]].concat().into();
}

fn end(prefix: &str, ports: Option<(u16, u16)>) -> Endpoint {
    Endpoint {
        prefix: (prefix != "any").then(|| prefix.parse().unwrap()),
        ports: ports.map(|(first, last)| Ports { first, last }),
    }
}

fn to(prefix: &str, ports: Option<(u16, u16)>) -> Filter {
    Filter {
        destination: end(prefix, ports),
        ..Filter::default()
    }
}

fn raw(src: IpAddr, dst: IpAddr, protocol: u8, payload: &[u8]) -> Vec<u8> {
    Ip::new(src, dst, protocol, payload.into()).packet()
}

fn ping(src: IpAddr, dst: IpAddr) -> Vec<u8> {
    raw(src, dst, 1, &[8, 0, 0xf7, 0xff, 0, 0, 0, 0])
}

#[test]
fn each_condition_of_a_filter_tells_packets_apart() {
    let port = |port| udp((UE, 4000), (SERVER, port), b"x");
    let from_port = |port| udp((UE, port), (SERVER, 80), b"x");
    let host = |host: &str| data(if host.contains(':') { UE_V6 } else { UE }, ip(host));
    let class = |first: [u8; 4]| [&first[..], &data(UE_V6, SERVER_V6)[4..]].concat();
    let dscp = |dscp: u8| edit(&port(80), |ip| ip.dscp = dscp.try_into().unwrap());
    let esp = |spi: u32| raw(UE, SERVER, 50, &[spi.to_be_bytes(), [0; 4]].concat());
    let any = Filter::default();
    let cases = [
        (
            to("any", Some((80, 90))),
            vec![port(80), port(90)],
            vec![port(79), port(91)],
        ),
        (
            to("any", Some((0, 65535))),
            vec![port(0)],
            vec![ping(UE, SERVER), esp(1)],
        ),
        (
            Filter {
                source: end("198.18.0.1/32", Some((7, 7))),
                ..any
            },
            vec![from_port(7)],
            vec![from_port(8), port(7)],
        ),
        (
            Filter {
                protocol: Some(1),
                ..any
            },
            vec![ping(UE, SERVER)],
            vec![port(80)],
        ),
        (
            to("203.0.112.0/23", None),
            vec![host("203.0.112.0"), host("203.0.113.255")],
            vec![host("203.0.114.0"), host("cb00:7000::1")],
        ),
        (
            to("0.0.0.0/0", None),
            vec![port(80)],
            vec![host("2001:db8::1")],
        ),
        (
            to("2001:db8:0:2::/64", None),
            vec![host("2001:db8:0:2:8000::")],
            vec![host("2001:db8:0:3::")],
        ),
        (
            to("2001:db8::4/127", None),
            vec![host("2001:db8::5")],
            vec![host("2001:db8::6"), host("2001:db9::5")],
        ),
        (
            to("2001:db8::4/128", None),
            vec![host("2001:db8::4")],
            vec![host("2001:db8::5")],
        ),
        (
            Filter {
                tos: Some(Tos {
                    value: 0xb8,
                    mask: 0xfc,
                }),
                ..any
            },
            vec![dscp(46), class([0x6b, 0x90, 0, 0])],
            vec![dscp(47), class([0x6a, 0x80, 0, 0])],
        ),
        (
            Filter {
                flow_label: Some(0x12345),
                ..any
            },
            vec![class([0x6f, 0xf1, 0x23, 0x45])],
            vec![class([0x60, 0x01, 0x23, 0x44]), port(80)],
        ),
        (
            Filter {
                spi: Some(77),
                ..any
            },
            vec![esp(77)],
            vec![esp(78), udp((UE, 0), (SERVER, 77), b"")],
        ),
    ];
    both(|rig| {
        for (filter, matching, others) in &cases {
            let mut rules = session();
            add_dropping(&mut rules, Interface::Access, |pdr| {
                pdr.filters = Some([*filter].into())
            });
            rig.install(&rules);
            for packet in matching {
                assert_eq!(rig.up(packet), Dropped("far_drop"), "{filter:?}");
            }
            for packet in others {
                assert_eq!(rig.up(packet), Plain(packet.clone()), "{filter:?}");
            }
        }
    });
}

#[test]
fn the_first_of_the_most_pdrs_and_filters_wins() {
    both(|rig| {
        let each = MAX_FILTERS / MAX_PDRS;
        let mut rules = session();
        rules.pdrs = [rules.pdrs[DOWNLINK].clone()].into();
        // PDR n takes the ports below 4n + 4, and sends into tunnel n.
        let far = |teid| Far {
            tunnel: Some(tunnel(GNB, teid)),
            ..rules.fars[DOWNLINK]
        };
        let fars = (0..MAX_PDRS as u32).map(far).collect();
        let pdrs = (0..MAX_PDRS).map(|n| {
            let ports = (n * each..(n + 1) * each).map(|last| to("any", Some((0, last as u16))));
            Pdr {
                far: n as u8,
                filters: Some(ports.collect()),
                ..rules.pdrs[0].clone()
            }
        });
        rig.install(&Rules {
            pdrs: pdrs.collect(),
            fars,
            ..rules.clone()
        });
        for port in [0, 3, 4, 130, 255] {
            let packet = udp((SERVER, 1), (UE, port), b"x");
            let mut expected = downlink(&packet);
            expected.gtpu.teid = u32::from(port) / each as u32;
            assert_eq!(rig.down(&packet), Tunnel(expected));
        }
        assert_eq!(
            rig.down(&udp((SERVER, 1), (UE, 256), b"x")),
            Dropped("no_rule")
        );
    });
}

#[test]
fn a_qfi_chooses_among_the_pdrs_of_a_tunnel_and_a_miss_is_not_answered() {
    both(|rig| {
        let (mut rules, packet) = (session(), data(UE, SERVER));
        rules.pdrs[UPLINK].qfis = 1 << QFI;
        add_dropping(&mut rules, Interface::Access, |pdr| {
            pdr.qfis = (1 << 2) | (1 << 63)
        });
        add_dropping(&mut rules, Interface::Access, |pdr| {
            pdr.filters = Some([].into())
        });
        rig.install(&rules);
        let mut send = |qfi: Option<u8>| {
            rig.send(&Gtpu::pdu(TEID, qfi.map(uplink_container).as_slice(), &packet).from(GNB))
        };
        assert_eq!(send(Some(QFI)), Plain(packet.clone()));
        assert_eq!(
            [send(Some(2)), send(Some(63))],
            [Dropped("far_drop"), Dropped("far_drop")]
        );
        assert_eq!(
            [send(Some(3)), send(None)],
            [Dropped("no_rule"), Dropped("no_rule")]
        );
        assert_eq!(rig.poll(), []);
    });
}

#[test]
fn later_fragments_follow_their_first_both_ways() {
    both(|rig| {
        let mut rules = session();
        for source in [Interface::Access, Interface::Core] {
            add_dropping(&mut rules, source, |pdr| {
                pdr.filters = Some([to("any", Some((53, 53)))].into())
            });
        }
        rig.install(&rules);
        for port in [53, 54] {
            let fate = |passed| {
                if port == 53 {
                    Dropped("far_drop")
                } else {
                    passed
                }
            };
            for part in fragments(&udp((UE, 1), (SERVER, port), &[0; 64]), port) {
                assert_eq!(rig.up(&part), fate(Plain(part.clone())));
            }
            for part in fragments(&udp((SERVER, 1), (UE, port), &[0; 64]), port) {
                assert_eq!(rig.down(&part), fate(Tunnel(downlink(&part))));
            }
        }
        // A neighbour cannot change how they are classed by forging a first fragment.
        rig.install_as(
            twinpath_upf::n4::Seid(2),
            &session_of(&[ip("198.18.0.2")], 2),
        );
        let [forged, _] = fragments(&udp((UE, 1), (SERVER, 53), &[0; 64]), 54);
        assert_eq!(
            rig.send(&Gtpu::pdu(2, &[], &forged).from(GNB)),
            Dropped("forged_source")
        );
        let [_, later] = fragments(&udp((UE, 1), (SERVER, 54), &[0; 64]), 54);
        assert_eq!(rig.up(&later), Plain(later));
    });
}

#[test]
fn a_subscriber_has_a_whole_prefix_and_a_pool_without_it_drops() {
    both(|rig| {
        rig.install(&session());
        let packet = data(SERVER_V6, ip("2001:db8:0:100:1:2:3:4"));
        assert_eq!(rig.down(&packet), Tunnel(downlink(&packet)));
        assert_eq!(
            rig.down(&data(SERVER_V6, ip("2001:db8:0:101::7"))),
            Dropped("no_session")
        );
        assert_eq!(
            rig.down(&data(SERVER, ip("198.18.0.2"))),
            Dropped("no_session")
        );
        assert_eq!(rig.down(&data(SERVER, ip("198.19.0.1"))), Untouched);
        assert_eq!(
            rig.send(&[&OUR_MAC[..], &OUR_MAC, &[8, 6], &[0; 28]].concat()),
            Untouched
        );
    });
}

#[test]
fn open5gs_gets_the_router_solicitation_and_its_advertisement_gets_the_default_flow() {
    both(|rig| {
        let mut rules = session();
        (rules.pdrs[UPLINK].ipv4, rules.pdrs[UPLINK].ipv6) = (false, false);
        let to_smf = Far {
            destination: Interface::ControlPlane,
            tunnel: Some(tunnel(SMF, 5)),
            ..rules.fars[UPLINK]
        };
        let solicitations = Pdr {
            filters: Some(
                [Filter {
                    protocol: Some(58),
                    ..to("ff02::2/128", None)
                }]
                .into(),
            ),
            far: 2,
            qers: Indices::default(),
            ..rules.pdrs[UPLINK].clone()
        };
        let advertisements = Pdr {
            source: Interface::ControlPlane,
            teid: Some(TEID + 1),
            filters: None,
            far: DOWNLINK as u8,
            ..solicitations.clone()
        };
        rules.fars = [&rules.fars[..], &[to_smf]].concat().into();
        rules.pdrs = [&[advertisements, solicitations], &rules.pdrs[..]]
            .concat()
            .into();
        rig.install(&rules);

        let solicitation = |from| raw(ip(from), ip("ff02::2"), 58, &[133, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!(rig.up(&solicitation("fe80::7")), Punted);
        let expected = Tunnelled::to(SMF, Gtpu::pdu(5, &[], &solicitation("fe80::7")));
        assert_eq!(rig.poll(), [Tunnel(expected)]);
        assert_eq!(rig.up(&solicitation("fe80::8")), Dropped("forged_source"));
        for packet in [data(UE_V6, SERVER_V6), data(UE, SERVER)] {
            assert_eq!(rig.up(&packet), Plain(packet));
        }

        let advertisement = raw(ip("fe80::1"), ip("fe80::7"), 58, &[134; 16]);
        let pdu = Gtpu::pdu(TEID + 1, &[], &advertisement);
        assert_eq!(rig.send(&pdu.from(SMF)), Tunnel(downlink(&advertisement)));
        assert_eq!(
            rig.receive((SMF, 2152), &pdu.bytes()),
            [Tunnel(downlink(&advertisement))]
        );
    });
}
