//! Traffic over the ports beneath a bond, while they fail, come and go.

use std::fs::{self, File};
use std::net::UdpSocket;

use serde_json::Value;
use twinpath_lab::{Offload, Process, Signal, Veth};

use super::{Busy, bonded, interface, ip, supported, wait_for_ports, xdp};
use crate::fixture::*;

/// The lab's namespaces have no name by which twinpath could look at a veth's peer.
const TRUSTING: &str = "attach = 'ports'\n";

/// What the client's end of a cable has received.
fn received(net: &Network, name: &str) -> Result<u64> {
    let shown = run(&net.client, &format!("ip -j -s link show {name}"))?;
    let shown: Value = serde_json::from_str(&shown)?;
    Ok(shown[0]["stats64"]["rx"]["packets"].as_u64().unwrap())
}

#[test]
fn a_vlan_on_an_active_backup_bond() -> Result<()> {
    let Some(()) = supported()? else {
        return Ok(());
    };
    let mut net = bonded("mode active-backup")?;
    let (member, other) = (
        net.in0.clone(),
        net.host.link("bond0")?.add_vlan("other", 8)?,
    );
    member.set_offload(Offload::Vlan, true)?;
    add_addresses(&other, SIDE, 1)?;
    add_addresses(&net.client.link("bond0")?.add_vlan("other", 8)?, SIDE, 2)?;
    net.in0 = net.host.link("bond0")?.add_vlan("front", 7)?;
    net.client_link = net.client.link("bond0")?.add_vlan("front", 7)?;
    let net = net.addressed()?;
    let _unfiltered = Servers::on(&net.host, [(0, "198.19.0.1:9"), (0, "192.0.2.1:7")])?;
    let bpffs = Bpffs::new()?;
    let mut config = bpffs.pinning(Config::balancer("kernel"), "detach");
    config.interfaces[0].0 = "front";
    config.interfaces[0].1 += TRUSTING;
    let mut twinpath = Instance::start(&net.host, &config)?;
    wait_for_ports(&twinpath, "front", "in0 (in1)")?;
    let modes = ["in0", "in1", "bond0", "front"].map(|name| xdp(&net.host, name).unwrap());
    assert_eq!(modes, ["xdp", "xdp", "", ""]);
    twinpath.wait_for_log("changed rx-vlan-offload of in0 from on to off")?;
    net.warm()?;

    for (placement, blocked) in ["kernel", "user", "hybrid", "split"].into_iter().zip(1..) {
        twinpath.place(placement)?;
        let engine = placement.replace("split", "user");
        twinpath.carries(&engine, || net.use_services())?;
        // Linux gets full frames with their tag, and the firewall only those of its own VLAN.
        net.udp("192.0.2.1:7")?.echo(4000)?;
        net.udp("198.19.0.1:9")?.echo(100)?;
        net.send_blocked(1)?;
        twinpath.wait_for_count("firewall.rule", blocked)?;
    }

    let busy = Busy::start(&net)?;
    for (placement, dead, ports) in [("kernel", "in0", "(in0) in1"), ("user", "in1", "in0 (in1)")] {
        twinpath.place(placement)?;
        ip(&net.host, &format!("link set {dead} down"))?;
        wait_for_ports(&twinpath, "front", ports)?;
        busy.advance()?;
        twinpath.carries(placement, || net.use_services())?;
        ip(&net.host, &format!("link set {dead} up"))?;
    }
    assert_eq!(twinpath.log().matches("bond0 sends by in1\n").count(), 1);

    // With no process the firewall holds, and a failover breaks no connection.
    twinpath.stop(Signal::SIGKILL)?;
    busy.advance()?;
    ip(&net.host, "link set in0 down")?;
    busy.advance()?;
    let closed = net
        .host
        .run(|| UdpSocket::bind(("192.0.2.1", BLOCKED_PORT)))?;
    net.udp("192.0.2.1:9")?.send(b"blocked")?;
    net.udp("192.0.2.1:7")?.echo(100)?;
    closed.set_nonblocking(true)?;
    assert!(closed.recv(&mut [0; 16]).is_err());
    ip(&net.host, "link set in0 up")?;
    twinpath.restart(&net.host)?;
    assert!(twinpath.status()?.pinned.unwrap().adopted);
    wait_for_ports(&twinpath, "front", "(in0) in1")?;
    twinpath.carries("kernel", || busy.advance())?;
    twinpath.place("user")?;

    // A new member joins, and the active one leaves.
    Veth::new().connect(&net.client, "eth2", &net.host, "in2")?;
    let change = |gone, new| {
        format!("link set {gone} nomaster\nlink set {new} down\nlink set {new} master bond0")
    };
    ip(&net.client, &change("eth1", "eth2"))?;
    ip(&net.host, &change("in1", "in2"))?;
    wait_for_ports(&twinpath, "front", "in0 (in2)")?;
    assert_eq!(xdp(&net.host, "in1")?, "");
    busy.advance()?;
    busy.finish()?;

    // The client sends by a member that the host's bond does not listen to.
    let activate = |side, name: &str| {
        let line = format!("link set bond0 type bond active_slave {name}");
        eventually("the member is up", || Ok(ip(side, &line).is_ok()))
    };
    activate(&net.host, "in2")?;
    wait_for_ports(&twinpath, "front", "(in0) in2")?;
    let (sink, udp) = (net.server_link.port()?, net.udp(SERVICES[0])?);
    for placement in ["kernel", "user"] {
        twinpath.place(placement)?;
        let before = twinpath.count("egress.slow_inactive_member")?;
        udp.send(b"by the backup")?;
        eventually("it is left to Linux", || {
            Ok(twinpath.count("egress.slow_inactive_member")? > before)
        })?;
    }
    activate(&net.client, "eth2")?;
    udp.send(b"by the active")?;
    let ours = |frame: &[u8]| frame.windows(7).any(|it| it == b"by the ");
    let first = sink.recv_matching(PATIENCE, ours)?.unwrap();
    assert!(first.ends_with(b"by the active"));
    twinpath.carries("user", || net.use_services())?;

    twinpath.stop(Signal::SIGTERM)?;
    assert_eq!(xdp(&net.host, "in0")? + &xdp(&net.host, "in2")?, "");
    assert!(member.offload(Offload::Vlan)?);
    Ok(())
}

#[test]
fn an_lacp_bond_with_and_without_tags() -> Result<()> {
    let Some(()) = supported()? else {
        return Ok(());
    };
    let mut net = bonded("mode 802.3ad lacp_rate fast xmit_hash_policy layer3+4")?;
    for side in [&net.host, &net.client] {
        ip(
            side,
            "link add link bond0 name front up type vlan protocol 802.1ad id 7",
        )?;
        add_addresses(
            &side.link("bond0")?,
            SIDE,
            1 + u8::from(std::ptr::eq(side, &net.client)),
        )?;
    }
    for name in ["eth0", "eth1"] {
        run(
            &net.client,
            &format!("ethtool -K {name} tx-vlan-stag-hw-insert off"),
        )?;
    }
    (net.in0, net.client_link) = (net.host.link("front")?, net.client.link("front")?);
    let net = net.addressed()?;
    let mut config = Config::balancer("kernel");
    config.interfaces[0].0 = "front";
    config.interfaces[0].1 += TRUSTING;
    // It drops every frame that it sees, LACP's too.
    (config.interfaces).push(("bond0", "chain = ['macswap']".into()));
    config.tables += "[macswap]\naction = 'drop'\n[metrics]\nlisten = '127.0.0.1:9464'\n";
    let twinpath = Instance::start(&net.host, &config)?;
    wait_for_ports(&twinpath, "front", "in0 in1")?;
    wait_for_ports(&twinpath, "bond0", "in0 in1")?;
    net.warm()?;
    net.udp("198.19.0.1:7")?.send(b"untagged")?;
    eventually("the bond's own chain has run", || {
        Ok(interface(&twinpath, "bond0")?
            .engines
            .kernel
            .verdicts
            .dropped
            > 0)
    })?;

    let spreads = |placement| {
        let before = [received(&net, "eth0")?, received(&net, "eth1")?];
        twinpath.carries(placement, || {
            let mut flows = (0..24).map(|_| net.udp(SERVICES[0]));
            flows.try_for_each(|udp| {
                udp.and_then(|it| (0..4).try_for_each(|_| it.echo(50).map(drop)))
            })
        })?;
        assert!(received(&net, "eth0")? >= before[0] + 12);
        assert!(received(&net, "eth1")? >= before[1] + 12);
        anyhow::Ok(())
    };
    spreads("kernel")?;
    succeed(&mut twinpath.command("placement set user --interface front"))?;
    succeed(&mut twinpath.command("placement set user --interface out0"))?;
    assert_eq!(interface(&twinpath, "bond0")?.placed.active, "kernel");
    spreads("user")?;

    // The aggregator forms again only if LACP gets by.
    let busy = Busy::start(&net)?;
    for (dead, ports) in [("in0", "(in0) in1"), ("in1", "in0 (in1)")] {
        ip(&net.host, &format!("link set {dead} down"))?;
        wait_for_ports(&twinpath, "front", ports)?;
        busy.advance()?;
        let lines = [
            format!("twinpath_port_active{{interface=\"front\",port=\"{dead}\"}} 0"),
            format!("{{interface=\"{dead}\",queue=\"0\"}}"),
        ];
        eventually("the metrics have the port", || {
            let page = run(&net.host, "curl -s --noproxy * 127.0.0.1:9464/metrics")?;
            Ok(lines.iter().all(|line| page.contains(line)))
        })?;
        ip(&net.host, &format!("link set {dead} up"))?;
        wait_for_ports(&twinpath, "front", "in0 in1")?;
    }
    busy.finish()?;

    let question = "explain udp 198.51.100.2:8080 192.0.2.2:5 --interface out0 --json";
    config.interfaces[1].1 = "chain = ['balancer', 'router']".into();
    twinpath.reload(&config)?;
    let answer: Value = serde_json::from_str(&succeed(&mut twinpath.command(question))?)?;
    assert_eq!(answer["out_interface"], "front", "{answer}");

    // As tcpdump on the VLAN device would have it: without the tag.
    let (file, log) = (twinpath.file.beside("out"), twinpath.file.beside("said"));
    let mut capture = twinpath.command("capture -c 1 --interface front udp");
    capture.arg("-w").arg(&file).stderr(File::create(&log)?);
    let mut capture = Process::spawn(&mut capture)?;
    eventually("it captures", || Ok(fs::metadata(&log)?.len() > 0))?;
    net.udp(SERVICES[0])?.echo(100)?;
    let ended = capture.wait_timeout(PATIENCE)?;
    assert!(ended.success(), "{ended}: {}", fs::read_to_string(&log)?);
    let start = [&net.in0.mac()[..], &net.client_link.mac(), &[8, 0]].concat();
    assert!(fs::read(file)?.windows(14).any(|it| it == start));
    Ok(())
}
