//! Twinpath's packet code, and typed access to its tables.
