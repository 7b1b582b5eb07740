//! The node against SMFs, with a data path that only takes notes.

mod association;
mod filters;
mod lives;
mod mutation;
mod plane;
mod refusals;
mod restarts;
mod rig;
mod usage;
