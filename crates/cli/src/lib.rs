//! What the programs `twinpath` and `twinpath-bench` share: flags, and ways to print.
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
            complain(twinpath_runtime::error_text(&error));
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
pub fn print_json(out: &mut impl Write, value: &impl Serialize) -> Result<()> {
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
