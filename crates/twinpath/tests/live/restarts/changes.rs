//! What an adoption keeps, also when the configuration or the host has changed meanwhile.

use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};

use twinpath_firewall::status::ConnectionsStatus;
use twinpath_lab::{Signal, Veth, require_root};

use super::*;

const SERVER: &str = BACKENDS[0][0];

/// Kills it, and starts it again with `config`. `between` runs with no process, and again after.
fn across(
    net: &Network,
    twinpath: &mut Instance,
    config: &Config,
    mut between: impl FnMut() -> Result<()>,
) -> Result<()> {
    twinpath.stop(Signal::SIGKILL)?;
    between()?;
    twinpath.file.write(config)?;
    twinpath.restart(&net.host)?;
    assert!(adopted(twinpath)?);
    between()
}

fn with_max_sessions(twinpath: &Instance, config: &Config, count: u32) -> Result<()> {
    twinpath.file.write(config)?;
    let path = twinpath.file.beside("twinpath.toml");
    let text = fs::read_to_string(&path)?.replace("= 10_000", &format!("= {count}"));
    Ok(fs::write(path, text)?)
}

#[test]
fn nat_and_the_firewall_keep_their_sessions_in_tables_of_any_size() -> Result<()> {
    require_root!();
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let mut config = Config::chain("user", &["firewall", "nat"]);
    config.interfaces[1].1 = "chain = ['nat', 'wan']".into();
    config.tables = "[nat]\ninside = '192.0.2.0/24'\naddresses = '203.0.113.1'\n\
                     ports = '20000-29999'\nmax_ports_per_host = 100\n\
                     [function.wan]\ntype = 'firewall'\ndefault = 'drop'\n\
                     rules = ['allow established']\n"
        .into();
    let config = bpffs.pinning(config, "detach");
    let mut twinpath = Instance::start(&net.host, &config)?;
    let mut connections = vec![net.tcp(SERVER)?];
    // Only a flow that both functions know lets a datagram in.
    let server = net
        .servers
        .run(|| std::net::UdpSocket::bind("198.51.100.2:0"))?;
    let inside = net.udp(&server.local_addr()?.to_string())?;
    inside.send(b"out")?;
    let (_, outside) = server.recv_from(&mut [0; 8])?;
    let mut traffic = || {
        server.send_to(b"in", outside)?;
        inside.0.recv(&mut [0; 8]).context("nothing came in")?;
        connections.push(net.tcp(SERVER)?);
        (connections.iter_mut()).try_for_each(|tcp| tcp.exchange(5000, 5000).map(drop))
    };
    across(&net, &mut twinpath, &config, &mut traffic)?;

    for max_sessions in [50_000, 500] {
        twinpath.stop(Signal::SIGKILL)?;
        traffic()?;
        with_max_sessions(&twinpath, &config, max_sessions)?;
        twinpath.restart(&net.host)?;
        traffic()?;
        let table = twinpath
            .status()?
            .details
            .functions
            .get::<ConnectionsStatus>()?
            .context("no table")?;
        assert_eq!(table.max_sessions, max_sessions as usize);
        assert!(!twinpath.log().contains("no room"));
    }
    Ok(())
}

/// A session without them would ignore the reset.
#[test]
fn sequence_numbers_are_kept() -> Result<()> {
    require_root!();
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let mut config = Config::chain("kernel", &["firewall"]);
    config.tables = "[firewall]\nrules = ['allow established']\n".into();
    let config = bpffs.pinning(config, "detach");
    let mut twinpath = Instance::start(&net.host, &config)?;
    let listener = net.servers.run(|| TcpListener::bind("198.51.100.2:0"))?;
    let address = listener.local_addr()?;
    let client = net.client.run(|| TcpStream::connect(address))?;
    let (mut server, _) = listener.accept()?;
    server.write_all(b"unread")?;
    client.peek(&mut [0])?;
    across(&net, &mut twinpath, &config, || Ok(()))?;
    drop(client);
    eventually("the session is closed", || {
        let listed = succeed(&mut twinpath.command("sessions --state closed --json"))?;
        Ok(listed.contains(&address.to_string()))
    })
}

/// Its replies are translated at TC egress, by a link or before Linux 6.6 by a filter.
#[test]
fn a_local_backend_is_served_until_detach() -> Result<()> {
    require_root!();
    const LOCAL: [&str; 2] = ["192.0.2.1:8080", "192.0.2.1:8081"];
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let _servers = Servers::on(&net.host, (0..).zip(LOCAL))?;
    let config = |backend| {
        let mut config = Config::chain("kernel", &["balancer"]);
        config.interfaces.truncate(1);
        config.tables = service(SERVICES[0], &[backend]);
        bpffs.pinning(config, "keep")
    };
    let mut twinpath = Instance::start(&net.host, &config(LOCAL[0]))?;
    let mut tcp = net.tcp(SERVICES[0])?;
    let mut traffic = || tcp.exchange(5000, 5000).map(|it| assert_eq!(it, 0));
    traffic()?;
    across(&net, &mut twinpath, &config(LOCAL[1]), &mut traffic)?;
    assert!(twinpath.stop(Signal::SIGTERM)?.success());
    traffic()?;
    assert_eq!(net.tcp(SERVICES[0])?.backend()?, 1);

    // From outside the namespace, which is found by a process in it.
    let _resident = twinpath_lab::Process::spawn(net.host.command("sleep").arg("600"))?;
    succeed(&mut twinpath.command("detach"))?;
    assert!(bpffs.is_empty()? && attached(&net)?.is_empty());
    assert!(!run(&net.host, "tc qdisc show dev in0")?.contains("clsact"));
    Ok(())
}

#[test]
fn interfaces_may_be_added_removed_or_replaced_meanwhile() -> Result<()> {
    require_root!();
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let cable = |name| Veth::new().connect(&net.servers, name, &net.host, name);
    let (side0, side1) = (cable("side0")?.1, cable("side1")?.1);
    // This one runs generic XDP.
    run(&net.host, "ip link add name side2 up type bridge")?;
    let config = |backend, sides: &[&'static str]| {
        let mut config = bpffs.pinning(favouring("user", backend), "detach");
        // Before the others, which so get other numbers.
        (config.interfaces).splice(..0, sides.iter().map(|&name| (name, String::new())));
        config
    };
    let mut twinpath = Instance::start(&net.host, &config(0, &[]))?;
    net.warm()?;
    let mut tcp = net.tcp(SERVICES[1])?;
    let mut traffic = || tcp.exchange(5000, 5000).map(|it| assert_eq!(it, 0));
    across(
        &net,
        &mut twinpath,
        &config(1, &["side0", "side1", "side2"]),
        &mut traffic,
    )?;
    assert_eq!(attached(&net)?, ["in0", "out0", "side0", "side1", "side2"]);

    // One is made anew, and one leaves the namespace with its program.
    twinpath.stop(Signal::SIGKILL)?;
    side0.delete()?;
    cable("side0")?;
    let elsewhere = twinpath_lab::Namespace::new()?;
    let resident = twinpath_lab::Process::spawn(elsewhere.command("sleep").arg("600"))?;
    run(
        &net.host,
        &format!("ip link set dev {} netns {}", side1.name(), resident.id()),
    )?;
    assert!(run(&elsewhere, "ip link show")?.contains(" xdp"));
    twinpath.file.write(&config(1, &["side0", "side2"]))?;
    twinpath.restart(&net.host)?;
    assert_eq!(attached(&net)?, ["in0", "out0", "side2", "side0"]);
    assert_eq!(twinpath.status()?.interfaces[1].xdp, "generic");
    assert!(!run(&elsewhere, "ip link show")?.contains(" xdp"));

    across(&net, &mut twinpath, &config(1, &[]), &mut traffic)?;
    assert_eq!(attached(&net)?, ["in0", "out0"]);
    let links = bpffs.folder(&twinpath.file.name).join("links");
    // Two XDP links, and unless they are clsact filters, one at the TC egress of each interface.
    let all = run(&net.host, "ip -oneline link show")?;
    let is_hooked = |line: &&str| !line.contains("LOOPBACK") && !line.contains(": twinpath");
    let (count, hooked) = (fs::read_dir(links)?.count(), all.lines().filter(is_hooked));
    assert!([2, 2 + hooked.count()].contains(&count), "{count}: {all}");
    let jumps = bpffs.folder(&twinpath.file.name).join("jumps");
    assert_eq!(fs::read_dir(jumps)?.count(), 2);
    Ok(())
}

/// Some drivers reset the NIC whenever its program is swapped.
#[test]
fn the_driver_keeps_one_program_through_every_change() -> Result<()> {
    require_root!();
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let config = |backend| bpffs.pinning(favouring("kernel", backend), "detach");
    let mut twinpath = Instance::start(&net.host, &config(0))?;
    let program = || -> Result<u64> {
        let link: serde_json::Value = run(&net.host, "ip -json link show in0")?.parse()?;
        link[0]["xdp"]["prog"]["id"].as_u64().context("no program")
    };
    let first = program()?;
    let serves = |backend| {
        assert_eq!(
            (net.udp(SERVICES[0])?.echo(16)?, program()?),
            (backend, first)
        );
        anyhow::Ok(())
    };
    twinpath.reload(&config(1))?;
    serves(1)?;
    twinpath.file.write(&config(0))?;
    for command in ["reload --confirm 60", "confirm"] {
        succeed(&mut twinpath.command(command))?;
        serves(0)?;
    }
    twinpath.place("user")?;
    serves(0)?;
    across(&net, &mut twinpath, &config(1), || Ok(()))?;
    serves(1)
}

#[test]
fn a_drained_backend_stays_drained() -> Result<()> {
    require_root!();
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let config = bpffs.pinning(Config::balancer("kernel"), "detach");
    let mut twinpath = Instance::start(&net.host, &config)?;
    succeed(&mut twinpath.command("backend drain 198.51.100.2"))?;
    across(&net, &mut twinpath, &config, || {
        (0..20).try_for_each(|_| net.udp(SERVICES[0])?.echo(16).map(|it| assert_eq!(it, 1)))
    })
}

#[test]
fn a_start_that_fails_leaves_the_old_forwarding() -> Result<()> {
    require_root!();
    twinpath_lab::require_program!("setpriv");
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let config = |backend| bpffs.pinning(favouring("user", backend).changing_the_host(), "detach");
    let mut twinpath = Instance::start(&net.host, &config(0))?;
    net.warm()?;
    let mut tcp = net.tcp(SERVICES[0])?;
    twinpath.stop(Signal::SIGKILL)?;

    let (mut invalid, mut absent) = (config(1), config(1));
    invalid.rules.push("nonsense".into());
    absent.interfaces[0].0 = "in9";
    // This one fails last of all, with its programs loaded, when it opens its sockets.
    let mut unprivileged = net.host.command("setpriv");
    unprivileged.args(["--bounding-set=-net_raw", "--inh-caps=-net_raw", PROGRAM]);
    for (config, program, said) in [
        (invalid, net.host.command(PROGRAM), &["nonsense"][..]),
        (
            absent,
            net.host.command(PROGRAM),
            &["in9", "still forward on 2"],
        ),
        (
            config(1),
            unprivileged,
            &["CAP_NET_RAW", "still forward on 2"],
        ),
    ] {
        twinpath.file.write(&config)?;
        assert_fails(&twinpath.file.refused_by(program)?, said);
        tcp.exchange(5000, 5000)?;
        assert_eq!(net.tcp(SERVICES[0])?.backend()?, 0);
        assert_eq!(net.host.sysctl(RESERVED_PORTS)?, NAT_PORTS);
        let runs = bpffs.folder(&twinpath.file.name).join("runs");
        assert_eq!(fs::read_dir(runs)?.count(), 1);
    }
    twinpath.restart(&net.host)?;
    assert_eq!((tcp.backend()?, net.tcp(SERVICES[0])?.backend()?), (0, 1));
    Ok(())
}

#[test]
fn another_state_dir_draws_a_warning_until_a_start_succeeds() -> Result<()> {
    require_root!();
    const WARNING: &str = "`state_dir` has changed";
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let mut config = bpffs.pinning(Config::chain("kernel", &["firewall"]), "detach");
    let mut twinpath = Instance::start(&net.host, &config)?;
    twinpath.stop(Signal::SIGKILL)?;
    config.dataplane += "state_dir = 'elsewhere'";

    // This one fails after it has opened the pins.
    let (side, _) = Veth::new().connect(&net.host, "side0", &net.servers, "side0")?;
    side.accept_xdp_tx()?;
    let mut blocked = config.clone();
    blocked.interfaces.push(("side0", String::new()));
    twinpath.file.write(&blocked)?;
    let refusal = twinpath.file.refused_by(net.host.command(PROGRAM))?;
    assert_fails(&refusal, &[WARNING, "side0 already has"]);

    twinpath.file.write(&config)?;
    twinpath.restart(&net.host)?;
    let (log, old) = (twinpath.log(), twinpath.file.beside("state"));
    assert!(log.contains(WARNING) && log.contains(&*old.to_string_lossy()));
    across(&net, &mut twinpath, &config, || Ok(()))?;
    assert!(!twinpath.log().contains(WARNING));
    Ok(())
}
