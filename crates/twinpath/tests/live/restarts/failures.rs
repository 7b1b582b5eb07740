//! Starts that fail at each of their steps.

use std::fs;

use twinpath_lab::{Signal, require_root};

use super::*;

/// The steps up to the first swap of a chain.
const STEPS: [&str; 6] = ["compile", "egress", "load", "prepare", "hooks", "swap-0"];

/// It sends new flows to the backend of this number, and drops what clients send to the other.
fn only(bpffs: &Bpffs, backend: usize) -> Config {
    let mut config = Config::balancer("user").backends(&[backend]);
    let other = BACKENDS[0][1 - backend].replace(':', " port ");
    config.rules = vec![format!("drop udp to {other}")];
    bpffs.pinning(config, "detach")
}

fn fail_to_start(net: &Network, file: &ConfigFile, step: &str) -> Result<()> {
    fs::write(file.beside(step), "")?;
    let mut program = net.host.command(PROGRAM);
    program.env("TWINPATH_FAIL_POINTS", file.beside(""));
    assert_fails(&file.refused_by(program)?, &[&format!("`{step}` fail")]);
    Ok(fs::remove_file(file.beside(step))?)
}

#[test]
fn a_first_start_leaves_nothing() -> Result<()> {
    require_root!();
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let file = ConfigFile::new(&only(&bpffs, 0))?;
    for step in STEPS.into_iter().chain(["swap-1"]) {
        fail_to_start(&net, &file, step)?;
        assert_eq!(attached(&net)?, [""; 0], "{step}");
        net.udp(BACKENDS[0][1])?.echo(16)?;
    }
    assert!(!adopted(&Instance::start_with(
        net.host.command(PROGRAM),
        file
    )?)?);
    Ok(())
}

#[test]
fn a_take_over_leaves_a_whole_chain_on_each_interface() -> Result<()> {
    require_root!();
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    net.warm()?;
    let mut twinpath = Instance::start(&net.host, &only(&bpffs, 0))?;
    let mut connection = net.tcp(SERVICES[0])?;
    let mut runs = |backend: usize| {
        assert_eq!(net.udp(SERVICES[0])?.echo(16)?, backend as u8);
        assert!(!net.udp(BACKENDS[0][1 - backend])?.answers()?);
        connection.exchange(100, 100).map(drop)
    };
    twinpath.stop(Signal::SIGUSR2)?;
    twinpath.file.write(&only(&bpffs, 1))?;
    for step in STEPS {
        fail_to_start(&net, &twinpath.file, step)?;
        runs(0).context(step)?;
    }
    // The clients' interface has its new chain by then.
    fail_to_start(&net, &twinpath.file, "swap-1")?;
    runs(1)?;
    twinpath.restart(&net.host)?;
    assert!(adopted(&twinpath)?);
    runs(1)
}
