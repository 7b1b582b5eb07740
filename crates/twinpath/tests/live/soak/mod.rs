//! Traffic, churn, reloads and moves under a SYN flood, and then the books. `make soak` runs it for
//! ten minutes.

mod ledger;
mod load;
mod memory;
mod mixed;
mod subscribers;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use twinpath_balancer::status::BalancerStatus;
use twinpath_lab::{Veth, require_root};
use twinpath_upf::status::UpfStatus;

use self::ledger::Ledger;
use self::load::Load;
use self::memory::Memory;
use crate::fixture::*;

/// As the fixture configures it.
const MAX_SESSIONS: u64 = 10_000;
/// A round visits each, and reloads twice.
const PLACEMENTS: [&str; 6] = ["user", "hybrid", "split", "user", "auto", "kernel"];
const LEAST_ROUNDS: usize = 4;
const BETWEEN_CHANGES: Duration = Duration::from_millis(200);

/// The two that take turns differ in their rules, and in where new flows go.
fn config(bpffs: &Bpffs, second: bool) -> Config {
    let chain = ["upf", "firewall", "balancer"];
    let mut config = Config::chain("kernel", &chain).backends(&[0, 1]);
    config.dataplane = "sockets = \"open\"".into();
    config.rules = vec![format!("drop udp from any to any port {BLOCKED_PORT}")];
    if second {
        let listed = (0..2000).map(|at| format!("10.{}.{}.0/24", at / 256, at % 256));
        config.rules.extend(listed);
        for [backend, _] in BACKENDS {
            let heavier = format!("{{ address = {backend:?}, weight = 3 }}");
            config.tables = config.tables.replace(&format!("{backend:?}"), &heavier);
        }
    }
    config.tables += subscribers::CONFIG;
    bpffs.pinning(config, "detach")
}

fn duration() -> Result<Duration> {
    let text = std::env::var("TWINPATH_SOAK_SECONDS").unwrap_or("12".into());
    let seconds = text
        .parse()
        .with_context(|| format!("{text:?} is no number of seconds"))?;
    Ok(Duration::from_secs(seconds))
}

fn say(what: &str, text: String) {
    println!("soak: {what:<12} {text}");
}

/// Gives the memory after each round, which ends as the last did.
fn keep_changing(
    twinpath: &Instance,
    bpffs: &Bpffs,
    load: &Load,
    duration: Duration,
) -> Result<Vec<Memory>> {
    let (start, mut memory) = (Instant::now(), Vec::new());
    while start.elapsed() < duration
        || memory.len() < LEAST_ROUNDS
        || load.syns() < 10 * MAX_SESSIONS
    {
        for (step, placement) in PLACEMENTS.into_iter().enumerate() {
            // Which placements meet a reload changes from round to round.
            if step % 3 == memory.len() % 3 {
                twinpath.reload(&config(bpffs, step < 3))?;
            }
            twinpath.place(placement)?;
            thread::sleep(BETWEEN_CHANGES);
        }
        memory.push(Memory::of(twinpath.process.id())?);
        if load.has_failed() {
            break;
        }
    }
    Ok(memory)
}

#[test]
fn everything_at_once() -> Result<()> {
    require_root!();
    let (duration, bpffs) = (duration()?, Bpffs::new()?);
    let net = Network::cabled(Veth::new().queues(2), Veth::new().queues(2))?.addressed()?;
    // The answers to the flood go back to the client, which ignores them.
    add_routes(&net.host, EVERYWHERE, FRONT, 2)?;
    net.servers.set_sysctl("net.ipv4.tcp_syncookies", "1")?;
    // glibc's heaps for threads take longer to fill than the warm-up lasts, and look like a leak.
    let mut program = net.host.command(PROGRAM);
    program.env("MALLOC_ARENA_MAX", "1");
    let twinpath = Instance::start_with(program, ConfigFile::new(&config(&bpffs, false))?)?;
    twinpath.check_nics(&net.host)?;
    net.warm()?;
    let mut ledger = Ledger::open(&net, &twinpath)?;

    let (start, load) = (Instant::now(), Load::start(&net)?);
    let memory = keep_changing(&twinpath, &bpffs, &load, duration)?;
    let balancer = twinpath
        .status()?
        .details
        .functions
        .each::<BalancerStatus>()?
        .remove("balancer");
    let balancer = balancer.context("there is no balancer")?;
    let (syns, done) = (load.syns(), load.finish()?);
    let (seconds, rounds) = (start.elapsed().as_secs(), memory.len());
    let (reloads, moves) = (2 * rounds, PLACEMENTS.len() * rounds);
    say(
        "ran",
        format!("{seconds} s, with {reloads} reloads and {moves} changes of placement"),
    );
    let (full, evicted) = (balancer.sessions, balancer.evicted);
    say(
        "flood",
        format!(
            "{syns} SYNs at a table of {MAX_SESSIONS}, which held {full} and evicted {evicted}"
        ),
    );
    for (what, text) in done {
        say(what, text);
    }
    ensure!(evicted > MAX_SESSIONS, "the flood did not fill the table");
    let verdicts = [
        Memory::judge(&memory),
        ledger.close(&twinpath),
        ledger::count_frames(&twinpath),
    ];
    verdicts.into_iter().collect::<Result<()>>()?;

    let status = twinpath.status()?;
    let engines = [status.engines.kernel, status.engines.user];
    ensure!(
        engines
            .iter()
            .all(|it| it.verdicts.forwarded > MAX_SESSIONS),
        "an engine was idle"
    );
    let upf = status
        .details
        .functions
        .get::<UpfStatus>()?
        .context("there is no UPF")?;
    ensure!(upf.sessions == 0, "{} PFCP sessions are left", upf.sessions);
    ensure!(!twinpath.log().contains("ERROR"), "the log has errors");
    say("passed", String::new());
    Ok(())
}
