//! `allow established` between real sockets. The client is inside, and the servers are outside.

use std::io::ErrorKind;

use twinpath_firewall::status::{ConnectionsStatus, FirewallStatus};
use twinpath_lab::{require_program, require_root};

use crate::fixture::*;

const PLACEMENTS: [&str; 4] = ["kernel", "user", "hybrid", "split"];
const SERVERS: [&str; 2] = [BACKENDS[0][0], BACKENDS[1][0]];

fn config(more_rules: &[&str]) -> Config {
    let mut config = Config::chain("kernel", &["firewall", "router"]);
    config.dataplane = r#"sockets = "open""#.into();
    config.interfaces[1].1 = r#"chain = ["wan", "router"]"#.into();
    let rules = [&["allow established"], more_rules].concat();
    config.tables =
        format!("[function.wan]\ntype = \"firewall\"\ndefault = \"drop\"\nrules = {rules:?}\n");
    config
}

#[test]
fn replies_come_in_and_nothing_else() -> Result<()> {
    require_root!();
    require_program!("ping");
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &config(&[]))?;
    let mut dropped = 0;
    for placement in PLACEMENTS {
        twinpath.place(placement)?;
        for from in [&net.client, &net.host] {
            for (server, prefix) in SERVERS.into_iter().zip(BACK) {
                Tcp::connect(from, server)?.exchange(20_000, 20_000)?;
                Udp::connect(from, server)?.echo(4000)?;
                ping(from, &format!("{prefix}2"))?;
            }
        }
        dropped = twinpath.count("wan.default")?;
        for inside in ["192.0.2.2:53", "[2001:db8:1::2]:53", "198.51.100.1:53"] {
            Udp::connect(&net.servers, inside)?.send(b"unasked")?;
        }
        eventually("they are dropped", || {
            Ok(twinpath.count("wan.default")? >= dropped + 3)
        })?;
    }
    assert!(dropped >= 9);
    for closed in ["198.51.100.2:7", "[2001:db8:2::2]:7"] {
        for from in [&net.client, &net.host] {
            assert_eq!(
                Udp::connect(from, closed)?.error()?,
                ErrorKind::ConnectionRefused
            );
        }
    }
    let details = twinpath.status()?.details;
    let hits = &details.functions.each::<FirewallStatus>()?["wan"].hits;
    assert_eq!((hits.len(), &hits[0].of.rule[..]), (1, "allow established"));
    assert!(
        details
            .functions
            .get::<ConnectionsStatus>()?
            .is_some_and(|it| it.sessions >= 32)
    );
    Ok(())
}

#[test]
fn connections_live_through_moves_and_reloads() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &config(&[]))?;
    net.warm()?;
    let steady = Steady::start(&net.client, &SERVERS)?;
    for placement in PLACEMENTS.iter().rev() {
        twinpath.place(placement)?;
        steady.advance()?;
    }
    // A table that was lost would have them tracked anew.
    let tracked = twinpath.count("firewall.connections_tracked")?;
    twinpath.reload(&config(&["allow tcp to port 22"]))?;
    steady.advance()?;
    assert_eq!(twinpath.count("firewall.connections_tracked")?, tracked);
    steady.finish()
}

fn start_around_nat(net: &Network) -> Result<Instance> {
    run(&net.servers, "ip route add blackhole 192.0.2.0/24")?;
    net.servers.set_sysctl("net.ipv4.icmp_ratelimit", "0")?;
    let mut config = config(&[]);
    config.interfaces[0].1 = r#"chain = ["firewall", "nat"]"#.into();
    config.interfaces[1].1 = r#"chain = ["nat", "wan"]"#.into();
    config.tables += "[nat]\ninside = '192.0.2.0/24'\naddresses = '198.51.100.1'";
    Instance::start(&net.host, &config)
}

#[test]
fn mirrored_chains_work_around_nat() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let twinpath = start_around_nat(&net)?;
    assert!(!twinpath.log().contains("mirror"));
    for placement in PLACEMENTS {
        twinpath.place(placement)?;
        for from in [&net.client, &net.host] {
            Tcp::connect(from, SERVERS[0])?.exchange(20_000, 20_000)?;
            let error = Udp::connect(from, "198.51.100.2:7")?.error()?;
            assert_eq!(error, ErrorKind::ConnectionRefused);
        }
    }
    Ok(())
}

#[test]
fn a_translated_flow_that_linux_forwards_is_tracked_once() -> Result<()> {
    require_root!();
    require_program!("nft");
    let net = Network::new()?;
    for command in [
        "nft add table inet host",
        "nft add chain inet host guard { type filter hook forward priority 0 ; }",
        "nft add rule inet host guard udp dport 7001 drop",
    ] {
        run(&net.host, command)?;
    }
    let twinpath = start_around_nat(&net)?;
    let tracked = || -> Result<u64> {
        Ok(twinpath.count("firewall.connections_tracked")?
            + twinpath.count("wan.connections_tracked")?)
    };
    for placement in PLACEMENTS {
        twinpath.place(placement)?;
        let before = tracked()?;
        Udp::connect(&net.client, SERVERS[0])?.echo(100)?;
        assert_eq!(tracked()? - before, 1, "{placement}");
    }
    Ok(())
}

#[test]
fn nothing_is_tracked_without_the_rule() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
    net.use_services()?;
    assert!(
        twinpath
            .status()?
            .details
            .functions
            .get::<ConnectionsStatus>()?
            .is_none()
    );
    assert_eq!(twinpath.count("firewall.connections_tracked")?, 0);
    assert!(!twinpath.log().contains("on what Linux sends"));
    Ok(())
}

/// Frames that the host writes to its port meet the TC hook as a PPP device's do.
#[test]
fn the_hosts_own_connections_are_tracked_inside_pppoe() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &config(&[]))?;
    let (own, far) = (net.out0.port()?, net.server_link.port()?);
    let frame = |to: [u8; 6], addresses: [u8; 2], [from_port, to_port]: [u16; 2]| {
        let mut frame = [
            &to[..],
            &[2; 6],
            &[0x88, 0x64, 0x11, 0, 0, 1, 0, 34, 0, 0x21],
        ]
        .concat();
        let [source, destination] = addresses.map(|host| [203, 0, 113, host]);
        let udp = etherparse::PacketBuilder::ipv4(source, destination, 64).udp(from_port, to_port);
        udp.write(&mut frame, b"data").map(|()| frame)
    };
    for (port, placement) in (1000..).zip(PLACEMENTS) {
        twinpath.place(placement)?;
        let reply = frame(net.out0.mac(), [2, 1], [53, port])?;
        let before = twinpath.count("wan.default")?;
        far.send(&reply)?;
        twinpath.wait_for_count("wan.default", before + 1)?;
        own.send(&frame(net.server_link.mac(), [1, 2], [port, 53])?)?;
        far.send(&reply)?;
        let arrived = own.recv_matching(PATIENCE, |it| it.starts_with(&reply))?;
        assert!(arrived.is_some(), "{placement}");
        assert_eq!(twinpath.count("wan.default")?, before + 1);
    }
    Ok(())
}
