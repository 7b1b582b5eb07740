//! A reload holds when it returns, or has changed nothing.

use std::fs;

use twinpath_balancer::status::BalancerStatus;
use twinpath_firewall::status::FirewallStatus;
use twinpath_lab::Signal;

use crate::fixture::*;

in_both_placements!(
    rules_change_and_unchanged_ones_keep_their_hits,
    tcp_drains_and_udp_moves,
    chains_change,
    a_refused_reload_changes_nothing,
    a_step_that_fails_leaves_the_configuration_that_is_reported,
    reloads_under_traffic_lose_nothing,
);

fn rules_change_and_unchanged_ones_keep_their_hits(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let mut config = Config::balancer(placement);
    let mut twinpath = Instance::start(&net.host, &config)?;
    net.send_blocked(3)?;
    twinpath.wait_for_hits(&[3])?;
    twinpath.reload(&config.clone().backends(&[1]))?;
    net.send_blocked(1)?;
    twinpath.wait_for_hits(&[4])?;

    // A new rule stops a flow that has a session.
    let flow = net.udp(SERVICES[0])?;
    flow.echo(16)?;
    config.rules = vec!["include list.txt".into()];
    fs::write(twinpath.file.beside("list.txt"), "192.0.2.0/24\n")?;
    twinpath.reload(&config)?;
    flow.send(b"dropped")?;
    twinpath.wait_for_hits(&[1])?;

    fs::write(twinpath.file.beside("list.txt"), "198.18.0.0/24\n")?;
    twinpath.process.signal(Signal::SIGHUP)?;
    twinpath.wait_for_hits(&[])?;
    flow.echo(16).map(drop)
}

fn tcp_drains_and_udp_moves(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer(placement).backends(&[0]))?;
    let mut flows = Vec::new();
    for service in SERVICES {
        let (mut tcp, udp) = (net.tcp(service)?, net.udp(service)?);
        assert_eq!((tcp.backend()?, udp.echo(16)?), (0, 0));
        flows.push((tcp, udp));
    }
    twinpath.reload(&Config::balancer(placement).backends(&[1]))?;
    for ((tcp, udp), service) in flows.iter_mut().zip(SERVICES) {
        assert_eq!((tcp.exchange(20_000, 20_000)?, udp.echo(16)?), (0, 1));
        assert_eq!(net.tcp(service)?.backend()?, 1);
    }
    let backends = &twinpath
        .status()?
        .details
        .functions
        .each::<BalancerStatus>()?["balancer"]
        .backends;
    let draining = backends.iter().filter(|backend| backend.draining);
    let draining: Vec<_> = draining
        .map(|b| format!("{} {}", b.protocol, b.address))
        .collect();
    // The UDP flows have left, but the removed backend's late replies would still be translated.
    let expected =
        ["tcp", "udp"].map(|protocol| BACKENDS.map(|all| format!("{protocol} {}", all[0])));
    assert_eq!(draining, expected.concat());
    Ok(())
}

fn chains_change(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let empty = Config::chain(placement, &[]);
    let twinpath = Instance::start(&net.host, &empty)?;
    net.warm()?;

    let mut longest = Config::balancer(placement);
    let chain = ["firewall", "second", "balancer", "router"];
    longest.interfaces = Config::chain(placement, &chain).interfaces;
    // The order of the interfaces is no change.
    longest.interfaces.reverse();
    longest.tables += "[function.second]\ntype = \"firewall\"\nrules = [\"drop icmp type 8\"]";
    twinpath.reload(&longest)?;
    assert_eq!(twinpath.status()?.interfaces[0].chain, chain);
    twinpath.carries(placement, || net.use_services())?;
    twinpath.carries(placement, || net.warm())?;

    twinpath.reload(&empty)?;
    let linux = net.in0.port()?;
    net.send_blocked(1)?;
    let passed = linux.recv_matching(PATIENCE, |frame| frame.ends_with(b"blocked"))?;
    assert!(passed.is_some());
    Ok(())
}

fn a_refused_reload_changes_nothing(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer(placement).backends(&[0]))?;
    net.warm()?;
    type Mistake = (fn(&mut Config), &'static [&'static str]);
    let mistakes: [Mistake; 5] = [
        (
            |c| c.rules.push("drop tpc".into()),
            &["twinpath.toml:", "tpc", "help:"],
        ),
        (|c| c.rules.push("include gone.txt".into()), &["gone.txt"]),
        (|c| c.tables += "[[", &["twinpath.toml:"]),
        (
            |c| c.dataplane += "wait = \"spin\"",
            &["needs a restart", "wait"],
        ),
        (
            |c| c.interfaces.push(("lo", String::new())),
            &["lo is not an Ethernet interface"],
        ),
    ];
    for (mistake, said) in mistakes {
        let other = if placement == "user" {
            "kernel"
        } else {
            "user"
        };
        let mut config = Config::balancer(other).backends(&[1]);
        mistake(&mut config);
        assert_fails(&twinpath.try_reload(&config)?, said);
        twinpath.carries(placement, || {
            assert_eq!(net.udp(SERVICES[0])?.echo(16)?, 0);
            Ok(())
        })?;
    }
    Ok(())
}

fn a_step_that_fails_leaves_the_configuration_that_is_reported(
    placement: &'static str,
) -> Result<()> {
    let net = Network::new()?;
    // Only if both interfaces have the chain of one number does an echo come back from the service.
    let config = |number| Config {
        interfaces: ["in0", "out0"]
            .map(|it| (it, format!("chain = ['lb{number}']")))
            .into(),
        tables: format!("[function.lb{number}]\ntype = 'balancer'\n")
            + &service(SERVICES[0], &[BACKENDS[0][number]])
                .replace("[balancer.", &format!("[function.lb{number}.")),
        ..Config::chain(placement, &[])
    };
    let (file, mut program) = (ConfigFile::new(&config(0))?, net.host.command(PROGRAM));
    program.env("TWINPATH_FAIL_POINTS", file.beside(""));
    let twinpath = Instance::start_with(program, file)?;
    net.warm()?;
    let before = ["compile", "load", "prepare", "hooks", "swap-0", "swap-1"].map(|it| (it, false));
    let after = ["fragments", "placement", "slow-path", "routes"].map(|it| (it, true));
    let (mut running, mut mended) = (0, 0);
    for (step, holds) in before.into_iter().chain(after) {
        fs::write(twinpath.file.beside(step), "")?;
        let output = twinpath.try_reload(&config(1 - running))?;
        let said = String::from_utf8(output.stderr)?;
        assert!(said.contains(&format!("`{step}` fail")), "{said}");
        assert_eq!(output.status.success(), holds, "{said}");
        running ^= usize::from(holds);
        assert_eq!(net.udp(SERVICES[0])?.echo(16)?, running as u8, "{step}");
        for interface in twinpath.status()?.interfaces {
            assert_eq!(interface.chain, [format!("lb{running}")], "{step}");
        }
        fs::remove_file(twinpath.file.beside(step))?;
        mended += usize::from(holds);
        eventually("the step is made up for", || {
            Ok(twinpath
                .log()
                .matches("follows the configuration now")
                .count()
                == mended)
        })?;
        twinpath.carries(placement, || net.udp(SERVICES[0])?.echo(16).map(drop))?;
    }
    Ok(())
}

fn reloads_under_traffic_lose_nothing(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let mut config = Config::balancer(placement);
    let twinpath = Instance::start(&net.host, &config)?;
    net.warm()?;
    let traffic = Steady::start(&net.client, &SERVICES)?;
    twinpath.carries(placement, || {
        for round in 0..6 {
            config.rules.push(format!("198.18.{round}.0/24"));
            let chain = &["firewall", "balancer", "router"][..2 + round % 2];
            config.interfaces = Config::chain(placement, chain).interfaces;
            twinpath.reload(&config)?;
            // The routes are swapped by themselves.
            net.out0.add_route(&format!("198.18.{round}.0/24"))?;
            traffic.advance()?;
        }
        traffic.finish()
    })?;
    let details = twinpath.status()?.details;
    assert_eq!((details.drops, details.lost), Default::default());
    assert_eq!(
        details.functions.each::<FirewallStatus>()?["firewall"].rules,
        7
    );
    Ok(())
}
