//! Watching an instance: its metrics port, its control socket, and `top`.

mod clients;
mod golden;
mod metrics;
mod pressure;
mod prometheus;
mod protocol;
mod top;

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use twinpath_lab::{Namespace, Veth, scaled};

use crate::fixture::*;

/// In the instance's namespace.
const LISTEN: &str = "127.0.0.1:9464";
/// Linux takes it for an interface's name.
const ODD: &str = r#"a"}\n,é{"#;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

pub fn with_metrics(mut config: Config) -> Config {
    config.tables += &format!("[metrics]\nlisten = '{LISTEN}'\n");
    config
}

/// An instance with one of everything. Of the backends of its TCP service, one is down.
fn start_everything(net: &Network) -> Result<Instance> {
    let (_, odd) = Veth::new().connect(&net.client, "eth1", &net.host, ODD)?;
    odd.wait_for_carrier()?;
    let chain = |names: &[&str]| format!("chain = {names:?}");
    let config = with_metrics(Config {
        interfaces: vec![
            ("in0", chain(&["firewall", "limiter", "balancer"])),
            ("out0", chain(&["balancer", "firewall"])),
            (ODD, chain(&["upf", "nat"])),
        ],
        rules: vec![
            format!("drop udp from any to any port {BLOCKED_PORT}"),
            "allow established".into(),
            "drop tcp from any to any port 25".into(),
        ],
        tables: "[function.limiter]\npath = 'limiter.tpf'\n\
                 [[balancer.service]]\naddress = '203.0.113.10:80'\nprotocol = 'tcp'\n\
                 backends = ['198.51.100.2:8080', '198.51.100.3:1']\n\
                 health = { type = 'tcp', interval_ms = 500, timeout_ms = 500 }\n\
                 [nat]\ninside = '198.18.0.0/16'\naddresses = '203.0.113.1'\noutside_interfaces = []\n\
                 [upf]\nn3 = '192.0.2.1'\nn4 = '127.0.0.1'\nue_pools = ['198.18.0.0/16']\n\
                 max_sessions = 100\n\
                 [[upf.session]]\nue = '198.18.0.1'\nteid = 1\npeer = '192.0.2.2'\npeer_teid = 2\n"
            .into(),
        ..Config::chain("user", &[])
    });
    let file = ConfigFile::new(&config)?;
    let mut build = Command::new(PROGRAM);
    build.arg("build");
    build.arg(in_repository("examples/rate-limiter/limiter.c"));
    succeed(build.arg("-o").arg(file.beside("limiter.tpf")))?;
    Instance::start_with(net.host.command(PROGRAM), file)
}

fn connect(host: &Namespace, address: &str) -> Result<TcpStream> {
    let stream = host.run(|| TcpStream::connect(address))?;
    stream.set_read_timeout(Some(scaled(PATIENCE)))?;
    Ok(stream)
}

fn control_socket(twinpath: &Instance) -> Result<UnixStream> {
    let stream = UnixStream::connect(format!("/run/twinpath/{}.sock", twinpath.file.name))?;
    stream.set_read_timeout(Some(scaled(PATIENCE)))?;
    Ok(stream)
}

/// The status and the body of the reply to `request`.
fn exchange(mut stream: TcpStream, request: &[u8]) -> Result<(u16, String)> {
    stream.write_all(request)?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    let (head, body) = reply.split_once("\r\n\r\n").context("no HTTP")?;
    Ok((head[9..12].parse()?, body.into()))
}

fn get_from(host: &Namespace, address: &str, path: &str) -> Result<(u16, String)> {
    let request = format!("GET {path} HTTP/1.0\r\n\r\n");
    exchange(connect(host, address)?, request.as_bytes())
}

pub fn get(host: &Namespace, path: &str) -> Result<(u16, String)> {
    get_from(host, LISTEN, path)
}

/// Each value, by its series as the page spells it, less `twinpath_`.
fn scrape(host: &Namespace) -> Result<BTreeMap<String, f64>> {
    let (status, page) = get(host, "/metrics")?;
    ensure!(status == 200, "{page}");
    let lines = page.lines().filter_map(|it| it.strip_prefix("twinpath_"));
    let samples = lines.map(|line| {
        let (series, value) = line.rsplit_once(' ').context("no value")?;
        Ok((series.into(), value.parse()?))
    });
    samples.collect()
}

fn wait_for_series(host: &Namespace, series: &str, value: f64) -> Result<()> {
    let mut last = BTreeMap::new();
    eventually(&format!("{series} is {value}"), || {
        last = scrape(host)?;
        Ok(last.get(series) == Some(&value))
    })
    .with_context(|| format!("{last:#?}"))
}

fn read(path: &str) -> Result<String> {
    Ok(fs::read_to_string(in_repository(path))?)
}
