//! The bytes of a capture, one record at a time.
//!
//! Records are delimited here, and the library only decodes them. Its own readers take a short
//! read from a pipe for an error, and cannot tell a cut from a corrupt length.

use std::io::{self, BufRead, BufReader, Read};

use super::Error;
use super::link::Link;

pub(super) const TOO_LONG: &str = "a packet is longer than the limit of 256 KiB";

/// A packet as the file has it.
pub(super) struct Record<'a> {
    pub link: Link,
    /// Simple packet blocks have none.
    pub time_ns: Option<u64>,
    pub data: &'a [u8],
    pub original_len: u32,
}

pub(super) struct Source<R> {
    input: BufReader<R>,
    /// As much of the current record as has been asked for.
    pub record: Vec<u8>,
    offset: u64,
    /// Whole packets so far, for messages.
    pub packets: u64,
}

impl<R: Read> Source<R> {
    pub fn new(input: R) -> Self {
        Self {
            input: BufReader::with_capacity(64 * 1024, input),
            record: Vec::new(),
            offset: 0,
            packets: 0,
        }
    }

    /// Moves on to the next record, and returns whether there is one.
    pub fn next_record(&mut self) -> io::Result<bool> {
        self.record.clear();
        loop {
            match self.input.fill_buf() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map(|buffered| !buffered.is_empty()),
            }
        }
    }

    /// Reads until `record` holds `len` bytes. The caller bounds `len`.
    pub fn fill_to(&mut self, len: usize) -> Result<(), Error> {
        let wanted = len.saturating_sub(self.record.len()) as u64;
        let got = (&mut self.input)
            .take(wanted)
            .read_to_end(&mut self.record)?;
        self.advance(got as u64, wanted)
    }

    /// Passes over the rest of a record of `len` bytes.
    pub fn skip_to(&mut self, len: usize) -> Result<(), Error> {
        let wanted = len.saturating_sub(self.record.len()) as u64;
        let got = io::copy(&mut (&mut self.input).take(wanted), &mut io::sink())?;
        self.advance(got, wanted)
    }

    fn advance(&mut self, got: u64, wanted: u64) -> Result<(), Error> {
        self.offset += got;
        if got < wanted {
            let (offset, packets) = (self.offset, self.packets);
            return Err(Error::CutOff { offset, packets });
        }
        Ok(())
    }

    /// The field at byte `at` of the record, which is filled that far.
    pub fn u32_at(&self, at: usize, big_endian: bool) -> u32 {
        let bytes = std::array::from_fn(|index| self.record[at + index]);
        match big_endian {
            true => u32::from_be_bytes(bytes),
            false => u32::from_le_bytes(bytes),
        }
    }

    pub fn damaged(&self, fault: &'static str) -> Error {
        Error::Damaged {
            offset: self.offset,
            packets: self.packets,
            fault,
        }
    }
}
