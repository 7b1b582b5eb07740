//! The commands for functions that are built outside: `new`, `build` and `table`.

pub mod project;
pub mod table;
