//! The image, built and run by podman as docs/operations.md says.

use std::fs;

use twinpath_core::status::Status;
use twinpath_lab::{require_program, require_root};

use crate::fixture::*;
use crate::machine::{Machine, USUAL_FOLDERS, checkout};

/// The machine has no D-Bus and no cgroup controllers, and may not raise its limits.
const CONTAINERS_CONF: &str = r#"
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
pids_limit = 0
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
"#;

/// Moving an interface takes its addresses away.
const PREPARE: &str = "
    ip netns add edge
    ip netns exec edge sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
    ip link set in0 netns edge
    ip link set out0 netns edge
    ip -n edge address add 192.0.2.1/24 dev in0
    ip -n edge address add 198.51.100.1/24 dev out0
    ip -n edge link set in0 up
    ip -n edge link set out0 up
    install -d -o 65532 /sys/fs/bpf/edge /var/lib/edge";

const RUN: &str = "podman run --detach --name edge --network ns:/run/netns/edge \
    --user 65532 --read-only --security-opt no-new-privileges \
    --cap-drop all --cap-add NET_ADMIN,NET_RAW,BPF,PERFMON,IPC_LOCK --device /dev/net/tun \
    --security-opt seccomp=/tmp/packaging/image/seccomp.json --security-opt unmask=/proc/sys \
    -v /etc/edge:/etc/twinpath:ro -v /sys/fs/bpf/edge:/sys/fs/bpf -v /var/lib/edge:/var/lib/twinpath \
    twinpath";
const INSIDE: &str = "podman exec edge twinpath";

fn status(machine: &Machine) -> Result<Status> {
    let json = machine.run(&format!("{INSIDE} status --json"))?;
    Ok(serde_json::from_str(&json)?)
}

fn start(machine: &Machine) -> Result<()> {
    machine.run(RUN)?;
    eventually("the container is ready", || {
        let state = machine.run("podman inspect --format {{.State.Status}} edge")?;
        anyhow::ensure!(state == "running", "the container has {state}");
        Ok(status(machine).is_ok())
    })
}

#[test]
fn forwards_unprivileged_on_interfaces_that_were_moved_in() -> Result<()> {
    require_root!();
    require_program!("podman");
    let network = Network::new()?;
    let Some(machine) = Machine::boot(&network.host)? else {
        return Ok(());
    };
    machine.put(checkout("packaging"), "/tmp")?;
    for licence in ["LICENSE-APACHE", "LICENSE-GPL-2.0", "LICENSE-MIT"] {
        machine.put(checkout(licence), "/tmp")?;
    }
    machine.put(PROGRAM, "/tmp/twinpath")?;
    machine.put(env!("CARGO_BIN_EXE_twinpath-bench"), "/tmp")?;
    machine
        .run("mkdir -p /etc/edge /var/lib/containers; mount -t tmpfs tmpfs /var/lib/containers")?;
    let conf = machine.path("/etc/containers/containers.conf");
    fs::write(conf, CONTAINERS_CONF)?;
    let mut config = Config::balancer("kernel").changing_the_host();
    config.dataplane += USUAL_FOLDERS;
    let config = config.to_string();
    fs::write(machine.path("/etc/edge/twinpath.toml"), config)?;
    machine.run("/tmp/packaging/build-image /tmp/twinpath twinpath")?;
    machine.run(PREPARE)?;

    start(&machine)?;
    let steady = Steady::start(&network.client, &SERVICES[..1])?;
    for placement in ["user", "kernel"] {
        machine.run(&format!("{INSIDE} placement set {placement}"))?;
        steady.advance()?;
    }
    machine.run(&format!("{INSIDE} reload"))?;
    let experiments = machine.run(&format!("{INSIDE} bench suite --list"))?;
    assert!(experiments.contains("macswap"), "{experiments}");
    network.send_blocked(5)?;
    eventually("the firewall has dropped five", || {
        let drops = status(&machine)?.details.drops;
        Ok(drops.get("firewall.rule") == Some(&5))
    })?;
    let engines = status(&machine)?.engines;
    assert!(engines.kernel.verdicts.forwarded > 0 && engines.user.verdicts.forwarded > 0);
    let setting = "ip netns exec edge cat /proc/sys/net/ipv4/ip_local_reserved_ports";
    assert_eq!(machine.run(setting)?, NAT_PORTS);

    let blocked = Blocked::start(&network)?;
    for signal in ["KILL", "USR2"] {
        let end = format!("podman kill --signal {signal} edge; podman wait edge; podman rm edge");
        machine.run(&end)?;
        steady.advance()?;
        network.tcp(SERVICES[0])?.backend()?;
        start(&machine)?;
        assert!(status(&machine)?.pinned.is_some_and(|it| it.adopted));
        steady.advance()?;
        blocked.held_through(signal)?;
    }
    steady.finish()?;

    machine.run("podman stop edge")?;
    blocked.wait_until_it_passes()?;
    let code = machine.run("podman inspect --format {{.State.ExitCode}} edge")?;
    assert_eq!((&*code, &*machine.run(setting)?), ("0", ""));
    Ok(())
}
