//! The commands for plugins.

pub mod project;
pub mod table;
