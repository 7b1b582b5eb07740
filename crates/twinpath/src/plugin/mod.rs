//! The commands for plugins: `new`, `build` and `table`.

pub mod project;
pub mod table;
