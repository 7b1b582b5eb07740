//! `twinpath bench functions`. It checks its own verdicts and counts; no test judges its speed.

use std::process::{Command, Output};

use anyhow::{Result, ensure};
use serde_json::Value;
use twinpath_lab::require_root;

fn bench(args: &[&str]) -> Result<Output> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_twinpath"));
    Ok(command.args(["bench", "functions"]).args(args).output()?)
}

fn quick(args: &[&str]) -> Result<String> {
    let output = bench(&[&["--quick"], args].concat())?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// JSON has no numbers but finite ones.
fn is_positive(figure: &Value) -> bool {
    figure.as_f64().is_some_and(|figure| figure > 0.0)
}

#[test]
fn every_workload_gives_its_figures() -> Result<()> {
    require_root!();
    let report: Value = serde_json::from_str(&quick(&["--json"])?)?;
    let rows = report["rows"].as_array().unwrap();
    let entries = |workload: &str| -> Vec<_> {
        let rows = rows.iter().filter(|row| row["workload"] == workload);
        rows.map(|row| row["entries"].as_u64().unwrap()).collect()
    };
    for workload in ["firewall-exact", "balancer", "balancer-snat", "nat"] {
        assert_eq!(entries(workload), [1, 1, 1000, 1000, 10_000, 10_000]);
    }
    assert_eq!(entries("balancer-dsr"), [1, 1000, 10_000]);
    for workload in ["tcp-balancer", "tcp-dsr", "tcp-nat", "firewall-added"] {
        assert_eq!(entries(workload), [1000, 1000, 10_000, 10_000]);
    }
    for workload in [
        "router",
        "firewall-tracked",
        "ipv6-prefixes",
        "ipv6-balancer",
        "vlan-balancer",
        "new-sessions",
        "chain-nat",
        "chain-upf",
    ] {
        assert_eq!(entries(workload), [1000, 10_000]);
    }
    assert_eq!(entries("firewall-prefixes"), [10_000; 3]);
    assert_eq!(entries("firewall-ranges"), [100; 3]);
    for workload in ["upf-uplink", "upf-downlink"] {
        assert_eq!(entries(workload), [1, 8000]);
    }
    for row in rows {
        // These are differences of two times, which a busy machine can take below zero.
        for column in ["baseline_ns", "kernel_ns", "user_ns", "single_kernel_ns"] {
            assert!(row[column].is_f64(), "{row}");
        }
    }
    let listed = |part: &str, fields: [&str; 2]| -> Vec<_> {
        let rows = report[part].as_array().unwrap().iter();
        let words = rows.map(|row| fields.map(|field| row[field].as_str().unwrap()));
        words.map(|words| words.join(" ")).collect()
    };
    assert_eq!(
        listed("block_list", ["traffic", "engine"]),
        ["hits kernel", "hits user", "misses kernel", "misses user"]
    );
    let shared = "firewall-exact balancer nat upf-uplink upf-downlink upf-both".split(' ');
    let in_both = shared.flat_map(|name| [format!("{name} kernel"), format!("{name} user")]);
    assert_eq!(
        listed("cores", ["workload", "engine"]),
        in_both.collect::<Vec<_>>()
    );
    for (part, field) in [("block_list", "prefixes_ns"), ("cores", "alone_ns")] {
        assert!(report[part][0][field].is_f64(), "{part}: {report}");
    }
    for (part, field) in [
        ("loading", "seconds"),
        ("loading", "bytes_per_rule"),
        ("setup", "sessions_per_second"),
        ("setup", "table_bytes_per_session"),
        ("setup", "process_bytes_per_session"),
    ] {
        assert!(
            is_positive(&report[part][field]),
            "{part}.{field}: {report}"
        );
    }
    Ok(())
}

#[test]
fn a_workload_and_its_size_can_be_chosen() -> Result<()> {
    require_root!();
    let text = quick(&["--only", "upf-up", "--entries", "77", "--repeats", "2"])?;
    let (heading, table) = text.split_once("\nworkload").unwrap();
    assert!(heading.contains("For upf rows the baseline is"), "{text}");
    let rows = table.lines().skip(1);
    let rows: Vec<Vec<_>> = rows
        .map(|row| row.split_whitespace().take(2).collect())
        .collect();
    assert_eq!(rows, [["upf-uplink", "77"]; 2], "{text}");
    Ok(())
}

#[test]
fn wrong_calls_say_what_would_do() -> Result<()> {
    for (args, help) in [
        (["--only", "upf-sideways"], "upf-uplink, upf-downlink"),
        (["--entries", "0"], "1..=8000000"),
        (["--entries", "8000001"], "1..=8000000"),
    ] {
        let output = bench(&args)?;
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
        assert!(String::from_utf8(output.stderr)?.contains(help), "{args:?}");
    }
    Ok(())
}
