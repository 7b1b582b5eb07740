//! The message header (7.2.2).

use crate::{Error, Group, MessageType};

pub(crate) const VERSION: u8 = 1;
pub(crate) const HAS_SEID: u8 = 0x01;
const FOLLOW_ON: u8 = 0x04;

/// A message whose header is sound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<'a> {
    /// The type, known or not.
    pub kind: MessageType,
    /// The receiver's name for the session. Every session message has one.
    pub seid: Option<u64>,
    /// 24 bits, the same in a request, its retransmissions and its response.
    pub sequence: u32,
    /// The whole message.
    pub bytes: &'a [u8],
    body: &'a [u8],
}

/// A datagram that holds no message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HeaderError {
    /// The header or the length that it states runs past the end.
    #[error("the PFCP message is cut short")]
    Truncated,
    /// The fields are read from where version 1 has them, for the answer that is due (7.6.2).
    #[error("the PFCP version is not 1")]
    Version { kind: MessageType, sequence: u32 },
    /// A session message without a SEID.
    #[error("the PFCP session message has no SEID")]
    NoSeid,
}

impl<'a> Message<'a> {
    /// Reads the first message of a datagram. Also returns the messages that it says follow it,
    /// which is mostly nothing.
    pub fn parse(datagram: &'a [u8]) -> Result<(Self, &'a [u8]), HeaderError> {
        use HeaderError::Truncated;

        let (&[flags, kind, high, low], rest) = datagram.split_first_chunk().ok_or(Truncated)?;
        let kind = MessageType(kind);
        let (seid, rest) = if flags & HAS_SEID == 0 {
            (None, rest)
        } else {
            let (seid, rest) = rest.split_first_chunk().ok_or(Truncated)?;
            (Some(u64::from_be_bytes(*seid)), rest)
        };
        let (sequence, rest) = rest.split_first_chunk().ok_or(Truncated)?;
        let sequence = u32::from_be_bytes(*sequence) >> 8;
        if flags >> 5 != VERSION {
            return Err(HeaderError::Version { kind, sequence });
        }
        if kind.is_for_session() && seid.is_none() {
            return Err(HeaderError::NoSeid);
        }
        let length = 4 + usize::from(u16::from_be_bytes([high, low]));
        let (bytes, after) = datagram.split_at_checked(length).ok_or(Truncated)?;
        let body = bytes.get(datagram.len() - rest.len()..).ok_or(Truncated)?;
        let message = Self {
            kind,
            seid,
            sequence,
            bytes,
            body,
        };
        Ok((message, if flags & FOLLOW_ON == 0 { &[] } else { after }))
    }

    /// The IEs, if their lengths add up.
    pub fn ies(&self) -> Result<Group<'a>, Error> {
        Group::new(self.body, 0)
    }
}
