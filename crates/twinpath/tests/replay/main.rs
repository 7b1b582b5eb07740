//! `twinpath replay` and `twinpath check`, as a user calls them.

mod captures;
mod errors;
mod explain;
mod folder;
mod limits;
mod made_up;
mod nat;
