//! What a killed instance has done to a NIC for its workers' sake is undone by the next.

use twinpath_lab::{Signal, require_program, require_root};

use super::model::Model;
use super::sysfs::deferral;
use super::{cpus, network};
use crate::fixture::*;

#[test]
fn steering_and_deferred_interrupts_are_undone_by_the_next_start() -> Result<()> {
    require_root!();
    require_program!("clang");
    require_program!("ethtool");
    let net = network()?;
    let nic = Model::new(&net.host, "contexts", false)?;
    let (found, undeferred) = (nic.state()?, deferral(&net.host, "in0")?);
    let mut config = Config::balancer("split");
    config.dataplane = format!("wait = 'busy-poll'\ncpus = [{}]\n", cpus()[0]);
    let mut twinpath = nic.start(&config)?;
    twinpath.stop(Signal::SIGKILL)?;
    assert!(nic.rules()?.contains("Filter: 127"));
    assert_eq!(deferral(&net.host, "in0")?, [2, 200_000]);

    twinpath.file.write(&Config::balancer("kernel"))?;
    twinpath.restart_with(nic.command(PROGRAM))?;
    assert_eq!(deferral(&net.host, "in0")?, undeferred);
    // The first word is ntuple-filters, which stays on until the end.
    let state = nic.state()?;
    assert!(state[..4] != found[..4] && state[4..] == found[4..]);
    twinpath.stop(Signal::SIGTERM)?;
    assert!(nic.state()? == found);
    Ok(())
}
