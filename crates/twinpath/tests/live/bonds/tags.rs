//! Tags that XDP does not see.

use std::net::UdpSocket;

use twinpath_lab::{Nics, Offload, Signal, Veth};

use super::{interface, ip, supported};
use crate::fixture::*;

/// On a guest's NICs if it has any. There are no addresses yet.
fn network() -> Result<Network> {
    match Nics::of_guest() {
        Some(nics) => Network::on_nics(&nics),
        None => Network::cabled(Veth::new(), Veth::new()),
    }
}

/// Has the tags arrive at `in0` beside their frames.
fn hide_tags(net: &Network) -> Result<()> {
    match net.in0.is_nic() {
        true => run(&net.host, "ethtool -K in0 rxvlan on").map(drop),
        false => net.client_link.set_offload(Offload::Vlan, true),
    }
}

fn firewall(placement: &'static str, interface: &'static str, attach: &str) -> Config {
    let mut config = Config::balancer(placement);
    config.tables.clear();
    let table = format!("chain = ['firewall']\nattach = {attach:?}");
    config.interfaces = vec![(interface, table)];
    config
}

#[test]
fn a_hidden_tag_takes_no_frame_past_its_vlan_s_chain() -> Result<()> {
    let Some(()) = supported()? else {
        return Ok(());
    };
    let net = network()?;
    add_addresses(&net.in0.add_vlan("in0.7", 7)?, FRONT, 1)?;
    let theirs = net.client_link.add_vlan("eth0.7", 7)?;
    add_addresses(&theirs, FRONT, 2)?;
    theirs.add_neighbour(HOST[0], net.in0.mac())?;
    let mut twinpath = Instance::start(&net.host, &firewall("kernel", "in0.7", "ports"))?;
    twinpath.check_nics(&net.host)?;
    ping(&net.client, HOST[0])?;
    let address = format!("{}:{BLOCKED_PORT}", HOST[0]);
    let sink = net.host.run(|| UdpSocket::bind(&address))?;
    sink.set_nonblocking(true)?;
    let udp = net.udp(&address)?;

    // No process can mend it in time.
    twinpath.process.signal(Signal::SIGSTOP)?;
    hide_tags(&net)?;
    (0..10).try_for_each(|_| udp.send(b"blocked"))?;
    std::thread::sleep(std::time::Duration::from_secs(1));
    twinpath.process.signal(Signal::SIGCONT)?;
    twinpath.wait_for_log("whose VLAN tags were hidden from XDP")?;
    assert!(twinpath.status()?.details.drops["in0.hidden_tag"] >= 10);
    if net.in0.is_nic() {
        twinpath.wait_for_log("in0: rx-vlan-offload has been turned on")?;
    } else {
        net.client_link.set_offload(Offload::Vlan, false)?;
    }
    ping(&net.client, HOST[0])?;
    udp.send(b"blocked")?;
    twinpath.wait_for_count("firewall.rule", 1)?;
    assert!(sink.recv(&mut [0]).is_err());
    Ok(())
}

#[test]
fn a_vlan_aware_bridge_gets_its_tagged_frames_in_the_user_placement() -> Result<()> {
    let Some(()) = supported()? else {
        return Ok(());
    };
    let net = network()?;
    let (host, client) = (&net.host, &net.client);
    ip(
        host,
        "link add br0 up type bridge vlan_filtering 1\n\
         link set in0 master br0\nlink set out0 master br0",
    )?;
    for port in ["in0", "out0"] {
        run(host, &format!("bridge vlan add dev {port} vid 7"))?;
    }
    add_addresses(&net.client_link.add_vlan("eth0.7", 7)?, FRONT, 2)?;
    add_addresses(&net.server_link.add_vlan("eth0.7", 7)?, FRONT, 1)?;
    hide_tags(&net)?;
    let twinpath = Instance::start(host, &firewall("user", "in0", "auto"))?;
    twinpath.check_nics(host)?;
    ping(client, HOST[0])?;
    let in0 = interface(&twinpath, "in0")?;
    match net.in0.is_nic() {
        true => assert!(in0.engines.user.verdicts.passed > 0),
        // Only its peer could show them.
        false => assert!(in0.placed.reason.contains("would lose VLAN tags")),
    }
    Ok(())
}
