//! Fragments that come before their first.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicU16, Ordering};

use twinpath_lab::{Link, Namespace, scaled};

use crate::fixture::*;
use crate::host_filters::packets::Datagram;

in_both_placements!(
    the_balancer_and_the_firewall_take_any_order,
    one_without_a_first_is_judged_without_ports_in_the_end,
);

const CLIENT: [&str; 2] = ["192.0.2.2", "2001:db8:1::2"];
const DATA: [u8; 3500] = [7; 3500];

fn bind(namespace: &Namespace, address: &str, port: u16) -> Result<UdpSocket> {
    let address = SocketAddr::new(address.parse::<IpAddr>()?, port);
    let socket = namespace.run(|| UdpSocket::bind(address))?;
    socket.set_read_timeout(Some(scaled(PATIENCE)))?;
    Ok(socket)
}

/// Sends those of the four fragments of [`DATA`] that `order` names, from one link to the other.
fn send([near, far]: [&Link; 2], from: &UdpSocket, to: SocketAddr, order: &[usize]) -> Result<()> {
    static ID: AtomicU16 = AtomicU16::new(1);
    let datagram = Datagram::udp(from.local_addr()?, to, &DATA);
    let frames = datagram.frames([far.mac(), near.mac()], ID.fetch_add(1, Ordering::Relaxed));
    let port = near.port()?;
    order.iter().try_for_each(|&at| port.send(&frames[at]))
}

fn sender_of_data(socket: &UdpSocket) -> Result<SocketAddr> {
    let mut received = [0; 4000];
    let (length, sender) = socket.recv_from(&mut received)?;
    assert_eq!(received[..length], DATA);
    Ok(sender)
}

fn config(placement: &'static str) -> Config {
    let backends = ["198.51.100.2:7", "[2001:db8:2::2]:7"];
    let services = (SERVICES.iter().zip(backends)).map(|(it, backend)| service(it, &[backend]));
    let rules = ["allow udp to any port 80", "allow udp to any port 4500"];
    let rules = rules
        .into_iter()
        .chain(["allow udp from any port 7", "drop udp"]);
    Config {
        rules: rules.map(String::from).collect(),
        tables: services.collect(),
        ..Config::chain(placement, &["firewall", "balancer"])
    }
}

fn the_balancer_and_the_firewall_take_any_order(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &config(placement))?;
    let (front, back) = ([&net.client_link, &net.in0], [&net.server_link, &net.out0]);
    for (family, backend) in ["198.51.100.2", "2001:db8:2::2"].into_iter().enumerate() {
        let client = bind(&net.client, CLIENT[family], 0)?;
        let (backend, own) = (
            bind(&net.servers, backend, 7)?,
            bind(&net.host, HOST[family], 4500)?,
        );
        let service = SERVICES[family].parse()?;
        // The first meets a cold neighbour cache.
        for order in [[3, 2, 1, 0], [1, 3, 0, 2], [0, 1, 2, 3]] {
            send(front, &client, service, &order)?;
            assert_eq!(sender_of_data(&backend)?, client.local_addr()?);
            send(back, &backend, client.local_addr()?, &order)?;
            assert_eq!(sender_of_data(&client)?, service);
            send(front, &client, own.local_addr()?, &order)?;
            assert_eq!(sender_of_data(&own)?, client.local_addr()?);
        }
    }
    assert_eq!(twinpath.count("balancer.fragments_without_first")?, 0);
    assert_eq!(twinpath.count("firewall.rule")?, 0);

    let client = bind(&net.client, CLIENT[0], 0)?;
    send(front, &client, "192.0.2.1:4501".parse()?, &[3, 2, 1, 0])?;
    twinpath.wait_for_count("firewall.rule", 4)
}

fn one_without_a_first_is_judged_without_ports_in_the_end(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &config(placement))?;
    let (client, own) = (
        bind(&net.client, CLIENT[0], 0)?,
        bind(&net.host, HOST[0], 4500)?,
    );
    let (front, to) = ([&net.client_link, &net.in0], own.local_addr()?);
    // More than can wait.
    for round in 1..=8 {
        send(front, &client, to, &[1; 100])?;
        send(front, &client, to, &[0, 1, 2, 3])?;
        assert_eq!(sender_of_data(&own)?, client.local_addr()?, "{round}");
    }
    twinpath.wait_for_count("firewall.rule", 800)?;
    send(front, &client, to, &[3, 2, 1, 0])?;
    sender_of_data(&own).map(drop)
}
