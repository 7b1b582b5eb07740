//! A start before the network is there.

use twinpath_lab::{Namespace, Veth, require_program, require_root};

use super::*;
use crate::watch::{get, with_metrics};

in_both_placements!(a_start_does_not_wait_for_a_missing_interface);

fn a_start_does_not_wait_for_a_missing_interface(placement: &'static str) -> Result<()> {
    let mut net = network()?;
    let blocked = Blocked::start(&net)?;
    net.in0.clone().delete()?;
    Veth::new().connect(&net.host, "im0", &net.client, "other")?;
    blocked.forget();
    let twinpath = Instance::start(&net.host, &with_metrics(Config::balancer(placement)))?;

    assert_eq!(get(&net.host, "/readyz")?, (503, "in0 is missing\n".into()));
    let status = succeed(&mut twinpath.command("status"))?;
    let doctor = net.host.command(PROGRAM).arg("doctor").output()?.stdout;
    for said in [twinpath.log(), status, String::from_utf8(doctor)?] {
        let is_it = |line: &str| line.contains("in0 is missing") && line.contains("mean \"im0\"");
        assert!(said.lines().any(is_it), "{said}");
    }
    let behind = Udp::connect(&net.servers, &format!("{}1:{BLOCKED_PORT}", BACK[0]))?;
    behind.send(b"blocked")?;
    twinpath.wait_for_count("firewall.rule", 1)?;

    plug_in(&mut net, Veth::new())?;
    wait_for_drops(&twinpath)?;
    blocked.held_through("the coming of in0")?;
    drop(blocked);
    wait_for_service(&net, &twinpath, placement)?;
    eventually("it is ready", || Ok(get(&net.host, "/readyz")?.0 == 200))?;
    assert!(!twinpath.log().contains("ERROR"));
    Ok(())
}

/// As at boot: the devices come with the kernel's names, get their own, and are then brought up.
#[test]
fn a_start_needs_no_interface_and_no_address() -> Result<()> {
    require_root!();
    require_program!("ip");
    let (host, wire) = (Namespace::new()?, Namespace::new()?);
    let mut config = Config::balancer("user");
    config.interfaces[1].1 = "chain = ['balancer']".into();
    config.tables += "[metrics]\nlisten = '192.0.2.1:9464'\n";
    let twinpath = Instance::start(&host, &config)?;
    let sockets = || {
        let all = twinpath.status()?.interfaces.into_iter();
        anyhow::Ok(Vec::from_iter(
            all.map(|it| format!("{} {}", it.xdp, it.sockets)),
        ))
    };
    assert_eq!(sockets()?, ["gone closed"; 2]);

    run(&host, "ip link add out0 type veth peer name peer0")?;
    twinpath.wait_for_log("out0 is there, and has its chain")?;
    run(&host, "ip link set out0 name in0")?;
    twinpath.wait_for_log("in0 is there, and has its chain")?;
    assert_eq!(sockets()?, ["native closed", "gone closed"]);

    run(&host, "ip link set in0 up")?;
    run(&host, "ip link set peer0 up")?;
    host.link("in0")?.add_address("192.0.2.1/24")?;
    Veth::new().connect(&host, "out0", &wire, "eth0")?;
    eventually("both have sockets", || Ok(sockets()? == ["native copy"; 2]))?;
    host.run(|| std::net::TcpStream::connect("192.0.2.1:9464"))?;
    assert!(!twinpath.log().contains("ERROR"));
    Ok(())
}

#[test]
fn an_interface_that_refuses_its_program_leaves_the_others_filtered() -> Result<()> {
    require_root!();
    require_program!("ip");
    let net = network()?;
    net.out0.accept_xdp_tx()?;
    let twinpath = Instance::start(&net.host, &Config::balancer("kernel"))?;
    let why = twinpath.status()?.interfaces.remove(1).no_chain.unwrap();
    assert!(why.contains("UNFILTERED: out0 already has an XDP"), "{why}");
    assert!(twinpath.log().contains(&why));
    net.send_blocked(1)?;
    twinpath.wait_for_count("firewall.rule", 1)?;
    // It was in service, and may be the operator's way in.
    ping(&net.servers, &format!("{}1", BACK[0]))?;

    run(&net.host, "ip link set dev out0 xdp off")?;
    twinpath.wait_for_log("out0 is there, and has its chain")?;
    wait_for_service(&net, &twinpath, "kernel")
}
