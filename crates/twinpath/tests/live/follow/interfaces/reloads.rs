//! A reload adds and removes interfaces.

use twinpath_lab::{Link, Namespace, Signal, Veth, require_program, require_root};

use super::*;

in_both_placements!(interfaces_come_and_go_beside_the_traffic_of_the_others);

/// A third network, at `side0`.
struct Side {
    namespace: Namespace,
    side0: Link,
}

impl Side {
    fn new(net: &Network) -> Result<Self> {
        let namespace = Namespace::new()?;
        let (link, side0) = Veth::new().connect(&namespace, "eth0", &net.host, "side0")?;
        add_addresses(&side0, SIDE, 1)?;
        add_addresses(&link, SIDE, 2)?;
        add_routes(&namespace, EVERYWHERE, SIDE, 1)?;
        Ok(Self { namespace, side0 })
    }

    fn assert_filtered(&self, twinpath: &Instance) -> Result<()> {
        let before = twinpath.count("firewall.rule")?;
        Udp::connect(&self.namespace, &format!("{}1:{BLOCKED_PORT}", SIDE[0]))?.send(b"no")?;
        twinpath.wait_for_count("firewall.rule", before + 1)
    }

    fn assert_untouched(&self) -> Result<()> {
        let shown = run(self.side0.namespace(), "ip link show side0")?;
        assert!(!shown.contains("xdp"), "{shown}");
        let udp = Udp::connect(&self.namespace, &format!("{}1:{BLOCKED_PORT}", SIDE[0]))?;
        assert_eq!(udp.error()?, std::io::ErrorKind::ConnectionRefused);
        Ok(())
    }
}

/// With the new interface first in the file.
fn with(config: &Config, name: &'static str) -> Config {
    let mut config = config.clone();
    (config.interfaces).insert(0, (name, config.interfaces[0].1.clone()));
    config
}

fn names(twinpath: &Instance) -> Result<String> {
    let all = twinpath.status()?.interfaces.into_iter();
    Ok(Vec::from_iter(all.map(|it| it.name)).join(" "))
}

fn interfaces_come_and_go_beside_the_traffic_of_the_others(placement: &'static str) -> Result<()> {
    require_program!("ip");
    let net = Network::new()?;
    let side = Side::new(&net)?;
    // The placement of the first two is a command's.
    let mut config = Config::balancer("kernel").backends(&[0]);
    let twinpath = Instance::start(&net.host, &config)?;
    twinpath.place(placement)?;
    net.warm()?;
    let mut connection = net.tcp(SERVICES[0])?;
    let steady = Steady::start(&net.client, &SERVICES)?;
    let moves = twinpath.log().matches("in0: moved").count();
    let mut packets = 0;
    let mut undisturbed = || {
        steady.advance()?;
        assert_eq!(connection.exchange(5000, 5000)?, 0);
        let in0 = twinpath.status()?.interfaces.remove(0);
        assert_eq!((&*in0.name, &*in0.placed.active), ("in0", placement));
        let now = in0.engines.kernel.verdicts.packets + in0.engines.user.verdicts.packets;
        assert!(std::mem::replace(&mut packets, now) < now);
        anyhow::Ok(())
    };

    config = config.backends(&[0, 1]);
    for _ in 0..2 {
        let mut more = with(&config, "side0");
        more.interfaces[0].1 += &format!("placement = {placement:?}");
        twinpath.reload(&more)?;
        assert_eq!(names(&twinpath)?, "in0 out0 side0");
        side.assert_filtered(&twinpath)?;
        let udp = || Udp::connect(&side.namespace, SERVICES[0]);
        twinpath.wait_for_fast("the new interface", || udp()?.answers())?;
        twinpath.carries(placement, || udp()?.echo(100).map(drop))?;
        undisturbed()?;

        twinpath.reload(&config)?;
        assert_eq!(names(&twinpath)?, "in0 out0");
        side.assert_untouched()?;
        undisturbed()?;
    }

    // One that refuses its program fails the whole reload.
    side.side0.accept_xdp_tx()?;
    Veth::new().connect(&net.host, "side1", &side.namespace, "eth1")?;
    let mut refused = with(&with(&config, "side0"), "side1");
    refused.rules.push("drop tcp".into());
    let said = ["nothing was reloaded", "side0 already has an XDP program"];
    assert_fails(&twinpath.try_reload(&refused)?, &said);
    assert_eq!(names(&twinpath)?, "in0 out0");
    assert!(!run(&net.host, "ip link show side1")?.contains("xdp"));
    undisturbed()?;

    // A typo takes no chain away, and a missing interface alone is waited for.
    let mut typo = config.clone();
    typo.interfaces[1].0 = "oot0";
    assert_fails(&twinpath.try_reload(&typo)?, &["did you mean \"out0\""]);
    let warnings = twinpath.reload(&with(&config, "later0"))?;
    assert!(warnings.contains("later0 is missing"), "{warnings}");
    undisturbed()?;
    assert_eq!(twinpath.log().matches("in0: moved").count(), moves);
    assert!(!twinpath.log().contains("ERROR"));
    steady.finish()
}

#[test]
fn a_rollback_and_a_successor_have_the_interfaces_that_they_should() -> Result<()> {
    require_root!();
    require_program!("ip");
    let (bpffs, net) = (Bpffs::new()?, Network::new()?);
    let side = Side::new(&net)?;
    let config = bpffs.pinning(Config::balancer("user"), "detach");
    let mut twinpath = Instance::start(&net.host, &config)?;
    let mut connection = net.tcp(SERVICES[0])?;
    let backend = connection.backend()?;
    let mut other = config.clone();
    other.interfaces[0].0 = "side0";

    twinpath.file.write(&other)?;
    succeed(&mut twinpath.command("reload --confirm 600"))?;
    twinpath.place("kernel")?;
    assert_eq!(names(&twinpath)?, "out0 side0");
    side.assert_filtered(&twinpath)?;
    succeed(&mut twinpath.command("reload --confirm 1"))?;
    twinpath.wait_for_log("INFO rolled back")?;
    assert_eq!(names(&twinpath)?, "in0 out0");
    side.assert_untouched()?;
    let placed = twinpath.status()?.interfaces.into_iter();
    assert_eq!(
        Vec::from_iter(placed.map(|it| it.placed.active)),
        ["user", "kernel"]
    );
    assert_eq!(connection.exchange(5000, 5000)?, backend);

    // What is removed stays attached until that is confirmed.
    twinpath.reload(&with(&config, "side0"))?;
    twinpath.file.write(&config)?;
    succeed(&mut twinpath.command("reload --confirm 600"))?;
    assert!(run(&net.host, "ip link show side0")?.contains("xdp"));
    succeed(&mut twinpath.command("confirm"))?;
    side.assert_untouched()?;

    // The successor numbers the interfaces anew, and one of them has gone meanwhile.
    twinpath.reload(&with(&config, "side0"))?;
    twinpath.stop(Signal::SIGKILL)?;
    net.out0.clone().delete()?;
    twinpath.restart(&net.host)?;
    assert_eq!(names(&twinpath)?, "side0 in0 out0");
    side.assert_filtered(&twinpath)
}
