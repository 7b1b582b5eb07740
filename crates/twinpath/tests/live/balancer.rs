//! Real TCP and UDP through the firewall and the balancer.

use std::collections::BTreeSet;
use std::io::ErrorKind;

use twinpath_lab::{Namespace, Veth, require_program, require_root};

use crate::fixture::*;

in_both_placements!(
    tcp_and_udp_reach_the_backends,
    the_service_may_be_an_address_of_the_host,
    first_datagrams_wait_for_neighbours,
    fragments_reach_both_ends,
    a_narrow_link_of_the_host_is_discovered,
    a_narrow_link_further_on_is_discovered,
    port_unreachable_reaches_the_client,
    a_service_without_backends_drops_and_counts,
);

#[test]
fn replies_that_would_miss_the_balancer_draw_a_warning() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    add_routes(&net.host, EVERYWHERE, FRONT, 2)?;
    let mut config = Config::balancer("kernel");
    let twinpath = Instance::start(&net.host, &config)?;
    assert!(!twinpath.log().contains("the backend"));

    config.interfaces[1].1 = r#"chain = ["firewall"]"#.into();
    config.tables += &service("203.0.113.11:80", &["192.0.2.1:8080"]);
    let warnings = twinpath.reload(&config)?;
    assert!(
        warnings.contains("give out0 a chain with `balancer`"),
        "{warnings}"
    );
    assert_eq!(warnings.lines().count(), 1, "{warnings}");
    Ok(())
}

fn tcp_and_udp_reach_the_backends(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    net.warm()?;
    twinpath.carries(placement, || {
        for service in SERVICES {
            net.tcp(service)?.exchange(large(), large())?;
            let (mut by_tcp, mut by_udp) = (BTreeSet::new(), BTreeSet::new());
            for flow in 0..40 {
                by_tcp.insert(net.tcp(service)?.backend()?);
                by_udp.insert(net.udp(service)?.echo(1 + flow * 35)?);
            }
            assert_eq!((by_tcp, by_udp), ([0, 1].into(), [0, 1].into()));
        }
        Ok(())
    })?;

    net.send_blocked(5)?;
    twinpath.wait_for_hits(&[5])
}

fn the_service_may_be_an_address_of_the_host(placement: &'static str) -> Result<()> {
    require_program!("ping");
    let net = Network::new()?;
    let services = ["192.0.2.1:80", "[2001:db8:1::1]:80"];
    let mut config = Config::balancer(placement);
    config.tables = service(services[0], &BACKENDS[0]) + &service(services[1], &BACKENDS[1]);
    let twinpath = Instance::start(&net.host, &config)?;
    net.warm()?;
    twinpath.carries(placement, || {
        for service in services {
            net.udp(service)?.echo(100)?;
            net.tcp(service)?.exchange(50_000, 50_000)?;
        }
        Ok(())
    })?;
    // All else that is sent to the address is still the host's.
    for address in HOST {
        ping(&net.client, address)?;
    }
    assert_eq!(
        net.udp("192.0.2.1:81")?.error()?,
        ErrorKind::ConnectionRefused
    );
    Ok(())
}

fn first_datagrams_wait_for_neighbours(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    net.host.set_sysctl("net.ipv4.conf.all.rp_filter", "1")?;
    // The others never ask, so the host learns their addresses only by asking itself.
    for (link, port, subnet) in [
        (&net.client_link, &net.in0, FRONT),
        (&net.server_link, &net.out0, BACK),
    ] {
        for prefix in subnet {
            link.add_neighbour(&format!("{prefix}1"), port.mac())?;
        }
    }
    let own = ["192.0.2.1:80", "[2001:db8:1::1]:80"];
    let mut config = Config::balancer(placement);
    config.tables += &(service(own[0], &BACKENDS[0]) + &service(own[1], &BACKENDS[1]));
    let twinpath = Instance::start(&net.host, &config)?;

    for (round, service) in (1..).zip([SERVICES, own].concat()) {
        net.in0.flush_neighbours()?;
        net.out0.flush_neighbours()?;
        twinpath.catch_up()?;
        let udp = net.udp(service)?;
        udp.echo(100)?;
        assert_eq!(twinpath.count("egress.slow_no_neighbour")?, 2 * round);
        twinpath.carries(placement, || udp.echo(100).map(drop))?;
    }
    Ok(())
}

fn fragments_reach_both_ends(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    // The first is fragmented, and meets a cold neighbour cache.
    for service in SERVICES {
        net.udp(service)?.echo(4000)?;
    }
    net.warm()?;
    twinpath.carries(placement, || {
        for service in SERVICES {
            for length in [1473, 3000, 20_001, 60_000] {
                net.udp(service)?.echo(length)?;
            }
        }
        Ok(())
    })
}

/// Only the host's end of the link is narrow, so that the MSS does not give it away.
fn a_narrow_link_of_the_host_is_discovered(placement: &'static str) -> Result<()> {
    for (up, down) in [(200_000, 0), (0, 200_000)] {
        let net = Network::new()?;
        let narrow = if up > 0 { &net.out0 } else { &net.in0 };
        narrow.set_mtu(1300)?;
        let twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
        net.warm()?;
        for service in SERVICES {
            let errors = twinpath.count("egress.icmp_errors_sent")?;
            twinpath.carries(placement, || net.tcp(service)?.exchange(up, down).map(drop))?;
            assert!(twinpath.count("egress.icmp_errors_sent")? > errors);
        }
    }
    Ok(())
}

/// A router's errors are about translated packets, and must be translated themselves.
fn a_narrow_link_further_on_is_discovered(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let (router, client) = (&net.client, Namespace::new()?);
    router.enable_forwarding()?;
    let (narrow, far) = Veth::new().connect(router, "eth1", &client, "eth0")?;
    narrow.set_mtu(1300)?;
    add_addresses(&narrow, SIDE, 1)?;
    add_addresses(&far, SIDE, 2)?;
    add_routes(&client, EVERYWHERE, SIDE, 1)?;
    add_routes(&net.host, EVERYWHERE, FRONT, 2)?;
    let twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    for service in SERVICES {
        let errors = twinpath.count("balancer.icmp_errors_translated")?;
        Tcp::connect(&client, service)?.exchange(0, 200_000)?;
        assert!(twinpath.count("balancer.icmp_errors_translated")? > errors);
    }
    Ok(())
}

fn port_unreachable_reaches_the_client(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let mut config = Config::balancer(placement);
    config.tables =
        service(SERVICES[0], &["198.51.100.2:7"]) + &service(SERVICES[1], &["[2001:db8:2::2]:7"]);
    let twinpath = Instance::start(&net.host, &config)?;
    for service in SERVICES {
        assert_eq!(net.udp(service)?.error()?, ErrorKind::ConnectionRefused);
    }
    twinpath.wait_for_count("balancer.icmp_errors_translated", 2)
}

fn a_service_without_backends_drops_and_counts(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let config = Config::balancer(placement);
    let twinpath = Instance::start(&net.host, &config)?;
    let flow = net.udp(SERVICES[0])?;
    flow.echo(16)?;
    let warnings = twinpath.reload(&config.clone().backends(&[]))?;
    assert!(warnings.contains("backend"), "{warnings}");
    flow.send(b"nobody")?;
    for service in SERVICES {
        net.udp(service)?.send(b"nobody")?;
    }
    twinpath.wait_for_count("balancer.no_backend", 3)?;
    twinpath.reload(&config)?;
    flow.echo(16).map(drop)
}

#[test]
fn a_firewall_that_drops_the_replies_to_probes_draws_a_warning() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let guarded = |interface: usize, rule: &str| {
        let mut config = Config::chain("kernel", &["balancer"]);
        config.interfaces[interface].1 = "chain = ['wan', 'balancer']".into();
        config.tables = format!(
            "[function.wan]\ntype = 'firewall'\ndefault = 'drop'\nrules = ['{rule}']\n\
             [[balancer.service]]\naddress = '{}'\nbackends = ['{}']\nhealth = 'tcp'\n",
            SERVICES[0], BACKENDS[0][0]
        );
        config
    };
    let warning = "behind out0, where `wan` drops the replies";
    let twinpath = Instance::start(&net.host, &guarded(1, "allow tcp to port 80"))?;
    twinpath.wait_for_log(warning)?;
    for (config, warns) in [
        (guarded(0, "allow tcp to port 80"), false),
        (guarded(1, "allow established"), false),
        (guarded(1, "allow udp"), true),
    ] {
        let warnings = twinpath.reload(&config)?;
        assert_eq!(warnings.contains("health probes"), warns, "{warnings}");
    }
    Ok(())
}
