//! Writing messages.

use crate::ie::{Ie, OffendingIe};
use crate::message::{HAS_SEID, VERSION};
use crate::{Error, IeType, MessageType};

/// A message in the making.
///
/// # Panics
/// If a message or an IE grows beyond the 65,535 octets that its length field can state.
#[derive(Clone, Debug)]
pub struct Builder {
    bytes: Vec<u8>,
}

impl Builder {
    /// Starts a message. Only the low 24 bits of `sequence` are used.
    pub fn new(kind: MessageType, seid: Option<u64>, sequence: u32) -> Self {
        let mut bytes = Vec::with_capacity(128);
        bytes.extend([VERSION << 5, kind.0, 0, 0]);
        if let Some(seid) = seid {
            bytes[0] |= HAS_SEID;
            bytes.extend(seid.to_be_bytes());
        }
        bytes.extend((sequence << 8).to_be_bytes());
        Self { bytes }
    }

    pub fn put<'a, T: Ie<'a>>(&mut self, ie: T) -> &mut Self {
        self.group(T::TYPE, |this| ie.encode(&mut this.bytes))
    }

    /// Adds each IE of a list or an `Option`.
    pub fn put_all<'a, T: Ie<'a>>(&mut self, ies: impl IntoIterator<Item = T>) -> &mut Self {
        ies.into_iter().fold(self, Self::put)
    }

    /// Adds an IE whose value is already encoded.
    pub fn raw(&mut self, kind: IeType, value: &[u8]) -> &mut Self {
        self.group(kind, |this| this.bytes.extend(value))
    }

    /// Adds a grouped IE, which holds whatever `fill` adds.
    pub fn group(&mut self, kind: IeType, fill: impl FnOnce(&mut Self)) -> &mut Self {
        let start = self.bytes.len();
        self.bytes.extend(kind.0.to_be_bytes());
        self.bytes.extend([0, 0]);
        fill(self);
        self.close(start);
        self
    }

    /// Adds the cause of a refusal, and the IE or rule at fault.
    pub fn refusal(&mut self, error: &Error) -> &mut Self {
        self.put(error.cause)
            .put_all(error.ie.map(OffendingIe))
            .put_all(error.rule)
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.close(0);
        self.bytes
    }

    /// Messages and IEs alike have their length in octets 3 and 4, and count from octet 5.
    fn close(&mut self, start: usize) {
        let length = u16::try_from(self.bytes.len() - start - 4).expect("at most 65,535 octets");
        self.bytes[start + 2..start + 4].copy_from_slice(&length.to_be_bytes());
    }
}

/// Gives a message that a [`Builder`] has made another sequence number.
pub fn renumber(message: &mut [u8], sequence: u32) {
    let at = if message[0] & HAS_SEID == 0 { 4 } else { 12 };
    message[at..at + 3].copy_from_slice(&sequence.to_be_bytes()[1..]);
}
