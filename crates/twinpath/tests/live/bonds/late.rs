//! Bonds and VLAN devices that come after the start.

use twinpath_lab::Veth;

use super::{bond, ip, supported, wait_for_ports, xdp};
use crate::fixture::*;

#[test]
fn they_get_their_chains_as_they_appear_or_are_added() -> Result<()> {
    let Some(()) = supported()? else {
        return Ok(());
    };
    let net = Network::new()?;
    let (client, host) = (&net.client, &net.host);
    let table = || "chain = ['firewall']\nattach = 'ports'".to_owned();
    let mut config = Config::balancer("user");
    config.tables.clear();
    config.interfaces = ["in0", "in0.7", "bond0"].map(|it| (it, table())).into();
    let twinpath = Instance::start(host, &config)?;
    let blocked = Blocked::start(&net)?;
    // Gives both ends of a cable a subnet, and checks that its chain passes and drops.
    let check = |number: u8, ours: &str, theirs: &str| {
        let address = format!("198.18.{number}.1");
        (host.link(ours)?).add_address(&format!("{address}/24"))?;
        (client.link(theirs)?).add_address(&format!("198.18.{number}.2/24"))?;
        ping(client, &address)?;
        let dropped = || {
            let it = super::interface(&twinpath, ours)?.engines;
            anyhow::Ok(it.kernel.verdicts.dropped + it.user.verdicts.dropped)
        };
        (net.udp(&format!("{address}:{BLOCKED_PORT}"))?).send(b"blocked")?;
        eventually("it is dropped", || Ok(dropped()? == 1))?;
        assert_eq!(super::interface(&twinpath, ours)?.placed.active, "user");
        anyhow::Ok(())
    };

    // The port becomes its own lower device.
    net.in0.add_vlan("in0.7", 7)?;
    net.client_link.add_vlan("eth0.7", 7)?;
    wait_for_ports(&twinpath, "in0.7", "in0")?;
    wait_for_ports(&twinpath, "in0", "in0")?;
    check(7, "in0.7", "eth0.7")?;

    Veth::new().connect(client, "eth1", host, "in1")?;
    bond(host, "mode active-backup", &["in1"])?;
    wait_for_ports(&twinpath, "bond0", "in1")?;
    check(1, "bond0", "eth1")?;

    ip(host, "link add link bond0 name bond0.8 up type vlan id 8")?;
    client.link("eth1")?.add_vlan("eth1.8", 8)?;
    config.interfaces.push(("bond0.8", table()));
    twinpath.reload(&config)?;
    check(8, "bond0.8", "eth1.8")?;
    config.interfaces.truncate(1);
    twinpath.reload(&config)?;
    assert_eq!([xdp(host, "in0")?, xdp(host, "in1")?], ["xdp", ""]);
    ping(client, "198.18.7.1")?;
    assert!(!twinpath.log().contains("ERROR"));
    blocked.held_through("the coming and going of the others")
}
