//! Maps and programs, as the `bpf` system call has them. Nothing here knows of chains.

mod back_edges;
pub(crate) mod headroom;
mod messages;
mod program;
mod refusal;
pub(crate) mod release;
pub(crate) mod syscall;
pub(crate) mod verify;

pub(crate) use self::messages::with_messages;
pub use self::program::Program;
pub use self::syscall::{has_metadata, wait_for_programs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XdpMode {
    /// In the driver.
    Native,
    /// After it, on socket buffers.
    Generic,
}
