//! Lists of information elements (8.1.1).

use std::iter;

use crate::ie::{Fault, Ie, Reader};
use crate::{Cause, Error, IeType};

/// How deep grouped IEs can be opened.
pub const MAX_NESTING: u8 = 4;

/// The IEs of a message or of a grouped IE. Each is known to lie within it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Group<'a> {
    bytes: &'a [u8],
    depth: u8,
}

/// A vendor's IE needs no care: its length covers the enterprise id.
fn split(bytes: &[u8]) -> Option<(IeType, &[u8], &[u8])> {
    let (&[a, b, c, d], rest) = bytes.split_first_chunk()?;
    let (value, rest) = rest.split_at_checked(u16::from_be_bytes([c, d]).into())?;
    Some((IeType(u16::from_be_bytes([a, b])), value, rest))
}

impl<'a> Group<'a> {
    pub(crate) fn new(bytes: &'a [u8], depth: u8) -> Result<Self, Error> {
        let mut rest = bytes;
        while let Some((_, _, after)) = split(rest) {
            rest = after;
        }
        if rest.is_empty() {
            return Ok(Self { bytes, depth });
        }
        Err(Error {
            ie: rest.first_chunk().map(|&ie| IeType(u16::from_be_bytes(ie))),
            ..Error::new(Cause::INVALID_LENGTH, "it runs past what contains it")
        })
    }

    fn values(self, wanted: IeType) -> impl Iterator<Item = &'a [u8]> {
        let mut rest = self.bytes;
        let all = iter::from_fn(move || {
            let (kind, value, after) = split(rest)?;
            rest = after;
            Some((kind, value))
        });
        all.filter_map(move |(kind, value)| (kind == wanted).then_some(value))
    }

    /// Whether there is an IE of this type.
    pub fn has(self, kind: IeType) -> bool {
        self.values(kind).next().is_some()
    }

    /// Every IE of a type. Octets beyond those that are understood are ignored (7.6.7).
    pub fn all<T: Ie<'a>>(self) -> impl Iterator<Item = Result<T, Error>> {
        self.values(T::TYPE).map(|value| {
            T::decode(&mut Reader::new(value)).map_err(|fault| match fault {
                Fault::Short => Error::in_ie(Cause::INVALID_LENGTH, T::TYPE, "it is too short"),
                Fault::Incorrect(why) => Error::in_ie(Cause::IE_INCORRECT, T::TYPE, why),
            })
        })
    }

    /// The first IE of a type, if there is one.
    pub fn get<T: Ie<'a>>(self) -> Result<Option<T>, Error> {
        self.all().next().transpose()
    }

    /// The first IE of a type that is mandatory.
    pub fn require<T: Ie<'a>>(self) -> Result<T, Error> {
        self.get()?.ok_or(Error::missing(T::TYPE))
    }

    /// Every grouped IE of a type.
    pub fn groups(self, kind: IeType) -> impl Iterator<Item = Result<Self, Error>> {
        self.values(kind).map(move |value| {
            if self.depth == MAX_NESTING {
                let why = "it is nested too deeply";
                return Err(Error::in_ie(Cause::IE_INCORRECT, kind, why));
            }
            Self::new(value, self.depth + 1)
        })
    }

    /// The first grouped IE of a type, if there is one.
    pub fn group(self, kind: IeType) -> Result<Option<Self>, Error> {
        self.groups(kind).next().transpose()
    }
}
