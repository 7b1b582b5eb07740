//! The host as an instance sees it: all of [`twinpath_linux`], the host's filters, and what the
//! instance stores or changes there and must take back.

#![forbid(unsafe_code)]

pub mod filters;
mod own_routes;
pub mod ports;
pub mod store;
pub mod undo_log;

pub use twinpath_linux::*;

pub use own_routes::{Mark, OwnRoute, everywhere, pool_error};
pub use undo_log::settings::Settings;
