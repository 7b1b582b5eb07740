//! Datagrams for the service from all over the blocked prefix. They are well formed: but for the
//! firewall, the backends would get them.

use std::io;

use anyhow::{Error, Result};
use etherparse::PacketBuilder;
use nix::errno::Errno;
use twinpath_lab::{Mac, PacketPort};

use super::network::{ECHO_SERVICE, random_blocked_address};
use super::tally::SharedTally;
use crate::demo::pace::{STEPS_PER_SECOND, Source};
use crate::harness::host::Host;

/// XDP stands in for a stalled worker long before this fills its socket's ring.
pub const PACKETS_PER_SECOND: u64 = 1000;
/// Makes a frame of the least size.
const PAYLOAD: [u8; 18] = [0; 18];
const TTL: u8 = 64;

pub struct Flood {
    port: PacketPort,
    from: Mac,
    to: Mac,
    tally: SharedTally,
}

impl Flood {
    pub fn open(host: &Host, tally: SharedTally) -> Result<Self> {
        Ok(Self {
            port: host.link.port()?,
            from: host.link.mac(),
            to: host.gateway.mac(),
            tally,
        })
    }

    fn frame(&self) -> Result<Vec<u8>> {
        let mut frame = Vec::new();
        let source = random_blocked_address();
        PacketBuilder::ethernet2(self.from, self.to)
            .ipv4(source.octets(), ECHO_SERVICE.ip().octets(), TTL)
            .udp(fastrand::u16(1024..), ECHO_SERVICE.port())
            .write(&mut frame, &PAYLOAD)?;
        Ok(frame)
    }
}

impl Source for Flood {
    fn step(&mut self) -> Result<()> {
        for _ in 0..PACKETS_PER_SECOND / STEPS_PER_SECOND {
            match self.port.send(&self.frame()?) {
                Ok(()) => self.tally.update(|tally| tally.flood_sent += 1),
                // The link refused the frame, so it was not sent.
                Err(error) if is_ring_full(&error) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

fn is_ring_full(error: &Error) -> bool {
    error.downcast_ref().and_then(io::Error::raw_os_error) == Some(Errno::ENOBUFS as i32)
}
