//! The flattened table against Linux's own answers.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;

use fastrand::Rng;

use super::*;

/// Nested, so that tables and prefixes shadow one another, each with an address
/// that it is the longest match for.
const PREFIXES: [[(&str, &str); 5]; 2] = [
    [
        ("0.0.0.0/0", "192.0.2.9"),
        ("198.18.0.0/15", "198.19.0.9"),
        ("198.18.0.0/20", "198.18.9.9"),
        ("198.18.1.0/24", "198.18.1.9"),
        ("198.18.1.1/32", "198.18.1.1"),
    ],
    [
        ("::/0", "3fff::9"),
        ("2001:db8::/32", "2001:db8:9::9"),
        ("2001:db8::/48", "2001:db8:0:9::9"),
        ("2001:db8:0:1::/64", "2001:db8:0:1::9"),
        ("2001:db8:0:1::1/128", "2001:db8:0:1::1"),
    ],
];
const CONNECTED: [&str; 8] = [
    "10.0.1.1",
    "10.0.1.7",
    "10.0.2.255",
    "10.0.3.7",
    "fd00:1::1",
    "fd00:1::7",
    "fd00:2::",
    "fd00:3::7",
];
/// Enough flows for each hop of a multipath route to get some.
const FLOWS: usize = 200;

/// What becomes of packets to one address: "local", or each link and gateway used.
/// Empty if they are refused.
type Fate = BTreeSet<String>;

fn mirrored_fate(mirror: &Mirror, address: &str) -> Fate {
    match lookup(mirror, address) {
        None | Some(Target::Linux) => Fate::new(),
        Some(Target::Local) => ["local".to_owned()].into(),
        Some(Target::Via(hops)) => hops
            .iter()
            .map(|hop| {
                format!(
                    "{} {:?}",
                    mirror.links().get(hop.ifindex).unwrap().name,
                    hop.gateway
                )
            })
            .collect(),
    }
}

fn real_fates(host: &Host, addresses: &[&str]) -> HashMap<String, Fate> {
    let mut script = String::new();
    for address in addresses {
        let network = if ip(address).is_ipv4() {
            "10.0.0."
        } else {
            "fd00::"
        };
        for flow in 2..2 + FLOWS {
            writeln!(script, "route get {address} from {network}{flow} iif e0").unwrap();
        }
    }
    let mut fates = HashMap::<_, Fate>::new();
    let output = host.try_ip(&["-json"], &script).stdout;
    for answer in serde_json::Deserializer::from_slice(&output).into_iter::<serde_json::Value>() {
        let route = &answer.unwrap()[0];
        let gateway = route["gateway"]
            .as_str()
            .or(route["via"]["host"].as_str())
            .map(ip);
        let fate = match route["type"].as_str() {
            Some("local" | "broadcast" | "anycast") => "local".to_owned(),
            None => format!("{} {gateway:?}", route["dev"].as_str().unwrap()),
            Some(_) => continue,
        };
        fates
            .entry(route["dst"].as_str().unwrap().to_owned())
            .or_default()
            .insert(fate);
    }
    fates
}

fn random_hop(rng: &mut Rng, v6: bool) -> String {
    let (link, last) = (rng.u8(1..4), rng.u8(2..4));
    if v6 {
        format!("via fd00:{link}::{last} dev e{link}")
    } else {
        format!("via 10.0.{link}.{last} dev e{link}")
    }
}

fn random_route(rng: &mut Rng, v6: bool) -> String {
    let prefix = rng.choice(PREFIXES[usize::from(v6)]).unwrap().0;
    // A short IPv4 prefix in the local table makes the mirror defer to Linux.
    let table = match rng.u8(..12) {
        0 if (v6 && prefix != "::/0") || prefix.ends_with("8.1.1/32") => "local",
        1 | 2 => "default",
        3 => "1000",
        _ => "main",
    };
    let key = format!("{prefix} table {table} metric {}", rng.u8(1..4));
    let verb = rng.choice(["add", "append", "prepend", "replace"]).unwrap();
    match rng.u8(..16) {
        0..=2 => format!("route del {key}"),
        3 => format!("route del {prefix} {}", random_hop(rng, v6)),
        4 => format!("route del {prefix} table {table}"),
        5 => format!(
            "route {verb} {} {key}",
            rng.choice(["blackhole", "unreachable", "prohibit"])
                .unwrap()
        ),
        6 => format!("route {verb} {key} dev e{}", rng.u8(1..4)),
        7 | 8 => format!(
            "route {verb} {key} nhid {}",
            10 * u8::from(v6) + rng.u8(1..6)
        ),
        9 | 10 => format!(
            "route {verb} {key} nexthop {} weight 2 nexthop {}",
            random_hop(rng, v6),
            random_hop(rng, v6)
        ),
        11 if v6 => format!(
            "route {verb} {key} {} pref {}",
            random_hop(rng, v6),
            rng.choice(["low", "high"]).unwrap()
        ),
        11 => format!("route {verb} {key} via inet6 fd00:1::2 dev e1"),
        _ => format!("route {verb} {key} {}", random_hop(rng, v6)),
    }
}

/// Makes one change, which Linux may refuse, and says what it was.
fn random_change(rng: &mut Rng, host: &Host) -> String {
    let (v6, n) = (rng.bool(), rng.usize(1..4));
    let base = 10 * usize::from(v6);
    let command = match rng.u8(..40) {
        0 => format!("link set e{n} down"),
        1 => format!("address del 10.0.{n}.1/24 dev e{n}"),
        2 => {
            host.peers[n].set_down().unwrap();
            return format!("p{n} down");
        }
        3..=8 => {
            host.peers[n].set_up().unwrap();
            format!(
                "link set e{n} up\naddress replace 10.0.{n}.1/24 dev e{n}\naddress replace fd00:{n}::1/64 dev e{n} nodad"
            )
        }
        9 => {
            let mode = rng.u8(..2).to_string();
            host.ns
                .set_sysctl("net.ipv4.nexthop_compat_mode", &mode)
                .unwrap();
            return format!("nexthop_compat_mode={mode}");
        }
        12..=15 => format!("nexthop replace id {} {}", base + n, random_hop(rng, v6)),
        16 | 17 => format!(
            "nexthop replace id {} group {}/{},2",
            base + rng.usize(4..6),
            base + n,
            base + n % 3 + 1
        ),
        18 => format!("nexthop del id {}", base + n),
        _ => random_route(rng, v6),
    };
    host.try_ip(&[], &command);
    command
}

#[test]
fn random_changes_give_the_answers_of_ip_route_get() {
    let addresses: Vec<_> = PREFIXES
        .iter()
        .flatten()
        .map(|(_, address)| *address)
        .chain(CONNECTED)
        .collect();
    let mut kinds_seen = BTreeSet::new();
    for seed in 1..=3 {
        let host = host!();
        // Not changed later: Linux would go on hashing flows to a hop that it
        // then reports as dead, until the link's next event.
        for key in [
            "ipv4.conf.e1",
            "ipv4.conf.e2",
            "ipv6.conf.e2",
            "ipv6.conf.e3",
        ] {
            host.ns
                .set_sysctl(&format!("net.{key}.ignore_routes_with_linkdown"), "1")
                .unwrap();
        }
        let mut mirror = host.mirror();
        let mut rng = Rng::with_seed(seed);
        let mut history = Vec::new();
        for _ in 0..50 {
            history.extend((0..rng.usize(1..8)).map(|_| random_change(&mut rng, &host)));
            loop {
                while is_readable(&mirror, Duration::from_millis(10)) {
                    mirror.update().unwrap();
                }
                let mut real = real_fates(&host, &addresses);
                let mut fates = addresses.iter().map(|&address| {
                    (
                        address,
                        mirrored_fate(&mirror, address),
                        real.remove(address).unwrap_or_default(),
                    )
                });
                let Some((address, mirrored, real)) =
                    fates.find(|(_, mirrored, real)| mirrored != real)
                else {
                    break;
                };
                // Linux may act on a lost carrier a second late.
                assert!(
                    is_readable(&mirror, scaled(Duration::from_secs(3))),
                    "seed {seed}: {address} goes to {real:?}, not {mirrored:?}, after\n{}\nwith\n{}",
                    history.join("\n"),
                    host.ip("route show table all\nnexthop show"),
                );
            }
            kinds_seen.extend(
                addresses
                    .iter()
                    .map(|address| mirrored_fate(&mirror, address).len().min(2)),
            );
        }
    }
    assert_eq!(
        kinds_seen,
        [0, 1, 2].into(),
        "refused, single and multipath"
    );
}

#[test]
fn routes_without_carrier_count_until_linux_is_told_to_ignore_them() {
    let host = host!();
    host.peers[1].set_down().unwrap();
    let mut mirror = host.mirror();
    settle(&mut mirror);
    for (family, address) in [("ipv4", "10.0.1.255"), ("ipv6", "fd00:1::7")] {
        assert!(lookup(&mirror, address).is_some(), "{address}");
        host.ns
            .set_sysctl(
                &format!("net.{family}.conf.e1.ignore_routes_with_linkdown"),
                "1",
            )
            .unwrap();
        follow(&mut mirror, |mirror| lookup(mirror, address).is_none());
    }
}

#[test]
fn hops_carry_their_weight_and_mtu() {
    let host = host!();
    host.ns
        .set_sysctl("net.ipv4.nexthop_compat_mode", "0")
        .unwrap();
    host.ip("nexthop add id 1 via 10.0.1.2 dev e1
        nexthop add id 2 via fd00:2::2 dev e2
        nexthop add id 3 group 1,256/2,3
        route add 198.18.1.0/24 nhid 3 mtu 1300
        route add 198.18.2.0/24 mtu 1300 nexthop via 10.0.1.2 weight 256 nexthop via inet6 fd00:2::2 weight 3");
    let hop = |link: usize, gateway, weight| NextHop {
        ifindex: host.links[link].index(),
        gateway: Some(ip(gateway)),
        weight,
        mtu: Some(1300),
    };
    let expected = Target::Via(vec![hop(1, "10.0.1.2", 256), hop(2, "fd00:2::2", 3)]);
    let mirror = host.mirror();
    assert_eq!(lookup(&mirror, "198.18.1.1"), Some(&expected));
    assert_eq!(lookup(&mirror, "198.18.2.1"), Some(&expected));
}

#[test]
fn what_the_fast_path_cannot_do_is_left_to_linux() {
    let host = host!();
    host.ip("route add default via 10.0.1.2
        route add ::/0 via fd00:1::2
        route add throw 198.18.1.0/24
        route add 198.18.2.0/24 via 10.0.1.2
        route add 198.18.2.0/24 tos 0x10 via 10.0.2.2 metric 9
        nexthop add id 1 blackhole
        route add 198.18.3.0/24 nhid 1
        route add 3fff::/48 via fd00:1::2
        route add local 198.19.0.0/16 dev lo
        route add 198.19.1.0/24 via 10.0.1.2
        route add 224.1.0.0/16 dev e1");
    let blackhole = "nexthop add id 9 blackhole\nroute append 3fff::/48 nhid 9";
    assert!(host.try_ip(&["-6"], blackhole).status.success());
    let mut deferred = vec![
        "3fff::1",
        "198.18.1.1",
        "198.18.2.1",
        "198.18.3.1",
        "198.19.1.1",
        "224.1.1.1",
        "255.255.255.255",
        "ff02::1",
        "fe80::7",
    ];
    for (needs_kernel_option, address) in [
        (
            "route add 2001:db8::/32 from fd00::/64 via fd00:2::2",
            "2001:db8::1",
        ),
        (
            "route add 198.18.4.0/24 encap ip id 1 dst 10.0.2.2 dev e1",
            "198.18.4.1",
        ),
        (
            "nexthop add id 2 encap ip id 1 dst 10.0.2.2 dev e1\nroute add 198.18.5.0/24 nhid 2",
            "198.18.5.1",
        ),
    ] {
        if host.try_ip(&[], needs_kernel_option).status.success() {
            deferred.push(address);
        } else {
            twinpath_lab::skip::report(&format!(
                "one case: this kernel refuses `{needs_kernel_option}`"
            ));
        }
    }
    let mirror = host.mirror();
    for address in deferred {
        assert_eq!(lookup(&mirror, address), Some(&Target::Linux), "{address}");
    }
    assert_eq!(lookup(&mirror, "198.19.2.1"), Some(&Target::Local));
    assert!(matches!(
        lookup(&mirror, "198.18.9.1"),
        Some(Target::Via(_))
    ));
}

#[test]
fn an_expired_route_goes_before_linux_collects_it() {
    let host = host!();
    host.ns
        .set_sysctl("net.ipv6.route.gc_interval", "600")
        .unwrap();
    let mut mirror = host.mirror();
    host.ip("route add 2001:db8::/32 via fd00:1::2 expires 3");
    follow(&mut mirror, |mirror| {
        lookup(mirror, "2001:db8::1").is_some()
    });
    follow(&mut mirror, |mirror| {
        lookup(mirror, "2001:db8::1").is_none()
    });
}

#[test]
fn churn_during_a_dump_loses_no_other_route() {
    const STABLE: usize = 5000;
    let host = host!();
    let routes = |verb: &str, network: &str, count| {
        (0..count).fold(String::new(), |script, n| {
            script + &format!("route {verb} {network}:{n:x}::/48 dev e1\n")
        })
    };
    host.ip(&routes("add", "3fff:0", STABLE));
    let mut mirror = host.mirror();
    let stable: ipnet::IpNet = "3fff::/32".parse().unwrap();
    let churn = routes("add", "2001:db8", 1000) + &routes("del", "2001:db8", 1000);
    // Short of an overflow, after which the mirror has only the dump to go by.
    for _ in 0..20 {
        std::thread::scope(|scope| {
            let churning = scope.spawn(|| host.ip(&churn));
            while !churning.is_finished() {
                if is_readable(&mirror, Duration::from_millis(10))
                    && mirror.update().unwrap().routes
                {
                    let kept = mirror
                        .routes()
                        .iter()
                        .filter(|route| stable.contains(&route.prefix));
                    assert_eq!(kept.count(), STABLE);
                }
            }
        });
        mirror.update().unwrap();
    }
    settle(&mut mirror);
    assert!(mirror.routes().iter().eq(host.mirror().routes().iter()));
}

#[test]
fn without_a_dump_the_routes_are_right_or_left_to_linux() {
    let mut verdicts = BTreeSet::new();
    for seed in 1..=3 {
        let host = host!();
        let (mut mirror, mut rng, mut history) = (host.mirror(), Rng::with_seed(seed), Vec::new());
        for round in 0..200 {
            history.push(random_change(&mut rng, &host));
            let mut is_behind = false;
            loop {
                let right = host.mirror();
                (mirror.update_with(false, |news| is_behind = news.is_behind)).unwrap();
                let addresses = PREFIXES.iter().flatten().map(|(_, address)| *address);
                let mut ways = addresses.map(|it| (it, lookup(&mirror, it), lookup(&right, it)));
                let wrong =
                    ways.find(|(_, said, real)| said != real && *said != Some(&Target::Linux));
                let Some((address, said, real)) = wrong.filter(|_| !is_behind) else {
                    break;
                };
                // Linux acts on a lost carrier in its own time, and announces it after.
                let mut events = [PollFd::new(mirror.events(), PollFlags::POLLIN)];
                assert!(
                    poll(&mut events, 3000_u16).unwrap() > 0,
                    "seed {seed}: {address} goes to {real:?}, not {said:?}, after\n{}",
                    history.join("\n"),
                );
            }
            verdicts.insert(is_behind);
            if is_behind || round % 4 == 0 {
                mirror = host.mirror();
            }
        }
    }
    assert_eq!(verdicts.len(), 2);
}

#[test]
fn what_a_routing_daemon_does_needs_no_dump() {
    let host = host!();
    let mut mirror = host.mirror();
    settle(&mut mirror);
    for commands in [
        "route add 198.18.1.0/24 via 10.0.1.2 metric 20",
        "route add blackhole 198.18.1.0/24 metric 10",
        "route del 198.18.1.0/24 metric 10",
        "route replace 198.18.1.0/24 metric 20 nexthop via 10.0.1.2 nexthop via 10.0.2.2",
        "nexthop add id 1 via 10.0.3.2 dev e3\nroute replace 198.18.1.0/24 metric 20 nhid 1",
        "route del 198.18.1.0/24\nnexthop del id 1",
        "route add 2001:db8::/48 nexthop via fd00:1::2 nexthop via fd00:2::2",
        "route replace 2001:db8::/48 via fd00:3::2",
        "route del 2001:db8::/48",
    ] {
        host.ip(commands);
        let mut changed = Vec::new();
        let tell = |news: News| {
            assert!(!news.is_behind, "{commands}");
            changed.extend_from_slice(news.changed);
        };
        assert!(mirror.update_with(false, tell).unwrap().routes);
        assert_eq!(changed.len(), 1, "{commands}");
        assert!(!mirror.is_dump_due(), "{commands}");
        let right = host.mirror();
        assert!(
            mirror.routes().iter().eq(right.routes().iter()),
            "{commands}"
        );
    }
}
