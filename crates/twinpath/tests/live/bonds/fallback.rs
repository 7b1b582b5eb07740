//! Bonds and VLAN devices that twinpath cannot go beneath.

use serde_json::Value;
use twinpath_lab::{Offload, Process, Veth};

use super::{bond, interface, ip, supported, wait_for_ports, xdp};
use crate::fixture::*;

#[test]
fn the_chain_runs_on_the_device_itself_and_status_says_why() -> Result<()> {
    let Some(()) = supported()? else {
        return Ok(());
    };
    let net = Network::cabled(Veth::new(), Veth::new())?;
    let (client, host) = (&net.client, &net.host);
    // By this process twinpath finds the namespace of the veths' peers.
    let _resident = Process::spawn(client.command("sleep").arg("600"))?;
    let (hiding, _) = Veth::new().connect(client, "eth1", host, "in1")?;
    hiding.set_offload(Offload::Vlan, true)?;
    Veth::new().connect(client, "eth2", host, "in2")?;
    bond(host, "mode active-backup", &["in2"])?;
    ip(
        host,
        "link add alb up type bond mode balance-alb\nlink add br0 up type bridge\n\
         link add link br0 name bridged up type vlan id 7",
    )?;
    // Each of these has a subnet, to which the firewall drops UDP.
    let mut fronts = Vec::new();
    for (number, name, ours, theirs) in [
        (0, "shown", "in0", "eth0"),
        (1, "hidden", "in1", "eth1"),
        (2, "late", "bond0", "eth2"),
    ] {
        let ends = [host.link(ours)?, client.link(theirs)?];
        for (end, last) in ends.iter().zip(1..) {
            (end.add_vlan(name, 7)?).add_address(&format!("198.18.{number}.{last}/24"))?;
        }
        fronts.push(net.udp(&format!("198.18.{number}.1:{BLOCKED_PORT}"))?);
    }
    let mut config = Config::balancer("kernel").backends(&[0]);
    config.tables.clear();
    let names = ["shown", "in0", "hidden", "late", "alb", "bridged"];
    let chain = |name| match name {
        "shown" | "hidden" | "late" => (name, "chain = ['firewall']".into()),
        _ => (name, String::new()),
    };
    config.interfaces = names.map(chain).into();
    let twinpath = Instance::start(host, &config)?;
    let why = |name| anyhow::Ok(interface(&twinpath, name)?.not_beneath.unwrap_or_default());
    wait_for_ports(&twinpath, "shown", "in0")?;
    wait_for_ports(&twinpath, "in0", "in0")?;
    wait_for_ports(&twinpath, "late", "in2")?;
    for (name, reason) in [
        ("hidden", "the peer of in1 hides tags from XDP"),
        ("alb", "the mode of alb is balance-alb"),
        ("bridged", "br0 beneath it is a bridge"),
    ] {
        assert!(why(name)?.starts_with(reason), "{}", why(name)?);
        assert!(twinpath.log().contains(reason));
        assert_eq!(xdp(host, name)?, "xdpgeneric");
    }
    let doctor = |name| {
        let output = host
            .command(PROGRAM)
            .args(["doctor", name, "--json"])
            .output()?;
        anyhow::Ok(serde_json::from_slice::<Value>(&output.stdout)?["interfaces"].clone())
    };
    assert!(
        doctor("alb")?
            .to_string()
            .contains("the mode of alb is balance-alb")
    );
    assert_eq!(doctor("late")?[1]["name"], "in2");

    fronts.iter().try_for_each(|udp| udp.send(b"blocked"))?;
    twinpath.wait_for_count("firewall.rule", 3)?;

    // A member whose driver has no XDP joins.
    ip(
        host,
        "link add link out0 name slow type macvlan\nlink set slow master bond0",
    )?;
    eventually("it has fallen back", || {
        Ok(xdp(host, "late")? == "xdpgeneric")
    })?;
    assert!(why("late")?.contains("slow"), "{}", why("late")?);
    assert_eq!(xdp(host, "in2")?, "");
    fronts[2].send(b"blocked")?;
    twinpath.wait_for_count("firewall.rule", 4)
}
