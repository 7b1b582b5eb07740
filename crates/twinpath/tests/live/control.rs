//! The commands, and who may give them.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use serde_json::Value;
use twinpath_lab::{Namespace, Signal, require_program, require_root};

use crate::fixture::*;

in_both_placements!(status_has_the_documented_fields, the_owner_need_not_be_root);

const NOBODY: u32 = 65534;

fn status_has_the_documented_fields(placement: &'static str) -> Result<()> {
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer(placement))?;
    net.use_services()?;
    // From a namespace that is neither the instance's nor the machine's.
    let mut command = net.client.command(PROGRAM);
    command.args(["status", "--json", "--name", &twinpath.file.name]);
    let status: Value = serde_json::from_str(&succeed(&mut command)?)?;
    assert_eq!(status["placement"], placement);
    assert_eq!(status["active"], placement);
    assert_eq!(status["reason"], "that was asked for");
    let packets = |engine: &str| status["engines"][engine]["packets"].as_u64().unwrap();
    assert!(packets(placement) >= 60, "{status}");
    assert!(
        packets("kernel") + packets("user") - packets(placement) < 20,
        "{status}"
    );

    let text = succeed(&mut twinpath.command("status"))?;
    assert!(text.contains(&format!("active {placement}")), "{text}");
    assert!(text.contains(BACKENDS[0][0]), "{text}");
    Ok(())
}

#[test]
fn auto_is_the_kernel_on_a_veth() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::balancer("auto"))?;
    let status = twinpath.status()?;
    assert_eq!(
        (&*status.placed.placement, &*status.placed.active),
        ("auto", "kernel")
    );
    assert!(status.placed.reason.contains("zero-copy"));
    assert_eq!(status.interfaces[0].sockets, "closed");
    twinpath.place("user")?;
    assert!(
        twinpath
            .place("auto")?
            .contains("placement auto, active kernel")
    );
    Ok(())
}

#[test]
fn a_closed_pipe_draws_no_error() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::chain("kernel", &[]))?;
    for words in ["status", "status --json", "placement"] {
        let (reader, writer) = nix::unistd::pipe2(nix::fcntl::OFlag::O_CLOEXEC)?;
        drop(reader);
        let output = twinpath
            .command(words)
            .stdout(Stdio::from(writer))
            .output()?;
        assert_eq!(String::from_utf8(output.stderr)?, "");
    }
    Ok(())
}

#[test]
fn wrong_calls_and_absent_instances_are_told_apart() -> Result<()> {
    let call = |words: &str| Command::new(PROGRAM).args(words.split(' ')).output();
    let name = format!("absent-{}", fastrand::u64(..));
    for words in ["status", "reload", "placement set user"] {
        let output = call(&format!("{words} --name {name}"))?;
        assert_fails(&output, &[&name, "help: start it with `twinpath run"]);
    }
    let sideways = format!("placement set sideways --name {name}");
    for words in ["run", "stauts", "status --name a/b", &sideways] {
        assert_eq!(call(words)?.status.code(), Some(2), "{words}");
    }
    Ok(())
}

#[test]
fn garbage_on_the_socket_is_refused() -> Result<()> {
    require_root!();
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::chain("kernel", &[]))?;
    let connect = || UnixStream::connect(format!("/run/twinpath/{}.sock", twinpath.file.name));
    let _silent = connect()?;
    let garbage: [&[u8]; 6] = [
        b"",
        b"status\n",
        b"\xff\xfe\0\n",
        b"{\"command\":\"dance\"}\n",
        b"{\"command\":\"set_placement\",\"placement\":\"sideways\"}\n",
        &[b'['; 100_000],
    ];
    for bytes in garbage {
        let (mut stream, mut reply) = (connect()?, Vec::new());
        // The instance hangs up on a request that is too long, and may be the quicker.
        let _ = stream
            .write_all(bytes)
            .and(stream.shutdown(Shutdown::Write));
        let _ = stream.read_to_end(&mut reply);
        let reply: Value = serde_json::from_slice(&reply)?;
        assert_eq!(reply["reply"], "error", "{reply}");
    }
    assert_eq!(twinpath.status()?.placed.active, "kernel");
    Ok(())
}

/// The program as `user` with `capabilities`. It is a copy beside `file`, where anyone may run it.
pub fn program_as(
    host: &Namespace,
    file: &ConfigFile,
    user: u32,
    capabilities: &str,
) -> Result<Command> {
    let copy = file.beside("twinpath");
    if !copy.exists() {
        succeed(Command::new("install").arg(PROGRAM).arg(&copy))?;
    }
    // Distributions let anyone open /dev/net/tun, and some containers do not.
    let script = "mount -t tmpfs net /dev/net && mknod -m 666 /dev/net/tun c 10 200 && exec \"$@\"";
    let mut command = host.command("unshare");
    command.args(["--mount", "sh", "-c", script, "sh", "setpriv"]);
    command.args(["--clear-groups", "--pdeathsig=keep"]);
    command.args(["reuid", "regid"].map(|id| format!("--{id}={user}")));
    command.args(["inh", "ambient"].map(|set| format!("--{set}-caps={capabilities}")));
    command.arg(copy);
    Ok(command)
}

#[test]
fn other_users_are_refused() -> Result<()> {
    require_root!();
    require_program!("setpriv");
    let net = Network::new()?;
    let twinpath = Instance::start(&net.host, &Config::chain("kernel", &[]))?;
    for words in ["status", "reload", "placement set user"] {
        let mut command = program_as(&net.host, &twinpath.file, NOBODY, "-all")?;
        command
            .args(words.split(' '))
            .args(["--name", &twinpath.file.name]);
        assert_fails(
            &command.output()?,
            &["only root and its owner", "help: run this with sudo"],
        );
    }
    assert_eq!(twinpath.status()?.placed.active, "kernel");
    Ok(())
}

fn the_owner_need_not_be_root(placement: &'static str) -> Result<()> {
    require_program!("setpriv");
    let net = Network::new()?;
    let file = ConfigFile::new(&Config::balancer(placement))?;
    let capabilities = "+net_admin,+net_raw,+bpf,+perfmon,+ipc_lock";
    // As the unit does. A kernel without iptables-legacy has no such files.
    let lists = ["ip", "ip6"].map(|it| format!("/proc/net/{it}_tables_names"));
    let mut chgrp = net.host.command("chgrp");
    chgrp
        .args(["-f", &NOBODY.to_string()])
        .args(lists)
        .status()?;
    let program = program_as(&net.host, &file, NOBODY, capabilities)?;
    let mut twinpath = Instance::start_with(program, file)?;
    net.warm()?;
    twinpath.carries(placement, || net.use_services())?;
    let mut owner = program_as(&net.client, &twinpath.file, NOBODY, "-all")?;
    succeed(owner.args(["reload", "--name", &twinpath.file.name]))?;
    assert!(twinpath.stop(Signal::SIGTERM)?.success());
    Ok(())
}

#[test]
fn a_missing_privilege_is_named() -> Result<()> {
    require_root!();
    require_program!("setpriv");
    let net = Network::new()?;
    let file = ConfigFile::new(&Config::balancer("user"))?;
    for (capabilities, said) in [
        ("-all", ["CAP_NET_ADMIN, CAP_BPF", "help: run it with sudo"]),
        ("+net_admin,+bpf,+perfmon", ["CAP_NET_RAW", "setcap"]),
    ] {
        let program = program_as(&net.host, &file, NOBODY, capabilities)?;
        assert_fails(&file.refused_by(program)?, &said);
    }
    Ok(())
}
