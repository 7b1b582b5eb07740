//! The kernel engine follows routes and neighbours while no process does.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use anyhow::Context;
use twinpath_lab::{Mac, PacketPort, Process, Signal, require_program, require_root};

use crate::fixture::*;

in_both_placements!(routes_and_neighbours_are_followed_without_a_process);

const GATEWAYS: [Mac; 3] = [
    [2, 0, 0, 0, 0, 10],
    [2, 0, 0, 0, 0, 11],
    [2, 0, 0, 0, 0, 12],
];
/// A network of each IP version, and a server there.
const DISTANT: [(&str, &str); 2] = [
    ("198.18.0.0/16", "198.18.0.1:7"),
    ("2001:db8:9::/48", "[2001:db8:9::1]:7"),
];

/// The packets of both IP versions that Linux has forwarded itself.
fn by_linux(net: &Network) -> Result<u64> {
    let read = |file| {
        net.host
            .run(|| fs::read_to_string(format!("/proc/thread-self/net/{file}")))
    };
    let (v4, v6) = (read("snmp")?, read("snmp6")?);
    let rows = v4.lines().map(|line| line.split(' '));
    let mut columns = rows
        .clone()
        .zip(rows.skip(1))
        .flat_map(|(names, values)| names.zip(values));
    let v4 = columns.find(|&(name, _)| name == "ForwDatagrams");
    let v6 = v6
        .lines()
        .find_map(|it| it.strip_prefix("Ip6OutForwDatagrams"));
    let (v4, v6) = v4.zip(v6).context("Linux does not count")?;
    Ok(v4.1.parse::<u64>()? + v6.trim().parse::<u64>()?)
}

/// Waits until XDP itself sends a datagram for `server` to that gateway.
fn wait_for_gateway(net: &Network, wire: &PacketPort, server: &str, gateway: usize) -> Result<()> {
    let udp = net.udp(server)?;
    eventually(&format!("{server} is behind gateway {gateway}"), || {
        let (before, mark) = (by_linux(net)?, fastrand::u64(..).to_be_bytes());
        udp.send(&mark)?;
        let frame = wire.recv_matching(PATIENCE / 100, |frame| frame.ends_with(&mark))?;
        Ok(frame.is_some_and(|it| it.starts_with(&GATEWAYS[gateway])) && by_linux(net)? == before)
    })
}

/// Has Linux notice within two seconds that a neighbour behind `out0` no longer answers.
fn network() -> Result<Network> {
    let net = Network::new()?;
    for family in ["ipv4", "ipv6"] {
        for (name, value) in [
            ("base_reachable_time_ms", "500"),
            ("delay_first_probe_time", "0"),
            ("retrans_time_ms", "100"),
        ] {
            net.host
                .set_sysctl(&format!("net.{family}.neigh.out0.{name}"), value)?;
        }
    }
    Ok(net)
}

/// Changes the routes and neighbours of a router that `end` has left without a process.
fn follows_after(net: &mut Network, end: impl FnOnce() -> Result<()>) -> Result<()> {
    let wire = net.server_link.port()?;
    for ((distant, server), back) in DISTANT.into_iter().zip(BACK) {
        net.out0.add_neighbour(&format!("{back}10"), GATEWAYS[0])?;
        net.host.add_route(distant, &format!("{back}10"))?;
        wait_for_gateway(net, &wire, server, 0)?;
    }
    net.warm()?;
    end()?;

    for ((distant, server), back) in DISTANT.into_iter().zip(BACK) {
        net.out0.add_neighbour(&format!("{back}11"), GATEWAYS[1])?;
        net.host.delete_route(distant)?;
        net.host.add_route(distant, &format!("{back}11"))?;
        wait_for_gateway(net, &wire, server, 1)?;
        net.out0.add_neighbour(&format!("{back}11"), GATEWAYS[2])?;
        wait_for_gateway(net, &wire, server, 2)?;
    }

    // The servers say nothing of their new address, so Linux must be brought to ask.
    eventually("Linux has lost interest in them", || {
        let busy = "ip neighbour show dev out0 nud reachable nud delay nud probe";
        Ok(run(&net.host, busy)?.is_empty())
    })?;
    net.server_link.set_mac([2, 0, 0, 0, 0, 13])?;
    for prefix in BACK {
        (net.server_link).add_neighbour(&format!("{prefix}1"), net.out0.mac())?;
    }
    let flows = [net.udp(BACKENDS[0][0])?, net.udp(BACKENDS[1][0])?];
    let work = |net: &Network| {
        eventually("XDP reaches the servers", || {
            let before = by_linux(net)?;
            Ok(flows[0].answers()? & flows[1].answers()? && by_linux(net)? == before)
        })
    };
    work(net)?;
    net.out0.flush_neighbours()?;
    work(net)?;

    net.out0.set_mtu(1300)?;
    for backend in [BACKENDS[0][0], BACKENDS[1][0]] {
        net.tcp(backend)?.exchange(20_000, 0)?;
    }
    Ok(())
}

fn routes_and_neighbours_are_followed_without_a_process(placement: &'static str) -> Result<()> {
    require_program!("ip");
    let mut net = network()?;
    let mut twinpath = Instance::start(&net.host, &Config::chain(placement, &["router"]))?;
    let followed = follows_after(&mut net, || twinpath.process.signal(Signal::SIGSTOP));
    twinpath.process.signal(Signal::SIGCONT)?;
    followed?;
    for count in ["fib_lookups", "slow_to_confirm", "too_big"] {
        assert!(twinpath.count(&format!("egress.{count}"))? > 0, "{count}");
    }
    eventually("the mirror is trusted again", || {
        let lookups = twinpath.count("egress.fib_lookups")?;
        net.warm()?;
        Ok(twinpath.count("egress.fib_lookups")? == lookups)
    })
}

#[test]
fn a_long_reload_does_not_make_the_mirror_stale() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::chain("kernel", &["router"]))?;
    let path = twinpath.file.beside("twinpath.toml");
    let text = fs::read(&path)?;
    fs::remove_file(&path)?;
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU)?;
    let mut reload = Process::spawn(&mut twinpath.command("reload"))?;
    // This returns once the reload reads the file, and it then waits for twice the lease.
    let mut file = fs::File::create(&path)?;
    std::thread::sleep(std::time::Duration::from_secs(2));
    net.warm()?;
    file.write_all(&text)?;
    drop(file);
    assert!(reload.wait_timeout(PATIENCE)?.success());
    assert_eq!(twinpath.count("egress.fib_lookups")?, 0);
    Ok(())
}

#[test]
fn status_says_that_the_process_is_stopped() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let mut twinpath = Instance::start(&net.host, &Config::chain("kernel", &[]))?;
    let said = twinpath.file.beside("said");
    let mut status = twinpath.command("status");
    status
        .stdout(Stdio::null())
        .stderr(fs::File::create(&said)?);
    twinpath.process.signal(Signal::SIGSTOP)?;
    let mut status = Process::spawn(&mut status)?;
    let cure = format!("`kill -CONT {}`", twinpath.process.id());
    let told = eventually(
        "it tells",
        || Ok(fs::read_to_string(&said)?.contains(&cure)),
    );
    twinpath.process.signal(Signal::SIGCONT)?;
    assert!(status.wait_timeout(PATIENCE)?.success());
    told
}

#[test]
fn they_are_followed_after_a_kill_and_after_a_stop_that_keeps() -> Result<()> {
    require_root!();
    require_program!("ip");
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        let (bpffs, mut net) = (Bpffs::new()?, network()?);
        let config = bpffs.pinning(Config::chain("user", &["router"]), "keep");
        let mut twinpath = Instance::start(&net.host, &config)?;
        follows_after(&mut net, || twinpath.stop(signal).map(drop))?;
        twinpath.restart(&net.host)?;
        net.warm()?;
        twinpath.carries("user", || net.warm())?;
    }
    Ok(())
}
