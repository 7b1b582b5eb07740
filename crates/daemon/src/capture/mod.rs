//! Captured packets, on their way from the engines to a client.

mod blocks;
mod filter;
mod pcapng;

use std::fmt;
use std::io::Write;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};
use twinpath_datapath::monotonic_ns;
use twinpath_datapath::tap::Reader;

pub use self::blocks::{Block, Blocks};
use self::filter::Filter;

/// Packets of one engine between two writes.
const GULP: usize = 1024;
/// More gulps than can wait in the engines.
const GULPS_TO_DRAIN: usize = 512;
const IDLE_MS: u8 = 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Wish {
    /// All by default.
    #[serde(default)]
    pub interface: Option<String>,
    /// A firewall rule without its `allow` or `drop`.
    #[serde(default)]
    pub filter: Option<String>,
    /// After how many to stop.
    #[serde(default)]
    pub count: Option<u64>,
}

/// The reading end of a capture, which is over when this is dropped.
pub(crate) struct Feed {
    reader: Reader,
    filter: Option<Filter>,
    writer: pcapng::Writer,
    left: u64,
    alive: Arc<()>,
}

impl fmt::Debug for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Feed").finish_non_exhaustive()
    }
}

impl Feed {
    pub fn new(reader: Reader, interfaces: Vec<String>, wish: &Wish) -> Result<Self> {
        Ok(Self {
            reader,
            filter: wish.filter.as_deref().map(Filter::new).transpose()?,
            writer: pcapng::Writer::new(&interfaces)?,
            left: wish.count.unwrap_or(u64::MAX),
            alive: Arc::default(),
        })
    }

    /// Has no strong count once this has been dropped.
    pub fn life(&self) -> Weak<()> {
        Arc::downgrade(&self.alive)
    }

    /// Writes pcapng until the count is reached, or `client` closes its end or sends anything.
    pub fn pour(mut self, mut client: impl Write + AsFd) -> Result<()> {
        self.writer.send(&mut client)?;
        while self.left > 0 {
            let wait = if self.gulp(&mut client)? { 0 } else { IDLE_MS };
            let mut fds = [PollFd::new(client.as_fd(), PollFlags::POLLIN)];
            if poll(&mut fds, wait).is_ok_and(|ready| ready > 0) {
                break;
            }
        }
        // What the engines hold still belongs to the capture, and what comes later does not.
        let (lost, end_ns) = (self.reader.lost(), monotonic_ns());
        for _ in 0..GULPS_TO_DRAIN {
            if self.left == 0 || !self.gulp_before(end_ns, &mut client)? {
                break;
            }
        }
        self.writer.end(end_ns + epoch_ns(), lost)?;
        let mut end = Vec::new();
        self.writer.send(&mut end)?;
        // The next capture may be asked for as soon as the client has this.
        drop(self);
        Ok(client.write_all(&end)?)
    }

    fn gulp(&mut self, client: &mut impl Write) -> Result<bool> {
        self.gulp_before(u64::MAX, client)
    }

    /// False if the engines had no such packet.
    fn gulp_before(&mut self, end_ns: u64, client: &mut impl Write) -> Result<bool> {
        let mut packets = self.reader.take(GULP);
        packets.retain(|packet| packet.time_ns < end_ns);
        if packets.is_empty() {
            return Ok(false);
        }
        if let Some(filter) = &mut self.filter {
            filter.apply(&mut packets)?;
        }
        packets.truncate(self.left.try_into().unwrap_or(usize::MAX));
        self.left -= packets.len() as u64;
        let epoch_ns = epoch_ns();
        for packet in &packets {
            self.writer.packet(packet, packet.time_ns + epoch_ns)?;
        }
        self.writer.send(client).map(|()| true)
    }
}

/// When the monotonic clock was at zero.
fn epoch_ns() -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    (now.as_nanos() as u64).saturating_sub(monotonic_ns())
}
