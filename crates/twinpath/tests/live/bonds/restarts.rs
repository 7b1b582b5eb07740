//! The ports beneath a bond, from one process to the next.

use twinpath_lab::Signal;

use super::{Busy, bonded, supported, wait_for_ports, xdp};
use crate::fixture::*;

#[test]
fn a_bond_s_chain_outlives_a_kill_and_is_adopted() -> Result<()> {
    let Some(()) = supported()? else {
        return Ok(());
    };
    let (bpffs, mut net) = (Bpffs::new()?, bonded("mode active-backup")?);
    (net.in0, net.client_link) = (net.host.link("bond0")?, net.client.link("bond0")?);
    let net = net.addressed()?;
    let config = |backend| {
        let mut config = Config::chain("kernel", &["balancer"]).backends(&[backend]);
        config.interfaces[0].0 = "bond0";
        bpffs.pinning(config, "detach")
    };
    let mut twinpath = Instance::start(&net.host, &config(0))?;
    wait_for_ports(&twinpath, "bond0", "in0 (in1)")?;
    let busy = Busy::start(&net)?;
    twinpath.stop(Signal::SIGKILL)?;
    busy.advance()?;
    assert_eq!(net.tcp(SERVICES[0])?.backend()?, 0);

    twinpath.file.write(&config(1))?;
    twinpath.restart(&net.host)?;
    wait_for_ports(&twinpath, "bond0", "in0 (in1)")?;
    busy.advance()?;
    assert_eq!(net.tcp(SERVICES[0])?.backend()?, 1);
    busy.finish()?;
    assert!(twinpath.stop(Signal::SIGTERM)?.success());
    assert_eq!([xdp(&net.host, "in0")?, xdp(&net.host, "in1")?], ["", ""]);
    Ok(())
}
