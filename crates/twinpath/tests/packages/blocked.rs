//! Traffic that only twinpath's firewall stops, as Linux would forward it.

use std::net::UdpSocket;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::ensure;

use crate::fixture::*;

/// A datagram each millisecond to a server's [`BLOCKED_PORT`], until this is dropped.
pub struct Blocked {
    sink: UdpSocket,
    _sending: mpsc::Sender<()>,
}

impl Blocked {
    pub fn start(network: &Network) -> Result<Self> {
        let address = format!("{}2:{BLOCKED_PORT}", BACK[0]);
        let sink = network.servers.run(|| UdpSocket::bind(&address))?;
        sink.set_nonblocking(true)?;
        let (udp, (sending, dropped)) = (network.udp(&address)?, mpsc::channel());
        thread::spawn(move || {
            while dropped.recv_timeout(Duration::from_millis(1)) == Err(RecvTimeoutError::Timeout) {
                let _ = udp.send(b"blocked");
            }
        });
        Ok(Self {
            sink,
            _sending: sending,
        })
    }

    pub fn held_through(&self, event: &str) -> Result<()> {
        let arrived = self.sink.recv(&mut [0]).is_ok();
        ensure!(!arrived, "the host was unfiltered during {event}");
        Ok(())
    }

    /// Which also shows that [`Self::held_through`] can fail.
    pub fn wait_until_it_passes(self) -> Result<()> {
        eventually("the host is unfiltered", || {
            Ok(self.sink.recv(&mut [0]).is_ok())
        })
    }
}
