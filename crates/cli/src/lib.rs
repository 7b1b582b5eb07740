//! What the commands of `twinpath`, of its functions and of `twinpath-bench` share: flags, and ways to print.
//!
//! The flags of `bench` and `demo` are here so that `twinpath` has their help, completions and
//! manual pages without the benchmarks' code.
//!
//! This crate is a part of those programs, and no interface for others.

#![forbid(unsafe_code)]

pub mod bench;
pub mod table;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

/// Prints a command's error, if it has one, and gives the status to exit with.
pub fn exit_code(outcome: Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // As under `| head`.
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => ExitCode::FAILURE,
        Err(error) => {
            complain(twinpath_core::error_text(&error));
            ExitCode::FAILURE
        }
    }
}

fn is_broken_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

/// Writes to standard error, if there is one.
pub fn complain(text: impl ToString) {
    let _ = writeln!(io::stderr(), "{}", text.to_string().trim_end());
}

/// Writes `value` as indented JSON.
pub fn print_json(out: &mut dyn Write, value: &impl Serialize) -> Result<()> {
    Ok(writeln!(out, "{}", serde_json::to_string_pretty(value)?)?)
}

/// Reads a TEID or a SEID, in decimal or hexadecimal.
pub fn identifier<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let (digits, radix) = text.strip_prefix("0x").map_or((text, 10), |hex| (hex, 16));
    let number = u64::from_str_radix(digits, radix).ok();
    (number.and_then(|number| number.try_into().ok())).ok_or_else(|| {
        format!(
            "write a number of {} bits, as 26 or 0x1a",
            size_of::<T>() * 8
        )
    })
}

#[derive(clap::Args)]
pub struct InstanceName {
    /// The instance, as its configuration names it
    #[arg(long, global = true, default_value = "default", value_parser = instance_name)]
    pub name: String,
}

pub fn instance_name(name: &str) -> Result<String, String> {
    twinpath_core::config::check_name(name)
        .map(|()| name.to_owned())
        .map_err(|why| why.to_string())
}

/// Continues a JSON array that has `listed` items, with one item on each line.
pub fn json_items(out: &mut dyn Write, listed: usize, items: &[impl Serialize]) -> Result<()> {
    for (nth, item) in (listed..).zip(items) {
        let comma = if nth == 0 { "" } else { "," };
        write!(out, "{comma}\n{}", serde_json::to_string(item)?)?;
    }
    Ok(())
}
