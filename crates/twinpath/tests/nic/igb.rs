//! Busy polling's settings, and the split by queue, on a driver with interrupts and RSS.

use std::fs;

use twinpath_lab::{Signal, require_nics, skip};

use super::sysfs::deferral;
use crate::fixture::*;

/// The CPUs of the interrupt of each receive queue of `in0`.
fn interrupt_cpus() -> Result<Vec<String>> {
    let interrupts = fs::read_to_string("/proc/interrupts")?;
    let queues = (interrupts.lines()).filter(|l| l.contains("in0-rx-") || l.contains("in0-TxRx-"));
    let irqs = queues.filter_map(|line| Some(line.split_once(':')?.0.trim()));
    let cpus = irqs.map(|irq| fs::read_to_string(format!("/proc/irq/{irq}/smp_affinity_list")));
    cpus.map(|cpus| Ok(cpus?.trim().into())).collect()
}

macro_rules! require_igb {
    () => {
        if require_nics!().driver != "igb" {
            skip!("needs igb, which has several queues");
        }
    };
}

#[test]
fn busy_polling_s_settings_are_made_and_restored() -> Result<()> {
    require_igb!();
    let net = Network::new()?;
    let found = (deferral(&net.host, "in0")?, interrupt_cpus()?);
    let mut config = Config::balancer("user");
    config.interfaces[0].1 += "wait = \"busy-poll\"\ncpus = [1, 0]\n";
    let mut twinpath = Instance::start(&net.host, &config)?;
    assert_eq!(deferral(&net.host, "in0")?, [2, 200_000]);
    assert_eq!(deferral(&net.host, "out0")?, found.0);
    assert_eq!(interrupt_cpus()?, ["1", "0"]);
    net.use_services()?;
    assert!(!twinpath.status()?.interfaces[0].busy_poll_inert);
    twinpath.stop(Signal::SIGTERM)?;
    assert_eq!((deferral(&net.host, "in0")?, interrupt_cpus()?), found);
    Ok(())
}

#[test]
fn rss_chooses_the_engine() -> Result<()> {
    require_igb!();
    let net = Network::new()?;
    let settings =
        || ["-k", "-x", "-n"].map(|it| run(&net.host, &format!("ethtool {it} in0")).ok());
    let found = settings();
    let mut config = Config::balancer("split");
    let twinpath = Instance::start(&net.host, &config)?;
    let reason = &twinpath.status()?.interfaces[0].placed.reason;
    assert!(
        reason.contains("ntuple-filters is fixed at off"),
        "{reason}"
    );
    assert_eq!(settings(), found);

    config.interfaces[0].1 += "pass_through_queue = 1\n";
    twinpath.reload(&config)?;
    net.warm()?;
    let forwarded = || {
        let engines = twinpath.status()?.interfaces[0].engines;
        // The watchdog keeps packets from a worker that the emulator holds up.
        let kept = twinpath.count("in0.taken_over")?;
        let [kernel, user] = [engines.kernel, engines.user].map(|it| it.verdicts.forwarded);
        anyhow::Ok((kernel, user, kept))
    };
    for (weights, in_kernel) in [("1 0", true), ("0 1", false)] {
        run(&net.host, &format!("ethtool -X in0 weight {weights}"))?;
        let before = forwarded()?;
        net.use_services()?;
        let after = forwarded()?;
        let (kernel, user, kept) = (after.0 - before.0, after.1 - before.1, after.2 - before.2);
        assert_eq!((kernel > kept, user > 0), (in_kernel, !in_kernel));
    }
    run(&net.host, "ethtool -X in0 default").map(drop)
}

#[test]
fn auto_busy_polls_only_under_load() -> Result<()> {
    require_igb!();
    if require_nics!().sockets != "zero-copy" {
        skip!("needs zero-copy");
    }
    let net = Network::new()?;
    let settings = || anyhow::Ok((deferral(&net.host, "in0")?, interrupt_cpus()?));
    let found = settings()?;
    let mut program = net.host.command(PROGRAM);
    program.env("TWINPATH_LOAD_SCALE", "10000");
    let twinpath = Instance::start_with(program, ConfigFile::new(&Config::balancer("user"))?)?;
    twinpath.check_nics(&net.host)?;
    let waits = |how| Ok(twinpath.status()?.interfaces[0].wait.as_deref() == Some(how));
    net.warm()?;
    let traffic = Steady::start(&net.client, &SERVICES[..1])?;
    eventually("it busy-polls", || waits("busy-poll"))?;
    assert_eq!(
        settings()?,
        (vec![2, 200_000], vec!["1".into(), "0".into()])
    );
    traffic.advance()?;
    traffic.finish()?;
    eventually("it has stopped", || waits("poll"))?;
    assert_eq!(settings()?, found);
    net.use_services()
}
