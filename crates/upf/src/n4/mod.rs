//! The UPF's end of N4, Sxa and Sxb, with no I/O.

mod plane;

pub use plane::{Buffered, Count, Event, Marks, NoResources, Seid, Usage, UserPlane, Watch};
