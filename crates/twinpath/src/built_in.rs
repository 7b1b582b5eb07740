//! The list of the built-in functions. Reports show them in this order.

use twinpath_core::kind::Kind;

/// What a program has before it adds any. This is no interface for other crates.
#[doc(hidden)]
pub const BUILT_IN: &[&dyn Kind] = &[
    &twinpath_firewall::FirewallKind,
    &twinpath_balancer::BalancerKind,
    &twinpath_nat::NatKind,
    &twinpath_basic::RouterKind,
    &twinpath_basic::MacswapKind,
    &twinpath_basic::SyntheticKind,
    &twinpath_plugin::PluginKind,
    &twinpath_upf::UpfKind,
];
