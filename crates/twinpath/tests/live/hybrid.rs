//! A firewall drops in XDP, before the workers.

use std::fs;
use std::io::ErrorKind::WouldBlock;
use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use twinpath_firewall::status::FirewallStatus;
use twinpath_lab::require_root;

use crate::fixture::*;

/// The packets that each engine has dropped, the kernel's first.
fn drops(twinpath: &Instance) -> Result<[u64; 2]> {
    let engines = twinpath.status()?.engines;
    Ok([engines.kernel, engines.user].map(|engine| engine.verdicts.dropped))
}

/// Sends 64 datagrams on each flow, and gives how many each engine dropped.
fn flood(twinpath: &Instance, flows: &[&Udp]) -> Result<[u64; 2]> {
    let before = drops(twinpath)?;
    let mut due = before[0] + before[1];
    for flow in flows {
        (0..64).try_for_each(|_| flow.send(b"flood"))?;
        due += 64;
        eventually("all are dropped", || {
            Ok(drops(twinpath)?.iter().sum::<u64>() == due)
        })?;
    }
    let after = drops(twinpath)?;
    Ok([after[0] - before[0], after[1] - before[1]])
}

/// More rules than any cache holds, none of which the tests' traffic meets.
fn start_with_large_list(net: &Network, config: &Config) -> Result<Instance> {
    let file = ConfigFile::new(config)?;
    let rule = |n: u32| {
        let (host, port) = (n % 250, 1 + n / 250);
        format!("drop tcp from 198.18.0.{host} port {port} to 203.0.113.10 port 80\n")
    };
    let rules: String = (0..80_000).map(rule).collect();
    fs::write(file.beside("large.txt"), rules)?;
    Instance::start_with(net.host.command(PROGRAM), file)
}

#[test]
fn of_a_large_firewall_the_hot_rules_move_to_xdp() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let [exact, ranged, cold] = [SERVICES[0], "[2001:db8::10]:81", "203.0.113.10:82"];
    let (exact, ranged, cold) = (net.udp(exact)?, net.udp(ranged)?, net.udp(cold)?);
    let from = exact.0.local_addr()?;
    let mut config = Config::balancer("hybrid");
    config.interfaces[1].1 = "chain = ['balancer']".into();
    config.rules = vec![
        "allow to 2001:db8::10 port 80".into(),
        "include large.txt".into(),
        format!(
            "drop udp from {} port {} to 203.0.113.10 port 80",
            from.ip(),
            from.port()
        ),
        "drop udp to 2001:db8::/64".into(),
        "drop udp to any port 82".into(),
    ];
    let twinpath = start_with_large_list(&net, &config)?;
    net.warm()?;
    assert_eq!(flood(&twinpath, &[&exact])?[1].min(31), 31, "workers first");
    let mut rounds = 0;
    eventually("XDP drops both floods", || {
        rounds += 1;
        let in_xdp = flood(&twinpath, &[&exact, &ranged])? == [128, 0];
        let reason = twinpath.status()?.placed.reason;
        Ok(in_xdp && reason.contains("XDP has the 2 hottest drop rules"))
    })?;

    let before = drops(&twinpath)?;
    cold.send(b"once")?;
    eventually("a worker drops by a cold rule", || {
        Ok(drops(&twinpath)? == [before[0], before[1] + 1])
    })?;
    // The first rule carves the IPv6 service out of a hot one.
    twinpath.carries("user", || net.use_services())?;

    let details = twinpath.status()?.details;
    let hits = &details.functions.each::<FirewallStatus>()?["firewall"].hits;
    let hits_of = |number| {
        hits.iter()
            .find(|h| h.of.number == number)
            .map(|h| h.packets)
    };
    let sent = [64 * rounds + 64, 64 * rounds, 1];
    assert_eq!([80_002, 80_003, 80_004].map(hits_of), sent.map(Some));
    assert_eq!(details.drops["firewall.rule"], sent.iter().sum::<u64>());

    eventually("it is hot", || Ok(flood(&twinpath, &[&exact])? == [64, 0]))?;
    succeed(&mut twinpath.command("rule add allow udp from 192.0.2.2"))?;
    exact.echo(16)?;
    succeed(&mut twinpath.command("rule remove --all"))?;
    flood(&twinpath, &[&exact])?;
    config.rules.remove(2);
    twinpath.reload(&config)?;
    exact.echo(16).map(drop)
}

#[test]
fn under_a_flood_split_drops_in_xdp_too() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer("split"))?;
    net.warm()?;
    let blocked = net.udp(&format!("203.0.113.10:{BLOCKED_PORT}"))?;
    assert!(flood(&twinpath, &[&blocked])?[1] > 0, "workers first");
    eventually("XDP has the rule", || {
        // A full queue may refuse some.
        (0..2000).for_each(|_| drop(blocked.send(b"flood")));
        Ok(twinpath
            .status()?
            .placed
            .reason
            .contains("under this flood XDP has"))
    })?;
    eventually("the flood is over", || {
        Ok(!twinpath.status()?.placed.reason.contains("flood"))
    })?;
    twinpath.carries("user", || net.use_services())
}

/// In either configuration one of two firewalls drops the flow. Half of each would let it by.
#[test]
fn no_packet_slips_between_two_configurations_or_placements() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let config = |first: &str, second: &str| Config {
        rules: vec![format!("{first} udp to any port 7")],
        tables: format!(
            "[function.second]\ntype = 'firewall'\nrules = ['{second} udp to any port 7']"
        ),
        ..Config::chain("hybrid", &["firewall", "second"])
    };
    let configs = [config("allow", "drop"), config("drop", "allow")];
    let twinpath = Instance::start(&net.host, &configs[0])?;
    let victim = net.host.run(|| UdpSocket::bind("192.0.2.1:7"))?;
    victim.set_nonblocking(true)?;
    let (attack, stop) = (net.udp("192.0.2.1:7")?, AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                (0..16).for_each(|_| drop(attack.send(b"knock")));
                thread::sleep(Duration::from_micros(100));
            }
        });
        let changes = ["user", "split", "kernel"].iter().try_for_each(|other| {
            for config in &configs {
                twinpath.reload(config)?;
                twinpath.place(other)?;
                twinpath.place("hybrid")?;
            }
            anyhow::Ok(())
        });
        stop.store(true, Relaxed);
        changes
    })?;
    assert_eq!(victim.recv(&mut [0]).map_err(|e| e.kind()), Err(WouldBlock));
    assert!(twinpath.count("firewall.rule")? > 0 && twinpath.count("second.rule")? > 0);

    twinpath.reload(&config("allow", "allow"))?;
    attack.send(b"knock")?;
    eventually("the way is open", || Ok(victim.recv(&mut [0]).is_ok()))
}

/// A later fragment is balanced only if the worker gets the ports that XDP has found for it.
#[test]
fn xdp_hands_over_its_parse_of_unusual_frames() -> Result<()> {
    require_root!();
    let has_metadata = twinpath_datapath::kernel::has_metadata();
    if !has_metadata {
        let in_guest = std::env::var_os("TWINPATH_TEST_SOCKETS").is_some();
        assert!(!in_guest, "the kernels of the guests have it");
        println!("this kernel refuses XDP metadata, so only doing without is tested");
    }
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer("hybrid"))?;
    net.warm()?;
    let flows = [net.udp(SERVICES[0])?, net.udp(SERVICES[1])?];
    for placement in ["hybrid", "user", "hybrid"] {
        twinpath.place(placement)?;
        let before = twinpath.count("in0.preparsed")?;
        twinpath.carries("user", || {
            let mut lengths = flows.iter().flat_map(|flow| [(flow, 20_000), (flow, 16)]);
            lengths.try_for_each(|(flow, length)| flow.echo(length).map(drop))
        })?;
        let handed_over = twinpath.count("in0.preparsed")? - before;
        match (placement, has_metadata) {
            ("hybrid", true) => assert!(handed_over > 0),
            _ => assert_eq!(handed_over, 0),
        }
    }
    Ok(())
}
