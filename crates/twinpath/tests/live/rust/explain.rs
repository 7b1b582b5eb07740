//! `explain`, which must not touch a running function's state.

use serde_json::{Value, json};

use super::*;

const QUESTION: &str = "explain udp 192.0.2.2 192.0.2.1:7 --json";

#[test]
fn a_configuration_runs_one() -> Result<()> {
    let file = ConfigFile::new(&config("auto", &["firewall", "probe"]))?;
    let mut command = probe::program(None);
    command.args(QUESTION.split(' ')).arg("-c");
    let said: Value = serde_json::from_str(&succeed(command.arg(file.beside("twinpath.toml")))?)?;
    assert_eq!(said["steps"][1]["events"], json!(["udp"]));
    assert_eq!(said["outcome"], "linux");
    Ok(())
}

#[test]
fn an_instance_stops_at_one() -> Result<()> {
    twinpath_lab::require_root!();
    let net = Network::new()?;
    let twinpath = start(&net.host, &config("kernel", &["firewall", "probe"]))?;
    let said: Value = serde_json::from_str(&succeed(&mut twinpath.command(QUESTION))?)?;
    assert_eq!(said["steps"][0]["rule"]["rule"], "allow udp");
    assert_eq!(said["steps"][1]["verdict"], "not_run");
    assert_eq!(said["outcome"], "unknown");
    assert_eq!(twinpath.count("probe.udp")?, 0);
    Ok(())
}
