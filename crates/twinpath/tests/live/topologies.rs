//! The balancer on links and hosts that are less than ideal.

use std::collections::BTreeSet;
use std::fs;

use twinpath_lab::{Link, Namespace, Offload, Veth, require_program, skip};

use crate::fixture::*;

in_both_placements!(
    peers_may_offload_checksums,
    a_peer_without_gro_is_left_to_linux,
    generic_xdp_on_one_side,
    generic_xdp_on_both_sides,
    generic_xdp_gets_unfinished_and_merged_packets,
    ports_with_unequal_queues,
    one_armed,
    a_backend_behind_another_interface,
    vlan_devices_above_the_ports,
    vlan_devices_as_ports,
    workers_that_spin,
    workers_that_busy_poll,
);

fn peers_may_offload_checksums(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    for link in [&net.client_link, &net.server_link, &net.in0, &net.out0] {
        link.set_offload(Offload::TxChecksum, true)?;
    }
    let twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    // By the slow path, untouched through Linux, and by the fast path.
    net.use_services()?;
    net.warm()?;
    net.tcp(BACKENDS[0][0])?.exchange(50_000, 50_000)?;
    twinpath.carries(placement, || net.use_services())
}

fn a_peer_without_gro_is_left_to_linux(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    net.server_link.set_offload(Offload::Gro, false)?;
    let twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    twinpath.wait_for_log("ethtool -K PEER gro on")?;
    net.warm()?;
    if placement == "user" {
        return twinpath.carries(placement, || net.use_services());
    }
    if twinpath.log().contains("this kernel does not tell") {
        skip!("before Linux 6.3 a veth does not say what its peer takes");
    }
    net.use_services()?;
    assert!(twinpath.count("egress.slow_no_port")? > 0);

    net.server_link.set_offload(Offload::Gro, true)?;
    twinpath.wait_for_log("out0: XDP can send through this veth now")?;
    twinpath.carries(placement, || net.use_services())
}

/// Puts a bridge, whose driver has no XDP, in the place of `link` and gives it its name.
pub fn bridged(link: &Link) -> Result<Link> {
    let (host, name) = (link.namespace(), link.name());
    link.set_down()?;
    run(host, &format!("ip link set dev {name} name {name}-port"))?;
    run(host, &format!("ip link add {name} type bridge"))?;
    run(
        host,
        &format!("ip link set dev {name}-port master {name} up"),
    )?;
    let bridge = host.link(name)?;
    bridge.set_up()?;
    bridge.wait_for_carrier()?;
    Ok(bridge)
}

fn generic_xdp_on_one_side(placement: &'static str) -> Result<()> {
    require_program!("ip");
    let mut net = Network::cabled(Veth::new(), Veth::new())?;
    net.in0 = bridged(&net.in0)?;
    net.client_link.wait_for_carrier()?;
    let net = net.addressed()?;
    let twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    assert!(
        twinpath
            .log()
            .contains("in0: its driver takes no native XDP")
    );
    let interfaces = twinpath.status()?.interfaces;
    assert!(interfaces.iter().map(|i| &i.xdp).eq(["generic", "native"]));
    net.use_services()?;
    net.warm()?;
    match placement {
        "user" => twinpath.carries(placement, || net.use_services()),
        // Native XDP cannot send through such a port.
        _ => net.use_services(),
    }
}

fn generic_xdp_gets_unfinished_and_merged_packets(placement: &'static str) -> Result<()> {
    require_program!("ip");
    let mut net = Network::cabled(Veth::new(), Veth::new())?;
    net.in0 = bridged(&net.in0)?;
    net.client_link.wait_for_carrier()?;
    // This has TCP leave its segmentation undone too, which looks as GRO's work does.
    net.client_link.set_offload(Offload::TxChecksum, true)?;
    let net = net.addressed()?;
    let _application = Servers::on(&net.host, [(0, "192.0.2.1:7000")])?;
    let twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    net.warm()?;
    for address in [SERVICES[0], SERVICES[1], "192.0.2.1:7000"] {
        net.udp(address)?.echo(333)?;
        let mut tcp = net.tcp(address)?;
        for length in [1000, 1600, 400_000] {
            tcp.exchange(length, length)?;
        }
    }
    assert!(twinpath.count("egress.slow_merged")? > 0);
    assert_eq!(twinpath.status()?.details.drops, Default::default());
    Ok(())
}

fn generic_xdp_on_both_sides(placement: &'static str) -> Result<()> {
    require_program!("ip");
    let mut net = Network::cabled(Veth::new(), Veth::new())?;
    (net.in0, net.out0) = (bridged(&net.in0)?, bridged(&net.out0)?);
    net.client_link.wait_for_carrier()?;
    net.server_link.wait_for_carrier()?;
    let net = net.addressed()?;
    let twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    net.use_services()?;
    net.warm()?;
    twinpath.carries(placement, || net.use_services())?;
    // Full frames that are untouched go to Linux, and so meet the program twice.
    for backend in [BACKENDS[0][0], BACKENDS[1][0]] {
        Tcp::connect(&net.host, backend)?.exchange(0, 200_000)?;
    }
    net.tcp(BACKENDS[0][0])?
        .exchange(100_000, 100_000)
        .map(drop)
}

/// The CPUs that this process may use.
fn cpus() -> Result<Vec<usize>> {
    let set = nix::sched::sched_getaffinity(nix::unistd::getpid())?;
    let all = 0..nix::sched::CpuSet::count();
    Ok(all.filter(|&cpu| set.is_set(cpu) == Ok(true)).collect())
}

fn ports_with_unequal_queues(placement: &'static str) -> Result<()> {
    let [first, .., last] = cpus()?[..] else {
        skip!("needs two CPUs");
    };
    let net = Network::cabled(Veth::new().queues(5), Veth::new().queues(2))?.addressed()?;
    let mut config = Config::balancer(placement);
    config.interfaces[0].1 += &format!("cpus = [{first}, {last}]");
    config.interfaces[1].1 += &format!("cpus = [{last}]");
    let twinpath = Instance::start(&net.host, &config)?;
    assert!(
        twinpath
            .status()?
            .interfaces
            .iter()
            .map(|i| i.queues)
            .eq([5, 2])
    );
    net.warm()?;
    // Enough flows to meet every queue, and more packets than there are frames.
    twinpath.carries(placement, || {
        (0..15).try_for_each(|_| net.use_services())?;
        net.tcp(SERVICES[0])?.exchange(3 * large(), 0).map(drop)
    })?;

    let mut pinned = BTreeSet::new();
    for task in fs::read_dir(format!("/proc/{}/task", twinpath.process.id()))? {
        let status = fs::read_to_string(task?.path().join("status")).unwrap_or_default();
        let mut lines = status.lines();
        if status.starts_with("Name:\tworker") {
            let list = lines.find_map(|line| line.strip_prefix("Cpus_allowed_list:\t"));
            pinned.insert(list.unwrap().parse::<usize>()?);
        }
    }
    match placement {
        "user" => assert_eq!(pinned, [first, last].into()),
        _ => assert_eq!(pinned, [].into()),
    }
    Ok(())
}

/// Client and backends are behind one router, on the host's only port.
fn one_armed(placement: &'static str) -> Result<()> {
    require_program!("ip");
    let net = Network::new()?;
    let (router, host) = (&net.host, Namespace::new()?);
    let (peer, arm) = Veth::new().connect(router, "side0", &host, "arm0")?;

    host.enable_forwarding()?;
    add_addresses(&peer, SIDE, 1)?;
    add_addresses(&arm, SIDE, 2)?;
    add_routes(&host, EVERYWHERE, SIDE, 1)?;
    // All that the client and the servers send goes by way of the host.
    for (family, gateway) in ["-4", "-6"].into_iter().zip(SIDE) {
        run(
            router,
            &format!("ip {family} route add default via {gateway}2 table 9"),
        )?;
        for port in ["in0", "out0"] {
            run(router, &format!("ip {family} rule add iif {port} table 9"))?;
        }
    }
    let mut config = Config::balancer(placement);
    config.interfaces = vec![("arm0", config.interfaces.remove(0).1)];
    let twinpath = Instance::start(&host, &config)?;
    net.use_services()?;
    twinpath.carries(placement, || net.use_services())
}

/// Requests leave through an interface that twinpath is not on, and replies come through `out0`.
fn a_backend_behind_another_interface(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let (side, far) = Veth::new().connect(&net.host, "side0", &net.servers, "eth1")?;
    add_addresses(&side, SIDE, 1)?;
    add_addresses(&far, SIDE, 2)?;
    add_routes(&net.host, ["198.51.100.2/31", "2001:db8:2::2/127"], SIDE, 2)?;
    // Its answers to the servers' questions would take that route too.
    for prefix in BACK {
        net.server_link
            .add_neighbour(&format!("{prefix}1"), net.out0.mac())?;
    }
    let twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    for service in SERVICES {
        net.udp(service)?.echo(100)?;
    }
    assert_eq!(twinpath.count("egress.slow_no_port")?, 2);
    assert!(!twinpath.log().contains("is behind"));
    net.use_services()
}

/// With the addresses on VLAN devices, named `in0.7` and `out0.8` on the host.
fn tagged_network() -> Result<Option<Network>> {
    let mut net = Network::cabled(Veth::new(), Veth::new())?;
    // As on a NIC. Twinpath has to turn it off.
    net.in0.set_offload(Offload::Vlan, true)?;
    net.in0 = match net.in0.add_vlan("in0.7", 7) {
        Ok(vlan) => vlan,
        Err(error) => skip!("needs the 8021q module: {error:#}"),
    };
    net.client_link = net.client_link.add_vlan("eth0.7", 7)?;
    net.out0 = net.out0.add_vlan("out0.8", 8)?;
    net.server_link = net.server_link.add_vlan("eth0.8", 8)?;
    net.addressed().map(Some)
}

fn vlan_devices_above_the_ports(placement: &'static str) -> Result<()> {
    let Some(net) = tagged_network()? else {
        return Ok(());
    };
    net.in0.add_address("203.0.113.10/32")?;
    let mut config = Config::balancer(placement);
    for (_, table) in &mut config.interfaces {
        *table += "attach = 'ports'";
    }
    let twinpath = Instance::start(&net.host, &config)?;
    assert_eq!(twinpath.status()?.placed.active, placement);
    assert!(!twinpath.log().contains("is behind"));
    net.use_services()?;
    net.warm()?;
    net.udp(SERVICES[0])?.echo(4000).map(drop)
}

fn vlan_devices_as_ports(placement: &'static str) -> Result<()> {
    let Some(net) = tagged_network()? else {
        return Ok(());
    };
    let mut config = Config::balancer(placement);
    (config.interfaces[0].0, config.interfaces[1].0) = ("in0.7", "out0.8");
    let twinpath = Instance::start(&net.host, &config)?;
    net.use_services()?;
    net.warm()?;
    twinpath.carries(placement, || net.use_services())
}

fn carries_traffic_with(placement: &'static str, wait: &str) -> Result<()> {
    let net = Network::new()?;
    let mut config = Config::balancer(placement);
    config.dataplane = format!("wait = {wait:?}\nsockets = \"open\"");
    let twinpath = Instance::start(&net.host, &config)?;
    assert_eq!(twinpath.status()?.interfaces[0].sockets, "copy");
    net.warm()?;
    twinpath.carries(placement, || net.use_services())
}

fn workers_that_spin(placement: &'static str) -> Result<()> {
    carries_traffic_with(placement, "spin")
}

fn workers_that_busy_poll(placement: &'static str) -> Result<()> {
    carries_traffic_with(placement, "busy-poll")
}
