//! Compiles the C.

fn main() {}
