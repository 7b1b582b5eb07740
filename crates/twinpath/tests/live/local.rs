//! Backends on the host itself, and in a container.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::path::Path;

use anyhow::ensure;
use nix::errno::Errno;
use nix::sys::socket::{setsockopt, sockopt};
use twinpath_firewall::status::{ConnectionsStatus, FirewallStatus};
use twinpath_lab::{
    Link, Namespace, Offload, Process, Signal, Veth, require_program, require_root, scaled, skip,
};

use crate::fixture::*;

const PLACEMENTS: [&str; 4] = ["kernel", "user", "hybrid", "split"];

/// A client, and the host with one port. The host or its container has the addresses of [`BACKENDS`].
struct Rig {
    client: Namespace,
    host: Namespace,
    container: Option<Namespace>,
    in0: Link,
}

impl Rig {
    fn new(in_container: bool) -> Result<Self> {
        let (client, host) = (Namespace::new()?, Namespace::new()?);
        host.enable_forwarding()?;
        let (client_link, in0) = Veth::new().connect(&client, "eth0", &host, "in0")?;
        add_addresses(&in0, FRONT, 1)?;
        add_addresses(&client_link, FRONT, 2)?;
        add_routes(&client, EVERYWHERE, FRONT, 1)?;
        let container = in_container.then(Namespace::new).transpose()?;
        let link = match &container {
            Some(container) => {
                let (inner, outer) = Veth::new().connect(container, "eth0", &host, "veth0")?;
                run(&host, "ip link add name br0 up type bridge")?;
                run(&host, "ip link set dev veth0 master br0")?;
                outer.set_offload(Offload::TxChecksum, true)?;
                let bridge = host.link("br0")?;
                bridge.wait_for_carrier()?;
                add_addresses(&bridge, BACK, 1)?;
                inner
            }
            None => host.link("lo")?,
        };
        add_addresses(&link, BACK, 2)?;
        add_addresses(&link, BACK, 3)?;
        if let Some(container) = &container {
            add_routes(container, EVERYWHERE, BACK, 1)?;
        }
        for sender in [&client_link, &in0, &link] {
            if sender.name() != "lo" {
                sender.set_offload(Offload::TxChecksum, true)?;
            }
        }
        Ok(Self {
            client,
            host,
            container,
            in0,
        })
    }

    fn far(&self) -> &Namespace {
        self.container.as_ref().unwrap_or(&self.host)
    }

    /// Has Linux finish the checksums after TC, so that the client must verify them: a veth's
    /// peer takes an unfinished one on trust.
    fn finish_checksums(&self) -> Result<()> {
        self.in0.set_offload(Offload::TxChecksum, false)
    }

    fn use_services(&self) -> Result<()> {
        for service in SERVICES {
            Tcp::connect(&self.client, service)?.exchange(20_000, 200_000)?;
            for length in [333, 5000] {
                Udp::connect(&self.client, service)?.echo(length)?;
            }
        }
        Ok(())
    }
}

fn config() -> Config {
    let mut config = Config::balancer("kernel");
    config.interfaces.truncate(1);
    config.dataplane = r#"sockets = "open""#.into();
    config
}

fn start_memcached(program: &Path, namespace: &Namespace) -> Result<Process> {
    let addresses = BACKENDS.map(|family| family[0]);
    let mut command = namespace.command(program);
    command.args(["-u", "root", "-t", "1", "-l", &addresses.join(",")]);
    let process = Process::spawn(&mut command)?;
    eventually("memcached listens", || {
        let listens = |address| namespace.run(|| TcpStream::connect(address).is_ok());
        Ok(addresses.into_iter().all(listens))
    })?;
    Ok(process)
}

struct Memcached(BufReader<TcpStream>);

impl Memcached {
    fn connect(client: &Namespace, address: &str) -> Result<Self> {
        let (address, timeout): (SocketAddr, _) = (address.parse()?, scaled(PATIENCE));
        let stream = client.run(|| TcpStream::connect_timeout(&address, timeout))?;
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(Self(BufReader::new(stream)))
    }

    fn ask(&mut self, request: &[u8]) -> Result<String> {
        let mut line = String::new();
        self.0.get_mut().write_all(request)?;
        self.0.read_line(&mut line)?;
        Ok(line)
    }

    /// Stores a new value, and checks what comes back.
    fn set_and_get(&mut self, length: usize) -> Result<()> {
        let mut value = vec![0; length];
        fastrand::fill(&mut value);
        let set = format!("set key 0 0 {length}\r\n");
        let stored = self.ask(&[set.as_bytes(), &value, b"\r\n"].concat())?;
        assert_eq!(stored, "STORED\r\n");
        let found = self.ask(b"get key\r\n")?;
        assert_eq!(found, format!("VALUE key 0 {length}\r\n"));
        value.extend(b"\r\nEND\r\n");
        let mut got = vec![0; value.len()];
        self.0.read_exact(&mut got)?;
        ensure!(got == value, "the value was corrupted");
        Ok(())
    }
}

fn memcached_serves(in_container: bool) -> Result<()> {
    require_root!();
    let program = require_program!("memcached");
    let rig = Rig::new(in_container)?;
    let _memcached = start_memcached(&program, rig.far())?;
    let twinpath = Instance::start(&rig.host, &config().backends(&[0]))?;
    assert!(!twinpath.log().contains("the backend"));
    let mut lasting = Vec::new();
    for service in SERVICES {
        lasting.push(Memcached::connect(&rig.client, service)?);
    }
    for finished in [false, true] {
        if finished {
            rig.finish_checksums()?;
        }
        for placement in PLACEMENTS {
            twinpath.place(placement)?;
            let before = twinpath.status()?.engines.user.verdicts.via_linux;
            for (service, lasting) in SERVICES.iter().zip(&mut lasting) {
                Memcached::connect(&rig.client, service)?.set_and_get(10)?;
                lasting.set_and_get(large().min(900_000) / 2)?;
            }
            let in_user = twinpath.status()?.engines.user.verdicts.via_linux - before;
            match placement {
                "kernel" | "split" => assert_eq!(in_user, 0, "{placement}"),
                _ => assert!(in_user > 0, "{placement}"),
            }
        }
    }
    Ok(())
}

#[test]
fn memcached_on_the_host_serves_in_every_placement() -> Result<()> {
    memcached_serves(false)
}

#[test]
fn memcached_in_a_container_serves_in_every_placement() -> Result<()> {
    memcached_serves(true)
}

#[test]
fn nothing_is_lost_through_moves_and_reloads() -> Result<()> {
    require_root!();
    let rig = Rig::new(false)?;
    rig.finish_checksums()?;
    let _servers = Servers::start(rig.far())?;
    let twinpath = Instance::start(&rig.host, &config())?;
    rig.use_services()?;
    let steady = Steady::start(&rig.client, &SERVICES)?;
    for placement in PLACEMENTS.iter().rev() {
        twinpath.place(placement)?;
        steady.advance()?;
    }
    twinpath.reload(&config())?;
    steady.advance()?;
    steady.finish()
}

#[test]
fn port_unreachable_of_the_host_or_a_container_reaches_the_client() -> Result<()> {
    require_root!();
    for in_container in [false, true] {
        let rig = Rig::new(in_container)?;
        let twinpath = Instance::start(&rig.host, &config())?;
        for placement in ["kernel", "user"] {
            twinpath.place(placement)?;
            for service in SERVICES {
                let error = Udp::connect(&rig.client, service)?.error()?;
                assert_eq!(error, ErrorKind::ConnectionRefused);
            }
        }
        twinpath.wait_for_count("balancer.icmp_errors_translated", 4)?;
    }
    Ok(())
}

/// The firewall knows a reply only if the balancer has translated it first.
#[test]
fn outbound_steps_run_from_the_end_of_the_chain() -> Result<()> {
    require_root!();
    let rig = Rig::new(false)?;
    let _servers = Servers::start(rig.far())?;
    let mut config = config();
    let rules = [
        "allow established",
        "allow to port 80",
        "allow icmp",
        "drop",
    ];
    config.rules = rules.map(String::from).into();
    let twinpath = Instance::start(&rig.host, &config)?;
    let udp = Udp::connect(&rig.client, SERVICES[0])?;
    (0..5).try_for_each(|_| udp.echo(100).map(drop))?;
    let details = twinpath.status()?.details;
    let hits = &details.functions.each::<FirewallStatus>()?["firewall"].hits;
    let of = |number| hits.iter().find(|hit| hit.of.number == number);
    assert_eq!(
        [1, 2].map(|n| of(n).map(|hit| hit.packets)),
        [Some(4), Some(1)]
    );
    assert_eq!(
        details
            .functions
            .get::<ConnectionsStatus>()?
            .map(|it| it.sessions),
        Some(1)
    );
    Ok(())
}

/// One `send` makes one packet at TC, and Linux cuts it into datagrams afterwards.
#[test]
fn segmented_datagrams_are_translated() -> Result<()> {
    require_root!();
    let rig = Rig::new(false)?;
    rig.finish_checksums()?;
    let _twinpath = Instance::start(&rig.host, &config().backends(&[0]))?;
    for (service, [backend, _]) in SERVICES.into_iter().zip(BACKENDS) {
        let server = rig.host.run(|| UdpSocket::bind(backend))?;
        server.set_read_timeout(Some(scaled(PATIENCE)))?;
        setsockopt(&server, sockopt::UdpGsoSegment, &1000)?;
        let client = Udp::connect(&rig.client, service)?;
        client.send(b"?")?;
        let answer: Vec<u8> = (0..5000).map(|at| (at % 251) as u8).collect();
        match server.send_to(&answer, server.recv_from(&mut [0])?.1) {
            Err(error) if error.raw_os_error() == Some(Errno::EIO as i32) => {
                skip!("this kernel segments UDP only with checksum offload")
            }
            sent => sent?,
        };
        for expected in answer.chunks(1000) {
            let mut datagram = [0; 2000];
            let length = client.0.recv(&mut datagram)?;
            assert_eq!(&datagram[..length], expected);
        }
    }
    Ok(())
}

#[test]
fn replies_leave_through_a_vlan_device() -> Result<()> {
    require_root!();
    let net = Network::cabled(Veth::new(), Veth::new())?;
    let vlan = match net.in0.add_vlan("in0.7", 7) {
        Ok(vlan) => vlan,
        Err(error) => skip!("needs the 8021q module: {error:#}"),
    };
    add_addresses(&vlan, FRONT, 1)?;
    add_addresses(&net.client_link.add_vlan("eth0.7", 7)?, FRONT, 2)?;
    add_routes(&net.client, EVERYWHERE, FRONT, 1)?;
    add_addresses(&net.out0, BACK, 2)?;
    add_addresses(&net.out0, BACK, 3)?;
    let _servers = Servers::start(&net.host)?;
    let _twinpath = Instance::start(&net.host, &config())?;
    net.use_services()
}

#[test]
fn the_hook_is_used_once_a_backend_needs_it() -> Result<()> {
    require_root!();
    const HOOKED: &str = "in0: [balancer] on what Linux sends";
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
    assert!(!twinpath.log().contains(HOOKED));

    // The backends' addresses move to the host.
    let lo = net.host.link("lo")?;
    for (prefix, length) in BACK.into_iter().zip([32, 128]) {
        for number in [2, 3] {
            lo.add_address(&format!("{prefix}{number}/{length}"))?;
        }
    }
    let _servers = Servers::start(&net.host)?;
    twinpath.wait_for_log(HOOKED)?;
    net.use_services()
}

/// Before Linux 6.6 twinpath's own is a filter too, which outlives a kill.
#[test]
fn filters_of_others_run_and_none_of_ours_is_left() -> Result<()> {
    require_root!();
    require_program!("tc");
    let rig = Rig::new(false)?;
    let _servers = Servers::start(rig.far())?;
    let tc = |words: &str| run(&rig.host, &format!("tc {words}"));
    let mut twinpath = Instance::start(&rig.host, &config())?;
    twinpath.stop(Signal::SIGKILL)?;
    twinpath.restart(&rig.host)?;
    rig.use_services()?;
    twinpath.stop(Signal::SIGTERM)?;
    assert!(!tc("qdisc show dev in0")?.contains("clsact"));

    // A classic BPF filter that drops frames of 333 bytes of UDP and the server's number.
    let program = "4,128 0 0 0,21 0 1 376,6 0 0 2,6 0 0 4294967295";
    tc("qdisc add dev in0 clsact")?;
    let add = "filter add dev in0 egress prio 1 bpf da bytecode".split(' ');
    succeed(rig.host.command("tc").args(add).arg(program))?;
    let theirs = tc("filter show dev in0 egress")?;
    twinpath.restart(&rig.host)?;
    let udp = Udp::connect(&rig.client, SERVICES[0])?;
    udp.echo(100)?;
    // An echo of this one would be taken for that of the next.
    udp.send(&[0; 333])?;
    udp.echo(100)?;
    twinpath.stop(Signal::SIGTERM)?;
    assert_eq!(tc("filter show dev in0 egress")?, theirs);
    Ok(())
}
