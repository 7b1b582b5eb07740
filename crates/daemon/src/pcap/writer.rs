//! Writes Ethernet frames as pcap, with times to the nanosecond.

use std::io::{BufWriter, Write};
use std::time::Duration;

use anyhow::Result;
use pcap_file::Endianness;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriter};

use super::{MAX_PACKET_BYTES, Packet};

/// The format's time stops in 2106.
const LATEST: Duration = Duration::new(u32::MAX as u64, 999_999_999);

/// A pcap file being written. Only [`Writer::finish`] tells whether all of it arrived.
pub struct Writer<W: Write>(PcapWriter<BufWriter<W>>);

impl<W: Write> Writer<W> {
    /// Writes the file header. `output` needs no buffer.
    pub fn new(output: W) -> Result<Self> {
        let header = PcapHeader {
            snaplen: MAX_PACKET_BYTES as u32,
            ts_resolution: PcapTsResolution::NanoSecond,
            endianness: Endianness::Little,
            ..PcapHeader::default()
        };
        let output = BufWriter::with_capacity(64 * 1024, output);
        Ok(Self(PcapWriter::with_header(output, header)?))
    }

    /// Appends a packet, up to [`MAX_PACKET_BYTES`] of it.
    pub fn write(&mut self, packet: &Packet) -> Result<()> {
        let time = Duration::from_nanos(packet.time_ns).min(LATEST);
        let original_len = packet.original_len.max(packet.data.len() as u32);
        let data = &packet.data[..packet.data.len().min(MAX_PACKET_BYTES)];
        (self.0).write_packet(&PcapPacket::new(time, original_len, data)?)?;
        Ok(())
    }

    /// Flushes, and gives the output back.
    pub fn finish(self) -> Result<W> {
        let output = self.0.into_inner().into_inner();
        Ok(output.map_err(|error| error.into_error())?)
    }
}

/// Writes a file of whole frames, all at the time 0.
pub fn write_frames(path: &std::path::Path, frames: &[Vec<u8>]) -> Result<()> {
    let mut writer = Writer::new(std::fs::File::create(path)?)?;
    for data in frames {
        writer.write(&Packet {
            time_ns: 0,
            data,
            original_len: data.len() as u32,
        })?;
    }
    writer.finish().map(drop)
}
