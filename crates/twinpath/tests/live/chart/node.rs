//! The chart on a real node: a guest with a kubelet and containerd, between a client and servers.
//!
//! All else runs outside the guest, at full speed, and reaches its three NICs through TAP devices.

use std::fs::{self, File};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use twinpath_core::status::Status;
use twinpath_lab::{Namespace, Process, require_program, require_root};

use super::control_plane::{API_ADDRESS, ControlPlane, Tools, workspace};
use crate::fixture::*;

const SERVICE: &str = SERVICES[0];
const WAIT: &str = "--wait --timeout 10m";

/// Like [`eventually`], at an emulated node's pace. An error counts as "not yet".
fn slowly(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    loop {
        let last = condition();
        if let Ok(true) = last {
            println!("{what}, after {:.0?}", began.elapsed());
            return Ok(());
        }
        ensure!(
            began.elapsed().as_secs() < 600,
            "waited in vain until {what}: {last:?}"
        );
        sleep(Duration::from_secs(2));
    }
}

/// Builds the program's image, and one for the pods' sandboxes, into archives.
fn build_images(tools: &Tools) -> Result<()> {
    let podman = "podman --root store --runroot run --storage-driver vfs --runtime runc \
                  --cgroup-manager cgroupfs --events-backend none";
    let in_home = |command: &mut Command, line: &str| {
        succeed(
            command
                .args(line.split_whitespace())
                .current_dir(tools.path("")),
        )
    };
    let mut build = Command::new(workspace().join("packaging/build-image"));
    in_home(build.arg(PROGRAM), &format!("twinpath {podman}"))?;

    let guests = succeed(Command::new(workspace().join("scripts/guest-fetch")).arg("latest"))?;
    fs::create_dir(tools.path("pause"))?;
    fs::copy(
        format!("{}/qemu/bin/busybox", guests.trim_end()),
        tools.path("pause/sleep"),
    )?;
    let recipe = "FROM scratch\nCOPY sleep /\nENTRYPOINT [\"/sleep\", \"1d\"]\n";
    fs::write(tools.path("pause/Containerfile"), recipe)?;
    for words in [
        "build -t pause pause",
        "save -o pause.tar pause",
        "save -o twinpath.tar twinpath",
    ] {
        in_home(&mut Command::new("env"), &format!("{podman} {words}"))?;
    }
    Ok(())
}

fn boot(cluster: &ControlPlane) -> Result<Process> {
    let mut guest = cluster.namespace.command(workspace().join("scripts/guest"));
    guest.args(["-t", "3600", "-m", "3072"]);
    for n in 0..3 {
        run(
            &cluster.namespace,
            &format!("ip tuntap add tap{n} mode tap"),
        )?;
        let tap = format!("tap,id=n{n},ifname=tap{n},script=no,downscript=no,vnet_hdr=off");
        let nic = format!(
            "virtio-net-pci,netdev=n{n},romfile=,disable-legacy=on,iommu_platform=on,\
             rx_queue_size=1024"
        );
        guest.args(["-q", "-netdev", "-q", &tap, "-q", "-device", "-q", &nic]);
    }
    let script = workspace().join("crates/twinpath/tests/live/chart/node.sh");
    let tools = &cluster.tools;
    guest
        .arg("latest")
        .args([&script, &tools.bin, &tools.path("")]);
    let log = File::create(tools.path("guest.log"))?;
    println!("the node's log is {}", tools.path("guest.log").display());
    Process::spawn(guest.stdout(log.try_clone()?).stderr(log))
}

/// A namespace at the far end of the guest's NIC behind `tap`, which QEMU has opened already.
fn beyond(cluster: &ControlPlane, tap: &str, subnet: Subnet) -> Result<Namespace> {
    let namespace = Namespace::without_ipv6()?;
    let inside = Process::spawn(namespace.command("sleep").arg("60"))?;
    run(
        &cluster.namespace,
        &format!("ip link set {tap} netns {}", inside.id()),
    )?;
    let link = namespace.link(tap)?;
    link.set_up()?;
    for number in [2, 3] {
        link.add_address(&format!("{}{number}/24", subnet[0]))?;
    }
    namespace.add_route("0.0.0.0/0", &format!("{}1", subnet[0]))?;
    Ok(namespace)
}

fn values(placement: &str, list: &str) -> Value {
    let interface =
        |name| format!("[[interface]]\nname = '{name}'\nchain = ['firewall', 'balancer']\n");
    // No traffic meets the NAT, for which the pod must change a sysctl.
    let config = format!(
        "dataplane = {{ placement = '{placement}', max_sessions = 10_000 }}\n\
         firewall.rules = ['include list']\n\
         nat = {{ inside = '100.64.0.0/24', addresses = '198.51.100.1', ports = '{NAT_PORTS}', \
         outside_interfaces = ['out0'] }}\n{}{}{}",
        interface("in0").replace("r']", "r', 'nat']"),
        interface("out0").replace("['f", "['nat', 'f"),
        service(SERVICE, &BACKENDS[0])
    );
    json!({
        "image": {"repository": "localhost/twinpath", "tag": "latest", "pullPolicy": "Never"},
        "config": config, "files": {"list": list}, "startupSeconds": 600,
    })
}

/// The uid of the release's one pod, once that is ready and has never been restarted.
fn ready_pod(cluster: &ControlPlane) -> Result<Value> {
    let mut pod = Value::Null;
    slowly("a pod is ready", || {
        pod = cluster.get("pods -l app.kubernetes.io/name=twinpath")?["items"][0].take();
        Ok(pod["status"]["containerStatuses"][0]["ready"] == true)
    })?;
    let container = &pod["status"]["containerStatuses"][0];
    ensure!(
        container["restartCount"] == 0,
        "it was restarted: {container}"
    );
    Ok(pod["metadata"]["uid"].take())
}

fn exercise(cluster: &ControlPlane) -> Result<()> {
    let (client, servers) = (
        beyond(cluster, "tap1", FRONT)?,
        beyond(cluster, "tap2", BACK)?,
    );
    let _servers = Servers::on(&servers, (0..).zip(BACKENDS[0]))?;
    let answers = |address| {
        let udp = Udp::connect(&client, address)?;
        udp.0.set_read_timeout(Some(Duration::from_secs(3)))?;
        anyhow::Ok(udp.echo(16).is_ok())
    };
    let log = || cluster.run("kubectl logs daemonset/twinpath-edge");
    let status = || {
        let line =
            "kubectl exec daemonset/twinpath-edge -- twinpath status --json --name default.edge";
        anyhow::Ok(serde_json::from_str::<Status>(&cluster.run(line)?)?)
    };
    let upgrade = |values| cluster.helm(&format!("upgrade --install edge {WAIT}"), &values);

    upgrade(values("kernel", "192.0.2.99"))?;
    let first = ready_pod(cluster)?;
    println!("{}", log()?);
    ensure!(log()?.contains(NAT_PORTS));
    slowly("the service answers", || answers(SERVICE))?;
    ensure!(answers(BACKENDS[0][0])? && answers(BACKENDS[0][1])?);
    let steady = Steady::start(&client, &[SERVICE])?;

    upgrade(values("kernel", "dorp"))
        .err()
        .context("a bad rule was installed")?;
    ensure!(
        cluster
            .run("kubectl logs twinpath-edge-check")?
            .contains("dorp")
    );
    let list = "drop udp to 198.51.100.3";
    upgrade(values("kernel", list))?;
    slowly("the new rule holds", || Ok(!answers(BACKENDS[0][1])?))?;
    ensure!(ready_pod(cluster)? == first, "the pod was replaced");

    cluster.run("kubectl delete pod -l app.kubernetes.io/name=twinpath")?;
    ensure!(answers(SERVICE)? && !answers(BACKENDS[0][1])?);
    ensure!(ready_pod(cluster)? != first, "the pod is the old one");
    println!("{}", log()?);
    steady.advance()?;
    steady
        .finish()
        .context("while the pod was reloaded and deleted")?;

    upgrade(values("user", list))?;
    slowly("the user engine has the chains", || {
        Ok(log()?.contains("reloaded"))
    })?;
    Tcp::connect(&client, SERVICE)?.exchange(50_000, 50_000)?;
    let status = status()?;
    ensure!(status.engines.user.verdicts.forwarded > 0);
    ensure!(status.interfaces[0].sockets == "zero-copy");

    let uninstall = || {
        cluster.run(&format!("helm uninstall edge {WAIT}"))?;
        slowly("the pods have gone", || {
            Ok(cluster.get("pods")?["items"] == json!([]))
        })
    };
    uninstall()?;
    ensure!(answers(SERVICE)? && !answers(BACKENDS[0][1])?);
    let mut leaving = values("kernel", list);
    leaving["node"]["onStop"] = "detach".into();
    upgrade(leaving)?;
    uninstall()?;
    ensure!(!answers(SERVICE)? && answers(BACKENDS[0][1])?);

    let mut own_network = values("kernel", list);
    own_network["mode"] = "multus".into();
    own_network["multus"]["networks"] = json!([{"name": "unread", "interface": "in0"}]);
    own_network["userEngine"] = false.into();
    own_network["check"] = false.into();
    upgrade(own_network)?;
    ready_pod(cluster)?;
    let log = cluster.run("kubectl logs deployment/twinpath-edge")?;
    println!("{log}");
    ensure!(log.contains(NAT_PORTS));
    Tcp::connect(&client, SERVICE)?.exchange(50_000, 50_000)?;
    ensure!(answers(BACKENDS[0][0])? && !answers(BACKENDS[0][1])?);
    Ok(())
}

#[test]
#[ignore = "takes minutes: `make test-node` runs it"]
fn a_pod_forwards_reloads_and_is_replaced_without_loss() -> Result<()> {
    require_root!();
    require_program!("podman");
    let Some(tools) = Tools::find()? else {
        return Ok(());
    };
    build_images(&tools)?;
    let mut cluster = ControlPlane::start(tools)?;
    let _guest = boot(&cluster)?;
    let tap = cluster.namespace.link("tap0")?;
    tap.add_address(&format!("{API_ADDRESS}/24"))?;
    tap.set_up()?;
    let alone = "--kubeconfig kubeconfig --leader-elect=false --secure-port 0";
    cluster.spawn(&format!("kube-scheduler {alone}"))?;
    cluster.spawn(&format!(
        "kube-controller-manager {alone} --controllers daemonset,deployment,replicaset,garbagecollector"
    ))?;
    let ready = "kubectl wait --for condition=Ready node/guest";
    let outcome = slowly("the node is ready", || cluster.run(ready).map(|_| true))
        .and_then(|()| exercise(&cluster));
    if outcome.is_err() {
        for line in [
            "kubectl describe pods",
            "kubectl logs --tail -1 -l app.kubernetes.io/name=twinpath --previous",
            "kubectl logs --tail -1 -l app.kubernetes.io/name=twinpath",
        ] {
            println!("{}", cluster.run(line).unwrap_or_default());
        }
        println!("{}", fs::read_to_string(cluster.tools.path("guest.log"))?);
    }
    outcome
}
