//! The host as an instance sees it: all of [`twinpath_linux`], and the settings and routes that
//! the instance adds and must take back.

mod own_routes;
mod settings;

pub use own_routes::{Mark, OwnRoute, everywhere, pool_error};
pub use settings::{Change, Settings};
pub use twinpath_linux::*;
