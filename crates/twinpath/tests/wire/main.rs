//! The benchmarks that move packets. Each runs briefly, and no test judges a speed.

mod generate;
mod io;
mod local;
mod peers;
mod ports;
mod results;
mod serve;
mod suite;
mod upf;

use std::process::{Command, Output};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use serde_json::Value;
use twinpath_lab::{Link, Namespace, Veth};

const BRIEFLY: &str = "--quick --repeats 1 --seconds 0.05 --json";

/// A benchmark takes two cores, and starves another that runs beside it.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `twinpath bench ARGS` in `namespace`.
fn bench(namespace: &Namespace, args: &str) -> Command {
    let mut command = namespace.command(env!("CARGO_BIN_EXE_twinpath"));
    command.arg("bench").args(args.split_whitespace());
    command
}

fn parsed(output: Output) -> Result<Value> {
    let [out, err] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    ensure!(output.status.success(), "{out}{err}");
    Ok(serde_json::from_str(&out)?)
}

fn json(command: &mut Command) -> Result<Value> {
    parsed(command.output()?)
}

#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success(), "{command:?}");
    assert!(said.contains(cause), "{command:?}: {said}");
}

/// `near` in the first namespace, cabled to `far` in the second.
fn cable(near: &Namespace, far: &Namespace) -> Result<(Link, Link)> {
    Veth::new().connect(near, "near", far, "far")
}

#[track_caller]
fn row<'a>(results: &'a Value, experiment: &str, contender: &str) -> &'a Value {
    let find = |list: &'a Value, key: &str, name: &str| {
        let found = list.as_array().unwrap().iter().find(|it| it[key] == name);
        found.unwrap_or_else(|| panic!("no {name} in {results}"))
    };
    let outcome = find(&results["experiments"], "name", experiment);
    find(&outcome["rows"], "contender", contender)
}

/// Whether the first repeat of `metric` is above zero.
fn has(row: &Value, metric: &str) -> bool {
    row["values"][metric][0].as_f64().is_some_and(|it| it > 0.0)
}
