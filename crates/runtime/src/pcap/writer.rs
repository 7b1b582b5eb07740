//! Writes Ethernet frames as pcap, with times to the nanosecond.

use std::io::{self, BufWriter, Write};

use super::{MAX_PACKET_BYTES, NS_PER_SECOND, Packet};

const NANOSECOND_MAGIC: u32 = 0xa1b2_3c4d;
/// 2.4, as two little-endian halves.
const VERSION: u32 = 2 | (4 << 16);
const LINKTYPE_ETHERNET: u32 = 1;

/// A pcap file being written. Only [`Writer::finish`] tells whether all of it arrived.
pub struct Writer<W: Write> {
    output: BufWriter<W>,
}

impl<W: Write> Writer<W> {
    /// Writes the file header. `output` needs no buffer.
    pub fn new(output: W) -> io::Result<Self> {
        let mut writer = Self {
            output: BufWriter::with_capacity(64 * 1024, output),
        };
        let snap_len = MAX_PACKET_BYTES as u32;
        writer.words(&[NANOSECOND_MAGIC, VERSION, 0, 0, snap_len, LINKTYPE_ETHERNET])?;
        Ok(writer)
    }

    /// Appends a packet, up to [`MAX_PACKET_BYTES`] of it. The format's time stops in 2106.
    pub fn write(&mut self, packet: &Packet) -> io::Result<()> {
        let data = &packet.data[..packet.data.len().min(MAX_PACKET_BYTES)];
        let seconds = u32::try_from(packet.time_ns / NS_PER_SECOND).unwrap_or(u32::MAX);
        let ns = (packet.time_ns % NS_PER_SECOND) as u32;
        let original_len = packet.original_len.max(packet.data.len() as u32);
        self.words(&[seconds, ns, data.len() as u32, original_len])?;
        self.output.write_all(data)
    }

    /// Flushes, and gives the output back.
    pub fn finish(mut self) -> io::Result<W> {
        self.output.flush()?;
        Ok(self.output.into_inner()?)
    }

    fn words(&mut self, words: &[u32]) -> io::Result<()> {
        let mut words = words.iter();
        words.try_for_each(|word| self.output.write_all(&word.to_le_bytes()))
    }
}
