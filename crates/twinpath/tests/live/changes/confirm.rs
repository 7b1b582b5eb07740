//! `--confirm`.

use std::fs;
use std::time::Duration;

use twinpath_core::status::Then;
use twinpath_firewall::status::FirewallStatus;
use twinpath_lab::{SmallDisk, scaled};

use super::*;

/// With a rule that keeps the client from the first service.
fn closed(mut config: Config) -> Config {
    config.rules.push("drop udp from 192.0.2.2".into());
    config
}

fn waits_to(twinpath: &Instance) -> Result<Option<Then>> {
    Ok(twinpath.status()?.unconfirmed.map(|it| it.then))
}

fn a_reload_is_rolled_back(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let config = Config::balancer(placement).backends(&[0]);
    let twinpath = Instance::start(&net.host, &config)?;
    net.warm()?;
    let (mut tcp, udp) = (net.tcp(SERVICES[0])?, net.udp(SERVICES[0])?);
    tcp.backend()?;
    net.send_blocked(3)?;
    twinpath.wait_for_count("firewall.rule", 3)?;
    assert_fails(&twinpath.command("confirm").output()?, &["nothing waits"]);

    twinpath
        .file
        .write(&closed(config.clone()).backends(&[1]))?;
    let warning = order(&twinpath, "reload --confirm 3600")?;
    assert!(warning.contains("unless `twinpath confirm` comes"));
    is_dropped(&twinpath, &udp)?;
    let text = succeed(&mut twinpath.command("status"))?;
    assert!(
        text.contains("the configuration is rolled back in 3"),
        "{text}"
    );

    // Neither a plain reload nor one that fails ends the wait.
    let warning = twinpath.reload(&Config::chain(placement, &["router"]))?;
    assert!(warning.contains("unless `twinpath confirm` comes"));
    fs::write(twinpath.file.beside("twinpath.toml"), "half an edit")?;
    assert_fails(&twinpath.command("reload --confirm 1").output()?, &[]);
    let status = twinpath.status()?;
    assert!(status.unconfirmed.is_some_and(|it| it.seconds_left > 3000));
    assert_eq!(status.reloads_failed, 1);

    twinpath
        .file
        .write(&closed(Config::chain(placement, &["firewall"])))?;
    order(&twinpath, "reload --confirm 1")?;
    fs::remove_file(twinpath.file.beside("twinpath.toml"))?;
    eventually("it is rolled back", || Ok(waits_to(&twinpath)?.is_none()))?;
    assert_eq!((tcp.backend()?, udp.echo(16)?), (0, 0));
    let firewall = &twinpath
        .status()?
        .details
        .functions
        .each::<FirewallStatus>()?["firewall"];
    assert_eq!((firewall.rules, firewall.hits[0].packets), (1, 3));

    twinpath.file.write(&closed(config))?;
    order(&twinpath, "reload --confirm 3600")?;
    order(&twinpath, "confirm")?;
    assert_eq!(waits_to(&twinpath)?, None);
    is_dropped(&twinpath, &udp)
}

in_both_placements!(a_reload_is_rolled_back);

/// Long enough for the test to act first.
fn a_while() -> u64 {
    scaled(Duration::from_secs(3)).as_secs()
}

fn has_detached(twinpath: &mut Instance, bpffs: &Bpffs, net: &Network) -> Result<Option<i32>> {
    let status = twinpath.process.wait_timeout(PATIENCE)?;
    assert!(
        twinpath
            .log()
            .contains("not confirmed, so the instance has detached")
    );
    assert!(bpffs.is_empty()?);
    net.udp(BACKENDS[0][0])?.echo(16)?;
    Ok(status.code())
}

#[test]
fn a_run_detaches_whatever_on_stop_says() -> Result<()> {
    require_root!();
    let (net, bpffs) = (Network::new()?, Bpffs::new()?);
    let config = closed(Config::chain("kernel", &["firewall"]));
    let mut program = net.host.command("sh");
    program.args(["-c", r#"exec "$0" "$@" --confirm 3600"#, PROGRAM]);
    let file = ConfigFile::new(&bpffs.pinning(config, "keep"))?;
    let mut twinpath = Instance::start_with(program, file)?;
    assert_eq!(waits_to(&twinpath)?, Some(Then::Detach));
    is_dropped(&twinpath, &net.udp(BACKENDS[0][0])?)?;
    order(&twinpath, "reload --confirm 1")?;
    assert_eq!(has_detached(&mut twinpath, &bpffs, &net)?, Some(1));
    twinpath.restart(&net.host)?;
    assert_eq!(waits_to(&twinpath)?, None);
    Ok(())
}

#[test]
fn a_stop_rolls_back_and_lifetimes_end_without_a_process() -> Result<()> {
    require_root!();
    let (net, bpffs) = (Network::new()?, Bpffs::new()?);
    let config = bpffs.pinning(Config::chain("kernel", &["firewall"]), "keep");
    let mut twinpath = Instance::start(&net.host, &config)?;
    net.warm()?;
    let [brief, lasting] = [net.udp(BACKENDS[0][0])?, net.udp(BACKENDS[1][0])?];
    twinpath.file.write(&closed(config))?;
    order(&twinpath, "reload --confirm 3600")?;
    order(&twinpath, "rule add drop udp from 2001:db8:1::2")?;
    order(
        &twinpath,
        &format!("rule add 192.0.2.2 --for {}", a_while()),
    )?;
    twinpath.stop(Signal::SIGTERM)?;
    eventually("the ban ends", || brief.answers())?;
    assert!(!lasting.answers()?);

    twinpath.restart(&net.host)?;
    assert_eq!(waits_to(&twinpath)?, None);
    assert_eq!(ask(&twinpath, "rule list")?["total"], 1);
    net.udp(BACKENDS[0][0])?.echo(16)?;

    // As after any rollback, the next start reads the files.
    twinpath.stop(Signal::SIGTERM)?;
    twinpath.restart(&net.host)?;
    is_dropped(&twinpath, &brief)
}

fn after_a_kill_what_ran_before_comes_back(placement: &'static str) -> Result<()> {
    let (net, bpffs) = (Network::new()?, Bpffs::new()?);
    let mut before = bpffs.pinning(Config::balancer(placement).backends(&[0]), "keep");
    before.rules = vec!["include list".into()];
    let file = ConfigFile::new(&before)?;
    fs::write(file.beside("list"), "drop udp to port 8081")?;
    let mut twinpath = Instance::start_with(net.host.command(PROGRAM), file)?;
    let (service, closed) = (net.udp(SERVICES[0])?, net.udp(BACKENDS[0][1])?);
    service.echo(16)?;

    // The new configuration opens that port, and has no balancer.
    let after = bpffs.pinning(Config::chain(placement, &["firewall"]), "keep");
    twinpath.file.write(&after)?;
    fs::remove_file(twinpath.file.beside("list"))?;
    order(&twinpath, "reload --confirm 3600")?;
    closed.echo(16)?;
    order(&twinpath, &format!("reload --confirm {}", a_while()))?;
    twinpath.stop(Signal::SIGKILL)?;
    assert!(!twinpath.log().contains("INFO rolled back"));
    eventually("the balancer is back", || service.answers())?;
    assert!(!closed.answers()?);

    // The mark is of version 1, and must be understood for ever.
    let folder = twinpath.file.beside("state").join(&twinpath.file.name);
    let mark = folder.join("unconfirmed.json");
    let sample = json!({"version": 1, "content": {"seconds": a_while()}});
    assert_eq!(serde_json::from_slice::<Value>(&fs::read(&mark)?)?, sample);
    twinpath.restart(&net.host)?;
    assert!(twinpath.log().contains("the configuration from before"));
    assert_eq!(waits_to(&twinpath)?, None);
    assert!(!mark.exists() && !folder.join("previous-config").exists());
    net.udp(SERVICES[0])?.echo(16)?;
    is_dropped(&twinpath, &closed)?;

    order(&twinpath, "reload --confirm 3600")?;
    order(&twinpath, "confirm")?;
    assert!(!folder.join("previous-config").exists());
    twinpath.stop(Signal::SIGKILL)?;
    twinpath.restart(&net.host)?;
    net.udp(BACKENDS[0][1])?.echo(16).map(drop)
}

fn what_comes_back_has_the_backends_as_they_are_now(placement: &'static str) -> Result<()> {
    let (net, bpffs) = (Network::new()?, Bpffs::new()?);
    let mut config = bpffs.pinning(Config::balancer(placement).backends(&[0]), "keep");
    config.tables = service(SERVICES[0], &[BACKENDS[0][0], "198.51.100.2:1"])
        + &service(SERVICES[1], &BACKENDS[1]);
    let mut twinpath = Instance::start(&net.host, &config)?;
    net.warm()?;
    twinpath.file.write(&closed(config))?;
    order(&twinpath, "reload --confirm 3600")?;
    order(
        &twinpath,
        &format!("backend add {} --service {}", BACKENDS[0][1], SERVICES[0]),
    )?;
    order(&twinpath, &format!("backend remove {}", BACKENDS[0][0]))?;
    order(&twinpath, "backend drain 198.51.100.2:1")?;
    order(&twinpath, &format!("reload --confirm {}", a_while()))?;
    order(&twinpath, &format!("backend drain {}", BACKENDS[1][0]))?;
    twinpath.stop(Signal::SIGKILL)?;
    eventually("the service is back", || net.udp(SERVICES[0])?.answers())?;
    for service in SERVICES.iter().cycle().take(40) {
        assert_eq!(net.udp(service)?.echo(16)?, 1, "{service}");
    }
    Ok(())
}

in_both_placements!(
    after_a_kill_what_ran_before_comes_back,
    what_comes_back_has_the_backends_as_they_are_now
);

#[test]
fn a_killed_run_leaves_the_packets_to_linux_and_the_next_waits_too() -> Result<()> {
    require_root!();
    let (net, bpffs) = (Network::new()?, Bpffs::new()?);
    let config = closed(Config::chain("kernel", &["firewall"]));
    let mut program = net.host.command("sh");
    let line = format!(r#"exec "$0" "$@" --confirm {}"#, a_while());
    program.args(["-c", &line, PROGRAM]);
    let file = ConfigFile::new(&bpffs.pinning(config, "keep"))?;
    let mut twinpath = Instance::start_with(program, file)?;
    twinpath.stop(Signal::SIGKILL)?;
    let flow = net.udp(BACKENDS[0][0])?;
    assert!(!flow.answers()?);
    eventually("Linux has the packets", || flow.answers())?;
    twinpath.restart(&net.host)?;
    assert_eq!(has_detached(&mut twinpath, &bpffs, &net)?, Some(0));
    Ok(())
}

#[test]
fn on_a_full_disk_the_caller_is_warned_and_the_next_run_waits() -> Result<()> {
    require_root!();
    let (disk, net) = (SmallDisk::new()?, Network::new()?);
    let mut config = Config::chain("kernel", &["firewall"]);
    config.dataplane = format!("state_dir = {:?}", disk.path());
    let mut twinpath = Instance::start(&net.host, &config)?;
    disk.fill()?;
    let warning = order(&twinpath, "reload --confirm 3600")?;
    assert!(warning.contains("the wait cannot be stored"), "{warning}");
    assert!(warning.contains("could not roll back"), "{warning}");
    twinpath.stop(Signal::SIGKILL)?;
    twinpath.restart(&net.host)?;
    assert_eq!(waits_to(&twinpath)?, Some(Then::Detach));
    assert_eq!(order(&twinpath, "confirm")?, "");
    let folder = disk.path().join(&twinpath.file.name);
    assert!(!folder.exists());

    twinpath.stop(Signal::SIGKILL)?;
    disk.make_room()?;
    fs::create_dir(&folder)?;
    fs::write(folder.join("unconfirmed.json"), r#"{"version": 1, "con"#)?;
    twinpath.restart(&net.host)?;
    assert_eq!(waits_to(&twinpath)?, Some(Then::Detach));
    Ok(())
}

#[test]
fn a_rollback_keeps_the_placements_that_commands_have_set() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let config = |placement| Config::chain(placement, &["firewall"]);
    let twinpath = Instance::start(&net.host, &config("auto"))?;
    let placements = || {
        let ports = twinpath.status()?.interfaces.into_iter();
        anyhow::Ok(Vec::from_iter(ports.map(|it| it.placed.placement)))
    };
    twinpath.place("kernel")?;
    twinpath.file.write(&config("hybrid"))?;
    order(&twinpath, "reload --confirm 3600")?;
    order(&twinpath, "placement set user --interface out0")?;
    assert_eq!(placements()?, ["hybrid", "user"]);
    order(&twinpath, "reload --confirm 1")?;
    eventually("it is rolled back", || Ok(waits_to(&twinpath)?.is_none()))?;
    assert_eq!(placements()?, ["kernel", "user"]);
    Ok(())
}
