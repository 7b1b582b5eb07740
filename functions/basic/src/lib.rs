//! The functions that keep no state: `router`, `macswap` and `synthetic`.

#![forbid(unsafe_code)]

mod macswap;
mod router;
mod synthetic;

pub use macswap::{MacswapAction, MacswapKind, macswap};
pub use router::{RouterKind, router};
pub use synthetic::{Demand, SyntheticKind, synthetic};
