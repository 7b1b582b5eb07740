//! The pcap format: one file header, then a small header before each packet.

use std::io::Read;

use pcap_parser::{parse_pcap_frame, parse_pcap_frame_be, parse_pcap_header};

use super::link::Link;
use super::source::{Record, Source, TOO_LONG};
use super::{Error, MAX_PACKET_BYTES, NS_PER_SECOND};

const FILE_HEADER_LEN: usize = 24;
const RECORD_HEADER_LEN: usize = 16;
const CAPTURED_LEN_AT: usize = 8;

pub(super) struct Classic {
    link: Link,
    big_endian: bool,
    ns_per_tick: u64,
}

impl Classic {
    /// Reads the rest of the file header.
    pub fn new(source: &mut Source<impl Read>) -> Result<Self, Error> {
        source.fill_to(FILE_HEADER_LEN)?;
        let (_, header) = parse_pcap_header(&source.record).or(Err(Error::NotACapture))?;
        Ok(Self {
            // The upper half of the field is about the frame check sequence.
            link: Link::from_number(header.network.0 as u16)?,
            big_endian: header.is_bigendian(),
            ns_per_tick: match header.is_nanosecond_precision() {
                true => 1,
                false => 1000,
            },
        })
    }

    pub fn next<'a>(&self, source: &'a mut Source<impl Read>) -> Result<Option<Record<'a>>, Error> {
        if !source.next_record()? {
            return Ok(None);
        }
        source.fill_to(RECORD_HEADER_LEN)?;
        let captured_len = source.u32_at(CAPTURED_LEN_AT, self.big_endian) as usize;
        if captured_len > MAX_PACKET_BYTES {
            return Err(source.damaged(TOO_LONG));
        }
        source.fill_to(RECORD_HEADER_LEN + captured_len)?;
        let parsed = match self.big_endian {
            true => parse_pcap_frame_be(&source.record),
            false => parse_pcap_frame(&source.record),
        };
        let (_, frame) = parsed.map_err(|_| source.damaged("a record is malformed"))?;
        let (seconds, ticks) = (u64::from(frame.ts_sec), u64::from(frame.ts_usec));
        Ok(Some(Record {
            link: self.link,
            time_ns: Some(seconds * NS_PER_SECOND + ticks * self.ns_per_tick),
            data: frame.data,
            original_len: frame.origlen,
        }))
    }
}
