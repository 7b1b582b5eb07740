//! Chains move between the engines while packets flow.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::ensure;
use twinpath_firewall::status::FirewallStatus;
use twinpath_lab::{Veth, require_root, scaled};

use crate::fixture::*;

in_both_placements!(sessions_are_served_by_the_other_engine);

#[test]
fn a_hundred_changes_lose_nothing() -> Result<()> {
    require_root!();
    let net = Network::cabled(Veth::new().queues(2), Veth::new().queues(2))?.addressed()?;
    let twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
    net.warm()?;
    let traffic = Steady::start(&net.client, &SERVICES)?;
    for placement in ["user", "kernel"].repeat(50) {
        let said = twinpath.place(placement)?;
        assert!(said.contains(&format!("active {placement}")), "{said}");
        twinpath.carries(placement, || traffic.advance())?;
    }
    traffic.finish()?;
    let details = twinpath.status()?.details;
    assert_eq!((details.drops, details.lost), Default::default());
    assert_eq!(details.events["balancer.sessions_opened"], 4);
    Ok(())
}

/// A way through `placements` that has every move from one to another.
fn tour(placements: &[&'static str]) -> Vec<&'static str> {
    let mut tour = Vec::new();
    for (at, &hub) in placements.iter().enumerate().skip(1) {
        tour.push(hub);
        tour.extend(placements[..at].iter().flat_map(|&other| [other, hub]));
    }
    tour
}

#[test]
fn every_pair_of_placements_loses_nothing() -> Result<()> {
    require_root!();
    const LOCAL: [&str; 2] = ["192.0.2.1:7000", "[2001:db8:1::1]:7000"];
    let net = Network::new()?;
    let _application = Servers::on(&net.host, [(0, LOCAL[0]), (0, LOCAL[1])])?;
    let _sink = net.host.run(|| UdpSocket::bind("192.0.2.1:8"))?;
    let mut config = Config::balancer("kernel");
    config.dataplane = "sockets = 'open'".into();
    config.rules.push("allow udp to any port 8".into());
    let twinpath = Instance::start(&net.host, &config)?;
    net.warm()?;
    let traffic = Steady::start(&net.client, &[SERVICES, LOCAL].concat())?;
    let (counted, stop) = (net.udp("192.0.2.1:8")?, AtomicBool::new(false));

    let sent = thread::scope(|scope| {
        let sender = scope.spawn(|| {
            let paced = std::iter::repeat_with(|| thread::sleep(scaled(Duration::from_millis(1))));
            let going = paced.take_while(|()| !stop.load(Relaxed));
            going.filter(|()| counted.send(b"count me").is_ok()).count()
        });
        let mut tour = tour(&["kernel", "user", "hybrid", "split", "auto"]).into_iter();
        let toured = tour.try_for_each(|to| visit(&net, &twinpath, &traffic, to));
        stop.store(true, Relaxed);
        toured.map(|()| sender.join().expect("it does not panic"))
    })?;
    traffic.finish()?;
    eventually("the firewall has seen each packet once", || {
        let details = twinpath.status()?.details;
        let firewalls = details.functions.each::<FirewallStatus>()?;
        let mut hits = firewalls["firewall"].hits.iter();
        Ok(hits.any(|hit| hit.of.number == 2 && hit.packets == sent as u64))
    })?;
    let details = twinpath.status()?.details;
    assert_eq!(details.drops.keys().collect::<Vec<_>>(), ["firewall.rule"]);
    assert_eq!(details.lost, Default::default());
    Ok(())
}

/// Moves, and checks which engine then has each class of traffic.
fn visit(net: &Network, twinpath: &Instance, traffic: &Steady, placement: &str) -> Result<()> {
    // Whether the workers have the dropped, the local and the pass-through packets.
    let (active, in_workers) = match placement {
        "user" => ("user", [true, true, true]),
        "hybrid" => ("hybrid", [false, true, true]),
        "split" => ("split", [true, false, true]),
        _ => ("kernel", [false, false, false]),
    };
    let said = twinpath.place(placement)?;
    ensure!(said.contains(&format!("active {active}")), "{said}");
    let counts = || {
        let status = twinpath.status()?;
        let engines = status.interfaces[0].engines;
        let both = [engines.kernel, engines.user].map(|engine| engine.verdicts);
        anyhow::Ok(both.map(|all| [all.dropped, all.passed, all.forwarded]))
    };
    let before = counts()?;
    let rose = |engine: bool, class: usize| {
        anyhow::Ok(counts()?[usize::from(engine)][class] > before[usize::from(engine)][class])
    };
    for (class, in_workers) in in_workers.into_iter().enumerate() {
        eventually(
            &format!("{placement} has class {class} in its place"),
            || {
                net.send_blocked(1)?;
                rose(in_workers, class)
            },
        )?;
    }
    traffic.advance()?;
    // The reverse may happen: XDP takes what a worker is late for.
    for class in (0..3).filter(|&class| !in_workers[class]) {
        ensure!(
            !rose(true, class)?,
            "{placement}: workers had class {class}"
        );
    }
    Ok(())
}

#[test]
fn auto_stays_in_the_kernel_on_a_veth_and_gives_its_figures() -> Result<()> {
    require_root!();
    let net = Network::cabled(Veth::new(), Veth::new())?.addressed()?;
    let twinpath = Instance::start(&net.host, &Config::balancer("auto"))?;
    eventually("the reason has the flood", || {
        net.send_blocked(100)?;
        Ok(twinpath.status()?.placed.reason.contains("100% dropped"))
    })?;
    let status = twinpath.status()?;
    assert!(status.placed.reason.starts_with("without AF_XDP zero-copy"));
    assert_eq!(status.placed.active, "kernel");
    assert_eq!(status.interfaces[0].sockets, "closed");
    Ok(())
}

/// The backend is replaced, so a choice made anew would break the connections.
fn sessions_are_served_by_the_other_engine(first: &'static str) -> Result<()> {
    let other = if first == "user" { "kernel" } else { "user" };
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer(first).backends(&[0]))?;
    net.warm()?;
    let mut connections = [net.tcp(SERVICES[0])?, net.tcp(SERVICES[1])?];
    for connection in &mut connections {
        assert_eq!(connection.backend()?, 0);
    }
    twinpath.place(other)?;
    twinpath.reload(&Config::balancer(first).backends(&[1]))?;
    twinpath.carries(other, || {
        for (connection, service) in connections.iter_mut().zip(SERVICES) {
            assert_eq!(connection.exchange(20_000, 20_000)?, 0);
            assert_eq!(net.tcp(service)?.backend()?, 1);
        }
        Ok(())
    })
}

#[test]
fn each_interface_has_its_own() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
    twinpath.place("user --interface out0")?;
    net.warm()?;
    twinpath.catch_up()?;
    net.use_services()?;
    let status = twinpath.status()?;
    assert_eq!(status.placed.active, "mixed");
    let [front, back] = [0, 1].map(|at| status.interfaces[at].engines);
    assert!(front.kernel.verdicts.forwarded > 0 && front.user.verdicts.forwarded == 0);
    assert!(back.user.verdicts.forwarded > 0 && back.kernel.verdicts.forwarded == 0);

    let unknown = twinpath
        .command("placement set user --interface eth9")
        .output()?;
    assert_fails(&unknown, &["eth9", "help: it has `in0`, `out0`"]);
    Ok(())
}

#[test]
fn a_renamed_interface_can_still_move() -> Result<()> {
    require_root!();
    twinpath_lab::require_program!("ip");
    let mut net = Network::cabled(Veth::new(), Veth::new())?;
    let twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
    net.in0.set_down()?;
    run(&net.host, "ip link set dev in0 name wan0 up")?;
    net.in0 = net.host.link("wan0")?;
    net.in0.wait_for_carrier()?;
    net.client_link.wait_for_carrier()?;
    let net = net.addressed()?;
    twinpath.wait_for_log("in0 is now called wan0")?;
    twinpath.place("user")?;
    net.use_services()?;
    assert!(
        twinpath.status()?.interfaces[0]
            .engines
            .user
            .verdicts
            .forwarded
            > 0
    );
    Ok(())
}
