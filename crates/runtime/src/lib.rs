//! A running twinpath instance: configuration, ports, workers and control.

pub mod config;
pub mod host;
pub mod pcap;
