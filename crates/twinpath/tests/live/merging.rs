//! The segments and datagrams that a worker merges for Linux arrive as they were sent.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::thread;

use twinpath_lab::{Namespace, Offload, require_program, require_root, scaled};
use twinpath_testkit::engines::sized;

use crate::fixture::*;

const SINKS: [&str; 2] = ["198.51.100.2:7000", "[2001:db8:2::2]:7000"];

/// The frames that the workers have written.
fn writes(net: &Network) -> Result<u64> {
    let text = succeed(net.host.command("cat").arg("/proc/net/dev"))?;
    let taps = text
        .lines()
        .filter(|it| it.trim_start().starts_with("twinpath"));
    taps.map(|it| {
        Ok(it
            .split_whitespace()
            .nth(2)
            .unwrap_or_default()
            .parse::<u64>()?)
    })
    .sum()
}

fn filter(net: &Network, hook: &str, rules: &str) -> Result<()> {
    let chain = format!("chain on {{ type filter hook {hook} priority 0; {rules}; }}");
    succeed(
        net.host
            .command("nft")
            .arg(format!("table inet own {{ {chain}; }}")),
    )
    .map(drop)
}

/// A balancer to [`SINKS`], on a host that forwards only `protocol`.
fn behind_rules(net: &Network, protocol: &str) -> Result<Instance> {
    let mut config = Config::balancer("user");
    config.tables = service(SERVICES[0], &SINKS[..1]) + &service(SERVICES[1], &SINKS[1..]);
    filter(
        net,
        "forward",
        &format!("policy drop; meta l4proto {protocol} accept"),
    )?;
    net.in0.set_offload(Offload::Gro, true)?;
    Instance::start(&net.host, &config)
}

/// Gives whether any segments were merged.
fn upload(
    net: &Network,
    twinpath: &Instance,
    to: &str,
    (server, at): (&Namespace, &str),
) -> Result<bool> {
    let counts = || {
        let verdicts = twinpath.status()?.engines.user.verdicts;
        anyhow::Ok((verdicts.passed + verdicts.via_linux, writes(net)?))
    };
    let mut sent = vec![0; sized(8 << 20)];
    fastrand::Rng::with_seed(1).fill(&mut sent);
    let (listener, before) = (server.run(|| TcpListener::bind(at))?, counts()?);
    let mut sender = net.client.run(|| TcpStream::connect(to))?;
    let (mut receiver, mut received) = (listener.accept()?.0, Vec::new());
    receiver.set_read_timeout(Some(scaled(PATIENCE)))?;
    thread::scope(|scope| {
        let sent = &sent;
        scope.spawn(move || sender.write_all(sent));
        receiver.read_to_end(&mut received)
    })?;
    assert!(received == sent, "{to}");
    let after = counts()?;
    Ok(after.1 - before.1 < (after.0 - before.0) * 9 / 10)
}

#[test]
fn an_upload_reaches_the_host_and_goes_through_its_rules() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let twinpath = behind_rules(&net, "tcp")?;
    for own in ["192.0.2.1:7000", "[2001:db8:1::1]:7000"] {
        assert!(upload(&net, &twinpath, own, (&net.host, own))?, "{own}");
    }
    for (service, backend) in SERVICES.into_iter().zip(SINKS) {
        assert!(
            upload(&net, &twinpath, service, (&net.servers, backend))?,
            "{service}"
        );
    }
    // TCP would send a segment again that a wrong merge has spoilt.
    for receiver in [&net.host, &net.servers] {
        let counters = succeed(receiver.command("nstat").args([
            "-as",
            "*CsumErrors",
            "*TooBigs",
            "*FragFails",
        ]))?;
        assert_eq!(counters.lines().count(), 1, "{counters}");
    }
    Ok(())
}

#[test]
fn without_gro_the_host_s_rules_see_each_segment() -> Result<()> {
    require_root!();
    let (net, own) = (Network::new()?, "192.0.2.1:7000");
    let twinpath = Instance::start(&net.host, &Config::chain("user", &["firewall"]))?;
    for gro in [true, false] {
        net.in0.set_offload(Offload::Gro, gro)?;
        eventually("the workers follow the port", || {
            Ok(upload(&net, &twinpath, own, (&net.host, own))? == gro)
        })?;
    }
    filter(&net, "input", "meta length gt 1500 drop")?;
    upload(&net, &twinpath, own, (&net.host, own)).map(drop)
}

/// Sends bursts, each of which must arrive whole. Gives whether any datagrams were merged.
fn burst(net: &Network, to: &str, receiver: &UdpSocket) -> Result<bool> {
    const SIZE: usize = 1001;
    let sender = net.udp(to)?;
    receiver.set_read_timeout(Some(scaled(PATIENCE)))?;
    let (mut sent, mut received, before) = ([0; 20 * SIZE - 7], [0; 2 * SIZE], writes(net)?);
    for seed in 0..20 {
        fastrand::Rng::with_seed(seed).fill(&mut sent);
        sent.chunks(SIZE).try_for_each(|it| sender.send(it))?;
        for datagram in sent.chunks(SIZE) {
            let length = receiver.recv(&mut received)?;
            assert_eq!(&received[..length], datagram, "{to}");
        }
    }
    Ok(writes(net)? - before < 20 * 20)
}

#[test]
fn datagrams_are_merged_only_where_linux_would_merge_them() -> Result<()> {
    require_root!();
    require_program!("ethtool");
    let (net, own) = (Network::new()?, ["192.0.2.1:7000", "[2001:db8:1::1]:7000"]);
    if !net.host.run(twinpath_linux::Tap::new)?.takes_udp_segments() {
        twinpath_lab::skip!("needs Linux 6.2");
    }
    let _twinpath = behind_rules(&net, "udp")?;
    let bind = |server: &Namespace, at: &str| server.run(|| UdpSocket::bind(at));
    let receivers = [
        (own[0], bind(&net.host, own[0])?),
        (own[1], bind(&net.host, own[1])?),
        (SERVICES[0], bind(&net.servers, SINKS[0])?),
        (SERVICES[1], bind(&net.servers, SINKS[1])?),
    ];
    assert!(!burst(&net, own[0], &receivers[0].1)?);

    run(&net.host, "ethtool -K in0 rx-udp-gro-forwarding on")?;
    (receivers.iter()).try_for_each(|(to, receiver)| eventually(to, || burst(&net, to, receiver)))
}
