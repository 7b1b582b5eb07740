//! GRE and ESP through NAT, from an address that the host uses too.

use std::io::Read;
use std::net::{Ipv4Addr, SocketAddrV4};

use socket2::{Domain, Socket, Type};
use twinpath_lab::{Namespace, scaled};

use crate::fixture::*;

in_both_placements!(an_inside_host_has_its_tunnel_unless_the_host_has_one);

const SHARED: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
const PEER: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 2);

fn raw(namespace: &Namespace, protocol: i32) -> Result<Socket> {
    let socket = namespace.run(|| Socket::new(Domain::IPV4, Type::RAW, Some(protocol.into())))?;
    socket.set_read_timeout(Some(scaled(PATIENCE)))?;
    Ok(socket)
}

/// Sends a packet full of `byte`, which must be the next that `to` gets. Gives its source.
fn source(from: &Socket, address: Ipv4Addr, mut to: &Socket, byte: u8) -> Result<Ipv4Addr> {
    from.send_to(&[byte; 2000], &SocketAddrV4::new(address, 0).into())?;
    let mut packet = [0; 2020];
    assert_eq!(to.read(&mut packet)?, packet.len());
    assert_eq!(packet[20..], [byte; 2000]);
    Ok(<[u8; 4]>::try_from(&packet[12..16])?.into())
}

fn an_inside_host_has_its_tunnel_unless_the_host_has_one(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let config = Config {
        tables: format!("[nat]\ninside = '192.0.2.0/24'\naddresses = '{SHARED}'"),
        ..Config::chain(placement, &["nat"])
    };
    let twinpath = Instance::start(&net.host, &config)?;
    for (protocol, refused) in [nix::libc::IPPROTO_GRE, nix::libc::IPPROTO_ESP]
        .into_iter()
        .zip(1..)
    {
        let [inside, host, peer] =
            [&net.client, &net.host, &net.servers].map(|it| raw(it, protocol));
        let (inside, host, peer) = (inside?, host?, peer?);
        // The first goes by way of Linux, which resolves the peer.
        for (byte, end) in [(1, &inside), (2, &inside), (3, &host)] {
            assert_eq!(source(end, PEER, &peer, byte)?, SHARED);
            assert_eq!(source(&peer, SHARED, end, byte)?, PEER);
        }
        inside.send_to(&[4; 8], &SocketAddrV4::new(PEER, 0).into())?;
        twinpath.wait_for_count("nat.peer_in_use", refused)?;
        assert_eq!(source(&peer, SHARED, &host, 5)?, PEER);
    }
    Ok(())
}
