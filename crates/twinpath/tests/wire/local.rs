//! The experiments on local traffic.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use anyhow::Result;
use serde_json::Value;
use tempfile::NamedTempFile;
use twinpath_lab::{Namespace, Process, Veth, require_program, require_root};

use crate::ports::shell;
use crate::{BRIEFLY, alone, bench, cable, has, json, row};

/// A turn fails unless memcached has stored a thousand values. On a busy machine it may answer
/// nothing more in so short a trial.
#[track_caller]
fn assert_served(row: &Value, mode: &str) {
    assert!(row["mode"].as_str().unwrap().starts_with(mode), "{row}");
    assert!(row["values"]["requests.cpu_softirq"].is_array(), "{row}");
    for detail in ["requests.cpu", "requests.p99"] {
        assert_eq!(row["values"][detail].is_array(), has(row, "requests"));
    }
}

#[track_caller]
fn assert_skipped(row: &Value, why: &str) {
    let note = &row["notes"][0];
    assert_eq!(note["kind"], "skipped", "{row}");
    assert!(note["text"].as_str().unwrap().contains(why), "{row}");
}

#[test]
fn udp_reaches_a_socket_past_every_engine() -> Result<()> {
    require_root!();
    let _alone = alone();
    let args = format!("suite {BRIEFLY} --only local --mode xdp-sk,af-xdp-poll,split");
    let results = json(&mut bench(&Namespace::new()?, &args))?;
    assert_eq!(results["experiments"][0]["baseline"], "Linux");
    for contender in [
        "Linux",
        "twinpath xdp-sk",
        "twinpath af-xdp-poll",
        "twinpath split",
    ] {
        let row = row(&results, "local", contender);
        assert!(has(row, "flat_out"), "{row}");
    }
    Ok(())
}

#[test]
fn memcached_answers_past_every_engine() -> Result<()> {
    require_root!();
    require_program!("memcached");
    let _alone = alone();
    let args = format!("suite {BRIEFLY} --only memcached");
    let results = json(&mut bench(&Namespace::new()?, &args))?;
    let rows = [
        ("Linux", "no XDP"),
        ("twinpath xdp", "kernel"),
        ("twinpath af-xdp-poll", "user"),
        ("twinpath split", "split"),
    ];
    let rows = rows.map(|(contender, mode)| (row(&results, "memcached", contender), mode));
    for (row, mode) in rows {
        assert_served(row, mode);
    }
    assert!(rows.iter().any(|(row, _)| has(row, "requests")));
    Ok(())
}

#[test]
fn flows_are_spread_over_cores_or_a_note_says_why_not() -> Result<()> {
    require_root!();
    require_program!("memcached");
    let _alone = alone();
    let args = "suite --only memcached --mode split --repeats 1 --seconds 0.02 --json";
    let results = json(&mut bench(&Namespace::new()?, args))?;
    let row = |contender| row(&results, "memcached", contender);
    assert_served(row("Linux RPS"), "no XDP");
    assert_served(row("twinpath split RPS"), "split");
    assert_skipped(row("twinpath split RFS"), "RFS's table");
    assert_skipped(row("twinpath split by flow"), "the NIC cannot steer");
    Ok(())
}

#[test]
fn clients_and_a_load_reach_another_machine_whose_ports_come_back() -> Result<()> {
    require_root!();
    require_program!("memcached");
    require_program!("ip");
    let _alone = alone();
    let (driver, server) = (Namespace::without_ipv6()?, Namespace::without_ipv6()?);
    let _cable = cable(&driver, &server)?;
    let (near, far) = Veth::new().connect(&driver, "control", &server, "control")?;
    near.add_address("192.0.2.1/24")?;
    far.add_address("192.0.2.2/24")?;
    let look = || anyhow::Ok([shell(&driver, "ip -br a")?, shell(&server, "ip -br a")?]);
    let before = look()?;
    let mut secret = NamedTempFile::new()?;
    secret.write_all(b"nobody would guess this")?;

    let mut serve = bench(&server, "serve --port far --listen 192.0.2.2:7544");
    serve.arg("--secret-file").arg(secret.path());
    let mut process = Process::spawn(serve.stdout(Stdio::piped()))?;
    let mut log = BufReader::new(process.stdout.take().unwrap()).lines();
    assert!(log.next().unwrap()?.starts_with("listening"));
    let args = format!(
        "suite {BRIEFLY} --only memcached-mixed --mode split \
         --generator near --server 192.0.2.2:7544 --secret-file"
    );
    let results = json(bench(&driver, &args).arg(secret.path()))?;
    let split = row(&results, "memcached-mixed", "twinpath split");
    assert_served(split, "split");
    assert!(split["values"]["passed.loss"].is_array(), "{split}");
    let by_queue = row(&results, "memcached-mixed", "twinpath split by queue");
    assert_skipped(by_queue, "the NIC cannot steer");
    assert_eq!(look()?, before);
    Ok(())
}
