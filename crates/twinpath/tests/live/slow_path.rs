//! Translated packets that Linux forwards, and tunnels that it sends, with its source checks on.

use std::io::{ErrorKind, Read};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Domain, Protocol, Socket, Type};
use twinpath_lab::{Namespace, Offload, Signal, Veth, require_program, require_root, scaled};
use twinpath_linux::Tun;

use crate::backends::with_keys;
use crate::fixture::*;

in_both_placements!(
    the_rules_see_inside_addresses_and_every_translation_works,
    what_linux_answers_is_translated,
    direct_return_meets_the_rules_unwrapped,
    direct_return_to_the_other_ip_version_meets_the_rules,
    linux_redirects_nobody_to_a_backend,
    a_direct_flow_is_not_taken_for_a_service_s,
    a_reused_port_does_not_get_its_former_translation,
    ignored_rules_stop_nothing_that_the_fast_path_cannot_send,
    a_source_is_translated_on_any_way_out,
    nat_takes_what_linux_routes_from_other_devices,
    nat_works_beneath_a_bridge_that_comes_later,
    a_macvlan_has_the_fast_path,
);

/// The host's own, so that Linux would refuse them as sources.
const FRONTS: [&str; 2] = ["192.0.2.1:80", "[2001:db8:1::1]:80"];
const SNAT_FRONTS: [&str; 2] = ["192.0.2.1:81", "[2001:db8:1::1]:81"];
const SOURCES: [&str; 2] = ["198.51.100.1", "2001:db8:2::1"];
const SERVER: &str = BACKENDS[0][0];
const NAT: &str = "[nat]\ninside = ['192.0.2.0/24', '198.19.0.0/24']\naddresses = '198.51.100.1'\n";

fn network() -> Result<Network> {
    let net = Network::new()?;
    net.host.set_sysctl("net.ipv4.conf.all.rp_filter", "1")?;
    Ok(net)
}

fn forward_chain(host: &Namespace, policy: &str, rules: &str) -> Result<()> {
    let chain = format!("type filter hook forward priority 0; policy {policy};\n{rules}\n");
    let table = format!("table inet host {{\nchain forwarded {{\n{chain}}}\n}}");
    succeed(host.command("nft").arg(table)).map(drop)
}

/// `dnat` at [`FRONTS`] and `snat` at [`SNAT_FRONTS`].
fn balancing(placement: &'static str, backends: [&str; 2]) -> Config {
    let mut config = Config::chain(placement, &["balancer"]);
    for at in 0..2 {
        let keys = format!("mode = 'snat'\nsource = {:?}\nbackends =", SOURCES[at]);
        config.tables += &service(FRONTS[at], &[backends[at]]);
        config.tables += &service(SNAT_FRONTS[at], &[backends[at]]).replace("backends =", &keys);
    }
    config
}

fn first_backends() -> [&'static str; 2] {
    BACKENDS.map(|family| family[0])
}

fn translating(placement: &'static str) -> Config {
    Config {
        tables: NAT.into(),
        ..Config::chain(placement, &["nat"])
    }
}

/// Nothing comes back to a packet that NAT has not translated.
fn hide_the_inside(net: &Network) -> Result<()> {
    run(&net.servers, "ip route del default").map(drop)
}

fn converse(from: &Namespace, address: &str) -> Result<()> {
    Udp::connect(from, address)?.echo(100)?;
    Udp::connect(from, address)?.echo(5000)?;
    let mut connection = Tcp::connect(from, address)?;
    connection.exchange(large() / 8, large() / 8).map(drop)
}

fn the_rules_see_inside_addresses_and_every_translation_works(
    placement: &'static str,
) -> Result<()> {
    require_program!("nft");
    require_program!("ping");
    let net = network()?;
    let own = "{ 192.0.2.1, 198.51.100.1 }";
    let own6 = "{ 2001:db8:1::1, 2001:db8:2::1 }";
    let rules = format!(
        "ip saddr {own} drop\nip daddr {own} drop\nip6 saddr {own6} drop\nip6 daddr {own6} drop\n\
         ct state established,related accept\nct state new iifname in0 accept\n\
         ct state new ip daddr 192.0.2.2 th dport 8080 accept"
    );
    forward_chain(&net.host, "drop", &rules)?;
    let twinpath = Instance::start(&net.host, &balancing(placement, first_backends()))?;
    for offload in [false, true] {
        net.client_link.set_offload(Offload::TxChecksum, offload)?;
        net.server_link.set_offload(Offload::TxChecksum, offload)?;
        for address in [FRONTS, SNAT_FRONTS].concat() {
            converse(&net.client, address)?;
        }
    }

    hide_the_inside(&net)?;
    let _inside = Servers::on(&net.client, [(7, "192.0.2.2:8080")])?;
    let mut config = translating(placement);
    for protocol in ["tcp", "udp"] {
        config.tables += &format!(
            "[[nat.forward]]\naddress = '198.51.100.1:80'\nto = '192.0.2.2:8080'\n\
             protocol = '{protocol}'\n"
        );
    }
    twinpath.reload(&config)?;
    converse(&net.client, SERVER)?;
    converse(&net.servers, "198.51.100.1:80")?;
    converse(&net.client, "198.51.100.1:80")?;
    ping(&net.client, "-s 3000 198.51.100.2")?;
    let refusal = net.udp("198.51.100.2:1")?.error()?;
    assert_eq!(refusal, ErrorKind::ConnectionRefused);
    let details = twinpath.status()?.details;
    let reasons = details.events.keys().filter(|name| name.contains(".slow_"));
    assert_eq!(Vec::from_iter(reasons), ["egress.slow_host_filter"]);
    // A hairpin leaves by the link that it came by, for which Linux makes redirects.
    let mut drops = details.drops;
    drops.remove("egress.icmp_redirect");
    assert!(drops.is_empty(), "{drops:?}");
    Ok(())
}

fn refusal(net: &Network, address: &str) -> Result<ErrorKind> {
    let address: SocketAddr = address.parse()?;
    let connect = || TcpStream::connect_timeout(&address, scaled(PATIENCE));
    Ok(net.client.run(connect).map(drop).unwrap_err().kind())
}

fn what_linux_answers_is_translated(placement: &'static str) -> Result<()> {
    require_program!("nft");
    let net = network()?;
    for key in ["ipv4.neigh.out0", "ipv6.neigh.out0"] {
        (net.host).set_sysctl(&format!("net.{key}.retrans_time_ms"), "30")?;
    }
    for key in ["net.ipv4.icmp_ratelimit", "net.ipv6.icmp.ratelimit"] {
        net.host.set_sysctl(key, "0")?;
    }
    let dead = ["198.51.100.77:80", "[2001:db8:2::77]:80"];
    let twinpath = Instance::start(&net.host, &balancing(placement, dead))?;
    let fronts = [FRONTS, SNAT_FRONTS].concat();
    for address in &fronts {
        assert_eq!(refusal(&net, address)?, ErrorKind::HostUnreachable);
    }

    twinpath.reload(&translating(placement))?;
    assert_eq!(refusal(&net, dead[0])?, ErrorKind::HostUnreachable);
    let unrouted = refusal(&net, "203.0.113.5:80")?;
    assert_eq!(unrouted, ErrorKind::NetworkUnreachable);

    let rules = "meta l4proto tcp reject with tcp reset\nreject";
    forward_chain(&net.host, "accept", rules)?;
    twinpath.wait_for_log("netfilter")?;
    twinpath.reload(&balancing(placement, first_backends()))?;
    for address in fronts {
        assert_eq!(refusal(&net, address)?, ErrorKind::ConnectionRefused);
        assert_eq!(net.udp(address)?.error()?, ErrorKind::ConnectionRefused);
    }
    Ok(())
}

/// A backend of direct return, which only looks at what is in the tunnels of one IP version.
struct TunnelEnd(Socket, bool);

impl TunnelEnd {
    fn open(net: &Network, ipv4: bool) -> Result<Self> {
        match ipv4 {
            true => Self::of(net, Domain::IPV4, libc::IPPROTO_IPIP),
            false => Self::of(net, Domain::IPV6, libc::IPPROTO_IPV6),
        }
    }

    fn of(net: &Network, domain: Domain, protocol: i32) -> Result<Self> {
        let open = || Socket::new(domain, Type::RAW, Some(Protocol::from(protocol)));
        let socket = net.servers.run(open)?;
        socket.set_read_timeout(Some(scaled(PATIENCE)))?;
        Ok(Self(socket, domain == Domain::IPV4))
    }

    /// Checks that the next packet is a datagram for `service`, one hop on. Gives its payload.
    fn next(&self, service: &str) -> Result<Vec<u8>> {
        let mut bytes = vec![0; 2000];
        let length = (&self.0).read(&mut bytes)?;
        let packet = SlicedPacket::from_ip(&bytes[20 * usize::from(self.1)..length])?;
        let (Some(ip), Some(TransportSlice::Udp(udp))) = (&packet.net, &packet.transport) else {
            panic!("{packet:?}");
        };
        let (header, payload) = (udp.to_header(), udp.payload());
        let (to, ttl, checksum) = match ip {
            NetSlice::Ipv4(ip) => {
                let ip = ip.header().to_header();
                let checksum = header.calc_checksum_ipv4(&ip, payload)?;
                assert_eq!(ip.header_checksum, ip.calc_header_checksum());
                (ip.destination.into(), ip.time_to_live, checksum)
            }
            NetSlice::Ipv6(ip) => {
                let ip = ip.header().to_header();
                let checksum = header.calc_checksum_ipv6(&ip, payload)?;
                (ip.destination.into(), ip.hop_limit, checksum)
            }
            other => panic!("{other:?}"),
        };
        let to = SocketAddr::new(to, header.destination_port);
        assert_eq!((to, ttl, checksum), (service.parse()?, 63, header.checksum));
        Ok(payload.to_vec())
    }
}

const TUNNEL_ENDS: [&str; 2] = ["198.51.100.2", "2001:db8:2::2"];

fn wrapping(placement: &'static str) -> Config {
    wrapping_for(placement, TUNNEL_ENDS)
}

fn wrapping_for(placement: &'static str, backends: [&str; 2]) -> Config {
    let mut config = Config::chain(placement, &["balancer"]);
    config.interfaces.pop();
    for (at, backend) in backends.into_iter().enumerate() {
        for address in [FRONTS[at], SNAT_FRONTS[at]] {
            config.tables += &service(address, &[backend]);
        }
    }
    with_keys(config, &format!("mode = 'dsr'\nsource = {SOURCES:?}"))
}

/// Sends datagrams through the tunnels, one of which fits only in fragments.
fn tunnel(net: &Network, ends: &[TunnelEnd; 2]) -> Result<()> {
    net.client.set_sysctl("net.ipv4.ip_no_pmtu_disc", "1")?;
    for (at, length) in [(0, 100), (1, 100), (0, 1472)] {
        let payload = Vec::from_iter((0..length).map(|it| it as u8));
        net.udp(FRONTS[at])?.send(&payload)?;
        assert_eq!(ends[at].next(FRONTS[at])?, payload);
    }
    Ok(())
}

fn direct_return_meets_the_rules_unwrapped(placement: &'static str) -> Result<()> {
    require_program!("nft");
    require_program!("ip");
    let net = network()?;
    let ends = [TunnelEnd::open(&net, true)?, TunnelEnd::open(&net, false)?];
    net.client_link.set_offload(Offload::TxChecksum, true)?;
    // The backends are behind an interface that is no port, so XDP never sends.
    let twinpath = Instance::start(&net.host, &wrapping(placement))?;
    tunnel(&net, &ends)?;
    assert_eq!(twinpath.count("egress.slow_no_port")?, 2);

    run(&net.host, "ip rule add from 198.19.0.0/24 table 7")?;
    twinpath.wait_for_log("policy routing")?;
    twinpath.catch_up()?;
    tunnel(&net, &ends)?;
    assert_eq!(twinpath.count("egress.slow_no_route")?, 3);
    run(&net.host, "ip rule del from 198.19.0.0/24 table 7")?;
    twinpath.wait_for_log("no policy rules")?;

    forward_chain(&net.host, "drop", "udp dport 80 accept")?;
    twinpath.wait_for_log("netfilter")?;
    twinpath.catch_up()?;
    for address in SNAT_FRONTS {
        net.udp(address)?.send(b"forbidden")?;
    }
    tunnel(&net, &ends)?;
    assert_eq!(twinpath.count("egress.slow_host_filter")?, 5);
    Ok(())
}

fn direct_return_to_the_other_ip_version_meets_the_rules(placement: &'static str) -> Result<()> {
    require_program!("nft");
    require_program!("ip");
    let net = network()?;
    let ends = [
        TunnelEnd::of(&net, Domain::IPV6, libc::IPPROTO_IPIP)?,
        TunnelEnd::of(&net, Domain::IPV4, libc::IPPROTO_IPV6)?,
    ];
    net.client_link.set_offload(Offload::TxChecksum, true)?;
    let rules = "udp dport 81 reject\niifname in0 oifname out0 accept";
    forward_chain(&net.host, "drop", rules)?;
    let routes = || {
        let lines = ["ip route", "ip -6 route", "ip neighbour show nud permanent"];
        Result::<Vec<_>>::from_iter(lines.map(|it| run(&net.host, it)))
    };
    let (before, [ipv4, ipv6]) = (routes()?, TUNNEL_ENDS);
    let config = wrapping_for(placement, [ipv6, ipv4]);
    let mut twinpath = Instance::start(&net.host, &config)?;
    let is_judged = || {
        for (at, end) in ends.iter().enumerate() {
            let refusal = net.udp(SNAT_FRONTS[at])?.error()?;
            assert_eq!(refusal, ErrorKind::ConnectionRefused);
            net.udp(FRONTS[at])?.send(b"allowed")?;
            assert_eq!(end.next(FRONTS[at])?, b"allowed");
        }
        anyhow::Ok(())
    };
    is_judged()?;

    twinpath.reload(&wrapping(placement))?;
    assert_eq!(routes()?, before);
    twinpath.reload(&config)?;
    let with_stand_ins = routes()?;
    for harm in [
        "ip neighbour flush dev out0 nud all",
        "ip route flush protocol static",
    ] {
        run(&net.host, harm)?;
        net.udp(SNAT_FRONTS[0])?.send(b"meanwhile")?;
        eventually("they are back", || Ok(routes()? == with_stand_ins))?;
        is_judged()?;
    }
    twinpath.stop(Signal::SIGTERM)?;
    assert_eq!(routes()?, before);
    Ok(())
}

/// The client is on the backends' link.
fn linux_redirects_nobody_to_a_backend(placement: &'static str) -> Result<()> {
    require_program!("nft");
    let net = network()?;
    forward_chain(&net.host, "accept", "counter")?;
    let config = balancing(placement, ["198.51.100.9:80", "[2001:db8:2::9]:80"]);
    let twinpath = Instance::start(&net.host, &config)?;
    for front in FRONTS {
        let udp = Udp::connect(&net.servers, front)?;
        let before = twinpath.count("egress.icmp_redirect")?;
        eventually("Linux has tried", || {
            udp.send(b"by way of the host")?;
            Ok(twinpath.count("egress.icmp_redirect")? > before)
        })?;
    }
    let counters = run(&net.servers, "nstat -asz IcmpInRedirects Icmp6InRedirects")?;
    let values = counters
        .lines()
        .skip(1)
        .map(|it| it.split_whitespace().nth(1));
    assert_eq!(Vec::from_iter(values), [Some("0"); 2]);
    Ok(())
}

/// Linux sees the same addresses and ports for both.
fn a_direct_flow_is_not_taken_for_a_service_s(placement: &'static str) -> Result<()> {
    require_program!("nft");
    let net = network()?;
    forward_chain(&net.host, "accept", "counter")?;
    let twinpath = Instance::start(&net.host, &balancing(placement, first_backends()))?;
    for (front, backend) in SNAT_FRONTS.into_iter().zip(first_backends()) {
        let udp = net.udp(front)?;
        for address in [front, backend, front, backend] {
            udp.0.connect(address)?;
            udp.echo(100)?;
        }
    }

    let direct = "198.51.100.2:8080";
    let mut config = Config::chain(placement, &["balancer"]);
    config.tables = service("203.0.113.10:8080", &["198.51.100.2"]);
    twinpath.reload(&with_keys(
        config,
        &format!("mode = 'dsr'\nsource = {:?}", SOURCES[0]),
    ))?;
    let (end, udp) = (TunnelEnd::open(&net, true)?, net.udp("203.0.113.10:8080")?);
    udp.send(b"wrapped")?;
    assert_eq!(end.next("203.0.113.10:8080")?, b"wrapped");
    udp.0.connect(direct)?;
    udp.echo(100).map(drop)
}

/// Linux sees the same flow each time, and in each step one direction keeps its source.
fn a_reused_port_does_not_get_its_former_translation(placement: &'static str) -> Result<()> {
    require_program!("nft");
    let net = network()?;
    forward_chain(&net.host, "accept", "counter")?;
    let twinpath = Instance::start(&net.host, &balancing(placement, first_backends()))?;
    let sockets = [net.udp(FRONTS[0])?, net.udp(FRONTS[1])?];
    for (at, udp) in sockets.iter().enumerate() {
        for address in [SNAT_FRONTS[at], FRONTS[at], SNAT_FRONTS[at], FRONTS[at]] {
            udp.0.connect(address)?;
            udp.echo(100)?;
        }
    }
    twinpath.reload(&translating(placement))?;
    sockets[0].0.connect(SERVER)?;
    sockets[0].echo(100).map(drop)
}

fn ignored_rules_stop_nothing_that_the_fast_path_cannot_send(
    placement: &'static str,
) -> Result<()> {
    require_program!("nft");
    let net = network()?;
    forward_chain(&net.host, "drop", "")?;
    for link in [&net.out0, &net.server_link] {
        link.set_mtu(1280)?;
    }
    net.client.set_sysctl("net.ipv4.ip_no_pmtu_disc", "1")?;
    net.client_link.set_offload(Offload::TxChecksum, true)?;
    let mut config = balancing(placement, first_backends());
    config.dataplane += "host_filters = 'ignore'\n";
    let twinpath = Instance::start(&net.host, &config)?;
    for address in [FRONTS, SNAT_FRONTS].concat() {
        net.in0.flush_neighbours()?;
        net.out0.flush_neighbours()?;
        twinpath.catch_up()?;
        net.udp(address)?.echo(100)?;
        twinpath.carries(placement, || net.udp(address)?.echo(100).map(drop))?;
    }
    assert!(twinpath.count("egress.resolved_past_filters")? >= 4);
    for (address, length) in [(FRONTS[0], 1400), (SNAT_FRONTS[0], 5000)] {
        net.udp(address)?.echo(length)?;
    }
    assert_eq!(twinpath.count("egress.slow_to_fragment")?, 4);
    Ok(())
}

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
