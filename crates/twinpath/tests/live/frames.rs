//! Frames that are built and compared byte by byte: VLAN tags, `macswap`, re-injection.

use std::time::Duration;

use etherparse::PacketBuilder;
use twinpath_firewall::status::FirewallStatus;
use twinpath_lab::{Link, Namespace, PacketPort, Veth, require_program};

use crate::fixture::*;
use crate::topologies::bridged;

in_both_placements!(
    tags_are_looked_through,
    macswap_sends_back_drops_or_passes,
    generic_xdp_hands_linux_each_frame_once,
);

const TAGS: [&[u8]; 3] = [&[], &[0x81, 0, 0, 7], &[0x88, 0xa8, 0, 5, 0x81, 0, 0, 7]];

/// A datagram from the client's address to the service's.
fn frame(from: &Link, to: &Link, tags: &[u8], port: u16, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(from.mac(), to.mac())
        .ipv4([192, 0, 2, 2], [203, 0, 113, 10], 64)
        .udp(4000, port)
        .write(&mut frame, payload)
        .unwrap();
    frame.splice(12..12, tags.iter().copied());
    frame
}

/// The next frame that holds a datagram of the tests.
fn next(port: &PacketPort) -> Result<Option<Vec<u8>>> {
    port.recv_matching(PATIENCE, |frame| {
        frame.windows(4).any(|word| word == b"test")
    })
}

fn tags_are_looked_through(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    net.warm()?;
    let client = Udp(net
        .client
        .run(|| std::net::UdpSocket::bind("192.0.2.2:4000"))?);
    client.0.connect(SERVICES[0])?;
    client
        .0
        .set_read_timeout(Some(twinpath_lab::scaled(PATIENCE)))?;
    let (wire, linux) = (net.client_link.port()?, net.in0.port()?);
    for tags in TAGS {
        let to = |port| frame(&net.client_link, &net.in0, tags, port, b"test");
        twinpath.carries(placement, || {
            wire.send(&to(80))?;
            assert_eq!(client.0.recv(&mut [0; 16])?, 5);
            Ok(())
        })?;
        // Had either of the first two reached Linux, it would come before the third.
        wire.send(&to(BLOCKED_PORT))?;
        wire.send(&to(81))?;
        assert_eq!(next(&linux)?, Some(to(81)));
    }
    assert_eq!(
        twinpath
            .status()?
            .details
            .functions
            .each::<FirewallStatus>()?["firewall"]
            .hits[0]
            .packets,
        3
    );
    Ok(())
}

/// A link on which nothing is sent unasked, with the host at the second end.
fn silent_link() -> Result<(Link, Link)> {
    let (far, host) = (Namespace::without_ipv6()?, Namespace::without_ipv6()?);
    Veth::new().connect(&far, "eth0", &host, "in0")
}

fn macswap(placement: &'static str, action: &str) -> Config {
    let mut config = Config::chain(placement, &["macswap"]);
    config.interfaces.truncate(1);
    config.tables = format!("[macswap]\naction = {action:?}");
    config
}

fn macswap_sends_back_drops_or_passes(placement: &'static str) -> Result<()> {
    let (far, near) = silent_link()?;
    let (wire, linux) = (far.port()?, near.port()?);
    let twinpath = Instance::start(near.namespace(), &macswap(placement, "tx"))?;
    for tags in TAGS {
        wire.send(&frame(&far, &near, tags, 1, b"test tx"))?;
        assert_eq!(next(&wire)?, Some(frame(&near, &far, tags, 1, b"test tx")));
    }

    twinpath.reload(&macswap(placement, "drop"))?;
    wire.send(&frame(&far, &near, &[], 1, b"test drop"))?;
    twinpath.wait_for_count("macswap.action", 1)?;

    twinpath.reload(&macswap(placement, "pass"))?;
    let passed = frame(&far, &near, &[], 1, b"test pass");
    wire.send(&passed)?;
    assert_eq!(next(&linux)?, Some(passed));
    assert_eq!(wire.recv(Duration::ZERO)?, None);

    let engines = twinpath.status()?.engines;
    let all = if placement == "user" {
        engines.user
    } else {
        engines.kernel
    }
    .verdicts;
    assert_eq!(
        (all.packets, all.forwarded, all.dropped, all.passed),
        (5, 3, 1, 1)
    );
    Ok(())
}

fn generic_xdp_hands_linux_each_frame_once(placement: &'static str) -> Result<()> {
    require_program!("ip");
    let (far, near) = silent_link()?;
    let near = bridged(&near)?;
    far.wait_for_carrier()?;
    let twinpath = Instance::start(near.namespace(), &macswap(placement, "pass"))?;
    let (wire, linux) = (far.port()?, near.port()?);
    let sizes = [0, 1, 14, 700, 1467, 1468];
    for size in sizes {
        let sent = frame(
            &far,
            &near,
            &[],
            1,
            &[&b"test"[..], &vec![0; size]].concat(),
        );
        wire.send(&sent)?;
        let padding = vec![0; usize::from(placement == "user")];
        assert_eq!(next(&linux)?, Some([sent, padding].concat()));
    }
    let engines = twinpath.status()?.engines;
    let packets = engines.kernel.verdicts.packets + engines.user.verdicts.packets;
    assert_eq!(packets, sizes.len() as u64);
    Ok(())
}
