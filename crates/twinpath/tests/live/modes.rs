//! Real connections under affinity, source translation and direct return.

use std::collections::BTreeSet;
use std::io::ErrorKind;

use twinpath_lab::{Offload, Veth, require_program, require_root, skip};

use crate::backends::with_keys;
use crate::fixture::*;

in_both_placements!(a_client_with_affinity_has_one_backend);

const SOURCES: [&str; 2] = ["198.51.100.1", "2001:db8:2::1"];

/// Moves the chains through every placement under traffic.
fn survives_moves(net: &Network, twinpath: &Instance) -> Result<()> {
    let steady = Steady::start(&net.client, &SERVICES)?;
    for placement in ["user", "hybrid", "kernel", "split", "kernel"] {
        twinpath.place(placement)?;
        steady.advance()?;
    }
    steady.finish()
}

fn a_client_with_affinity_has_one_backend(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let config = with_keys(Config::balancer(placement), "affinity = 'client'");
    let _twinpath = Instance::start(&net.host, &config)?;
    for service in SERVICES {
        let mut used = BTreeSet::new();
        for _ in 0..10 {
            used.extend([net.tcp(service)?.backend()?, net.udp(service)?.echo(16)?]);
        }
        assert_eq!(used.len(), 1);
    }
    Ok(())
}

fn translating(backends: [&[&str]; 2]) -> Config {
    let mut all = Config::balancer("kernel");
    let services = SERVICES.iter().zip(backends).zip(SOURCES);
    let tables = services.map(|((address, backends), source)| {
        let keys = format!("mode = 'snat'\nsource = {source:?}\nbackends =");
        service(address, backends).replace("backends =", &keys)
    });
    all.tables = tables.collect();
    all
}

#[test]
fn source_translation_needs_no_route_back_and_serves_the_backends_own_network() -> Result<()> {
    require_root!();
    require_program!("ip");
    let net = Network::new()?;
    for version in ["-4", "-6"] {
        run(&net.servers, &format!("ip {version} route del default"))?;
    }
    add_routes(
        &net.servers,
        ["203.0.113.10/32", "2001:db8::10/128"],
        BACK,
        1,
    )?;
    let config = translating([&BACKENDS[0], &BACKENDS[1]]);
    let twinpath = Instance::start(&net.host, &config)?;
    // Linux forwards these, as no neighbour is known yet.
    net.use_services()?;
    for placement in ["user", "kernel"] {
        twinpath.place(placement)?;
        for service in SERVICES {
            Tcp::connect(&net.servers, service)?.exchange(50_000, 50_000)?;
            Udp::connect(&net.servers, service)?.echo(5000)?;
        }
        // The host's own connections have the same address.
        for backend in BACKENDS.as_flattened() {
            Tcp::connect(&net.host, backend)?.backend()?;
        }
    }
    survives_moves(&net, &twinpath)?;

    twinpath.reload(&translating([&["198.51.100.2:7"], &["[2001:db8:2::2]:7"]]))?;
    for service in SERVICES {
        assert_eq!(net.udp(service)?.error()?, ErrorKind::ConnectionRefused);
    }
    let mut clashing = config.clone();
    (clashing.tables).insert_str(0, "[balancer]\nsource_ports = '60000-65535'\n");
    let refusal = twinpath.try_reload(&clashing)?;
    assert_fails(&refusal, &["this host uses 32768-60999"]);
    Ok(())
}

/// The servers unwrap, have the services' addresses, and answer over a link of their own.
#[test]
fn linux_unwraps_direct_return_and_answers_the_client_itself() -> Result<()> {
    require_root!();
    require_program!("ip");
    let net = Network::new()?;
    // IPv4 in IPv4, IPv6 in IPv4, and both in IPv6.
    for (name, kind) in [
        ("in4", "ipip local 198.51.100.2"),
        ("sit4", "sit local 198.51.100.2 mode ip6ip"),
        ("in6", "ip6tnl local 2001:db8:2::2 mode any"),
    ] {
        if let Err(error) = run(&net.servers, &format!("ip link add {name} up type {kind}")) {
            skip!("needs the ipip, sit and ip6_tunnel modules: {error:#}");
        }
        net.servers
            .set_sysctl(&format!("net.ipv4.conf.{name}.rp_filter"), "0")?;
    }
    net.servers.set_sysctl("net.ipv4.conf.all.rp_filter", "0")?;
    net.client.set_sysctl("net.ipv4.conf.all.rp_filter", "0")?;
    net.client
        .set_sysctl("net.ipv4.conf.default.rp_filter", "0")?;
    let (near, far) = Veth::new().connect(&net.client, "eth1", &net.servers, "eth1")?;
    add_addresses(&near, SIDE, 1)?;
    add_addresses(&far, SIDE, 2)?;
    add_routes(&net.servers, ["192.0.2.2/32", "2001:db8:1::2/128"], SIDE, 1)?;
    far.add_address("203.0.113.10/32")?;
    far.add_address("2001:db8::10/128")?;
    let _servers = Servers::on(&net.servers, SERVICES.map(|address| (0, address)))?;
    net.client_link.set_offload(Offload::TxChecksum, true)?;

    let config = |backends: [&str; 2]| {
        let mut config = Config::balancer("kernel");
        config.interfaces[1].1 = "chain = ['firewall']".into();
        let tables = SERVICES.iter().zip(backends);
        config.tables = tables
            .map(|(address, it)| service(address, &[it]))
            .collect();
        with_keys(config, &format!("mode = 'dsr'\nsource = {SOURCES:?}"))
    };
    let [ipv4, ipv6] = ["198.51.100.2", "2001:db8:2::2"];
    let twinpath = Instance::start(&net.host, &config([ipv4, ipv6]))?;
    assert!(!twinpath.log().contains("the backend"));
    // The first packets pass Linux, and the first full ones are too big for the tunnel.
    net.use_services()?;
    assert!(twinpath.count("egress.too_big")? >= 2);
    assert_eq!(
        twinpath.status()?.interfaces[1]
            .engines
            .kernel
            .verdicts
            .forwarded,
        0
    );
    survives_moves(&net, &twinpath)?;

    twinpath.reload(&config([ipv6, ipv4]))?;
    for placement in ["user", "kernel"] {
        twinpath.place(placement)?;
        twinpath.carries(placement, || net.use_services())?;
    }
    require_program!("nft");
    let chain = "chain guard { type filter hook forward priority 0; oifname != out0 drop; }";
    succeed((net.host.command("nft")).arg(format!("table inet host {{ {chain}; }}")))?;
    twinpath.wait_for_log("netfilter")?;
    for placement in ["user", "kernel"] {
        twinpath.place(placement)?;
        let before = twinpath.count("egress.slow_host_filter")?;
        net.use_services()?;
        assert!(twinpath.count("egress.slow_host_filter")? > before);
    }
    Ok(())
}
