//! The real program steers a model NIC, beside the real ethtool.

use std::net::UdpSocket;
use std::thread;

use twinpath_lab::{Signal, require_program, require_root, skip};

use super::model::Model;
use super::{cpus, network, pin};
use crate::fixture::*;

/// The host's addresses, in the order of their rules.
const LOCAL: [&str; 4] = [
    "192.0.2.1",
    "198.51.100.1",
    "2001:db8:1::1",
    "2001:db8:2::1",
];

macro_rules! require_model {
    () => {
        require_root!();
        require_program!("clang");
        require_program!("ethtool");
    };
}

/// With one CPU, pass-through traffic has the last queue and never another.
fn config(keys: &str, cores: usize) -> Config {
    let mut config = Config::balancer("split");
    config.interfaces[0].1 += &format!("cpus = {:?}\n{keys}\n", &cpus()[..cores]);
    config
}

/// The command for the rule of this number among those for [`LOCAL`].
fn local_rule(number: usize, target: &str) -> String {
    let (address, protocol) = (LOCAL[number / 2], ["tcp", "udp"][number % 2]);
    let version = if address.contains(':') { 6 } else { 4 };
    let location = 127 - number;
    format!("-N in0 flow-type {protocol}{version} dst-ip {address} {target} loc {location}")
}

fn deletions(locations: std::ops::RangeInclusive<u32>) -> impl Iterator<Item = String> {
    locations.map(|location| format!("-N in0 delete {location}"))
}

fn first_queue(twinpath: &Instance) -> Result<Option<u32>> {
    Ok(twinpath.status()?.interfaces[0].pass_through_queue)
}

#[test]
fn a_whole_life_sends_what_ethtool_would() -> Result<()> {
    require_model!();
    if cpus().len() < 2 {
        skip!("needs two CPUs");
    }
    let net = network()?;
    let nic = Model::new(&net.host, "", false)?;
    let found = nic.state()?;
    let twinpath = nic.start(&config("", 2))?;
    net.use_services()?;
    eventually("light traffic has given a queue back", || {
        Ok(first_queue(&twinpath)? == Some(3))
    })?;
    let reason = &twinpath.status()?.interfaces[0].placed.reason;
    assert!(
        reason.ends_with("the NIC steers pass-through traffic to queue 3"),
        "{reason}"
    );
    twinpath.place("kernel")?;
    assert!(nic.state()? == found);

    let over = |queues| move |rule| local_rule(rule, &format!("action {}", rule % queues));
    let mut commands: Vec<_> = (0..8).map(over(2)).collect();
    commands.extend([
        "-X in0 start 2 equal 2".into(),
        "-X in0 start 3 equal 1".into(),
    ]);
    commands.extend(deletions(120..=125).chain((2..8).map(over(3))));
    commands.push("-X in0 default".into());
    commands.extend(deletions(120..=127));
    nic.assert_requests_are(&commands)
}

#[test]
fn contexts_ports_and_flows_are_as_ethtool_sends_them() -> Result<()> {
    require_model!();
    let [_, application, ..] = cpus()[..] else {
        skip!("needs two CPUs");
    };
    let net = network()?;
    let nic = Model::new(&net.host, "contexts", true)?;
    let found = nic.state()?;
    let mut config = config("steering = \"flows\"", 1);
    config.tables = service("192.0.2.1:80", &BACKENDS[0]);
    let mut twinpath = nic.start(&config)?;

    let mut commands = vec![
        "-X in0 equal 3 context new".to_owned(),
        "-X in0 start 3 equal 1 context new".into(),
    ];
    commands.extend((0..8).map(|rule| local_rule(rule, "context 1")));
    commands.extend([
        "-N in0 flow-type tcp4 dst-ip 192.0.2.1 dst-port 80 context 2 loc 119".into(),
        "-N in0 flow-type udp4 dst-ip 192.0.2.1 dst-port 80 context 2 loc 118".into(),
        "-X in0 start 3 equal 1".into(),
    ]);
    for (count, (version, host)) in (1..).zip([4, 6].into_iter().zip(HOST)) {
        let server = net.host.run(|| UdpSocket::bind((host, 11211)))?;
        let client = net.udp(&server.local_addr()?.to_string())?;
        let from = client.0.local_addr()?;
        let steered = || Ok(twinpath.status()?.interfaces[0].steered_flows == count);
        answer_on(application, &server, from, steered)?;
        commands.push(format!(
            "-N in0 flow-type udp{version} src-ip {} src-port {} dst-ip {host} dst-port 11211 \
             action 0 loc {}",
            from.ip(),
            from.port(),
            118 - count,
        ));
    }
    assert!(twinpath.stop(Signal::SIGTERM)?.success());
    assert!(nic.state()? == found);

    commands.push("-X in0 default".into());
    commands.extend(deletions(117..=117).chain(deletions(116..=116)));
    commands.extend(deletions(118..=127));
    commands.extend([2, 1].map(|context| format!("-X in0 context {context} delete")));
    nic.assert_requests_are(&commands)
}

/// Sends from `cpu` until `done`.
fn answer_on(
    cpu: usize,
    server: &UdpSocket,
    client: std::net::SocketAddr,
    done: impl Fn() -> Result<bool> + Send + Sync,
) -> Result<()> {
    let answer = || {
        pin(cpu)?;
        eventually("the flow has been noticed", || {
            (0..20).try_for_each(|_| server.send_to(b"answer", client).map(drop))?;
            done()
        })
    };
    thread::scope(|scope| scope.spawn(answer).join().expect("it does not panic"))
}

#[test]
fn the_operator_s_rules_and_table_are_kept() -> Result<()> {
    require_model!();
    let net = network()?;
    for traits in ["", "picks"] {
        let nic = Model::new(&net.host, traits, true)?;
        nic.ethtool("-N in0 flow-type udp4 dst-port 19 action -1")?;
        nic.ethtool("-X in0 weight 1 2 0 1")?;
        let found = nic.state()?;
        let twinpath = nic.start(&config("", 1))?;
        assert_eq!(first_queue(&twinpath)?, Some(3));
        let rules = nic.rules()?;
        assert!(
            rules.contains("Total 9 rules") && rules.contains("Drop"),
            "{rules}"
        );

        net.in0.add_address("203.0.113.77/32")?;
        eventually("a new address is local", || {
            Ok(nic.rules().is_ok_and(|it| it.contains("203.0.113.77")))
        })?;
        net.in0.delete_address("203.0.113.77/32")?;
        drop(twinpath);
        assert!(nic.state()? == found, "{traits}");
    }
    Ok(())
}

#[test]
fn what_the_operator_changes_meanwhile_is_kept() -> Result<()> {
    require_model!();
    let net = network()?;
    let changes = [
        "-N in0 flow-type tcp4 dst-port 22 action 1 loc 126",
        "-X in0 equal 2",
    ];
    let (nic, expected) = (
        Model::new(&net.host, "", false)?,
        Model::new(&net.host, "", true)?,
    );
    let twinpath = nic.start(&config("", 1))?;
    for change in changes {
        nic.ethtool(change)?;
        expected.ethtool(change)?;
    }
    twinpath.reload(&config("steering = \"off\"", 1))?;
    assert!(nic.state()? == expected.state()?);
    assert!(twinpath.log().contains("left ntuple-filters of in0 on"));
    assert!(
        twinpath.status()?.interfaces[0]
            .placed
            .reason
            .contains("steering is off")
    );
    Ok(())
}

#[test]
fn a_set_up_that_fails_half_way_is_undone() -> Result<()> {
    require_model!();
    let net = network()?;
    for (traits, why) in [
        (
            "small contexts",
            "the NIC cannot steer (it refuses an ntuple rule: No space",
        ),
        (
            "fixed-table",
            "the NIC cannot steer (it refuses an RSS table",
        ),
    ] {
        let nic = Model::new(&net.host, traits, false)?;
        let found = nic.state()?;
        let twinpath = nic.start(&config("", 1))?;
        assert!(
            nic.requests()?.len() >= 6 && nic.state()? == found,
            "{traits}"
        );
        let port = &twinpath.status()?.interfaces[0];
        assert!(port.placed.reason.contains(why), "{}", port.placed.reason);
        assert_eq!((port.can_steer, port.pass_through_queue), (false, None));
        assert_eq!(port.placed.active, "split");
        net.use_services()?;
    }
    Ok(())
}

#[test]
fn a_nic_with_one_mask_steers_flows_only_if_the_operator_splits() -> Result<()> {
    require_model!();
    let [_, application, ..] = cpus()[..] else {
        skip!("needs two CPUs");
    };
    let net = network()?;
    let nic = Model::new(&net.host, "one-mask", false)?;
    let mut config = config("steering = \"flows\"", 1);
    config.tables = "[[balancer.service]]\naddress = \"198.51.100.1:53\"\nprotocol = \"udp\"\n\
                     backends = [\"198.51.100.2:8080\"]\n"
        .into();
    let twinpath = nic.start(&config)?;
    let server = net.host.run(|| UdpSocket::bind("192.0.2.1:11211"))?;
    answer_on(application, &server, "192.0.2.2:4000".parse()?, || {
        let reason = &twinpath.status()?.interfaces[0].placed.reason;
        Ok(reason.contains("queue 3, and single flows are not steered (the NIC refuses"))
    })?;
    assert!(nic.rules()?.contains("Total 7 rules"));

    config.interfaces[0].1 += "pass_through_queue = 2\n";
    twinpath.reload(&config)?;
    nic.ethtool("-X in0 equal 2")?;
    nic.ethtool("-N in0 flow-type tcp4 dst-port 80 action 2")?;
    answer_on(application, &server, "192.0.2.2:4000".parse()?, || {
        Ok(twinpath.status()?.interfaces[0].steered_flows == 1)
    })?;
    assert!(nic.rules()?.contains("Src port: 4000 "));
    assert_eq!(first_queue(&twinpath)?, Some(2));
    drop(twinpath);
    let expected = Model::new(&net.host, "one-mask", true)?;
    expected.ethtool("-X in0 equal 2")?;
    expected.ethtool("-N in0 flow-type tcp4 dst-port 80 action 2")?;
    assert!(nic.state()? == expected.state()?);
    Ok(())
}

#[test]
fn auto_counts_on_a_nic_only_if_its_feature_is_on() -> Result<()> {
    require_model!();
    let net = network()?;
    for (traits, ntuple, placement, can_steer) in [
        ("", true, "auto", true),
        ("", false, "auto", false),
        ("", false, "kernel", true),
        ("no-ntuple", false, "kernel", false),
    ] {
        let nic = Model::new(&net.host, traits, ntuple)?;
        let twinpath = nic.start(&Config::balancer(placement))?;
        let port = &twinpath.status()?.interfaces[0];
        assert_eq!(port.can_steer, can_steer, "{traits} {ntuple} {placement}");
    }
    Ok(())
}

#[test]
fn a_rising_load_gets_more_queues() -> Result<()> {
    require_model!();
    if cpus().len() < 2 {
        skip!("needs two CPUs");
    }
    let net = network()?;
    let nic = Model::new(&net.host, "contexts", false)?;
    let mut program = nic.command(PROGRAM);
    program.env("TWINPATH_LOAD_SCALE", "50000");
    let twinpath = Instance::start_with(program, ConfigFile::new(&config("", 2))?)?;
    eventually("it is idle", || Ok(first_queue(&twinpath)? == Some(3)))?;
    eventually("it is loaded", || {
        (0..10).try_for_each(|_| net.udp(SERVICES[0])?.echo(16).map(drop))?;
        Ok(first_queue(&twinpath)? == Some(2))
    })?;
    let mut commands = vec!["-X in0 equal 2 context new".to_owned()];
    commands.extend((0..8).map(|rule| local_rule(rule, "context 1")));
    let tables = [
        "start 2 equal 2",
        "start 3 equal 1",
        "equal 3 context 1",
        "start 2 equal 2",
        "equal 2 context 1",
    ];
    commands.extend(tables.map(|table| format!("-X in0 {table}")));
    drop(twinpath);
    commands.push("-X in0 default".into());
    commands.extend(deletions(120..=127).chain(["-X in0 context 1 delete".into()]));
    nic.assert_requests_are(&commands)
}
