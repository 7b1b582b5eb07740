//! An interface is held shut until it has its chain.

use twinpath_lab::{Signal, Veth, require_program, require_root};

use super::*;

in_both_placements!(an_interface_that_is_made_again_passes_nothing_before_its_chain);

fn an_interface_that_is_made_again_passes_nothing_before_its_chain(
    placement: &'static str,
) -> Result<()> {
    require_program!("nft");
    let mut net = network()?;
    let mut twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    let blocked = Blocked::start(&net)?;
    for unseen in [false, true] {
        if unseen {
            twinpath.process.signal(Signal::SIGSTOP)?;
        }
        net.in0.clone().delete()?;
        plug_in(&mut net, Veth::new())?;
        if unseen {
            wait_for_guard(&net)?;
            twinpath.process.signal(Signal::SIGCONT)?;
        }
        wait_for_drops(&twinpath)?;
        blocked.held_through("the making of in0")?;
    }
    ping(&net.client, HOST[0])?;

    twinpath.stop(Signal::SIGTERM)?;
    assert_eq!(tables(&net)?, "");
    blocked.wait_until_it_passes()
}

#[test]
fn the_guard_outlives_a_flush_and_a_kill_and_goes_on_detach() -> Result<()> {
    require_root!();
    require_program!("nft");
    let (bpffs, mut net) = (Bpffs::new()?, network()?);
    let config = bpffs.pinning(Config::balancer("kernel"), "detach");
    let mut twinpath = Instance::start(&net.host, &config)?;
    let whole = tables(&net)?;
    assert!(whole.contains("iifname . iif != @chained"), "{whole}");
    // Other programs read and save the rule set.
    serde_json::from_str::<serde_json::Value>(&run(&net.host, "nft -j list ruleset")?)?;
    let saved = twinpath.file.beside("saved.nft");
    std::fs::write(&saved, format!("flush ruleset\n{whole}"))?;
    let flush_table = format!("nft flush table inet twinpath-{}", twinpath.file.name);
    let load = format!("nft -f {}", saved.display());
    for (count, command) in (1..).zip(["nft flush ruleset", &flush_table, &load]) {
        run(&net.host, command)?;
        eventually("it is put back", || {
            Ok(twinpath.log().matches("is put back").count() == count)
        })?;
        assert_eq!(tables(&net)?, whole);
    }
    // It is no rule of the host's, for which Linux would forward.
    wait_for_service(&net, &twinpath, "kernel")?;

    let blocked = Blocked::start(&net)?;
    twinpath.stop(Signal::SIGKILL)?;
    net.in0.clone().delete()?;
    plug_in(&mut net, Veth::new())?;
    wait_for_guard(&net)?;
    twinpath.restart(&net.host)?;
    wait_for_drops(&twinpath)?;
    blocked.held_through("the time without a process")?;

    twinpath.stop(Signal::SIGUSR2)?;
    assert_ne!(tables(&net)?, "");
    let mut detach = net.host.command(PROGRAM);
    succeed(detach.args(["detach", "--name", &twinpath.file.name]))?;
    assert_eq!(tables(&net)?, "");
    blocked.wait_until_it_passes()
}

/// At prerouting a frame has the name of the bridge or the macvlan, and not that of the port.
#[test]
fn nothing_passes_to_the_devices_above_an_interface_without_its_chain() -> Result<()> {
    require_root!();
    require_program!("nft");
    for (kind, mtu) in [("bridge", 1500), ("macvlan", 9000)] {
        let mut net = network()?;
        let mut twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
        let blocked = Blocked::start(&net)?;
        // The bridge is made unseen, and the macvlan on a port that refuses its program.
        if kind == "bridge" {
            twinpath.process.signal(Signal::SIGSTOP)?;
        }
        net.in0.clone().delete()?;
        (net.client_link, _) =
            (Veth::new().mtu(mtu)).connect(&net.client, "eth0", &net.host, "in0")?;
        if kind == "bridge" {
            run(&net.host, "ip link add above type bridge")?;
            run(&net.host, "ip link set in0 master above")?;
        } else {
            twinpath.wait_for_log("in0 is back, but runs no chain")?;
            let why = twinpath.status()?.interfaces.remove(0).no_chain.unwrap();
            assert!(why.contains("is held shut"), "{why}");
            run(&net.host, "ip link add above link in0 type macvlan")?;
        }
        let mut above = net.host.link("above")?;
        above.set_mac(MACS[1])?;
        above.set_up()?;
        add_addresses(&above, FRONT, 1)?;
        add_addresses(&net.client_link, FRONT, 2)?;
        net.client_link.add_neighbour(HOST[0], MACS[1])?;
        add_routes(&net.client, EVERYWHERE, FRONT, 1)?;
        wait_for_guard(&net)?;
        blocked.held_through(kind)?;
        twinpath.process.signal(Signal::SIGCONT)?;
        twinpath.stop(Signal::SIGTERM)?;
        blocked.wait_until_it_passes()?;
    }
    Ok(())
}

#[test]
fn a_renamed_interface_keeps_its_chain_and_both_names_are_guarded() -> Result<()> {
    require_root!();
    require_program!("nft");
    let mut net = network()?;
    let mut twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
    let blocked = Blocked::start(&net)?;
    let rename = |net: &Network| {
        net.in0.set_down()?;
        run(&net.host, "ip link set in0 name wan0 up")
    };
    rename(&net)?;
    twinpath.wait_for_log("in0 is now called wan0")?;
    wait_for_drops(&twinpath)?;
    ping(&net.client, HOST[0])?;

    twinpath.process.signal(Signal::SIGSTOP)?;
    run(&net.host, "ip link delete wan0")?;
    plug_in(&mut net, Veth::new())?;
    rename(&net)?;
    wait_for_guard(&net)?;
    twinpath.process.signal(Signal::SIGCONT)?;
    wait_for_drops(&twinpath)?;

    // The file catches up.
    let mut config = Config::balancer("kernel");
    config.interfaces[0].0 = "wan0";
    twinpath.reload(&config)?;
    assert_eq!(twinpath.status()?.interfaces[0].name, "wan0");
    wait_for_drops(&twinpath)?;
    blocked.held_through("the renaming")
}
