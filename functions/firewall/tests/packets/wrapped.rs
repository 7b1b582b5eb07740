//! IP inside PPPoE and MPLS, which only the firewall looks at.

use twinpath_datapath::Verdict;
use twinpath_firewall::tables::{self as firewall, Tracking};
use twinpath_rules::rule::{Action, Rule};

use crate::frames::*;
use crate::network::{CLIENTS, FAR, VERSIONS, Version, kinds, services};
use crate::twin::{Plan, Stage, Twin};

/// A firewall that tracks if it has `allow established`, and a router behind it.
pub fn firewalled(default: Action, lines: &[&str]) -> Twin {
    let rules: Vec<Rule> = lines.iter().map(|line| line.parse().unwrap()).collect();
    let mut twin = Plan::of([]).routed().start();
    twin.set_chain(|side| {
        let tracking = rules.iter().any(|it| it.established).then(|| Tracking {
            connections: side.sessions.clone(),
            opens: true,
            timeouts: Default::default(),
        });
        let firewall = firewall::compile_with(&side.dataplane, default, &rules, tracking);
        let router = twinpath_basic::router(&side.dataplane).unwrap();
        vec![firewall.unwrap().instance().clone(), router]
    });
    twin
}

fn ethernet(tags: usize, kind: u16, body: &[u8]) -> Vec<u8> {
    let tags = [0x81, 0, 0, 7].repeat(tags);
    [&arp()[..12], &tags, &kind.to_be_bytes(), body].concat()
}

fn session(protocol: &[u8], body: &[u8]) -> Vec<u8> {
    let length = ((protocol.len() + body.len()) as u16).to_be_bytes();
    [&[0x11, 0, 0, 1][..], &length, protocol, body].concat()
}

fn labels(count: usize, body: &[u8]) -> Vec<u8> {
    [&[0, 1, 0, 64].repeat(count - 1)[..], &[0, 1, 1, 64], body].concat()
}

fn ppp_protocol(ip: &Ip) -> u8 {
    if ip.src.is_ipv4() { 0x21 } else { 0x57 }
}

pub fn in_pppoe(ip: &Ip) -> Vec<u8> {
    ethernet(0, 0x8864, &session(&[0, ppp_protocol(ip)], &ip.packet()))
}

pub fn in_mpls(ip: &Ip) -> Vec<u8> {
    ethernet(0, 0x8847, &labels(1, &ip.packet()))
}

fn wrappings(ip: &Ip) -> [Vec<u8>; 7] {
    let (packet, protocol) = (ip.packet(), ppp_protocol(ip));
    [
        in_pppoe(ip),
        ethernet(0, 0x8864, &session(&[protocol], &packet)),
        ethernet(2, 0x8864, &session(&[0, protocol], &packet)),
        in_mpls(ip),
        ethernet(1, 0x8847, &labels(16, &packet)),
        ethernet(0, 0x8848, &labels(2, &packet)),
        ethernet(1, 0x8864, &session(&[2, 0x81], &labels(3, &packet))),
    ]
}

#[track_caller]
pub fn passes(twin: &mut Twin, frame: Vec<u8>) {
    assert_eq!(twin.send_frame(frame.clone()), (Verdict::Linux, frame));
}

#[test]
fn every_kind_of_rule_judges_the_inner_packet() {
    for (version, protocol) in kinds() {
        let (allowed, other) = (version.request(protocol, 1), version.request(protocol, 2));
        let (from, to) = (allowed.src.ip(), allowed.dst);
        let banned = version.host(FAR, 1);
        let rules = [
            &format!("drop from {banned}"),
            &format!(
                "allow {protocol} from {from} port 1 to {} port {}",
                to.ip(),
                to.port()
            ),
            "allow from any port 3-4",
        ];
        let mut twin = firewalled(Action::Drop, &rules);
        let ranged = data(version.request(protocol, 3));
        for frame in [data(allowed), ranged.clone()].iter().flat_map(wrappings) {
            passes(&mut twin, frame);
        }
        for frame in wrappings(&data(other)) {
            twin.drops_frame(frame, "default");
        }
        for frame in wrappings(&ranged.with(|ip| ip.src = banned)) {
            twin.drops_frame(frame, "rule");
        }
    }
}

#[test]
fn no_other_function_takes_it_for_ip() {
    let allowing = Stage::Firewall(vec!["allow".parse().unwrap()]);
    let chain = [allowing, Stage::Balancer(services(&[1])), Stage::Router];
    let mut twin = Plan::of(chain).routed().start();
    for (version, protocol) in kinds() {
        for frame in wrappings(&data(version.request(protocol, 1000))) {
            passes(&mut twin, frame);
        }
    }
    assert_eq!(twin.session_count(), 0);
}

#[test]
fn replies_are_established_and_fragments_follow_their_first() {
    let [v4, v6] = VERSIONS.map(|it| format!("allow udp from {} port 1", it.network(CLIENTS)));
    let mut twin = firewalled(Action::Drop, &["allow established", &v4, &v6]);
    for version in VERSIONS {
        let request = version.request(UDP, 1);
        twin.drops_frame(in_pppoe(&data(request.reverse())), "default");
        passes(&mut twin, in_pppoe(&data(request)));
        for fragment in of_length(request.reverse(), 300).fragments(7, 96) {
            passes(&mut twin, in_mpls(&fragment));
        }
        for fragment in of_length(version.request(UDP, 2), 300).fragments(8, 96) {
            twin.drops_frame(in_pppoe(&fragment), "default");
        }
    }
}

#[test]
fn ppp_itself_goes_on_working() {
    let mut twin = firewalled(Action::Drop, &["drop"]);
    passes(&mut twin, ethernet(0, 0x8863, &[0x11, 7, 0, 0, 0, 0]));
    // LCP, PAP, CHAP, IPCP, IPV6CP and CCP.
    for protocol in [0xc021u16, 0xc023, 0xc223, 0x8021, 0x8057, 0x80fd] {
        let request = session(&protocol.to_be_bytes(), &[1, 1, 0, 4]);
        passes(&mut twin, ethernet(1, 0x8864, &request));
    }
}

#[test]
fn what_cannot_be_read_passes_only_a_firewall_that_allows_the_rest() {
    let ip = data(Version::V4.request(TCP, 1000));
    let packet = ip.packet();
    let ppp = |protocol: &[u8], body: &[u8]| ethernet(0, 0x8864, &session(protocol, body));
    let mpls = |count, body: &[u8]| ethernet(0, 0x8847, &labels(count, body));
    let frames = [
        // Multilink, CCP's datagrams and Van Jacobson's, in full and compressed.
        ppp(&[0, 0x3d], &[&[0xc0, 0, 0, 1, 0x21], &packet[..]].concat()),
        ppp(&[0, 0xfd], &packet),
        ppp(&[0xfd], &packet),
        ppp(&[0x2f], &packet),
        ppp(&[0, 0x57], &packet),
        ppp(&[0, 0x21], &packet[..packet.len() - 1]),
        ppp(&[], &[]),
        mpls(17, &packet),
        mpls(1, &[]),
        // Pseudowires: with a control word, and with addresses that begin as IP does.
        mpls(2, &[&[0; 4], &ip.frame()[..]].concat()),
        mpls(2, &ip.with(|ip| ip.macs[0][0] = 0x46).frame()),
        mpls(2, &ip.with(|ip| ip.macs[0][0] = 0x60).frame()),
    ];
    let mut allowing = firewalled(Action::Allow, &["drop tcp"]);
    let mut by_default = firewalled(Action::Drop, &["allow tcp"]);
    let mut by_rule = firewalled(Action::Allow, &["allow tcp", "drop"]);
    for frame in frames {
        by_default.drops_frame(frame.clone(), "unreadable");
        by_rule.drops_frame(frame.clone(), "unreadable");
        passes(&mut allowing, frame);
    }

    // Linux would put the ports together again.
    let tiny = in_pppoe(&ip.fragments(1, 8)[0]);
    allowing.drops_frame(tiny.clone(), "unreadable");
    passes(&mut firewalled(Action::Allow, &[]), tiny);
}
