//! The client's end of a capture.

use std::io::{self, BufReader, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use pcap_file::pcapng::blocks::{ENHANCED_PACKET_BLOCK, INTERFACE_STATISTIC_BLOCK};
use twinpath_linux::{Signal, Signals};

use super::pcapng::LOST_AT;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Block {
    /// One of those before the packets.
    Header,
    Packet,
    /// The last.
    End {
        /// The packets that the capture had no room for.
        lost: u64,
    },
}

/// Takes apart what an instance sends.
pub struct Blocks(BufReader<UnixStream>);

impl Blocks {
    /// Has the first SIGINT or SIGTERM ask the instance for the end, and a second end the process.
    /// Call it before starting any thread.
    pub fn end_on_signal(&self) -> io::Result<()> {
        let signals = Signals::catch(&[Signal::SIGINT, Signal::SIGTERM])?;
        let stream = self.0.get_ref().try_clone()?;
        let wait = move || {
            let _ = signals.wait(None);
            // The instance may have gone already.
            let _ = stream.shutdown(Shutdown::Write);
            let _ = signals.wait(None);
            std::process::exit(1)
        };
        std::thread::Builder::new().spawn::<_, ()>(wait).map(drop)
    }

    /// Whether some of the next block has come.
    pub fn has_more(&self) -> bool {
        !self.0.buffer().is_empty()
    }

    /// Appends the next block to `out`. After an error, `out` is as it was.
    pub fn read(&mut self, out: &mut Vec<u8>) -> io::Result<Block> {
        let mut head = [[0; 4]; 2];
        self.0.read_exact(head.as_flattened_mut())?;
        let [kind, length] = head.map(u32::from_le_bytes);
        let mut bytes = head.as_flattened().to_vec();
        bytes.resize(length.clamp(12, 1 << 16) as usize, 0);
        self.0.read_exact(&mut bytes[size_of_val(&head)..])?;
        out.extend(&bytes);
        let lost = bytes.get(LOST_AT..).and_then(|rest| rest.first_chunk());
        Ok(match (kind, lost) {
            (ENHANCED_PACKET_BLOCK, _) => Block::Packet,
            (INTERFACE_STATISTIC_BLOCK, Some(&lost)) => Block::End {
                lost: u64::from_le_bytes(lost),
            },
            _ => Block::Header,
        })
    }
}

impl Blocks {
    /// Returns once an instance captures packets, which it does until the result is dropped.
    pub fn request(
        client: &twinpath_core::control::Client,
        request: &impl serde::Serialize,
    ) -> anyhow::Result<Self> {
        let (_, stream) = client.open::<serde_json::Value>(request)?;
        stream.get_ref().set_read_timeout(None)?;
        Ok(Self(stream))
    }
}
