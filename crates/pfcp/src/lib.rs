//! A PFCP codec (3GPP TS 29.244), with no I/O.
//!
//! A [`Message`] and its [`Group`]s are views of the datagram. An IE is decoded when it is asked
//! for, so those that nobody asks for are skipped, in whatever order they come.
//!
//! ```
//! use twinpath_pfcp::ie::RecoveryTimeStamp;
//! use twinpath_pfcp::{Builder, Message, MessageType};
//!
//! let mut request = Builder::new(MessageType::HEARTBEAT_REQUEST, None, 7);
//! request.put(RecoveryTimeStamp(3_900_000_000));
//! let datagram = request.finish();
//!
//! let (message, _) = Message::parse(&datagram)?;
//! assert_eq!(message.sequence, 7);
//! assert_eq!(message.ies()?.require::<RecoveryTimeStamp>()?.0, 3_900_000_000);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod builder;
mod error;
pub mod flow;
mod group;
pub mod ie;
mod message;
mod numbers;

pub use builder::{Builder, renumber};
pub use error::Error;
pub use group::{Group, MAX_NESTING};
pub use message::{HeaderError, Message};
pub use numbers::{Cause, IeType, MessageType};

/// The UDP port that requests go to.
pub const PORT: u16 = 8805;
