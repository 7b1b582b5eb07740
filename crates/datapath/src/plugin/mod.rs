//! Plugins: functions in C that users build with `twinpath build`.
//!
//! A plugin's interface is its source. It is compiled with this program's own headers and engines
//! (`c/plugin/plugin.c`), so a built file runs only where those are the same. It carries their
//! fingerprint, and its source, from which any release can build it again.

mod compile;
mod crash;
mod describe;
mod division;
mod field;
mod file;
mod function;
mod library;
mod source;
mod store;

pub use compile::compile;
pub use field::{Field, Kind, Shape};
pub use file::{Declared, FunctionFile, Manifest};
pub use function::{Plugin, Setup, built_in_limiter};
pub use store::{Row, Store};

pub use crate::error::Mistake;

/// The most entries of a table or an array.
pub const MAX_ENTRIES: u32 = 1 << 24;

fn mistake(message: impl Into<String>, help: impl Into<String>) -> Mistake {
    Mistake {
        message: message.into(),
        help: help.into(),
    }
}
