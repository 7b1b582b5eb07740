//! Where an instance runs, as whom, and what it finds at its `pin_dir`.

use std::fs;
use std::process::Command;

use twinpath_lab::{Process, Signal, require_program, require_root};

use super::*;
use crate::control::program_as;

/// A connection with backend 0 outlives a kill, and a start that favours backend 1.
fn survives(
    net: &Network,
    bpffs: &Bpffs,
    program: impl Fn(&ConfigFile) -> Result<Command>,
) -> Result<()> {
    let config = |backend, on_stop| bpffs.pinning(favouring("user", backend), on_stop);
    let file = ConfigFile::new(&config(0, "keep"))?;
    let mut twinpath = Instance::start_with(program(&file)?, file)?;
    assert!(!twinpath.log().contains("mount a bpffs"));
    net.warm()?;
    let mut tcp = net.tcp(SERVICES[0])?;
    twinpath.stop(Signal::SIGKILL)?;
    assert_eq!(tcp.backend()?, 0);
    twinpath.file.write(&config(1, "keep"))?;
    twinpath.restart_with(program(&twinpath.file)?)?;
    assert_eq!((tcp.backend()?, net.tcp(SERVICES[0])?.backend()?), (0, 1));
    assert!(twinpath.stop(Signal::SIGTERM)?.success());
    assert_eq!(tcp.backend()?, 0);
    succeed(program(&twinpath.file)?.args(["detach", "--name", &twinpath.file.name]))?;
    assert!(bpffs.is_empty()? && attached(net)?.is_empty());
    Ok(())
}

/// `ip netns exec` into the host's namespace, whose name only this command sees. `first` is a
/// command of the shell to run in there.
fn netns_exec(resident: &Process, first: &str) -> Command {
    let script = format!(
        "mkdir -p /run/netns && mount -t tmpfs names /run/netns && ip netns attach host {} && \
         exec ip netns exec host sh -c '{first} && exec \"$@\"' sh \"$@\"",
        resident.id()
    );
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", &script, "sh", PROGRAM]);
    command
}

#[test]
fn under_ip_netns_exec_the_bpffs_must_come_from_outside() -> Result<()> {
    require_root!();
    require_program!("ip");
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let resident = Process::spawn(net.host.command("sleep").arg("600"))?;
    survives(&net, &bpffs, |_| Ok(netns_exec(&resident, "true")))?;

    // It hides the usual one.
    let mut config = Config::chain("kernel", &[]);
    config.dataplane = "on_stop = 'keep'\npin_dir = '/sys/fs/bpf'".into();
    let file = ConfigFile::new(&config)?;
    let refusal = file.refused_by(netns_exec(&resident, "true"))?;
    assert_fails(
        &refusal,
        &["needs pins", "/sys/fs/bpf is not a bpffs", "`pin_dir`"],
    );

    let mounting = netns_exec(&resident, "mount -t bpf bpf /sys/fs/bpf");
    let mut twinpath = Instance::start_with(mounting, file)?;
    assert!(
        twinpath
            .log()
            .contains("only in this process's mount namespace")
    );
    assert!(twinpath.stop(Signal::SIGTERM)?.success());
    eventually("the warning comes true", || Ok(attached(&net)?.is_empty()))
}

#[test]
fn an_ordinary_user_adopts_and_detaches() -> Result<()> {
    require_root!();
    require_program!("setpriv");
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let capabilities = "+net_admin,+net_raw,+bpf,+perfmon,+ipc_lock";
    survives(&net, &bpffs, |file| {
        program_as(&net.host, file, 65534, capabilities)
    })
}

#[test]
fn without_a_bpffs_it_warns_once_and_cannot_keep() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let mut config = Config::chain("kernel", &[]);
    config.dataplane = "pin_dir = 'plain'\n".into();
    let mut twinpath = Instance::start(&net.host, &config)?;
    assert!(twinpath.status()?.pinned.is_none());
    twinpath.reload(&config)?;
    assert_eq!(twinpath.log().matches("is not a bpffs").count(), 1);
    config.dataplane += "on_stop = 'keep'";
    assert_fails(&twinpath.try_reload(&config)?, &["needs pins"]);
    assert!(twinpath.stop(Signal::SIGUSR2)?.success());
    assert!(twinpath.log().contains("forwarding ends here") && attached(&net)?.is_empty());
    assert!(!fs::exists(twinpath.file.beside("plain"))?);
    Ok(())
}

#[test]
fn two_namespaces_share_a_bpffs() -> Result<()> {
    require_root!();
    let (bpffs, nets) = (Bpffs::new()?, [Network::new()?, Network::new()?]);
    let config = bpffs.pinning(Config::balancer("kernel"), "keep");
    let mut first = Instance::start(&nets[0].host, &config)?;
    let mut second = Instance::start(&nets[1].host, &config)?;
    first.stop(Signal::SIGKILL)?;
    second.stop(Signal::SIGKILL)?;
    let mut detach = nets[1].host.command(PROGRAM);
    succeed(detach.args(["detach", "--name", &second.file.name]))?;
    assert!(attached(&nets[1])?.is_empty());

    // Its interfaces have the same names and numbers, and are not the same.
    let refusal = first.file.refused_by(nets[1].host.command(PROGRAM))?;
    assert_fails(
        &refusal,
        &["in another network namespace", "another `name`"],
    );
    nets[0].use_services()?;

    // Once they have gone, the name is free, as for a container that is made anew.
    nets[0].in0.clone().delete()?;
    nets[0].out0.clone().delete()?;
    first.restart(&nets[1].host)?;
    nets[1].use_services()
}

#[test]
fn doctor_checks_the_pin_dir() -> Result<()> {
    require_root!();
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    for (pin_dir, level) in [(bpffs.path(), "ok"), ("/proc".as_ref(), "note")] {
        let mut command = net.host.command(PROGRAM);
        let report = succeed(command.args(["doctor", "--json", "--pin-dir"]).arg(pin_dir))?;
        let report: serde_json::Value = serde_json::from_str(&report)?;
        let mut findings = report["host"].as_array().into_iter().flatten();
        let finding = findings
            .find(|it| it["check"] == "pin_dir")
            .context("no such check")?;
        assert_eq!(finding["level"], level, "{finding}");
    }
    assert!(bpffs.is_empty()?);
    Ok(())
}
