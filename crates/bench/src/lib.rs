//! Twinpath's demo and benchmarks.
