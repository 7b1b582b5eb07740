//! What the demos and both kinds of benchmark run on.

pub mod cpu;
pub mod host;
pub mod instance;
pub mod interrupt;

use std::env;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Result;

/// How long to wait for what must happen. A busy machine can leave a thread without a CPU for many
/// seconds, and only a demo that fails waits it out.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// The value of `--program`.
pub static PROGRAM: OnceLock<PathBuf> = OnceLock::new();

/// The `twinpath` that demos and benchmarks start instances with.
pub fn program() -> Result<PathBuf> {
    Ok(match PROGRAM.get() {
        Some(program) => program.clone(),
        None => env::current_exe()?.with_file_name("twinpath"),
    })
}

/// The contender cannot run on this machine, which is nobody's fault.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Skipped(String);

/// The error that has a contender left out, with this note.
pub fn skip(why: impl Into<String>) -> anyhow::Error {
    Skipped(why.into()).into()
}
