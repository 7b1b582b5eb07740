//! Two instances behind ECMP, and what becomes of connections when one leaves or joins.

mod cluster;

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, ensure};
use socket2::{Domain, SockAddr, Socket, Type};
use twinpath_lab::{Namespace, Signal, scaled};

use self::cluster::{Cluster, HOSTS, NODES};
use crate::fixture::*;

in_both_placements!(
    direct_return_survives_a_node_that_leaves_and_joins,
    source_translation_resets_only_the_connections_that_move,
    destination_translation_fails_over_when_the_client_speaks_first,
    a_shared_service_survives_any_move_of_either_direction,
    the_stateful_firewall_resumes_when_the_allowed_side_speaks,
    nat_resets_only_the_connections_that_move,
);

const SERVICE: &str = SERVICES[0];

/// Starts both nodes, each with the configuration for its number.
fn start(net: &Cluster, config: impl Fn(usize) -> Config) -> Result<[Instance; 2]> {
    let [first, second] = [0, 1].map(|n| Instance::start(&net.nodes[n], &config(n)));
    Ok([first?, second?])
}

fn balancer(placement: &'static str, keys: &str) -> Config {
    Config {
        tables: format!(
            "[[balancer.service]]\naddress = {SERVICE:?}\nbackends = {HOSTS:?}\n{keys}"
        ),
        ..Config::chain(placement, &["balancer"])
    }
}

fn serve(net: &Cluster) -> Result<Vec<Servers>> {
    let backends = (0..).zip(&net.backends);
    (backends.map(|(number, host)| Servers::on(host, [(number, "0.0.0.0:80")]))).collect()
}

struct Connection {
    tcp: Tcp,
    node: usize,
    backend: u8,
}

impl Connection {
    fn goes_on(&mut self) -> Result<()> {
        let backend = self.tcp.exchange(5000, 5000)?;
        ensure!(backend == self.backend, "it has another backend");
        Ok(())
    }

    fn is_reset(&mut self) -> Result<()> {
        let error = self.tcp.backend().err().context("it has survived")?;
        let kind = error.downcast_ref().map(io::Error::kind);
        ensure!(kind == Some(ErrorKind::ConnectionReset), "{error:#}");
        Ok(())
    }
}

/// Connects until `enough` says so. `opened` is the counter that tells a connection's node.
fn connect(
    net: &Cluster,
    nodes: &[Instance; 2],
    (address, opened): (&str, &str),
    enough: impl Fn(&[Connection]) -> bool,
) -> Result<Vec<Connection>> {
    let mut all = Vec::new();
    while !enough(&all) {
        ensure!(all.len() < 200, "the connections are not spread");
        let before = nodes[1].count(opened)?;
        let mut tcp = Tcp::connect(&net.client, address)?;
        let backend = tcp.backend()?;
        let node = usize::from(nodes[1].count(opened)? > before);
        all.push(Connection { tcp, node, backend });
    }
    Ok(all)
}

const BALANCED: (&str, &str) = (SERVICE, "balancer.sessions_opened");

/// With so many, nodes that chose backends differently would be found out.
fn four_of_each_pair(all: &[Connection]) -> bool {
    let count = |pair| all.iter().filter(|c| (c.node, c.backend) == pair).count();
    let pairs = [(0, 0), (0, 1), (1, 0), (1, 1)];
    pairs.into_iter().all(|pair| count(pair) >= 4)
}

/// Has `host` take IPv4 in IPv4. Where Linux lacks the module, a thread takes the header off.
fn unwrap_at(host: &Namespace, address: &str) -> Result<()> {
    host.set_sysctl("net.ipv4.conf.all.rp_filter", "0")?;
    host.set_sysctl("net.ipv4.conf.default.rp_filter", "0")?;
    host.link("lo")?.add_address("203.0.113.10/32")?;
    if run(
        host,
        &format!("ip link add dsr up type ipip local {address}"),
    )
    .is_ok()
    {
        return Ok(());
    }
    let raw = |protocol: i32| {
        host.run(|| {
            Socket::new(
                Domain::IPV4,
                Type::from(nix::libc::SOCK_RAW),
                Some(protocol.into()),
            )
        })
    };
    let (mut outer, inner) = (raw(nix::libc::IPPROTO_IPIP)?, raw(nix::libc::IPPROTO_RAW)?);
    outer.set_read_timeout(Some(scaled(PATIENCE)))?;
    outer.set_recv_buffer_size(1 << 20)?;
    let service = SockAddr::from(SERVICE.parse::<SocketAddr>()?);
    thread::spawn(move || {
        let mut packet = [0; 1500];
        while let Ok(length) = outer.read(&mut packet) {
            let _ = inner.send_to(&packet[20..length], &service);
        }
    });
    Ok(())
}

/// Keeps connections busy, so that routes change in the middle of their streams.
struct Busy {
    rounds: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<Result<()>>,
}

impl Busy {
    fn with(mut all: Vec<Connection>) -> Self {
        let (rounds, stop) = (Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
        let (done, stopped) = (rounds.clone(), stop.clone());
        let thread = thread::spawn(move || {
            // It also ends if the test has failed, and dropped its end.
            while !stopped.load(Relaxed) && Arc::strong_count(&stopped) > 1 {
                all.iter_mut().try_for_each(Connection::goes_on)?;
                done.fetch_add(1, Relaxed);
                thread::sleep(Duration::from_millis(1));
            }
            Ok(())
        });
        Self {
            rounds,
            stop,
            thread,
        }
    }

    fn advance(&self) -> Result<()> {
        let mark = self.rounds.load(Relaxed) + 2;
        eventually("each connection has been used", || {
            Ok(self.rounds.load(Relaxed) >= mark || self.thread.is_finished())
        })
    }

    fn finish(self) -> Result<()> {
        self.stop.store(true, Relaxed);
        self.thread.join().expect("the traffic panicked")
    }
}

fn direct_return_survives_a_node_that_leaves_and_joins(placement: &'static str) -> Result<()> {
    let net = Cluster::new()?;
    (net.backends.iter().zip(HOSTS)).try_for_each(|(host, address)| unwrap_at(host, address))?;
    let _servers = serve(&net)?;
    let config = balancer(placement, "mode = 'dsr'\nsource = '198.19.9.9'");
    let mut nodes = start(&net, |_| config.clone())?;
    let mut all = connect(&net, &nodes, BALANCED, four_of_each_pair)?;
    nodes[0].carries(placement, || {
        all.iter_mut().try_for_each(Connection::goes_on)
    })?;
    let total = all.len() as u64;
    let moving = all.iter().filter(|it| it.node == 0).count() as u64;
    let busy = Busy::with(all);

    net.send_requests_through(&[1])?;
    nodes[0].stop(Signal::SIGTERM)?;
    busy.advance()?;
    let taken_over = nodes[1].count(BALANCED.1)?;

    nodes[0].restart(&net.nodes[0])?;
    net.send_requests_through(&[0, 1])?;
    busy.advance()?;
    busy.finish()?;
    assert_eq!((taken_over, nodes[0].count(BALANCED.1)?), (total, moving));
    Ok(())
}

/// For functions that give a connection an address of its node. Node 0 leaves, and joins again.
fn only_what_moves_is_reset(net: &Cluster, nodes: &[Instance; 2], to: (&str, &str)) -> Result<()> {
    let on_both =
        |all: &[Connection]| [0, 1].map(|n| all.iter().any(|it| it.node == n)) == [true; 2];
    let all = connect(net, nodes, to, on_both)?;
    net.send_requests_through(&[1])?;
    for mut connection in all {
        match connection.node {
            0 => connection.is_reset()?,
            _ => connection.goes_on()?,
        }
    }

    let all = connect(net, nodes, to, |all| all.len() == 24)?;
    net.send_requests_through(&[0, 1])?;
    let mut moved = 0;
    for mut connection in all {
        let before = nodes[0].count(to.1)?;
        let outcome = connection.is_reset();
        match nodes[0].count(to.1)? > before {
            true => moved += outcome.map(|()| 1)?,
            false => connection.goes_on()?,
        }
    }
    ensure!((1..24).contains(&moved), "{moved} of 24 have moved");
    Ok(())
}

fn source_translation_resets_only_the_connections_that_move(placement: &'static str) -> Result<()> {
    let net = Cluster::new()?;
    let _servers = serve(&net)?;
    let keys = |node: usize| format!("mode = 'snat'\nsource = {:?}", NODES[node]);
    let nodes = start(&net, |node| balancer(placement, &keys(node)))?;
    only_what_moves_is_reset(&net, &nodes, BALANCED)
}

fn nat_resets_only_the_connections_that_move(placement: &'static str) -> Result<()> {
    let net = Cluster::new()?;
    let _servers = serve(&net)?;
    let nodes = start(&net, |node| Config {
        tables: format!(
            "[nat]\ninside = '192.0.2.0/24'\naddresses = {:?}",
            NODES[node]
        ),
        ..Config::chain(placement, &["nat"])
    })?;
    only_what_moves_is_reset(&net, &nodes, ("198.51.100.2:80", "nat.sessions_opened"))
}

/// Both ends of a connection to `address`, which leads to `port` of backend 0.
fn both_ends(net: &Cluster, address: &str, port: u16) -> Result<[TcpStream; 2]> {
    let listener = net.backends[0].run(|| TcpListener::bind((HOSTS[0], port)))?;
    let (to, timeout) = (address.parse()?, scaled(PATIENCE));
    let client = net
        .client
        .run(|| TcpStream::connect_timeout(&to, timeout))?;
    let ends = [client, listener.accept()?.0];
    (ends.iter()).try_for_each(|end| end.set_read_timeout(Some(timeout)))?;
    Ok(ends)
}

/// The server speaks first after a move: `node` drops that, until the client has spoken.
fn waits_for_the_client(node: &Instance, [mut client, mut server]: [TcpStream; 2]) -> Result<()> {
    let dropped = || anyhow::Ok(node.status()?.details.drops.values().sum::<u64>());
    let before = dropped()?;
    server.write_all(b"s")?;
    eventually("the reply is dropped", || Ok(dropped()? > before))?;
    client.write_all(b"c")?;
    for (mut end, due) in [(server, b"c"), (client, b"s")] {
        let mut got = [0];
        end.read_exact(&mut got)?;
        assert_eq!(&got, due);
    }
    Ok(())
}

fn destination_translation_fails_over_when_the_client_speaks_first(
    placement: &'static str,
) -> Result<()> {
    let net = Cluster::new()?;
    let _servers = serve(&net)?;
    let mut config = balancer(placement, "");
    config.tables += &service("203.0.113.10:81", &[HOSTS[0]]);
    let nodes = start(&net, |_| config.clone())?;
    net.use_only(0)?;
    let mut all = connect(&net, &nodes, BALANCED, |all| all.len() == 16)?;
    let [_client, mut server] = both_ends(&net, "203.0.113.10:81", 81)?;

    net.use_only(1)?;
    all.iter_mut().try_for_each(Connection::goes_on)?;
    assert_eq!(nodes[1].count(BALANCED.1)?, 16);
    // The client sees the backend's own address, and answers with a reset.
    server.write_all(b"s")?;
    let outcome = server.read(&mut [0]).map_err(|error| error.kind());
    assert_eq!(outcome, Err(ErrorKind::ConnectionReset));

    net.use_only(0)?;
    nodes[0].carries(placement, || {
        all.iter_mut().try_for_each(Connection::goes_on)
    })
}

fn a_shared_service_survives_any_move_of_either_direction(placement: &'static str) -> Result<()> {
    let net = Cluster::new()?;
    let _servers = serve(&net)?;
    let mut config = balancer(placement, "shared = true\n");
    config.tables += "[[balancer.service]]\naddress = '203.0.113.10:81'\nshared = true\n\
                      backends = ['198.51.100.2:8081']";
    let mut nodes = start(&net, |node| {
        let mut config = config.clone();
        // There the replies pass Linux, and are translated as they leave.
        config.interfaces.truncate(2 - node);
        config
    })?;
    net.use_only(0)?;
    let [mut client, mut server] = both_ends(&net, "203.0.113.10:81", 8081)?;
    net.use_only(1)?;
    server.write_all(b"s")?;
    client.read_exact(&mut [0])?;
    // As a health check does.
    for node in &net.nodes {
        Tcp::connect(node, "198.51.100.2:80")?.backend()?;
    }

    net.send_requests_through(&[0, 1])?;
    net.send_replies_through(&[0, 1])?;
    let busy = Busy::with(connect(&net, &nodes, BALANCED, four_of_each_pair)?);
    net.use_only(1)?;
    nodes[0].stop(Signal::SIGTERM)?;
    busy.advance()?;
    nodes[0].restart(&net.nodes[0])?;
    net.send_replies_through(&[0])?;
    busy.advance()?;
    nodes[0].carries(placement, || busy.advance())?;
    assert_eq!(nodes[0].count(BALANCED.1)?, 0);
    assert!(nodes[0].count("balancer.replies_without_session")? > 0);
    net.use_only(0)?;
    busy.advance()?;
    busy.finish()
}

fn the_stateful_firewall_resumes_when_the_allowed_side_speaks(
    placement: &'static str,
) -> Result<()> {
    let net = Cluster::new()?;
    let _servers = serve(&net)?;
    let mut config = Config::chain(placement, &["firewall", "router"]);
    config.interfaces[1].1 = "chain = ['wan', 'router']".into();
    config.tables =
        "[function.wan]\ntype = 'firewall'\ndefault = 'drop'\nrules = ['allow established']".into();
    let nodes = start(&net, |_| config.clone())?;
    net.use_only(0)?;
    let mut asking = Tcp::connect(&net.client, "198.51.100.2:80")?;
    let listening = both_ends(&net, "198.51.100.2:81", 81)?;

    net.use_only(1)?;
    asking.exchange(5000, 5000)?;
    waits_for_the_client(&nodes[1], listening)?;
    nodes[1].carries(placement, || asking.exchange(5000, 5000).map(drop))
}
