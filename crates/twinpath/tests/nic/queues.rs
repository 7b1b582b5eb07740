//! XDP tells the classes apart by the number of a real queue.

use twinpath_lab::{require_program, require_root};

use super::network;
use crate::fixture::*;

fn config(first: u32) -> Config {
    let mut config = Config::balancer("split");
    config.interfaces[0].1 += &format!("pass_through_queue = {first}\n");
    config
}

/// What the driver has given XDP on each queue of `in0`.
fn by_queue(net: &Network) -> Result<Vec<u64>> {
    let statistics = run(&net.host, "ethtool -S in0")?;
    let counts = statistics
        .lines()
        .filter_map(|line| line.split_once("_xdp_packets: "));
    counts.map(|(_, count)| Ok(count.parse()?)).collect()
}

#[test]
fn the_queues_from_the_first_on_go_to_the_workers() -> Result<()> {
    require_root!();
    require_program!("ethtool");
    let net = network()?;
    let twinpath = Instance::start(&net.host, &config(1))?;
    // The workers' packets, with those that the watchdog kept from them; and all packets.
    let by_engine = || {
        let engines = twinpath.status()?.interfaces[0].engines;
        let [kernel, user] = [engines.kernel, engines.user].map(|it| it.verdicts.packets);
        anyhow::Ok((user + twinpath.count("in0.taken_over")?, kernel + user))
    };
    let snapshot = || {
        let mut quiet = None;
        eventually("no packet is under way", || {
            let look = || anyhow::Ok((by_queue(&net)?, by_engine()?));
            let first = look()?;
            Ok(*quiet.insert(look()?) == first)
        })?;
        anyhow::Ok(quiet.expect("it has looked"))
    };
    for first in [1, 3] {
        twinpath.reload(&config(first))?;
        assert_eq!(
            twinpath.status()?.interfaces[0].pass_through_queue,
            Some(first)
        );
        let (queues_before, before) = snapshot()?;
        // Each socket has a hash of its own, by which the peer picks a queue.
        for _ in 0..100 {
            net.udp(SERVICES[0])?.echo(16)?;
        }
        let (queues, after) = snapshot()?;
        let queues: Vec<_> = queues
            .iter()
            .zip(queues_before)
            .map(|(a, b)| a - b)
            .collect();
        assert!(queues.iter().all(|&packets| packets > 0), "{queues:?}");
        let due = (queues[first as usize..].iter().sum(), queues.iter().sum());
        assert_eq!((after.0 - before.0, after.1 - before.1), due);
    }

    let refusal = twinpath.try_reload(&config(4))?;
    assert_fails(
        &refusal,
        &["`pass_through_queue` of in0 is 4, and its last queue is 3"],
    );
    Ok(())
}

#[test]
fn a_nic_that_cannot_steer_is_named() -> Result<()> {
    require_root!();
    let net = network()?;
    let twinpath = Instance::start(&net.host, &Config::balancer("split"))?;
    let reason = twinpath.status()?.placed.reason;
    assert!(
        reason.contains("the NIC cannot steer (it has no ntuple rules), so XDP"),
        "{reason}"
    );
    Ok(())
}

#[test]
fn wrong_keys_are_refused() -> Result<()> {
    for (keys, said) in [
        ("pass_through_queue = 0", "from 1 to 1023"),
        ("steering = \"flow\"", "flows"),
    ] {
        let mut config = Config::balancer("split");
        config.interfaces[0].1 += keys;
        let file = ConfigFile::new(&config)?;
        let mut check = std::process::Command::new(PROGRAM);
        check
            .args(["check", "-c"])
            .arg(file.beside("twinpath.toml"));
        assert_fails(&check.output()?, &[said]);
    }
    Ok(())
}
