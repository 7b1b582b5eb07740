//! Rules that come while connections take the fast path, of which conntrack has seen little.

use std::io::{ErrorKind, Read};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use twinpath_host::filters::Kind;
use twinpath_lab::{require_program, scaled};
use twinpath_linux::conntrack::TcpEntry;

use super::obeying::forwarders;
use super::{ignoring, nft, wait_for_filters};
use crate::fixture::*;

in_both_placements!(
    connections_outlive_what_conntrack_has_missed,
    a_connection_that_has_closed_admits_no_other,
    a_session_from_the_fast_path_is_established,
);

const ESTABLISHED_ONLY: [&str; 2] = ["ct state established accept", "drop"];

/// Its host tracks connections, and has no forward rule.
fn network() -> Result<Network> {
    let net = Network::new()?;
    let chains = "table inet host {
        chain input { type filter hook input priority 0; ct state established accept; }
        chain guard { type filter hook forward priority 0; }; }";
    nft(&net.host, chains).map(|()| net)
}

fn set_rules(net: &Network, twinpath: &Instance, rules: &[&str]) -> Result<()> {
    let add = |rule| format!("add rule inet host guard {rule}\n");
    let script = String::from_iter(rules.iter().map(add));
    nft(&net.host, &format!("flush chain inet host guard\n{script}"))?;
    wait_for_filters(twinpath, rules.first().map(|_| Kind::Netfilter).as_slice())
}

fn entries(net: &Network, counts: fn(&TcpEntry) -> bool) -> Result<usize> {
    Ok(net
        .host
        .run(TcpEntry::all)?
        .into_iter()
        .filter(counts)
        .count())
}

fn connections_outlive_what_conntrack_has_missed(placement: &'static str) -> Result<()> {
    require_program!("nft");
    let net = network()?;
    let [.., it] = forwarders(placement);
    let twinpath = Instance::start(&net.host, &it.config)?;
    let filter = || set_rules(&net, &twinpath, &["ct state invalid drop"]);
    let exchange = |tcp: &mut Tcp| tcp.exchange(400_000, 400_000);
    let strict = || entries(&net, |it| it.is_strict);

    // The backend is unresolved, so conntrack sees the SYN and no more.
    let mut first = net.tcp(it.open)?;
    exchange(&mut first)?;
    filter()?;
    exchange(&mut first)?;

    let mut second = net.tcp(it.open)?;
    let own = net.host.run(|| TcpListener::bind((HOST[0], 7002)))?;
    let _own = net.tcp(&own.local_addr()?.to_string())?;
    twinpath.reload(&it.config)?;
    exchange(&mut second)?;
    assert_eq!(strict()?, 2);
    set_rules(&net, &twinpath, &[])?;
    exchange(&mut second)?;
    filter()?;
    exchange(&mut second)?;

    let mut third = net.tcp(it.open)?;
    for config in [ignoring(&it.config), it.config] {
        twinpath.reload(&config)?;
        exchange(&mut third)?;
    }
    assert_eq!(strict()?, 1, "the host's own stays so");
    Ok(())
}

fn connect(net: &Network, port: u16, to: &str, patience: Duration) -> std::io::Result<Socket> {
    let to: SocketAddr = to.parse().unwrap();
    let socket = (net
        .client
        .run(|| Socket::new(Domain::IPV4, Type::STREAM, None)))
    .unwrap();
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from(([192, 0, 2, 2], port)).into())?;
    socket.set_read_timeout(Some(patience))?;
    socket
        .connect_timeout(&to.into(), patience)
        .map(|()| socket)
}

fn a_connection_that_has_closed_admits_no_other(placement: &'static str) -> Result<()> {
    require_program!("nft");
    require_program!("conntrack");
    let net = network()?;
    for end in [&net.client, &net.servers] {
        end.set_sysctl("net.ipv4.tcp_max_tw_buckets", "0")?;
    }
    let all = forwarders(placement);
    let twinpath = Instance::start(&net.host, &all[0].config)?;
    for (it, ports) in all.iter().zip([[1000, 1001], [1002, 1003], [1004, 1005]]) {
        twinpath.reload(&it.config)?;
        set_rules(&net, &twinpath, &["counter"])?;
        let [finished, reset] = ports.map(|port| connect(&net, port, it.open, scaled(PATIENCE)));
        let (finished, reset) = (TcpStream::from(finished?), reset?);
        set_rules(&net, &twinpath, &[])?;
        // Only the close is left to Linux.
        let mut busy = Tcp(finished.try_clone()?);
        twinpath.wait_for_fast("the data", || busy.exchange(99_000, 99_000).map(|_| true))?;
        eventually("both are loosened", || {
            Ok(entries(&net, |it| it.is_open && it.is_strict)? == 0)
        })?;

        finished.shutdown(Shutdown::Write)?;
        assert_eq!((&finished).read(&mut [0])?, 0);
        reset.set_linger(Some(Duration::ZERO))?;
        drop((finished, busy, reset));
        let open = || entries(&net, |it| it.is_open);
        eventually("conntrack has seen both end", || Ok(open()? == 0))?;
        set_rules(&net, &twinpath, &ESTABLISHED_ONLY)?;
        eventually("it awaits no last ACK", || {
            Ok(!run(&net.host, "conntrack -L")?.contains("LAST_ACK"))
        })?;
        for port in ports {
            let socket = connect(&net, port, it.open, scaled(Duration::from_millis(200)));
            assert!(
                socket.is_err_and(|it| it.kind() == ErrorKind::TimedOut),
                "{port}"
            );
        }
    }
    assert!(twinpath.count("egress.slow_to_close")? >= 9);
    Ok(())
}

fn a_session_from_the_fast_path_is_established(placement: &'static str) -> Result<()> {
    require_program!("nft");
    let [_, nat, _] = forwarders(placement);
    let balancer = (Config::balancer(placement), &SERVICES[..]);
    for (config, addresses) in [(nat.config, &[nat.open][..]), balancer] {
        let net = network()?;
        net.warm()?;
        let twinpath = Instance::start(&net.host, &config)?;
        let open = |address: &&str| {
            let (mut tcp, udp) = (net.tcp(address)?, net.udp(address)?);
            tcp.backend()?;
            udp.echo(16)?;
            anyhow::Ok((tcp, udp))
        };
        let flows: Result<Vec<_>> = addresses.iter().map(open).collect();
        set_rules(&net, &twinpath, &ESTABLISHED_ONLY)?;
        for (mut tcp, udp) in flows? {
            eventually("the datagrams pass", || udp.answers())?;
            tcp.exchange(400_000, 400_000)?;
        }
        assert!(!net.udp(addresses[0])?.answers()?);

        // A flow that has only bypassed the rules is not established.
        twinpath.reload(&ignoring(&config))?;
        let udp = net.udp(addresses[0])?;
        udp.echo(16)?;
        twinpath.reload(&config)?;
        (0..5).try_for_each(|_| udp.answers().map(|it| assert!(!it)))?;
    }
    Ok(())
}
