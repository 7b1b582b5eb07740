//! Each kind of filter, as it comes and goes, under each function that forwards.

use std::net::UdpSocket;
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use twinpath_host::filters::Kind;
use twinpath_lab::{Namespace, require_program, scaled};

use super::packets::Datagram;
use super::{fast_and_via_linux, ignoring, nft, wait_for_filters};
use crate::fixture::*;

in_both_placements!(
    an_nftables_rule_holds,
    a_rule_holds_during_a_reload,
    an_iptables_legacy_rule_holds,
    an_ingress_chain_holds,
    a_shaper_holds,
    a_tc_filter_holds,
    forwarding_that_is_off_stays_off,
    a_drop_policy_has_one_outcome,
    an_ipsec_policy_holds_under_either_key,
    rp_filter_holds_and_is_left_alone,
    input_rules_keep_the_fast_path_and_see_whole_connections,
);

/// What the filters stop.
const FORBIDDEN: &str = "198.51.100.2:7001";
const FORBIDDEN_SERVICE: &str = "203.0.113.10:7001";

/// A chain that forwards, and where the client sends to reach the echo server and [`FORBIDDEN`].
pub(super) struct Forwarder {
    pub config: Config,
    pub open: &'static str,
    forbidden: &'static str,
}

pub(super) fn forwarders(placement: &'static str) -> [Forwarder; 3] {
    let open = BACKENDS[0][1];
    let routed = |function, tables: &str| Forwarder {
        config: Config {
            tables: tables.into(),
            ..Config::chain(placement, &[function])
        },
        open,
        forbidden: FORBIDDEN,
    };
    let services = service(SERVICES[0], &[open]) + &service(FORBIDDEN_SERVICE, &[FORBIDDEN]);
    [
        routed("router", ""),
        routed(
            "nat",
            "[nat]\ninside = ['192.0.2.0/24', '198.18.0.0/16']\naddresses = '203.0.113.1'",
        ),
        Forwarder {
            open: SERVICES[0],
            forbidden: FORBIDDEN_SERVICE,
            ..routed("balancer", &services)
        },
    ]
}

/// A socket that waits only as long as a packet can lag behind a later one.
fn listen(namespace: &Namespace, address: &str) -> Result<UdpSocket> {
    let address: std::net::SocketAddr = address.parse()?;
    let socket = namespace.run(|| Socket::new(Domain::for_address(address), Type::DGRAM, None))?;
    // Another test's child may hold the last one, between its fork and its exec.
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    let socket = UdpSocket::from(socket);
    socket.set_read_timeout(Some(scaled(Duration::from_millis(100))))?;
    Ok(socket)
}

impl Forwarder {
    /// Whether what `send` sends reaches [`FORBIDDEN`], while other traffic flows.
    fn lets_through(&self, net: &Network, send: impl FnOnce() -> Result<()>) -> Result<bool> {
        let server = listen(&net.servers, FORBIDDEN)?;
        send()?;
        net.udp(self.open)?.echo(16)?;
        Ok(server.recv(&mut [0]).is_ok())
    }

    fn leaks(&self, net: &Network) -> Result<bool> {
        self.lets_through(net, || net.udp(self.forbidden)?.send(&[0; 1000]))
    }

    fn is_fast(&self, net: &Network, twinpath: &Instance) -> Result<()> {
        twinpath.carries(self.config.placement, || {
            net.udp(self.open)?.echo(16).map(drop)
        })
    }
}

/// `add` makes a filter that stops 1000 bytes to [`FORBIDDEN`], and `remove` takes it away.
fn holds(forwarders: &[Forwarder], kind: Kind, add: &[&str], remove: &str) -> Result<()> {
    let net = Network::new()?;
    net.warm()?;
    let add = || add.iter().try_for_each(|it| run(&net.host, it).map(drop));
    add()?;
    let twinpath = Instance::start(&net.host, &forwarders[0].config)?;
    for it in forwarders {
        let is_obeyed = || {
            let slow = || twinpath.count("egress.slow_host_filter");
            let fast = || anyhow::Ok(twinpath.status()?.interfaces[0].engines);
            let (slow_before, before) = (slow()?, fast()?);
            assert!(!it.leaks(&net)?, "{}", it.config);
            assert!(slow()? >= slow_before + 2, "{}", it.config);
            let [before, after] =
                [before, fast()?].map(|it| [it.kernel, it.user].map(|it| it.verdicts.forwarded));
            assert_eq!(before, after, "{}", it.config);
            anyhow::Ok(())
        };
        twinpath.reload(&it.config)?;
        is_obeyed()?;

        twinpath.reload(&ignoring(&it.config))?;
        assert!(it.leaks(&net)?, "{}", it.config);
        it.is_fast(&net, &twinpath)?;
        twinpath.reload(&it.config)?;
        is_obeyed()?;

        run(&net.host, remove)?;
        wait_for_filters(&twinpath, &[])?;
        assert!(it.leaks(&net)?, "{}", it.config);
        it.is_fast(&net, &twinpath)?;

        add()?;
        wait_for_filters(&twinpath, &[kind])?;
        is_obeyed()?;
    }
    Ok(())
}

fn an_nftables_rule_holds(placement: &'static str) -> Result<()> {
    require_program!("nft");
    let add = [
        "nft add table inet host",
        "nft add chain inet host guard { type filter hook forward priority 0 ; }",
        "nft add rule inet host guard udp dport 7001 drop",
    ];
    holds(
        &forwarders(placement),
        Kind::Netfilter,
        &add,
        "nft flush chain inet host guard",
    )
}

fn a_rule_holds_during_a_reload(placement: &'static str) -> Result<()> {
    require_program!("nft");
    let net = Network::new()?;
    net.warm()?;
    let [router, ..] = forwarders(placement);
    let twinpath = Instance::start(&net.host, &router.config)?;
    let reload = SlowReload::begin(&twinpath, &router.config)?;

    assert!(router.leaks(&net)?);
    let rule = "chain guard { type filter hook forward priority 0; udp dport 7001 drop; }";
    nft(&net.host, &format!("table inet host {{ {rule}; }}"))?;
    eventually("the rule holds", || Ok(!router.leaks(&net)?))?;
    nft(&net.host, "delete table inet host")?;
    reload.finish()?;
    // The control thread has never seen the rule, and must lift it all the same.
    twinpath.wait_for_fast("the router", || net.udp(router.open)?.answers())
}

fn an_iptables_legacy_rule_holds(placement: &'static str) -> Result<()> {
    require_program!("iptables-legacy");
    let add = "iptables-legacy -w -A FORWARD -p udp --dport 7001 -j DROP";
    holds(
        &forwarders(placement)[..1],
        Kind::Netfilter,
        &[add],
        "iptables-legacy -w -F",
    )
}

fn an_ingress_chain_holds(placement: &'static str) -> Result<()> {
    require_program!("nft");
    let add = [
        "nft add table netdev host",
        "nft add chain netdev host guard { type filter hook ingress device in0 priority 0 ; }",
        "nft add rule netdev host guard udp dport 7001 drop",
    ];
    holds(
        &forwarders(placement)[1..2],
        Kind::Netfilter,
        &add,
        "nft delete table netdev host",
    )
}

/// A token bucket drops what is larger than its burst, which shows it without a stopwatch.
fn a_shaper_holds(placement: &'static str) -> Result<()> {
    require_program!("tc");
    let add = "tc qdisc add dev out0 root tbf rate 10mbit burst 600 latency 50ms";
    holds(
        &forwarders(placement),
        Kind::Qdisc,
        &[add],
        "tc qdisc del dev out0 root",
    )
}

fn a_tc_filter_holds(placement: &'static str) -> Result<()> {
    require_program!("tc");
    let add = [
        "tc qdisc replace dev out0 clsact",
        "tc filter add dev out0 egress protocol ip prio 99 u32 match ip dport 7001 0xffff \
         action mirred egress redirect dev lo",
    ];
    holds(
        &forwarders(placement)[2..],
        Kind::TcFilter,
        &add,
        "tc filter del dev out0 egress prio 99",
    )
}

/// Whether the first datagram to a service is answered, with cold neighbours and with warm ones.
fn answered(net: &Network, twinpath: &Instance, due: bool) -> Result<[bool; 2]> {
    let mut answers = [false; 2];
    net.in0.flush_neighbours()?;
    net.out0.flush_neighbours()?;
    for answer in &mut answers {
        twinpath.catch_up()?;
        let udp = net.udp(SERVICES[0])?;
        if !due {
            (udp.0).set_read_timeout(Some(scaled(Duration::from_millis(200))))?;
        }
        *answer = udp.echo(16).is_ok();
        Udp::connect(&net.host, BACKENDS[0][1])?.echo(16)?;
    }
    Ok(answers)
}

fn has_one_outcome(net: &Network, placement: &'static str, kind: Kind) -> Result<()> {
    let [.., balancer] = forwarders(placement);
    let twinpath = Instance::start(&net.host, &balancer.config)?;
    wait_for_filters(&twinpath, &[kind])?;
    assert_eq!(answered(net, &twinpath, false)?, [false; 2]);
    assert_eq!(fast_and_via_linux(&twinpath)?[0], 0);
    twinpath.reload(&ignoring(&balancer.config))?;
    assert_eq!(answered(net, &twinpath, true)?, [true; 2]);
    Ok(())
}

fn a_drop_policy_has_one_outcome(placement: &'static str) -> Result<()> {
    require_program!("nft");
    require_program!("iptables-legacy");
    for policy in [
        "nft add table ip host ; \
         add chain ip host guard { type filter hook forward priority 0 ; policy drop ; }",
        "iptables-legacy -w -P FORWARD DROP",
    ] {
        let net = Network::new()?;
        run(&net.host, policy)?;
        has_one_outcome(&net, placement, Kind::Netfilter)?;
    }
    Ok(())
}

fn forwarding_that_is_off_stays_off(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    net.host.set_sysctl("net.ipv4.ip_forward", "0")?;
    has_one_outcome(&net, placement, Kind::ForwardingOff)
}

fn an_ipsec_policy_holds_under_either_key(placement: &'static str) -> Result<()> {
    require_program!("ip");
    let net = Network::new()?;
    net.warm()?;
    let add = |selector| {
        let tunnel = "tmpl src 198.51.100.1 dst 198.51.100.2 proto esp mode tunnel";
        run(
            &net.host,
            &format!("ip xfrm policy add {selector} {tunnel}"),
        )
    };
    let outward = "src 192.0.2.0/24 dst 198.51.100.2/32 dir out";
    let inward = "src 192.0.2.0/24 dst 0.0.0.0/0 proto udp dport 7001 dir fwd";
    let forwarders = forwarders(placement);
    add(outward)?;
    let twinpath = Instance::start(&net.host, &forwarders[0].config)?;
    for it in &forwarders {
        for next in [inward, outward] {
            for config in [it.config.clone(), ignoring(&it.config)] {
                twinpath.reload(&config)?;
                assert!(!it.leaks(&net)?, "{config}");
                it.is_fast(&net, &twinpath)?;
            }
            run(&net.host, "ip xfrm policy flush")?;
            wait_for_filters(&twinpath, &[])?;
            assert!(it.leaks(&net)?, "{}", it.config);
            add(next)?;
            wait_for_filters(&twinpath, &[Kind::Ipsec])?;
        }
    }
    Ok(())
}

fn rp_filter_holds_and_is_left_alone(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    net.warm()?;
    net.host.add_route("192.0.2.128/25", "198.51.100.3")?;
    let wire = net.client_link.port()?;
    let set = |value| net.host.set_sysctl("net.ipv4.conf.in0.rp_filter", value);
    net.host.set_sysctl("net.ipv4.conf.all.rp_filter", "0")?;
    set("1")?;
    let forwarders = forwarders(placement);
    let twinpath = Instance::start(&net.host, &forwarders[0].config)?;
    for it in &forwarders {
        // A source that is behind the other interface, and one that is nowhere.
        let passing = || {
            let passes = |source: &str| {
                let from = (source.parse::<std::net::IpAddr>()?, fastrand::u16(1024..));
                let forged = Datagram::udp(from.into(), it.forbidden.parse()?, b"forged");
                let frames = forged.frames([net.in0.mac(), net.client_link.mac()], 0);
                it.lets_through(&net, || wire.send(&frames[0]))
            };
            anyhow::Ok([passes("192.0.2.200")?, passes("198.18.0.1")?])
        };
        for config in [ignoring(&it.config), it.config.clone()] {
            twinpath.reload(&config)?;
            assert_eq!(passing()?, [false; 2], "{config}");
            it.is_fast(&net, &twinpath)?;
        }
        for (key, value) in [("rp_filter", "1"), ("accept_local", "0")] {
            let key = format!("net.ipv4.conf.in0.{key}");
            assert_eq!(net.host.sysctl(&key)?.trim(), value, "{key}");
        }
        for (value, due) in [("2", [true, false]), ("0", [true; 2]), ("1", [false; 2])] {
            set(value)?;
            let what = format!("rp_filter = {value} holds for {}", it.config);
            // Linux judges what twinpath objects to, so its verdict alone could hide an old setting.
            let objections = due.iter().filter(|passes| !**passes).count() as u64;
            let objected = || twinpath.count("egress.slow_rp_filter");
            eventually(&what, || {
                let before = objected()?;
                let passed = passing()?;
                Ok(passed == due && objected()? - before == objections)
            })?;
        }
    }
    Ok(())
}

fn input_rules_keep_the_fast_path_and_see_whole_connections(placement: &'static str) -> Result<()> {
    require_program!("nft");
    const LOCAL: [&str; 2] = ["203.0.113.11:80", "198.51.100.1:8080"];
    let net = Network::new()?;
    net.warm()?;
    let _local = Servers::on(&net.host, [(7, LOCAL[1])])?;
    nft(
        &net.host,
        "table ip host {
            chain input {
                type filter hook input priority 0; policy drop
                ct state established accept
                ct state new tcp dport 8080 tcp flags syn / syn,ack accept
            }
            chain output { type filter hook output priority 0; policy drop; ct state established accept; }
            chain forward { type filter hook forward priority 0; }
        }",
    )?;
    let [.., mut balancer] = forwarders(placement);
    balancer.config.tables += &service(LOCAL[0], &LOCAL[1..]);
    let twinpath = Instance::start(&net.host, &balancer.config)?;
    assert_eq!(twinpath.status()?.host_filters, []);
    balancer.is_fast(&net, &twinpath)?;
    assert_eq!(net.tcp(LOCAL[0])?.exchange(20_000, 20_000)?, 7);
    Ok(())
}
