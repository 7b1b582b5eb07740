//! Real TCP, UDP and pings through NAT. The client is inside, and the servers are outside.

use std::fs;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, UdpSocket};

use etherparse::{IpFragOffset, IpNumber, Ipv4Header, UdpHeader};
use socket2::{Domain, Socket, Type};
use twinpath_lab::{Namespace, Signal, require_program, require_root, scaled};
use twinpath_nat::status::NatStatus;

use crate::fixture::*;

/// The host's own address on the servers' side.
const SHARED: &str = "198.51.100.1";
/// One that is only routed to it.
const ROUTED: &str = "203.0.113.1";
const SERVER: &str = BACKENDS[0][0];
const RESERVED: &str = "/proc/sys/net/ipv4/ip_local_reserved_ports";

in_both_placements!(
    flows_pings_and_errors_pass,
    a_forward_is_reached_from_both_sides,
    the_host_keeps_its_own_traffic,
    fragments_come_in_out_of_order,
    a_balancer_works_in_the_orders_that_load,
);

fn config(placement: &'static str, address: &str, more: &str) -> Config {
    Config {
        tables: format!("[nat]\ninside = '192.0.2.0/24'\naddresses = '{address}'\n{more}"),
        ..Config::chain(placement, &["nat"])
    }
}

fn bind(namespace: &Namespace, address: &str) -> Result<UdpSocket> {
    let socket = namespace.run(|| UdpSocket::bind(address))?;
    socket.set_read_timeout(Some(scaled(PATIENCE)))?;
    Ok(socket)
}

/// Where a datagram from `from` to `address` seems to `to` to come from.
fn source(from: &UdpSocket, address: SocketAddr, to: &UdpSocket) -> Result<SocketAddr> {
    from.send_to(b"who am I?", address)?;
    Ok(to.recv_from(&mut [0; 16])?.1)
}

/// The outside port of each of `count` new flows.
fn map(net: &Network, count: usize) -> Result<Vec<u16>> {
    let server = bind(&net.servers, "198.51.100.2:0")?;
    let clients: Result<Vec<_>> = (0..count).map(|_| bind(&net.client, "0.0.0.0:0")).collect();
    let port = |client| Ok(source(client, server.local_addr()?, &server)?.port());
    clients?.iter().map(port).collect()
}

fn flows_pings_and_errors_pass(placement: &'static str) -> Result<()> {
    require_program!("ping");
    for address in [SHARED, ROUTED] {
        let net = Network::new()?;
        // Nothing could come back to a packet that was not translated.
        run(&net.servers, "ip route add blackhole 192.0.2.0/24")?;
        let twinpath = Instance::start(&net.host, &config(placement, address, ""))?;
        // The first goes by way of Linux, which resolves the server.
        net.udp(SERVER)?.echo(100)?;
        twinpath.carries(placement, || {
            net.tcp(SERVER)?.exchange(large(), large())?;
            net.udp(SERVER)?.echo(20_000)?;
            ping(&net.client, "-s 3000 198.51.100.2")?;
            let error = net.udp("198.51.100.2:1")?.error()?;
            assert_eq!(error, ErrorKind::ConnectionRefused);
            Ok(())
        })?;
        let nat = &twinpath.status()?.details.functions.each::<NatStatus>()?["nat"];
        let [pool] = &nat.addresses[..] else {
            panic!("{nat:?}");
        };
        assert_eq!(
            (pool.shared, pool.tcp, pool.icmp),
            (address == SHARED, 1, 1)
        );
        let text = succeed(&mut twinpath.command("status"))?;
        assert!(text.contains("192.0.2.2 has the most: sessions"), "{text}");
    }
    Ok(())
}

fn a_forward_is_reached_from_both_sides(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let _inside = Servers::on(&net.client, [(7, "192.0.2.2:8080")])?;
    let forward = |protocol| {
        format!(
            "[[nat.forward]]\naddress = '{SHARED}:80'\nto = '192.0.2.2:8080'\nprotocol = '{protocol}'\n"
        )
    };
    let forwards = forward("tcp") + &forward("udp");
    let twinpath = Instance::start(&net.host, &config(placement, SHARED, &forwards))?;
    let public = format!("{SHARED}:80");
    for from in [&net.servers, &net.client] {
        assert_eq!(Udp::connect(from, &public)?.echo(3000)?, 7);
        assert_eq!(Tcp::connect(from, &public)?.exchange(50_000, 50_000)?, 7);
    }
    assert!(twinpath.count("nat.hairpinned")? > 0);
    Ok(())
}

fn a_balancer_works_in_the_orders_that_load(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let _inside = Servers::on(&net.client, [(7, "192.0.2.2:8080")])?;
    let (first, last) = (["balancer", "nat"], ["nat", "balancer"]);
    let ordered = |chains: [[&str; 2]; 2], backend| {
        let more = format!(
            "outside_interfaces = 'out0'\n{}",
            service(SERVICES[0], &[backend])
        );
        let mut config = config(placement, ROUTED, &more);
        for (interface, chain) in config.interfaces.iter_mut().zip(chains) {
            interface.1 = format!("chain = {chain:?}");
        }
        config
    };
    let twinpath = Instance::start(&net.host, &ordered([first, last], SERVER))?;
    for (chains, backend, client) in [
        ([first, last], SERVER, &net.client),
        ([last, first], SERVER, &net.client),
        ([first, last], "192.0.2.2:8080", &net.servers),
        ([first, first], "192.0.2.2:8080", &net.servers),
    ] {
        twinpath.reload(&ordered(chains, backend))?;
        Tcp::connect(client, SERVICES[0])?.exchange(5000, 5000)?;
    }
    let refused = twinpath.try_reload(&ordered([last, first], "192.0.2.2:8080"))?;
    assert!(!refused.status.success());
    Ok(())
}

#[test]
fn a_forward_over_a_server_of_the_host_draws_a_warning() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let listen = |address: &str| net.host.run(|| TcpListener::bind(address));
    let _servers = [
        listen("0.0.0.0:22")?,
        listen("[::]:23")?,
        listen("192.0.2.1:24")?,
    ];
    let _other_protocol = bind(&net.host, "0.0.0.0:24")?;
    let forwards: String = (22..=25)
        .map(|port| format!("[[nat.forward]]\naddress = '{SHARED}:{port}'\nto = '192.0.2.2'\n"))
        .collect();
    let config = config("kernel", SHARED, &forwards);
    let twinpath = Instance::start(&net.host, &config)?;
    let warning = |port| format!("listens on TCP {SHARED}:{port},");
    twinpath.wait_for_log(&warning(22))?;
    let warnings = twinpath.reload(&config)?;
    let warned = [22, 23, 24, 25].map(|port| warnings.contains(&warning(port)));
    assert_eq!(warned, [true, true, false, false], "{warnings}");
    let _late = listen("198.51.100.1:25")?;
    twinpath.wait_for_log(&warning(25))
}

fn the_host_keeps_its_own_traffic(placement: &'static str) -> Result<()> {
    require_program!("ping");
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &config(placement, SHARED, ""))?;
    for port in map(&net, 50)? {
        assert!(matches!(port, 16_384..30_000 | 61_000..), "{port}");
    }
    Tcp::connect(&net.host, SERVER)?.exchange(50_000, 50_000)?;
    Udp::connect(&net.host, SERVER)?.echo(3000)?;
    ping(&net.host, "198.51.100.2")?;
    let _own = Servers::on(&net.host, [(9, "198.51.100.1:8080")])?;
    for from in [&net.servers, &net.client] {
        assert_eq!(Tcp::connect(from, "198.51.100.1:8080")?.backend()?, 9);
        ping(from, SHARED)?;
    }
    // An address that the host gains is not outside either.
    net.out0.add_address("198.19.0.1/32")?;
    let (client, own) = (
        bind(&net.client, "192.0.2.2:0")?,
        bind(&net.host, "198.19.0.1:0")?,
    );
    twinpath.catch_up()?;
    assert_eq!(
        source(&client, own.local_addr()?, &own)?,
        client.local_addr()?
    );
    assert_eq!(
        source(&own, client.local_addr()?, &client)?,
        own.local_addr()?
    );
    Ok(())
}

/// Sends `data` from the first server's port 7 in fragments, from the last to the first.
fn send_backwards(net: &Network, to: SocketAddr, data: &[u8]) -> Result<()> {
    let SocketAddr::V4(to) = to else {
        panic!("{to}");
    };
    let raw = || Socket::new(Domain::IPV4, Type::RAW, Some(nix::libc::IPPROTO_RAW.into()));
    let raw = net.servers.run(raw)?;
    let mut ip = Ipv4Header::new(0, 64, IpNumber::UDP, [198, 51, 100, 2], to.ip().octets())?;
    (ip.identification, ip.dont_fragment) = (to.port(), false);
    let udp = UdpHeader::with_ipv4_checksum(7, to.port(), &ip, data)?;
    let datagram = [&udp.to_bytes()[..], data].concat();
    for (nth, piece) in datagram.chunks(1480).enumerate().rev() {
        ip.fragment_offset = IpFragOffset::try_new(nth as u16 * 1480 / 8)?;
        raw.send_to(&[&ip.to_bytes()[..], piece].concat(), &to.into())?;
        ip.more_fragments = true;
    }
    Ok(())
}

fn fragments_come_in_out_of_order(placement: &'static str) -> Result<()> {
    require_program!("nft");
    let net = Network::new()?;
    let config = config(placement, SHARED, "");
    let twinpath = Instance::start(&net.host, &config)?;
    twinpath.reload(&config)?;
    let (server, data) = (bind(&net.servers, "198.51.100.2:7")?, [7; 5000]);
    let arrives = |namespace| {
        let socket = bind(namespace, "0.0.0.0:0")?;
        send_backwards(&net, source(&socket, server.local_addr()?, &server)?, &data)?;
        let mut received = [0; 6000];
        let length = socket.recv(&mut received)?;
        assert_eq!(received[..length], data);
        anyhow::Ok(())
    };
    arrives(&net.client)?;
    arrives(&net.host)?;
    assert_eq!(twinpath.count("nat.fragments_without_first")?, 0);

    // Conntrack holds the first fragment until Linux has had the others too.
    let chain = "chain forwarded { type filter hook forward priority 0; ct state invalid drop; }";
    succeed((net.host.command("nft")).arg(format!("table ip host {{ {chain}; }}")))?;
    twinpath.wait_for_log("netfilter")?;
    twinpath.catch_up()?;
    arrives(&net.client)
}

#[test]
fn ports_are_divided_with_the_host_and_given_back() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let reserved = || anyhow::Ok(net.host.run(|| fs::read_to_string(RESERVED))?);
    net.host.run(|| fs::write(RESERVED, "40000"))?;
    let _listener = net.host.run(|| TcpListener::bind("0.0.0.0:40001"))?;
    let ports = "ports = '40000-40009'";
    let mut twinpath = Instance::start(&net.host, &config("kernel", SHARED, ports))?;
    assert_eq!(reserved()?, "40000-40009\n");

    let late = bind(&net.host, "0.0.0.0:40002")?;
    let left = || {
        anyhow::Ok(
            twinpath.status()?.details.functions.each::<NatStatus>()?["nat"].addresses[0].ports,
        )
    };
    eventually("NAT has seen the socket", || Ok(left()? == 7))?;
    drop(late);
    let mut taken = map(&net, 7)?;
    taken.sort();
    assert_eq!(taken, Vec::from_iter(40_003..=40_009));
    // One more takes none of the host's, but that of a flow without an answer.
    assert!(taken.contains(&map(&net, 1)?[0]));
    assert_eq!(twinpath.count("nat.ports_reclaimed")?, 1);

    let warnings = twinpath.reload(&config("kernel", SHARED, "ports = '32768-65535'"))?;
    assert!(warnings.contains("narrow `ports`"), "{warnings}");
    assert_eq!((reserved()?, left()?), ("40000\n".into(), 65_536 - 61_000));
    twinpath.reload(&config("kernel", SHARED, ports))?;
    twinpath.stop(Signal::SIGTERM)?;
    assert_eq!(reserved()?, "40000\n");
    Ok(())
}

#[test]
fn flows_go_on_across_moves_and_reloads() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    run(&net.servers, "ip route add blackhole 192.0.2.0/24")?;
    let twinpath = Instance::start(&net.host, &config("kernel", SHARED, ""))?;
    let steady = Steady::start(&net.client, &[SERVER])?;
    for placement in ["user", "split", "kernel", "hybrid", "kernel"] {
        twinpath.place(placement)?;
        steady.advance()?;
    }
    for more in ["max_ports_per_host = 10", "ports = '2000-3000'"] {
        twinpath.reload(&config("kernel", SHARED, more))?;
        steady.advance()?;
    }
    steady.finish()?;
    assert_eq!(twinpath.count("nat.mappings_made")?, 2);
    Ok(())
}
