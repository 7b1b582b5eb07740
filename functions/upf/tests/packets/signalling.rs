//! Echoes, error indications and end markers.

use std::time::Duration;

use twinpath_upf::n4::{Event, UserPlane};
use twinpath_upf::plane::Settings;

use crate::build::*;
use crate::rig::{Fate::*, *};
use crate::tunnels::relay;

fn error_indication(teid: u32, address: &[u8]) -> Gtpu {
    let body = [
        &[16][..],
        &teid.to_be_bytes(),
        &[133, 0, address.len() as u8],
        address,
    ]
    .concat();
    Gtpu::signal(26, 0, &body)
}

fn end_marker(teid: u32) -> Gtpu {
    Gtpu {
        kind: 254,
        ..Gtpu::pdu(teid, &[], &[])
    }
}

fn unknown(teid: u32) -> Gtpu {
    Gtpu::pdu(teid, &[], &data(UE, SERVER))
}

#[test]
fn an_echo_is_answered_at_its_port_within_a_rate() {
    both(|rig| {
        let request = Gtpu::signal(1, 0x1234, &[]);
        assert_eq!(rig.send(&request.from(GNB)), Untouched);
        let mut response = Tunnelled::to(GNB, Gtpu::signal(2, 0x1234, &[14, 0]));
        response.peer.set_port(40_000);
        assert_eq!(
            rig.receive((GNB, 40_000), &request.bytes()),
            [Tunnel(response)]
        );
        let flood = |rig: &mut Rig| {
            (0..500)
                .flat_map(|_| rig.receive((GNB, 2152), &request.bytes()))
                .count()
        };
        assert_eq!(flood(rig), 199);
        rig.now_ns += 10 * MS;
        assert_eq!(flood(rig), 10);
    });
}

#[test]
fn peers_are_sent_echoes_and_a_silent_one_is_noticed() {
    with(
        &Settings {
            echo_interval: Some(Duration::from_secs(60)),
            ..settings()
        },
        |rig| {
            rig.install(&session());
            assert_eq!(
                rig.plane.poll(rig.now_ns, &mut rig.wire),
                Some(Duration::from_secs(60))
            );
            for sequence in 1..=4 {
                assert_eq!(rig.plane.stats().silent_peers, 0);
                rig.now_ns += 60_000 * MS;
                assert_eq!(
                    rig.poll(),
                    [Tunnel(Tunnelled::to(GNB, Gtpu::signal(1, sequence, &[])))]
                );
            }
            assert_eq!(rig.plane.stats().silent_peers, 1);
            rig.receive((GNB, 2152), &Gtpu::signal(2, 4, &[14, 0]).bytes());
            assert_eq!(rig.plane.stats().silent_peers, 0);
        },
    );
}

#[test]
fn an_unknown_teid_draws_an_error_indication_within_a_rate() {
    both(|rig| {
        for (peer, ours) in [
            (GNB, &data(N3, N3)[12..16]),
            (GNB_V6, &data(N3_V6, N3_V6)[8..24]),
        ] {
            assert_eq!(rig.send(&unknown(77).from(peer)), Dropped("unknown_teid"));
            assert_eq!(
                rig.poll(),
                [Tunnel(Tunnelled::to(peer, error_indication(77, ours)))]
            );
        }
        let expected = Tunnelled::to(GNB, error_indication(78, &[192, 0, 2, 1]));
        assert_eq!(
            rig.receive((GNB, 40_000), &unknown(78).bytes()),
            [Tunnel(expected)]
        );
        assert_eq!(rig.send(&unknown(0).from(GNB)), Dropped("unknown_teid"));
        assert_eq!(
            rig.send(&unknown(77).from(ip("224.0.0.1"))),
            Dropped("unknown_teid")
        );
        assert_eq!(rig.poll(), []);
        rig.now_ns += 1000 * MS;
        rig.run(&vec![unknown(77).from(GNB); 500]);
        assert_eq!(rig.poll().len(), 100);
    });
}

#[test]
fn error_indications_wait_after_a_start_and_name_the_advertised_address() {
    let (advertised, quiet_start) = (vec![ip("203.0.113.77")], Duration::from_secs(11));
    with(
        &Settings {
            advertised,
            quiet_start,
            ..settings()
        },
        |rig| {
            assert_eq!(rig.receive((GNB, 2152), &unknown(77).bytes()), []);
            rig.now_ns += 11_000 * MS;
            let expected = Tunnelled::to(GNB, error_indication(77, &[203, 0, 113, 77]));
            assert_eq!(
                rig.receive((GNB, 2152), &unknown(77).bytes()),
                [Tunnel(expected)]
            );
        },
    );
}

#[test]
fn an_error_indication_from_a_peer_becomes_an_event() {
    both(|rig| {
        rig.install(&session());
        let mut message = error_indication(GNB_TEID, &[192, 0, 2, 10]);
        message.extensions.push((0x40, vec![8, 104]));
        assert_eq!(rig.send(&message.from(GNB)), Untouched);
        assert_eq!(rig.receive((GNB, 2152), &message.bytes()), []);
        rig.receive(
            (GNB, 2152),
            &error_indication(GNB_TEID, &[192, 0, 2, 99]).bytes(),
        );
        assert_eq!(
            rig.events(),
            [Event::ErrorIndication(tunnel(GNB, GNB_TEID))]
        );
    });
}

#[test]
fn an_extension_that_must_be_understood_draws_the_list_of_those_that_are() {
    both(|rig| {
        rig.install(&session());
        for kind in [0x99, 0xd0] {
            let pdu = Gtpu::pdu(TEID, &[(kind, vec![0, 0])], &data(UE, SERVER));
            assert_eq!(rig.send(&pdu.from(GNB)), Dropped("unknown_extension"));
            let list = Gtpu::signal(31, 0, &[141, 5, 0x03, 0x40, 0x82, 0x85, 0xc0]);
            assert_eq!(rig.poll(), [Tunnel(Tunnelled::to(GNB, list))]);
        }
    });
}

#[test]
fn an_end_marker_follows_the_last_packet_and_a_relay_passes_it_on() {
    both(|rig| {
        let soon = |rig: &mut Rig| {
            rig.now_ns += rig
                .plane
                .poll(rig.now_ns, &mut rig.wire)
                .unwrap()
                .as_nanos() as u64;
            assert_eq!(rig.wire.all, []);
            rig.poll()
        };
        rig.plane.end_marker(tunnel(GNB_V6, 5), None);
        assert_eq!(soon(rig), [Tunnel(Tunnelled::to(GNB_V6, end_marker(5)))]);

        let of_flow = |teid, qfi| Gtpu {
            extensions: vec![downlink_container(qfi)],
            ..end_marker(teid)
        };
        rig.plane.end_marker(tunnel(GNB, 5), Some(2));
        assert_eq!(soon(rig), [Tunnel(Tunnelled::to(GNB, of_flow(5, 2)))]);

        rig.install(&relay(OTHER_GNB));
        rig.receive((OTHER_GNB, 2152), &of_flow(TEID + 1, 3).bytes());
        assert_eq!(
            soon(rig),
            [Tunnel(Tunnelled::to(GNB, of_flow(GNB_TEID, 3)))]
        );
        assert_eq!(rig.send(&end_marker(TEID + 1).from(OTHER_GNB)), Untouched);
        rig.receive((OTHER_GNB, 2152), &end_marker(TEID + 1).bytes());
        assert_eq!(
            soon(rig),
            [Tunnel(Tunnelled::to(GNB, end_marker(GNB_TEID)))]
        );

        rig.install(&session());
        for teid in [TEID, 77] {
            rig.receive((GNB, 2152), &end_marker(teid).bytes());
        }
        assert_eq!(rig.plane.poll(rig.now_ns, &mut rig.wire), None);
    });
}

#[test]
fn a_tunnel_is_sent_from_the_nearest_of_our_addresses() {
    let (n9, anchor) = (ip("203.0.113.1"), ip("203.0.113.20"));
    with(
        &Settings {
            n3: vec![n9, N3],
            ..settings()
        },
        |rig| {
            rig.install(&relay(anchor));
            let sent = [TEID, TEID + 1].map(|teid| rig.run(&[unknown(teid).from(GNB)]).remove(0).1);
            assert_eq!(sent.map(|frame| Tunnelled::parse(&frame).local), [n9, N3]);
            // We have no address of this family.
            rig.install(&relay(GNB_V6));
            assert_eq!(rig.send(&unknown(TEID).from(GNB)), Dropped("far_drop"));
        },
    );
}
