//! Steps that a test can make fail. A release build has none.

use std::path::Path;

use anyhow::{Result, ensure};

/// Fails while the folder `TWINPATH_FAIL_POINTS` has an empty file of this name. For a pipe, it first waits
/// until a writer has come and gone, and fails only if that wrote nothing.
pub(crate) fn pass(step: &str) -> Result<()> {
    if cfg!(debug_assertions) {
        let folder = std::env::var_os("TWINPATH_FAIL_POINTS");
        let read = folder.and_then(|it| std::fs::read(Path::new(&it).join(step)).ok());
        let is_set = read.is_some_and(|it| it.is_empty());
        ensure!(!is_set, "a test has made the step `{step}` fail");
    }
    Ok(())
}
