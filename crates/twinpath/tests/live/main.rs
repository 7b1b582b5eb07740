//! The real program, between real sockets, in namespaces.

/// Declares tests that take a placement, as `NAME::kernel` and `NAME::user`.
macro_rules! in_both_placements {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn kernel() -> anyhow::Result<()> {
                twinpath_lab::require_root!();
                super::$name("kernel")
            }

            #[test]
            fn user() -> anyhow::Result<()> {
                twinpath_lab::require_root!();
                super::$name("user")
            }
        }
    )+};
}

mod backends;
mod balancer;
mod bonds;
mod capture;
mod changes;
mod chart;
mod control;
mod cost;
mod doctor;
mod established;
mod explain;
mod fixture;
mod follow;
mod follow_upf;
mod fragments;
mod frames;
mod host;
mod host_filters;
mod hybrid;
mod lifecycle;
mod local;
mod longest;
mod manual;
mod merging;
mod modes;
mod named_addresses;
mod nat;
mod nat_tunnels;
mod overtaking;
mod placement;
mod reload;
mod restarts;
mod router;
mod rust;
mod scaling;
mod slow_path;
mod soak;
mod stale;
mod state;
mod topologies;
mod watch;
mod watchdog;
mod watched_files;
