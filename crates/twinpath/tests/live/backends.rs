//! Backends that fail their health checks, and that drain.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use socket2::Socket;
use twinpath_balancer::status::{BackendStatus, BalancerStatus};
use twinpath_lab::{Namespace, require_program, require_root};

use crate::fixture::*;

in_both_placements!(a_backend_that_fails_is_left_until_it_recovers);

/// Serves each connection in a thread, until it is dropped.
struct Listener(Socket);

impl Listener {
    fn start(
        namespace: &Namespace,
        address: &str,
        serve: impl Fn(TcpStream) -> Result<()> + Clone + Send + 'static,
    ) -> Result<Self> {
        let listener = namespace.run(|| TcpListener::bind(address))?;
        let socket = listener.try_clone()?.into();
        thread::spawn(move || {
            for stream in listener.incoming().map_while(Result::ok) {
                let serve = serve.clone();
                thread::spawn(move || serve(stream));
            }
        });
        Ok(Self(socket))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

fn request(stream: &TcpStream) -> Vec<String> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    lines.take_while(|line| !line.is_empty()).collect()
}

/// With `keys` in every service.
pub fn with_keys(mut config: Config, keys: &str) -> Config {
    config.tables = (config.tables).replace("backends =", &format!("{keys}\nbackends ="));
    config
}

fn backends(twinpath: &Instance) -> Result<Vec<BackendStatus>> {
    let balancers = twinpath
        .status()?
        .details
        .functions
        .each::<BalancerStatus>()?
        .into_values();
    Ok(balancers.flat_map(|balancer| balancer.backends).collect())
}

/// Waits until the backends 0 and 1 of every service have these healths.
fn wait_for(twinpath: &Instance, healths: [&str; 2]) -> Result<()> {
    eventually(&format!("the backends are {healths:?}"), || {
        let is_so = |it: &BackendStatus| {
            it.health.as_deref() == Some(healths[usize::from(it.address.port() - 8080)])
        };
        Ok(backends(twinpath)?.iter().all(is_so))
    })
}

/// The backends that new flows go to.
fn in_use(net: &Network) -> Result<Vec<u8>> {
    let mut used = BTreeSet::new();
    for service in SERVICES.repeat(10) {
        used.extend([net.tcp(service)?.backend()?, net.udp(service)?.echo(16)?]);
    }
    Ok(used.into_iter().collect())
}

fn flows_with(net: &Network, service: &str, backend: u8) -> Result<(Tcp, Udp)> {
    for _ in 0..200 {
        let (mut tcp, udp) = (net.tcp(service)?, net.udp(service)?);
        if tcp.backend()? == backend && udp.echo(16)? == backend {
            return Ok((tcp, udp));
        }
    }
    anyhow::bail!("no flow went to the backend {backend}")
}

fn a_backend_that_fails_is_left_until_it_recovers(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let statuses = Arc::new([200, 200].map(AtomicU16::new));
    let seen = Arc::new(Mutex::new(Vec::new()));
    let (answers, requests) = (statuses.clone(), seen.clone());
    let _server = Listener::start(&net.servers, "[::]:9000", move |mut stream| {
        *requests.lock().unwrap() = request(&stream);
        let is_second = stream.local_addr()?.ip().to_string().ends_with('3');
        let status = answers[usize::from(is_second)].load(Relaxed);
        Ok(write!(stream, "HTTP/1.1 {status} So\r\n\r\n")?)
    })?;
    let health = "health = { port = 9000, path = '/ready?a=1', host = 'www.example.com', \
                  interval_ms = 100, timeout_ms = 15000, fall = 2 }";
    let config = with_keys(Config::balancer(placement), health);
    let twinpath = Instance::start(&net.host, &config)?;
    wait_for(&twinpath, ["up", "up"])?;
    let head = seen.lock().unwrap().clone();
    assert_eq!(
        head[..2],
        ["GET /ready?a=1 HTTP/1.1", "Host: www.example.com"]
    );

    let (mut failing, mut sound) = (Vec::new(), Vec::new());
    for service in SERVICES {
        failing.push(flows_with(&net, service, 0)?);
        sound.push(flows_with(&net, service, 1)?);
    }
    fs::write(twinpath.file.beside("twinpath.toml"), "not read")?;
    statuses[0].store(503, Relaxed);
    wait_for(&twinpath, ["down", "up"])?;
    assert_eq!(in_use(&net)?, [1]);
    for (flows, backend) in [(&mut failing, 0), (&mut sound, 1)] {
        for (tcp, udp) in flows {
            assert_eq!((tcp.backend()?, udp.echo(16)?), (backend, 1));
        }
    }
    let shown = succeed(&mut twinpath.command("status"))?;
    assert!(shown.contains("down: HTTP status 503"), "{shown}");

    // Not even a change to the check makes it forget.
    let slower = health.replace("= 100,", "= 101,");
    twinpath.reload(&with_keys(Config::balancer(placement), &slower))?;
    assert_eq!(in_use(&net)?, [1]);

    statuses[1].store(500, Relaxed);
    wait_for(&twinpath, ["down", "down"])?;
    assert_eq!(in_use(&net)?, [0, 1]);
    twinpath.wait_for_log("tcp 203.0.113.10:80 has no backend that is up")?;

    // The answers reach Linux in the mixed placements too.
    twinpath.place(if placement == "user" {
        "split"
    } else {
        "hybrid"
    })?;
    statuses[0].store(204, Relaxed);
    wait_for(&twinpath, ["up", "down"])?;
    assert_eq!(in_use(&net)?, [0]);
    let log = twinpath.log();
    for change in ["is down: HTTP status 503", "is up"] {
        let line = format!("198.51.100.2:9000 {change}");
        assert_eq!(log.matches(&line).count(), 1, "{log}");
    }
    Ok(())
}

#[test]
fn no_answer_harms_the_checks_of_a_thousand_others() -> Result<()> {
    require_root!();
    require_program!("ip");
    let net = Network::new()?;
    run(&net.servers, "ip route add local 198.18.0.0/16 dev lo")?;
    net.host.add_route("198.18.0.0/16", "198.51.100.2")?;
    let _server = Listener::start(&net.servers, "0.0.0.0:9000", |mut stream| {
        let (start, filling) = match request(&stream).concat().split(' ').nth(1) {
            Some("/endless") => ("HTTP/1.1 200 OK\r\n\r\n", "x"),
            Some("/hints") => ("", "HTTP/1.1 103 Soon\r\n\r\n"),
            Some("/garbage") => ("", "\x1b[2J\n"),
            Some("/silent") => return Ok(stream.peek(&mut [0]).map(drop)?),
            _ => return Ok(()),
        };
        stream.write_all(start.as_bytes())?;
        loop {
            stream.write_all(filling.repeat(1000).as_bytes())?;
        }
    })?;
    let cases = [
        ("path = '/endless'", None),
        ("path = '/hints'", Some("no final status in 8192 bytes")),
        ("path = '/garbage'", Some("the answer is not HTTP")),
        (
            "path = '/mute'",
            Some("the connection closed before an answer"),
        ),
        ("type = 'tcp'", None),
    ];
    let cases = cases.map(|(keys, why)| (format!("{keys}, port = 9000, timeout_ms = 15000"), why));
    let others = [
        ("port = 9001, timeout_ms = 15000", "connection refused"),
        (
            "port = 9000, path = '/silent', timeout_ms = 500",
            "in 500 ms",
        ),
    ];
    let cases = [
        &cases[..],
        &others.map(|(keys, why)| (keys.into(), Some(why))),
    ]
    .concat();

    let mut config = Config::chain("kernel", &["balancer"]);
    let mut add = |port: usize, backends: &[String], keys: &str| {
        config.tables += &format!(
            "[[balancer.service]]\naddress = '203.0.113.10:{port}'\nbackends = {backends:?}\n\
             health = {{ {keys} }}\n"
        );
    };
    for (port, (keys, _)) in (1..).zip(&cases) {
        add(port, &["198.18.255.1".into()], keys);
    }
    let hosts = (0..1000).map(|n| format!("198.18.{}.{}", n / 250, 1 + n % 250));
    add(9000, &hosts.collect::<Vec<_>>(), "timeout_ms = 15000");
    let twinpath = Instance::start(&net.host, &config)?;
    eventually("all are checked", || {
        let is_known = |it: &BackendStatus| it.health.as_deref() != Some("unknown");
        Ok(backends(&twinpath)?.iter().all(is_known))
    })?;
    for backend in backends(&twinpath)? {
        let case = cases.get(usize::from(backend.service.port()) - 1);
        let why = case.and_then(|case| case.1);
        let health = if why.is_some() { "down" } else { "up" };
        assert_eq!(backend.health.as_deref(), Some(health), "{backend:?}");
        let reason = backend.last_failure.unwrap_or_default();
        assert!(reason.ends_with(why.unwrap_or_default()), "{reason}");
    }
    let threads = fs::read_dir(format!("/proc/{}/task", twinpath.status()?.pid))?;
    assert!(threads.count() < 20);
    Ok(())
}

#[test]
fn a_backend_that_joins_waits_for_its_first_probe() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let answer = |mut stream: TcpStream| {
        request(&stream);
        match stream.local_addr()?.ip().to_string().ends_with('2') {
            true => Ok(stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?),
            false => Ok(stream.peek(&mut [0]).map(drop)?),
        }
    };
    let _server = Listener::start(&net.servers, "[::]:9000", answer)?;
    let health = "health = { type = 'http', port = 9000, timeout_ms = 600_000 }";
    let config = |numbers| with_keys(Config::balancer("kernel").backends(numbers), health);
    let twinpath = Instance::start(&net.host, &config(&[0]))?;
    twinpath.reload(&config(&[0, 1]))?;
    wait_for(&twinpath, ["up", "unknown"])?;
    assert_eq!(in_use(&net)?, [0]);
    Ok(())
}

#[test]
fn a_backend_drains_by_command_and_by_the_file() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let mut config = Config::balancer("kernel");
    let idle = "[balancer]\ntcp_idle_seconds = 2\nudp_idle_seconds = 2\n";
    config.tables.insert_str(0, idle);
    let twinpath = Instance::start(&net.host, &config)?;
    let say = |words: &str| succeed(&mut twinpath.command(&format!("backend {words}")));
    say("drain 198.51.100.3")?;
    say("drain [2001:db8:2::3]:8081")?;
    let steady = Steady::start(&net.client, &SERVICES[..1])?;

    say("resume 198.51.100.3")?;
    say("resume 2001:db8:2::3")?;
    assert!(say("drain 198.51.100.2")?.contains("is draining"));
    say("drain 2001:db8:2::2")?;
    twinpath.reload(&config)?;
    assert_eq!(in_use(&net)?, [1]);
    let waited = twinpath
        .command("backend drain 198.51.100.2 --wait 0")
        .output()?;
    assert_fails(&waited, &["still draining"]);
    steady.advance()?;
    steady.finish()?;
    assert!(say("drain 198.51.100.2 --wait 60")?.contains("is drained"));
    assert!(succeed(&mut twinpath.command("status"))?.contains("drained"));
    let unknown = twinpath.command("backend drain 198.51.100.2:81").output()?;
    assert_fails(&unknown, &["no service has the backend 198.51.100.2:81"]);

    say("resume 198.51.100.2")?;
    say("resume 2001:db8:2::2")?;
    for [_, second] in BACKENDS {
        let drained = format!("{{ address = {second:?}, drain = true }}");
        config.tables = config.tables.replace(&format!("{second:?}"), &drained);
    }
    twinpath.reload(&config)?;
    assert_eq!(in_use(&net)?, [0]);
    Ok(())
}
