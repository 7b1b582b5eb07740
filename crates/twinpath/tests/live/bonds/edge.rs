//! The files of `examples/hosting-edge`, as they are.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use socket2::{Domain, Socket, Type};
use twinpath_lab::{Namespace, Process, Veth, require_program, scaled};

use super::{bond, ip, supported, wait_for_ports};
use crate::fixture::*;

fn example(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/hosting-edge");
    folder.join(name)
}

/// The service's command, with `list` for its URL and `folder` for /etc/twinpath.
fn nightly(folder: &Path, list: &Path) -> Result<Vec<String>> {
    let unit = fs::read_to_string(example("twinpath-blocklist.service"))?;
    let line = unit.lines().find_map(|it| it.strip_prefix("ExecStart="));
    let word = |word: &str| match word.starts_with("https://") {
        true => format!("file://{}", list.display()),
        false => word.replace("/etc/twinpath", &folder.to_string_lossy()),
    };
    Ok(line.unwrap().split(' ').map(word).collect())
}

/// Answers each request with its own address, and fails its health check while it is `sick`.
fn serve(namespace: &Namespace, address: &'static str, sick: Arc<AtomicBool>) -> Result<()> {
    let listener = namespace.run(|| TcpListener::bind(address))?;
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map_while(Result::ok) {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let probe = head.first().is_some_and(|it| it.contains("/healthz"));
            let code = if probe && sick.load(Relaxed) {
                503
            } else {
                200
            };
            let _ = stream.write_all(format!("HTTP/1.0 {code} -\r\n\r\n{address}").as_bytes());
        }
    });
    Ok(())
}

fn socket_at(internet: &Namespace, from: &str) -> Result<Socket> {
    let from = SocketAddr::new(from.parse()?, 0);
    let socket = internet.run(|| Socket::new(Domain::for_address(from), Type::STREAM, None))?;
    socket.bind(&from.into())?;
    Ok(socket)
}

/// The backend that answers a request.
fn get(internet: &Namespace, from: &str, service: &str) -> Result<String> {
    let socket = socket_at(internet, from)?;
    socket.connect_timeout(&service.parse::<SocketAddr>()?.into(), scaled(PATIENCE))?;
    let (mut stream, mut answer) = (TcpStream::from(socket), String::new());
    stream.set_read_timeout(Some(scaled(PATIENCE)))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut answer)?;
    Ok(answer.lines().last().unwrap_or_default().into())
}

#[test]
fn systemd_accepts_the_units() -> Result<()> {
    let analyze = require_program!("systemd-analyze");
    let folder = tempfile::tempdir()?;
    let units = ["twinpath-blocklist.service", "twinpath-blocklist.timer"];
    for name in units {
        let unit = fs::read_to_string(example(name))?;
        let here = example("").canonicalize()?;
        let unit = unit.replace("/etc/twinpath", &here.to_string_lossy());
        fs::write(folder.path().join(name), unit)?;
    }
    let paths = units.map(|name| folder.path().join(name));
    let output = Command::new(analyze).arg("verify").args(paths).output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && !said.contains("twinpath-blocklist"),
        "{said}"
    );
    Ok(())
}

#[test]
fn the_hosting_edge_filters_balances_and_takes_a_new_list() -> Result<()> {
    let Some(()) = supported()? else {
        return Ok(());
    };
    require_program!("curl");
    let (host, switch) = (Namespace::new()?, Namespace::new()?);
    let (internet, servers) = (Namespace::new()?, Namespace::new()?);
    for name in ["eth0", "eth1"] {
        Veth::new().connect(&switch, name, &host, name)?;
    }
    let options = "mode 802.3ad lacp_rate fast xmit_hash_policy layer3+4";
    bond(&switch, options, &["eth0", "eth1"])?;
    // By its process twinpath finds the switch, and sees that it shows its tags.
    let _resident = Process::spawn(switch.command("sleep").arg("600"))?;
    for (side, id) in [(&internet, 100), (&servers, 200)] {
        Veth::new().connect(&switch, &format!("port{id}"), side, "eth0")?;
        let access_port = format!(
            "link add br{id} up type bridge\nlink set port{id} master br{id}\n\
             link add link bond0 name vlan{id} master br{id} up type vlan id {id}"
        );
        ip(&switch, &access_port)?;
    }
    let (router, web) = (internet.link("eth0")?, servers.link("eth0")?);
    add_addresses(&router, FRONT, 254)?;
    add_routes(&internet, EVERYWHERE, FRONT, 1)?;
    let [listed, newcomer, visitor] = ["198.18.0.7", "198.18.1.7", "198.18.2.7"];
    for address in [listed, newcomer, visitor] {
        router.add_address(&format!("{address}/32"))?;
    }
    add_addresses(&web, BACK, 2)?;
    add_addresses(&web, BACK, 3)?;
    add_routes(&servers, EVERYWHERE, BACK, 1)?;
    let sick = Arc::<AtomicBool>::default();
    serve(&servers, "198.51.100.3:8080", sick.clone())?;
    for address in [
        "198.51.100.2:8080",
        "198.51.100.2:8443",
        "198.51.100.3:8443",
        "[2001:db8:2::2]:8080",
        "[2001:db8:2::3]:8080",
    ] {
        serve(&servers, address, Arc::default())?;
    }

    succeed(&mut host.command(example("network.sh")))?;
    eventually("the servers can be reached", || {
        let reach = |to: &str| host.run(|| TcpStream::connect(to)).is_ok();
        Ok(reach("198.51.100.2:8443") && reach("[2001:db8:2::2]:8080"))
    })?;
    // Only the name and the folders for state are the test's own.
    let mut ours = Config::chain("auto", &[]);
    (ours.interfaces, ours.tables) = (Vec::new(), fs::read_to_string(example("twinpath.toml"))?);
    let file = ConfigFile::new(&ours)?;
    for name in ["blocklist.txt", "update-blocklist.sh"] {
        fs::copy(example(name), file.beside(name))?;
    }
    let twinpath = Instance::start_with(host.command(PROGRAM), file)?;
    wait_for_ports(&twinpath, "public", "eth0 eth1")?;
    let shown = succeed(&mut twinpath.command("status"))?;
    assert!(shown.contains("public runs on eth0, eth1"), "{shown}");

    let backends = |from, service| -> Result<BTreeSet<_>> {
        (0..20).map(|_| get(&internet, from, service)).collect()
    };
    let both = |from, service| eventually("both serve", || Ok(backends(from, service)?.len() == 2));
    both(visitor, SERVICES[0])?;
    both("2001:db8:1::254", SERVICES[1])?;
    assert_eq!(backends(visitor, "203.0.113.10:443")?.len(), 1);
    sick.store(true, Relaxed);
    let healthy = BTreeSet::from(["198.51.100.2:8080".to_owned()]);
    eventually("the sick one is left out", || {
        Ok(backends(visitor, SERVICES[0])? == healthy)
    })?;
    twinpath.carries("kernel", || backends(newcomer, SERVICES[0]).map(drop))?;

    let is_dropped = |from, to: &str, reason| {
        let (before, socket) = (twinpath.count(reason)?, socket_at(&internet, from)?);
        socket.set_nonblocking(true)?;
        let _ = socket.connect(&to.parse::<SocketAddr>()?.into());
        eventually("it is dropped", || Ok(twinpath.count(reason)? > before))
    };
    is_dropped(listed, SERVICES[0], "firewall.rule")?;
    is_dropped(visitor, "192.0.2.1:22", "firewall.default")?;

    let (folder, download) = (twinpath.file.beside(""), twinpath.file.beside("download"));
    let update = |text: &str| -> Result<Output> {
        fs::write(&download, text)?;
        let (words, programs) = (nightly(&folder, &download)?, Path::new(PROGRAM).parent());
        let path = format!("{}:/usr/bin:/bin", programs.unwrap().display());
        let mut command = host.command(&words[0]);
        command
            .args(&words[1..])
            .args(["--name", &twinpath.file.name]);
        Ok(command.env("PATH", path).output()?)
    };
    for (text, complaint) in [
        ("# nothing\n", "lists no address"),
        ("198.18.1.0/24\nallow\n", "no address or prefix"),
        ("198.18.1.0/24\n198.18.300.0/24\n", "198.18.300.0"),
    ] {
        assert_fails(&update(text)?, &[complaint]);
        let list = fs::read(folder.join("blocklist.txt"))?;
        assert_eq!(list, fs::read(example("blocklist.txt"))?);
    }
    let output = update("; tonight's\r\n198.18.1.0/24 ; SBL1\r\n2001:db8:bad::/48\r\n")?;
    assert!(output.status.success(), "{output:?}");
    is_dropped(newcomer, SERVICES[0], "firewall.rule")?;
    get(&internet, listed, SERVICES[0]).map(drop)
}
