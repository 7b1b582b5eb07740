//! Twinpath's packet code, and typed access to its tables.
//!
//! The packet logic is the C in `c/`, built for BPF and for the host. A [`Dataplane`] holds what
//! all chains share; an [`FunctionInstance`] is a function with its settings and arrays; [`kernel`] and
//! [`user`] run a chain of instances on the same memory.
//!
//! This crate is a part of the `twinpath` program, and no interface for others.

#![allow(unsafe_code)]

mod address_filter;
mod allocator;
mod array;
pub mod bench;
mod bpf;
mod clock;
mod dataplane;
mod doorbell;
pub mod early;
pub mod egress;
mod error;
mod flow;
mod function;
mod grace;
mod host_conntrack;
mod jump;
pub mod kernel;
pub mod lease;
pub mod lower;
mod made;
mod offline;
mod pinned_state;
pub mod pins;
pub mod plugin;
mod punt;
pub mod rust;
mod sampler;
mod session;
mod table;
pub mod tap;
pub mod trial;
pub mod trie;
pub mod user;
mod verdict;
mod working_set;

pub use array::{Array, ArrayMut, Memory};
pub use clock::{monotonic_ns, now_ns};
pub use dataplane::{Dataplane, Engine, PortOptions, Totals, seconds};
pub use error::{Error, Result};
pub use flow::{Flow, raw_addr};
pub use function::{Counter, Function, FunctionInstance, built_in};
pub use grace::Grace;
pub use host_conntrack::HostConntrack;
pub use offline::{Offline, Packet};
pub use pinned_state::PinnedState;
pub use punt::{Punt, Punts, Ring};
pub use sampler::FlowSampler;
pub use session::Timeouts;
pub use table::{Entry, Inserted, Table};
pub use verdict::Verdict;
pub use working_set::WorkingSet;

/// The most frames in a batch.
pub const BATCH: usize = entry::TP_BATCH as usize;

/// The structs in shared memory, generated from the C headers.
#[allow(missing_docs, non_camel_case_types, non_upper_case_globals)]
#[allow(clippy::undocumented_unsafe_blocks)]
pub mod layout {
    include!(concat!(env!("OUT_DIR"), "/layout.rs"));
}

/// The native build's entry points, likewise.
#[allow(non_camel_case_types, non_upper_case_globals)]
mod entry {
    use crate::layout::*;
    include!(concat!(env!("OUT_DIR"), "/entry.rs"));
}
