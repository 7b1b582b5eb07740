//! Twinpath's demo and benchmarks: the program `twinpath-bench`.
//!
//! `twinpath bench` and `twinpath demo` run that program, and it starts `twinpath run` wherever it
//! needs an instance. This crate is no interface for others.

#![forbid(unsafe_code)]

mod commands;
pub mod demo;
pub mod functions;
mod gtpu;
mod harness;
pub mod results;
mod subscribers;
pub mod wire;

pub use commands::main;
