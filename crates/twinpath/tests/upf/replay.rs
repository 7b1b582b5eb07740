//! Other people's captures through `twinpath replay`, in both engines.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;
use twinpath_lab::{require_program, require_root, require_shared};

fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{complaint}");
    Ok(String::from_utf8(output.stdout)?)
}

/// Returns the report, and for each packet that `filter` admits its addresses, TEID and QFI.
fn replay(settings: &str, capture: &Path, filter: &str) -> Result<(Value, Vec<String>)> {
    let dir = tempfile::tempdir()?;
    let [config, kernel, user] = ["upf.toml", "kernel", "user"].map(|name| dir.path().join(name));
    let chain = "[[interface]]\nname = 'n3'\nchain = ['upf']\n";
    fs::write(
        &config,
        format!("{chain}[upf]\nmax_sessions = 9\n{settings}"),
    )?;
    let run = |engine| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_twinpath"));
        command.args(["replay", "--json", "--engine", engine, "-o", engine, "-c"]);
        output_of(command.args([&config, capture]).current_dir(&dir))
    };
    let report = run("user")?;
    assert_eq!(run("kernel")?, report);
    assert!(fs::read(kernel)? == fs::read(&user)?);

    let mut tshark = Command::new("tshark");
    tshark.args(["-n", "-T", "fields", "-E", "separator=/s", "-Y", filter]);
    for field in ["ip.dst", "gtp.teid", "gtp.ext_hdr.pdu_ses_con.qos_flow_id"] {
        tshark.args(["-e", field]);
    }
    let fields = output_of(tshark.arg("-r").arg(user))?;
    let lines = fields.lines().map(|line| line.trim().to_owned());
    Ok((serde_json::from_str(&report)?, lines.collect()))
}

#[test]
fn the_sessions_in_a_capture_carry_its_traffic() -> Result<()> {
    require_root!();
    require_program!("tshark");
    let capture = require_shared!("captures/free5gc.pcap");
    let settings = "n3 = '10.200.200.102'\nue_pools = '60.60.0.0/28'\n";
    let (report, packets) = replay(
        &format!("{settings}n4 = '10.200.200.101'"),
        &capture,
        "icmp",
    )?;
    assert_eq!(report["upf"]["sessions"], 1, "{report}");
    assert_eq!(report["upf"]["counts"]["pfcp.received"], 3);
    assert_eq!(report["upf"]["last_refusal"], Value::Null);
    assert_eq!(packets[0], "60.60.0.101");

    let (report, _) = replay(&format!("{settings}n4 = '192.0.2.1'"), &capture, "icmp")?;
    assert_eq!(report["upf"]["sessions"], 0);
    assert_eq!(report["forwarded"], 0);
    Ok(())
}

#[test]
fn a_static_session_unwraps_a_capture() -> Result<()> {
    require_root!();
    require_program!("tshark");
    let capture = require_shared!("captures/n3_example.pcap");
    let settings = "n3 = '10.200.11.70'\nue_pools = '10.0.255.0/24'\n[[upf.session]]\n\
                    ue = '10.0.255.2'\nteid = 0x40020125\npeer = '172.16.12.2'";
    let (report, packets) = replay(settings, &capture, "!gtp")?;
    assert_eq!([&report["forwarded"], &report["passed"]], [50, 42]);
    assert_eq!(packets, ["172.16.11.2"; 50]);
    Ok(())
}
