//! Links, policy, neighbours, and what `update` reports.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use libbpf_rs::{Program, Xdp, XdpFlags, libbpf_sys};

use super::*;

const MAC: Mac = [2, 0, 0, 0, 0, 7];

#[test]
fn links_are_described() {
    let host = host!();
    let mut mirror = host.mirror();
    // The library's parser for links fails on this alias.
    let mut alias = host.ns.command(&host.ip);
    alias
        .args(["link", "set", "e1", "alias"])
        .arg(OsStr::from_bytes(b"caf\xe9"));
    assert!(alias.status().unwrap().success());
    host.peers[2].set_down().unwrap();
    host.ip("link property add dev e1 altname uplink-with-a-long-name
        link set e1 mtu 1400 address 02:00:00:00:00:07
        link add br0 type bridge
        link set e2 master br0 arp off
        link add mv0 link e3 type macvlan
        link add q0 numrxqueues 8 numtxqueues 8 type veth peer q1 numrxqueues 8 numtxqueues 8");
    let mut ethtool = host.ns.command(twinpath_lab::require_program!("ethtool"));
    assert!(
        ethtool
            .args(["-L", "q0", "rx", "3"])
            .status()
            .unwrap()
            .success()
    );
    assert!(settle(&mut mirror).devices);

    let links = mirror.links();
    let link = |name| links.named(name).unwrap();
    let e1 = link("uplink-with-a-long-name");
    assert_eq!(
        (e1.name.as_str(), e1.ifindex, e1.mac, e1.mtu),
        ("e1", host.links[1].index(), MAC, 1400)
    );
    assert_eq!(
        (e1.up, e1.carrier, e1.ethernet, e1.noarp),
        (true, true, true, false)
    );
    assert_eq!(
        (e1.kind, e1.master, e1.lower, e1.xdp_program),
        (LinkKind::Veth, None, None, None)
    );
    assert_eq!(e1.addresses[0].net.to_string(), "10.0.1.1/24");
    let e2 = link("e2");
    assert_eq!(
        (e2.up, e2.carrier, e2.noarp, e2.master),
        (true, false, true, Some(link("br0").ifindex))
    );
    assert_eq!(link("br0").kind, LinkKind::Bridge);
    assert_eq!(link("mv0").lower, Some(link("e3").ifindex));
    assert_eq!(
        (link("q0").rx_queues, link("q0").lower, link("q0").up),
        (3, None, false)
    );
    assert!(!link("lo").ethernet);
    assert_eq!(
        links.named("rb0").unwrap_err().to_string(),
        "there is no interface \"rb0\"\nhelp: did you mean \"br0\"? \
         this network namespace has: lo, e0, e1, e2, e3, br0, mv0, q1, q0"
    );
    let error = links.named("\x1b[2Jwlan").unwrap_err().to_string();
    assert!(
        !error.contains('\x1b') && !error.contains("did you mean"),
        "{error}"
    );
}

#[test]
fn an_xdp_program_is_seen() {
    let host = host!();
    let pass = [(bpf::MOVE, 0, libbpf_sys::XDP_PASS), (bpf::EXIT, 0, 0)];
    let program = bpf::load(libbpf_sys::BPF_PROG_TYPE_XDP, c"", &pass).unwrap();
    let mut mirror = host.mirror();
    let ifindex = host.links[1].index();
    host.ns
        .run(|| Xdp::new(program.as_fd()).attach(ifindex as i32, XdpFlags::NONE))
        .unwrap();
    let id = Program::id_from_fd(program.as_fd()).unwrap();
    follow(&mut mirror, |mirror| {
        mirror.links().get(ifindex).unwrap().xdp_program == Some(id)
    });
}

#[test]
fn icmp_errors_come_from_the_best_address() {
    let host = host!();
    host.ip("address add 10.0.1.9/24 dev e1
        address add fd00:1::9/64 dev e1 preferred_lft 0
        address del 10.0.2.1/24 dev e2
        address del fd00:2::1/64 dev e2");
    let mirror = host.mirror();
    let sources = |n: usize| {
        [Family::V4, Family::V6].map(|f| mirror.links().icmp_source(host.links[n].index(), f))
    };
    assert_eq!(sources(1), [Some(ip("10.0.1.1")), Some(ip("fd00:1::1"))]);
    assert_eq!(sources(2), [Some(ip("10.0.0.1")), Some(ip("fd00::1"))]);
}

#[test]
fn only_real_changes_are_reported() {
    let host = host!();
    host.ip(
        "route add 198.18.0.0/16 via 10.0.1.2\nneigh add 10.0.1.7 lladdr 02:00:00:00:00:07 dev e1",
    );
    let mut mirror = host.mirror();
    settle(&mut mirror);
    host.ip("link set e1 txqueuelen 77
        address change fd00:1::1/64 dev e1 nodad
        route add 198.18.0.0/16 via 10.0.2.2 metric 9
        route add 198.19.0.0/16 via 10.0.2.2 table 7
        nexthop add id 1 dev e1
        neigh replace 10.0.1.7 lladdr 02:00:00:00:00:07 dev e1 nud stale");
    assert_eq!(settle(&mut mirror), Changes::default());
    host.ip("route del 198.18.0.0/16 via 10.0.1.2");
    let changes = settle(&mut mirror);
    assert!(changes.routes && !changes.devices);
}

#[test]
fn policy_rules_are_reported() {
    let host = host!();
    let mut mirror = host.mirror();
    assert!(mirror.policy().is_empty(), "{:?}", mirror.policy());
    host.ip(
        "rule add pref 10 from 10.0.1.0/24 iif e1 fwmark 5 lookup 1000
        rule add pref 20 not to 10.9.0.0/16 prohibit
        rule del pref 32767",
    );
    assert!(
        host.try_ip(
            &["-6"],
            "rule add pref 32766 lookup main suppress_prefixlength 0"
        )
        .status
        .success()
    );
    assert!(follow(&mut mirror, |mirror| mirror.policy().len() == 4).devices);
    assert_eq!(
        mirror.policy(),
        [
            "IPv4 has the policy rule `10: iif e1 fwmark 0x5 from 10.0.1.0/24 lookup 1000`",
            "IPv4 has the policy rule `20: not to 10.9.0.0/16 prohibit`",
            "IPv6 has the policy rule `32766: suppress_prefixlength 0 lookup main`",
            "IPv4 lacks the default rule `32767: lookup default`",
        ]
    );
}

#[test]
fn neighbours_appear_change_and_go() {
    let host = host!();
    let mut mirror = host.mirror();
    for address in ["10.0.1.7", "fd00:1::7"] {
        let key = (host.links[1].index(), ip(address));
        let other = [2, 0, 0, 0, 0, 8];
        let mut step = |command: &str, expected: Option<Neighbour>| {
            host.ip(&format!("neigh {command} {address} dev e1"));
            follow(&mut mirror, |mirror| {
                mirror.neighbours().get(&key) == expected.as_ref()
            })
            .neighbours
        };
        let known = |mac, stale| Some(Neighbour { mac, stale });
        assert_eq!(
            step(
                "add lladdr 02:00:00:00:00:07 nud reachable",
                known(MAC, false)
            ),
            [(key, Some(MAC))]
        );
        assert_eq!(step("change nud stale", known(MAC, true)), []);
        assert_eq!(
            step(
                "change lladdr 02:00:00:00:00:08 nud noarp",
                known(other, false)
            ),
            [(key, Some(other))]
        );
        assert_eq!(step("change nud failed", None), [(key, None)]);
        assert_eq!(
            step("replace lladdr 02:00:00:00:00:07", known(MAC, false)),
            [(key, Some(MAC))]
        );
        assert_eq!(step("del", None), [(key, None)]);
    }
    host.ip("neigh add 10.0.2.7 lladdr 02:00:00:00:00:07 dev e2");
    follow(&mut mirror, |mirror| !mirror.neighbours().is_empty());
    host.ip("link del e2");
    follow(&mut mirror, |mirror| mirror.neighbours().is_empty());
}

#[test]
fn refresh_resolves_and_confirms_but_spares_what_others_own() {
    let host = host!();
    host.ns
        .set_sysctl("net.ipv4.neigh.e1.delay_first_probe_time", "0")
        .unwrap();
    host.ns
        .set_sysctl("net.ipv6.neigh.e1.delay_first_probe_time", "0")
        .unwrap();
    let (ifindex, mac) = (host.links[1].index(), host.peers[1].mac());
    let mut mirror = host.mirror();
    for address in ["10.0.1.2", "fd00:1::2"] {
        let is = |stale| {
            move |m: &Mirror| {
                m.neighbours().get(&(ifindex, ip(address))) == Some(&Neighbour { mac, stale })
            }
        };
        mirror.refresh(ifindex, ip(address)).unwrap();
        follow(&mut mirror, is(false));
        host.ip(&format!("neigh change {address} dev e1 nud stale"));
        follow(&mut mirror, is(true));
        mirror.refresh(ifindex, ip(address)).unwrap();
        follow(&mut mirror, is(false));
    }

    // The mirror has not heard of these.
    host.ip("neigh add 10.0.2.7 lladdr 02:00:00:00:00:07 dev e2
        neigh add 10.0.2.8 lladdr 02:00:00:00:00:07 dev e2 nud stale extern_learn");
    let before = host.ip("neigh show dev e2");
    for address in ["10.0.2.7", "10.0.2.8"] {
        mirror.refresh(host.links[2].index(), ip(address)).unwrap();
    }
    assert_eq!(host.ip("neigh show dev e2"), before);
    mirror.refresh(9999, ip("10.0.2.7")).unwrap();
}

#[test]
fn an_overflow_by_100k_routes_loses_nothing() {
    const ROUTES: u32 = 100_000;
    let host = host!();
    host.ip("neigh add 10.0.1.7 lladdr 02:00:00:00:00:07 dev e1");
    let mut mirror = host.mirror();
    settle(&mut mirror);
    let before = mirror.routes().count();
    let mut script = String::new();
    for n in 0..ROUTES {
        script += &format!(
            "route add {} via 10.0.2.2\n",
            std::net::Ipv4Addr::from(0xc612_0000 + n)
        );
    }
    host.ip(
        &(script + "neigh del 10.0.1.7 dev e1\nneigh add 10.0.1.8 lladdr 02:00:00:00:00:07 dev e1")
    );
    let sockets = host
        .ns
        .run(|| std::fs::read_to_string("/proc/thread-self/net/netlink"))
        .unwrap();
    let mut drops = sockets
        .lines()
        .skip(1)
        .map(|line| line.split_whitespace().nth(8).unwrap());
    assert!(
        drops.any(|count| count != "0"),
        "no socket overflowed:\n{sockets}"
    );

    let changes = follow(&mut mirror, |mirror| {
        mirror.routes().count() == before + ROUTES as usize
    });
    let key = |address| (host.links[1].index(), ip(address));
    assert_eq!(
        changes.neighbours,
        [(key("10.0.1.7"), None), (key("10.0.1.8"), Some(MAC))]
    );

    // Linux announces none of these removals.
    host.ip("address del 10.0.2.1/24 dev e2");
    follow(&mut mirror, |mirror| mirror.routes().count() < before);
}

#[test]
fn among_many_routes_a_device_that_none_uses_leaves_them_alone() {
    let host = host!();
    let route = |n| {
        format!(
            "route add {} via 10.0.2.2\n",
            std::net::Ipv4Addr::from(0xc612_0000_u32 + n)
        )
    };
    host.ip(&(0..10_000).map(route).collect::<String>());
    let mut mirror = host.mirror();
    settle(&mut mirror);
    let mut hear = |commands| {
        host.ip(commands);
        // The listener hears once of the notifications, once of a dump, and amid one of the routes.
        let (mut calls, mut was_behind) = (0, false);
        while is_readable(&mirror, scaled(Duration::from_millis(500))) {
            let mut count = 0;
            let tell = |news: News| (count, was_behind) = (count + 1, was_behind || news.is_behind);
            mirror.update_with(true, tell).unwrap();
            calls = count.max(calls);
        }
        (
            calls > 2,
            was_behind,
            mirror.links().named("br0").is_ok(),
            mirror.routes().count() > 10_000,
        )
    };
    assert_eq!(hear("link add br0 type bridge"), (false, false, true, true));
    assert_eq!(
        hear("link set e2 txqueuelen 77"),
        (false, false, true, true)
    );
    assert_eq!(
        hear("address add 10.0.2.9/24 dev e2"),
        (true, false, true, true)
    );
    let (_, was_behind, _, has_many) = hear("link set e2 down");
    assert!(was_behind && !has_many);
}
