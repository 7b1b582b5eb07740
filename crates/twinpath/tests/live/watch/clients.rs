//! Clients that misbehave, at the metrics port and at the control socket.

use std::io;
use std::time::Duration;

use serde_json::Value;
use twinpath_lab::require_root;

use super::*;

/// More than the control socket and the scrapes have places for.
const CROWD: usize = 80;

#[test]
fn bad_requests_for_metrics_are_refused() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let _twinpath = Instance::start(&net.host, &with_metrics(Config::chain("kernel", &[])))?;
    let long = format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(100_000));
    let many = format!("GET /metrics HTTP/1.1\r\n{}\r\n", "a: b\r\n".repeat(101));
    let requests: [(&[u8], u16); 8] = [
        (b"\x16\x03\x01\x02\x00", 400),
        (b"{\"command\":\"status\"}\n", 400),
        (long.as_bytes(), 431),
        (many.as_bytes(), 431),
        (
            b"POST /metrics HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi",
            405,
        ),
        (b"GET /other HTTP/1.1\r\n\r\n", 404),
        (b"GET /healthz?verbose HTTP/1.1\n\n", 200),
        (b"HEAD /metrics HTTP/1.1\r\n\r\n", 200),
    ];
    for (request, due) in requests {
        let (status, body) = exchange(connect(&net.host, LISTEN)?, request)?;
        assert_eq!(status, due, "{body}");
        let is_bare = request.starts_with(b"HEAD") || [400, 431].contains(&due);
        assert_eq!(body.is_empty(), is_bare, "{body}");
    }
    Ok(())
}

/// Sends a request that never ends, a byte at a time, until there is a reply.
fn dribble(mut stream: impl Read + Write, start: &str) -> Result<String> {
    stream.write_all(start.as_bytes())?;
    let mut reply = Vec::new();
    eventually("a slow writer is refused", || {
        // The instance may have hung up.
        let _ = stream.write_all(b"a");
        let read = stream.read_to_end(&mut reply);
        Ok(!read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock))
    })?;
    Ok(String::from_utf8(reply)?)
}

#[test]
fn slow_writers_are_refused() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &with_metrics(Config::chain("kernel", &[])))?;
    let (http, control) = (connect(&net.host, LISTEN)?, control_socket(&twinpath)?);
    let pause = Some(Duration::from_millis(100));
    http.set_read_timeout(pause)?;
    control.set_read_timeout(pause)?;
    let http = std::thread::spawn(|| dribble(http, "GET /"));
    let reply = dribble(control, "{\"command\":\"")?;
    assert!(reply.contains("it was not whole after 5s"), "{reply}");
    assert_eq!(http.join().unwrap()?, "");
    Ok(())
}

#[test]
fn silent_clients_give_way_at_once_and_oldest_first() -> Result<()> {
    const PLACES: usize = 256;
    require_root!();
    let net = Network::new()?;
    let _twinpath = Instance::start(&net.host, &with_metrics(Config::chain("kernel", &[])))?;
    let crowd = (0..2 * PLACES).map(|_| TcpStream::connect(LISTEN));
    let crowd = net.host.run(|| crowd.collect::<io::Result<Vec<_>>>())?;
    assert_eq!(get(&net.host, "/healthz")?, (200, "ok\n".into()));
    // The probe has waited for no timeout, or these would have had theirs.
    let (oldest, newest) = crowd.split_at(PLACES + 1);
    let is_open = |stream: &TcpStream| {
        stream.set_nonblocking(true).unwrap();
        (stream.peek(&mut [0])).is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock)
    };
    assert!(newest.iter().all(is_open));
    eventually("the oldest are closed", || Ok(!oldest.iter().any(is_open)))
}

#[test]
fn a_crowd_that_neither_asks_nor_reads_blocks_nobody() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    // Replies must be larger than a socket's buffers.
    net.host.set_sysctl("net.ipv4.tcp_wmem", "4096 4096 4096")?;
    let backends: Vec<_> = (1..=1000)
        .map(|port| format!("198.51.100.2:{port}"))
        .collect();
    let backends: Vec<_> = backends.iter().map(String::as_str).collect();
    let config = Config {
        tables: service(SERVICES[0], &backends) + &service("203.0.113.11:80", &backends),
        ..Config::chain("kernel", &["balancer"])
    };
    let twinpath = Instance::start(&net.host, &with_metrics(config))?;
    for (http, control) in [
        ("", ""),
        (
            "GET /metrics HTTP/1.1\r\n\r\n",
            "{\"command\":\"status\"}\n",
        ),
    ] {
        let mut crowd = Vec::new();
        for _ in 0..CROWD {
            let mut streams = (connect(&net.host, LISTEN)?, control_socket(&twinpath)?);
            // It may have been turned away already.
            let _ = streams.0.write_all(http.as_bytes());
            let _ = streams.1.write_all(control.as_bytes());
            crowd.push(streams);
        }
        // From then on it is the turn of each of them, and so any can be made to give way.
        if !http.is_empty() {
            for (http, control) in &mut crowd {
                let _ = (http.read(&mut [0]), control.read(&mut [0]));
            }
        }
        assert_eq!(get(&net.host, "/healthz")?.0, 200);
        assert_eq!(twinpath.status()?.placed.active, "kernel");
        if http.is_empty() {
            continue;
        }
        // Some of them were cut off for the others.
        let replies = crowd.iter_mut().map(|(_, control)| {
            let mut reply = b"{".to_vec();
            let _ = control.read_to_end(&mut reply);
            serde_json::from_slice::<Value>(&reply).is_ok_and(|it| it["reply"] == "status")
        });
        assert!(replies.filter(|whole| *whole).count() <= 64);
    }
    Ok(())
}
