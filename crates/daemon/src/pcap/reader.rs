//! Reads a capture of either format, told by its content.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::classic::Classic;
use super::link::Link;
use super::ng::Section;
use super::source::Source;
use super::{Error, MAX_PACKET_BYTES, Packet};

/// Streams the packets of a capture in bounded memory. It never seeks, so a pipe will do.
pub struct Reader<R> {
    source: Source<R>,
    format: Format,
    frame: Vec<u8>,
    time_ns: u64,
}

enum Format {
    Classic(Classic),
    Ng(Section),
    /// After an error, when the next record could be anywhere.
    Ended,
}

impl Reader<File> {
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::new(File::open(path)?)
    }
}

impl<R: Read> Reader<R> {
    /// Reads the file header. `input` needs no buffer.
    pub fn new(input: R) -> Result<Self, Error> {
        let mut source = Source::new(input);
        match source.fill_to(4) {
            Ok(()) | Err(Error::CutOff { .. }) => {}
            Err(error) => return Err(error),
        }
        let format = match source.record[..] {
            [0xd4, 0xc3, 0xb2, 0xa1]
            | [0xa1, 0xb2, 0xc3, 0xd4]
            | [0x4d, 0x3c, 0xb2, 0xa1]
            | [0xa1, 0xb2, 0x3c, 0x4d] => Format::Classic(Classic::new(&mut source)?),
            [0x0a, 0x0d, 0x0d, 0x0a] => Format::Ng(Section::new(&mut source)?),
            [] => return Err(Error::Empty),
            [0x1f, 0x8b, ..] => return Err(Error::Compressed("gunzip")),
            [0x28, 0xb5, 0x2f, 0xfd] => return Err(Error::Compressed("unzstd")),
            [0x04, 0x22, 0x4d, 0x18] => return Err(Error::Compressed("unlz4")),
            [0xfd, b'7', b'z', b'X'] => return Err(Error::Compressed("unxz")),
            [b'B', b'Z', b'h', _] => return Err(Error::Compressed("bunzip2")),
            [b'P', b'K', 3, 4] => return Err(Error::Compressed("unzip")),
            _ => return Err(Error::NotACapture),
        };
        Ok(Self {
            source,
            format,
            frame: Vec::new(),
            time_ns: 0,
        })
    }

    /// The next packet, or `None` at the end and after any error.
    ///
    /// A file that ends within a record gives its whole packets, and then [`Error::CutOff`].
    /// A packet without a time takes that of the one before.
    pub fn next_packet(&mut self) -> Result<Option<Packet<'_>>, Error> {
        let record = match &mut self.format {
            Format::Classic(file) => file.next(&mut self.source),
            Format::Ng(section) => section.next(&mut self.source),
            Format::Ended => Ok(None),
        };
        let Some(record) = record.inspect_err(|_| self.format = Format::Ended)? else {
            return Ok(None);
        };
        self.frame.clear();
        record.link.append_as_ethernet(record.data, &mut self.frame);
        self.frame.truncate(MAX_PACKET_BYTES);
        self.time_ns = record.time_ns.unwrap_or(self.time_ns);
        let original_len = (record.original_len.max(record.data.len() as u32))
            .saturating_add(Link::Ethernet.header_len() as u32)
            .saturating_sub(record.link.header_len() as u32);
        self.source.packets += 1;
        Ok(Some(Packet {
            time_ns: self.time_ns,
            data: &self.frame,
            original_len,
        }))
    }
}
