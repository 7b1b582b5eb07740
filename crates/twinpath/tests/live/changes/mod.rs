//! Changes to a running instance: rules, backends, sessions and confirmed reloads.

mod backends;
mod confirm;
mod fail2ban;
mod lockout;
mod rules;
mod sessions;
mod timing;

use std::io::Write;
use std::process::{Output, Stdio};

use anyhow::ensure;
use serde_json::{Value, json};
use twinpath_lab::{Signal, require_root};

use crate::fixture::*;

/// A command that must succeed. Gives its warnings.
fn order(twinpath: &Instance, words: &str) -> Result<String> {
    let output = twinpath.command(words).output()?;
    ensure!(output.status.success(), "{words}: {output:?}");
    Ok(String::from_utf8(output.stderr)?)
}

fn ask(twinpath: &Instance, words: &str) -> Result<Value> {
    let printed = succeed(twinpath.command(words).arg("--json"))?;
    Ok(serde_json::from_str(&printed)?)
}

/// One field of each in a list.
fn column(list: &Value, field: &str) -> Value {
    let rows = list.as_array().into_iter().flatten();
    rows.map(|row| row[field].clone()).collect()
}

fn feed(twinpath: &Instance, words: &str, input: &str) -> Result<Output> {
    let mut command = twinpath.command(words);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.stderr(Stdio::piped()).spawn()?;
    (child.stdin.take().expect("a pipe")).write_all(input.as_bytes())?;
    Ok(child.wait_with_output()?)
}

/// Checks that a rule of `firewall` drops a datagram of `flow`.
fn is_dropped(twinpath: &Instance, flow: &Udp) -> Result<()> {
    let before = twinpath.count("firewall.rule")?;
    flow.send(b"in vain")?;
    eventually("a rule drops it", || {
        Ok(twinpath.count("firewall.rule")? > before)
    })
}
