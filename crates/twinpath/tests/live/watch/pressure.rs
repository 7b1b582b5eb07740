//! A table, a pool and a cap that run out.

use std::net::UdpSocket;

use twinpath_firewall::status::ConnectionsStatus;
use twinpath_lab::require_root;

use super::*;

#[test]
fn pressure_is_logged_once_with_who_causes_it() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    net.client_link.add_address("192.0.2.66/24")?;
    net.warm()?;
    let mut config = Config::chain("kernel", &["firewall", "balancer", "nat"]);
    config.dataplane = "max_sessions = 1000".into();
    config.interfaces[1].1 = "chain = ['nat', 'balancer', 'firewall']".into();
    config.rules = ["allow established", "allow from 192.0.2.0/24", "drop"]
        .map(Into::into)
        .into();
    config.tables = format!(
        "[[balancer.service]]\naddress = '{}'\nprotocol = 'udp'\nbackends = ['{}']\nmax_sessions = 5\n\
         [nat]\ninside = '192.0.2.0/24'\naddresses = '198.51.100.1'\nports = '2000-2099'\n\
         outside_interfaces = ['out0']\n",
        SERVICES[0], BACKENDS[0][0]
    );
    let twinpath = Instance::start(&net.host, &with_metrics(config))?;
    let series =
        |function, resource| format!("pressure{{function=\"{function}\",resource=\"{resource}\"}}");
    let all = [
        ("firewall", "table"),
        ("nat", "table"),
        ("nat", "ports"),
        ("balancer", "cap"),
    ];
    for (function, resource) in all {
        wait_for_series(&net.host, &series(function, resource), 0.0)?;
    }

    let bind = |port| net.client.run(|| UdpSocket::bind(("192.0.2.66", port)));
    let (scanner, mut ports) = (bind(999)?, 10_000..);
    let mut press = || {
        for port in ports.by_ref().take(100) {
            scanner.send_to(b"scan", ("198.51.100.3", port))?;
        }
        for port in ports.by_ref().take(10) {
            bind(port)?.send_to(b"query", SERVICES[0])?;
        }
        anyhow::Ok(twinpath.status()?.pressure)
    };
    eventually("all four have been counted", || {
        Ok(press()?.iter().filter(|it| it.filled_by.is_some()).count() == 4)
    })?;
    for _ in 0..20 {
        net.tcp(BACKENDS[0][1])?.backend()?;
        press()?;
        std::thread::sleep(std::time::Duration::from_millis(60));
    }

    let (log, text) = (twinpath.log(), succeed(&mut twinpath.command("status"))?);
    for (start, part) in [
        ("`firewall` has a full table", ""),
        ("`nat` has a full table", ""),
        ("`nat` is short of ports", "for udp at 198.51.100.1"),
        (
            "`balancer` has reached a cap",
            "to udp 203.0.113.10:80 (100%)",
        ),
    ] {
        let lines = Vec::from_iter(log.lines().filter(|it| it.contains(start)));
        let names_it = |line: &str| line.contains("from 192.0.2.66 (") && line.contains(part);
        assert!(matches!(lines[..], [line] if names_it(line)), "{lines:?}");
        assert!(text.contains(&format!("warning: {start}")), "{text}");
    }
    assert!(text.contains("192.0.2.66 has the most"), "{text}");
    for (function, resource) in all {
        wait_for_series(&net.host, &series(function, resource), 1.0)?;
    }
    wait_for_series(&net.host, &series("balancer", "table"), 0.0)
}

#[test]
fn the_host_finds_room_in_a_table_that_everybody_else_has_filled() -> Result<()> {
    require_root!();
    /// Of 400. The rest is the reserve of TCP, and the host's.
    const OPEN_TO_UDP: u64 = 368;
    let net = Network::new()?;
    let mut config = Config::chain("kernel", &["firewall"]);
    config.dataplane = "max_sessions = 400".into();
    config.rules = ["allow established", "allow from 100.64.0.0/10", "drop"]
        .map(Into::into)
        .into();
    let twinpath = Instance::start(&net.host, &config)?;
    let wire = net.client_link.port()?;
    eventually("no stranger finds room", || {
        for _ in 0..50 {
            let [a, b] =
                [100, 198].map(|first| ([first, 64, 0, fastrand::u8(..)], fastrand::u16(1..)));
            for (from, to) in [(a, b), (b, a), (a, b)] {
                let mut frame = Vec::new();
                etherparse::PacketBuilder::ethernet2(net.client_link.mac(), net.in0.mac())
                    .ipv4(from.0, to.0, 64)
                    .udp(from.1, to.1)
                    .write(&mut frame, b"hello")?;
                wire.send(&frame)?;
            }
        }
        let table = twinpath
            .status()?
            .details
            .functions
            .get::<ConnectionsStatus>()?
            .context("no table")?;
        Ok(table.sessions >= OPEN_TO_UDP
            && twinpath.count("firewall.connections_not_tracked")? > 500)
    })?;
    Udp::connect(&net.host, BACKENDS[0][0])?.echo(16).map(drop)
}
