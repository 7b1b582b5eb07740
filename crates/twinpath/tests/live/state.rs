//! The files under `state_dir`: the undo log of host settings, and a disk that is full.

use std::fs;
use std::io::Write;
use std::process::Command;

use twinpath_lab::{Process, Signal, SmallDisk, require_program, require_root};

use crate::fixture::*;

fn nat(ports: &str) -> Config {
    Config {
        tables: format!(
            "[nat]\ninside = '192.0.2.0/24'\naddresses = '198.51.100.1'\nports = '{ports}'\n"
        ),
        ..Config::chain("kernel", &["nat"])
    }
}

fn settings(net: &Network) -> Result<String> {
    net.host.sysctl(RESERVED_PORTS)
}

#[test]
fn the_originals_are_restored_after_any_number_of_kills() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    net.host.set_sysctl(RESERVED_PORTS, "40000")?;
    let mut twinpath = Instance::start(&net.host, &nat("40000-40009"))?;
    assert_eq!(settings(&net)?, "40000-40009");
    twinpath.stop(Signal::SIGKILL)?;

    // A start that fails leaves them as the kernel engine needs them.
    let mut broken = nat("40000-40009");
    broken.interfaces[1].0 = "lo";
    twinpath.file.write(&broken)?;
    let refusal = twinpath.file.refused_by(net.host.command(PROGRAM))?;
    assert_fails(&refusal, &["lo is not an Ethernet interface"]);
    assert_eq!(settings(&net)?, "40000-40009");

    twinpath.file.write(&nat("40005-40019"))?;
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        twinpath.restart(&net.host)?;
        assert_eq!(settings(&net)?, "40000,40005-40019");
        twinpath.stop(signal)?;
    }
    assert_eq!(settings(&net)?, "40000");
    assert_eq!(fs::read_dir(twinpath.file.beside("state"))?.count(), 0);
    Ok(())
}

#[test]
fn a_full_disk_shows_in_status_and_is_made_up_for() -> Result<()> {
    require_root!();
    let (disk, net) = (SmallDisk::new()?, Network::new()?);
    disk.fill()?;
    let mut config = Config::balancer("kernel").changing_the_host();
    config.dataplane = format!("state_dir = {:?}", disk.path());
    config.tables += "[metrics]\nlisten = '127.0.0.1:9464'\n";
    let mut twinpath = Instance::start(&net.host, &config)?;
    let unsaved = |count: usize| {
        let page = net.host.run(|| {
            let mut stream = std::net::TcpStream::connect("127.0.0.1:9464")?;
            stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
            std::io::read_to_string(stream)
        })?;
        anyhow::Ok(page.contains(&format!("\ntwinpath_unsaved_files {count}\n")))
    };
    net.warm()?;
    twinpath.carries("kernel", || net.use_services())?;
    let text = succeed(&mut twinpath.command("status"))?;
    assert!(text.contains("host-settings: No space left"), "{text}");
    assert!(unsaved(1)?);

    disk.make_room()?;
    eventually("the file is written", || unsaved(0))?;
    assert_eq!(twinpath.log().matches("No space left").count(), 1);
    twinpath.stop(Signal::SIGKILL)?;
    twinpath.restart(&net.host)?;
    assert_eq!(net.host.sysctl(RESERVED_PORTS)?, NAT_PORTS);
    twinpath.stop(Signal::SIGTERM)?;
    assert_eq!(net.host.sysctl(RESERVED_PORTS)?, "");
    Ok(())
}

#[test]
fn a_stop_that_keeps_on_a_full_disk_says_that_the_settings_stay() -> Result<()> {
    require_root!();
    let (disk, bpffs, net) = (SmallDisk::new()?, Bpffs::new()?, Network::new()?);
    disk.fill()?;
    let mut config = Config::balancer("kernel").changing_the_host();
    config.dataplane = format!("state_dir = {:?}", disk.path());
    let mut twinpath = Instance::start(&net.host, &bpffs.pinning(config, "keep"))?;
    assert!(twinpath.stop(Signal::SIGTERM)?.success());
    assert_eq!(net.host.sysctl(RESERVED_PORTS)?, NAT_PORTS);
    assert!(
        twinpath
            .log()
            .contains("original settings cannot be stored")
    );
    Ok(())
}

#[test]
fn a_capture_that_fills_its_disk_ends_alone_and_stays_readable() -> Result<()> {
    require_root!();
    require_program!("tshark");
    let (disk, net) = (SmallDisk::new()?, Network::new()?);
    let twinpath = Instance::start(&net.host, &Config::balancer("user"))?;
    net.warm()?;
    let (file, log) = (disk.path().join("out.pcapng"), twinpath.file.beside("said"));
    let mut command = twinpath.command("capture");
    let mut capture = Process::spawn(command.arg("-w").arg(&file).stderr(fs::File::create(&log)?))?;
    let mut connection = net.tcp(SERVICES[0])?;
    eventually("the capture has ended", || {
        connection.exchange(50_000, 50_000)?;
        Ok(capture.try_wait()?.is_some())
    })?;
    assert_eq!(capture.wait()?.code(), Some(1));
    assert!(fs::read_to_string(log)?.contains("out.pcapng: No space left"));
    twinpath.wait_for_log("the capture has ended")?;
    twinpath.carries("user", || connection.exchange(50_000, 50_000).map(drop))?;

    // It fails on a file that ends within a block.
    let listed = succeed(Command::new("tshark").args(["-n", "-r"]).arg(file))?;
    assert!(listed.lines().count() > 100, "{listed}");
    Ok(())
}
