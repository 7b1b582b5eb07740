//! Twinpath's demo and benchmarks.
//!
//! This crate is a part of the `twinpath` program, and no interface for others.

pub mod demo;
pub mod functions;
mod gtpu;
pub mod results;
mod subscribers;
pub mod table;
pub mod wire;
