//! What the commands make of an instance without a process.

use std::fs;
use std::os::unix::fs::symlink;

use twinpath_lab::{Signal, require_root};

use super::*;

fn detach(net: &Network, twinpath: &Instance) -> Result<String> {
    let mut command = net.host.command(PROGRAM);
    succeed(command.args(["detach", "--name", &twinpath.file.name]))
}

#[test]
fn status_tells_what_is_left_and_detach_removes_it() -> Result<()> {
    require_root!();
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    // A bpffs takes no name with a dot, and a `pin_dir` may be a folder in one.
    let mut config = Config::balancer("kernel").changing_the_host();
    config.dataplane = format!("pin_dir = {:?}", bpffs.path().join("edge"));
    let mut file = ConfigFile::new(&config)?;
    file.name += ".1";
    file.write(&config)?;
    let mut twinpath = Instance::start_with(net.host.command(PROGRAM), file)?;
    let folder = twinpath.status()?.pinned.context("it is not pinned")?.path;
    assert!(folder.ends_with(":1") && fs::exists(&folder)?);
    assert!(succeed(&mut twinpath.command("status"))?.contains(&folder));
    assert_fails(
        &twinpath.command("detach").output()?,
        &["is running", "help: stop it"],
    );

    twinpath.stop(Signal::SIGKILL)?;
    let said = [
        "no instance",
        "still forward on 2 interfaces",
        &folder,
        "twinpath detach",
    ];
    assert_fails(&twinpath.command("status").output()?, &said);
    net.use_services()?;
    assert_eq!(net.host.sysctl(RESERVED_PORTS)?, NAT_PORTS);

    assert!(detach(&net, &twinpath)?.contains("from 2 interfaces"));
    assert!(attached(&net)?.is_empty() && !fs::exists(&folder)?);
    assert_eq!(net.host.sysctl(RESERVED_PORTS)?, "");
    assert!(detach(&net, &twinpath)?.contains("has nothing pinned"));
    twinpath.restart(&net.host)?;
    assert!(!adopted(&twinpath)?);
    Ok(())
}

#[test]
fn another_format_is_left_running_until_detach() -> Result<()> {
    require_root!();
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let config = bpffs.pinning(Config::balancer("kernel").changing_the_host(), "keep");
    let mut twinpath = Instance::start(&net.host, &config)?;
    assert!(twinpath.stop(Signal::SIGTERM)?.success());
    let folder = bpffs.folder(&twinpath.file.name);
    fs::remove_file(folder.join("format"))?;
    symlink("99", folder.join("format"))?;
    fs::rename(folder.join("manifest"), folder.join("runs/something-new"))?;

    let refusal = twinpath.file.refused_by(net.host.command(PROGRAM))?;
    assert_fails(
        &refusal,
        &["format version 99", "still forward", "twinpath detach"],
    );
    net.use_services()?;

    let mut command = net.host.command(PROGRAM);
    succeed(
        command
            .args(["detach", "-c"])
            .arg(twinpath.file.beside("twinpath.toml")),
    )?;
    assert!(bpffs.is_empty()? && attached(&net)?.is_empty());
    assert_eq!(net.host.sysctl(RESERVED_PORTS)?, "");
    Ok(())
}

#[test]
fn a_start_under_another_name_is_told_what_to_detach() -> Result<()> {
    require_root!();
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let config = bpffs.pinning(Config::chain("kernel", &["firewall"]), "detach");
    let mut old = Instance::start(&net.host, &config)?;
    old.stop(Signal::SIGKILL)?;
    let renamed = ConfigFile::new(&config)?;
    let refusal = renamed.refused_by(net.host.command(PROGRAM))?;
    let cure = format!("`twinpath detach --name {}`", old.file.name);
    assert_fails(&refusal, &["in0 already has", &cure]);
    assert!(!String::from_utf8(refusal.stderr)?.contains("xdp off"));
    detach(&net, &old)?;
    Instance::start_with(net.host.command(PROGRAM), renamed).map(drop)
}
