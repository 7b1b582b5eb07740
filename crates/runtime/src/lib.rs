//! A running twinpath instance: configuration, ports, workers and control.
