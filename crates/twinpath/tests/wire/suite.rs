//! `bench suite`, on instances in every mode that a veth has.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, io};

use anyhow::Result;
use serde_json::Value;
use twinpath_lab::{Namespace, Process, Signal, require_root, wait_until};

use crate::{BRIEFLY, alone, assert_refused, bench, has, json, row};

const CONTROL: &str = "/run/twinpath";

fn suite(args: &str) -> Result<Value> {
    let args = format!("suite {BRIEFLY} --no-peers {args}");
    json(&mut bench(&Namespace::new()?, &args))
}

/// An experiment's rows, after a check that all have `metric`.
#[track_caller]
fn measured<'a>(results: &'a Value, experiment: &str, metric: &str) -> &'a [Value] {
    let mut outcomes = results["experiments"].as_array().unwrap().iter();
    let outcome = outcomes.find(|it| it["name"] == experiment).unwrap();
    let rows = outcome["rows"].as_array().unwrap();
    assert!(rows.iter().all(|row| has(row, metric)), "{outcome}");
    rows
}

fn points(rows: &[Value]) -> Vec<f64> {
    rows.iter().filter_map(|row| row["at"].as_f64()).collect()
}

#[test]
fn the_sweeps_have_figures_in_both_engines() -> Result<()> {
    require_root!();
    let _alone = alone();
    let results =
        suite("--only drop,macswap,cpu,memory,router,firewall,blocklist,balancer --entries 3000")?;
    for (experiment, at) in [
        ("drop", &[][..]),
        ("macswap", &[]),
        ("router", &[]),
        ("cpu", &[1.0, 1.0, 256.0, 256.0]),
        ("memory", &[16.0, 16.0, 131072.0, 131072.0]),
        ("firewall", &[3000.0; 2]),
        ("blocklist", &[3000.0; 2]),
        ("balancer", &[3000.0; 2]),
    ] {
        let rows = measured(&results, experiment, "flat_out");
        assert_eq!(points(rows), at);
        assert!(rows.iter().all(|row| row["values"]["rfc2544"].is_array()));
        assert_eq!(rows[0]["mode"], "kernel, native XDP");
        assert_eq!(rows[1]["mode"], "user, native XDP, copy, poll");
    }
    Ok(())
}

#[test]
fn the_flood_meets_both_engines_at_once() -> Result<()> {
    require_root!();
    let _alone = alone();
    let results = suite("--only flood --mode hybrid")?;
    let rows = measured(&results, "flood", "flat_out");
    assert_eq!(points(rows), [0.0, 90.0]);
    assert_eq!(rows[1]["mode"], "hybrid, native XDP, copy, poll");
    Ok(())
}

#[test]
fn latency_has_percentiles_and_cores_are_added() -> Result<()> {
    require_root!();
    let _alone = alone();
    let results = suite("--only latency,cores --mode af-xdp-poll")?;
    for load in ["latency", "half_load"] {
        let values = &measured(&results, "latency", &format!("{load}.p50"))[0]["values"];
        let delays = ["p50", "p99", "p99_9"].map(|it| values[format!("{load}.{it}")][0].as_f64());
        assert!(delays.is_sorted(), "{values}");
    }
    assert_eq!(points(measured(&results, "cores", "flat_out")), [1.0, 2.0]);
    Ok(())
}

#[test]
fn every_mode_idles_as_asked_or_is_skipped() -> Result<()> {
    require_root!();
    let _alone = alone();
    let results = suite("--only idle")?;
    let row = |mode| row(&results, "idle", &format!("twinpath {mode}"));
    for (mode, runs_as) in [
        ("xdp", "kernel, native XDP"),
        ("af-xdp", "user, native XDP, copy, spin"),
        ("af-xdp-poll", "user, native XDP, copy, poll"),
        ("xdp-sk", "kernel, native XDP, copy, poll"),
        ("hybrid", "hybrid, native XDP, copy, poll"),
        ("split", "split, native XDP, copy, poll"),
    ] {
        assert_eq!(row(mode)["mode"], runs_as);
        assert!(row(mode)["values"]["idle"][0].is_number(), "{}", row(mode));
    }
    assert!(has(row("af-xdp"), "idle"));
    for mode in ["af-xdp-sysc", "xdp-sk-sysc"] {
        let note = &row(mode)["notes"][0];
        assert_eq!(note["kind"], "skipped");
        assert_eq!(note["text"], "a veth cannot be busy-polled");
    }
    Ok(())
}

/// The names in `folder` that begin with `prefix`.
fn names(folder: &Path, prefix: &str) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    names.filter(|name| name.starts_with(prefix)).collect()
}

#[test]
fn ctrl_c_leaves_nothing_of_the_instance() -> Result<()> {
    require_root!();
    let _alone = alone();
    let (temporary, control) = (tempfile::tempdir()?, Path::new(CONTROL));
    let args = "suite --only blocklist --entries 10 --mode af-xdp-poll --no-peers --seconds 60";
    let mut command = bench(&Namespace::new()?, args);
    command.env("TMPDIR", temporary.path());
    let mut process = Process::spawn(command.stdout(Stdio::null()).stderr(Stdio::null()))?;
    let prefix = format!("bench-{}-", process.id());
    let patience = Duration::from_secs(30);
    assert!(wait_until(patience, || names(control, &prefix).len() == 2));
    let lock = names(control, &prefix)[0].replace(".sock", ".lock");
    let instance = Path::new("/proc").join(fs::read_to_string(control.join(lock))?);
    assert!(instance.exists());
    assert_eq!(names(temporary.path(), "twinpath-bench-").len(), 1);

    process.signal(Signal::SIGINT)?;
    assert_eq!(process.wait_timeout(patience)?.code(), Some(1));
    assert!(!instance.exists());
    assert_eq!(names(control, &prefix), [""; 0]);
    assert_eq!(names(temporary.path(), ""), [""; 0]);
    Ok(())
}

#[test]
fn an_instance_that_leaves_its_mode_fails() -> Result<()> {
    require_root!();
    let _alone = alone();
    let args = "suite --only drop --mode af-xdp-poll --no-peers --repeats 100";
    let mut command = bench(&Namespace::new()?, args);
    let mut process = Process::spawn(command.stdout(Stdio::piped()).stderr(Stdio::null()))?;
    let prefix = format!("bench-{}-", process.id());
    assert!(wait_until(Duration::from_secs(60), || {
        let files = names(Path::new(CONTROL), &prefix);
        for name in files.iter().filter_map(|it| it.strip_suffix(".sock")) {
            // Its turn may be over, and then the next one is moved.
            let _ = Command::new(env!("CARGO_BIN_EXE_twinpath"))
                .args(["placement", "set", "kernel", "--name", name])
                .output();
        }
        process.try_wait().unwrap().is_some()
    }));
    let table = io::read_to_string(process.stdout.take().unwrap())?;
    assert!(table.contains("FAILED: it runs as `kernel"), "{table}");
    assert_eq!(process.wait()?.code(), Some(1));
    Ok(())
}

#[test]
fn it_lists_its_experiments_and_refuses_what_it_cannot_run() -> Result<()> {
    require_root!();
    let namespace = Namespace::new()?;
    let list = String::from_utf8(bench(&namespace, "suite --list").output()?.stdout)?;
    assert!(list.lines().any(|it| it.starts_with("flood ")), "{list}");
    for (args, cause) in [
        ("--only firewal", "there is no experiment \"firewal\""),
        ("--mode dpdk", "af-xdp-poll"),
        ("--only drop --mode hybrid", "no such mode applies to drop"),
        ("--only firewall --entries 0", "1 to 8000000 rules"),
        ("--entries 5000000", "1 to 4000000 blocked sources"),
    ] {
        assert_refused(&mut bench(&namespace, &format!("suite {args}")), cause);
    }
    Ok(())
}
