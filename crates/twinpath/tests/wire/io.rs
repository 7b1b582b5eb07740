//! `bench io` on its own veths.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;
use std::{env, fs};

use anyhow::Result;
use serde_json::Value;
use twinpath_lab::{Namespace, Process, Signal, require_program, require_root};

use crate::{BRIEFLY, alone, bench, has, json, row};

#[test]
fn every_task_runs_in_every_waiting_mode() -> Result<()> {
    require_root!();
    let _alone = alone();
    let args = format!("io {BRIEFLY} --no-peers");
    let results = json(&mut bench(&Namespace::new()?, &args))?;
    assert_eq!(results["machine"]["driver"], "veth");
    for contender in ["twinpath poll", "twinpath spin", "twinpath busy-poll"] {
        for task in ["rxdrop", "txpush", "l2fwd"] {
            let row = row(&results, task, contender);
            assert!(has(row, "flat_out"), "{row}");
            assert_eq!(row["values"]["rfc2544"].is_array(), task != "txpush");
            assert!(row["values"]["flat_out.cpu_softirq"].is_array(), "{row}");
        }
    }
    Ok(())
}

#[test]
fn the_options_reach_the_sockets() -> Result<()> {
    require_root!();
    let _alone = alone();
    let args = "io --only l2fwd --wait poll --no-peers --repeats 2 --seconds 0.02 --json \
                --batch 8 --ring 256 --tx-queues 2 --no-need-wakeup --no-huge-pages \
                --core other --size 1518 --flows 1000";
    let results = json(&mut bench(&Namespace::new()?, args))?;
    let row = row(&results, "l2fwd", "twinpath poll");
    assert_eq!(row["mode"], "AF_XDP copy, normal pages");
    assert_eq!(row["values"]["zero_loss"].as_array().map(Vec::len), Some(2));
    Ok(())
}

#[test]
fn testpmd_and_xdp_run_beside_us() -> Result<()> {
    require_root!();
    require_program!("dpdk-testpmd");
    require_program!("xdp-bench");
    let _alone = alone();
    let args = format!("io {BRIEFLY} --wait spin");
    let results = json(&mut bench(&Namespace::new()?, &args))?;
    for task in ["rxdrop", "txpush", "l2fwd"] {
        assert!(has(row(&results, task, "testpmd spin"), "flat_out"));
    }
    for task in ["rxdrop", "l2fwd"] {
        assert!(has(row(&results, task, "bare XDP"), "flat_out"));
        let row = row(&results, task, "xdp-bench");
        let why = row["notes"][0]["text"].as_str().unwrap_or_default();
        assert!(
            has(row, "flat_out") || why.contains("does not load"),
            "{row}"
        );
    }
    Ok(())
}

#[test]
fn ctrl_c_keeps_what_was_measured_and_absent_peers_get_a_note() -> Result<()> {
    require_root!();
    let _alone = alone();
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("results.json");
    let args = "io --only txpush,l2fwd --wait poll --repeats 1 --seconds 0.3 -o";
    let mut command = bench(&Namespace::new()?, args);
    command.arg(&file).env("PATH", env::temp_dir().join("none"));
    let mut process = Process::spawn(command.stdout(Stdio::piped()))?;
    let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
    let note = "testpmd spin: skipped: dpdk-testpmd is not installed";
    assert!(lines.any(|line| line.unwrap().contains(note)));
    process.signal(Signal::SIGINT)?;
    assert_eq!(
        process.wait_timeout(Duration::from_secs(30))?.code(),
        Some(1)
    );

    let results: Value = serde_json::from_slice(&fs::read(&file)?)?;
    assert_eq!(results["complete"], false);
    assert!(has(row(&results, "txpush", "twinpath poll"), "flat_out"));
    assert_eq!(fs::read_dir(folder.path())?.count(), 1);
    Ok(())
}

#[test]
fn a_ring_that_outlasts_the_trial_draws_a_note() -> Result<()> {
    require_root!();
    let _alone = alone();
    let args =
        "io --quick --repeats 1 --seconds 0.02 --json --only rxdrop --wait poll --ring 32768";
    let results = json(&mut bench(&Namespace::new()?, args))?;
    let notes = |contender| row(&results, "rxdrop", contender)["notes"].to_string();
    assert!(notes("twinpath poll").contains("in the ring"), "{results}");
    assert!(!notes("bare XDP").contains("in the ring"), "{results}");
    Ok(())
}
