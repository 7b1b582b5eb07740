//! `twinpath backend add`, `remove` and `list`.

use std::fs;

use super::*;

fn listed(twinpath: &Instance, field: &str) -> Result<Value> {
    Ok(column(&ask(twinpath, "backend list")?["backends"], field))
}

fn backends_come_and_go(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let [old, new] = BACKENDS[0];
    let config = |backends: &[&str]| Config {
        tables: service(SERVICES[0], backends).replacen(
            "backends",
            "health = { type = 'tcp', interval_ms = 200 }\nbackends",
            1,
        ),
        ..Config::balancer(placement)
    };
    let mut twinpath = Instance::start(&net.host, &config(&[old]))?;
    net.warm()?;
    let (mut tcp, udp) = (net.tcp(SERVICES[0])?, net.udp(SERVICES[0])?);
    assert_eq!((tcp.backend()?, udp.echo(16)?), (0, 0));

    // What runs is changed, whatever has become of the file.
    fs::write(twinpath.file.beside("twinpath.toml"), "half an edit")?;
    order(&twinpath, &format!("backend add {new} --weight 3"))?;
    eventually("the new backend is probed", || {
        Ok(listed(&twinpath, "health")? == json!(["up", "up", null, null]))
    })?;
    order(&twinpath, "backend remove 198.51.100.2")?;
    assert_eq!((tcp.backend()?, udp.echo(16)?), (0, 1));
    assert_eq!(net.tcp(SERVICES[0])?.backend()?, 1);
    assert_eq!(listed(&twinpath, "sessions")?[0], 1);

    let warnings = twinpath.reload(&config(&[old]))?;
    assert!(warnings.contains(&format!("`backend remove` keeps {old} out")));
    twinpath.stop(Signal::SIGTERM)?;
    twinpath.restart(&net.host)?;
    let origins = json!(["removed", "added", "removed", "added"]);
    assert_eq!(listed(&twinpath, "origin")?, origins);
    assert_eq!(listed(&twinpath, "weight")?, json!([1, 3, 1, 3]));
    (0..8).try_for_each(|_| net.udp(SERVICES[0])?.echo(16).map(|it| assert_eq!(it, 1)))?;

    // Once the file has caught up, it alone decides again.
    twinpath.reload(&config(&[new]))?;
    twinpath.reload(&config(&[old]))?;
    assert_eq!(listed(&twinpath, "address")?, json!([old, old]));
    assert_eq!(listed(&twinpath, "origin")?, json!(["file", "file"]));
    Ok(())
}

fn a_command_loads_no_program(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let [old, new] = BACKENDS[0];
    let config = Config {
        tables: service(SERVICES[0], &[old]),
        ..Config::balancer(placement)
    };
    let file = ConfigFile::new(&config)?;
    let mut program = net.host.command(PROGRAM);
    program.env("TWINPATH_FAIL_POINTS", file.beside(""));
    let twinpath = Instance::start_with(program, file)?;
    net.warm()?;
    twinpath.catch_up()?;
    let backend = || net.udp(SERVICES[0])?.echo(16);

    // One that fails changes nothing, though the tables are the running ones.
    let step = twinpath.file.beside("swap-1");
    fs::write(&step, "")?;
    assert!(order(&twinpath, &format!("backend remove {old}")).is_err());
    assert_eq!(backend()?, 0);
    fs::remove_file(step)?;

    fs::write(twinpath.file.beside("verify"), "")?;
    order(&twinpath, &format!("backend add {new}"))?;
    order(&twinpath, &format!("backend remove {old}"))?;
    twinpath.carries(placement, || backend().map(|it| assert_eq!(it, 1)))?;
    assert!(order(&twinpath, "reload").is_err());
    Ok(())
}

in_both_placements!(backends_come_and_go, a_command_loads_no_program);

#[test]
fn a_wrong_backend_changes_nothing() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer("kernel").backends(&[0]))?;
    let before = ask(&twinpath, "backend list")?;
    let of = format!("--service {}", SERVICES[0]);
    for (words, said) in [
        ("add 198.51.100.9".into(), "name one with `--service`"),
        (format!("add 198.51.100.9 {of}1"), "no such service"),
        (format!("add 2001:db8:2::9 {of}"), "differ in IP version"),
        (format!("add 224.0.0.1 {of}"), "address of one host"),
        ("remove 198.51.100.9".into(), "no service that matches has"),
    ] {
        let output = twinpath.command(&format!("backend {words}")).output()?;
        assert_fails(&output, &[said]);
    }
    assert_eq!(ask(&twinpath, "backend list")?, before);
    let warning = order(&twinpath, "backend remove 198.51.100.2 --protocol udp")?;
    assert!(warning.contains("udp 203.0.113.10:80 has no backend left"));
    order(
        &twinpath,
        &format!("backend add {} {of} --protocol udp", BACKENDS[0][0]),
    )?;
    assert_eq!(ask(&twinpath, "backend list")?, before);
    net.use_services()
}

#[test]
fn an_add_without_a_port_undoes_a_remove_without_one() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
    let before = ask(&twinpath, "backend list")?;
    let add = |host: &str| {
        let words = format!("backend add {host} --service {}", SERVICES[0]);
        succeed(&mut twinpath.command(&words))
    };
    order(&twinpath, "backend remove 198.51.100.3")?;
    for _ in 0..2 {
        assert_eq!(add("198.51.100.3")?, "198.51.100.3:8081 is added\n");
        assert_eq!(ask(&twinpath, "backend list")?, before);
    }
    assert_eq!(add("198.51.100.9")?, "198.51.100.9:80 is added\n");
    Ok(())
}
