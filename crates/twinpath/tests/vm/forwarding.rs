//! Both engines on a NIC's own rings.

use twinpath_lab::{Veth, require_nics};

use crate::fixture::*;

fn config(wait: &str) -> Config {
    Config {
        dataplane: format!("wait = {wait:?}\nsockets = \"open\"\n"),
        ..Config::balancer("user")
    }
}

fn carries_traffic(wait: &str) -> Result<()> {
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &config(wait))?;
    net.warm()?;
    let traffic = Steady::start(&net.client, &SERVICES)?;
    for placement in ["user", "kernel", "user"] {
        twinpath.place(placement)?;
        twinpath.carries(placement, || traffic.advance())?;
        HOST.iter()
            .try_for_each(|host| ping(&net.client, host).map(drop))?;
    }
    traffic.finish()?;
    let details = twinpath.status()?.details;
    assert_eq!((details.drops, details.lost), Default::default());
    Ok(())
}

#[test]
fn workers_that_sleep() -> Result<()> {
    require_nics!();
    carries_traffic("poll")
}

#[test]
fn workers_that_spin() -> Result<()> {
    require_nics!();
    carries_traffic("spin")
}

#[test]
fn workers_that_busy_poll() -> Result<()> {
    require_nics!();
    carries_traffic("busy-poll")
}

/// The two share a UMEM, and each must get its own best mode.
#[test]
fn a_nic_beside_a_veth() -> Result<()> {
    let nics = require_nics!();
    let mut net = Network::on_nics(&nics)?;
    net.out0.set_down()?;
    net.server_link.set_down()?;
    (net.server_link, net.out0) = Veth::new().connect(&net.servers, "eth1", &net.host, "out1")?;
    let net = net.addressed()?;
    let mut config = config("poll");
    config.interfaces[1].0 = "out1";
    let twinpath = Instance::start(&net.host, &config)?;
    let interfaces = twinpath.status()?.interfaces;
    assert_eq!(interfaces[0].sockets, nics.sockets);
    assert_eq!(interfaces[1].sockets, "copy");
    net.warm()?;
    for placement in ["user", "kernel"] {
        twinpath.place(placement)?;
        twinpath.carries(placement, || net.use_services())?;
    }
    Ok(())
}
