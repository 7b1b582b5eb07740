//! The 4G and 5G user plane function, above the packet path.
//!
//! [`n4`] speaks PFCP. It turns each session into [`rules::Rules`], and hands those to a
//! [`n4::UserPlane`].

#![forbid(unsafe_code)]

pub mod n4;
pub mod plane;
pub mod rules;
pub mod smf;
