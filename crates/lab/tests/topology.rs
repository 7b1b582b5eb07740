//! Topologies, checked with real traffic and against `ip` and `ethtool`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use twinpath_lab::{Link, Namespace, Offload, Veth, require_program, require_root, scaled, skip};

const TIMEOUT: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_millis(50);

fn quiet_pair(veth: Veth) -> Result<(Link, Link)> {
    let (a, b) = (Namespace::without_ipv6()?, Namespace::without_ipv6()?);
    veth.connect(&a, "a0", &b, "b0")
}

fn output(link: &Link, program: &Path, arguments: &str) -> Result<String> {
    let mut command = link.namespace().command(program);
    let output = command.args(arguments.split(' ')).output()?;
    assert!(output.status.success(), "{output:?}");
    Ok(String::from_utf8(output.stdout)?)
}

/// A frame of an experimental EtherType, behind `tags`.
fn frame(tags: &[u8]) -> Vec<u8> {
    [&[2; 12], tags, &[0x88, 0xb5], &[7; 50]].concat()
}

#[test]
fn tcp_crosses_a_router_in_both_families() -> Result<()> {
    require_root!();
    let (client, router, server) = (Namespace::new()?, Namespace::new()?, Namespace::new()?);
    let (client0, in0) = Veth::new().connect(&client, "eth0", &router, "in0")?;
    let (server0, out0) = Veth::new().connect(&server, "eth0", &router, "out0")?;
    router.enable_forwarding()?;

    for (near, far, length, default) in [
        ("192.0.2.", "198.51.100.", 24, "0.0.0.0/0"),
        ("2001:db8:1::", "2001:db8:2::", 64, "::/0"),
    ] {
        for (host, gateway, net) in [(&client0, &in0, near), (&server0, &out0, far)] {
            gateway.add_address(&format!("{net}1/{length}"))?;
            host.add_address(&format!("{net}2/{length}"))?;
            host.namespace().add_route(default, &format!("{net}1"))?;
        }
        let listener = server.run(|| TcpListener::bind((format!("{far}2"), 80)))?;
        let address = listener.local_addr()?;
        let connect = move || TcpStream::connect_timeout(&address, scaled(TIMEOUT));
        client.spawn(connect).join().unwrap()?.write_all(b"hello")?;

        let (mut stream, peer) = listener.accept()?;
        let mut text = String::new();
        stream.read_to_string(&mut text)?;
        assert_eq!(text, "hello");
        assert_eq!(peer.ip().to_string(), format!("{near}2"));

        client.delete_route(default)?;
        let error = client.run(connect).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::ENETUNREACH));
    }
    Ok(())
}

#[test]
fn options_reach_the_kernel() -> Result<()> {
    require_root!();
    let (ip, ethtool) = (require_program!("ip"), require_program!("ethtool"));
    let macs = ([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]);
    let (a, mut b) = quiet_pair(Veth::new().queues(3).mtu(2000).macs(macs.0, macs.1))?;
    assert_eq!((a.mac(), b.mac()), macs);

    b.set_mac([2, 0, 0, 0, 0, 3])?;
    let shown = output(&b, &ip, "-d link show b0")?;
    assert!(shown.starts_with(&format!("{}: b0", b.index())), "{shown}");
    for part in ["mtu 2000", "numrxqueues 3", "02:00:00:00:00:03", "state UP"] {
        assert!(shown.contains(part), "no {part} in {shown}");
    }
    b.set_mtu(1280)?;
    assert_eq!((a.mtu()?, b.mtu()?), (2000, 1280));

    for (offload, name, default) in [
        (Offload::TxChecksum, "tx-checksumming", false),
        (Offload::Vlan, "tx-vlan-offload", false),
        (Offload::Vlan, "rx-vlan-offload", false),
        (Offload::Gro, "generic-receive-offload", true),
    ] {
        for on in [default, !default] {
            assert_eq!(b.offload(offload)?, on, "{name}");
            let line = format!("{name}: {}", if on { "on" } else { "off" });
            assert!(output(&b, &ethtool, "-k b0")?.contains(&line), "{line}");
            b.set_offload(offload, !on)?;
        }
    }

    b.delete()?;
    assert!(a.namespace().link("a0").is_err());
    Ok(())
}

#[test]
fn a_port_gets_frames_as_they_were_sent() -> Result<()> {
    require_root!();
    let (a, b) = quiet_pair(Veth::new())?;
    let (sender, bystander, receiver) = (a.port()?, a.port()?, b.port()?);
    for tags in [
        &[][..],
        &[0x81, 0x00, 0x00, 0x00],
        &[0x81, 0x00, 0xa0, 0x07],
        &[0x88, 0xa8, 0x00, 0x05, 0x81, 0x00, 0x00, 0x07],
    ] {
        sender.send(&frame(tags))?;
        assert_eq!(receiver.recv(TIMEOUT)?, Some(frame(tags)));
    }
    assert_eq!(receiver.recv(SILENCE)?, None);
    assert_eq!(bystander.recv(SILENCE)?, None);

    b.set_down()?;
    b.set_up()?;
    a.wait_for_carrier()?;
    b.wait_for_carrier()?;
    sender.send(&frame(&[]))?;
    assert_eq!(receiver.recv(TIMEOUT)?, Some(frame(&[])));
    Ok(())
}

#[test]
fn tcp_segments_are_not_merged() -> Result<()> {
    require_root!();
    let (a, b) = quiet_pair(Veth::new())?;
    a.add_address("192.0.2.1/24")?;
    b.add_address("192.0.2.2/24")?;
    let port = b.port()?;
    let _listener = b.namespace().run(|| TcpListener::bind("192.0.2.2:80"))?;
    let mut stream = a.namespace().run(|| TcpStream::connect("192.0.2.2:80"))?;

    stream.write_all(&[0; 8000])?;
    let first = port.recv_matching(TIMEOUT, |frame| frame.len() > 100)?;
    assert_eq!(first.map(|frame| frame.len()), Some(1514));
    Ok(())
}

#[test]
fn a_flushed_neighbour_is_asked_for_again() -> Result<()> {
    require_root!();
    let (a, b) = quiet_pair(Veth::new())?;
    a.add_address("192.0.2.1/24")?;
    a.add_route("198.51.100.0/24")?;
    a.add_neighbour("198.51.100.9", [2, 0, 0, 0, 0, 9])?;
    let socket = a.namespace().run(|| UdpSocket::bind("192.0.2.1:0"))?;
    let port = b.port()?;

    socket.send_to(b"known", "198.51.100.9:9")?;
    assert_eq!(port.recv(TIMEOUT)?.unwrap()[..6], [2, 0, 0, 0, 0, 9]);

    a.flush_neighbours()?;
    socket.send_to(b"unknown", "198.51.100.9:9")?;
    assert_eq!(port.recv(TIMEOUT)?.unwrap()[12..14], [0x08, 0x06]);

    a.delete_address("192.0.2.1/24")?;
    assert!(socket.send_to(b"gone", "198.51.100.9:9").is_err());
    Ok(())
}

#[test]
fn a_vlan_tags_its_frames() -> Result<()> {
    require_root!();
    let (a, b) = quiet_pair(Veth::new())?;
    let vlan = match a.add_vlan("a0.7", 7) {
        Err(error) if os_error(&error) == Some(libc::EOPNOTSUPP) => skip!("the kernel lacks 8021q"),
        other => other?,
    };
    let port = b.port()?;
    vlan.port()?.send(&frame(&[]))?;
    assert_eq!(port.recv(TIMEOUT)?, Some(frame(&[0x81, 0x00, 0x00, 0x07])));
    Ok(())
}

fn os_error(error: &anyhow::Error) -> Option<i32> {
    error.downcast_ref::<std::io::Error>()?.raw_os_error()
}
