//! Plain `recv` and `send` on a whole interface, built on the batch API.

use std::thread;
use std::time::{Duration, Instant};

use crate::error::require;
use crate::umem::LINK_HEADERS;
use crate::{
    Error, Frame, Hook, Interface, Mode, Receiver, Redirect, Result, Sender, Socket, SocketOptions,
    Umem, UmemOptions, Waiter,
};

/// Makes 1 MiB a ring, so that a few queues fit under the usual `RLIMIT_MEMLOCK` of 8 MiB.
const RING: u32 = 512;
/// `poll` does not wake when an interface is removed, so a waiting `recv` asks this often.
const LIVENESS_INTERVAL: Duration = Duration::from_millis(500);
const SEND_PATIENCE: Duration = Duration::from_secs(2);
const SEND_RETRY: Duration = Duration::from_micros(50);

/// A whole interface, with calls like those of a datagram socket.
///
/// While it is open it gets every packet of every queue, and Linux gets none: do not open the
/// interface that you are logged in through.
#[derive(Debug)]
pub struct Port {
    /// First, so that Linux has its packets back before the sockets close.
    redirect: Redirect,
    umem: Umem,
    receivers: Vec<Receiver>,
    sender: Sender,
    waiter: Waiter,
    /// The receiver that was served last.
    turn: usize,
    /// At most one packet, taken from `receivers[turn]` and not yet delivered.
    received: Vec<Frame>,
    /// For each receiver, the frames on their way back to its fill ring.
    spent: Vec<Vec<Frame>>,
    /// Frames to send from.
    free: Vec<Frame>,
    outgoing: Vec<Frame>,
}

impl Port {
    /// Opens the interface `name` in the best mode that it has.
    ///
    /// # Errors
    /// Those of [`Interface::by_name`], [`Redirect::attach`] and [`SocketOptions::bind`].
    pub fn open(name: &str) -> Result<Self> {
        let options = SocketOptions::new()
            .rx_ring(RING)
            .fill_ring(RING)
            .tx_ring(RING);
        Self::open_with(name, options, None)
    }

    /// Opens the interface `name` with `options` for its sockets, and its program at `hook`.
    ///
    /// # Errors
    /// As for [`Self::open`].
    pub fn open_with(name: &str, mut options: SocketOptions, hook: Option<Hook>) -> Result<Self> {
        options.validate()?;
        let interface = Interface::by_name(name)?;
        let memory = UmemOptions::new().suit(&interface);
        let frames = interface.rx_queues().saturating_mul(options.fill_ring);
        let (umem, mut free) = memory.create(frames.saturating_add(options.tx_ring))?;

        let redirect = Redirect::attach(&interface, hook)?;
        if redirect.hook() == Hook::Generic {
            if options.mode == Some(Mode::ZeroCopy) {
                let cause = std::io::Error::other("the XDP program is generic");
                return Err(Error::NoZeroCopy {
                    interface: interface.to_string(),
                    cause,
                });
            }
            options = options.mode(Some(Mode::Copy));
        }
        let (first, sender) = options.bind(&umem, &interface, 0, &mut free)?;
        let mut receivers = vec![first];
        for queue in 1..interface.rx_queues() {
            receivers.push(options.bind(&umem, &interface, queue, &mut free)?.0);
        }
        receivers.iter().try_for_each(|rx| redirect.insert(rx))?;
        Ok(Self {
            redirect,
            umem,
            spent: receivers
                .iter()
                .map(|rx| Vec::with_capacity(rx.held()))
                .collect(),
            receivers,
            sender,
            waiter: Waiter::new(),
            turn: 0,
            received: Vec::with_capacity(1),
            free,
            outgoing: Vec::with_capacity(1),
        })
    }

    /// The mode of its sockets.
    pub fn mode(&self) -> Mode {
        self.sender.socket().mode()
    }

    /// Where its XDP program runs.
    pub fn hook(&self) -> Hook {
        self.redirect.hook()
    }

    /// Its sockets, one a queue, for their statistics.
    pub fn sockets(&self) -> impl Iterator<Item = &Socket> {
        self.receivers.iter().map(Receiver::socket)
    }

    /// Waits for a packet, copies it to `buffer`, and returns its length. 4096 bytes hold any.
    ///
    /// # Errors
    /// [`Error::TooLong`] if `buffer` is too short, and the packet is kept for the next call;
    /// [`Error::Down`], [`Error::Removed`].
    pub fn recv(&mut self, buffer: &mut [u8]) -> Result<usize> {
        loop {
            if let Some(len) = self.recv_timeout(buffer, Duration::MAX)? {
                return Ok(len);
            }
        }
    }

    /// As [`recv`](Self::recv), but it returns `None` after `timeout`, which may be zero.
    ///
    /// # Errors
    /// As for [`recv`](Self::recv).
    pub fn recv_timeout(&mut self, buffer: &mut [u8], timeout: Duration) -> Result<Option<usize>> {
        let start = Instant::now();
        while !self.take_next() {
            for (rx, spent) in self.receivers.iter_mut().zip(&mut self.spent) {
                rx.fill(spent);
            }
            let slice = timeout
                .saturating_sub(start.elapsed())
                .min(LIVENESS_INTERVAL);
            if !self
                .waiter
                .wait(&self.receivers, None, Some(slice))?
                .packets
            {
                self.receivers[0].wake()?;
                if start.elapsed() >= timeout {
                    return Ok(None);
                }
            }
        }
        let packet = self.umem.packet(&self.received[0]);
        let (len, room) = (packet.len(), buffer.len());
        if len > room {
            return Err(Error::TooLong { len, room });
        }
        buffer[..len].copy_from_slice(packet);
        // The kernel is late to report the room it makes in a fill ring, so frames may wait.
        self.spent[self.turn].append(&mut self.received);
        self.receivers[self.turn].fill(&mut self.spent[self.turn]);
        Ok(Some(len))
    }

    /// Takes a packet from the next queue that has one, so that none starves the others.
    fn take_next(&mut self) -> bool {
        for _ in 0..self.receivers.len() {
            if !self.received.is_empty() {
                break;
            }
            self.turn = (self.turn + 1) % self.receivers.len();
            self.receivers[self.turn].recv(&mut self.received, 1);
        }
        !self.received.is_empty()
    }

    /// Sends `packet`, which starts with its Ethernet header, on queue 0. It waits while the
    /// device is busy.
    ///
    /// # Errors
    /// [`Error::TooLong`] beyond the MTU and [`Error::Invalid`] without a whole header.
    /// [`Error::Down`], [`Error::Removed`], and after two seconds [`Error::Stalled`]: the packet
    /// may then still leave later.
    pub fn send(&mut self, packet: &[u8]) -> Result<()> {
        let len = packet.len();
        require(len >= 14, "a packet's length", len as u64, "at least 14")?;
        let room = (self.sender.socket().interface().mtu() + LINK_HEADERS) as usize;
        if len > room {
            return Err(Error::TooLong { len, room });
        }
        self.flush_until(|port| !port.free.is_empty())?;
        let last = self.free.len() - 1;
        self.umem.write(&mut self.free[last], packet)?;
        self.outgoing.extend(self.free.pop());
        // Under zero-copy the driver goes on by itself. In copy mode nothing else would.
        self.flush_until(|port| {
            port.outgoing.is_empty() && (port.mode() == Mode::ZeroCopy || port.sender.queued() == 0)
        })
    }

    fn flush_until(&mut self, done: impl Fn(&Self) -> bool) -> Result<()> {
        let start = Instant::now();
        while !done(self) {
            self.sender.send(&mut self.outgoing);
            self.sender.flush()?;
            self.sender.complete(&mut self.free);
            if done(self) {
                break;
            }
            if start.elapsed() > SEND_PATIENCE {
                let interface = self.sender.socket().interface().to_string();
                return Err(Error::Stalled { interface });
            }
            thread::sleep(SEND_RETRY);
        }
        Ok(())
    }
}
