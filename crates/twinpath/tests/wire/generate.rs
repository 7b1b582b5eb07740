//! `bench generate`.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use twinpath_lab::{Namespace, require_root, scaled};

use crate::{alone, assert_refused, bench, cable, json, parsed};

#[test]
fn what_is_paced_comes_back_from_a_veth_of_its_own() -> Result<()> {
    require_root!();
    let _alone = alone();
    let args = "generate --rate 2k --seconds 0.25 --flows 100 --size 64,577,1518 --json";
    let report = json(&mut bench(&Namespace::new()?, args))?;
    let count = |field: &str| report[field].as_u64().unwrap();
    let due = count("sent") + count("missed") + count("refused");
    assert!((497..=500).contains(&due), "{report}");
    assert!(count("sent") > 0, "{report}");
    assert_eq!(count("received"), count("sent"), "{report}");
    assert_eq!(count("reordered"), 0, "{report}");
    let latency = |field: &str| report["latency_us"][field].as_f64().unwrap();
    assert!(0.0 < latency("min") && latency("min") < latency("max"));
    Ok(())
}

#[test]
fn loss_reordering_and_strays_are_counted_exactly() -> Result<()> {
    require_root!();
    let _alone = alone();
    let (near, far) = cable(&Namespace::without_ipv6()?, &Namespace::without_ipv6()?)?;
    let port = far.port()?;
    let args = "generate --port near --to 02:00:00:00:00:07 --rate 200 --seconds 2 --json \
                --gtpu 192.0.2.9 --size 200 --drop 30 --local 20";
    let mut command = bench(near.namespace(), args);
    let child = command.stdout(Stdio::piped()).spawn()?;

    let (mut passing, mut dropped, mut local) = (Vec::new(), Vec::new(), Vec::new());
    while passing.len() < 6 || dropped.is_empty() || local.is_empty() {
        let frame = port.recv(scaled(Duration::from_secs(30)))?;
        let frame = frame.context("the generator is silent")?;
        assert_eq!((&frame[..6], frame.len()), (&[2, 0, 0, 0, 0, 7][..], 196));
        // The outer destination, and the inner source.
        match (&frame[30..34], &frame[70..72]) {
            ([192, 0, 2, 9], [198, 18]) => passing.push(frame),
            ([192, 0, 2, 9], [100, 64]) => dropped.push(frame),
            ([192, 0, 2, 1], _) => local.push(frame),
            other => panic!("{other:?}"),
        }
    }
    for frame in [0, 3, 1, 2, 5].map(|at| &passing[at]) {
        port.send(frame)?;
    }
    port.send(&dropped[0])?;

    let report = parsed(child.wait_with_output()?)?;
    let count = |field: &str| report[field].as_u64().unwrap();
    let counts = ["received", "reordered", "unexpected"].map(count);
    assert_eq!(counts, [5, 2, 1], "{report}");
    assert_eq!(count("lost"), count("expected") - 5);
    assert!(count("expected") < count("sent"));
    Ok(())
}

#[test]
fn wrong_calls_say_what_would_do() -> Result<()> {
    require_root!();
    let namespace = Namespace::new()?;
    for (args, cause) in [
        ("generate --rate fast", "as 2500, 300k or 1.5M"),
        ("generate --seconds 4000", "0.02 to 3600"),
        ("generate --size 63", "64 to 1518 bytes"),
        ("generate --gtpu 192.0.2.1 --size 64", "108 to 1518 bytes"),
        ("generate --drop 60 --local 50", "exceed 100%"),
        ("generate --flows 0", "and not 0"),
        ("generate --port lo", "--to"),
        ("generate --port lo --to 2:0:0:0:0:1", "no Ethernet port"),
        ("generate --port nowhere --to 2:0:0:0:0:1", "nowhere"),
        ("io --ring 1000", "a power of two"),
        ("io --only rxpush", "rxdrop, txpush, l2fwd"),
        ("io --port lo", "--generator"),
        ("io -o /proc/none/results.json", "cannot write"),
    ] {
        assert_refused(&mut bench(&namespace, args), cause);
    }
    Ok(())
}
