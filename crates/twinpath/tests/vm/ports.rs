//! Ways out of a NIC's queue other than to a second NIC.

use std::io::ErrorKind;

use twinpath_lab::{Veth, require_nics};

use crate::fixture::*;

/// The two share a UMEM, and each must get its own best mode.
#[test]
fn a_nic_beside_a_veth() -> Result<()> {
    let nics = require_nics!();
    let mut net = Network::on_nics(&nics)?;
    (net.server_link, net.out0) = Veth::new().connect(&net.servers, "eth1", &net.host, "out1")?;
    let net = net.addressed()?;
    let mut config = Config::balancer("user");
    config.dataplane = r#"sockets = "open""#.into();
    config.interfaces[1].0 = "out1";
    let twinpath = Instance::start(&net.host, &config)?;
    let interfaces = twinpath.status()?.interfaces;
    assert_eq!(interfaces[0].sockets, nics.sockets);
    assert_eq!(interfaces[1].sockets, "copy");
    net.warm()?;
    for placement in ["user", "kernel"] {
        twinpath.place(placement)?;
        net.use_services()?;
        answers_by_the_same_port(&net, &twinpath)?;
    }
    let engines = twinpath.status()?.interfaces[0].engines;
    assert!(engines.kernel.verdicts.forwarded > 0 && engines.user.verdicts.forwarded > 0);
    Ok(())
}

/// An ICMP error leaves by `XDP_TX`, or by the Tx ring of the socket that received.
fn answers_by_the_same_port(net: &Network, twinpath: &Instance) -> Result<()> {
    let udp = net.udp(SERVICES[0])?;
    udp.0.set_ttl(1)?;
    nix::sys::socket::setsockopt(&udp.0, nix::sys::socket::sockopt::Ipv4RecvErr, &true)?;
    let slow = twinpath.slow()?;
    assert_eq!(udp.error()?, ErrorKind::HostUnreachable);
    assert_eq!(twinpath.slow()?, slow);
    Ok(())
}
