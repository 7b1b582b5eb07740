//! The values of the information elements that a UPF needs (8.2).

mod address;
mod filter;
mod flags;
mod number;
mod rule;
mod usage;

use std::net::{Ipv4Addr, Ipv6Addr};

pub use address::*;
pub use filter::*;
pub use flags::*;
pub use number::*;
pub use rule::*;
pub use usage::*;

use crate::IeType;

/// The value of an IE that is not grouped. It may borrow from the message.
pub trait Ie<'a>: Sized {
    const TYPE: IeType;

    /// Reads as many octets as it understands.
    fn decode(value: &mut Reader<'a>) -> Result<Self, Fault>;

    /// Appends the value, without type and length.
    fn encode(&self, out: &mut Vec<u8>);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It ends before a field that it must have.
    Short,
    /// It makes no sense, for this reason.
    Incorrect(&'static str),
}

/// The octets of a value that are still to be read.
#[derive(Debug)]
pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    pub(crate) fn new(value: &'a [u8]) -> Self {
        Self(value)
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], Fault> {
        let (head, rest) = self.0.split_at_checked(length).ok_or(Fault::Short)?;
        self.0 = rest;
        Ok(head)
    }

    fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }

    /// A field that follows its own 2-octet length.
    fn counted(&mut self) -> Result<&'a [u8], Fault> {
        let length = self.u16()?;
        self.take(length.into())
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let (head, rest) = self.0.split_first_chunk().ok_or(Fault::Short)?;
        self.0 = rest;
        Ok(*head)
    }

    fn uint(&mut self, octets: usize) -> Result<u64, Fault> {
        let octets = self.take(octets)?.iter();
        Ok(octets.fold(0, |sum, &octet| (sum << 8) | u64::from(octet)))
    }

    fn u8(&mut self) -> Result<u8, Fault> {
        self.array().map(u8::from_be_bytes)
    }

    fn u16(&mut self) -> Result<u16, Fault> {
        self.array().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Result<u32, Fault> {
        self.array().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Result<u64, Fault> {
        self.array().map(u64::from_be_bytes)
    }

    fn ipv4(&mut self) -> Result<Ipv4Addr, Fault> {
        self.array::<4>().map(Ipv4Addr::from)
    }

    fn ipv6(&mut self) -> Result<Ipv6Addr, Fault> {
        self.array::<16>().map(Ipv6Addr::from)
    }

    /// A field that is there if `flag` is not 0.
    fn flagged<T>(
        &mut self,
        flag: u8,
        read: impl FnOnce(&mut Self) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        (flag != 0).then(|| read(self)).transpose()
    }
}

/// The bit that announces an optional field.
fn flag<T>(field: &Option<T>, bit: u8) -> u8 {
    if field.is_some() { bit } else { 0 }
}

fn put_counted(out: &mut Vec<u8>, field: &[u8]) {
    // The builder refuses an IE that is too long, and so any field of it.
    out.extend((field.len() as u16).to_be_bytes());
    out.extend(field);
}
