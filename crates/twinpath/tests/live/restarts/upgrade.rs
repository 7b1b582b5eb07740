//! An upgrade from the last release, under traffic. `make test-upgrade` brings that release.

use std::fs;
use std::net::UdpSocket;
use std::path::PathBuf;
use std::process::Command;

use anyhow::ensure;
use serde_json::Value;
use twinpath_lab::{Signal, require_program, require_root, skip};

use super::subscribers::{Core, with_upf};
use super::*;

const LIMITER: &str = include_str!("../../../../../examples/rate-limiter/limiter.c");

/// The last release's program.
struct Old(PathBuf);

impl Old {
    fn start(&self, net: &Network, file: ConfigFile) -> Result<Instance> {
        let process = file.launch(net.host.command(&self.0), &[])?;
        let twinpath = Instance { process, file };
        // Only its own commands understand its status.
        eventually("the old release runs", || {
            Ok(self.order(&twinpath, "status").is_ok())
        })?;
        Ok(twinpath)
    }

    fn order(&self, twinpath: &Instance, words: &str) -> Result<String> {
        succeed(Command::new(&self.0).args(twinpath.command(words).get_args()))
    }
}

fn from_old(test: fn(&Old, &'static str) -> Result<()>, placement: &'static str) -> Result<()> {
    require_root!();
    let program = std::env::var_os("TWINPATH_OLD_PROGRAM").filter(|it| !it.is_empty());
    let Some(program) = program else {
        skip!("needs the last release's commit in the git history, or TWINPATH_OLD_PROGRAM");
    };
    test(&Old(program.into()), placement)
}

macro_rules! upgrades {
    ($($name:ident),+) => {$(
        mod $name {
            #[test]
            #[ignore = "it needs a build of the last release: `make test-upgrade`"]
            fn kernel() -> anyhow::Result<()> {
                super::from_old(super::$name, "kernel")
            }

            #[test]
            #[ignore = "it needs a build of the last release: `make test-upgrade`"]
            fn user() -> anyhow::Result<()> {
                super::from_old(super::$name, "user")
            }
        }
    )+};
}

upgrades!(balancer_rules_plugin_and_upf, nat_and_tracked_connections);

/// A flow to the service from another address of the client's.
fn flow_from(net: &Network, address: &str) -> Result<Udp> {
    net.client_link.add_address(&format!("{address}/24"))?;
    let socket = net.client.run(|| UdpSocket::bind((address, 0)))?;
    socket.connect(SERVICES[0])?;
    socket.set_read_timeout(Some(PATIENCE))?;
    Ok(Udp(socket))
}

fn balancer_rules_plugin_and_upf(old: &Old, placement: &'static str) -> Result<()> {
    require_program!("clang");
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let mut config = Config::balancer(placement).backends(&[0]);
    config.interfaces[0].1 = "chain = ['firewall', 'limiter', 'balancer']\n".into();
    config.tables += &Stream::service();
    config.tables += "[function.limiter]\npath = 'limiter.tpf'\nrate = 1000000\nburst = 1000000\n";
    let file = ConfigFile::new(&bpffs.pinning(with_upf(config, 1000), "detach"))?;
    let source = file.beside("limiter.c");
    fs::write(&source, LIMITER)?;
    succeed(Command::new(&old.0).arg("build").arg(&source))?;
    let mut twinpath = old.start(&net, file)?;
    net.warm()?;

    let (steady, mut stream) = (Steady::start(&net.client, &SERVICES)?, Stream::start(&net)?);
    let (mut core, mut uplink) = Core::start(&net)?;
    // From here on, only their sessions keep the steady flows with the first backend.
    for (service, [first, second]) in SERVICES.into_iter().zip(BACKENDS) {
        old.order(
            &twinpath,
            &format!("backend add {second} --service {service}"),
        )?;
        old.order(&twinpath, &format!("backend drain {first}"))?;
    }
    let (banned, in_debt) = (flow_from(&net, "192.0.2.7")?, flow_from(&net, "192.0.2.8")?);
    assert_eq!((banned.echo(16)?, in_debt.echo(16)?), (1, 1));
    old.order(&twinpath, "rule add 192.0.2.7")?;
    let set =
        "table set limiter.sources 192.0.2.8 paid_ns=0x7fffffffffffffff --expires never --json";
    let entry: Value = serde_json::from_str(&old.order(&twinpath, set)?)?;
    let all_holds = || {
        steady.advance()?;
        for service in SERVICES.repeat(4) {
            ensure!(
                net.tcp(service)?.backend()? == 1,
                "the backends have changed"
            );
        }
        ensure!(!banned.answers()?, "the added rule is lost");
        ensure!(!in_debt.answers()?, "the plugin's entry is lost");
        Ok(())
    };
    all_holds()?;
    core.advance(20)?;

    assert!(twinpath.stop(Signal::SIGUSR2)?.success());
    all_holds()?;
    let refusal = twinpath.file.refused_by(net.host.command(PROGRAM))?;
    let advice = format!("`twinpath build {} -o ", source.display());
    assert_fails(&refusal, &["built by another release", &advice]);
    all_holds()?;

    succeed(Command::new(PROGRAM).arg("build").arg(&source))?;
    twinpath.restart(&net.host)?;
    assert!(adopted(&twinpath)?);
    assert_eq!(twinpath.status()?.placed.active, placement);
    all_holds()?;
    twinpath.wait_for_count("firewall.rule", 1)?;
    twinpath.wait_for_count("limiter.too_fast", 1)?;
    let kept = succeed(&mut twinpath.command("table get limiter.sources 192.0.2.8 --json"))?;
    assert_eq!(serde_json::from_str::<Value>(&kept)?, entry);

    core.advance(20)?;
    stream.advance(10)?;
    uplink.advance(10)?;
    let loss = uplink.finish()?;
    assert_eq!((stream.finish()?.lost, loss.lost), (0, 0));
    core.finish(&twinpath, &loss)?;
    steady.finish()
}

fn nat_and_tracked_connections(old: &Old, placement: &'static str) -> Result<()> {
    const SERVER: &str = BACKENDS[0][0];
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let mut config = Config::chain(placement, &["firewall", "nat"]);
    config.interfaces[1].1 = "chain = ['nat', 'wan']".into();
    config.tables = "[nat]\ninside = '192.0.2.0/24'\naddresses = '203.0.113.1'\n\
                     [function.wan]\ntype = 'firewall'\ndefault = 'drop'\n\
                     rules = ['allow established']\n"
        .into();
    net.warm()?;
    let mut twinpath = old.start(&net, ConfigFile::new(&bpffs.pinning(config, "detach"))?)?;
    let (steady, mut idle) = (Steady::start(&net.client, &[SERVER])?, net.tcp(SERVER)?);
    idle.exchange(5000, 5000)?;
    // The inside sends once. So only what both functions have kept lets a datagram in.
    let server = net.servers.run(|| UdpSocket::bind("198.51.100.2:0"))?;
    server.set_read_timeout(Some(PATIENCE))?;
    let inside = net.udp(&server.local_addr()?.to_string())?;
    inside.send(b"out")?;
    let (_, mapped) = server.recv_from(&mut [0; 8])?;
    assert_eq!(mapped.ip().to_string(), "203.0.113.1");
    let all_holds = || {
        server.send_to(b"in", mapped)?;
        inside.0.recv(&mut [0; 8]).context("nothing came in")?;
        net.tcp(SERVER)?.exchange(5000, 5000)?;
        steady.advance()
    };
    all_holds()?;

    assert!(twinpath.stop(Signal::SIGUSR2)?.success());
    all_holds()?;
    twinpath.restart(&net.host)?;
    assert!(adopted(&twinpath)?);
    twinpath.carries(placement, all_holds)?;
    idle.exchange(5000, 5000)?;
    steady.finish()?;

    // Nothing is left of either release.
    assert!(twinpath.stop(Signal::SIGTERM)?.success());
    assert!(bpffs.is_empty()? && attached(&net)?.is_empty());
    Ok(())
}
