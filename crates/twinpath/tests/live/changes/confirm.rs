//! `--confirm`.

use std::fs;

use twinpath_runtime::changes::Then;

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
    let firewall = &twinpath.status()?.details.firewalls["firewall"];
    assert_eq!((firewall.rules, firewall.hits[0].packets), (1, 3));

    twinpath.file.write(&closed(config))?;
    order(&twinpath, "reload --confirm 3600")?;
    order(&twinpath, "confirm")?;
    assert_eq!(waits_to(&twinpath)?, None);
    is_dropped(&twinpath, &udp)
}

in_both_placements!(a_reload_is_rolled_back);
