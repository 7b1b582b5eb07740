//! Where subscribers' packets may go, and by which routes.

use std::net::IpAddr;

use twinpath_datapath::Verdict;
use twinpath_datapath::egress::{self, Hop, Neighbours, Target};
use twinpath_firewall::tables as firewall;
use twinpath_rules::rule;
use twinpath_upf::n4::Seid;
use twinpath_upf::plane::{Network, PortRole, Settings};
use twinpath_upf::rules::{Action, Rules};

use crate::build::*;
use crate::rig::{Fate::*, *};

const HOST: IpAddr = v4(203, 0, 113, 1);
const EDGE: IpAddr = v4(198, 18, 255, 254);
const ROUTER: IpAddr = v4(203, 0, 113, 254);
const GATEWAY: IpAddr = v4(203, 0, 113, 253);

fn mac_of(address: IpAddr) -> [u8; 6] {
    let IpAddr::V4(address) = address else {
        unreachable!("the neighbours have IPv4")
    };
    [2, 0, 0, 0, 1, address.octets()[3]]
}

/// Port 0 leads to the base station, and port 1 to everything else.
fn add_routes(rig: &mut Rig) -> Neighbours {
    let neighbours = Neighbours::new(&rig.dataplane).unwrap();
    for (ifindex, address) in [(10, GNB), (11, ROUTER), (11, GATEWAY)] {
        neighbours.set(ifindex, address, Some(mac_of(address)));
    }
    let port = egress::EgressPort {
        device: egress::Device {
            mac: OUR_MAC,
            ..Default::default()
        },
        takes_xdp_frames: true,
        ..Default::default()
    };
    let via = |port: u16, gateway| {
        let ifindex = 10 + u32::from(port);
        Target::Via(vec![Hop {
            ifindex,
            port: Some(port),
            gateway,
            mtu: 1500,
            weight: 1,
        }])
    };
    let routes = [
        ("0.0.0.0/0".parse().unwrap(), via(1, Some(ROUTER))),
        ("192.0.2.0/24".parse().unwrap(), via(0, None)),
        (GATEWAY.into(), via(1, None)),
        (HOST.into(), Target::Local),
        (EDGE.into(), Target::Local),
    ];
    rig.egress = egress::instance(
        &rig.dataplane,
        &neighbours,
        &[port; 3],
        &Default::default(),
        routes,
    )
    .unwrap();
    neighbours
}

fn run(rig: &mut Rig, frame: Vec<u8>) -> (Verdict, Vec<u8>) {
    rig.run(&[frame]).remove(0)
}

fn routed(next_hop: IpAddr, packet: &[u8]) -> (Verdict, Vec<u8>) {
    let packet = edit(packet, |ip| ip.time_to_live -= 1);
    (
        Verdict::Redirect,
        [&mac_of(next_hop)[..], &OUR_MAC, &[8, 0], &packet].concat(),
    )
}

fn on_network(mut rules: Rules, network: u16) -> Rules {
    rules.network = network;
    rules.pdrs.iter_mut().for_each(|pdr| pdr.network = network);
    rules.fars.iter_mut().for_each(|far| far.network = network);
    rules
}

#[test]
fn a_forged_source_is_dropped_whether_or_not_the_pdr_names_the_address() {
    both(|rig| {
        for named in [true, false] {
            let mut rules = session();
            (rules.pdrs[UPLINK].ipv4, rules.pdrs[UPLINK].ipv6) = (named, named);
            rig.install(&rules);
            assert_eq!(
                rig.up(&data(ip("198.18.0.2"), SERVER)),
                Dropped("forged_source")
            );
            assert_eq!(
                rig.up(&data(ip("2001:db8:0:101::7"), SERVER_V6)),
                Dropped("forged_source")
            );
            assert_eq!(
                rig.up(&data(ip("fe80::7"), SERVER_V6)),
                Dropped("forbidden_destination")
            );
            let packet = data(ip("2001:db8:0:100::99"), SERVER_V6);
            assert_eq!(rig.up(&packet), Plain(packet));
        }
        rig.install(&session_of(&[UE], TEID));
        assert_eq!(rig.up(&data(UE_V6, SERVER_V6)), Dropped("forged_source"));
    });
}

#[test]
fn no_tunnel_is_taken_in_the_clear_once_ipsec_covers_it() {
    both(|rig| {
        let _neighbours = add_routes(rig);
        rig.install(&session());
        let new = egress::Obstacles {
            policies: &egress::IpsecPolicy::catch_all(egress::Direction::In, ""),
            covers_tunnels: true,
            ..Default::default()
        };
        let packet = data(UE, SERVER);
        assert_eq!(run(rig, uplink(&packet)), routed(ROUTER, &packet));
        egress::tighten(&rig.egress, &new);
        assert_eq!(rig.up(&packet), Dropped("ipsec_required"));
    });
}

#[test]
fn our_addresses_and_the_smfs_are_out_of_reach() {
    let advertised = ip("203.0.113.77");
    with(
        &Settings {
            advertised: vec![advertised],
            ..settings()
        },
        |rig| {
            rig.install(&session());
            rig.plane.set_smfs([SMF]);
            let special = [
                "127.0.0.1",
                "0.0.0.0",
                "224.0.0.1",
                "255.255.255.255",
                "::1",
                "fe80::1",
                "ff02::1",
            ];
            for address in [N3, N3_V6, N4, SMF, advertised]
                .into_iter()
                .chain(special.map(ip))
            {
                let packet = data(if address.is_ipv4() { UE } else { UE_V6 }, address);
                assert_eq!(
                    rig.up(&packet),
                    Dropped("forbidden_destination"),
                    "{address}"
                );
            }
            rig.plane.set_smfs([]);
            assert_eq!(rig.up(&data(UE, SMF)), Plain(data(UE, SMF)));
        },
    );
}

#[test]
fn a_tunnel_in_a_tunnel_reaches_no_peer_and_is_never_opened() {
    both(|rig| {
        rig.install(&session());
        let inner = Gtpu::pdu(TEID, &[], &data(UE, SERVER)).bytes();
        let aimed_at = |address| udp((UE, 2152), (address, 2152), &inner);
        for address in [N3, GNB] {
            assert_eq!(rig.up(&aimed_at(address)), Dropped("forbidden_destination"));
        }
        assert_eq!(rig.up(&aimed_at(OTHER_GNB)), Plain(aimed_at(OTHER_GNB)));
        let mut rules = session();
        rules.fars[DOWNLINK].tunnel = Some(tunnel(OTHER_GNB, 1));
        rig.install(&rules);
        assert_eq!(
            rig.up(&aimed_at(OTHER_GNB)),
            Dropped("forbidden_destination")
        );
        assert_eq!(rig.up(&aimed_at(GNB)), Plain(aimed_at(GNB)));
    });
}

#[test]
fn closed_networks_and_peers_are_out_of_reach_but_for_the_exceptions() {
    let nets = |all: &[&str]| all.iter().map(|it| it.parse().unwrap()).collect();
    let settings = Settings {
        closed: nets(&[
            "198.0.0.0/8",
            "10.1.0.0/22",
            "2001:db8:77::/48",
            "2001:db8:78::/64",
        ]),
        reachable: nets(&["10.1.2.0/25", "10.9.0.0/16"]),
        ..settings()
    };
    with(&settings, |rig| {
        rig.install(&session());
        rig.plane.set_smfs([ip("10.9.0.4")]);
        let from_ue =
            |to: IpAddr, port| udp((if to.is_ipv4() { UE } else { UE_V6 }, 1), (to, port), b"x");
        let closed = [
            "198.7.0.1",
            "10.1.0.0",
            "10.1.3.255",
            "10.1.2.128",
            "2001:db8:77:9::1",
            "2001:db8:78::1",
        ];
        let signalling = [(ip("10.1.2.1"), 2152), (ip("10.9.0.4"), 8805)];
        let closed = closed.map(ip).into_iter().chain([GNB]).map(|it| (it, 161));
        for (address, port) in closed.chain(signalling) {
            let packet = from_ue(address, port);
            assert_eq!(
                rig.up(&packet),
                Dropped("forbidden_destination"),
                "{address}"
            );
            assert_eq!(rig.receive((GNB, 2152), &uplink(&packet)[42..]), []);
        }
        // The pool lies in a closed network.
        let open = [
            "198.18.0.9",
            "10.1.4.0",
            "10.1.2.127",
            "10.9.0.4",
            "2001:db8:78:1::1",
        ];
        let open = open.map(|it| (ip(it), 161));
        for (address, port) in open.into_iter().chain([(ip("10.9.0.5"), 8805)]) {
            let packet = from_ue(address, port);
            assert_eq!(rig.up(&packet), Plain(packet), "{address}");
        }
    });
}

#[test]
fn a_peer_stays_out_of_reach_while_hundreds_come_and_go() {
    both(|rig| {
        rig.install(&session());
        let mut roamer = session_of(&[ip("198.18.0.77")], TEID + 1);
        for step in 0..600u16 {
            let [high, low] = step.to_be_bytes();
            let peer = v4(10, high, low, 1);
            roamer.fars[DOWNLINK].tunnel = Some(tunnel(peer, 1));
            rig.install_as(Seid(2), &roamer);
            for address in [GNB, peer] {
                assert_eq!(rig.up(&data(UE, address)), Dropped("forbidden_destination"));
            }
        }
        let former = data(UE, v4(10, 0, 0, 1));
        assert_eq!(rig.up(&former), Plain(former));
    });
}

#[test]
fn the_host_gets_only_what_is_on_offer() {
    with(
        &Settings {
            local: vec![EDGE, N4],
            ..settings()
        },
        |rig| {
            let _neighbours = add_routes(rig);
            rig.install(&session());
            let (to_host, to_edge) = (data(UE, HOST), data(UE, EDGE));
            assert_eq!(
                run(rig, uplink(&data(UE, SERVER))),
                routed(ROUTER, &data(UE, SERVER))
            );
            assert_eq!(rig.up(&to_host), Dropped("subscriber_to_host"));
            let broadcast = [&[0xff; 6], &uplink(&to_host)[6..]].concat();
            assert_eq!(rig.send(&broadcast), Dropped("subscriber_to_host"));
            assert_eq!(
                run(rig, uplink(&to_edge)),
                (Verdict::Linux, frame(&to_edge))
            );
            for port in [2123, 2152, 8805] {
                assert_eq!(
                    rig.up(&udp((UE, 1), (N4, port), b"x")),
                    Dropped("forbidden_destination")
                );
            }
            // It lies in a pool, and is no subscriber's.
            assert_eq!(rig.down(&data(SERVER, EDGE)), Untouched);

            rig.wire.host_addresses = vec![HOST, EDGE];
            assert_eq!(rig.receive((GNB, 2152), &uplink(&to_host)[42..]), []);
            assert_eq!(
                rig.receive((GNB, 2152), &uplink(&to_edge)[42..]),
                [Plain(to_edge)]
            );
            let reply = data(EDGE, UE);
            rig.plane
                .receive_plain(rig.now_ns, None, &reply, &mut rig.wire);
            rig.plane
                .receive_plain(rig.now_ns, None, &data(EDGE, SERVER), &mut rig.wire);
            assert_eq!(rig.poll(), [Tunnel(downlink(&reply))]);
        },
    );
}

#[test]
fn linux_fragments_a_tunnel_and_answers_for_an_expired_ttl() {
    both(|rig| {
        let _neighbours = add_routes(rig);
        rig.install(&session());
        for (length, expected) in [(1456, Verdict::Bounce), (1457, Verdict::Linux)] {
            let packet = numbered(SERVER, UE, length, 0);
            let (verdict, out) = run(rig, frame(&packet));
            assert_eq!(
                (verdict, Tunnelled::parse(&out)),
                (expected, downlink(&packet))
            );
        }
        let [first, second] = [0; 2].map(|_| run(rig, frame(&data(SERVER, UE))).1);
        assert_ne!(first[18..20], second[18..20], "the identifications");

        let expired = edit(&data(UE, SERVER), |ip| ip.time_to_live = 1);
        for packet in [expired, numbered(UE, SERVER, 1501, 0)] {
            assert_eq!(run(rig, uplink(&packet)), (Verdict::Linux, frame(&packet)));
        }
    });
}

#[test]
fn gtpu_and_pfcp_are_not_taken_from_a_data_network() {
    let n6 = PortRole {
        is_strictest: false,
        n3: false,
        n4: false,
        network: None,
    };
    with(
        &Settings {
            ports: vec![PortRole::default(), n6],
            ..settings()
        },
        |rig| {
            rig.install(&session());
            let pfcp = udp((SMF, 8805), (N4, 8805), b"heartbeat");
            assert_eq!(rig.down(&pfcp), Untouched);
            (rig.port.index, rig.chains) = (1, Vec::new());
            assert_eq!(rig.down(&pfcp), Dropped("wrong_interface"));
            assert_eq!(rig.up(&data(UE, SERVER)), Dropped("wrong_interface"));
            assert_eq!(
                rig.send(&Gtpu::signal(1, 1, &[]).from(OTHER_GNB)),
                Dropped("wrong_interface")
            );
            rig.plane.set_smfs([SMF]);
            assert_eq!(rig.send(&Gtpu::signal(1, 1, &[]).from(SMF)), Untouched);
            assert_eq!(rig.down(&data(SERVER, N3)), Untouched);
        },
    );
}

#[test]
fn networks_share_addresses_and_keep_to_their_gateways() {
    let mut settings = settings();
    let network = |pools: &[&str], gateways| Network {
        pools: pools.iter().map(|pool| pool.parse().unwrap()).collect(),
        gateways,
    };
    settings
        .networks
        .push(network(&["198.18.0.0/16", "172.16.0.0/12"], vec![GATEWAY]));
    settings.networks.push(network(&["10.0.0.0/8"], Vec::new()));
    settings.ports = vec![
        PortRole::default(),
        PortRole {
            network: Some(1),
            ..PortRole::default()
        },
    ];
    with(&settings, |rig| {
        let (other_ue, private_ue) = (ip("10.0.0.1"), ip("172.16.0.1"));
        rig.install(&session());
        for (seid, ue, network) in [(2, UE, 1), (3, other_ue, 2), (4, private_ue, 1)] {
            let mut rules = on_network(session_of(&[ue], seid), network);
            rules.fars[DOWNLINK].tunnel = Some(tunnel(GNB, seid));
            rig.install_as(Seid(seid.into()), &rules);
        }
        for (port, ue, teid) in [
            (1, UE, 2),
            (1, private_ue, 4),
            (0, UE, GNB_TEID),
            (0, other_ue, 3),
        ] {
            (rig.port.index, rig.chains) = (port, Vec::new());
            let mut expected = downlink(&data(SERVER, ue));
            expected.gtpu.teid = teid;
            assert_eq!(rig.down(&data(SERVER, ue)), Tunnel(expected));
        }

        // Its network has a port, and this is another.
        assert_eq!(rig.down(&data(SERVER, private_ue)), Dropped("no_session"));

        let neighbours = add_routes(rig);
        rig.chains.clear();
        let (packet, second) = (data(UE, SERVER), |packet: &[u8]| Gtpu::pdu(2, &[], packet));
        assert_eq!(run(rig, uplink(&packet)), routed(ROUTER, &packet));
        assert_eq!(
            run(rig, second(&packet).from(GNB)),
            routed(GATEWAY, &packet)
        );
        assert_eq!(
            rig.send(&second(&data(UE, HOST)).from(GNB)),
            Dropped("subscriber_to_host")
        );
        neighbours.set(11, GATEWAY, None);
        assert_eq!(
            rig.send(&second(&packet).from(GNB)),
            Dropped("not_sent_to_gateway")
        );
        assert_eq!(
            rig.receive((GNB, 2152), &second(&packet).bytes()),
            [Via(1, GATEWAY, packet)]
        );
    });
}

#[test]
fn a_firewall_after_upf_sees_the_subscribers_packet_on_both_paths() {
    both(|rig| {
        let dropping = |address: IpAddr, port| rule::Rule {
            action: rule::Action::Drop,
            protocol: rule::Protocol::Number(rule::UDP),
            from: rule::Endpoint::default(),
            to: rule::Endpoint {
                net: Some(address.into()),
                ports: Some(rule::Ports {
                    first: port,
                    last: port,
                }),
            },
            icmp_type: None,
            established: false,
        };
        let rules = [dropping(SERVER, 53), dropping(OTHER_GNB, 2152)];
        let firewall = firewall::compile(&rig.dataplane, rule::Action::Allow, &rules).unwrap();
        rig.followers = vec![firewall.instance().clone()];
        rig.plane
            .set_followers(&rig.dataplane, std::slice::from_ref(&rig.followers))
            .unwrap();
        let mut rules = session();
        rules.fars[DOWNLINK].tunnel = Some(tunnel(OTHER_GNB, 1));
        rig.install(&rules);
        let [blocked, allowed] = [53, 54].map(|port| udp((UE, 1), (SERVER, port), &[0; 64]));
        assert_eq!(rig.up(&blocked), Dropped("rule"));
        for part in fragments(&blocked, 1) {
            assert_eq!(rig.up(&part), Dropped("rule"));
        }
        assert_eq!(rig.up(&allowed), Plain(allowed.clone()));
        assert_eq!(rig.down(&data(SERVER, UE)), Dropped("rule"));

        rules.fars[UPLINK].action = Action::Buffer;
        rig.install(&rules);
        assert_eq!([rig.up(&blocked), rig.up(&allowed)], [Punted, Punted]);
        rig.install(&session());
        assert_eq!(rig.poll(), [Plain(allowed)]);
    });
}
