//! Starting, failing to start, idling and stopping.

use std::fs::{self, File};
use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use twinpath_lab::{Process, Signal, Veth, require_program, require_root};

use crate::fixture::*;

in_both_placements!(
    a_signal_leaves_the_host_as_it_was,
    it_starts_again_after_a_kill,
    idling_costs_next_to_nothing,
    interfaces_may_go_down_and_away,
);

/// The host's interfaces with their programs, and the settings that an instance might change.
fn host_state(net: &Network) -> Result<String> {
    let mut state = run(&net.host, "ip -oneline link show")?;
    for link in ["all", "in0", "out0"] {
        for name in ["accept_local", "rp_filter"] {
            let key = format!("net.ipv4.conf.{link}.{name}");
            state += &format!("{key} = {}\n", net.host.sysctl(&key)?);
        }
    }
    Ok(state + &net.host.sysctl(RESERVED_PORTS)?)
}

fn files_of(name: &str) -> Result<usize> {
    let files = fs::read_dir("/run/twinpath")?.flatten();
    Ok(files
        .filter(|file| file.file_name().to_string_lossy().starts_with(name))
        .count())
}

fn a_signal_leaves_the_host_as_it_was(placement: &'static str) -> Result<()> {
    require_program!("ip");
    let net = Network::new()?;
    net.host.set_sysctl("net.ipv4.conf.out0.rp_filter", "1")?;
    let before = host_state(&net)?;
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let config = Config::balancer(placement).changing_the_host();
        let mut twinpath = Instance::start(&net.host, &config)?;
        let during = host_state(&net)?;
        assert!(
            during.contains("xdp") && during.ends_with(NAT_PORTS),
            "{during}"
        );
        assert!(
            during.contains("out0.rp_filter = 1") && !during.contains("accept_local = 1"),
            "{during}"
        );
        assert_eq!(during.contains("twinpath0"), placement == "user");
        assert!(twinpath.log().contains("ip_local_reserved_ports"));
        assert!(files_of(&twinpath.file.name)? > 0);

        assert!(twinpath.stop(signal)?.success());
        assert_eq!(host_state(&net)?, before);
        assert_eq!(files_of(&twinpath.file.name)?, 0);
        net.warm()?;
    }
    Ok(())
}

fn it_starts_again_after_a_kill(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let mut twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    net.warm()?;
    let flow = net.udp(SERVICES[0])?;
    let backend = flow.echo(16)?;
    twinpath.stop(Signal::SIGKILL)?;
    assert_fails(&twinpath.command("status").output()?, &["no instance"]);
    twinpath.restart(&net.host)?;
    twinpath.carries(placement, || net.use_services())?;
    // Its session has gone, but Maglev makes the same choice.
    assert_eq!(flow.echo(16)?, backend);
    Ok(())
}

/// Checks that it uses under a tenth of a CPU. A thread that spins gets more on any machine.
fn assert_rests(twinpath: &Instance) -> Result<()> {
    let used = || {
        let stat = fs::read_to_string(format!("/proc/{}/stat", twinpath.process.id()))?;
        // User and system time, in hundredths of a second.
        let ticks = stat.split(' ').skip(13).take(2).map(str::parse::<u64>);
        anyhow::Ok(Duration::from_millis(10 * ticks.sum::<Result<u64, _>>()?))
    };
    // Linux may tell of a link's state a second late, and the routes are then loaded again.
    eventually("the instance rests", || {
        let (start, before) = (Instant::now(), used()?);
        thread::sleep(Duration::from_millis(1200));
        Ok(used()? - before < start.elapsed() / 10)
    })
}

fn idling_costs_next_to_nothing(placement: &'static str) -> Result<()> {
    let net = Network::cabled(Veth::new().queues(4), Veth::new().queues(4))?.addressed()?;
    let twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    net.use_services()?;
    assert_rests(&twinpath)
}

fn interfaces_may_go_down_and_away(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let mut config = Config::balancer(placement);
    let mut twinpath = Instance::start(&net.host, &config)?;
    net.use_services()?;
    let flow = net.udp(SERVICES[0])?;

    net.out0.set_down()?;
    flow.send(b"into the void")?;
    assert_rests(&twinpath)?;
    net.out0.set_up()?;
    twinpath.wait_for_fast("the link back", || flow.answers())?;

    net.out0.clone().delete()?;
    flow.send(b"into the void")?;
    twinpath.wait_for_log("out0 has gone")?;
    assert_rests(&twinpath)?;
    assert_eq!(twinpath.status()?.interfaces[1].xdp, "gone");
    // The interface that is left can still be governed.
    config.rules.push("198.18.0.0/16".into());
    twinpath.reload(&config)?;
    for placement in ["user", "kernel"] {
        twinpath.place(placement)?;
        let error = net.udp("192.0.2.1:81")?.error()?;
        assert_eq!(error, std::io::ErrorKind::ConnectionRefused);
    }
    assert!(twinpath.stop(Signal::SIGTERM)?.success());
    assert!(!twinpath.log().contains("ERROR"));
    Ok(())
}

/// Checks that `config` is refused in these words, and leaves nothing behind.
fn assert_refused(net: &Network, config: &Config, said: &[&str]) -> Result<()> {
    let (before, file) = (host_state(net)?, ConfigFile::new(config)?);
    assert_fails(&file.refused_by(net.host.command(PROGRAM))?, said);
    assert_eq!(host_state(net)?, before);
    assert_eq!(files_of(&file.name)?, 0);
    Ok(())
}

#[test]
fn each_obstacle_is_named_with_its_cure() -> Result<()> {
    require_root!();
    require_program!("ip");
    let net = Network::new()?;
    let good = Config::balancer("user");

    let mut config = good.clone();
    config.interfaces[1].0 = "lo";
    assert_refused(&net, &config, &["lo is not an Ethernet interface", "help:"])?;

    let mut config = good.clone();
    config.dataplane = "cpus = [1023]".into();
    assert_refused(&net, &config, &["CPU 1023", "help: choose from"])?;

    // With no interface that takes its program, there is nothing to run.
    let mut alone = good.clone();
    alone.interfaces.remove(0);
    for link in [&net.out0, &net.server_link] {
        link.set_mtu(60_000)?;
    }
    assert_refused(&net, &alone, &["MTU", "help:", "ip link set dev out0 mtu"])?;
    for link in [&net.out0, &net.server_link] {
        link.set_mtu(1500)?;
    }

    net.out0.accept_xdp_tx()?;
    let cure = "ip link set dev out0 xdp off";
    assert_refused(&net, &alone, &["already has an XDP program", cure])?;
    run(&net.host, cure)?;

    let twinpath = Instance::start(&net.host, &good)?;
    assert_refused(
        &net,
        &good,
        &["in0 already has", "another twinpath instance"],
    )?;
    let namesake = twinpath.file.refused_by(net.host.command(PROGRAM))?;
    let process = format!("already running, as process {}", twinpath.process.id());
    assert_fails(&namesake, &[&process, "help: `twinpath reload"]);
    net.warm()?;
    twinpath.carries("user", || net.use_services())
}

#[test]
fn a_host_that_does_not_forward_stays_closed_unless_that_is_ignored() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    net.warm()?;
    net.host.set_sysctl("net.ipv4.ip_forward", "0")?;
    let twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
    let log = twinpath.log();
    assert!(log.contains("sysctl -w net.ipv4.ip_forward=1") && !log.contains("net/ipv6"));
    assert!(!net.udp(SERVICES[0])?.answers()?);
    twinpath.wait_for_count("egress.slow_host_filter", 1)?;
    twinpath.carries("kernel", || net.udp(SERVICES[1])?.echo(16).map(drop))?;

    let mut ignoring = Config::balancer("kernel");
    ignoring.dataplane += "host_filters = 'ignore'";
    twinpath.reload(&ignoring)?;
    net.out0.flush_neighbours()?;
    twinpath.catch_up()?;
    net.use_services()?;
    assert_eq!(net.host.sysctl("net.ipv4.ip_forward")?, "0");
    twinpath.wait_for_fast("the services", || net.use_services().map(|()| true))
}

#[test]
fn a_log_that_nobody_reads_holds_nothing_up_and_is_not_lost() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let file = ConfigFile::new(&Config::balancer("kernel"))?;
    let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
    let size = fcntl(&writer, FcntlArg::F_GETPIPE_SZ)?;
    File::from(writer.try_clone()?).write_all(&vec![b'\n'; size as usize])?;
    let mut run = net.host.command(PROGRAM);
    run.args(["run", "-c"]).arg(file.beside("twinpath.toml"));
    let process = Process::spawn(run.stderr(writer))?;
    drop(run);
    let mut twinpath = Instance { process, file };
    eventually("it runs", || Ok(twinpath.status().is_ok()))?;
    twinpath.reload(&Config::balancer("kernel").backends(&[1]))?;
    assert_eq!(net.udp(SERVICES[0])?.echo(16)?, 1);

    let reading = thread::spawn(|| io::read_to_string(File::from(reader)));
    assert!(twinpath.stop(Signal::SIGTERM)?.success());
    let log = reading.join().unwrap()?;
    assert!(
        log.contains("reloaded") && log.ends_with("stopped\n"),
        "{log}"
    );
    Ok(())
}
