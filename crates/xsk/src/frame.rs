//! The handle that stands for one chunk of a UMEM.

use crate::{Error, Result};

/// Sole ownership of one chunk of a [`Umem`](crate::Umem), and the packet's place in it.
///
/// ```text
/// |<---------------------- size ---------------------->|
/// |<---- offset ---->|<---- len ---->|                 |
/// |     headroom     |    packet     |    tailroom     |
/// ```
///
/// The bytes are reached through the UMEM. A frame that is dropped is lost to its UMEM, so put
/// it back on a free list. Giving it to another UMEM, or to a socket of one, panics.
#[derive(Debug)]
#[must_use = "a frame that is dropped is lost to its UMEM"]
pub struct Frame {
    pub(crate) umem: u32,
    /// Below the UMEM's frame count, and in no other `Frame` or ring.
    pub(crate) index: u32,
    pub(crate) size: u16,
    pub(crate) offset: u16,
    pub(crate) len: u16,
}

const _: () = assert!(size_of::<Frame>() == 16);

impl Frame {
    /// The length of the whole chunk.
    #[inline]
    pub fn size(&self) -> usize {
        self.size.into()
    }

    /// Where in the chunk the packet starts.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset.into()
    }

    /// The length of the packet.
    #[inline]
    pub fn len(&self) -> usize {
        self.len.into()
    }

    /// Whether there is no packet, as in a frame that is new or has been sent.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Moves the packet's end. Bytes that it gains keep whatever they held before.
    ///
    /// # Errors
    /// [`Error::TooLong`] if it would leave the chunk; nothing changes then.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        self.set_packet(self.offset(), len)
    }

    /// Moves both ends of the packet, as when a header is added or removed. No byte moves.
    ///
    /// # Errors
    /// [`Error::TooLong`] if it would leave the chunk; nothing changes then.
    #[inline]
    pub fn set_packet(&mut self, offset: usize, len: usize) -> Result<()> {
        let room = self.size().saturating_sub(offset);
        if offset > self.size() || len > room {
            return Err(Error::TooLong { len, room });
        }
        (self.offset, self.len) = (offset as u16, len as u16);
        Ok(())
    }
}
