//! The client's three kinds of traffic. Each keeps far fewer packets in flight than a ring holds,
//! so a loss is the edge's doing, however busy the machine.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream, UdpSocket};

use anyhow::{Context, Error, Result, anyhow, ensure};
use twinpath_lab::{Namespace, scaled};

use super::backend::{ECHO_REQUEST, ECHO_RESPONSE, NAME_REQUEST, name_response};
use super::network::{BACKEND_NAMES, ECHO_SERVICE, HTTP_SERVICE};
use super::tally::SharedTally;
use crate::demo::pace::{STEPS_PER_SECOND, Source};
use crate::harness::PATIENCE;
use crate::harness::host::roomy_socket;

pub const STREAMS: usize = 8;
/// Three segments.
const CHUNK_BYTES: usize = 4096;
const UDP_FLOWS: usize = 8;
pub const DATAGRAMS_PER_SECOND: u64 = UDP_FLOWS as u64 * STEPS_PER_SECOND;
const MAX_DATAGRAMS_IN_FLIGHT: usize = 128;

fn send_request(request: &str) -> Result<TcpStream> {
    let patience = scaled(PATIENCE);
    let mut stream =
        TcpStream::connect_timeout(&HTTP_SERVICE.into(), patience).context("cannot connect")?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(patience))?;
    stream.set_write_timeout(Some(patience))?;
    stream.write_all(request.as_bytes())?;
    Ok(stream)
}

fn unanswered(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::WouldBlock => anyhow!("no answer in time"),
        ErrorKind::UnexpectedEof => anyhow!("closed too early"),
        kind => anyhow!("{kind}"),
    }
}

fn expect(stream: &mut TcpStream, expected: &[u8]) -> Result<()> {
    let mut got = vec![0; expected.len()];
    stream.read_exact(&mut got).map_err(unanswered)?;
    ensure!(got == expected, "wrong data came back");
    Ok(())
}

/// Connections that last the whole demo, and in turn have random data echoed.
pub struct Streams {
    streams: VecDeque<TcpStream>,
    tally: SharedTally,
}

impl Streams {
    pub fn open(namespace: &Namespace, tally: SharedTally) -> Result<Self> {
        let open = |_| {
            let mut stream = send_request(ECHO_REQUEST)?;
            expect(&mut stream, ECHO_RESPONSE.as_bytes())?;
            Ok(stream)
        };
        let streams = namespace.run(|| (0..STREAMS).map(open).collect::<Result<_>>());
        let streams = streams.context("the client does not reach the service")?;
        Ok(Self { streams, tally })
    }

    /// Tries the next connection, and keeps it if it works.
    fn exchange(&mut self) -> Option<TcpStream> {
        let mut stream = self.streams.pop_front()?;
        let mut chunk = [0; CHUNK_BYTES];
        fastrand::fill(&mut chunk);
        let sent = stream.write_all(&chunk).context("cannot send");
        let outcome = sent.and_then(|()| expect(&mut stream, &chunk));
        self.tally.update(|tally| match &outcome {
            Ok(()) => tally.verified_bytes += CHUNK_BYTES as u64,
            Err(cause) => tally.count_break(cause),
        });
        outcome.ok().map(|()| stream)
    }
}

impl Source for Streams {
    fn step(&mut self) -> Result<()> {
        let working = self.exchange();
        self.streams.extend(working);
        Ok(())
    }

    /// Each must still work after the last move. One that does not is enough to know.
    fn settle(&mut self) -> Result<bool> {
        Ok(self.exchange().is_none())
    }
}

/// HTTP requests, each on a new connection.
pub struct Requests(pub SharedTally);

/// Makes one request, and tells which backend answered.
fn request() -> Result<usize> {
    let mut response = String::new();
    send_request(NAME_REQUEST)?
        .read_to_string(&mut response)
        .map_err(unanswered)?;
    let mut names = BACKEND_NAMES.iter();
    let backend = names.position(|name| response == name_response(name));
    backend.context("a wrong response came back")
}

impl Source for Requests {
    fn step(&mut self) -> Result<()> {
        let outcome = request();
        self.0.update(|tally| match outcome {
            Ok(backend) => tally.served[backend] += 1,
            Err(cause) => tally.count_break(&cause),
        });
        Ok(())
    }
}

/// Numbered datagrams. Unlike TCP, they do not hide the loss of a packet.
pub struct Datagrams {
    sockets: Vec<UdpSocket>,
    next_number: u64,
    /// By number, the step at which each is given up. Steps, unlike the clock, stand still while
    /// this process does not run.
    in_flight: BTreeMap<u64, u64>,
    step: u64,
    tally: SharedTally,
}

impl Datagrams {
    pub fn open(namespace: &Namespace, tally: SharedTally) -> Result<Self> {
        let open = |_| {
            let socket = roomy_socket(namespace, (Ipv4Addr::UNSPECIFIED, 0))?;
            socket.set_nonblocking(true)?;
            Ok(socket)
        };
        Ok(Self {
            sockets: (0..UDP_FLOWS).map(open).collect::<Result<_>>()?,
            next_number: 0,
            in_flight: BTreeMap::new(),
            step: 0,
            tally,
        })
    }

    fn receive(&mut self) -> Result<()> {
        let awaited = self.in_flight.len();
        for socket in &self.sockets {
            let mut number = [0; size_of::<u64>()];
            loop {
                match socket.recv_from(&mut number) {
                    Ok((length, from)) if length == number.len() && from == ECHO_SERVICE.into() => {
                        self.in_flight.remove(&u64::from_be_bytes(number));
                    }
                    // An echo that was cut or not translated back is as good as lost.
                    Ok(_) => {}
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) => return Err(error).context("cannot receive a datagram"),
                }
            }
        }
        let unanswered = self.in_flight.len();
        self.step += 1;
        self.in_flight.retain(|_, last_step| *last_step > self.step);
        self.tally.update(|tally| {
            tally.datagrams_echoed += (awaited - unanswered) as u64;
            tally.datagrams_lost += (unanswered - self.in_flight.len()) as u64;
        });
        Ok(())
    }
}

impl Source for Datagrams {
    fn step(&mut self) -> Result<()> {
        self.receive()?;
        let last_step = self.step + scaled(PATIENCE).as_secs() * STEPS_PER_SECOND;
        let room = MAX_DATAGRAMS_IN_FLIGHT - self.in_flight.len();
        for socket in self.sockets.iter().take(room) {
            socket
                .send_to(&self.next_number.to_be_bytes(), ECHO_SERVICE)
                .context("cannot send a datagram")?;
            self.in_flight.insert(self.next_number, last_step);
            self.next_number += 1;
            self.tally.update(|tally| tally.datagrams_sent += 1);
        }
        Ok(())
    }

    fn settle(&mut self) -> Result<bool> {
        self.receive()?;
        Ok(self.in_flight.is_empty())
    }
}
