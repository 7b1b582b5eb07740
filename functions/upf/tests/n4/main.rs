//! The node against SMFs, with a data path that only takes notes.

mod association;
mod destinations;
mod filters;
mod lives;
mod mutation;
mod outages;
mod plane;
mod refusals;
mod restarts;
mod rig;
mod takeover;
mod tunnels;
mod usage;
