//! Who gets room in a full table of the balancer or the firewall.

use std::net::SocketAddr;

use twinpath_datapath::{Flow, Verdict};

use crate::frames::*;
use crate::network::Version::V4;
use crate::network::{CLIENTS, FAR, SERVICES, VERSIONS, Version, service};
use crate::twin::{Plan, Stage, Twin};

const ROOM: u16 = 2048;
const DNS: u16 = 53;
const WEB: u16 = 443;
const QUIC: u16 = 4433;

fn server(v: Version, port: u16) -> SocketAddr {
    (v.host(SERVICES, 1), port).into()
}

/// From one of many clients.
fn request(v: Version, nth: u16, port: u16) -> Flow {
    let protocol = if port == WEB { TCP } else { UDP };
    flow(protocol, (v.host(FAR, nth as u8), nth), server(v, port))
}

fn start(stage: Stage) -> Twin {
    Plan {
        max_sessions: ROOM.into(),
        ..Plan::of([stage])
    }
    .start()
}

/// A balancer and a firewall, which both let clients reach the three servers.
fn trackers(v: Version) -> [Twin; 2] {
    let ports = (1..).zip([DNS, WEB, QUIC]);
    let services = ports.map(|(host, port)| service(request(v, 0, port), [v.backend(host)]));
    [start(Stage::Balancer(services.collect())), firewall()]
}

fn firewall() -> Twin {
    let rules = ["allow established".parse().unwrap()];
    start(Stage::Firewall(rules.into()))
}

/// Sends a first packet and its answer. False if they have got no session.
fn try_ask(twin: &mut Twin, request: Flow) -> bool {
    twin.send_frame(segment(request, SYN, b"").frame());
    let inside = twin.session(request);
    let answer = inside.map(|it| twin.send_frame(segment(it.reverse(), SYN | ACK, b"").frame()));
    answer.is_some_and(|(verdict, _)| verdict != Verdict::Drop)
}

/// Then establishes the flow.
pub fn try_connect(twin: &mut Twin, request: Flow) -> bool {
    // Under direct return, TCP is established once the client acknowledges data.
    let goes_on = [data(request), numbered(request, ACK, [NEXT, NEXT + 1], b"")];
    try_ask(twin, request)
        && (goes_on.iter()).all(|it| twin.send_frame(it.frame()).0 != Verdict::Drop)
}

fn have_sessions(twin: &Twin, flows: impl IntoIterator<Item = Flow>) -> usize {
    flows.into_iter().filter_map(|it| twin.session(it)).count()
}

#[test]
fn answered_queries_give_way_oldest_first() {
    for mut twin in trackers(V4) {
        let (talk, stream) = (request(V4, 1, QUIC), request(V4, 2, QUIC));
        assert!(try_connect(&mut twin, talk) && try_ask(&mut twin, stream));
        twin.wait(1);
        let inside = twin.session(stream).unwrap();
        twin.send_frame(data(inside.reverse()).frame());

        let queries = |round: u16| (round * 200..(round + 1) * 200).map(|it| request(V4, it, DNS));
        for round in 0..20 {
            // It would expire long before the queries do.
            let handshake = request(V4, round, WEB);
            assert!(try_ask(&mut twin, handshake));
            for query in queries(round) {
                assert!(try_ask(&mut twin, query));
                // As after a question for each IP version.
                let inside = twin.session(query).unwrap();
                twin.send_frame(data(inside.reverse()).frame());
            }
            assert!(twin.session(handshake).is_some(), "{round}");
            twin.wait(1);
        }
        assert_eq!(have_sessions(&twin, [talk, stream]), 2);
        assert_eq!(have_sessions(&twin, queries(19)), 200);
        assert!(have_sessions(&twin, queries(0)) < 20);
    }
}

#[test]
fn established_flows_of_one_service_leave_room_for_the_others() {
    for v in VERSIONS {
        for mut twin in trackers(v) {
            let flood = |twin: &mut Twin, range: std::ops::Range<u16>| {
                let flows = range.map(|nth| request(v, nth, DNS));
                Vec::from_iter(flows.filter(|&it| try_connect(twin, it)))
            };
            let held = flood(&mut twin, 0..ROOM + 500);
            let share = held.len() as f64 / f64::from(ROOM);
            assert!((0.87..0.91).contains(&share), "{share}");

            let others = (0..4).flat_map(|nth| [WEB, QUIC].map(|port| request(v, nth, port)));
            for other in others.clone() {
                assert!(try_ask(&mut twin, other), "{other:?}");
            }
            // Its refused flows do not end their handshakes either.
            flood(&mut twin, 3000..3300);
            assert_eq!(have_sessions(&twin, others), 8);
            assert_eq!(have_sessions(&twin, held.iter().copied()), held.len());
        }
    }
}

#[test]
fn nor_does_one_client_or_one_protocol_take_all_of_the_firewall_s_table() {
    let anywhere = |protocol, client, nth: u16| {
        flow(
            protocol,
            (V4.host(CLIENTS, client), nth),
            (V4.host(FAR, nth as u8), nth),
        )
    };
    for (hogs, protocol) in [(1, UDP), (200, TCP)] {
        let mut twin = firewall();
        for nth in 0..ROOM + 500 {
            try_connect(&mut twin, anywhere(UDP, (nth % hogs) as u8, nth));
        }
        assert!(twin.count("connections_not_tracked") > 500);
        for nth in 0..5 {
            assert!(try_connect(&mut twin, anywhere(protocol, 250, nth)));
        }
    }
}
