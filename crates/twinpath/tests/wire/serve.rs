//! `bench serve`, driven from another namespace.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::time::Duration;

use anyhow::Result;
use twinpath_lab::{Namespace, Process, Signal, Veth, require_root};

use crate::{BRIEFLY, alone, assert_refused, bench, cable, has, json, row};

const SECRET: &str = "nobody would guess this";

#[test]
fn another_machine_drives_it_with_the_secret_and_not_without() -> Result<()> {
    require_root!();
    let _alone = alone();
    let (driver, server) = (Namespace::without_ipv6()?, Namespace::without_ipv6()?);
    let _cable = cable(&driver, &server)?;
    let (near, far) = Veth::new().connect(&driver, "control", &server, "control")?;
    near.add_address("192.0.2.1/24")?;
    far.add_address("192.0.2.2/24")?;
    let folder = tempfile::tempdir()?;
    for (name, text, mode) in [
        ("right", &format!("{SECRET}\n")[..], 0o600),
        ("edited", &format!("\u{feff}{SECRET}\r\n"), 0o600),
        ("wrong", "nobody would guess that", 0o600),
        ("short", "abc", 0o600),
        ("public", SECRET, 0o644),
    ] {
        fs::write(folder.path().join(name), text)?;
        fs::set_permissions(folder.path().join(name), Permissions::from_mode(mode))?;
    }
    let with = |namespace, args: &str, secret| {
        let mut command = bench(namespace, args);
        command.arg("--secret-file").arg(folder.path().join(secret));
        command
    };
    let serve = "serve --port far --listen 192.0.2.2:7544";
    assert_refused(&mut with(&server, serve, "short"), "16 to 4096 bytes");
    assert_refused(&mut with(&server, serve, "public"), "chmod 600");
    let everywhere = "serve --port far --listen 0.0.0.0:7544";
    assert_refused(&mut with(&server, everywhere, "right"), "every address");
    let own_port = "serve --port control --listen 192.0.2.2:7544";
    assert_refused(&mut with(&server, own_port, "right"), "is on control");

    let mut process = Process::spawn(with(&server, serve, "right").stdout(Stdio::piped()))?;
    let mut log = BufReader::new(process.stdout.take().unwrap()).lines();
    assert_eq!(log.next().unwrap()?, "listening on 192.0.2.2:7544");
    let io = format!("io {BRIEFLY} --wait poll --generator near --server 192.0.2.2:7544");
    assert_refused(&mut with(&driver, &io, "wrong"), "secrets differ");
    assert!(log.any(|line| line.unwrap().contains("the secrets differ")));

    let wire = far.port()?;
    let results = json(&mut with(&driver, &format!("{io} --no-peers"), "edited"))?;
    assert_eq!(results["machine"]["ports"][0], "far");
    assert_eq!(results["generator"]["ports"][0], "near");
    for task in ["rxdrop", "txpush", "l2fwd"] {
        assert!(has(row(&results, task, "twinpath poll"), "flat_out"));
    }
    let mut seen = Vec::new();
    while let Some(frame) = wire.recv(Duration::ZERO)? {
        seen.extend(frame);
    }
    let seen = String::from_utf8_lossy(&seen);
    assert!(seen.contains("describe") && !seen.contains(SECRET));

    let queues = format!("{io} --no-peers --only txpush --tx-queues 4");
    let results = json(&mut with(&driver, &queues, "right"))?;
    let note = &row(&results, "txpush", "twinpath poll")["notes"][0];
    assert_eq!(note["kind"], "skipped", "{note}");

    // More repeats than one message holds.
    let cost = "suite --only cost-nat --entries 50 --repeats 6 --seconds 0.05 --json";
    let cost = format!("{cost} --generator near --server 192.0.2.2:7544");
    let results = json(&mut with(&driver, &cost, "right"))?;
    let repeats = &row(&results, "cost-nat", "user")["values"]["hits"];
    assert_eq!(repeats.as_array().map(Vec::len), Some(6), "{results}");

    process.signal(Signal::SIGINT)?;
    assert!(process.wait_timeout(Duration::from_secs(30))?.success());
    Ok(())
}
