//! Wrapping, unwrapping and relaying.

use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;

use etherparse::{IpDscp, TcpOptionElement, TcpOptions};
use twinpath_datapath::{Engine, Offline};
use twinpath_upf::plane::Settings;
use twinpath_upf::rules::{Indices, Interface, Rules, Subscriber};

use crate::build::*;
use crate::rig::{Fate::*, *};

#[test]
fn either_family_travels_over_either_transport_with_or_without_a_container() {
    both(|rig| {
        for (gnb, qfi) in [GNB, GNB_V6]
            .into_iter()
            .flat_map(|g| [(g, Some(QFI)), (g, None)])
        {
            let mut rules = session();
            rules.fars[DOWNLINK].tunnel = Some(tunnel(gnb, GNB_TEID));
            rules.qers[0].qfi = qfi;
            rig.install(&rules);
            for (ue, server) in [(UE, SERVER), (UE_V6, SERVER_V6)] {
                for length in [52, 101, 1400] {
                    let packet = numbered(ue, server, length, 1);
                    let pdu = Gtpu::pdu(TEID, qfi.map(uplink_container).as_slice(), &packet);
                    assert_eq!(rig.send(&pdu.from(gnb)), Plain(packet));

                    let packet = numbered(server, ue, length, 2);
                    let pdu = Gtpu::pdu(GNB_TEID, qfi.map(downlink_container).as_slice(), &packet);
                    assert_eq!(rig.down(&packet), Tunnel(Tunnelled::to(gnb, pdu)));
                }
            }
        }
    });
}

#[test]
fn optional_fields_and_chains_of_extensions_are_looked_through() {
    let long_container = (0x85, vec![0x1f, QFI, 1, 2, 3, 4, 5, 6, 7, 8]);
    let (port, pdcp, unknown) = ((0x40, vec![8, 104]), (0xc0, vec![0, 7]), (0x21, vec![0; 6]));
    let chains = [
        vec![long_container.clone()],
        vec![port.clone(), uplink_container(QFI), pdcp],
        vec![unknown, (0x03, vec![1; 6]), long_container],
        [vec![port; 7], vec![uplink_container(QFI)]].concat(),
    ];
    both(|rig| {
        let (mut rules, packet) = (session(), data(UE, SERVER));
        rig.install(&rules);
        let mut numbered = Gtpu::pdu(TEID, &[], &packet);
        numbered.sequence = Some(77);
        let mut bytes = numbered.bytes();
        // Without the E flag, the next type means nothing.
        bytes[11] = 0x85;
        for flags in [0x31, 0x32, 0x33] {
            bytes[0] = flags;
            assert_eq!(rig.send(&datagram(GNB, &bytes)), Plain(packet.clone()));
        }
        rules.pdrs[UPLINK].qfis = 1 << QFI;
        rig.install(&rules);
        for chain in &chains {
            assert_eq!(
                rig.send(&Gtpu::pdu(TEID, chain, &packet).from(GNB)),
                Plain(packet.clone())
            );
        }
    });
}

#[test]
fn tags_options_and_padding_are_left_behind() {
    both(|rig| {
        rig.install(&session());
        let tagged =
            |frame: &[u8]| [&frame[..12], &[0x81, 0, 0, 5], &frame[12..], &[0; 9]].concat();
        let packet = data(UE, SERVER);
        assert_eq!(rig.send(&tagged(&uplink(&packet))), Plain(packet.clone()));
        assert_eq!(
            rig.up(&[&packet[..], &[1, 2, 3]].concat()),
            Plain(packet.clone())
        );
        let with_options = |packet: &[u8]| {
            edit(packet, |ip| {
                (ip.options, ip.total_len) = ([1; 8].into(), ip.total_len + 8)
            })
        };
        let packet = with_options(&packet);
        assert_eq!(
            rig.down(&with_options(&uplink(&packet)[14..])),
            Plain(packet)
        );
        let packet = data(SERVER, UE);
        assert_eq!(
            rig.send(&tagged(&frame(&packet))),
            Tunnel(downlink(&packet))
        );
    });
}

#[test]
fn the_container_carries_rqi_and_ppi() {
    both(|rig| {
        let (mut rules, packet) = (session(), data(SERVER, UE));
        for (ppi, content) in [
            (None, vec![0, 0x49]),
            (Some(5), vec![0, 0xc9, 0xa0, 0, 0, 0]),
        ] {
            (rules.qers[0].rqi, rules.qers[0].ppi) = (true, ppi);
            rig.install(&rules);
            let pdu = Gtpu::pdu(GNB_TEID, &[(0x85, content)], &packet);
            assert_eq!(rig.down(&packet), Tunnel(Tunnelled::to(GNB, pdu)));
        }
    });
}

#[test]
fn dscp_goes_into_the_outermost_header_and_spares_ecn() {
    both(|rig| {
        let mut rules = session();
        rules.fars.iter_mut().for_each(|far| far.dscp = Some(46));
        for gnb in [GNB, GNB_V6] {
            rules.fars[DOWNLINK].tunnel = Some(tunnel(gnb, GNB_TEID));
            rig.install(&rules);
            let packet = data(SERVER, UE);
            let expected = Tunnelled::to(gnb, downlink(&packet).gtpu);
            assert_eq!(
                rig.down(&packet),
                Tunnel(Tunnelled {
                    tos: 46 << 2,
                    ..expected
                })
            );
        }
        let packet = edit(&data(UE, SERVER), |ip| ip.ecn = 1.try_into().unwrap());
        let marked = edit(&packet, |ip| ip.dscp = IpDscp::try_new(46).unwrap());
        assert_eq!(rig.up(&packet), Plain(marked));
        let [mut packet, mut marked] = [0; 2].map(|_| data(UE_V6, SERVER_V6));
        packet[..4].copy_from_slice(&[0x61, 0x1a, 0xbc, 0xde]);
        marked[..4].copy_from_slice(&[0x6b, 0x9a, 0xbc, 0xde]);
        assert_eq!(rig.up(&packet), Plain(marked));
    });
}

/// Tunnel to tunnel both ways, with no address and no QER, as an SGW-U has it.
pub fn relay(peer: IpAddr) -> Rules {
    let mut rules = session();
    rules.subscriber = Subscriber::default();
    rules.fars[UPLINK].tunnel = Some(tunnel(peer, 0x3003));
    rules.pdrs[DOWNLINK].teid = Some(TEID + 1);
    for pdr in &mut rules.pdrs {
        (pdr.ipv4, pdr.ipv6, pdr.qers) = (false, false, Indices::default());
    }
    rules
}

#[test]
fn a_relay_keeps_the_header_whatever_the_payload_and_the_transports() {
    both(|rig| {
        for (from, to) in [
            (GNB, OTHER_GNB),
            (GNB, GNB_V6),
            (GNB_V6, GNB),
            (GNB_V6, GNB_V6),
        ] {
            rig.install(&relay(to));
            let chain = [uplink_container(3), (0xc0, vec![0x12, 0x34])];
            for (chain, payload) in [
                (&chain[..], &data(UE, SERVER)[..]),
                (&[], b"not IP"),
                (&chain, b""),
            ] {
                let mut pdu = Gtpu::pdu(TEID, chain, payload);
                pdu.sequence = Some(500);
                let relayed = Gtpu {
                    teid: 0x3003,
                    ..pdu.clone()
                };
                assert_eq!(
                    rig.send(&pdu.from(from)),
                    Tunnel(Tunnelled::to(to, relayed))
                );
            }
        }
    });
}

#[test]
fn indirect_forwarding_keeps_the_pdcp_number_as_the_container_comes_and_goes() {
    both(|rig| {
        // The packets are the subscriber's downlink, so their source is not checked.
        let (mut rules, packet) = (session(), data(SERVER, UE));
        (rules.pdrs[UPLINK].ipv4, rules.pdrs[UPLINK].ipv6) = (false, false);
        rules.fars[UPLINK].destination = Interface::Access;
        rules.fars[UPLINK].tunnel = Some(tunnel(OTHER_GNB, 7));
        let mut check = |rules: &Rules, came: &[Extension], left: &[Extension]| {
            rig.install(rules);
            let expected = Tunnelled::to(OTHER_GNB, Gtpu::pdu(7, left, &packet));
            assert_eq!(
                rig.send(&Gtpu::pdu(TEID, came, &packet).from(GNB)),
                Tunnel(expected)
            );
        };
        for pdcp in [
            (0xc0, vec![0x12, 0x34]),
            (0x82, vec![3, 0x12, 0x34, 0, 0, 0]),
        ] {
            let mut rules = rules.clone();
            let (alone, other_flow) = ([pdcp.clone()], [pdcp.clone(), downlink_container(3)]);
            check(&rules, &other_flow, &other_flow);
            check(&rules, &alone, &[downlink_container(QFI), pdcp]);
            (rules.pdrs[UPLINK].remove_container, rules.qers[0].qfi) = (true, None);
            check(&rules, &other_flow, &alone);
            check(&rules, &other_flow[1..], &[]);
        }
    });
}

#[test]
fn n9_marks_the_uplink_and_checks_the_address_both_ways() {
    both(|rig| {
        let (mut rules, anchor) = (session(), ip("192.0.2.20"));
        rules.fars[UPLINK].tunnel = Some(tunnel(anchor, 7));
        rules.pdrs[DOWNLINK].teid = Some(TEID + 1);
        rig.install(&rules);
        let packet = data(UE, SERVER);
        let expected = Tunnelled::to(anchor, Gtpu::pdu(7, &[uplink_container(QFI)], &packet));
        assert_eq!(
            rig.send(&Gtpu::pdu(TEID, &[], &packet).from(GNB)),
            Tunnel(expected)
        );
        assert_eq!(
            rig.up(&data(ip("198.18.0.2"), SERVER)),
            Dropped("forged_source")
        );

        let from_anchor = |packet: &[u8]| Gtpu::pdu(TEID + 1, &[], packet).from(anchor);
        let packet = data(SERVER, UE);
        assert_eq!(rig.send(&from_anchor(&packet)), Tunnel(downlink(&packet)));
        assert_eq!(
            rig.send(&from_anchor(&data(SERVER, SERVER))),
            Dropped("no_rule")
        );
    });
}

#[test]
fn a_full_size_packet_is_fragmented_by_a_socket_over_ipv6_and_reassembled_by_one() {
    both(|rig| {
        let mut rules = session();
        rules.fars[DOWNLINK].tunnel = Some(tunnel(GNB_V6, GNB_TEID));
        rig.install(&rules);
        let wrapped = |packet: &[u8]| Tunnel(Tunnelled::to(GNB_V6, downlink(packet).gtpu));
        let [fits, too_big] = [1436, 1437].map(|length| numbered(SERVER, UE, length, 0));
        assert_eq!(rig.down(&fits), wrapped(&fits));
        assert_eq!(rig.down(&too_big), Punted);
        assert_eq!(rig.poll(), [wrapped(&too_big)]);

        let packet = numbered(UE, SERVER, 1500, 0);
        for fragment in fragments(&uplink(&packet)[14..], 1) {
            assert_eq!(rig.down(&fragment), Untouched);
        }
        assert_eq!(
            rig.receive((GNB, 2152), &uplink(&packet)[42..]),
            [Plain(packet)]
        );
    });
}

#[test]
fn the_mss_is_clamped_both_ways_and_never_raised() {
    let syn = |src, dst, nops, mss| {
        let mut options = vec![TcpOptionElement::Noop; nops];
        options.extend([TcpOptionElement::SelectiveAcknowledgementPermitted]);
        options.extend([TcpOptionElement::MaximumSegmentSize(mss)]);
        let options = TcpOptions::try_from_elements(&options).unwrap();
        crate::build::syn(src, dst, options.as_slice())
    };
    with(
        &Settings {
            clamp_mtu: Some(1400),
            ..settings()
        },
        |rig| {
            rig.install(&session());
            for (ue, server, most) in [(UE, SERVER, 1360), (UE_V6, SERVER_V6, 1340)] {
                for (nops, mss) in [(0, 1460), (1, 8960), (33, 1361), (2, 536)] {
                    let clamped = syn(ue, server, nops, mss.min(most));
                    assert_eq!(rig.up(&syn(ue, server, nops, mss)), Plain(clamped));
                    let clamped = syn(server, ue, nops, mss.min(most));
                    assert_eq!(
                        rig.down(&syn(server, ue, nops, mss)),
                        Tunnel(downlink(&clamped))
                    );
                }
            }
        },
    );
}

#[test]
fn a_checksum_that_was_left_to_a_nic_is_done_before_wrapping() {
    both(|rig| {
        rig.port.veth = true;
        rig.install(&session());
        let packet = data(SERVER, UE);
        let pairs = packet[12..20]
            .chunks(2)
            .map(|p| u32::from(p[0]) * 256 + u32::from(p[1]));
        let pseudo = (pairs.sum::<u32>() + 17 + packet.len() as u32 - 20) % 0xffff;
        let mut partial = packet.clone();
        partial[26..28].copy_from_slice(&(pseudo as u16).to_be_bytes());
        assert_eq!(rig.down(&partial), Tunnel(downlink(&packet)));
    });
}

#[test]
fn large_tables_have_hints_that_follow_the_meters() {
    twinpath_lab::require_root!();
    let settings = Settings {
        max_sessions: 200_000,
        ..settings()
    };
    let (mut rig, packet) = (
        Rig::new(&[Engine::Kernel], &settings, true),
        data(UE, SERVER),
    );
    let mut rules = session();
    rules.qers[0].uplink_kbps = 1000;
    rig.install(&rules);
    let hints = rig.plane.instance().array("upf_hints").clone();
    let hints = || hints.words().iter().map(|it| it.load(Relaxed));
    assert!(hints().all(|it| it == 0));
    assert_eq!(rig.up(&packet), Plain(packet.clone()));
    let at = hints().position(|it| it != 0).unwrap();
    let right = hints().nth(at);

    // One beyond both arrays.
    rig.plane.instance().array("upf_hints").words()[at].store(u64::MAX, Relaxed);
    assert_eq!(rig.up(&packet), Plain(packet));
    assert_eq!(hints().nth(at), right);
}

#[test]
fn each_program_takes_less_than_half_of_the_verifiers_budget() {
    twinpath_lab::require_root!();
    let mut settings = Settings {
        clamp_mtu: Some(1400),
        max_sessions: 200_000,
        ..settings()
    };
    settings.n3 = (1..=8)
        .map(|host| IpAddr::from([192, 0, 2, host]))
        .collect();
    settings.n4 = settings.n3.clone();
    settings.networks.push(twinpath_upf::plane::Network {
        pools: Vec::new(),
        gateways: vec![SERVER],
    });
    let mut rig = Rig::new(&[Engine::Kernel], &settings, true);
    (rig.port.veth, rig.port.generic) = (true, true);
    rig.followers = vec![rig.plane.instance().clone()];
    for program in rig.chain(Engine::Kernel).programs() {
        let instructions = program.verified_instructions().unwrap();
        println!("{instructions} instructions");
        assert!(instructions < 500_000, "{instructions} instructions");
    }
}

#[test]
fn the_longest_chain_runs_with_upf_at_its_end() {
    for &engine in engines() {
        let mut rig = Rig::new(&[engine], &settings(), true);
        rig.install(&session());
        // The configuration allows eight functions.
        let mut functions = vec![twinpath_basic::router(&rig.dataplane).unwrap(); 7];
        functions.push(rig.plane.instance().clone());
        rig.chains = vec![Offline::new(&rig.dataplane, engine, &functions).unwrap()];
        // A fragment takes the general path, and so the deepest calls.
        let [first, _] = fragments(&data(UE, SERVER), 1);
        assert_eq!(rig.up(&first), Plain(first));
        assert_eq!(
            rig.down(&data(SERVER, UE)),
            Tunnel(downlink(&data(SERVER, UE)))
        );
    }
}

#[test]
fn without_a_qer_the_downlink_has_the_qfi_of_the_uplink_pdr() {
    both(|rig| {
        let mut rules = session();
        rules.qers = Box::default();
        rules
            .pdrs
            .iter_mut()
            .for_each(|pdr| pdr.qers = Default::default());
        let packet = data(SERVER, UE);
        rig.install(&rules);
        let bare = Tunnelled::to(GNB, Gtpu::pdu(GNB_TEID, &[], &packet));
        assert_eq!(rig.down(&packet), Tunnel(bare));
        rules.pdrs[UPLINK].qfis = 1 << QFI;
        rig.install(&rules);
        assert_eq!(rig.down(&packet), Tunnel(downlink(&packet)));
    });
}
