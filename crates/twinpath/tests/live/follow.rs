//! The network changes under a running instance.

mod interfaces;

use std::fs;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::ensure;
use twinpath_lab::{Link, Mac, Namespace, Signal, Veth, require_program, require_root};

use crate::fixture::*;

in_both_placements!(
    a_link_flaps,
    an_interface_is_made_again,
    an_interface_leaves_and_returns_unseen,
    the_mtu_changes,
    queues_are_added,
    macs_change,
    netlink_overflows,
    a_large_table_is_copied_once_a_function_forwards,
);

const OTHER_MAC: Mac = [2, 0, 0, 0, 0, 77];
/// Its backend is on the host, so its replies need the TC hook.
const LOCAL_SERVICE: &str = "203.0.113.11:80";
const LOCAL_BACKEND: &str = "198.51.100.1:8080";

/// Checks how many lines of the log have each text, and that none is an error.
#[track_caller]
fn assert_logged(twinpath: &Instance, counts: &[(&str, usize)]) {
    let log = twinpath.log();
    for &(text, count) in counts.iter().chain(&[("ERROR", 0)]) {
        let lines = log.lines().filter(|line| line.contains(text));
        assert_eq!(lines.count(), count, "lines with {text:?}");
    }
}

fn wait_for_lines(twinpath: &Instance, text: &str, count: usize) -> Result<()> {
    eventually(text, || Ok(twinpath.log().matches(text).count() >= count))
}

/// Checks that the services work in the placement's own engine, once the routes have settled.
fn assert_served(net: &Network, twinpath: &Instance, placement: &str) -> Result<()> {
    for service in SERVICES {
        twinpath.wait_for_fast(service, || {
            // A process that was stopped has its mirror doubted for a while.
            let lookups = twinpath.count("egress.fib_lookups")?;
            Ok(net.udp(service)?.answers()? && twinpath.count("egress.fib_lookups")? == lookups)
        })?;
    }
    net.warm()?;
    let engine = if placement == "split" {
        "user"
    } else {
        placement
    };
    // Each flow takes a queue at random.
    twinpath.carries(engine, || (0..8).try_for_each(|_| net.use_services()))
}

/// A connection that only its session keeps with its backend, and a backend on the host.
struct Stakes {
    connection: Tcp,
    _local: Servers,
}

impl Stakes {
    fn start(net: &Network, placement: &'static str) -> Result<(Instance, Self)> {
        let config = |backend| {
            let mut config = Config::balancer(placement).backends(&[backend]);
            config.tables += &service(LOCAL_SERVICE, &[LOCAL_BACKEND]);
            config
        };
        let _local = Servers::on(&net.host, [(7, LOCAL_BACKEND)])?;
        let twinpath = Instance::start(&net.host, &config(0))?;
        let mut connection = net.tcp(SERVICES[0])?;
        assert_eq!(connection.backend()?, 0);
        twinpath.reload(&config(1))?;
        Ok((twinpath, Self { connection, _local }))
    }

    fn assert_kept(&mut self, net: &Network, twinpath: &Instance, placement: &str) -> Result<()> {
        assert_served(net, twinpath, placement)?;
        assert_eq!(self.connection.exchange(20_000, 20_000)?, 0);
        assert_eq!(net.tcp(LOCAL_SERVICE)?.backend()?, 7);
        let dropped = twinpath.count("firewall.rule")?;
        net.send_blocked(3)?;
        twinpath.wait_for_count("firewall.rule", dropped + 3)?;
        assert_eq!(twinpath.status()?.placed.active, placement);
        Ok(())
    }
}

fn a_link_flaps(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    for namespace in [&net.client, &net.host] {
        namespace.set_sysctl("net.ipv6.conf.all.keep_addr_on_down", "1")?;
    }
    let (twinpath, mut stakes) = Stakes::start(&net, placement)?;
    let flaps = [
        (&net.in0, "in0 is down"),
        (&net.client_link, "in0 has no carrier"),
    ];
    for (count, (end, said)) in (1..).zip(flaps) {
        end.set_down()?;
        twinpath.wait_for_log(said)?;
        end.set_up()?;
        wait_for_lines(&twinpath, "in0 is up", count)?;
    }
    net.client_link.wait_for_carrier()?;
    add_routes(&net.client, EVERYWHERE, FRONT, 1)?;
    stakes.assert_kept(&net, &twinpath, placement)?;
    let lines = [
        ("in0 is down", 1),
        ("in0 has no carrier", 1),
        ("in0 is up", 2),
    ];
    assert_logged(&twinpath, &lines);
    assert_logged(&twinpath, &[("out0 is", 0), ("moved to kernel", 0)]);
    Ok(())
}

/// Puts a new cable between the client and the host.
fn recable(net: &mut Network, veth: Veth) -> Result<()> {
    (net.client_link, net.in0) = veth.connect(&net.client, "eth0", &net.host, "in0")?;
    add_addresses(&net.in0, FRONT, 1)?;
    add_addresses(&net.client_link, FRONT, 2)?;
    add_routes(&net.client, EVERYWHERE, FRONT, 1)
}

fn an_interface_is_made_again(placement: &'static str) -> Result<()> {
    let mut net = Network::new()?;
    let (mut twinpath, mut stakes) = Stakes::start(&net, placement)?;
    net.in0.clone().delete()?;
    twinpath.wait_for_log("in0 has gone")?;
    // With another index, MAC address, MTU and number of queues.
    recable(&mut net, Veth::new().queues(3).mtu(2000))?;
    twinpath.wait_for_log("in0 is back")?;
    stakes.assert_kept(&net, &twinpath, placement)?;
    let in0 = twinpath.status()?.interfaces.remove(0);
    assert_eq!((&*in0.xdp, in0.queues), ("native", 3));
    let hook = "in0: [balancer] on what Linux sends";
    assert_logged(
        &twinpath,
        &[("in0 has gone", 1), ("in0 is back", 1), (hook, 2)],
    );

    assert!(twinpath.stop(Signal::SIGTERM)?.success());
    Ok(())
}

#[test]
fn an_interface_is_made_again_under_hybrid_and_split() -> Result<()> {
    require_root!();
    ["hybrid", "split"]
        .into_iter()
        .try_for_each(an_interface_is_made_again)
}

#[test]
fn an_interface_that_came_back_outlives_the_process() -> Result<()> {
    require_root!();
    let (bpffs, mut net) = (Bpffs::new()?, Network::new()?);
    let config = bpffs.pinning(Config::balancer("user"), "detach");
    let mut twinpath = Instance::start(&net.host, &config)?;
    net.in0.clone().delete()?;
    recable(&mut net, Veth::new())?;
    twinpath.wait_for_log("in0 is back")?;
    assert_served(&net, &twinpath, "user")?;
    twinpath.stop(Signal::SIGKILL)?;
    net.use_services()?;
    twinpath.restart(&net.host)?;
    assert_served(&net, &twinpath, "user")
}

fn move_link(name: &str, from: &Namespace, to: &Namespace) -> Result<Link> {
    let path = format!("/proc/{}/fd/{}", std::process::id(), to.as_fd().as_raw_fd());
    run(from, &format!("ip link set dev {name} netns {path}"))?;
    to.link(name)
}

/// It keeps its index, so only the notification tells that it has lost its sockets and settings.
fn an_interface_leaves_and_returns_unseen(placement: &'static str) -> Result<()> {
    require_program!("ip");
    let (net, elsewhere) = (Network::new()?, Namespace::new()?);
    let (mut twinpath, mut stakes) = Stakes::start(&net, placement)?;
    twinpath.process.signal(Signal::SIGSTOP)?;
    move_link("in0", &net.host, &elsewhere)?;
    let in0 = move_link("in0", &elsewhere, &net.host)?;
    in0.set_up()?;
    in0.wait_for_carrier()?;
    add_addresses(&in0, FRONT, 1)?;
    twinpath.process.signal(Signal::SIGCONT)?;
    assert_eq!(in0.index(), net.in0.index());
    twinpath.wait_for_log("in0 is back")?;
    stakes.assert_kept(&net, &twinpath, placement)?;
    assert_logged(&twinpath, &[("in0 has gone", 1), ("in0 is back", 1)]);

    // The program does not stay on it in another namespace.
    move_link("in0", &net.host, &elsewhere)?;
    eventually("it has no program", || {
        Ok(!run(&elsewhere, "ip link show dev in0")?.contains("xdp"))
    })
}

#[test]
fn readiness_waits_for_an_interface_that_refuses_its_chain() -> Result<()> {
    require_root!();
    let mut net = Network::new()?;
    let config = crate::watch::with_metrics(Config::balancer("user"));
    let twinpath = Instance::start(&net.host, &config)?;
    let ready = |status, text: &str| {
        let due = (status, format!("{text}\n"));
        eventually(text, || Ok(crate::watch::get(&net.host, "/readyz")? == due))
    };
    net.in0.clone().delete()?;
    ready(503, "in0 has gone")?;
    (net.client_link, net.in0) =
        (Veth::new().mtu(9000)).connect(&net.client, "eth0", &net.host, "in0")?;
    ready(503, "in0 is back, but runs no chain")?;
    net.client_link.set_mtu(1500)?;
    net.in0.set_mtu(1500)?;
    ready(200, "ok")?;
    let refusal = "runs no chain: the MTU of in0's peer is too large";
    assert_logged(&twinpath, &[(refusal, 1), ("in0 is back, and has", 1)]);
    Ok(())
}

fn the_mtu_changes(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    net.warm()?;
    let steady = Steady::start(&net.client, &SERVICES)?;
    // More than the frames that the sockets began with. The host's ends go first, to lose nothing.
    net.in0.set_mtu(3000)?;
    net.out0.set_mtu(3000)?;
    twinpath.wait_for_log("out0: its MTU is now 3000")?;
    twinpath.catch_up()?;
    steady.advance()?;
    steady.finish()?;
    net.client_link.set_mtu(3000)?;
    net.server_link.set_mtu(3000)?;
    twinpath.carries(placement, || {
        SERVICES
            .iter()
            .try_for_each(|it| net.udp(it)?.echo(2900).map(drop))
    })?;

    net.out0.set_mtu(1400)?;
    twinpath.wait_for_log("out0: its MTU is now 1400")?;
    twinpath.catch_up()?;
    net.udp(SERVICES[0])?.send(&[0; 1450])?;
    twinpath.wait_for_count("egress.too_big", 1)?;
    assert_logged(&twinpath, &[("in0: its MTU", 1), ("out0: its MTU", 2)]);
    Ok(())
}

/// Gives both ends of the front cable so many queues, in the order that XDP allows.
fn set_queues(net: &Network, before: u32, now: u32) -> Result<()> {
    let mut ends = [(&net.host, "in0"), (&net.client, "eth0")];
    if now < before {
        ends.reverse();
    }
    for (namespace, name) in ends {
        run(namespace, &format!("ethtool -L {name} rx {now} tx {now}"))?;
    }
    Ok(())
}

fn with_spare_queues(queues: u32) -> Result<Network> {
    let net = Network::cabled(Veth::new().queues(4), Veth::new())?.addressed()?;
    set_queues(&net, 4, queues)?;
    Ok(net)
}

fn queues_are_added(placement: &'static str) -> Result<()> {
    require_program!("ethtool");
    let net = with_spare_queues(1)?;
    let (twinpath, mut stakes) = Stakes::start(&net, placement)?;
    set_queues(&net, 1, 4)?;
    let said = "in0: its queues are now 4 to receive and 4 to send";
    twinpath.wait_for_log(said)?;
    stakes.assert_kept(&net, &twinpath, placement)?;
    assert_eq!(twinpath.status()?.interfaces[0].queues, 4);
    assert_logged(&twinpath, &[(said, 1), ("its queues", 1)]);
    Ok(())
}

#[test]
fn workers_send_only_on_queues_that_are_left() -> Result<()> {
    require_root!();
    require_program!("ethtool");
    let net = Network::cabled(Veth::new().queues(2), Veth::new().queues(2))?.addressed()?;
    let twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
    run(&net.host, "ethtool -L in0 tx 1")?;
    twinpath.wait_for_log("its queues are now 2 to receive and 1 to send")?;
    twinpath.place("user")?;
    assert_served(&net, &twinpath, "user")
}

#[test]
fn queues_are_removed_while_sockets_are_closed() -> Result<()> {
    require_root!();
    require_program!("ethtool");
    let net = with_spare_queues(4)?;
    let twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
    set_queues(&net, 4, 2)?;
    twinpath.wait_for_log("its queues are now 2")?;
    assert_served(&net, &twinpath, "kernel")?;
    twinpath.place("user")?;
    assert_served(&net, &twinpath, "user")?;
    assert_eq!(twinpath.status()?.interfaces[0].queues, 2);
    ensure!(set_queues(&net, 2, 1).is_err(), "a socket lost its queue");
    assert_logged(&twinpath, &[("its queues", 1)]);
    Ok(())
}

#[test]
fn the_kernel_engine_stands_in_while_the_mtu_is_beyond_sockets() -> Result<()> {
    require_root!();
    require_program!("ethtool");
    let net = with_spare_queues(1)?;
    let twinpath = Instance::start(&net.host, &Config::balancer("user"))?;
    net.in0.set_mtu(9000)?;
    let too_large = "in0: no socket takes so large an MTU";
    twinpath.wait_for_log(too_large)?;
    assert_served(&net, &twinpath, "user")?;

    // This closes the sockets, and they cannot open again.
    set_queues(&net, 1, 2)?;
    let closed = "the kernel engine has every packet";
    twinpath.wait_for_log(closed)?;
    assert_served(&net, &twinpath, "kernel")?;
    let placed = twinpath.status()?.placed;
    assert_eq!((&*placed.placement, &*placed.active), ("user", "kernel"));
    assert!(placed.reason.contains("9000"), "{}", placed.reason);

    net.in0.set_mtu(1500)?;
    eventually("it is back", || {
        Ok(twinpath.status()?.placed.active == "user")
    })?;
    assert_served(&net, &twinpath, "user")?;
    assert_logged(&twinpath, &[(too_large, 1), (closed, 1)]);
    Ok(())
}

fn macs_change(placement: &'static str) -> Result<()> {
    let mut net = Network::new()?;
    add_routes(&net.host, EVERYWHERE, FRONT, 2)?;
    let (twinpath, mut stakes) = Stakes::start(&net, placement)?;
    net.warm()?;
    net.out0.set_mac(OTHER_MAC)?;
    net.server_link.flush_neighbours()?;
    let own = "out0: its MAC address is now 02:00:00:00:00:4d";
    twinpath.wait_for_log(own)?;
    stakes.assert_kept(&net, &twinpath, placement)?;

    // The client is the host's gateway. It forgets the host, and so asks from its new address.
    net.client_link.set_mac([2, 0, 0, 0, 0, 78])?;
    stakes.assert_kept(&net, &twinpath, placement)?;
    let gateways = [
        "gateway 192.0.2.2 has moved",
        "gateway 2001:db8:1::2 has moved",
    ];
    assert_logged(&twinpath, &[(own, 1), (gateways[0], 1), (gateways[1], 1)]);
    assert_logged(&twinpath, &[("to 02:00:00:00:00:4e", 2), ("has moved", 2)]);
    Ok(())
}

fn netlink_overflows(placement: &'static str) -> Result<()> {
    require_program!("ip");
    let mut net = Network::new()?;
    let (mut twinpath, mut stakes) = Stakes::start(&net, placement)?;
    let batch = twinpath.file.beside("routes");
    let churn = "route add blackhole 198.18.0.0/16\nroute del blackhole 198.18.0.0/16\n";
    fs::write(&batch, churn.repeat(10_000))?;
    twinpath.process.signal(Signal::SIGSTOP)?;
    run(&net.host, &format!("ip -batch {}", batch.display()))?;
    // It hears nothing of this.
    net.in0.clone().delete()?;
    recable(&mut net, Veth::new())?;
    twinpath.process.signal(Signal::SIGCONT)?;
    twinpath.wait_for_log("in0 is back")?;
    stakes.assert_kept(&net, &twinpath, placement)?;
    let lines = [
        ("netlink overflowed", 1),
        ("in0 has gone", 1),
        ("in0 is back", 1),
    ];
    assert_logged(&twinpath, &lines);
    Ok(())
}

#[test]
fn a_tap_is_mended_whatever_is_done_to_it() -> Result<()> {
    require_root!();
    require_program!("ip");
    let net = Network::new()?;
    let mut config = Config::balancer("user");
    config.interfaces.truncate(1);
    let twinpath = Instance::start(&net.host, &config)?;
    run(&net.host, "ip link add br0 type bridge")?;
    for (command, said) in [
        ("set twinpath0 down", "twinpath0 is down"),
        ("set twinpath0 mtu 100", "twinpath0 has another MTU"),
        ("delete twinpath0", "twinpath0 has gone"),
        (
            "set twinpath0 master br0",
            "twinpath0 has been given a master",
        ),
    ] {
        run(&net.host, &format!("ip link {command}"))?;
        twinpath.wait_for_log(said)?;
        let passed = || anyhow::Ok(twinpath.status()?.engines.user.verdicts.passed);
        let before = passed()?;
        ping(&net.client, HOST[0])?;
        assert!(passed()? > before);
        assert_logged(&twinpath, &[(said, 1), ("sockets open", 1)]);
    }
    let links = run(&net.host, "ip -oneline link")?;
    assert_eq!(links.matches("twinpath").count(), 1, "{links}");
    Ok(())
}

fn a_large_table_is_copied_once_a_function_forwards(placement: &'static str) -> Result<()> {
    require_program!("ip");
    let (net, firewall) = (Network::new()?, Config::chain(placement, &["firewall"]));
    let twinpath = Instance::start(&net.host, &firewall)?;
    let batch = twinpath.file.beside("routes");
    let route = |n: u32| format!("route add blackhole 198.18.{}.{}\n", n / 256, n % 256);
    for first in (0..12_000).step_by(4000) {
        fs::write(&batch, String::from_iter((first..first + 4000).map(route)))?;
        run(&net.host, &format!("ip -batch {}", batch.display()))?;
        twinpath.catch_up()?;
    }
    let [open, closed] = BACKENDS[0];
    net.udp(open)?.echo(16)?;
    let (address, _) = closed.split_once(':').unwrap_or_default();
    run(&net.host, &format!("ip route add blackhole {address}"))?;

    twinpath.reload(&Config::chain(placement, &["router"]))?;
    twinpath.carries(placement, || net.udp(open)?.echo(16).map(drop))?;
    assert!(!net.udp(closed)?.answers()?);
    run(&net.host, &format!("ip route del blackhole {address}"))?;
    eventually("the route is back", || net.udp(closed)?.answers())?;
    twinpath.reload(&firewall)?;
    net.udp(closed)?.echo(16).map(drop)
}
