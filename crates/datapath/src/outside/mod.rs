//! Functions that are built outside this repository. `c/outside/abi.h` has the binary interface.

mod compile;
mod crash;
mod describe;
mod division;
mod field;
mod file;
mod function;
mod library;
mod store;

pub use compile::compile;
pub use field::{Field, Kind, Shape};
pub use file::{Declared, FunctionFile, INTERFACE, Manifest};
pub use function::{Outside, Setup, built_in_limiter};
pub use store::{Row, Store};

/// The most entries of a table or an array.
pub const MAX_ENTRIES: u32 = 1 << 24;

#[allow(non_camel_case_types, non_upper_case_globals, dead_code)]
mod abi {
    use crate::layout::tp_packet;
    type u8_ = u8;
    type u32_ = u32;
    type u64_ = u64;
    include!(concat!(env!("OUT_DIR"), "/abi.rs"));
}

/// A cause and its cure, as they are shown to the user.
#[derive(Debug, thiserror::Error)]
#[error("{message}\nhelp: {help}")]
pub struct Mistake {
    /// What is wrong.
    pub message: String,
    /// What to do about it.
    pub help: String,
}

fn mistake(message: impl Into<String>, help: impl Into<String>) -> Mistake {
    Mistake {
        message: message.into(),
        help: help.into(),
    }
}

/// The section of constants that tells the BPF half where it stands.
pub(crate) const STAGE_SECTION: &str = ".rodata.outside";

/// What that section holds.
pub(crate) fn stage_words(stage: &crate::layout::tp_stage) -> [u32; 2] {
    let abi::tp_stage { flags, ports } = library::stage(stage);
    [flags, ports]
}
