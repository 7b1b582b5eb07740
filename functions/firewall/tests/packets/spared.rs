//! What `default = "drop"` spares, and that none of it gets past the host.

use std::net::IpAddr;

use twinpath_datapath::Verdict;
use twinpath_rules::rule::Action;

use crate::frames::*;
use crate::network::Version::{V4, V6};
use crate::network::{CLIENTS, FAR, OWN, VERSIONS};
use crate::wrapped::{firewalled, in_mpls, in_pppoe, passes};

fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn message(kind: u8, from: &str, to: &str, ttl: u8) -> Ip {
    icmp(address(from), address(to), [kind, 0], 0, &[0; 16]).with(|ip| ip.ttl = ttl)
}

fn igmp(ttl: u8) -> Ip {
    let query = vec![0x11, 100, 0xee, 0x9b, 0, 0, 0, 0];
    Ip::new(address("0.0.0.0"), address("224.0.0.1"), 2, query).with(|ip| ip.ttl = ttl)
}

fn dhcp(from: IpAddr, to: IpAddr, [source, destination]: [u16; 2], operation: u8) -> Ip {
    segment(
        flow(UDP, (from, source), (to, destination)),
        0,
        &[operation; 32],
    )
}

fn needed() -> Vec<Ip> {
    let mld = [130, 131, 132, 143, 151, 152, 153]
        .map(|kind| message(kind, "fe80::1", "ff02::1", 1).with(|ip| ip.extras = vec![HOP_BY_HOP]));
    let discovery = [133, 134, 135, 136, 137, 141, 142, 148, 149];
    let discovery = discovery.map(|kind| message(kind, "fe80::1", "fe80::2", 255));
    let rest = [
        message(135, "::", "ff02::1:ff00:1", 255),
        message(143, "::", "ff02::16", 1),
        igmp(1),
        dhcp(V6.host(FAR, 1), address("fe80::2"), [547, 546], 7),
    ];
    [&mld[..], &discovery, &rest].concat()
}

#[test]
fn the_links_own_traffic_is_spared_unless_a_rule_drops_it() {
    let mut twin = firewalled(Action::Drop, &["allow established"]);
    let mut strict = firewalled(Action::Drop, &["drop"]);
    for ip in needed() {
        twin.passes(&ip);
        passes(&mut twin, in_pppoe(&ip));
        twin.drops_frame(in_mpls(&ip), "default");
        strict.drops(&ip, "rule");
    }
    twin.passes(&dhcp(
        V4.host(CLIENTS, 1),
        address("255.255.255.255"),
        [67, 68],
        2,
    ));
    assert_eq!(twin.session_count(), 0);
}

#[test]
fn what_only_looks_like_it_is_dropped() {
    let (far, own) = (V4.host(FAR, 1), V4.host(CLIENTS, OWN));
    let solicitation = message(135, "fe80::1", "fe80::2", 255);
    let mut twin = firewalled(Action::Drop, &[]);
    for ip in [
        message(130, "fe80::1", "ff02::1", 2),
        message(130, "2001:db8::1", "ff02::1", 1),
        message(130, "::", "ff02::1", 1),
        message(134, "2001:db8::1", "ff02::1", 255),
        message(134, "fe80::1", "ff02::1", 254),
        message(128, "fe80::1", "fe80::2", 255),
        message(138, "fe80::1", "ff02::2", 255),
        solicitation.with(|ip| ip.ttl = 254),
        solicitation.fragments(1, 16).remove(0),
        igmp(2),
        dhcp(far, own, [67, 68], 1),
        dhcp(far, own, [53, 68], 2),
        dhcp(far, own, [68, 67], 2),
        dhcp(V6.host(FAR, 1), V6.host(CLIENTS, OWN), [547, 546], 7),
    ] {
        twin.drops(&ip, "default");
    }
}

#[test]
fn what_could_be_forwarded_reaches_only_the_host() {
    let mut twin = firewalled(Action::Drop, &[]);
    let (server, elsewhere) = (V4.host(CLIENTS, 1), V4.host(FAR, 1));
    let advertisement = icmp(V6.host(CLIENTS, 1), V6.host(FAR, 1), [136, 0], 0, &[0; 16]);
    for ip in [
        dhcp(server, elsewhere, [67, 68], 2),
        advertisement.with(|ip| ip.ttl = 255),
    ] {
        twin.expect(&ip, Verdict::Linux, &ip.with(|ip| ip.macs[0] = [0xff; 6]));
        twin.drops_frame(in_pppoe(&ip), "default");
    }

    for version in VERSIONS {
        let router = version.host(CLIENTS, 1);
        let sent_by = |host| data(flow(TCP, (host, 1000), (version.host(FAR, 2), 80)));
        let about = |problem, host| error(problem, router, &sent_by(host), 100);
        let own = version.host(CLIENTS, OWN);
        let too_big = about(Problem::TooBig(1280), own);
        let last_hop = too_big.with(|ip| ip.ttl = 1);
        twin.expect(&too_big, Verdict::Linux, &last_hop);
        assert_eq!(twin.send_frame(in_pppoe(&too_big)).1, in_pppoe(&last_hop));
        twin.drops(
            &about(Problem::TooBig(1280), version.host(FAR, 1)),
            "ttl_expired",
        );
        twin.drops(&about(Problem::Unreachable, own), "default");
        let misquoted = about(Problem::TooBig(1280), router).with(|ip| ip.dst = own);
        twin.drops(&misquoted, "default");
    }
}
