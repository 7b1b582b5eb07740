//! A NAT's pool and a service's source that name an interface follow its address.

use std::net::{IpAddr, UdpSocket};

use twinpath_lab::{Namespace, require_program, scaled};
use twinpath_nat::status::NatStatus;

use crate::fixture::*;
use crate::watch::{get, with_metrics};

in_both_placements!(a_pool_follows_its_interface, a_source_follows_its_interface);

fn bind(namespace: &Namespace, address: &str) -> Result<UdpSocket> {
    let socket = namespace.run(|| UdpSocket::bind(address))?;
    socket.set_read_timeout(Some(scaled(PATIENCE)))?;
    Ok(socket)
}

/// Sends a datagram to `address`, which is the first that `server` gets, and has that answer it.
/// Gives the source that the server saw.
fn seen_as(client: &UdpSocket, address: &str, server: &UdpSocket) -> Result<IpAddr> {
    let mut buffer = [0; 16];
    client.send_to(b"who am I?", address)?;
    let (length, source) = server.recv_from(&mut buffer)?;
    assert_eq!(&buffer[..length], b"who am I?");
    server.send_to(b"you", source)?;
    assert_eq!(client.recv_from(&mut buffer)?.1, address.parse()?);
    Ok(source.ip())
}

/// Leaves out0 without an IPv4 address, and with its route.
fn lose_addresses(net: &Network) -> Result<()> {
    run(&net.host, "ip -4 address flush dev out0")?;
    run(&net.host, "ip route replace 198.51.100.0/24 dev out0").map(drop)
}

fn wait_for_readiness(net: &Network, twinpath: &Instance, status: u16) -> Result<()> {
    eventually("readiness", || Ok(get(&net.host, "/readyz")?.0 == status))?;
    twinpath.catch_up()
}

/// The instance starts while out0 has no address, which then gets one, a second, another, and none.
/// `target` leads to the server, and `dropped` counts what finds no address.
fn follows(
    config: Config,
    target: &str,
    dropped: &str,
    with_each: impl Fn(&Network, &Instance, &str) -> Result<()>,
) -> Result<()> {
    require_program!("ip");
    let net = Network::new()?;
    let (client, server) = (
        bind(&net.client, "0.0.0.0:0")?,
        bind(&net.servers, "198.51.100.2:4000")?,
    );
    lose_addresses(&net)?;
    let twinpath = Instance::start(&net.host, &with_metrics(config))?;
    assert!(twinpath.log().contains("`out0` has no IPv4 address"));
    for (round, address) in (1..).zip(["198.51.100.9", "198.51.100.10"]) {
        wait_for_readiness(&net, &twinpath, 503)?;
        assert!(
            succeed(&mut twinpath.command("status"))?.contains("has no address to translate to")
        );
        client.send_to(b"too early", target)?;
        twinpath.wait_for_count(dropped, round)?;

        run(&net.host, &format!("ip address add {address}/24 dev out0"))?;
        wait_for_readiness(&net, &twinpath, 200)?;
        assert!(twinpath.status()?.no_address.is_empty());
        assert_eq!(seen_as(&client, target, &server)?.to_string(), address);
        run(&net.host, "ip address add 198.51.100.8/24 dev out0")?;
        twinpath.catch_up()?;
        let another = bind(&net.client, "0.0.0.0:0")?;
        assert_eq!(seen_as(&another, target, &server)?.to_string(), address);
        with_each(&net, &twinpath, address)?;
        lose_addresses(&net)?;
    }
    Ok(())
}

fn a_pool_follows_its_interface(placement: &'static str) -> Result<()> {
    let config = Config {
        tables: "[nat]\ninside = '192.0.2.0/24'\naddresses = ['out0']\n\
                 forward = [{ address = 'out0:53', to = '192.0.2.2:5353', protocol = 'udp' }]\n"
            .into(),
        ..Config::chain(placement, &["nat"])
    };
    let target = "198.51.100.2:4000";
    follows(
        config,
        target,
        "nat.no_free_port",
        |net, twinpath, address| {
            let (outsider, insider) = (
                bind(&net.servers, "198.51.100.2:0")?,
                bind(&net.client, "192.0.2.2:5353")?,
            );
            seen_as(&outsider, &format!("{address}:53"), &insider)?;
            // Those on the last address have ended.
            assert_eq!(
                twinpath.status()?.details.functions.each::<NatStatus>()?["nat"].mappings,
                2
            );
            Ok(())
        },
    )
}

fn a_source_follows_its_interface(placement: &'static str) -> Result<()> {
    let mut config = Config::balancer(placement);
    let backends: [&[&str]; 2] = [&["198.51.100.2:4000"], &BACKENDS[1]];
    let services = SERVICES.iter().zip(backends);
    let services = services.map(|(address, backends)| service(address, backends));
    config.tables = String::from_iter(services)
        .replace("backends =", "mode = 'snat'\nsource = 'out0'\nbackends =");
    follows(config, SERVICES[0], "balancer.no_backend", |net, _, _| {
        net.tcp(SERVICES[1])?.backend().map(drop)
    })
}
