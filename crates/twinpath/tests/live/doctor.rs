//! `twinpath doctor`.

use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::Value;
use twinpath_lab::{Namespace, Veth, require_program, require_root};

use crate::fixture::*;

const NOBODY: u32 = 65534;

struct Findings {
    status: Option<i32>,
    all: Vec<Value>,
}

impl Findings {
    fn of(host: &Namespace, interface: &str) -> Result<Self> {
        Self::by(host.command(PROGRAM), interface)
    }

    fn by(mut program: Command, interface: &str) -> Result<Self> {
        let output = program.args(["doctor", interface, "--json"]).output()?;
        let report: Value = serde_json::from_slice(&output.stdout)?;
        let lists = [&report["host"], &report["interfaces"][0]["findings"]];
        let all = lists.map(|list| list.as_array().unwrap().clone()).concat();
        for finding in &all {
            assert_eq!(finding["level"] == "ok", finding["cure"].is_null());
        }
        let status = output.status.code();
        Ok(Self { status, all })
    }

    fn get(&self, check: &str, field: &str) -> &str {
        let finding = self.all.iter().find(|finding| finding["check"] == check);
        finding.expect(check)[field].as_str().unwrap()
    }

    /// The command that a cure quotes.
    fn command(&self, check: &str) -> &str {
        self.get(check, "cure").split('`').nth(1).unwrap()
    }
}

#[test]
fn its_cures_cure() -> Result<()> {
    require_root!();
    require_program!("ip");
    let (host, other) = (Namespace::new()?, Namespace::new()?);
    let (link, _) = (Veth::new().mtu(9000)).connect(&host, "in0", &other, "eth0")?;
    link.set_down()?;
    host.set_sysctl("net.ipv4.ip_forward", "0")?;

    let before = Findings::of(&host, "in0")?;
    assert_eq!(before.status, Some(1));
    let faults = [
        ("link", "warning"),
        ("mtu", "problem"),
        ("forwarding_ipv4", "note"),
    ];
    for (check, level) in faults {
        assert_eq!(before.get(check, "level"), level, "{check}");
    }
    // Unless it is named, it fails nothing.
    let text = succeed(host.command(PROGRAM).arg("doctor"))?;
    assert!(text.contains("in0 (veth)") && text.contains("PROBLEM"));

    run(&host, before.command("link"))?;
    run(&other, before.command("mtu"))?;
    let own_end = Findings::of(&host, "in0")?;
    assert_eq!(own_end.get("mtu", "level"), "warning");
    run(&host, own_end.command("mtu"))?;
    let switch = before.command("forwarding_ipv4").strip_prefix("sysctl -w ");
    let (key, value) = switch.unwrap().split_once('=').unwrap();
    host.set_sysctl(key, value)?;
    link.wait_for_carrier()?;
    let after = Findings::of(&host, "in0")?;
    assert_eq!(after.status, Some(0));
    for check in faults.map(|(check, _)| check).iter().chain(&["native_xdp"]) {
        assert_eq!(after.get(check, "level"), "ok", "{check}");
    }
    assert_eq!(after.get("zero_copy", "level"), "note");
    assert_eq!(after.get("offloads", "level"), "ok");
    assert!(after.get("steering", "found").contains("no ntuple rules"));

    other.link("eth0")?.set_mtu(9000)?;
    assert_eq!(Findings::of(&host, "in0")?.get("mtu", "level"), "problem");

    assert_eq!(Findings::of(&host, "lo")?.get("link", "level"), "problem");
    let missing = host.command(PROGRAM).args(["doctor", "in1"]).output()?;
    assert_fails(&missing, &["no interface \"in1\"", "did you mean \"in0\""]);
    Ok(())
}

#[test]
fn it_works_beside_an_instance_and_says_what_it_cannot_see() -> Result<()> {
    require_root!();
    require_program!("ip");
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer("user"))?;
    net.warm()?;
    let traffic = Steady::start(&net.client, &SERVICES[..1])?;

    let root = Findings::of(&net.host, "in0")?;
    assert_eq!(root.status, Some(0));
    assert!(root.get("program", "found").contains("instance runs"));
    for check in ["privileges", "af_xdp", "policy_routing"] {
        assert_eq!(root.get(check, "level"), "ok", "{check}");
    }

    let all = succeed(net.host.command(PROGRAM).arg("doctor"))?;
    assert!(
        all.contains("in0 (veth)") && !all.contains("(tun)"),
        "{all}"
    );

    // The build's folder may be closed to others.
    let copy = twinpath.file.beside("twinpath");
    succeed(Command::new("cp").arg(PROGRAM).arg(&copy))?;
    let mut program = Command::new(copy);
    program.uid(NOBODY).gid(NOBODY);
    let nobody = net.host.run(|| Findings::by(program, "in0"))?;
    assert_eq!(nobody.status, Some(0));
    assert!(nobody.get("privileges", "found").contains("CAP_BPF"));
    for check in ["program", "af_xdp"] {
        assert_eq!(nobody.get(check, "level"), "unknown", "{check}");
    }
    for check in ["native_xdp", "queues", "offloads", "steering", "veth_peer"] {
        assert_eq!(nobody.get(check, "found"), root.get(check, "found"));
    }
    traffic.advance()?;
    traffic.finish()
}

#[test]
fn a_strange_program_is_a_problem() -> Result<()> {
    require_root!();
    let (host, other) = (Namespace::new()?, Namespace::new()?);
    let (link, _) = Veth::new().connect(&host, "in0", &other, "eth0")?;
    link.accept_xdp_tx()?;
    let findings = Findings::of(&host, "in0")?;
    assert_eq!(findings.get("program", "level"), "problem");
    assert_eq!(findings.status, Some(1));
    Ok(())
}
