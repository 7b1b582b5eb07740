//! Chains move between the engines while packets flow.

use twinpath_lab::{Veth, require_root};

use crate::fixture::*;

in_both_placements!(sessions_are_served_by_the_other_engine);

#[test]
fn a_hundred_changes_lose_nothing() -> Result<()> {
    require_root!();
    let net = Network::cabled(Veth::new().queues(2), Veth::new().queues(2))?.addressed()?;
    let twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
    net.warm()?;
    let traffic = Steady::start(&net.client, &SERVICES)?;
    for placement in ["user", "kernel"].repeat(50) {
        let said = twinpath.place(placement)?;
        assert!(said.contains(&format!("active {placement}")), "{said}");
        twinpath.carries(placement, || traffic.advance())?;
    }
    traffic.finish()?;
    let details = twinpath.status()?.details;
    assert_eq!((details.drops, details.lost), Default::default());
    assert_eq!(details.events["balancer.sessions_opened"], 4);
    Ok(())
}

/// The backend is replaced, so a choice made anew would break the connections.
fn sessions_are_served_by_the_other_engine(first: &'static str) -> Result<()> {
    let other = if first == "user" { "kernel" } else { "user" };
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer(first).backends(&[0]))?;
    net.warm()?;
    let mut connections = [net.tcp(SERVICES[0])?, net.tcp(SERVICES[1])?];
    for connection in &mut connections {
        assert_eq!(connection.backend()?, 0);
    }
    twinpath.place(other)?;
    twinpath.reload(&Config::balancer(first).backends(&[1]))?;
    twinpath.carries(other, || {
        for (connection, service) in connections.iter_mut().zip(SERVICES) {
            assert_eq!(connection.exchange(20_000, 20_000)?, 0);
            assert_eq!(net.tcp(service)?.backend()?, 1);
        }
        Ok(())
    })
}

#[test]
fn each_interface_has_its_own() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
    twinpath.place("user --interface out0")?;
    net.use_services()?;
    let status = twinpath.status()?;
    assert_eq!(status.placed.active, "mixed");
    let [front, back] = [0, 1].map(|at| status.interfaces[at].engines);
    assert!(front.kernel.verdicts.forwarded > 0 && front.user.verdicts.forwarded == 0);
    assert!(back.user.verdicts.forwarded > 0 && back.kernel.verdicts.forwarded == 0);

    let unknown = twinpath
        .command("placement set user --interface eth9")
        .output()?;
    assert_fails(&unknown, &["eth9", "help: it has `in0`, `out0`"]);
    Ok(())
}

#[test]
fn a_renamed_interface_can_still_move() -> Result<()> {
    require_root!();
    twinpath_lab::require_program!("ip");
    let mut net = Network::cabled(Veth::new(), Veth::new())?;
    let twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
    net.in0.set_down()?;
    run(&net.host, "ip link set dev in0 name wan0 up")?;
    net.in0 = net.host.link("wan0")?;
    net.in0.wait_for_carrier()?;
    net.client_link.wait_for_carrier()?;
    let net = net.addressed()?;
    twinpath.wait_for_log("in0 is now called wan0")?;
    twinpath.place("user")?;
    net.use_services()?;
    assert!(
        twinpath.status()?.interfaces[0]
            .engines
            .user
            .verdicts
            .forwarded
            > 0
    );
    Ok(())
}
