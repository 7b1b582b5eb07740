//! What can go wrong, each with its cure.

use std::io;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its message is complete: the cause, the kernel's words if any, and the cure.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum Error {
    /// The calling thread's network namespace has no such interface.
    #[error("there is no interface {name:?}; `ip link` lists those of this network namespace")]
    NoSuchInterface { name: String },

    /// The queue number is beyond the interface's count.
    #[error(
        "{interface} has no queue {queue}; use one below {count}, \
         or add queues with `ethtool -L {interface}`"
    )]
    NoSuchQueue {
        interface: String,
        queue: u32,
        count: u32,
    },

    /// The process lacks a capability.
    #[error("not permitted to {action}; run as root, or grant {needs}")]
    Privilege {
        action: &'static str,
        needs: &'static str,
    },

    /// The kernel was built without AF_XDP.
    #[error("this kernel has no AF_XDP; use one built with CONFIG_XDP_SOCKETS")]
    NoAfXdp,

    /// The UMEM does not fit under `RLIMIT_MEMLOCK`.
    #[error(
        "cannot lock {} KiB of packet memory, as all processes of this user may lock {} KiB \
         together; raise `ulimit -l`, grant CAP_IPC_LOCK, or use fewer frames",
        bytes / 1024, limit / 1024
    )]
    Memlock { bytes: u64, limit: u64 },

    /// The queue already has a socket.
    #[error(
        "queue {queue} of {interface} has another AF_XDP socket; \
         stop its owner (`ss --xdp -p` names it) or use another queue"
    )]
    QueueBusy { interface: String, queue: u32 },

    /// The interface already has an XDP program.
    #[error(
        "{interface} has another XDP program; stop its owner (`ip link show {interface}` names \
         the program), or remove it with `ip link set {interface} xdp off`"
    )]
    ProgramInTheWay { interface: String },

    /// A packet of the interface's MTU would not fit a frame.
    #[error(
        "the MTU of {interface} is {mtu}, but a frame has room for an MTU of {max}; lower it with \
         `ip link set {interface} mtu {max}`{}",
        if *larger_frames_help { ", or use 4096-byte frames with less headroom" } else { "" }
    )]
    MtuTooLarge {
        interface: String,
        mtu: u32,
        max: u32,
        larger_frames_help: bool,
    },

    /// Zero-copy was forced, and refused.
    #[error("the driver of {interface} refuses zero-copy: {cause}; allow copy mode")]
    NoZeroCopy { interface: String, cause: io::Error },

    /// The native hook was forced, and refused.
    #[error(
        "the driver of {interface} refuses native XDP: {cause}; \
         allow generic XDP, or lower the MTU if it is above 1500"
    )]
    NoNativeXdp { interface: String, cause: io::Error },

    /// The interface is down. The socket works again once it is up.
    #[error("{interface} is down; bring it up with `ip link set {interface} up`")]
    Down { interface: String },

    /// The interface was removed. The socket will never work again.
    #[error("{interface} was removed; open a new socket once it is back")]
    Removed { interface: String },

    /// The interface takes no more packets.
    #[error("{interface} has stopped sending; check that its link is up")]
    Stalled { interface: String },

    /// A packet does not fit where it should go.
    #[error("a packet of {len} bytes does not fit: there is room for {room}")]
    TooLong { len: usize, room: usize },

    /// An argument is out of its range.
    #[error("{what} cannot be {value}; it must be {allowed}")]
    Invalid {
        what: &'static str,
        value: u64,
        allowed: &'static str,
    },

    /// Any other refusal by the kernel.
    #[error("cannot {action}: {cause}")]
    System {
        action: &'static str,
        cause: io::Error,
    },
}

impl Error {
    /// For `map_err` on a system call that needs no privilege.
    pub(crate) fn system(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::System { action, cause }
    }

    /// For `map_err` on a system call that `needs` a capability.
    pub(crate) fn privileged(
        action: &'static str,
        needs: &'static str,
    ) -> impl Fn(io::Error) -> Self {
        move |cause| match cause.raw_os_error() {
            Some(libc::EPERM) => Self::Privilege { action, needs },
            _ => Self::System { action, cause },
        }
    }
}

/// Refuses `value` unless it is `valid`.
pub(crate) fn require(
    valid: bool,
    what: &'static str,
    value: impl Into<u64>,
    allowed: &'static str,
) -> Result<()> {
    if valid {
        return Ok(());
    }
    Err(Error::Invalid {
        what,
        value: value.into(),
        allowed,
    })
}
