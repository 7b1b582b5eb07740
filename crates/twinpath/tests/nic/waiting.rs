//! The six published modes, and what busy polling changes on the host.

use std::fs;

use twinpath_lab::{Signal, require_root};

use super::cpus;
use super::sysfs::deferral;
use crate::fixture::*;

/// Whether each worker is asleep.
fn asleep(twinpath: &Instance) -> Result<Vec<bool>> {
    let tasks = fs::read_dir(format!("/proc/{}/task", twinpath.status()?.pid))?;
    let stats = tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("stat")).ok());
    let workers = stats.filter(|stat| stat.contains("(worker-"));
    Ok(workers.map(|stat| stat.contains(") S ")).collect())
}

fn mode(placement: &'static str, sockets: &str, wait: &str, shown: Option<&str>) -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let cpu = cpus()[0];
    let config = Config {
        dataplane: format!("sockets = {sockets:?}\nwait = {wait:?}\ncpus = [{cpu}]\n"),
        ..Config::balancer(placement)
    };
    let found = deferral(&net.host, "in0")?;
    let mut twinpath = Instance::start(&net.host, &config)?;
    net.warm()?;
    twinpath.carries(placement, || net.use_services())?;
    let port = &twinpath.status()?.interfaces[0];
    assert_eq!(port.wait.as_deref(), shown);
    assert_eq!(port.sockets == "closed", shown.is_none());
    match shown {
        None => assert!(asleep(&twinpath)?.is_empty()),
        Some("poll") => eventually("the worker sleeps", || Ok(asleep(&twinpath)? == [true]))?,
        Some(_) => eventually("the worker runs", || Ok(asleep(&twinpath)? == [false]))?,
    }

    let busy_polls = shown == Some("busy-poll");
    let due = if busy_polls {
        vec![2, 200_000]
    } else {
        found.clone()
    };
    assert_eq!(deferral(&net.host, "in0")?, due);
    // Up to Linux 6.12, a veth's socket gets a NAPI id with its first packet.
    assert!(port.busy_poll_inert == busy_polls || (busy_polls && placement == "user"));
    if port.busy_poll_inert {
        twinpath.wait_for_log("in0: busy polling is inert")?;
        let text = succeed(&mut twinpath.command("status"))?;
        assert!(text.contains("busy-poll (inert: no NAPI id)"), "{text}");
    }
    twinpath.stop(Signal::SIGTERM)?;
    assert_eq!(deferral(&net.host, "in0")?, found);
    let restored = "restored gro_flush_timeout of in0 from 200000 to";
    assert_eq!(twinpath.log().contains(restored), busy_polls);
    Ok(())
}

#[test]
fn xdp() -> Result<()> {
    mode("kernel", "auto", "busy-poll", None)
}

#[test]
fn af_xdp() -> Result<()> {
    mode("user", "auto", "spin", Some("spin"))
}

#[test]
fn af_xdp_poll() -> Result<()> {
    mode("user", "auto", "poll", Some("poll"))
}

#[test]
fn af_xdp_sysc() -> Result<()> {
    mode("user", "auto", "busy-poll", Some("busy-poll"))
}

#[test]
fn xdp_sk() -> Result<()> {
    mode("kernel", "open", "auto", Some("poll"))
}

#[test]
fn xdp_sk_sysc() -> Result<()> {
    mode("kernel", "open", "busy-poll", Some("busy-poll"))
}
