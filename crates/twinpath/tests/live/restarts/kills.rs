//! Kills and upgrades under traffic.

use std::fs;
use std::thread;
use std::time::{Duration, Instant};

use twinpath_lab::{Nics, Process, Signal, require_root};

use super::subscribers::{Core, with_upf};
use super::traffic::{Churn, Stream};
use super::*;

const PLACEMENTS: [&str; 5] = ["kernel", "user", "hybrid", "split", "auto"];
/// In datagrams of a [`Stream`], and so in milliseconds.
const LONGEST_GAP: usize = 100;

in_both_placements!(an_upgrade_loses_no_packet);

/// Sleeps for a random part of `whole`, a little more than all of it at most. The programs are
/// swapped near the end of a start or a reload, so that is hit more often.
fn sleep_within(whole: Duration) {
    thread::sleep(whole.mul_f64(fastrand::f64().sqrt() * 1.1));
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    work().map(|()| start.elapsed())
}

fn start_capture(twinpath: &Instance) -> Result<Process> {
    let capture = Process::spawn(&mut twinpath.command("capture -w /dev/null"))?;
    twinpath.wait_for_log("a capture has begun")?;
    Ok(capture)
}

fn kills(rounds: usize) -> Result<()> {
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    // The connections of one round would go to the other backend in the next.
    let config = |round: usize| {
        let config = favouring(PLACEMENTS[round % 5], round % 2);
        bpffs.pinning(with_upf(config, 1000), "detach")
    };
    let mut twinpath = Instance::start(&net.host, &config(0))?;
    net.warm()?;
    let (mut stream, mut churn) = (Stream::start(&net)?, Churn::start(&net));
    let (mut core, mut uplink) = Core::start(&net)?;
    let mut reload = timed(|| twinpath.reload(&config(0)).map(drop))?;
    let mut start = reload;
    for round in 1..=rounds {
        churn.advance(2)?;
        // Four moments and five placements, so that each meets each.
        let _capture = match round % 4 {
            0 => {
                sleep_within(Duration::from_millis(50));
                None
            }
            1 => {
                twinpath.file.write(&config(round))?;
                twinpath.process.signal(Signal::SIGHUP)?;
                sleep_within(reload);
                None
            }
            2 => {
                let capture = start_capture(&twinpath)?;
                sleep_within(reload * 2);
                Some(capture)
            }
            _ => {
                reload = timed(|| twinpath.reload(&config(round)).map(drop))?;
                None
            }
        };
        twinpath.stop(Signal::SIGKILL)?;
        twinpath.file.write(&config(round))?;
        if round % 2 == 1 {
            twinpath.process = twinpath.file.launch(net.host.command(PROGRAM), &[])?;
            sleep_within(start);
            twinpath.stop(Signal::SIGKILL)?;
        }
        // With no process, for longer than a gap may be.
        stream.advance(LONGEST_GAP as u64 + 20)?;
        churn.advance(2)?;
        start = timed(|| twinpath.restart(&net.host))?;
        assert!(adopted(&twinpath)?, "round {round}");
        core.advance(2)?;
    }
    stream.advance(10)?;
    let (loss, connections) = (stream.finish()?, churn.finish()?);
    println!("{connections} connections; {loss:?}");
    assert!(loss.in_a_row < LONGEST_GAP, "{loss:?}");
    uplink.advance(10)?;
    let loss = uplink.finish()?;
    println!("{} PFCP sessions; {loss:?}", core.finish(&twinpath, &loss)?);
    assert!(loss.in_a_row < LONGEST_GAP, "{loss:?}");

    // Nothing of the killed processes is left.
    let folder = bpffs.folder(&twinpath.file.name);
    let count = |name| fs::read_dir(folder.join(name)).map(Iterator::count);
    assert_eq!(
        [count("runs")?, count("arrays")?, count("jumps")?],
        [1, 22, 2]
    );
    // Those at TC are links only from Linux 6.6.
    assert!([2, 6].contains(&count("links")?));
    assert!(twinpath.stop(Signal::SIGTERM)?.success());
    assert!(bpffs.is_empty()? && attached(&net)?.is_empty());
    Ok(())
}

#[test]
fn fifty_kills_break_no_connection() -> Result<()> {
    require_root!();
    kills(50)
}

fn an_upgrade_loses_no_packet(placement: &'static str) -> Result<()> {
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let config = |backend, on_stop| {
        bpffs.pinning(favouring(placement, backend).changing_the_host(), on_stop)
    };
    let mut twinpath = Instance::start(&net.host, &config(0, "detach"))?;
    assert!(!adopted(&twinpath)?);
    net.warm()?;
    let (steady, mut stream) = (Steady::start(&net.client, &SERVICES)?, Stream::start(&net)?);
    // Once for a stop that is told to keep, and once for a reloaded `on_stop`.
    for signal in [Signal::SIGUSR2, Signal::SIGTERM] {
        if signal == Signal::SIGTERM {
            twinpath.reload(&config(1, "keep"))?;
        }
        steady.advance()?;
        assert!(twinpath.stop(signal)?.success());
        steady.advance()?;
        assert_eq!(net.host.sysctl(RESERVED_PORTS)?, NAT_PORTS);
        twinpath.file.write(&config(1, "detach"))?;
        twinpath.restart(&net.host)?;
        assert!(adopted(&twinpath)?);
        twinpath.carries(placement, || steady.advance())?;
        assert_eq!(net.tcp(SERVICES[0])?.backend()?, 1);
    }
    stream.advance(10)?;
    assert_eq!(stream.finish()?.lost, 0);
    steady.finish()
}

#[test]
#[ignore = "a measurement: run `make bench-restarts`"]
fn what_a_restart_costs() -> Result<()> {
    require_root!();
    const ROUNDS: usize = 5;
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let mut config = bpffs.pinning(favouring("user", 0), "keep");
    config.rules.clear();
    (config.interfaces.iter_mut()).for_each(|(_, rest)| *rest = "chain = ['balancer']".into());
    let mut twinpath = Instance::start(&net.host, &config)?;
    let sockets = twinpath.status()?.interfaces[0].sockets.clone();
    let around = |event: &mut dyn FnMut() -> Result<()>| {
        // A reset of the NIC may have cost the host its neighbours.
        eventually("the link is back", || net.udp(SERVICES[0])?.answers())?;
        let mut stream = Stream::start(&net)?;
        stream.advance(50)?;
        event()?;
        // The kernel frees a closed socket's queue in its own time.
        stream.advance(if Nics::of_guest().is_some() {
            1000
        } else {
            200
        })?;
        stream.finish().map(|loss| [loss.lost, loss.in_a_row])
    };
    println!("\nsockets in {sockets} mode; datagrams lost, and most in a row, in each round");
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let (mut stops, mut starts) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            stops.push(around(&mut || twinpath.stop(signal).map(drop))?);
            starts.push(around(&mut || twinpath.restart(&net.host))?);
        }
        println!("  {signal}: {stops:?}\n  the next start: {starts:?}");
    }
    Ok(())
}
