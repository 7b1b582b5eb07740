//! `auto` moves live traffic on a zero-copy NIC. An emulated one is too slow to load a core, and
//! has nothing like a real one's costs, so the costs that `auto` reads are injected.

use std::fs;

use twinpath_lab::require_nics;

use crate::fixture::*;

/// In nanoseconds a packet. With these, 25 packets a second are a heavy load.
fn inject(file: &ConfigFile, user: u64) -> Result<()> {
    let costs = serde_json::json!({"kernel": 20_000_000, "user": user, "hybrid": 14_000_000});
    fs::write(file.beside("next.json"), costs.to_string())?;
    Ok(fs::rename(
        file.beside("next.json"),
        file.beside("costs.json"),
    )?)
}

#[test]
fn it_follows_the_traffic_and_its_own_measurements() -> Result<()> {
    if require_nics!().sockets != "zero-copy" {
        println!("in copy mode `auto` has no choice to make");
        return Ok(());
    }
    let net = Network::new()?;
    let file = ConfigFile::new(&Config {
        dataplane: "sockets = 'open'".into(),
        ..Config::balancer("auto")
    })?;
    inject(&file, 15_000_000)?;
    let mut program = net.host.command(PROGRAM);
    program.env("TWINPATH_AUTO_COSTS", file.beside("costs.json"));
    let twinpath = Instance::start_with(program, file)?;
    twinpath.check_nics(&net.host)?;
    net.warm()?;
    let (mut tcp, udp) = (net.tcp(SERVICES[0])?, net.udp(SERVICES[0])?);
    let backend = tcp.backend()?;

    // Each datagram is sent once, so a move that loses one fails the test.
    let mut moves_to = |active: &str, why: &str, echoes: usize, blocked: usize| {
        eventually(&format!("it is in {active}, as {why}"), || {
            for _ in 0..echoes {
                net.send_blocked(blocked)?;
                udp.echo(16)?;
            }
            let placed = || anyhow::Ok(twinpath.status()?.interfaces.remove(0).placed);
            let port = placed()?;
            if port.active != active || !port.reason.contains(why) {
                return Ok(false);
            }
            assert_eq!(tcp.exchange(3000, 3000)?, backend);
            match twinpath.carries(active, || udp.echo(16).map(drop)) {
                // On a busy machine the mix has paused for long enough to cause another move.
                Err(_) if placed()?.active != active => Ok(false),
                carried => carried.map(|()| true),
            }
        })
    };
    moves_to("kernel", "too light", 0, 0)?;
    moves_to("user", "pass-through traffic is cheapest", 50, 0)?;
    moves_to("hybrid", "a flood is cheapest to drop in XDP", 5, 24)?;
    let in_workers = twinpath.status()?.engines.user.verdicts.dropped;
    moves_to("hybrid", "% dropped", 5, 24)?;
    assert_eq!(twinpath.status()?.engines.user.verdicts.dropped, in_workers);
    moves_to("user", "pass-through traffic is cheapest", 50, 0)?;
    moves_to("kernel", "too light", 0, 0)?;

    inject(&twinpath.file, 30_000_000)?;
    let verdict = "`user` was tried, and took 30000000 ns a packet against 20000000 before";
    moves_to("kernel", verdict, 50, 0)?;
    twinpath.wait_for_log("in0: moved to hybrid: a flood is cheapest")?;
    assert_eq!(twinpath.status()?.details.lost, Default::default());
    Ok(())
}
