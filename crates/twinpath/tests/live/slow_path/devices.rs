//! Sources are translated on devices that are no ports: tunnels, bridges, macvlans and new ones.

use super::*;

in_both_placements!(
    a_source_is_translated_on_any_way_out,
    nat_takes_what_linux_routes_from_other_devices,
    nat_works_beneath_a_bridge_that_comes_later,
    a_macvlan_has_the_fast_path,
);

/// Gives a TUN device of the host's, whose packets have no Ethernet header.
fn tun(net: &Network) -> Result<Tun> {
    let (tun, _) = net.host.run(|| Tun::down("vpn"))?;
    net.host
        .set_sysctl("net.ipv6.conf.vpn0.disable_ipv6", "1")?;
    run(&net.host, "ip link set vpn0 up")?;
    Ok(tun)
}

fn a_source_is_translated_on_any_way_out(placement: &'static str) -> Result<()> {
    require_program!("nft");
    require_program!("ip");
    let net = network()?;
    let mut twinpath = Instance::start(&net.host, &translating(placement))?;
    let guard_has = |text| Ok(run(&net.host, "nft list ruleset")?.contains(text));
    // Until the process has heard of the device, nothing is there to translate.
    twinpath.place("kernel")?;
    twinpath.process.signal(Signal::SIGSTOP)?;
    let tun = tun(&net)?;
    run(&net.host, "ip route add 203.0.113.0/24 dev vpn0")?;
    net.udp("203.0.113.5:53")?.send(b"too early")?;
    eventually("the guard drops it", || {
        guard_has("@spared counter packets 1 ")
    })?;
    twinpath.process.signal(Signal::SIGCONT)?;
    twinpath.place(placement)?;
    eventually("the device has the program", || guard_has("vpn0"))?;
    net.udp("203.0.113.5:53")?.send(b"through a tunnel")?;
    let (mut readable, mut packet) = ([PollFd::new(tun.as_fd(), PollFlags::POLLIN)], [0; 1500]);
    assert_eq!(poll(&mut readable, PollTimeout::try_from(PATIENCE)?)?, 1);
    let length = tun.read(&mut packet)?;
    assert!(packet[..length].ends_with(b"through a tunnel"));
    assert_eq!(packet[12..16], [198, 51, 100, 1]);
    assert_eq!(twinpath.status()?.details.drops.len(), 0);
    Ok(())
}

/// No engine has a part in this: the guard is nftables.
#[test]
fn no_packet_of_a_service_leaves_a_new_device_untranslated() -> Result<()> {
    require_root!();
    require_program!("nft");
    require_program!("ip");
    let net = network()?;
    forward_chain(&net.host, "accept", "counter")?;
    let mut config = balancing("kernel", first_backends());
    let direct = "203.0.113.10:80";
    let keys = format!("mode = 'dsr'\nsource = {:?}\nbackends =", SOURCES[0]);
    config.tables += &service(direct, &["198.51.100.3"]).replace("backends =", &keys);
    let mut twinpath = Instance::start(&net.host, &config)?;
    let replied = net.udp(FRONTS[0])?;
    replied.echo(16)?;

    twinpath.process.signal(Signal::SIGSTOP)?;
    let beyond = Namespace::new()?;
    let _new = Veth::new().connect(&net.host, "new0", &beyond, "eth0")?;
    let dropped = |set: &str, count: u32| {
        let text = format!("@{set} counter packets {count} ");
        eventually(&text, || {
            Ok(run(&net.host, "nft list ruleset")?.contains(&text))
        })
    };
    run(&net.host, "ip route add 192.0.2.2 dev new0")?;
    net.host.set_sysctl("net.ipv4.conf.all.rp_filter", "0")?;
    replied.send(b"its echo would show the backend")?;
    dropped("replying4", 1)?;
    for backend in ["198.51.100.2", "198.51.100.3", "2001:db8:2::2"] {
        run(
            &net.host,
            &format!("ip route add {backend} dev new0 metric 1"),
        )?;
    }
    for address in [SNAT_FRONTS[0], SNAT_FRONTS[1], direct] {
        net.udp(address)?.send(b"it would show the client")?;
    }
    dropped("asked4", 2)?;
    dropped("asked6", 1)?;
    twinpath.process.signal(Signal::SIGCONT)?;
    twinpath.wait_for_log("is behind new0, where its replies are not translated")
}

fn nat_takes_what_linux_routes_from_other_devices(placement: &'static str) -> Result<()> {
    require_program!("ip");
    require_program!("ping");
    let (net, container) = (network()?, Namespace::new()?);
    hide_the_inside(&net)?;
    let (near, far) = Veth::new().connect(&net.host, "docker0", &container, "eth0")?;
    add_addresses(&near, SIDE, 1)?;
    add_addresses(&far, SIDE, 2)?;
    add_routes(&container, EVERYWHERE, SIDE, 1)?;
    far.set_offload(Offload::TxChecksum, true)?;
    let twinpath = Instance::start(&net.host, &translating(placement))?;
    converse(&container, SERVER)?;
    ping(&container, "198.51.100.2")?;
    let refusal = Udp::connect(&container, "198.51.100.2:1")?.error()?;
    assert_eq!(refusal, ErrorKind::ConnectionRefused);
    // What stays inside keeps its source.
    let sessions = twinpath.count("nat.sessions_opened")?;
    ping(&container, "192.0.2.2")?;
    assert_eq!(twinpath.count("nat.sessions_opened")?, sessions);
    Ok(())
}

fn nat_works_beneath_a_bridge_that_comes_later(placement: &'static str) -> Result<()> {
    require_program!("ip");
    let net = network()?;
    hide_the_inside(&net)?;
    let _twinpath = Instance::start(&net.host, &translating(placement))?;
    for line in [
        "ip link add br0 address 02:00:00:00:00:99 up type bridge",
        "ip address flush dev in0",
        "ip link set in0 master br0",
        "ip address add 192.0.2.1/24 dev br0",
    ] {
        run(&net.host, line)?;
    }
    net.client_link.flush_neighbours()?;
    eventually("the server answers", || net.udp(SERVER)?.answers())?;
    converse(&net.client, SERVER)
}

/// As keepalived's `use_vmac` sets a gateway up.
fn a_macvlan_has_the_fast_path(placement: &'static str) -> Result<()> {
    const VIRTUAL_MAC: [u8; 6] = [0, 0, 0x5e, 0, 1, 51];
    require_program!("ip");
    let net = network()?;
    hide_the_inside(&net)?;
    let twinpath = Instance::start(&net.host, &translating(placement))?;
    for line in [
        "ip link add vrrp.51 link in0 address 00:00:5e:00:01:33 up type macvlan mode private",
        "ip address add 198.19.0.1/24 dev vrrp.51",
    ] {
        run(&net.host, line)?;
    }
    net.client_link.delete_address("192.0.2.2/24")?;
    net.client_link.add_address("198.19.0.2/24")?;
    net.client_link.add_neighbour("198.19.0.1", VIRTUAL_MAC)?;
    run(&net.client, "ip route replace default via 198.19.0.1")?;
    twinpath.wait_for_fast("the macvlan", || net.udp(SERVER)?.answers())?;
    let wire = net.client_link.port()?;
    twinpath.carries(placement, || converse(&net.client, SERVER))?;
    let is_reply = |frame: &[u8]| frame.get(26..30) == Some(&[198, 51, 100, 2]);
    let reply = wire.recv_matching(PATIENCE, is_reply)?.unwrap();
    assert_eq!(reply[6..12], VIRTUAL_MAC);
    Ok(())
}
