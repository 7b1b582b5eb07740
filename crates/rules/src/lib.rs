//! Firewall rules and services, compiled into twinpath's tables.

pub mod rule;
