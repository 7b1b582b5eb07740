//! Capture files: pcap and pcapng in, pcap out, and every packet as an Ethernet frame.

mod classic;
mod link;
mod ng;
mod reader;
mod source;
mod writer;

use std::io;

pub use self::reader::Reader;
pub use self::writer::{Writer, write_frames};

/// The most captured bytes of one packet, as in tcpdump and Wireshark.
pub const MAX_PACKET_BYTES: usize = 256 * 1024;

const NS_PER_SECOND: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    /// Since the Unix epoch. Times in a capture may go backwards.
    pub time_ns: u64,
    /// What was captured. It may be shorter than an Ethernet header, or empty.
    pub data: &'a [u8],
    /// The frame's length on the wire: more than `data` holds if the snap length was short.
    pub original_len: u32,
}

/// Why a capture cannot be read, or read on. The messages leave the file's name to the caller.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system could not read it.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It has no bytes at all.
    #[error("the file is empty; a capture, even of no packets, has a header")]
    Empty,
    /// It is packed, and the command named here unpacks it.
    #[error("the file is compressed; unpack it with `{0}` first")]
    Compressed(&'static str),
    /// It begins like no capture.
    #[error(
        "the file is neither pcap nor pcapng; write one with `tcpdump -w`, \
         or convert another capture format with `editcap -F pcapng`"
    )]
    NotACapture,
    /// Its packets have a framing, of this number, that does not convert to Ethernet.
    #[error(
        "link type {0} is not supported; capture with Ethernet, Linux cooked \
         (`tcpdump -i any`), loopback or raw IP framing"
    )]
    LinkType(u16),
    /// It ends in the middle of a record. All whole packets were returned before this.
    #[error("the capture is cut off at byte {offset}; whole packets before the cut: {packets}")]
    CutOff {
        /// The length of the file.
        offset: u64,
        /// How many packets it gave.
        packets: u64,
    },
    /// A record makes no sense, so those after it cannot be trusted or found.
    #[error(
        "the capture is damaged before byte {offset}: {fault}; \
         whole packets before the damage: {packets}"
    )]
    Damaged {
        /// How far it was read.
        offset: u64,
        /// How many packets it gave.
        packets: u64,
        fault: &'static str,
    },
}
