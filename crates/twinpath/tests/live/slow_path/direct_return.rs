//! Direct return's packets meet the host's rules before they are wrapped.

use super::*;

in_both_placements!(
    direct_return_meets_the_rules_unwrapped,
    direct_return_to_the_other_ip_version_meets_the_rules,
);

/// A backend of direct return, which only looks at what is in the tunnels of one IP version.
pub(super) struct TunnelEnd(Socket, bool);

impl TunnelEnd {
    pub fn open(net: &Network, ipv4: bool) -> Result<Self> {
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
    pub fn next(&self, service: &str) -> Result<Vec<u8>> {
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
