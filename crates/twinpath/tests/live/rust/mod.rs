//! Functions in Rust, and classes of service.

mod built_in;
mod example;
mod explain;
mod files;
mod probe;
mod queues;
mod restarts;

use std::fs::File;
use std::io::ErrorKind;
use std::process::Command;
use std::time::Duration;

use etherparse::PacketBuilder;
use twinpath_core::status::Counts;
use twinpath_daemon::pcap;
use twinpath_firewall::status::FirewallStatus;
use twinpath_lab::{
    Link, Namespace, Offload, PacketPort, Signal, Veth, require_program, require_root,
};

use crate::fixture::*;

in_both_placements!(
    payloads_change_and_checksums_hold,
    a_panic_costs_one_batch,
    what_came_before_is_remembered,
    nothing_passes_a_stopped_worker,
);

const PROBES: &str =
    "[function.probe]\ntype = \"probe\"\n[function.last]\ntype = \"probe\"\nslow = true\n";

fn config(placement: &'static str, chain: &[&str]) -> Config {
    let mut config = Config::chain(placement, chain).backends(&[0, 1]);
    config.rules = vec![
        format!("drop tcp from any to any port {BLOCKED_PORT}"),
        "allow udp".into(),
    ];
    config.tables += PROBES;
    config
}

fn start(host: &Namespace, config: &Config) -> Result<Instance> {
    Instance::start_with(probe::program(Some(host)), ConfigFile::new(config)?)
}

/// Also gives the drops so far: a link's own multicast may come before the workers do.
fn start_warm(net: &Network, config: &Config) -> Result<(Instance, Counts)> {
    let twinpath = start(&net.host, config)?;
    net.warm()?;
    let early = twinpath.status()?.details.drops;
    assert!(
        early.keys().all(|it| it.ends_with(".no_worker")),
        "{early:?}"
    );
    Ok((twinpath, early))
}

/// The echo of a datagram, less the backend's number.
fn echo(udp: &Udp, payload: &[u8]) -> Result<Vec<u8>> {
    udp.send(payload)?;
    let mut reply = vec![0; 1 << 16];
    let length = udp.0.recv(&mut reply)?;
    reply.truncate(length - 1);
    Ok(reply)
}

/// A link on which nothing is sent unasked, with the host at the second end.
fn silent_link(veth: Veth) -> Result<(Link, Link)> {
    let (far, host) = (Namespace::without_ipv6()?, Namespace::without_ipv6()?);
    veth.connect(&far, "eth0", &host, "in0")
}

fn datagram([from, to]: [[u8; 6]; 2], port: u16, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(from, to)
        .ipv4([192, 0, 2, 2], [192, 0, 2, 1], 64)
        .udp(4000, port)
        .write(&mut frame, payload)
        .unwrap();
    frame
}

/// Waits while the veth's ring is full.
fn send(wire: &PacketPort, frame: &[u8]) -> Result<()> {
    eventually("the link takes a frame", || Ok(wire.send(frame).is_ok()))
}

/// Has `program` replay `frames` by the configuration in `file`. `out.pcap` is beside that.
fn replay(mut program: Command, file: &ConfigFile, frames: &[Vec<u8>]) -> Result<Command> {
    pcap::write_frames(&file.beside("in.pcap"), frames)?;
    program.current_dir(file.beside(""));
    program.args("replay -c twinpath.toml in.pcap -o out.pcap --json".split(' '));
    Ok(program)
}

/// Linux checks the checksums, of which the client leaves some to a NIC that a veth does not have.
fn payloads_change_and_checksums_hold(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let (twinpath, early) = start_warm(&net, &config(placement, &["balancer", "probe"]))?;
    for offload in [false, true] {
        net.client_link.set_offload(Offload::TxChecksum, offload)?;
        for service in SERVICES {
            let udp = net.udp(service)?;
            for text in ["shout", "shout!", &"shout it out".repeat(100)] {
                let reply = echo(&udp, text.as_bytes())?;
                assert_eq!(String::from_utf8(reply)?, text.to_uppercase());
            }
        }
        net.use_services()?;
    }
    let status = twinpath.status()?;
    assert_eq!(status.details.drops, early);
    assert_eq!(status.engines.kernel.verdicts.forwarded, 0);
    Ok(())
}

fn a_panic_costs_one_batch(placement: &'static str) -> Result<()> {
    let (far, near) = silent_link(Veth::new())?;
    let mut config = config(placement, &["firewall", "probe"]);
    config.interfaces.truncate(1);
    let twinpath = start(near.namespace(), &config)?;
    let (wire, linux) = (far.port()?, near.port()?);
    let frame = |payload: &[u8]| datagram([far.mac(), near.mac()], 1, payload);
    let counts_are = |own, shared| {
        wire.send(&frame(b"count.."))?;
        let expected = frame(&[b"count", &[own, shared][..]].concat());
        assert_eq!(linux.recv(PATIENCE)?, Some(expected));
        anyhow::Ok(())
    };
    counts_are(1, 1)?;
    counts_are(2, 2)?;
    for panics in 1..=3 {
        wire.send(&frame(b"panic"))?;
        twinpath.wait_for_count("probe.panicked", panics)?;
    }
    // The worker has a new clone, and so it has after a reload.
    counts_are(1, 3)?;
    twinpath.reload(&config)?;
    counts_are(1, 4)?;
    assert_eq!(twinpath.count("probe.panicked")?, 3);
    let log = twinpath.log();
    assert_eq!(log.matches("as it was told").count(), 1, "{log}");
    assert!(log.contains("`probe` panicked at"), "{log}");

    // With this port, its destructor panics.
    config.tables = config
        .tables
        .replacen("[function.last]", "port = 666\n[function.last]", 1);
    for shared in 5..=7 {
        twinpath.reload(&config)?;
        counts_are(1, shared)?;
    }
    assert!(twinpath.log().contains("it will not go"));
    Ok(())
}

/// The error must quote the packet as it was before the balancer, which may have run in XDP.
fn what_came_before_is_remembered(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let twinpath = start(&net.host, &config(placement, &["balancer", "probe"]))?;
    net.warm()?;
    let (udp, wire) = (net.udp(SERVICES[0])?, net.client_link.port()?);
    udp.0.set_ttl(1)?;
    udp.send(b"too far")?;
    let error = wire.recv_matching(PATIENCE, |frame| frame.len() > 66 && frame[23] == 1)?;
    let error = error.expect("an ICMP error");
    assert_eq!((error[34], &error[58..62]), (11, &[203, 0, 113, 10][..]));
    twinpath.wait_for_count("egress.icmp_errors_sent", 1)
}

fn nothing_passes_a_stopped_worker(placement: &'static str) -> Result<()> {
    const FRAMES: u64 = 2500;
    let (far, near) = silent_link(Veth::new())?;
    let mut config = config(placement, &["firewall", "probe"]);
    config.interfaces.truncate(1);
    let mut twinpath = start(near.namespace(), &config)?;
    let (wire, linux) = (far.port()?, near.port()?);
    twinpath.process.signal(Signal::SIGSTOP)?;
    let threads = format!("/proc/{}/task", twinpath.process.id());
    eventually("every thread has stopped", || {
        let stat = |thread: std::fs::DirEntry| std::fs::read_to_string(thread.path().join("stat"));
        let mut stats = std::fs::read_dir(&threads)?.flatten().flat_map(stat);
        Ok(stats.all(|stat| stat.contains(") T ")))
    })?;
    let frame = datagram([far.mac(), near.mac()], 1, b"drop!");
    (0..FRAMES).try_for_each(|_| send(&wire, &frame))?;
    twinpath.process.signal(Signal::SIGCONT)?;

    eventually("every frame is accounted for", || {
        Ok(twinpath.count("probe.told")? + twinpath.count("probe.no_worker")? == FRAMES)
    })?;
    assert!(twinpath.count("probe.no_worker")? > 0);
    assert_eq!(linux.recv(Duration::ZERO)?, None);
    twinpath.wait_for_hits(&[FRAMES])
}

#[test]
fn what_comes_first_stays_in_the_kernel() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let mut config = config("kernel", &["firewall", "probe"]);
    config.rules = vec![format!("drop udp from any to any port {BLOCKED_PORT}")];
    let twinpath = start(&net.host, &config)?;
    let early = twinpath.count("probe.no_worker")?;
    net.send_blocked(5)?;
    twinpath.wait_for_count("firewall.rule", 5)?;
    let refused = net.udp(&format!("{}:1", HOST[0]))?.error()?;
    assert_eq!(refused, ErrorKind::ConnectionRefused);

    let status = twinpath.status()?;
    let [kernel, user] = [status.engines.kernel, status.engines.user].map(|it| it.verdicts);
    assert_eq!([kernel.packets, kernel.dropped], [5 + early; 2]);
    assert_eq!(user.dropped, 0);
    assert_eq!(status.placed.active, "kernel");
    let reason = status.placed.reason;
    assert!(reason.contains("`probe` is written in Rust"), "{reason}");
    Ok(())
}

/// The first, a middle and the last function must each have counted every datagram once.
#[test]
fn moves_and_reloads_skip_and_repeat_nothing() -> Result<()> {
    require_root!();
    let net = Network::cabled(Veth::new().queues(2), Veth::new().queues(2))?.addressed()?;
    let chains = [
        ["firewall", "balancer", "probe", "last"],
        ["firewall", "probe", "balancer", "last"],
        ["last", "firewall", "balancer", "probe"],
    ];
    let (twinpath, early) = start_warm(&net, &config("kernel", &chains[0]))?;
    let traffic = Steady::start(&net.client, &SERVICES)?;
    for chain in chains.iter().rev() {
        for placement in ["user", "hybrid", "split", "auto", "kernel"] {
            twinpath.place(placement)?;
            traffic.advance()?;
        }
        for placement in ["kernel", "hybrid"] {
            twinpath.place(placement)?;
            twinpath.reload(&config("kernel", chain))?;
            traffic.advance()?;
        }
    }
    traffic.finish()?;
    let details = twinpath.status()?.details;
    let seen = ["probe.udp", "last.udp"].map(|name| details.events[name]);
    assert_eq!(
        seen,
        [details.functions.each::<FirewallStatus>()?["firewall"].hits[0].packets; 2]
    );
    assert_eq!((details.drops, details.lost), (early, Counts::new()));
    Ok(())
}

#[test]
fn a_reload_adds_and_removes_one() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let without = config("kernel", &["balancer"]);
    let twinpath = start(&net.host, &without)?;
    net.warm()?;
    let (traffic, udp) = (
        Steady::start(&net.client, &SERVICES)?,
        net.udp(SERVICES[0])?,
    );
    for _ in 0..2 {
        twinpath.reload(&config("kernel", &["balancer", "probe"]))?;
        assert_eq!(echo(&udp, b"shout")?, b"SHOUT");
        traffic.advance()?;
        twinpath.reload(&without)?;
        assert_eq!(echo(&udp, b"shout")?, b"shout");
        twinpath.carries("kernel", || traffic.advance())?;
    }
    traffic.finish()
}

#[test]
fn it_lives_through_a_change_of_backends_and_a_rollback() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let (twinpath, _) = start_warm(&net, &config("kernel", &["balancer", "probe"]))?;
    let traffic = Steady::start(&net.client, &SERVICES)?;
    let add = format!(
        "backend add 198.51.100.9 --weight 0 --service {}",
        SERVICES[0]
    );
    succeed(&mut twinpath.command(&add))?;
    traffic.advance()?;
    twinpath.file.write(&config("kernel", &["balancer"]))?;
    succeed(&mut twinpath.command("reload --confirm 1"))?;
    twinpath.wait_for_log("INFO rolled back")?;
    assert_eq!(echo(&net.udp(SERVICES[0])?, b"shout")?, b"SHOUT");
    traffic.advance()?;
    traffic.finish()
}

/// At this MTU, a frame with its note is too long for the smaller of a socket's two sizes.
#[test]
fn a_full_frame_has_room_for_its_note() -> Result<()> {
    require_root!();
    let (far, near) = silent_link(Veth::new().mtu(1750))?;
    let mut config = config("kernel", &["firewall", "probe"]);
    config.interfaces.truncate(1);
    let _twinpath = start(near.namespace(), &config)?;
    let (wire, linux) = (far.port()?, near.port()?);
    let frame = datagram([far.mac(), near.mac()], 1, &[0; 1750 - 28]);
    wire.send(&frame)?;
    assert_eq!(linux.recv(PATIENCE)?, Some(frame));
    Ok(())
}

#[test]
fn generic_xdp_hands_over_too() -> Result<()> {
    require_root!();
    require_program!("ip");
    let (far, near) = silent_link(Veth::new())?;
    let near = crate::topologies::bridged(&near)?;
    far.wait_for_carrier()?;
    let mut config = config("kernel", &["firewall", "probe"]);
    config.interfaces.truncate(1);
    let twinpath = start(near.namespace(), &config)?;
    let (wire, linux) = (far.port()?, near.port()?);
    for size in [5, 1472] {
        let text = format!("{:x<size$}", "shout");
        let frame = |text: &str| datagram([far.mac(), near.mac()], 1, text.as_bytes());
        wire.send(&frame(&text))?;
        let expected = frame(&text.to_uppercase());
        let got = linux.recv_matching(PATIENCE, |got| got.starts_with(&expected))?;
        assert!(got.is_some(), "a payload of {size} bytes");
    }
    assert_eq!(twinpath.status()?.interfaces[0].xdp, "generic");
    twinpath.wait_for_count("probe.udp", 2)
}
