//! Firewall rules and services, compiled into twinpath's tables.

#![forbid(unsafe_code)]

pub mod balancer;
pub mod diagnostic;
pub mod firewall;
pub mod health;
pub mod load;
pub mod maglev;
pub mod nat;
mod parse;
pub mod rule;
pub mod service;
pub mod set;
pub mod text;
