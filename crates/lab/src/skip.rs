//! Leaving a test that cannot run here, and saying so.
//!
//! The test harness knows no skipping at run time: such a test returns early and counts as
//! passed. With `CI=true` a missing privilege or program fails the test instead.

use std::env;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;

use crate::Namespace;

/// Returns from the test, and prints why. Takes the arguments of `format!`.
///
/// This is for what even CI may lack, such as a kernel feature.
#[macro_export]
macro_rules! skip {
    ($($why:tt)+) => {{
        $crate::skip::report(&format!($($why)+));
        return $crate::skip::Outcome::skipped();
    }};
}

/// Returns from the test unless it is root and can make namespaces.
#[macro_export]
macro_rules! require_root {
    () => {
        if !$crate::skip::have_root() {
            return $crate::skip::Outcome::skipped();
        }
    };
}

/// Returns from the test unless the program is installed. Evaluates to its full path.
#[macro_export]
macro_rules! require_program {
    ($name:expr) => {
        match $crate::skip::program($name) {
            Some(path) => path,
            None => return $crate::skip::Outcome::skipped(),
        }
    };
}

/// Returns from the test unless the path exists under [`shared_dir`]. Evaluates to its full path.
#[macro_export]
macro_rules! require_shared {
    ($path:expr) => {
        match $crate::skip::shared($path) {
            Some(path) => path,
            None => return $crate::skip::Outcome::skipped(),
        }
    };
}

/// The folder `shared` beside the workspace, which holds optional test data such as captures.
pub fn shared_dir() -> Option<PathBuf> {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2)?;
    Some(workspace.parent()?.join("shared")).filter(|dir| dir.is_dir())
}

/// Says that the running test is skipped.
pub fn report(why: &str) {
    let thread = thread::current();
    let line = format!("SKIPPED {}: {why}\n", thread.name().unwrap_or("test"));
    // The harness captures `eprintln!`, but not the stream itself.
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Says that the running test lacks something that CI must have.
///
/// # Panics
/// With `CI=true`.
pub fn report_missing(why: &str) {
    let in_ci = env::var_os("CI").is_some_and(|value| value == "true");
    assert!(!in_ci, "{why} (with CI=true this test may not be skipped)");
    report(why);
}

#[doc(hidden)]
pub fn have_root() -> bool {
    if !nix::unistd::geteuid().is_root() {
        report_missing("needs root: run `make test`");
        return false;
    }
    Namespace::new()
        .inspect_err(|error| report_missing(&format!("{error:#}")))
        .is_ok()
}

#[doc(hidden)]
pub fn program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    // Debian keeps these two off the path of users other than root.
    let found = env::split_paths(&path)
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .map(|dir| dir.join(name))
        .find(|file| file.is_file());
    if found.is_none() {
        report_missing(&format!("needs `{name}`: `make test` installs it"));
    }
    found
}

#[doc(hidden)]
pub fn shared(path: &str) -> Option<PathBuf> {
    let found = shared_dir()
        .map(|dir| dir.join(path))
        .filter(|full| full.exists());
    if found.is_none() {
        report(&format!("needs ../shared/{path}"));
    }
    found
}

/// What a function that skips may return: `()`, an `Option` (from a fixture), or a `Result` of one.
#[doc(hidden)]
pub trait Outcome {
    fn skipped() -> Self;
}

impl Outcome for () {
    fn skipped() {}
}

impl<T> Outcome for Option<T> {
    fn skipped() -> Self {
        None
    }
}

impl<T: Outcome, E> Outcome for Result<T, E> {
    fn skipped() -> Self {
        Ok(T::skipped())
    }
}
