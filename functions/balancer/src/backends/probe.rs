//! One probe of one backend, on a socket that never blocks.

use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use crate::health::{Http, MAX_HEAD};

/// A pass, or the reason for a failure.
pub(super) type Outcome = Result<(), String>;

/// So much of an answer is read before hanging up, since servers log a reset as an error.
const MAX_ANSWER: usize = 64 << 10;

pub(super) struct Probe {
    socket: Socket,
    connected: bool,
    sent: usize,
    received: usize,
    head: Vec<u8>,
    /// Known from the status line on, while the rest of the answer is read.
    outcome: Option<Outcome>,
}

/// Whether an error tells of this host, and nothing of the backend.
pub(super) fn is_shortage(error: &io::Error) -> bool {
    use libc::{EAGAIN, EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC};
    matches!(
        error.raw_os_error(),
        Some(EAGAIN | EMFILE | ENFILE | ENOBUFS | ENOMEM | ENOSPC)
    )
}

pub(super) fn reason(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(number) => nix::errno::Errno::from_raw(number).desc().to_lowercase(),
        None => error.to_string(),
    }
}

impl Probe {
    pub fn start(address: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(
            Domain::for_address(address),
            Type::STREAM.nonblocking(),
            None,
        )?;
        // Closing leaves nothing in TIME-WAIT, where thousands of probes would use up the ports.
        socket.set_linger(Some(Duration::ZERO))?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(Self {
                socket,
                connected: false,
                sent: 0,
                received: 0,
                head: Vec::new(),
                outcome: None,
            }),
        }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Does all that the socket allows, after an event on it. `None` if there is more to come.
    pub fn advance(&mut self, address: SocketAddr, http: Option<&Http>) -> Option<Outcome> {
        match self.converse(address, http) {
            Ok(outcome) => Some(outcome),
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            Err(error) => Some(self.outcome.take().unwrap_or(Err(reason(&error)))),
        }
    }

    /// The outcome when the time is up.
    pub fn expire(self, timeout: Duration) -> Outcome {
        let what = if self.connected {
            "answer"
        } else {
            "connection"
        };
        let late = || Err(format!("no {what} in {} ms", timeout.as_millis()));
        self.outcome.unwrap_or_else(late)
    }

    fn converse(&mut self, address: SocketAddr, http: Option<&Http>) -> io::Result<Outcome> {
        if !self.connected {
            match self.socket.take_error()? {
                // The server accepted, and has hung up already.
                Some(error)
                    if matches!(error.raw_os_error(), Some(libc::ECONNRESET | libc::EPIPE)) => {}
                Some(error) => return Err(error),
                None => {}
            }
            self.connected = true;
        }
        let Some(http) = http else {
            return Ok(Ok(()));
        };
        let request = http.request(address);
        while self.sent < request.len() {
            let rest = &request.as_bytes()[self.sent..];
            self.sent += self.socket.send_with_flags(rest, libc::MSG_NOSIGNAL)?;
        }
        let mut buffer = [0; MAX_HEAD];
        while self.received < MAX_ANSWER {
            let length = self.socket.read(&mut buffer)?;
            if length == 0 {
                break;
            }
            self.received += length;
            if self.outcome.is_none() {
                self.head.extend(&buffer[..length]);
                self.outcome = http.judge(&self.head);
            }
        }
        let mute = || Err("the connection closed before an answer".into());
        Ok(self.outcome.take().unwrap_or_else(mute))
    }
}
