//! `allow established`, in both engines.

use std::sync::Arc;

use twinpath_datapath::{Dataplane, Engine, Offline, Packet};
use twinpath_firewall::tables::{self as firewall, HotRules, Tracking};
use twinpath_rules::rule::{Action, Rule};

use crate::frames::*;
use crate::network::{CLIENTS, FAR, SERVICES, VERSIONS, Version, kinds};
use crate::twin::{Plan, Stage, Twin};

fn rules(lines: &[&str]) -> Vec<Rule> {
    lines.iter().map(|line| line.parse().unwrap()).collect()
}

/// Clients may begin flows, and nobody else. `first` and `later` stand on either side of the rule.
fn plan(first: &[&str], later: &[&str]) -> Plan {
    let [v4, v6] = VERSIONS.map(|version| format!("allow from {}", version.network(CLIENTS)));
    let lines = [first, &["allow established"], later, &[&v4, &v6, "drop"]].concat();
    Plan::of([Stage::Firewall(rules(&lines))])
}

fn start() -> Twin {
    plan(&[], &[]).start()
}

#[test]
fn only_replies_of_allowed_flows_pass() {
    let mut twin = start();
    for (version, protocol) in kinds() {
        let request = version.request(protocol, 1000);
        twin.drops(&data(request.reverse()), "rule");
        twin.passes(&segment(request, SYN, b""));
        twin.passes(&segment(request.reverse(), SYN | ACK, b""));
        twin.passes(&data(request));
        twin.drops(&data(version.request(protocol, 1001).reverse()), "rule");
    }
    assert_eq!(twin.count("connections_tracked"), 4);
    assert_eq!(twin.session_count(), 4);
}

#[test]
fn a_ping_admits_its_own_reply() {
    let mut twin = start();
    for (version, [request, reply]) in VERSIONS.into_iter().zip([[8, 0], [128, 129]]) {
        let (client, far) = (version.host(CLIENTS, 1), version.host(FAR, 1));
        let back = |kind, id: u32| icmp(far, client, [kind, 0], id << 16, b"ping");
        for id in [0, 7] {
            twin.drops(&back(reply, id), "rule");
            twin.passes(&icmp(client, far, [request, 0], id << 16, b"ping"));
            twin.passes(&back(reply, id));
            twin.drops(&back(request, id), "rule");
        }
        twin.drops(&back(reply, 8), "rule");
    }
}

#[test]
fn other_protocols_go_by_their_addresses() {
    let mut twin = start();
    for version in VERSIONS {
        let [client, far, other] =
            [(CLIENTS, 1), (FAR, 1), (FAR, 2)].map(|(n, h)| version.host(n, h));
        let packet = |from, to, protocol| Ip::new(from, to, protocol, vec![0; 16]);
        twin.passes(&packet(client, far, 47));
        twin.passes(&packet(far, client, 47));
        twin.drops(&packet(far, client, 50), "rule");
        twin.drops(&packet(other, client, 47), "rule");
    }
}

#[test]
fn errors_about_a_flow_are_related() {
    let mut twin = start();
    for (version, protocol) in kinds() {
        let router = version.host(FAR, 1);
        let sent = data(version.request(protocol, 1000));
        let about = |ip: &Ip| error(Problem::TooBig(1300), router, ip, ip.header_length() + 8);
        twin.drops(&about(&sent), "rule");
        twin.passes(&sent);
        twin.passes(&about(&sent));
        let astray = about(&sent).with(|ip| ip.dst = version.host(CLIENTS, 99));
        twin.drops(&astray, "rule");
    }
}

#[test]
fn fragments_of_a_reply_follow_the_first() {
    let mut twin = start();
    for version in VERSIONS {
        let request = version.request(UDP, 1000);
        twin.passes(&data(request));
        for fragment in of_length(request.reverse(), 3000).fragments(7, 1200) {
            twin.passes(&fragment);
        }
    }
}

#[test]
fn the_first_matching_rule_wins() {
    let replies = [1000, 1001, 1002].map(|port| Version::V4.request(UDP, port).reverse());
    let exact = |at: usize| {
        let (from, to) = (replies[at].src, replies[at].dst);
        let [from, to] = [from, to].map(|end| format!("{} port {}", end.ip(), end.port()));
        format!("drop udp from {from} to {to}")
    };
    let prefix = format!("drop from {}", Version::V4.network(SERVICES));
    let first = [&exact(0)[..], "drop udp to port 1001"];
    let mut twin = plan(&first, &[&exact(2), &prefix, "drop udp to port 1002"]).start();
    for reply in replies {
        twin.passes(&data(reply.reverse()));
    }
    twin.drops(&data(replies[0]), "rule");
    twin.drops(&data(replies[1]), "rule");
    twin.passes(&data(replies[2]));
}

#[test]
fn connections_end() {
    let mut twin = start();
    let [udp, tcp] = [UDP, TCP].map(|protocol| Version::V4.request(protocol, 1000));
    for flow in [udp, tcp] {
        for packet in [flow, flow.reverse(), flow] {
            twin.passes(&data(packet));
        }
    }
    twin.wait(122);
    twin.drops(&data(udp.reverse()), "rule");
    twin.passes(&reset_after_data(tcp.reverse()));
    twin.drops(&segment(tcp.reverse(), SYN, b""), "rule");
    twin.passes(&reset_after_data(tcp));
    twin.drops(&data(tcp.reverse()), "rule");
}

#[test]
fn a_full_table_tracks_no_more_and_keeps_what_it_has() {
    let max_sessions = 16;
    let mut twin = Plan {
        max_sessions,
        ..plan(&[], &[])
    }
    .start();
    let flow = |number: usize| Version::V4.request(UDP, 1000 + number as u16);
    let room = twin.agreed(|side| side.sessions.capacity());
    for number in 0..room {
        twin.passes(&data(flow(number)));
        twin.passes(&data(flow(number).reverse()));
        twin.passes(&data(flow(number)));
    }
    twin.passes(&data(flow(room)));
    twin.drops(&data(flow(room).reverse()), "rule");
    assert_eq!(twin.count("connections_not_tracked"), 1);
    for number in 0..room {
        twin.passes(&data(flow(number).reverse()));
    }
}

#[test]
fn no_later_rule_is_offloaded_past_it() {
    let dataplane = Dataplane::offline(Engine::User).unwrap();
    let flows = [1000, 1001, 1002].map(|port| Version::V4.request(UDP, port));
    let (from, to) = (flows[2].src, flows[2].dst);
    let exact = format!(
        "drop udp from {} port 1002 to {} port {}",
        from.ip(),
        to.ip(),
        to.port()
    );
    let lines = [
        "drop udp from port 1000",
        "allow established",
        &exact,
        "drop udp",
    ];
    let tracking = Tracking {
        connections: dataplane.session_table(16).unwrap(),
        opens: true,
        timeouts: Default::default(),
    };
    let large = firewall::compile_with(&dataplane, Action::Allow, &rules(&lines), Some(tracking));
    let large = Arc::new(large.unwrap());
    let mut engine = Offline::new(&dataplane, Engine::User, &[large.instance().clone()]).unwrap();
    for flow in flows {
        engine
            .run(&mut vec![Packet::from(data(flow).frame()); 64])
            .unwrap();
    }
    assert_eq!(large.hits().count(), 3);
    let mut hot_rules = HotRules::new(large);
    assert!(hot_rules.look());
    hot_rules.offload(&dataplane).unwrap();
    assert_eq!(hot_rules.offloaded(), 1);
}
