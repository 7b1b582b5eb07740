//! Translated packets that Linux forwards, and tunnels that it sends, with its source checks on.

mod devices;
mod direct_return;

use std::io::{ErrorKind, Read};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Domain, Protocol, Socket, Type};
use twinpath_lab::{Namespace, Offload, Signal, Veth, require_program, require_root, scaled};
use twinpath_linux::Tun;

use self::direct_return::TunnelEnd;
use crate::backends::with_keys;
use crate::fixture::*;

in_both_placements!(
    the_rules_see_inside_addresses_and_every_translation_works,
    what_linux_answers_is_translated,
    linux_redirects_nobody_to_a_backend,
    a_direct_flow_is_not_taken_for_a_service_s,
    a_reused_port_does_not_get_its_former_translation,
    ignored_rules_stop_nothing_that_the_fast_path_cannot_send,
);

/// The host's own, so that Linux would refuse them as sources.
const FRONTS: [&str; 2] = ["192.0.2.1:80", "[2001:db8:1::1]:80"];
const SNAT_FRONTS: [&str; 2] = ["192.0.2.1:81", "[2001:db8:1::1]:81"];
const SOURCES: [&str; 2] = ["198.51.100.1", "2001:db8:2::1"];
const SERVER: &str = BACKENDS[0][0];
const NAT: &str = "[nat]\ninside = ['192.0.2.0/24', '198.19.0.0/24']\naddresses = '198.51.100.1'\n";

fn network() -> Result<Network> {
    let net = Network::new()?;
    net.host.set_sysctl("net.ipv4.conf.all.rp_filter", "1")?;
    Ok(net)
}

fn forward_chain(host: &Namespace, policy: &str, rules: &str) -> Result<()> {
    let chain = format!("type filter hook forward priority 0; policy {policy};\n{rules}\n");
    let table = format!("table inet host {{\nchain forwarded {{\n{chain}}}\n}}");
    succeed(host.command("nft").arg(table)).map(drop)
}

/// `dnat` at [`FRONTS`] and `snat` at [`SNAT_FRONTS`].
fn balancing(placement: &'static str, backends: [&str; 2]) -> Config {
    let mut config = Config::chain(placement, &["balancer"]);
    for at in 0..2 {
        let keys = format!("mode = 'snat'\nsource = {:?}\nbackends =", SOURCES[at]);
        config.tables += &service(FRONTS[at], &[backends[at]]);
        config.tables += &service(SNAT_FRONTS[at], &[backends[at]]).replace("backends =", &keys);
    }
    config
}

fn first_backends() -> [&'static str; 2] {
    BACKENDS.map(|family| family[0])
}

fn translating(placement: &'static str) -> Config {
    Config {
        tables: NAT.into(),
        ..Config::chain(placement, &["nat"])
    }
}

/// Nothing comes back to a packet that NAT has not translated.
fn hide_the_inside(net: &Network) -> Result<()> {
    run(&net.servers, "ip route del default").map(drop)
}

fn converse(from: &Namespace, address: &str) -> Result<()> {
    Udp::connect(from, address)?.echo(100)?;
    Udp::connect(from, address)?.echo(5000)?;
    let mut connection = Tcp::connect(from, address)?;
    connection.exchange(large() / 8, large() / 8).map(drop)
}

fn the_rules_see_inside_addresses_and_every_translation_works(
    placement: &'static str,
) -> Result<()> {
    require_program!("nft");
    require_program!("ping");
    let net = network()?;
    let own = "{ 192.0.2.1, 198.51.100.1 }";
    let own6 = "{ 2001:db8:1::1, 2001:db8:2::1 }";
    let rules = format!(
        "ip saddr {own} drop\nip daddr {own} drop\nip6 saddr {own6} drop\nip6 daddr {own6} drop\n\
         ct state established,related accept\nct state new iifname in0 accept\n\
         ct state new ip daddr 192.0.2.2 th dport 8080 accept"
    );
    forward_chain(&net.host, "drop", &rules)?;
    let twinpath = Instance::start(&net.host, &balancing(placement, first_backends()))?;
    for offload in [false, true] {
        net.client_link.set_offload(Offload::TxChecksum, offload)?;
        net.server_link.set_offload(Offload::TxChecksum, offload)?;
        for address in [FRONTS, SNAT_FRONTS].concat() {
            converse(&net.client, address)?;
        }
    }

    hide_the_inside(&net)?;
    let _inside = Servers::on(&net.client, [(7, "192.0.2.2:8080")])?;
    let mut config = translating(placement);
    for protocol in ["tcp", "udp"] {
        config.tables += &format!(
            "[[nat.forward]]\naddress = '198.51.100.1:80'\nto = '192.0.2.2:8080'\n\
             protocol = '{protocol}'\n"
        );
    }
    twinpath.reload(&config)?;
    converse(&net.client, SERVER)?;
    converse(&net.servers, "198.51.100.1:80")?;
    converse(&net.client, "198.51.100.1:80")?;
    ping(&net.client, "-s 3000 198.51.100.2")?;
    let refusal = net.udp("198.51.100.2:1")?.error()?;
    assert_eq!(refusal, ErrorKind::ConnectionRefused);
    let details = twinpath.status()?.details;
    let reasons = details.events.keys().filter(|name| name.contains(".slow_"));
    assert_eq!(Vec::from_iter(reasons), ["egress.slow_host_filter"]);
    // A hairpin leaves by the link that it came by, for which Linux makes redirects.
    let mut drops = details.drops;
    drops.remove("egress.icmp_redirect");
    assert!(drops.is_empty(), "{drops:?}");
    Ok(())
}

fn refusal(net: &Network, address: &str) -> Result<ErrorKind> {
    let address: SocketAddr = address.parse()?;
    let connect = || TcpStream::connect_timeout(&address, scaled(PATIENCE));
    Ok(net.client.run(connect).map(drop).unwrap_err().kind())
}

fn what_linux_answers_is_translated(placement: &'static str) -> Result<()> {
    require_program!("nft");
    let net = network()?;
    for key in ["ipv4.neigh.out0", "ipv6.neigh.out0"] {
        (net.host).set_sysctl(&format!("net.{key}.retrans_time_ms"), "30")?;
    }
    for key in ["net.ipv4.icmp_ratelimit", "net.ipv6.icmp.ratelimit"] {
        net.host.set_sysctl(key, "0")?;
    }
    let dead = ["198.51.100.77:80", "[2001:db8:2::77]:80"];
    let twinpath = Instance::start(&net.host, &balancing(placement, dead))?;
    let fronts = [FRONTS, SNAT_FRONTS].concat();
    for address in &fronts {
        assert_eq!(refusal(&net, address)?, ErrorKind::HostUnreachable);
    }

    twinpath.reload(&translating(placement))?;
    assert_eq!(refusal(&net, dead[0])?, ErrorKind::HostUnreachable);
    let unrouted = refusal(&net, "203.0.113.5:80")?;
    assert_eq!(unrouted, ErrorKind::NetworkUnreachable);

    let rules = "meta l4proto tcp reject with tcp reset\nreject";
    forward_chain(&net.host, "accept", rules)?;
    twinpath.wait_for_log("netfilter")?;
    twinpath.reload(&balancing(placement, first_backends()))?;
    for address in fronts {
        assert_eq!(refusal(&net, address)?, ErrorKind::ConnectionRefused);
        assert_eq!(net.udp(address)?.error()?, ErrorKind::ConnectionRefused);
    }
    Ok(())
}

/// The client is on the backends' link.
fn linux_redirects_nobody_to_a_backend(placement: &'static str) -> Result<()> {
    require_program!("nft");
    let net = network()?;
    forward_chain(&net.host, "accept", "counter")?;
    let config = balancing(placement, ["198.51.100.9:80", "[2001:db8:2::9]:80"]);
    let twinpath = Instance::start(&net.host, &config)?;
    for front in FRONTS {
        let udp = Udp::connect(&net.servers, front)?;
        let before = twinpath.count("egress.icmp_redirect")?;
        eventually("Linux has tried", || {
            udp.send(b"by way of the host")?;
            Ok(twinpath.count("egress.icmp_redirect")? > before)
        })?;
    }
    let counters = run(&net.servers, "nstat -asz IcmpInRedirects Icmp6InRedirects")?;
    let values = counters
        .lines()
        .skip(1)
        .map(|it| it.split_whitespace().nth(1));
    assert_eq!(Vec::from_iter(values), [Some("0"); 2]);
    Ok(())
}

/// Linux sees the same addresses and ports for both.
fn a_direct_flow_is_not_taken_for_a_service_s(placement: &'static str) -> Result<()> {
    require_program!("nft");
    let net = network()?;
    forward_chain(&net.host, "accept", "counter")?;
    let twinpath = Instance::start(&net.host, &balancing(placement, first_backends()))?;
    for (front, backend) in SNAT_FRONTS.into_iter().zip(first_backends()) {
        let udp = net.udp(front)?;
        for address in [front, backend, front, backend] {
            udp.0.connect(address)?;
            udp.echo(100)?;
        }
    }

    let direct = "198.51.100.2:8080";
    let mut config = Config::chain(placement, &["balancer"]);
    config.tables = service("203.0.113.10:8080", &["198.51.100.2"]);
    twinpath.reload(&with_keys(
        config,
        &format!("mode = 'dsr'\nsource = {:?}", SOURCES[0]),
    ))?;
    let (end, udp) = (TunnelEnd::open(&net, true)?, net.udp("203.0.113.10:8080")?);
    udp.send(b"wrapped")?;
    assert_eq!(end.next("203.0.113.10:8080")?, b"wrapped");
    udp.0.connect(direct)?;
    udp.echo(100).map(drop)
}

/// Linux sees the same flow each time, and in each step one direction keeps its source.
fn a_reused_port_does_not_get_its_former_translation(placement: &'static str) -> Result<()> {
    require_program!("nft");
    let net = network()?;
    forward_chain(&net.host, "accept", "counter")?;
    let twinpath = Instance::start(&net.host, &balancing(placement, first_backends()))?;
    let sockets = [net.udp(FRONTS[0])?, net.udp(FRONTS[1])?];
    for (at, udp) in sockets.iter().enumerate() {
        for address in [SNAT_FRONTS[at], FRONTS[at], SNAT_FRONTS[at], FRONTS[at]] {
            udp.0.connect(address)?;
            udp.echo(100)?;
        }
    }
    twinpath.reload(&translating(placement))?;
    sockets[0].0.connect(SERVER)?;
    sockets[0].echo(100).map(drop)
}

fn ignored_rules_stop_nothing_that_the_fast_path_cannot_send(
    placement: &'static str,
) -> Result<()> {
    require_program!("nft");
    let net = network()?;
    forward_chain(&net.host, "drop", "")?;
    for link in [&net.out0, &net.server_link] {
        link.set_mtu(1280)?;
    }
    net.client.set_sysctl("net.ipv4.ip_no_pmtu_disc", "1")?;
    net.client_link.set_offload(Offload::TxChecksum, true)?;
    let mut config = balancing(placement, first_backends());
    config.dataplane += "host_filters = 'ignore'\n";
    let twinpath = Instance::start(&net.host, &config)?;
    for address in [FRONTS, SNAT_FRONTS].concat() {
        net.in0.flush_neighbours()?;
        net.out0.flush_neighbours()?;
        twinpath.catch_up()?;
        net.udp(address)?.echo(100)?;
        twinpath.carries(placement, || net.udp(address)?.echo(100).map(drop))?;
    }
    assert!(twinpath.count("egress.resolved_past_filters")? >= 4);
    for (address, length) in [(FRONTS[0], 1400), (SNAT_FRONTS[0], 5000)] {
        net.udp(address)?.echo(length)?;
    }
    assert_eq!(twinpath.count("egress.slow_to_fragment")?, 4);
    Ok(())
}
