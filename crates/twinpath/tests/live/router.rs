//! `router`, and how it follows Linux's routes and neighbours.

use std::collections::BTreeSet;

use anyhow::Context;
use twinpath_lab::{Mac, PacketPort, require_program};

use crate::fixture::*;

in_both_placements!(
    ping_and_tcp_are_routed,
    the_end_of_the_ttl_is_reported,
    routes_and_neighbours_are_followed,
    no_old_route_is_used_while_a_reload_compiles,
    multipath_routes_use_every_hop,
    a_neighbour_that_changed_its_mac_is_found_again,
    policy_rules_are_reported_and_obeyed,
);

const GATEWAYS: [Mac; 3] = [
    [2, 0, 0, 0, 0, 10],
    [2, 0, 0, 0, 0, 11],
    [2, 0, 0, 0, 0, 12],
];
/// A distant network of each IP version, and its hosts less their number.
const DISTANT: [(&str, &str); 2] = [
    ("198.18.0.0/16", "198.18.0."),
    ("2001:db8:9::/48", "2001:db8:9::"),
];

fn start(placement: &'static str) -> Result<(Network, Instance)> {
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::chain(placement, &["router"]))?;
    net.warm()?;
    Ok((net, twinpath))
}

/// Makes up the gateways 10 and 11 behind `out0`, and gives a view of what is sent to them.
fn add_gateways(net: &Network) -> Result<PacketPort> {
    for prefix in BACK {
        net.out0
            .add_neighbour(&format!("{prefix}10"), GATEWAYS[0])?;
        net.out0
            .add_neighbour(&format!("{prefix}11"), GATEWAYS[1])?;
    }
    net.server_link.port()
}

fn socket_address(host: &str) -> Result<String> {
    Ok(std::net::SocketAddr::new(host.parse()?, 7).to_string())
}

/// Which gateway gets a datagram for `host`.
fn gateway_to(net: &Network, wire: &PacketPort, host: &str) -> Result<usize> {
    net.udp(&socket_address(host)?)?.send(b"which way?")?;
    let frame = wire.recv_matching(PATIENCE, |frame| frame.ends_with(b"which way?"))?;
    let frame = frame.with_context(|| format!("nothing was sent on to {host}"))?;
    let gateway = GATEWAYS.iter().position(|mac| frame.starts_with(mac));
    gateway.context("it went to no gateway")
}

fn ping_and_tcp_are_routed(placement: &'static str) -> Result<()> {
    require_program!("ping");
    let (net, twinpath) = start(placement)?;
    twinpath.carries(placement, || {
        for (prefix, backends) in BACK.iter().zip(BACKENDS) {
            let answer = ping(&net.client, &format!("{prefix}2"))?;
            assert!(answer.contains("ttl=63"), "{answer}");
            net.tcp(backends[0])?.exchange(large() / 8, large() / 8)?;
        }
        Ok(())
    })?;
    // The host's addresses, on the far side too, are not routed.
    for prefix in [FRONT, BACK].concat() {
        let answer = ping(&net.client, &format!("{prefix}1"))?;
        assert!(answer.contains("ttl=64"), "{answer}");
    }
    Ok(())
}

fn the_end_of_the_ttl_is_reported(placement: &'static str) -> Result<()> {
    let program = require_program!("ping");
    let (net, twinpath) = start(placement)?;
    for (prefix, host) in BACK.iter().zip(HOST) {
        let mut ping = net.client.command(&program);
        ping.env("LC_ALL", "C").args(["-n", "-c1", "-t1", "-W60"]);
        let said = String::from_utf8(ping.arg(format!("{prefix}2")).output()?.stdout)?;
        assert!(
            said.contains(&format!("From {host} icmp_seq=1 Time")),
            "{said}"
        );
    }
    twinpath.wait_for_count("egress.ttl_expired", 2)
}

fn routes_and_neighbours_are_followed(placement: &'static str) -> Result<()> {
    let (net, twinpath) = start(placement)?;
    let wire = add_gateways(&net)?;
    for ((distant, hosts), back) in DISTANT.into_iter().zip(BACK) {
        let host = format!("{hosts}1");
        let expect = |gateway| {
            let probe = || Ok(gateway_to(&net, &wire, &host)? == gateway);
            twinpath.wait_for_fast(&format!("gateway {gateway}"), probe)
        };
        net.host.add_route(distant, &format!("{back}10"))?;
        expect(0)?;
        let longer = format!("{host}/{}", if host.contains(':') { 128 } else { 32 });
        net.host.add_route(&longer, &format!("{back}11"))?;
        expect(1)?;
        net.out0.add_neighbour(&format!("{back}11"), GATEWAYS[2])?;
        expect(2)?;
        net.host.delete_route(&longer)?;
        expect(0)?;
        net.host.delete_route(distant)?;
        let (before, udp) = (twinpath.slow()?, net.udp(&socket_address(&host)?)?);
        eventually("the route has gone", || {
            udp.send(b"nowhere")?;
            Ok(twinpath.slow()? > before)
        })?;
    }
    Ok(())
}

fn no_old_route_is_used_while_a_reload_compiles(placement: &'static str) -> Result<()> {
    require_program!("ip");
    let net = Network::new()?;
    let wire = add_gateways(&net)?;
    let ((distant, hosts), back) = (DISTANT[0], BACK[0]);
    run(
        &net.host,
        &format!("ip nexthop add id 1 via {back}10 dev out0"),
    )?;
    run(&net.host, &format!("ip route add {distant} nhid 1"))?;
    net.host.set_sysctl("net.ipv4.nexthop_compat_mode", "0")?;
    let file = ConfigFile::new(&Config::chain(placement, &["router"]))?;
    let mut program = net.host.command(PROGRAM);
    program.env("TWINPATH_FAIL_POINTS", file.beside(""));
    let twinpath = Instance::start_with(program, file)?;
    twinpath.catch_up()?;
    let goes =
        |host: &str, gateway| Ok(gateway_to(&net, &wire, &format!("{hosts}{host}"))? == gateway);

    let step = twinpath.file.beside("compile");
    nix::unistd::mkfifo(&step, nix::sys::stat::Mode::S_IRWXU)?;
    let mut reload = twinpath
        .command("reload")
        .stderr(std::process::Stdio::null())
        .spawn()?;
    // It opens once the instance compiles, which goes on until it is closed.
    let stalling = std::fs::File::create(&step)?;
    net.host
        .add_route(&format!("{hosts}1/32"), &format!("{back}11"))?;
    twinpath.wait_for_fast("the new route", || goes("1", 1))?;

    // Linux announces no route for this, so only a dump could tell.
    let before = twinpath.slow()?;
    run(
        &net.host,
        &format!("ip nexthop replace id 1 via {back}11 dev out0"),
    )?;
    eventually("Linux routes", || goes("2", 1))?;
    assert!(twinpath.slow()? > before);

    std::fs::remove_file(&step)?;
    drop(stalling);
    reload.wait()?;
    twinpath.wait_for_fast("all routes again", || goes("2", 1))
}

fn multipath_routes_use_every_hop(placement: &'static str) -> Result<()> {
    require_program!("ip");
    let (net, twinpath) = start(placement)?;
    let wire = add_gateways(&net)?;
    for ((distant, hosts), back) in DISTANT.into_iter().zip(BACK) {
        let hops = format!("nexthop via {back}10 nexthop via {back}11");
        run(&net.host, &format!("ip route add {distant} {hops}"))?;
        let probe = || gateway_to(&net, &wire, &format!("{hosts}1")).map(|_| true);
        twinpath.wait_for_fast("the route", probe)?;
        twinpath.carries(placement, || {
            let mut used = BTreeSet::new();
            for number in 1..=40 {
                let host = format!("{hosts}{number}");
                let gateway = gateway_to(&net, &wire, &host)?;
                assert_eq!(gateway_to(&net, &wire, &host)?, gateway);
                used.insert(gateway);
            }
            assert_eq!(used, [0, 1].into());
            Ok(())
        })?;
    }
    Ok(())
}

/// Linux sees none of the traffic, and the neighbour does not announce the change.
fn a_neighbour_that_changed_its_mac_is_found_again(placement: &'static str) -> Result<()> {
    let mut net = Network::new()?;
    for family in ["ipv4", "ipv6"] {
        for (name, value) in [
            ("base_reachable_time_ms", "500"),
            ("delay_first_probe_time", "1"),
            ("retrans_time_ms", "100"),
        ] {
            let key = format!("net.{family}.neigh.out0.{name}");
            net.host.set_sysctl(&key, value)?;
        }
    }
    let _twinpath = Instance::start(&net.host, &Config::chain(placement, &["router"]))?;
    net.warm()?;
    net.server_link.set_mac(GATEWAYS[2])?;
    for prefix in BACK {
        net.server_link
            .add_neighbour(&format!("{prefix}1"), net.out0.mac())?;
    }
    let flows = [net.udp(BACKENDS[0][0])?, net.udp(BACKENDS[1][0])?];
    eventually("the backend answers again", || {
        Ok(flows[0].answers()? & flows[1].answers()?)
    })
}

fn policy_rules_are_reported_and_obeyed(placement: &'static str) -> Result<()> {
    require_program!("ip");
    let (net, twinpath) = start(placement)?;
    let wire = add_gateways(&net)?;
    net.host.add_route("198.18.0.0/16", "198.51.100.10")?;
    run(
        &net.host,
        "ip route add 198.18.0.0/16 via 198.51.100.11 table 9",
    )?;
    run(&net.host, "ip rule add from 192.0.2.2 table 9")?;
    twinpath.wait_for_log("the host has policy routing")?;
    twinpath.catch_up()?;
    assert_eq!(gateway_to(&net, &wire, "198.18.0.1")?, 1);

    let mut config = Config::chain(placement, &["router"]);
    config.dataplane = "policy_rules = \"ignore\"".into();
    twinpath.reload(&config)?;
    twinpath.wait_for_log("ignores policy routing")?;
    twinpath.wait_for_fast("the main table", || {
        Ok(gateway_to(&net, &wire, "198.18.0.1")? == 0)
    })
}
