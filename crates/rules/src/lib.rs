//! The language of firewall rules, and the reading of users' text files with their diagnostics.

#![forbid(unsafe_code)]

pub mod diagnostic;
pub mod load;
mod parse;
pub mod rule;
pub mod set;
pub mod text;
