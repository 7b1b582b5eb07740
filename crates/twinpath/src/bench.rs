//! `twinpath bench` and `twinpath demo`, which are the work of a second program.

use std::convert::Infallible;
use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

const PROGRAM: &str = "twinpath-bench";

/// Replaces this process with that program, which gets the same arguments.
pub fn exec() -> Result<Infallible> {
    let this = env::current_exe().context("cannot find this program's file")?;
    let beside = this.with_file_name(PROGRAM);
    // A program with functions in Rust is built elsewhere, and uses the installed one. An empty or
    // relative entry of PATH would have root run a file from the working folder.
    let path = env::var_os("PATH").unwrap_or_default();
    let installed = env::split_paths(&path).filter(|folder| folder.is_absolute());
    let mut files = std::iter::once(beside.clone()).chain(installed.map(|it| it.join(PROGRAM)));
    let file = files.find(|file| file.is_file()).with_context(|| {
        format!(
            "this command needs the program `{PROGRAM}`, which is neither at {} nor on the PATH\n\
             help: it is built and installed with `twinpath`; copy it to either place",
            beside.display()
        )
    })?;
    let error = Command::new(&file)
        .arg("--program")
        .arg(this)
        .args(env::args_os().skip(1))
        .exec();
    Err(error).with_context(|| format!("cannot run {}", file.display()))
}
